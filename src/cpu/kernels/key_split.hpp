#pragma once

#include "ops/schedule.hpp"

namespace kiln::cpu {

/// Adds an attention step. If it has too few heads and queries to keep threads busy, its keys are cut into parts,
/// whose number depends on the problem alone, and a reduction combines their results.
void add_attention(ops::Schedule& schedule, ops::Step step);

}  // namespace kiln::cpu
