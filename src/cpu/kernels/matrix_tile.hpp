// A tile's sums on a CPU with matrix registers: up to two by two of them, each a vector wide and as many rows high.
#pragma once

#include "cpu/kernels/tile_kernel.hpp"

namespace kiln::cpu {

class MatrixTile {
 public:
  static constexpr int most_vectors = 2;
  static int most_rows() { return 2 * machine().lanes(); }
  /// How many steps of the depth one instruction takes.
  static int block_steps() { return machine().lanes(); }
  /// Whether a product can use matrix registers, and gains by it. They may round differently, so this looks at nothing
  /// but the problem.
  static bool suits(const ProductLayout& layout, int64_t rows, int64_t depth);

  /// The depth is `blocks` whole blocks and `tail` more steps.
  MatrixTile(Builder& builder, const ProductLayout& layout, Reg blocks, int64_t tail);

  /// For the tiles that follow. It is slow.
  void set_rows(int rows);
  void start(int columns);
  /// One tap. With a `list` of the rows' addresses, `a` is an offset from those.
  void sum_over_depth(Reg a, Reg list, Reg b);
  void finish(std::span<const Reg> streams);

 private:
  void multiply(Reg a, Reg list, Reg b, int steps);
  int row_matrices() const { return static_cast<int>(ceil_div(rows_, lanes_)); }
  int vectors() const { return static_cast<int>(ceil_div(columns_, lanes_)); }

  Builder& b_;
  const ProductLayout& layout_;
  const Reg blocks_;
  const int tail_, lanes_;
  const int64_t bytes_;  ///< Of a vector.
  Reg a_copy_, b_copy_, sums_;
  int rows_ = 0, columns_ = 0;
};

}  // namespace kiln::cpu
