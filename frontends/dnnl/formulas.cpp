#include "formulas.hpp"

#include <cmath>
#include <kiln/quantization.hpp>
#include <kiln/training.hpp>

namespace kiln::dnnl {

bool uses_result(dnnl_alg_kind_t algorithm) {
  return algorithm >= dnnl_eltwise_relu_use_dst_for_bwd && algorithm <= dnnl_eltwise_clip_v2_use_dst_for_bwd;
}

void check_activation(dnnl_alg_kind_t algorithm, float alpha, float beta) {
  require((algorithm >= dnnl_eltwise_relu && algorithm <= dnnl_eltwise_hardswish) || uses_result(algorithm),
          "{} is no activation", algorithm);
  if (is_one_of(algorithm, dnnl_eltwise_clip, dnnl_eltwise_clip_v2, dnnl_eltwise_clip_v2_use_dst_for_bwd))
    require(alpha <= beta, "{} goes from {} to {}", algorithm, alpha, beta);
  if (is_one_of(algorithm, dnnl_eltwise_relu_use_dst_for_bwd, dnnl_eltwise_elu_use_dst_for_bwd))
    require(alpha >= 0, "alpha is {}, but {} needs 0 or more", alpha, algorithm);
}

void check_binary(dnnl_alg_kind_t algorithm) {
  require(algorithm >= dnnl_binary_add && algorithm <= dnnl_binary_select, "{} is no binary operation", algorithm);
}

Value activate(dnnl_alg_kind_t algorithm, const Value& x, float alpha, float beta) {
  check_activation(algorithm, alpha, beta);
  switch (algorithm) {
    case dnnl_eltwise_relu:
    case dnnl_eltwise_relu_use_dst_for_bwd: return alpha == 0 ? relu(x) : leaky_relu(x, alpha);
    case dnnl_eltwise_tanh:
    case dnnl_eltwise_tanh_use_dst_for_bwd: return tanh(x);
    case dnnl_eltwise_elu:
    case dnnl_eltwise_elu_use_dst_for_bwd: return elu(x, alpha);
    case dnnl_eltwise_sqrt:
    case dnnl_eltwise_sqrt_use_dst_for_bwd: return sqrt(x);
    case dnnl_eltwise_logistic:
    case dnnl_eltwise_logistic_use_dst_for_bwd: return sigmoid(x);
    case dnnl_eltwise_exp:
    case dnnl_eltwise_exp_use_dst_for_bwd: return exp(x);
    case dnnl_eltwise_square: return square(x);
    case dnnl_eltwise_abs: return abs(x);
    case dnnl_eltwise_linear: return beta == 0 ? x * alpha : x * alpha + beta;
    case dnnl_eltwise_soft_relu: return alpha == 1 ? softplus(x) : softplus(x * alpha) / alpha;
    case dnnl_eltwise_hardsigmoid: return hard_sigmoid(x, alpha, beta);
    case dnnl_eltwise_hardswish: return x * hard_sigmoid(x, alpha, beta);
    case dnnl_eltwise_gelu_tanh: return gelu_tanh(x);
    case dnnl_eltwise_gelu_erf: return gelu(x);
    case dnnl_eltwise_swish: return alpha == 1 ? silu(x) : x * sigmoid(x * alpha);
    case dnnl_eltwise_log: return log(x);
    case dnnl_eltwise_pow: return pow(x, beta) * alpha;
    case dnnl_eltwise_round: return round(x);
    case dnnl_eltwise_mish: return mish(x);
    default: return clip(x, alpha, beta);
  }
}

Value activation_backward(dnnl_alg_kind_t algorithm, const Value& dy, const Value& data, float alpha, float beta) {
  check_activation(algorithm, alpha, beta);
  require(algorithm != dnnl_eltwise_round, "rounding has no backward pass");
  // Those that differ from Kiln's own gradients in what they are given, or at the ends of a range.
  switch (algorithm) {
    case dnnl_eltwise_relu_use_dst_for_bwd: return where(greater(data, 0), dy, dy * alpha);
    case dnnl_eltwise_tanh_use_dst_for_bwd: return dy * (1 - data) * (1 + data);
    case dnnl_eltwise_elu_use_dst_for_bwd: return where(greater(data, 0), dy, dy * (data + alpha));
    case dnnl_eltwise_sqrt_use_dst_for_bwd: return dy / (2 * data);
    case dnnl_eltwise_logistic_use_dst_for_bwd: return dy * data * (1 - data);
    case dnnl_eltwise_exp_use_dst_for_bwd: return dy * data;
    case dnnl_eltwise_clip: return where(bitwise_and(greater(data, alpha), less_equal(data, beta)), dy, 0);
    case dnnl_eltwise_clip_v2:
    case dnnl_eltwise_clip_v2_use_dst_for_bwd: return where(bitwise_and(greater(data, alpha), less(data, beta)), dy, 0);
    default: return grad({activate(algorithm, data, alpha, beta)}, {data}, {dy})[0];
  }
}

Value binary(dnnl_alg_kind_t algorithm, const Value& a, const Value& b, const Value& condition) {
  check_binary(algorithm);
  if (algorithm == dnnl_binary_select) return where(cast(condition, boolean), a, b);
  constexpr std::string_view names[] = {"add",           "mul",     "maximum",    "minimum", "div",   "sub",
                                        "greater_equal", "greater", "less_equal", "less",    "equal", "not_equal"};
  return cast(elementwise(names[algorithm - dnnl_binary_add], {a, b}), a.dtype());
}

Value reduction(dnnl_alg_kind_t algorithm, const Value& x, const Dims& axes, float p, float epsilon) {
  require(algorithm >= dnnl_reduction_max && algorithm <= dnnl_reduction_norm_lp_power_p_sum, "{} is no reduction",
          algorithm);
  constexpr decltype(&reduce_sum) plain[] = {reduce_max, reduce_min, reduce_sum, reduce_prod, reduce_mean};
  if (algorithm <= dnnl_reduction_mean) return axes.empty() ? x : plain[algorithm - dnnl_reduction_max](x, axes, true);
  require(p >= 1 && std::isfinite(p), "p is {}, expected a finite number from 1 up", p);
  Value sum = reduction(dnnl_reduction_sum, p == 1 ? abs(x) : p == 2 ? square(x) : pow(abs(x), p), axes);
  const bool adds = is_one_of(algorithm, dnnl_reduction_norm_lp_sum, dnnl_reduction_norm_lp_power_p_sum);
  sum = adds ? sum + epsilon : maximum(sum, epsilon);
  return algorithm >= dnnl_reduction_norm_lp_power_p_max || p == 1 ? sum : p == 2 ? sqrt(sum) : pow(sum, 1.0 / p);
}

Value pooling(dnnl_alg_kind_t algorithm, const Value& x, const Dims& kernel, const Window& window) {
  require(is_one_of(algorithm, dnnl_pooling_max, dnnl_pooling_avg_include_padding, dnnl_pooling_avg_exclude_padding),
          "{} is no pooling", algorithm);
  const DType type = x.dtype();
  if (algorithm != dnnl_pooling_max)
    return average_pool(is_float(type) ? x : unscaled(x), kernel, window, false,
                        algorithm == dnnl_pooling_avg_include_padding);
  // A window that holds nothing but padding gives the lowest finite number, where Kiln's gives minus infinity.
  bool may_be_empty = false;
  for (int axis = 0; axis < kernel.size(); ++axis) {
    const int64_t padding = std::max(window.pad_before[axis], window.pad_after[axis]), step = window.dilations[axis];
    may_be_empty |= padding > (kernel[axis] - 1) * step || step > x.shape()[axis + 2];
  }
  if (!may_be_empty) return max_pool(is_code(type) || type == s32 ? widened(x) : x, kernel, window);
  const double largest = type == f16 ? 0x1.ffcp15 : type == bf16 ? 0x1.fep127 : 0x1.fffffep127;
  return maximum(max_pool(widened(x), kernel, window), -largest);
}

Value resampling(dnnl_alg_kind_t algorithm, const Value& x, const Dims& shape) {
  require(is_one_of(algorithm, dnnl_resampling_nearest, dnnl_resampling_linear), "{} is no resampling", algorithm);
  if (algorithm == dnnl_resampling_nearest) return resize(x, shape, {.rounding = Resampling::Rounding::half_up});
  return resize(is_float(x.dtype()) ? x : widened(x), shape, {.mode = Resampling::Mode::linear});
}

Value widened(const Value& x) { return x.dtype() == f64 || x.dtype() == f32 ? x : cast(x, f32); }

Value converted(const Value& x, DType type) {
  if (x.dtype() == type) return x;
  if (is_float(type) || is_one_of(type, boolean, s64, f8e4m3, f8e5m2)) return cast(x, type);
  return quantize(widened(x), type, {x.graph().scalar(1)});
}

Value unscaled(const Value& x) {
  return is_float(x.dtype()) || is_one_of(x.dtype(), boolean, s64) ? widened(x) : dequantize(x, {x.graph().scalar(1)});
}

Value along_channels(const Value& list, int rank) {
  return reshape(list, joined({element_count(list.shape())}, Dims::filled(rank - 2, 1)));
}

}  // namespace kiln::dnnl
