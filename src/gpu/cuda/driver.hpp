#pragma once

#include "gpu/driver.hpp"

namespace kiln::gpu::cuda {

int device_count();
/// In the device's primary context, which CUDA's runtime and PyTorch use too.
std::unique_ptr<Driver> open(int index);

}  // namespace kiln::gpu::cuda
