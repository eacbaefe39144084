#pragma once

#include "ops/network.hpp"

namespace kiln::ops {

/// For each node, whether it is a key or value cache that runs write into, or a tensor that one is a view of.
std::vector<bool> written_nodes(const Network& network);

}  // namespace kiln::ops
