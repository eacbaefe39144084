// What the environment and the global functions set.
#pragma once

#include <string>

namespace kiln::dnnl {

/// ONEDNN_NAME, or else DNNL_NAME, in lower case.
std::string variable(const std::string& name);
int number_variable(const std::string& name, int otherwise);

/// Passes ONEDNN_MAX_CPU_ISA on to Kiln, once. Call it before anything is compiled.
void apply_isa_limit();

}  // namespace kiln::dnnl
