#pragma once

#include "graph/target.hpp"
#include "ops/network.hpp"

namespace kiln::graph {

/// Computes every node that follows from constants, packs weights for the target and drops the nodes that are left
/// unused. Afterwards nobody else can change the network's constants.
void prepare_constants(ops::Network& network, const Target& target, int threads);

}  // namespace kiln::graph
