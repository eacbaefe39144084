#pragma once

#include "ops/schedule.hpp"

namespace kiln::ops {

/// For a target with no nest of its own: adds steps that multiply each row by every matrix, and then pick.
std::vector<Step> ungrouped(Schedule& schedule, const Step& step);

}  // namespace kiln::ops
