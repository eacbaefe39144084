#pragma once

#include "ops/network.hpp"

namespace kiln::ops {

/// For each node, whether it is a key or value cache that runs write into, or a tensor that one is a view of.
std::vector<bool> written_nodes(const Network& network);

/// Whether a step throws on some elements of its sources.
inline bool checks_elements(const Step& step) { return step.as<IndexCheck>() || step.as<Append>(); }
/// Throws unless an Append step's positions fit after this many.
void check_length(const Step& step, int64_t length);

}  // namespace kiln::ops
