#pragma once

#include <cstdint>

#include "cpu/vir/function.hpp"

namespace kiln::cpu::vir {

/// Runs a function that has not been expanded. This defines what each instruction means.
void interpret(const Function& function, const int64_t* arguments);

}  // namespace kiln::cpu::vir
