// What the 8-bit floats and the 4-bit types mean, as formulas over the byte that holds one.
#pragma once

#include "expr/formula.hpp"

namespace kiln::expr {

constexpr bool is_float_code(DType type) { return type == f8e4m3 || type == f8e5m2 || type == f4e2m1; }
constexpr int bit_count(DType type) { return type == f4e2m1 || type == s4 || type == u4 ? 4 : 8 * size_of(type); }

struct Limits {
  double lowest, highest;
};
/// The finite range of a code, or of an integer of 32 bits at most.
Limits limits_of(DType type);

/// The number that a loaded element stands for: an f32 or an s32 for a code, and otherwise x itself.
Expr decode(Expr x, DType type);
/// What to store for a number, as `convert` gives it for other types. Floats round to nearest even. Past their range
/// they give infinity, or else NaN, or else the largest number: the first of those that the type has.
Expr encode(Expr x, DType type);

}  // namespace kiln::expr
