// The window nest: the choice of blocks, and the tasks.
#pragma once

#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

/// The longest line of taps that is unrolled. A longer one is a loop, and its source must have been padded.
inline constexpr int64_t most_unrolled_taps = 64;

/// Whether the step runs in this nest.
bool is_window(const ops::Step& step);

/// Whether vectors hold channels, which must then be contiguous in the source, or pixels of the last axis.
bool has_channel_lanes(const ops::Step& step);

std::unique_ptr<TaskRoutine> make_window(const ops::Step& step, int threads);

}  // namespace kiln::cpu
