// Defined only on x86-64.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cpu/vir/target.hpp"
#include "cpu/x86/features.hpp"

namespace kiln::cpu::x86 {

/// A level as KILN_ISA names it, if the CPU has it and the operating system has enabled it.
std::optional<Features> features_of(std::string_view level);
/// Null where there are no such features.
const vir::Target* target_for(std::string_view level);
vir::MachineCode compile(vir::Function function, const Features& features);
std::string model_name();

}  // namespace kiln::cpu::x86
