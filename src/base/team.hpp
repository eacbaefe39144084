#pragma once

#include <functional>

#include "base/executor.hpp"

namespace kiln {

/// Holds an executor's threads for a whole sequence of phases: `lead` gets an executor that hands each phase to them.
/// That is quicker than a fork and join for each phase, and a member that is late, or that lost its core to another
/// process, is not waited for: the leader does its share. The executor must start task 0 first on some thread.
void run_as_team(Executor& executor, int members, const std::function<void(Executor&)>& lead);

}  // namespace kiln
