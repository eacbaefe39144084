#pragma once

#include "ops/network.hpp"

namespace kiln::graph {

/// A copy of what the outputs need, in which the spelled-out forms of GELU and attention are single operators,
/// batch norms are folded into the convolutions before them and growing concats extend one another. Spelled-out norms
/// and softmax need no pattern: their reductions fuse into one step as any others do.
std::shared_ptr<ops::Network> rewrite_patterns(const ops::Network& network);

}  // namespace kiln::graph
