// The operators. Each checks what it can at once and the rest when sizes are known. Negative axes count from the
// end. Operands have one element type (use `cast`) and broadcast as in NumPy. Images are N, C, then 1 to 3 spatial
// axes, whatever their order in memory.
#pragma once

#include <concepts>
#include <kiln/graph.hpp>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

namespace kiln {

/// A value, or a number that takes the element type of the values beside it.
struct Operand : std::variant<Value, double, int64_t> {
  Operand(Value value) : variant(std::move(value)) {}
  Operand(std::floating_point auto number) : variant(static_cast<double>(number)) {}
  Operand(std::integral auto number) : variant(static_cast<int64_t>(number)) {}
};

/// A list of sizes: numbers, or an s64 value of rank 1 and static length that is computed from shapes and inputs.
struct Sizes : std::variant<Dims, Value> {
  Sizes() = default;
  Sizes(std::initializer_list<int64_t> numbers) : variant(Dims(numbers)) {}
  Sizes(const std::vector<int64_t>& numbers) : variant(Dims(numbers)) {}
  Sizes(const Dims& numbers) : variant(numbers) {}
  Sizes(Value value) : variant(std::move(value)) {}
};

// Elementwise

struct ElementwiseInfo {
  std::string_view name;
  int arity;
};
/// Every elementwise operator. `elementwise` applies one by name; the functions below are its short forms.
KILN_API std::vector<ElementwiseInfo> elementwise_operators();
KILN_API Value elementwise(std::string_view name, const std::vector<Operand>& operands);

/// Floats become integers by truncation, integers narrow by wrapping, and all but zero is true.
KILN_API Value cast(const Value& x, DType dtype);

// clang-format off
#define KILN_UNARY(name) inline Value name(const Value& x) { return elementwise(#name, {x}); }
#define KILN_BINARY(function, name) \
  inline Value function(const Operand& a, const Operand& b) { return elementwise(name, {a, b}); }
KILN_UNARY(neg) KILN_UNARY(abs) KILN_UNARY(sign) KILN_UNARY(square) KILN_UNARY(reciprocal)
KILN_UNARY(floor) KILN_UNARY(ceil) KILN_UNARY(round) KILN_UNARY(trunc) KILN_UNARY(sqrt) KILN_UNARY(rsqrt)
KILN_UNARY(exp) KILN_UNARY(expm1) KILN_UNARY(log) KILN_UNARY(log1p) KILN_UNARY(erf)
KILN_UNARY(sin) KILN_UNARY(cos) KILN_UNARY(tanh) KILN_UNARY(is_nan) KILN_UNARY(is_inf)
KILN_UNARY(relu) KILN_UNARY(sigmoid) KILN_UNARY(silu) KILN_UNARY(gelu) KILN_UNARY(gelu_tanh)
KILN_UNARY(softplus) KILN_UNARY(softsign) KILN_UNARY(mish) KILN_UNARY(hard_swish) KILN_UNARY(bitwise_not)
KILN_BINARY(operator+, "add") KILN_BINARY(operator-, "sub") KILN_BINARY(operator*, "mul")
KILN_BINARY(operator/, "div")        // Integers truncate, and give 0 when divided by 0.
KILN_BINARY(fmod, "fmod")            // Has the sign of a.
KILN_BINARY(remainder, "remainder")  // Has the sign of b.
KILN_BINARY(pow, "pow") KILN_BINARY(minimum, "minimum") KILN_BINARY(maximum, "maximum")
KILN_BINARY(equal, "equal") KILN_BINARY(not_equal, "not_equal") KILN_BINARY(less, "less")
KILN_BINARY(less_equal, "less_equal") KILN_BINARY(greater, "greater") KILN_BINARY(greater_equal, "greater_equal")
KILN_BINARY(bitwise_and, "bitwise_and") KILN_BINARY(bitwise_or, "bitwise_or")  // Logical, on booleans.
KILN_BINARY(bitwise_xor, "bitwise_xor")
#undef KILN_UNARY
#undef KILN_BINARY
    // clang-format on

    inline Value
    operator-(const Value& x) {
  return neg(x);
}
/// With a tensor as the slope, this is PReLU.
inline Value leaky_relu(const Value& x, const Operand& slope = 0.01) { return elementwise("leaky_relu", {x, slope}); }
inline Value elu(const Value& x, const Operand& alpha = 1.0) { return elementwise("elu", {x, alpha}); }
inline Value hard_sigmoid(const Value& x, const Operand& slope = 1.0 / 6, const Operand& offset = 0.5) {
  return elementwise("hard_sigmoid", {x, slope, offset});
}
inline Value clip(const Value& x, const Operand& low, const Operand& high) {
  return elementwise("clip", {x, low, high});
}
inline Value where(const Value& condition, const Operand& if_true, const Operand& if_false) {
  return elementwise("where", {condition, if_true, if_false});
}

// Shapes and movement

/// The sizes of x, as an s64 value of rank 1.
KILN_API Value shape_of(const Value& x);
/// One size may be -1. With `zero_keeps_size`, a 0 stands for x's size on that axis.
KILN_API Value reshape(const Value& x, const Sizes& shape, bool zero_keeps_size = false);
/// Axis i of the result is axis order[i] of x. An empty order reverses the axes.
KILN_API Value transpose(const Value& x, const Dims& order = {});
/// Broadcasts x and the shape against each other.
KILN_API Value expand(const Value& x, const Sizes& shape);
KILN_API Value squeeze(const Value& x, const Dims& axes);
/// The axes are those of the result.
KILN_API Value unsqueeze(const Value& x, const Dims& axes);
/// As Python's start:end:step on each of the axes. Steps are 1 if left out.
KILN_API Value slice(const Value& x, const Dims& axes, const Sizes& starts, const Sizes& ends, const Sizes& steps = {});
KILN_API Value concat(const std::vector<Value>& parts, int axis);

enum class PadMode { constant, reflect, edge, wrap };
/// One amount for each axis, on each side. A negative amount crops.
KILN_API Value pad(const Value& x, const Sizes& before, const Sizes& after, PadMode mode = PadMode::constant,
                   const Operand& fill = 0);
/// start, start + step and so on, short of the limit. All three have rank 0, and one at least is a value.
KILN_API Value arange(const Operand& start, const Operand& limit, const Operand& step = 1);

// Indices are s32 or s64. Negative ones count from the end, and one out of range makes the run throw.

/// As NumPy's take: the indices' axes replace x's axis.
KILN_API Value gather(const Value& x, const Value& indices, int axis = 0);
/// As PyTorch's gather: the result has the indices' shape.
KILN_API Value gather_elements(const Value& x, const Value& indices, int axis);
/// As ONNX's GatherND: the indices' last axis, of static size, holds coordinates.
KILN_API Value gather_nd(const Value& x, const Value& indices, int batch_axes = 0);

/// How an update meets the element that it lands on. Updates to one place are applied in row-major order.
enum class ScatterMode { set, add, mul, max, min };
/// A copy of x with updates at the places that `gather` would read, in the shape that it would give. With `add`, this
/// is PyTorch's index_add. In all three, the updates may broadcast to that shape.
KILN_API Value scatter(const Value& x, const Value& indices, const Value& updates, int axis = 0,
                       ScatterMode mode = ScatterMode::set);
/// The same for `gather_elements` and `gather_nd`.
KILN_API Value scatter_elements(const Value& x, const Value& indices, const Value& updates, int axis,
                                ScatterMode mode = ScatterMode::set);
KILN_API Value scatter_nd(const Value& x, const Value& indices, const Value& updates,
                          ScatterMode mode = ScatterMode::set, int batch_axes = 0);

// Reductions. An empty list of axes means all of them.

KILN_API Value reduce_sum(const Value& x, const Dims& axes = {}, bool keep_axes = false);
KILN_API Value reduce_mean(const Value& x, const Dims& axes = {}, bool keep_axes = false);
KILN_API Value reduce_prod(const Value& x, const Dims& axes = {}, bool keep_axes = false);
/// On booleans these are "any" and "all". Over no elements they give the type's lowest and highest value.
KILN_API Value reduce_max(const Value& x, const Dims& axes = {}, bool keep_axes = false);
KILN_API Value reduce_min(const Value& x, const Dims& axes = {}, bool keep_axes = false);
/// The mean of squared distances from the mean.
KILN_API Value reduce_variance(const Value& x, const Dims& axes = {}, bool keep_axes = false);
/// The s64 index of the first (or last) extreme. NaN counts as the extreme.
KILN_API Value argmax(const Value& x, int axis, bool keep_axis = false, bool last = false);
KILN_API Value argmin(const Value& x, int axis, bool keep_axis = false, bool last = false);
KILN_API Value cumsum(const Value& x, int axis);

// Normalization. Scale and shift may be left out. They and given statistics may be of any float type, but f64 only if x
// is. The norms also take s8 and u8, and then round their result to that type and saturate it.

KILN_API Value softmax(const Value& x, int axis = -1);
KILN_API Value log_softmax(const Value& x, int axis = -1);
/// Over the axes from `first_axis` on. Scale and shift broadcast against x.
KILN_API Value layer_norm(const Value& x, const Value& scale = {}, const Value& shift = {}, double epsilon = 1e-5,
                          int first_axis = -1);
KILN_API Value rms_norm(const Value& x, const Value& scale = {}, double epsilon = 1e-5, int first_axis = -1);
/// From here on, scale, shift, mean and variance have one element for each channel.
KILN_API Value group_norm(const Value& x, int64_t groups, const Value& scale = {}, const Value& shift = {},
                          double epsilon = 1e-5);
KILN_API Value instance_norm(const Value& x, const Value& scale = {}, const Value& shift = {}, double epsilon = 1e-5);
KILN_API Value batch_norm(const Value& x, const Value& mean, const Value& variance, const Value& scale = {},
                          const Value& shift = {}, double epsilon = 1e-5);

/// A norm's result, and the statistics that it used, from the same pass. Those lack the axes that they were taken over,
/// and are f32 unless x is f64.
struct NormResult {
  Value output, mean, variance;  ///< The variance is the biased one.
};
using BatchNormResult = NormResult;
KILN_API NormResult layer_norm_training(const Value& x, const Value& scale = {}, const Value& shift = {},
                                        double epsilon = 1e-5, int first_axis = -1);
/// It has no mean, and its variance is the mean square.
KILN_API NormResult rms_norm_training(const Value& x, const Value& scale = {}, double epsilon = 1e-5,
                                      int first_axis = -1);
/// The statistics are [batch, groups].
KILN_API NormResult group_norm_training(const Value& x, int64_t groups, const Value& scale = {},
                                        const Value& shift = {}, double epsilon = 1e-5);
/// Normalizes with the batch's own statistics.
KILN_API NormResult batch_norm_training(const Value& x, const Value& scale = {}, const Value& shift = {},
                                        double epsilon = 1e-5);
/// x / (bias + alpha * (the sum of squares over `size` channels) / size)^beta, with ONNX's window.
KILN_API Value lrn(const Value& x, int64_t size, double alpha = 1e-4, double beta = 0.75, double bias = 1);

// Products and windows

/// As NumPy's matmul. Transpose an operand with `transpose`: that costs nothing.
KILN_API Value matmul(const Value& a, const Value& b);

/// How a kernel slides. Each list has one entry for each spatial axis, or is empty for 1, 1, 0 and 0.
struct Window {
  /// The "same" modes pad until the output has ceil(size / stride) positions, with the odd one after or before.
  enum class Padding { given, same_upper, same_lower };

  Dims strides = {};
  Dims dilations = {};
  Dims pad_before = {};
  Dims pad_after = {};
  Padding padding = Padding::given;
};

/// Weights are [outputs, inputs / groups, kernel...], of static shape.
KILN_API Value conv(const Value& x, const Value& weights, const Value& bias = {}, const Window& window = {},
                    int64_t groups = 1);
/// Weights are [inputs, outputs / groups, kernel...]. Padding crops the output; a negative amount extends it.
KILN_API Value conv_transpose(const Value& x, const Value& weights, const Value& bias = {}, const Window& window = {},
                              int64_t groups = 1, const Dims& output_padding = {});
/// Strides default to 1, as in ONNX. For global pooling, reduce over the spatial axes.
KILN_API Value max_pool(const Value& x, const Dims& kernel, const Window& window = {}, bool ceil_mode = false);
KILN_API Value average_pool(const Value& x, const Dims& kernel, const Window& window = {}, bool ceil_mode = false,
                            bool count_padding = false);

/// The choices of ONNX's Resize. PyTorch's "nearest" is {nearest, asymmetric, floor}.
struct Resampling {
  enum class Mode { nearest, linear, cubic };
  enum class Coordinates { half_pixel, half_pixel_symmetric, pytorch_half_pixel, align_corners, asymmetric };
  enum class Rounding { half_down, half_up, floor, ceil };

  Mode mode = Mode::nearest;
  Coordinates coordinates = Coordinates::half_pixel;
  Rounding rounding = Rounding::half_down;
  /// Widens the filter when shrinking. PyTorch's `antialias` also excludes the outside, with a coefficient of -0.5.
  bool antialias = false;
  /// Whether taps outside the image count for nothing, rather than read its edge.
  bool exclude_outside = false;
  double cubic_coefficient = -0.75;
};
/// One size for each axis of x.
KILN_API Value resize(const Value& x, const Sizes& shape, const Resampling& resampling = {});
/// `scales` is a float value of rank 1, with one factor for each axis of x. Sizes round down.
KILN_API Value rescale(const Value& x, const Value& scales, const Resampling& resampling = {});

struct AttentionOptions {
  /// Broadcasts to [..., queries, keys]. A float mask is added to the scores; a boolean one keeps where true.
  Value mask = {};
  /// Query i sees keys 0 to i.
  bool causal = false;
  /// By default, 1 / sqrt(head size).
  std::optional<double> scale = {};
  /// A sliding window: query i sees no keys but i - keys_before to i + keys_after. The others cost no time.
  std::optional<int64_t> keys_before = {}, keys_after = {};
};
/// softmax(q k' * scale + mask) v, in linear memory, on [..., heads, positions, head size]. Keys and values may have
/// fewer heads, each serving a group of the queries' heads. A query that sees no key gives zeros.
KILN_API Value attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options = {});

}  // namespace kiln
