// A convolution's weight gradient. A task sums over pixels for one block of channels. It copies a box of pixels at a
// time into scratch, with its padding and with channels last, so that all layouts and types share the same kernels.
#pragma once

#include "cpu/kernels/routine.hpp"
#include "ops/schedule.hpp"

namespace kiln::cpu {

/// Rewrites a small, deep product whose operands both have their depth outermost, as in a linear layer's weight
/// gradient, as the weight gradient of a 1 x 1 convolution. Leaves any other step alone.
void use_weight_sums_if_quicker(ops::Step& step);

/// Gives the step a first axis, over which the pixels are cut where there are few weights. A reduction then adds these
/// parts up, and takes the epilogue.
void add_weight_sums(ops::Schedule& schedule, ops::Step step, bool direct_arithmetic);

/// For a step that went through `add_weight_sums`.
std::unique_ptr<TaskRoutine> make_weight_sums(const ops::Step& step, int threads, bool direct_arithmetic);

}  // namespace kiln::cpu
