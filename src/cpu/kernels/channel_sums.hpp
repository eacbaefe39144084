// The weight gradient of a convolution with small groups. A vector holds channels, and a register the sum of each tap.
#pragma once

#include "cpu/kernels/emit.hpp"
#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

/// For one box of pixels and block of channels, adds x[pixel + tap][channel] * dy[pixel][a member of the channel's
/// group] to sums[member][tap][channel]. Edges are generated without the taps that fall outside x.
class ChannelSums {
 public:
  /// An operand whose channels are contiguous. Its strides are in elements, over the pixels' axes.
  struct Image {
    DType dtype;
    Dims strides;
  };
  struct Problem {
    ops::Geometry geometry;  ///< Without its padding: x's address is that of the box's first tap, even if outside.
    int group;
    int64_t channels;
    Dims box;
    Dims first, inside;  ///< The part of the box's span that x has.
    Image dy, x;
    Dims sums;  ///< Strides over [channels, members, kernel...].
  };
  explicit ChannelSums(const Problem& problem);

  void run(Pointer dy, Pointer x, Pointer sums) const;

 private:
  /// Some taps of one member, over the lines for which the same ones of them are inside.
  struct Pass {
    KernelPointer kernel;
    int64_t sums_offset;
    std::vector<int64_t> lines;  ///< Where each starts in dy and in x.
  };
  std::vector<Pass> passes_;
};

}  // namespace kiln::cpu
