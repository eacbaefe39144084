// How threads share a loop. A turn is often too short to hand over, but parts of the loop may never meet.
#pragma once

#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

/// Runs a Repeat step as loops that need not wait for each other: stretches of a batch, or the members of a group. Null
/// if it has none, or does better to share each turn.
std::unique_ptr<TaskRoutine> make_lanes(const ops::Step& step, const graph::Target& target, int threads);

/// Whether a Repeat step's turns are long enough for threads to share.
bool has_long_turns(const ops::Step& step);

}  // namespace kiln::cpu
