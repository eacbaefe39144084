// The attention nest: two products around a softmax that is brought up to date with each block of keys.
#pragma once

#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

/// The last axis of q, k, v and the output must be contiguous.
std::unique_ptr<TaskRoutine> make_attention(const ops::Step& step, int threads);

}  // namespace kiln::cpu
