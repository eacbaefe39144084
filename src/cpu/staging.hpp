// Copies that put a contraction's first source in the form that its Arithmetic asks for.
#pragma once

#include "cpu/kernels/arithmetic.hpp"
#include "ops/schedule.hpp"

namespace kiln::cpu {

/// Gives source 0 the arithmetic's type, and a depth of whole steps. The step's weights have been packed.
/// A zero point that is left stands for the value of the padding: the epilogue takes its share off the sums.
void stage_rows(ops::Schedule& schedule, ops::Step& step, const Arithmetic& arithmetic);

}  // namespace kiln::cpu
