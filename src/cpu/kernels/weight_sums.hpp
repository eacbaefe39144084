// A convolution's weight gradient. A task sums over pixels for one block of channels. It copies a box of pixels at a
// time into scratch, with its padding and with channels last, so that all layouts and types share the same products.
#pragma once

#include "cpu/kernels/routine.hpp"
#include "ops/schedule.hpp"

namespace kiln::cpu {

/// Gives the step a first axis, over which the pixels are cut where there are few weights. A reduction then adds these
/// parts up, and takes the epilogue.
void add_weight_sums(ops::Schedule& schedule, ops::Step step);

/// For a step that went through `add_weight_sums`.
std::unique_ptr<TaskRoutine> make_weight_sums(const ops::Step& step, int threads);

}  // namespace kiln::cpu
