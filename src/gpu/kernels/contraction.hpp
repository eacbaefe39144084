// The portable contraction: any device, any types, any strides.
#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

Candidates contraction_candidates(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
