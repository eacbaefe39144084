#pragma once

#include "graph/target.hpp"

namespace kiln::graph {

/// Joins steps: a map becomes the epilogue of the nest whose result it reads, and reductions of the same rows share
/// their passes.
void fuse_steps(ops::Schedule& schedule, const Target& target);

/// Makes one step of each run of maps over the same extents. In a loop's body, where tensors are small and the steps
/// many, that saves more than the longer formula costs.
void join_maps(ops::Schedule& schedule);

}  // namespace kiln::graph
