#pragma once

#include <string_view>

#include "gpu/driver.hpp"

namespace kiln::gpu {

/// Kernels are written in the C that OpenCL and CUDA share, and in the names that this text defines for either.
std::string_view prelude(const Capabilities& device);

}  // namespace kiln::gpu
