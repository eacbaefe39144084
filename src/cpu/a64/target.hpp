#pragma once

#include <string>

#include "cpu/vir/target.hpp"

namespace kiln::cpu::a64 {

/// Any host can generate this code, so that tests can look at it. Every AArch64 CPU can run it.
const vir::Target* neon_target();
/// Defined only on AArch64.
std::string model_name();

}  // namespace kiln::cpu::a64
