// NVRTC, which needs no driver or device. Each of these throws if it is missing.
#pragma once

#include <string>

namespace kiln::gpu::cuda {

/// Its version, and the options that `compile` gives it.
std::string compiler_identity(int architecture);
/// The machine code for a compute capability, such as 90.
std::string compile(const std::string& source, int architecture, std::string* remarks = nullptr);

}  // namespace kiln::gpu::cuda
