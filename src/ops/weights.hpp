// What follows from Schedule::weights and constants alone, and so need not be computed at each run.
#pragma once

#include "ops/schedule.hpp"

namespace kiln::ops {

bool follows_from_weights(const Schedule& schedule, const Access& access);

/// The steps that run ahead, and the block of memory that they leave for the others.
struct PackingSteps {
  size_t steps = 0;
  int64_t bytes = 0;
  uint64_t format = 0;  ///< A hash of those steps' work.
};

/// Moves those steps to the front. What later steps read of their results becomes the input after the last.
PackingSteps separate_packing(Schedule& schedule);

}  // namespace kiln::ops
