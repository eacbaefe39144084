// Portable attention in linear memory: two products of tiles around an online softmax.
#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

Candidates attention_candidates(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
