// The nests that are too small for a choice of strategies.
#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

Launch write_scan(const Driver& driver, const ops::Step& step);
Launch write_append(const Driver& driver, const ops::Step& step);
Launch write_index_check(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
