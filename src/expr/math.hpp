// Math functions on f32 and f64, written in the formula's own operations so that every target agrees.
#pragma once

#include "expr/formula.hpp"

namespace kiln::expr {

Expr exp(Expr x);
/// The cheapest exp for softmax: x is at most 0, or NaN, which it keeps. It gives exactly 1 at 0, and exactly 0 at
/// -infinity and wherever the result would be denormal.
Expr exp_of_nonpositive(Expr x);
Expr log(Expr x);
/// Small whole and half constant exponents, and -0.75, take a few multiplications and square roots.
Expr pow(Expr base, Expr exponent);

}  // namespace kiln::expr
