#pragma once

#include "graph/target.hpp"

namespace kiln::graph {

/// Joins steps: a map becomes the epilogue of the nest whose result it reads, and reductions of the same rows share
/// their passes.
void fuse_steps(ops::Schedule& schedule, const Target& target);

}  // namespace kiln::graph
