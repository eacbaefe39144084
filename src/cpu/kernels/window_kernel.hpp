// The kernel of the window nest: pooling, and convolution with small groups.
//
// It walks one line of outputs in blocks that it holds in registers. The taps along that line are unrolled, and a block
// at an edge is generated without those that fall in the padding. Taps along other axes are loops, which the caller
// shortens at the edges, but for those of a band.
#pragma once

#include "cpu/kernels/emit.hpp"
#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

struct WindowKernelSpec {
  /// Blocks of one kind: their number of outputs, and for each tap the range of those for which it is inside.
  struct Segment {
    int64_t outputs;
    std::vector<Range> inside;
    friend bool operator==(const Segment&, const Segment&) = default;
  };

  /// Whether a vector holds channels of one pixel. If not, it holds pixels of the line, and the caller loops over
  /// channels.
  bool channel_lanes = true;
  expr::Reducer reducer = expr::Reducer::sum;
  DType type = f32;  ///< The source's.
  int zero_point = 0;
  int group = 0;  ///< Channels in a group; 0 for pooling, which has no weights.
  int64_t channels = 0, weights_pitch = 0;
  int block_vectors = 1;  ///< Of channels.
  int64_t stride = 1, dilation = 1;
  int64_t pixel_stride = 0;  ///< Of the source, in elements.
  int tap_loops = 0;
  bool long_sums = false;  ///< Whether sums are set aside after each stretch of terms, so as not to drift.
  static constexpr int64_t terms_a_stretch = 128;
  /// How many source pixels to prefetch for each output pixel. A block visits its channels a line here and a line
  /// there, which the hardware can't foresee, so it asks for later pixels, and the next block's outputs, in memory's
  /// order.
  int64_t prefetched_pixels = 0;
  int64_t turns = 1;  ///< Of the loops over taps, away from the edges. They share the prefetches.
  std::vector<Segment> segments;
  /// Where lanes are pixels, a block may span several lines, which then share their loads, and whose taps are unrolled.
  Segment band = {1, {{0, 1}}};
  int64_t line_stride = 1, line_dilation = 1, line_pitch = 0;  ///< The last is the source's, in elements.
  int64_t band_lookahead = 0;  ///< If not 0, how many bytes ahead of each of its lines a band prefetches.
  Epilogue epilogue;  ///< Its rows are the line's pixels, where lanes are channels, and otherwise a band's lines.

  /// Of a sum, and of a packed weight.
  int64_t word_bytes() const { return size_of(expr::compute_type(type)); }
  int lanes() const { return machine().lanes(static_cast<int>(word_bytes())); }

  // Two outer loops move every address: over channels, and down lines. Where lanes are channels there is only the
  // second, and it lies inside each block, so that lines share their loads in the first cache. The addresses are the
  // source's, the weights' and then the streams'.
  static constexpr int outer_loops = 2, most_tap_loops = 3;
  enum Argument {
    lookahead,
    first_outer_count,
    first_tap_loop = first_outer_count + outer_loops,
    first_segment = first_tap_loop + 3 * most_tap_loops
  };
  enum TapArgument { tap_count, source_step, weights_step };
  enum Operand { source, weights, first_stream };
  static int tap_argument(int loop, int which) { return first_tap_loop + 3 * loop + which; }
  int address(size_t operand) const {
    return first_segment + static_cast<int>(segments.size() + operand * (1 + outer_loops));
  }
  int outer_step(size_t operand, int loop) const { return address(operand) + 1 + loop; }
};

KernelPointer window_kernel(const WindowKernelSpec& spec);

}  // namespace kiln::cpu
