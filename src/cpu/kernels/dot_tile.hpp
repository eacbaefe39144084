// A tile whose sums are dot products: lanes lie along the depth of both operands, which are read where they lie.
// Adding up the lanes costs a few cycles for each result, so it suits a long depth and too few rows to repay a
// transpose.
#pragma once

#include "cpu/kernels/tile_kernel.hpp"

namespace kiln::cpu {

/// It is one vector wide, and takes its columns a few at a time.
class DotTile {
 public:
  static int group_columns(const Arithmetic& arithmetic) { return std::min(4, arithmetic.lanes()); }
  static int most_rows(const Arithmetic& arithmetic);

  DotTile(Builder& builder, const ProductLayout& layout, const TileKernelSpec& spec, int rows)
      : b_(builder),
        layout_(layout),
        spec_(spec),
        rows_(rows),
        type_(layout.arithmetic.a),
        lanes_(layout.arithmetic.lanes()) {}

  /// A vector of sums for each row. `prefetch`, if any, is this tile's share of the next strip, and is moved past it.
  std::vector<Reg> sum(int columns, Reg a, Reg b, Reg prefetch);

 private:
  void sum_group(int columns, Reg a, Reg b, Reg ahead, Reg results);
  Reg folded(std::vector<Reg> vectors, int distance, int end);

  Builder& b_;
  const ProductLayout& layout_;
  const TileKernelSpec& spec_;
  const int rows_;
  const DType type_;
  const int lanes_;
};

}  // namespace kiln::cpu
