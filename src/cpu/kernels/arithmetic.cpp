#include "cpu/kernels/arithmetic.hpp"

namespace kiln::cpu {
namespace {

Arithmetic for_codes(const ops::Step& step, const ops::Matmul::Coding& coding) {
  const vir::Dots& dots = machine().dots;
  const Dims& shape = step.sources[1].shape;
  const int64_t depth = shape[shape.size() - 2], span = std::min(coding.group, depth);
  const bool has_byte_dots = dots.u8_s8 || (expr::bit_count(coding.format) == 4 && (dots.s8_s8 || dots.short_sums));
  Arithmetic arithmetic{coding.has_row_scales && coding.row_format == s8 && has_byte_dots ? s8 : f32, coding.format,
                        128, step.sources[2].dtype};
  // A lone group is filled up to whole chunks.
  while (span % arithmetic.chunk && arithmetic.chunk > (span < depth ? 16 : 32)) arithmetic.chunk /= 2;
  if (coding.has_zero_points) arithmetic.zero_point = size_of(step.sources[3].dtype) == 1 ? step.sources[3].dtype : f32;
  return arithmetic;
}

/// A changes its signedness to suit the instruction. Without one that is exact, both are widened to s16.
Arithmetic for_bytes(DType a, DType b) {
  const vir::Dots& dots = machine().dots;
  if (dots.s8_s8 && (a == b || !dots.u8_s8)) return {b, b};
  return {!dots.u8_s8 ? s16 : b == s8 ? u8 : s8, b};
}

}  // namespace

Arithmetic Arithmetic::for_packed(const ops::Step& step) {
  const DType a = step.sources[0].dtype, b = step.sources[1].dtype;
  if (const auto* matmul = step.as<ops::Matmul>(); matmul && matmul->coding) return for_codes(step, *matmul->coding);
  if (has_small_groups(step)) return {expr::compute_type(b), expr::compute_type(b)};
  if (is_integer(b)) return for_bytes(a, b);
  if (a == bf16 && b == bf16 && machine().dots.matrices) return {bf16, bf16};
  // Winograd's transform saves more than 16 bits do.
  const Dims& shape = step.sources[1].shape;
  if (const auto* conv = step.as<ops::Convolution>(); conv && b != f64 && conv->groups == 1 &&
                                                      conv->geometry.strides == Dims{1, 1} &&
                                                      subrange(shape, 2, shape.size()) == Dims{3, 3})
    return {};
  return {a == bf16 && b == bf16 && machine().dots.bf16 ? bf16 : expr::compute_type(b), b};
}

Arithmetic Arithmetic::of(const ops::Step& step) {
  return step.sources[1].packed ? for_packed(step) : Arithmetic{step.sources[0].dtype, step.sources[1].dtype};
}

int64_t Arithmetic::panel_step() const {
  return chunk ? zero_points_at() + (zero_point ? lanes() * size_of(*zero_point) : 0) : lanes();
}

Key& operator<<(Key& key, const Arithmetic& arithmetic) {
  for (DType type : {arithmetic.a, arithmetic.b, arithmetic.scale, arithmetic.zero_point.value_or(boolean)})
    key << static_cast<int>(type);
  return key << arithmetic.chunk;
}

bool lies_in_words(const ops::Source& source, int depth_axis, int terms) {
  for (int axis = 0; axis < source.shape.size(); ++axis)
    if (source.shape[axis] > 1 && (axis == depth_axis ? source.strides[axis] != 1 : source.strides[axis] % terms != 0))
      return false;
  return true;
}

bool has_small_groups(const ops::Step& step) {
  const auto* conv = step.as<ops::Convolution>();
  if (!conv) return false;
  const int64_t outputs = step.sources[1].shape[0], size = step.sources[1].shape[1];
  return outputs == conv->groups * size &&
         (size == 1 || (conv->groups > 1 && size > 0 &&
                        machine().lanes(size_of(expr::compute_type(step.sources[1].dtype))) % size == 0));
}

}  // namespace kiln::cpu
