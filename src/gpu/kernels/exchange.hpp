// Reductions across threads, always in the same order.
#pragma once

#include "gpu/source/writer.hpp"

namespace kiln::gpu {

inline constexpr int warp = 32;

struct Reduction {
  expr::Reducer reducer;
  DType type;

  Code identity() const;
  Code combined(const Code& state, const Code& x) const;
};

/// The threads that hold parts of one value: `size` of them in each block of a cluster. They are neighbours, or else
/// one from each stretch of `threads / size`. On CUDA, neighbours fill whole warps or a power of two of one.
struct Team {
  int size;
  bool is_adjacent;
  bool in_loop = false;  ///< Whether a thread may come to the same exchange again.
};

/// Gives each thread of a team the totals. All of a block's threads must get here.
Codes exchange(Writer& writer, const Team& team, const Reduction& reduction, Codes values);

/// A kernel that runs in clusters calls this first.
void begin_cluster(Writer& writer);

}  // namespace kiln::gpu
