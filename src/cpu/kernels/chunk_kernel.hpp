// The code that reads B where that takes more than a load: for a tile's sums, or to widen a strip for many rows.
#pragma once

#include "cpu/kernels/tile_kernel.hpp"

namespace kiln::cpu {

/// Calls `multiply(cell, row's operand, vector's operand)` all over a tile, whose cells are numbered row by row. The
/// shorter side waits in registers while the other goes by.
template <class OfRow, class OfVector, class Multiply>
void for_each_product(int rows, int vectors, const OfRow& of_row, const OfVector& of_vector, const Multiply& multiply) {
  const bool holds_b = vectors <= rows;
  std::vector<Reg> held(holds_b ? vectors : rows);
  for (int i = 0; i < std::ssize(held); ++i) held[i] = holds_b ? of_vector(i) : of_row(i);
  for (int i = 0; i < (holds_b ? rows : vectors); ++i) {
    const Reg passing = holds_b ? of_row(i) : of_vector(i);
    for (int j = 0; j < std::ssize(held); ++j)
      holds_b ? multiply(i * vectors + j, passing, held[j]) : multiply(j * vectors + i, held[j], passing);
  }
}

/// One step of B that is not coded, in the form that is multiplied.
Reg load_b(Builder& builder, const Arithmetic& arithmetic, Address address, int lanes);

/// A tile's sums over coded weights, row by row. `a` and `b` are the addresses of its first chunks.
std::vector<Reg> sum_over_chunks(Builder& builder, const ProductLayout& layout, int rows, int vectors, Reg a, Reg b,
                                 Reg chunks);

/// Copies panels into dense ones of Arithmetic::widened. Its arguments are the two addresses, the number of panels,
/// and the depth.
KernelPointer widening_kernel(const ProductLayout& layout);

}  // namespace kiln::cpu
