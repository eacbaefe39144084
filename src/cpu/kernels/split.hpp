#pragma once

#include "ops/schedule.hpp"

namespace kiln::cpu {

/// Adds a Loops step to a schedule. A reduction whose rows are too long or too few for one pass to be quick and
/// accurate becomes partial reductions, whose number depends on the problem alone, and then their combination.
void add_loops(ops::Schedule& schedule, ops::Step step);

/// As Target::sums_over_rows.
bool can_sum_over_rows(ops::Step step);

}  // namespace kiln::cpu
