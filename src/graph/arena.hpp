#pragma once

#include "ops/schedule.hpp"

namespace kiln::graph {

struct ArenaLayout {
  std::vector<int64_t> offsets;  ///< In bytes, for each temporary buffer.
  int64_t bytes = 0;
};

/// Gives each temporary a place that no other has while it is in use. A step for which `in_place` is set may write
/// over an input that it is the last to read.
ArenaLayout lay_out_arena(const ops::Schedule& schedule, const std::vector<bool>& in_place, int64_t alignment);

}  // namespace kiln::graph
