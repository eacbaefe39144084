#pragma once

#include "gpu/driver.hpp"

namespace kiln::gpu {

Launch write_scatter(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
