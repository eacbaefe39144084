#pragma once

#include "graph/target.hpp"
#include "ops/network.hpp"

namespace kiln::graph {

/// Compiles the body of each scan, so that the scan can be lowered to a Repeat step. The constants that it reads move
/// into the body, and the outputs that nothing reads are dropped. The target must outlive the network.
void prepare_scans(ops::Network& network, const Target& target, int threads);

}  // namespace kiln::graph
