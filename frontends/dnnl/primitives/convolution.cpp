// Convolution and deconvolution.
#include <kiln/quantization.hpp>

#include "primitives/products.hpp"

namespace kiln::dnnl {
namespace {

constexpr int scales = DNNL_ARG_ATTR_SCALES, zero_points = DNNL_ARG_ATTR_ZERO_POINTS;

/// A convolution or a deconvolution on oneDNN's weights: [groups, outputs, inputs, kernel...], or without the groups.
struct Filter {
  Window window;
  bool is_transposed = false;
  Dims result = {};  ///< Its sizes, which the others don't fix for a deconvolution.

  /// Bytes give s32, unless it is transposed.
  Value operator()(const Value& x, const Value& weights, const Value& x_zero = {}, const Value& bias = {}) const {
    Dims shape = weights.shape();
    if (shape.size() == x.rank()) shape.insert(0, 1);
    // Frameworks pass a sequence as an image of one row.
    if (x.rank() > 3 && !is_transposed && x.shape()[2] == 1 && shape[3] == 1 && window.pad_before[0] == 0 &&
        window.pad_after[0] == 0) {
      const Filter row{{part_of(window.strides, 1), part_of(window.dilations, 1), part_of(window.pad_before, 1),
                        part_of(window.pad_after, 1)}};
      return unsqueeze(row(squeeze(x, {2}), squeeze(reshape(weights, shape), {3}), x_zero, bias), {2});
    }
    const int64_t groups = shape[0];
    const Dims kernel = part_of(shape, 3);
    if (is_transposed) return transposed(x, reshape(weights, shape), x_zero, bias);
    const Value joint = reshape(weights, joined({groups * shape[1], shape[2]}, kernel));
    return is_float(x.dtype()) ? conv(x, joint, bias, window, groups)
                               : conv_integer(x, joint, x_zero, {}, window, groups);
  }

  Value transposed(const Value& x, const Value& grouped, const Value& x_zero, const Value& bias) const {
    const Dims shape = grouped.shape(), kernel = part_of(shape, 3);
    Dims swap = row_major(shape.size()), extra;
    std::swap(swap[1], swap[2]);
    for (int axis = 0; axis < kernel.size(); ++axis)
      extra.push_back(result[axis + 2] + window.pad_before[axis] + window.pad_after[axis] - 1 -
                      (x.shape()[axis + 2] - 1) * window.strides[axis] - (kernel[axis] - 1) * window.dilations[axis]);
    const Value weights = reshape(transpose(grouped, swap), joined({shape[0] * shape[2], shape[1]}, kernel));
    if (is_float(x.dtype())) return conv_transpose(x, weights, bias, window, shape[0], extra);
    return conv_transpose(dequantize(x, {x.graph().scalar(1), x_zero}), unscaled(weights), bias, window, shape[0],
                          extra);
  }
};

void check_sizes(const Builder& b, const ProductArguments& role, const Filter& filter) {
  const Dims source = b.dims(role.src), result = b.dims(role.dst);
  Dims weights = b.dims(role.weights);
  require(element_count(weights) > 0, "weights of {} are empty", weights);
  if (weights.size() == source.size()) weights.insert(0, 1);
  bool fits = source.size() >= 3 && source.size() <= 5 && result.size() == source.size() &&
              weights.size() == source.size() + 1 && source[0] == result[0] && source[1] == weights[0] * weights[2] &&
              result[1] == weights[0] * weights[1] && (!b.has(role.bias) || b.dims(role.bias) == Dims{result[1]});
  const Window& window = filter.window;
  for (int axis = 0; fits && axis < window.strides.size(); ++axis) {
    const int64_t large = (filter.is_transposed ? result : source)[axis + 2],
                  small = (filter.is_transposed ? source : result)[axis + 2];
    const int64_t slack =
        large + window.pad_before[axis] + window.pad_after[axis] - (weights[axis + 3] - 1) * window.dilations[axis] - 1;
    fits = window.strides[axis] > 0 && window.dilations[axis] > 0 && window.pad_before[axis] >= 0 &&
           slack / window.strides[axis] + 1 == small;
  }
  require(fits, "a source of {}, weights of {} and a result of {} don't fit the strides {} and the padding {} and {}",
          source, b.dims(role.weights), result, window.strides, window.pad_before, window.pad_after);
}

/// The convolution of x with an argument's weights, with their scales and the bias. `layer` is 0, or the flag of a
/// depthwise post-op's arguments.
Value add_layer(Builder& b, const Filter& filter, Value x, int layer, Value x_scale, Value x_zero) {
  Value weights = b.input(layer | DNNL_ARG_WEIGHTS);
  const Value bias = b.number(layer | DNNL_ARG_BIAS);
  const int rank = x.rank(), output_axes = weights.rank() == rank ? 1 : 3;
  Value scale = size_of(weights.dtype()) == 1 ? b.factors(scales, layer | DNNL_ARG_WEIGHTS, output_axes) : Value();
  if (scale) {
    const int mask = b.find_factors(scales | layer | DNNL_ARG_WEIGHTS)->mask;
    support(mask != 2, "scales that are the same for all groups");
    if (mask)
      scale = expand(scale, joined(part_of(weights.shape(), 0, weights.rank() - rank + 1), Dims::filled(rank - 1, 1)));
    scale = along_channels(scale, rank);
  }
  const auto is_bytes = [](const Value& value) { return is_one_of(value.dtype(), s8, u8); };
  if (!is_bytes(x) || !is_bytes(weights) || (x_zero && element_count(x_zero.shape()) > 1)) {
    if (x_zero) x = widened(x) - widened(std::exchange(x_zero, {}));
    // A deconvolution stores its sums before anything is added to them, so they must stay f32.
    if (!filter.is_transposed) x = multiplicand(b, x), weights = multiplicand(b, weights);
    if (filter.is_transposed || x.dtype() != weights.dtype()) x = widened(x), weights = widened(weights);
  }
  scale = times(x_scale, scale);
  // Kiln keeps 3x3 weights in f32, for Winograd's sake. As 1x3x3, they go to the bf16 instructions.
  if (b.options.direct_arithmetic && x.dtype() == bf16 && rank == 4 && weights.rank() == 4 && x.shape()[2] > 1) {
    const Window& flat = filter.window;
    const Window deep{joined({1}, flat.strides), joined({1}, flat.dilations), joined({0}, flat.pad_before),
                      joined({0}, flat.pad_after)};
    return scaled_and_shifted(squeeze(conv(unsqueeze(x, {2}), unsqueeze(weights, {2}), {}, deep), {2}), scale,
                              bias ? along_channels(bias, rank) : bias);
  }
  if (!scale && x.dtype() == f32) return filter(x, weights, {}, bias);
  return scaled_and_shifted(filter(x, weights, x_zero), scale, bias ? along_channels(bias, rank) : bias);
}

/// Applies the post-ops up to the depthwise one, and then that.
Value add_depthwise(Builder& b, Value x, size_t index) {
  constexpr int layer = DNNL_ARG_ATTR_POST_OP_DW;
  const PostOp& op = b.attributes().post_ops.list[index];
  support(x.rank() == 4, "a depthwise post-op on anything but an image");
  for (size_t earlier = 0; earlier < index; ++earlier) x = b.post_op(earlier, x, activations | binaries | prelus);
  const Value scale = b.factors(scales, DNNL_ARG_DST);
  x = converted(scale ? widened(x) / scale : x, dtype_of(b.type(DNNL_ARG_DST)));
  Dims shape = x.shape();
  Window window{{op.stride, op.stride}, {}, {op.padding, op.padding}};
  for (int axis = 2; axis < 4; ++axis) {
    shape[axis] = (shape[axis] + op.stride - 1) / op.stride;
    window.pad_after.push_back((shape[axis] - 1) * op.stride + op.kernel - x.shape()[axis] - op.padding);
  }
  b.declare(layer | DNNL_ARG_WEIGHTS, Layout::dense({shape[1], 1, 1, op.kernel, op.kernel}, op.weights_type));
  if (op.bias_type) b.declare(layer | DNNL_ARG_BIAS, Layout::dense({shape[1]}, op.bias_type));
  for (int argument : {DNNL_ARG_DST, layer | DNNL_ARG_DST})
    b.declare(argument, b.layout(DNNL_ARG_DST).like(shape, op.type));
  return add_layer(b, {window}, x, layer, scale, {});
}

void add_convolution(Builder& b) {
  const ProductArguments role(b.primitive().propagation);
  const auto algorithm = static_cast<dnnl_alg_kind_t>(b.primitive().parameter<int>(dnnl_query_alg_kind));
  const Filter filter{b.window(), b.primitive().kind == dnnl_deconvolution, b.dims(role.dst)};
  require(filter.is_transposed
              ? is_one_of(algorithm, dnnl_deconvolution_direct, dnnl_deconvolution_winograd)
              : is_one_of(algorithm, dnnl_convolution_direct, dnnl_convolution_winograd, dnnl_convolution_auto),
          "{} is not this primitive's algorithm", algorithm);
  check_sizes(b, role, filter);
  const Dims filters = b.dims(role.weights);
  b.options.direct_arithmetic = is_one_of(algorithm, dnnl_convolution_direct, dnnl_deconvolution_direct);
  support(b.options.direct_arithmetic || algorithm == dnnl_convolution_auto ||
              (b.type(role.src) == dnnl_f32 && part_of(filters, filters.size() - 2) == Dims{3, 3}),
          "Winograd's algorithm for anything but 3x3 in f32");
  for (int argument : {role.src, role.dst, role.bias}) b.choose(argument, channels_last(filter.result.size()));
  const bool has_sums =
      !b.layout(role.src).is_empty() && !b.layout(role.dst).is_empty() && !b.layout(role.weights).is_empty();
  const auto zeros = [&](int argument) { return expand(b.graph().scalar(0), b.dims(argument)); };
  if (!b.is_forward()) {
    b.choose(role.weights, {});
    if (has_sums) return add_product_backward(b, filter);
    const int argument = role.propagation == dnnl_backward_data ? role.src : role.weights;
    b.output(argument, zeros(argument));
    if (b.has(role.bias))
      b.output(role.bias, reduce_sum(b.number(role.dst), joined({0}, part_of(row_major(filter.result.size()), 2))));
    return;
  }

  b.choose_packed(role.weights, {});
  const bool is_quantized = bits_of(b.type(role.weights)) <= 8, has_zeros = is_whole(b.type(role.src));
  const Value x_scale = is_quantized ? b.factors(scales, role.src) : Value(),
              x_zero = has_zeros ? b.factors(zero_points, role.src, 2) : Value();
  Value y = zeros(role.dst);
  if (has_sums)
    y = add_layer(b, filter, b.input(role.src), 0, x_scale, x_zero);
  else if (b.accept_factors(scales | role.weights); b.has(role.bias))
    y = y + along_channels(b.number(role.bias), y.rank());
  const std::vector<PostOp>& post_ops = b.attributes().post_ops.list;
  const size_t depthwise = std::ranges::find(post_ops, dnnl_convolution, &PostOp::kind) - post_ops.begin();
  if (depthwise < post_ops.size()) y = add_depthwise(b, y, depthwise);
  b.finish(y, all_post_ops, is_quantized ? std::optional(2) : std::nullopt, has_zeros ? std::optional(2) : std::nullopt,
           depthwise < post_ops.size() ? depthwise + 1 : 0);
}

}  // namespace
}  // namespace kiln::dnnl

using namespace kiln::dnnl;

#define KILN_WINDOW \
  const dnnl_dims_t strides, const dnnl_dims_t dilations, const dnnl_dims_t before, const dnnl_dims_t after
#define KILN_CONVOLUTION(kind)                                                                                         \
  dnnl_status_t dnnl_##kind##_forward_primitive_desc_create(                                                           \
      dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation, dnnl_alg_kind_t algorithm,      \
      const Layout* src, const Layout* weights, const Layout* bias, const Layout* dst, KILN_WINDOW,                    \
      const_dnnl_primitive_attr_t attr) {                                                                              \
    return create(made, engine, attr,                                                                                  \
                  ProductArguments(propagation)                                                                        \
                      .request(dnnl_##kind, src, weights, bias, dst,                                                   \
                               window_parameters(algorithm, src, strides, dilations, before, after)),                  \
                  add_convolution);                                                                                    \
  }                                                                                                                    \
  dnnl_status_t dnnl_##kind##_backward_data_primitive_desc_create(                                                     \
      dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_alg_kind_t algorithm, const Layout* diff_src,            \
      const Layout* weights, const Layout* diff_dst, KILN_WINDOW, const_dnnl_primitive_desc_t,                         \
      const_dnnl_primitive_attr_t attr) {                                                                              \
    return dnnl_##kind##_forward_primitive_desc_create(made, engine, dnnl_backward_data, algorithm, diff_src, weights, \
                                                       nullptr, diff_dst, strides, dilations, before, after, attr);    \
  }                                                                                                                    \
  dnnl_status_t dnnl_##kind##_backward_weights_primitive_desc_create(                                                  \
      dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_alg_kind_t algorithm, const Layout* src,                 \
      const Layout* diff_weights, const Layout* diff_bias, const Layout* diff_dst, KILN_WINDOW,                        \
      const_dnnl_primitive_desc_t, const_dnnl_primitive_attr_t attr) {                                                 \
    return dnnl_##kind##_forward_primitive_desc_create(made, engine, dnnl_backward_weights, algorithm, src,            \
                                                       diff_weights, diff_bias, diff_dst, strides, dilations, before,  \
                                                       after, attr);                                                   \
  }

KILN_CONVOLUTION(convolution)
KILN_CONVOLUTION(deconvolution)
