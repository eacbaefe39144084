// What the environment and the global functions set.
#pragma once

#include <string>

namespace kiln::dnnl {

/// ONEDNN_NAME, or else DNNL_NAME, in lower case.
std::string variable(const std::string& name);
int number_variable(const std::string& name, int otherwise);

/// Passes ONEDNN_MAX_CPU_ISA on to Kiln, once. Call it before anything is compiled.
void apply_isa_limit();
/// Whether a product gains by rounding its f32 operands to bf16.
bool multiplies_bf16_faster();

}  // namespace kiln::dnnl
