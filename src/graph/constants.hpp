#pragma once

#include "graph/target.hpp"
#include "ops/network.hpp"

namespace kiln::graph {

/// Computes every node that follows from constants, and drops the nodes that are left unused.
void fold_constants(ops::Network& network, const Target& target, int threads);

/// The same, and it compiles the bodies of scans and packs weights for the target.
/// Afterwards nobody else can change the network's constants.
void prepare_constants(ops::Network& network, const Target& target, int threads);

}  // namespace kiln::graph
