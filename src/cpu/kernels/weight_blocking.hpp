// How a convolution's weight gradient is cut into blocks of channels and boxes of pixels, and which way sums them.
#pragma once

#include <array>

#include "ops/step.hpp"

namespace kiln::cpu {

/// The boxes fix the order of the sums, so they depend on the problem alone.
struct WeightBlocking {
  WeightBlocking(const ops::Step& step, bool direct_arithmetic);
  /// With smaller blocks of channels, where those keep more threads busy.
  WeightBlocking(const ops::Step& step, bool direct_arithmetic, int threads);

  const ops::Geometry& geometry;
  const DType type;
  const int64_t taps;
  int64_t groups, outputs, inputs;  ///< The channels are those of one group.
  /// Whether the groups are so small that several fill a vector. They then count as one group, whose outputs are all
  /// the channels, and whose inputs are the members of a group.
  bool is_channelwise = false;
  std::array<bool, 2> in_place = {};  ///< For each source, whether its boxes are read where they lie.
  bool by_winograd = false;           ///< Then a box is a tile.
  int64_t output_block = 0, input_block = 0;
  const Dims pixels;  ///< Of dy: images, and then its spatial axes.
  Dims box, boxes;    ///< The pixels that are copied at a time, and how many such boxes there are.
  /// Whether x is copied anew for each tap, because the taps lie so far apart that they share little.
  bool by_taps = false;

  /// The first pixel of a box, and its extents.
  std::pair<Dims, Dims> box_at(int64_t number) const {
    Dims start = index_at(number, boxes), extents = box;
    for (int axis = 0; axis < box.size(); ++axis) {
      start[axis] *= box[axis];
      extents[axis] = std::min(box[axis], pixels[axis] - start[axis]);
    }
    return {start, extents};
  }
  Dims blocks() const { return {groups, ceil_div(outputs, output_block), ceil_div(inputs, input_block)}; }
  /// What is copied of x for a box.
  Dims span_of(Dims extents) const {
    for (int axis = 1; axis < extents.size() && !by_taps; ++axis)
      extents[axis] = (extents[axis] - 1) * geometry.strides[axis - 1] +
                      (geometry.kernel[axis - 1] - 1) * geometry.dilations[axis - 1] + 1;
    return extents;
  }
};

}  // namespace kiln::cpu
