#include "gpu/tensor_cores/types.hpp"

#include "gpu/kernels/contraction_problem.hpp"

namespace kiln::gpu {

std::optional<TensorTypes> TensorTypes::of(const Capabilities& device, const ops::Step& step, bool tf32) {
  if (multiplies_codes(step)) {
    const ops::Matmul::Coding& coding = *step.as<ops::Matmul>()->coding;
    const auto name = [](DType format) { return std::string(name_of(format).substr(2)); };
    if (device.architecture < 89) return std::nullopt;
    return TensorTypes{name(coding.row_format), name(coding.format), f32, 1};
  }
  const ops::Source &a = step.sources[0], &b = step.sources[1];
  if (device.architecture < 80 || a.zero_point != 0 || b.zero_point != 0) return std::nullopt;
  const auto is_byte = [](DType type) { return type == s8 || type == u8; };
  if ((a.dtype == b.dtype && (a.dtype == f16 || a.dtype == bf16)) || (is_byte(a.dtype) && is_byte(b.dtype)))
    return TensorTypes{std::string(name_of(a.dtype)), std::string(name_of(b.dtype)), expr::compute_type(a.dtype),
                       size_of(a.dtype)};
  if (tf32 && a.dtype == f32 && b.dtype == f32) return TensorTypes{"tf32", "tf32", f32, 4};
  return std::nullopt;
}

}  // namespace kiln::gpu
