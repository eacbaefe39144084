// Attention's gradient: five products for each pair of a block of keys and a block of queries.
#pragma once

#include "cpu/kernels/routine.hpp"
#include "ops/schedule.hpp"

namespace kiln::cpu {

/// Gives the step a first axis, over which its blocks of keys are dealt out where there are few heads. Each such part
/// has its own dq, and a reduction then adds them up.
void add_attention_gradient(ops::Schedule& schedule, ops::Step step);

/// For a step that went through `add_attention_gradient`.
std::unique_ptr<TaskRoutine> make_attention_gradient(const ops::Step& step, int threads);

}  // namespace kiln::cpu
