// Chooses among a step's strategies: as asked, as timed, as remembered, or as the cost model says.
#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

std::shared_ptr<Routine> choose(const Driver& driver, const ops::Step& step, Candidates candidates,
                                const CompileOptions& options);

}  // namespace kiln::gpu
