// A 3 x 3 convolution's weight gradient by Winograd's F(4, 3), transposed: G' (the sum of A dy A' . B' x B) G.
#pragma once

#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/product.hpp"

namespace kiln::cpu {

/// For one size of a block of channels, and one count of dy's tiles.
class WinogradSums {
 public:
  static constexpr int tile = 4;
  /// Whether it is quicker than direct sums for a ConvolutionWeights step.
  static bool suits(const ops::Step& step);
  static int64_t scratch_bytes(int64_t outputs, int64_t inputs);

  /// The sources are f32, with contiguous channels. The results have the strides `sums`, over [outputs, inputs, 3, 3].
  WinogradSums(const ops::Step& step, int64_t outputs, int64_t inputs, int64_t tiles, const Dims& sums);

  /// The sources' addresses are those of the block's first channels. Returns false if a result is not finite: the
  /// transforms may have spread that to taps which it does not reach.
  bool run(int64_t first_tile, Pointer dy, Pointer x, Pointer sums, Pointer scratch) const;

 private:
  /// All that one point's product touches is one run of scratch, which the product before it fetches.
  struct Point {
    Point(int64_t outputs, int64_t inputs, int64_t tiles);
    int64_t dy_pitch, x_pitch, x_at, sums_at, bytes;
  };

  const ops::Step& step_;
  const int64_t tiles_, round_;  ///< In all, and at a time.
  const Point point_;
  KernelPointer dy_kernel_, x_kernel_;
  Product first_, middle_, last_;
  std::unique_ptr<const LoopsRoutine> finish_, total_;
  std::vector<int64_t> tap_offsets_;
};

}  // namespace kiln::cpu
