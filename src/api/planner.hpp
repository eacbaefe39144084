#pragma once

#include <functional>

#include "graph/plan.hpp"

namespace kiln {

/// Gives a CPU program's plan for some inputs and outputs, from its cache, and keeps the program alive.
using Planner = std::function<std::shared_ptr<const graph::Plan>(Views inputs, Views outputs, Executor* executor)>;

/// Compiles a graph whose inputs with these numbers are Schedule::weights.
Planner make_planner(Graph&& graph, const CompileOptions& options, const std::vector<int>& weights);

}  // namespace kiln
