#pragma once

#include "gpu/driver.hpp"

namespace kiln::gpu::opencl {

int device_count();
/// In a context of Kiln's own.
std::unique_ptr<Driver> open(int index);
/// The device for a cl_command_queue's context and device, which is added if it is new.
Device device_of(void* queue);

}  // namespace kiln::gpu::opencl
