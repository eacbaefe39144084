// Sampling at a grid: a weighted sum of gathers, each of all the channels of one pixel.
#include <kiln/sampling.hpp>

#include "ops/cubic.hpp"
#include "ops/operator.hpp"

namespace kiln {
namespace {

using Border = GridSampling::Border;
using Units = GridSampling::Units;

/// A pixel that a place reads, as a float, and its weight.
struct Tap {
  Value pixel, weight;
};

/// Brings a coordinate back inside an axis, unless zeros lie outside.
Value bounded(const Value& at, const Value& size, const GridSampling& sampling) {
  if (sampling.border == Border::zeros) return at;
  if (sampling.border == Border::edge) return clip(at, 0, size - 1);
  const double margin = sampling.units == Units::edges ? 0.5 : 0;
  const Value span = maximum(size - (1 - 2 * margin), 1);
  return clip(span - abs(fmod(abs(at + margin), span * 2) - span) - margin, 0, size - 1);
}

std::vector<Tap> taps_along(const Value& coordinate, const Value& size, const GridSampling& sampling) {
  Value at = sampling.units == Units::edges     ? ((coordinate + 1) * size - 1) * 0.5
             : sampling.units == Units::centres ? (coordinate + 1) * 0.5 * (size - 1)
                                                : coordinate;
  if (sampling.mode != Resampling::Mode::cubic) at = bounded(at, size, sampling);
  if (sampling.mode == Resampling::Mode::nearest) return {{round(at), at.graph().scalar(1, at.dtype())}};
  const Value below = floor(at), past = at - below;
  if (sampling.mode == Resampling::Mode::linear) return {{below, 1 - past}, {below + 1, past}};
  std::vector<Tap> taps;
  for (int step = -1; step <= 2; ++step) {
    const Value distance = abs(past - step);
    const double a = Resampling().cubic_coefficient;
    taps.push_back({bounded(below + step, size, sampling),
                    step == 0 || step == 1 ? ops::cubic_near(distance, a) : ops::cubic_far(distance, a)});
  }
  return taps;
}

Value entry(const Value& list, int position) { return gather(list, list.graph().scalar(position, s64), -1); }

Value sample(const Value& x, const Value& grid, const GridSampling& sampling) {
  require(x && grid, "x and the grid are required");
  ops::require_float(x.dtype(), "x");
  ops::require_float(grid.dtype(), "the grid");
  const int axes = x.rank() - 2;
  require(axes >= 1 && axes <= 3 && grid.rank() >= 2 && grid.shape().back() == axes,
          "x is {} and the grid is {}, expected 1 to 3 spatial axes and a coordinate for each", x.shape(),
          grid.shape());
  const DType type = x.dtype() == f64 || grid.dtype() == f64 ? f64 : f32;
  const Value sizes = shape_of(x);
  Value pixels = entry(sizes, 2);
  for (int axis = 1; axis < axes; ++axis) pixels = pixels * entry(sizes, 2 + axis);
  // Each image becomes a list of pixels, and one of zeros stands for all that lie outside.
  const Value list_shape = concat({slice(sizes, {0}, {0}, {2}), unsqueeze(pixels, {0})}, 0);
  const Value table = pad(transpose(reshape(x, list_shape), {0, 2, 1}), {0, 0, 0}, {0, 1, 0});

  struct Corner {
    Value index, is_inside, weight;
  };
  Graph graph = x.graph();
  std::vector<Corner> corners = {{graph.scalar(0, s32), graph.scalar(1, boolean), graph.scalar(1, type)}};
  for (int axis = 0; axis < axes; ++axis) {
    const Value size = cast(entry(sizes, 2 + axis), type), count = cast(entry(sizes, 2 + axis), s32);
    const Value coordinate = cast(slice(grid, {-1}, {axes - 1 - axis}, {axes - axis}), type);
    std::vector<Corner> further;
    for (const auto& [pixel, weight] : taps_along(coordinate, size, sampling)) {
      const Value is_inside = bitwise_and(greater_equal(pixel, 0), less(pixel, size));
      for (const Corner& corner : corners)
        further.push_back({corner.index * count + cast(pixel, s32), bitwise_and(corner.is_inside, is_inside),
                           corner.weight * weight});
    }
    corners = std::move(further);
  }
  Value sum;
  for (const auto& [index, is_inside, weight] : corners) {
    const Value term = cast(gather_nd(table, where(is_inside, index, -1), 1), type) * weight;
    sum = sum ? sum + term : term;
  }
  return transpose(cast(sum, x.dtype()), inverse_order(channels_last_order(grid.rank())));
}

}  // namespace

Value grid_sample(const Value& x, const Value& grid, const GridSampling& sampling) {
  return ops::as_operator("grid_sample", [&] { return sample(x, grid, sampling); });
}

}  // namespace kiln
