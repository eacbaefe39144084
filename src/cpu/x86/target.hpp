// Defined only on x86-64.
#pragma once

#include <string>

#include "cpu/vir/target.hpp"

namespace kiln::cpu::x86 {

/// Null unless the CPU has AVX2, FMA and F16C and the operating system has enabled them.
const vir::Target* avx2_target();
std::string model_name();

}  // namespace kiln::cpu::x86
