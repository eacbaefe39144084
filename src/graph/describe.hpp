#pragma once

#include <kiln/program.hpp>

#include "ops/network.hpp"

namespace kiln::graph {

/// What can be said of a step on any target.
StepInfo describe(const ops::Step& step, const ops::Network& network);

}  // namespace kiln::graph
