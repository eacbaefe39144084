// Plans the map and reduce nests.
#pragma once

#include "gpu/routine.hpp"
#include "graph/split.hpp"

namespace kiln::gpu {

/// How to cut a reduction whose rows are too long or too few for one kernel. Its axes are simplified.
std::optional<graph::Split> choose_split(const Capabilities& device, const ops::Step& step);

/// Whether one kernel can give the step's row results and its sums over the rows.
bool can_sum_over_rows(const Capabilities& device, const ops::Step& step);

Candidates loops_candidates(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
