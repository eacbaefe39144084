// The work between the products of attention's gradient, on sums as tensor cores leave them.
#pragma once

#include "gpu/kernels/attention_gradient.hpp"
#include "gpu/tensor_cores/types.hpp"

namespace kiln::gpu {

class FragmentFactors {
 public:
  /// For a warp's 16 lines, and tiles of so many others. A loop's counter `others` is the first of those.
  FragmentFactors(Writer& writer, const GradientBlock& block, Code first_line, int others);

  /// Starts loading what a tile needs, ahead of its first two products.
  void fetch();
  /// From those products, the A of each gradient's own.
  std::array<Code, 2> packed(const std::array<Code, 2>& products, const TensorTypes& types);
  void write(int gradient, const Code& sums, int columns);

 private:
  Code line(int i) { return w_.index("{} + THREAD % 32 / 4 + {}", first_line_, i / 2 % 2 * 8); }
  std::array<Code, 2> statistics(int i);

  Writer& w_;
  const GradientBlock& block_;
  Code first_line_;
  int others_;
};

}  // namespace kiln::gpu
