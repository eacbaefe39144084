// The code that reads B where that takes more than a load: for a tile's sums, or to widen a strip for many rows.
#pragma once

#include "cpu/kernels/tile_kernel.hpp"

namespace kiln::cpu {

/// One step of B that is not coded, in the form that is multiplied.
Reg load_b(Builder& builder, const Arithmetic& arithmetic, Address address, int lanes);

/// A tile's sums over coded weights, row by row. `a` and `b` are the addresses of its first chunks.
std::vector<Reg> sum_over_chunks(Builder& builder, const ProductLayout& layout, int rows, int vectors, Reg a, Reg b,
                                 Reg chunks);

/// Copies panels into dense ones of Arithmetic::widened. Its arguments are the two addresses, the number of panels,
/// and the depth.
KernelPointer widening_kernel(const ProductLayout& layout);

}  // namespace kiln::cpu
