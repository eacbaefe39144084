// Defined only on AArch64.
#pragma once

#include <string>

#include "cpu/vir/target.hpp"

namespace kiln::cpu::a64 {

/// With whichever extensions the CPU has.
const vir::Target* neon_target();
std::string model_name();

}  // namespace kiln::cpu::a64
