// Math functions on f32 and f64, written in the formula's own operations so that every target agrees.
// docs/operators.md gives their error bounds and special values.
#pragma once

#include "expr/formula.hpp"

namespace kiln::expr {

/// The magnitude of the first, which is not negative, with the sign bit of the second.
Expr with_sign_of(Expr magnitude, Expr x);
/// Limits x to a range, in two instructions that keep NaN.
Expr clamp(Expr x, double low, double high);
Expr is_inf(Expr x);

Expr exp(Expr x);
/// The cheapest exp for softmax: x is at most 0, or NaN, which it keeps. It gives exactly 1 at 0, and exactly 0 at
/// -infinity and wherever the result would be denormal (in f32, below x = -86.99).
Expr exp_of_nonpositive(Expr x);
Expr expm1(Expr x);
/// A cheaper expm1, whose result means nothing if x is above 0.
Expr expm1_of_nonpositive(Expr x);
Expr log(Expr x);
Expr log1p(Expr x);
/// Small whole and half constant exponents, and -0.75, take a few multiplications and square roots. Other exponents
/// are computed in f64. Integers are taken too: they wrap, and the result of a negative exponent truncates.
Expr pow(Expr base, Expr exponent);
/// The remainder with the sign of a, of integers too. It is exact for quotients up to 2^64.
Expr fmod(Expr a, Expr b);

Expr sin(Expr x);
Expr cos(Expr x);
Expr atan(Expr x);
Expr sinh(Expr x);
Expr cosh(Expr x);
Expr tanh(Expr x);
Expr erf(Expr x);

Expr sigmoid(Expr x);
Expr softplus(Expr x);
/// The normal distribution function, and GELU's tanh approximation of it. Their error is absolute, not relative, and
/// they are exactly 0 and 1 in the tails.
Expr normal_cdf(Expr x);
Expr normal_cdf_by_tanh(Expr x);

}  // namespace kiln::expr
