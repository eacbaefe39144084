// Gradients, and the operators that only training needs. See docs/training.md.
#pragma once

#include <kiln/ops.hpp>

namespace kiln {

/// For each of `inputs`, the gradient of the sum of outputs[i] * seeds[i], as new values of the same graph. A seed has
/// its output's type and broadcasts to its shape; one that is left out is 1. The inputs may be any float values, and
/// one that no output depends on gets zeros. What the gradients don't need of the outputs' own work is not run.
KILN_API std::vector<Value> grad(const std::vector<Value>& outputs, const std::vector<Value>& inputs,
                                 const std::vector<Value>& seeds = {});
/// x, which `grad` takes for a constant.
KILN_API Value stop_gradient(const Value& x);
/// Undoes a broadcast: sums x to the shape of `like`, whose elements are not read.
KILN_API Value sum_to(const Value& x, const Value& like);

// Random numbers. The seed is s64, of rank 0. An element depends on that and on its row-major position alone, so
// give each use a seed of its own, such as seed + 1.

/// From 0 up to, but not including, 1.
KILN_API Value random_uniform(const Value& seed, const Sizes& shape, DType dtype = f32);

struct DropoutResult {
  Value output;  ///< x * mask / (1 - probability).
  Value mask;    ///< Boolean: true where an element is kept.
};
KILN_API DropoutResult dropout(const Value& x, double probability, const Value& seed);

// Batch norm

struct BatchNormOptions {
  Value running_mean = {}, running_variance = {};
  /// Normalizes with those two, and leaves them as they are.
  bool use_running_statistics = false;
  double momentum = 0.1;  ///< The weight of this batch in the new running statistics.
  double epsilon = 1e-5;
  Value residual = {};  ///< Is added before the ReLU.
  bool relu = false;
};
struct FusedBatchNormResult {
  Value output;
  Value mean, variance;                  ///< Those that it normalized with.
  Value running_mean, running_variance;  ///< The new ones, if it was given any. This variance is the unbiased one.
  /// With `relu`, a bit for each element that passed: u8 [N / b, C, spatial...], where b = gcd(N, 8), and bit i of
  /// entry n is of sample n * b + i.
  Value mask;
};
KILN_API FusedBatchNormResult fused_batch_norm(const Value& x, const Value& scale = {}, const Value& shift = {},
                                               const BatchNormOptions& options = {});

// Backward passes from what a forward pass saved, for frameworks with an autograd of their own. `dy` is the gradient of
// the forward result. An inverse deviation is rsqrt(variance + epsilon); it and the mean may have any shape with the
// right number of elements.

struct NormGradients {
  Value x;
  /// Of the scale's type; without a scale, f32 unless x is f64. They have the shape of the normalized axes, or one
  /// element for each channel.
  Value scale, shift;
  Value residual;  ///< Of a batch norm.
};
KILN_API NormGradients layer_norm_backward(const Value& dy, const Value& x, const Value& mean,
                                           const Value& inverse_deviation, const Value& scale = {},
                                           int first_axis = -1);
KILN_API NormGradients rms_norm_backward(const Value& dy, const Value& x, const Value& inverse_deviation,
                                         const Value& scale = {}, int first_axis = -1);
KILN_API NormGradients group_norm_backward(const Value& dy, const Value& x, int64_t groups, const Value& mean,
                                           const Value& inverse_deviation, const Value& scale = {});
/// With `use_running_statistics` the statistics don't depend on x. The mask is that of `fused_batch_norm`.
KILN_API NormGradients batch_norm_backward(const Value& dy, const Value& x, const Value& mean,
                                           const Value& inverse_deviation, const Value& scale = {},
                                           bool use_running_statistics = false, const Value& mask = {});

/// y is the forward result.
KILN_API Value softmax_backward(const Value& dy, const Value& y, int axis = -1);
KILN_API Value log_softmax_backward(const Value& dy, const Value& y, int axis = -1);

/// Where `max_pool` finds each result: the s64 row-major position among the spatial axes of the first maximum, or of
/// the last NaN.
KILN_API Value max_pool_indices(const Value& x, const Dims& kernel, const Window& window = {}, bool ceil_mode = false);
/// The indices are those, as s32 or s64. Only the shape of x is read.
KILN_API Value max_pool_backward(const Value& dy, const Value& x, const Value& indices, const Dims& kernel,
                                 const Window& window = {}, bool ceil_mode = false);

}  // namespace kiln
