#include "graph/operation.hpp"

#include <cmath>
#include <kiln/quantization.hpp>
#include <kiln/training.hpp>

#include "builder.hpp"

#define OP(name) dnnl_graph_op_##name
#define ATTR(name) dnnl_graph_op_attr_##name

namespace kiln::dnnl {
namespace {

struct Activation {
  dnnl_graph_op_kind_t forward, backward;
  dnnl_alg_kind_t algorithm, from_result = algorithm;
};
constexpr dnnl_graph_op_kind_t none = OP(last_symbol);
constexpr Activation activation_kinds[] = {
    {OP(abs), OP(abs_backward), dnnl_eltwise_abs},
    {OP(clamp), OP(clamp_backward), dnnl_eltwise_clip_v2, dnnl_eltwise_clip_v2_use_dst_for_bwd},
    {OP(elu), OP(elu_backward), dnnl_eltwise_elu, dnnl_eltwise_elu_use_dst_for_bwd},
    {OP(exp), none, dnnl_eltwise_exp},
    {OP(gelu), OP(gelu_backward), dnnl_eltwise_gelu_erf},
    {OP(hard_sigmoid), OP(hard_sigmoid_backward), dnnl_eltwise_hardsigmoid},
    {OP(hard_swish), OP(hard_swish_backward), dnnl_eltwise_hardswish},
    {OP(leaky_relu), none, dnnl_eltwise_relu},
    {OP(log), none, dnnl_eltwise_log},
    {OP(mish), OP(mish_backward), dnnl_eltwise_mish},
    {OP(pow), none, dnnl_eltwise_pow},
    {OP(relu), OP(relu_backward), dnnl_eltwise_relu},
    {OP(round), none, dnnl_eltwise_round},
    {OP(sigmoid), OP(sigmoid_backward), dnnl_eltwise_logistic, dnnl_eltwise_logistic_use_dst_for_bwd},
    {OP(softplus), OP(softplus_backward), dnnl_eltwise_soft_relu},
    {OP(sqrt), OP(sqrt_backward), dnnl_eltwise_sqrt, dnnl_eltwise_sqrt_use_dst_for_bwd},
    {OP(square), none, dnnl_eltwise_square},
    {OP(tanh), OP(tanh_backward), dnnl_eltwise_tanh, dnnl_eltwise_tanh_use_dst_for_bwd},
};

class Translator {
 public:
  Translator(const Operation& op, const std::vector<Value>& inputs) : op_(op), inputs_(inputs) {}

  std::vector<Value> results() const {
    for (const Activation& activation : activation_kinds)
      if (is_one_of(op_.kind, activation.forward, activation.backward)) return {activated(activation)};
    switch (op_.kind) {
      case OP(add): return {number(0) + number(1)};
      case OP(subtract): return {number(0) - number(1)};
      case OP(multiply): return {number(0) * number(1)};
      case OP(divide): return {number(0) / number(1)};
      case OP(maximum): return {maximum(number(0), number(1))};
      case OP(minimum): return {minimum(number(0), number(1))};
      case OP(squared_difference): return {square(number(0) - number(1))};
      case OP(greater_equal): return {greater_equal(number(0), number(1))};
      case OP(select): return {where(cast(input(0), boolean), number(1), number(2))};
      case OP(reciprocal): return {reciprocal(number(0))};
      case OP(reorder): return {input(0)};
      case OP(type_cast): return {converted(input(0), dtype_of(op_.outputs[0].data_type))};
      case OP(gen_index):
        return {expand(along(arange(scalar(0, s32), input(0).shape()[axis(0)]), axis(0)), input(0).shape())};
      case OP(static_reshape): return {reshape(input(0), list(ATTR(shape)), whole(ATTR(special_zero), 0))};
      case OP(static_transpose): return {transpose(input(0), list(ATTR(order)))};
      case OP(concat): return {concat(numbers(), axis(0))};
      case OP(bias_add): return {number(0) + along(number(1), channel_axis())};
      case OP(bias_add_backward): return {reduce_sum(image(0), joined({0}, part_of(row_major(rank()), 2)))};
      case OP(prelu): return {leaky_relu(number(0), slope(number(1)))};
      case OP(prelu_backward): {
        const std::vector<Value> x = numbers();
        return grad({leaky_relu(x[0], slope(x[1]))}, {x[0], x[1]}, {number(2)});
      }
      case OP(matmul): return {product()};

      case OP(reduce_l1): return {reduced(dnnl_reduction_norm_lp_sum, 1)};
      case OP(reduce_l2): return {reduced(dnnl_reduction_norm_lp_sum, 2)};
      case OP(reduce_max): return {reduced(dnnl_reduction_max)};
      case OP(reduce_mean): return {reduced(dnnl_reduction_mean)};
      case OP(reduce_min): return {reduced(dnnl_reduction_min)};
      case OP(reduce_prod): return {reduced(dnnl_reduction_mul)};
      case OP(reduce_sum): return {reduced(dnnl_reduction_sum)};

      case OP(softmax): return softmax_with_statistics();
      case OP(log_softmax): return {log_softmax(number(0), axis(-1))};
      case OP(softmax_backward): return {softmax_backward(number(0), number(1), axis(1))};
      case OP(log_softmax_backward): return {log_softmax_backward(number(0), number(1), axis(-1))};

      case OP(quantize):
      case OP(dynamic_quantize): return {quantize(number(0), dtype_of(op_.outputs[0].data_type), quantization())};
      case OP(dequantize):
      case OP(dynamic_dequantize): return {dequantized()};
      default: return norm_results();
    }
  }

 private:
  const Value& input(size_t index) const {
    require(index < inputs_.size(), "there are {} inputs, which is too few", inputs_.size());
    return inputs_[index];
  }
  Value number(size_t index) const { return widened(input(index)); }
  Value flat(size_t index) const { return reshape(number(index), {-1}); }
  Value optional(size_t index) const { return index < inputs_.size() ? number(index) : Value(); }
  std::vector<Value> numbers() const {
    std::vector<Value> all;
    for (size_t i = 0; i < std::max<size_t>(inputs_.size(), 1 + (op_.kind != OP(concat))); ++i)
      all.push_back(number(i));
    return all;
  }
  Value scalar(double value, DType type = f32) const { return input(0).graph().scalar(value, type); }
  int rank() const { return input(0).rank(); }

  template <class T>
  T attribute(dnnl_graph_op_attr_t name) const {
    const auto found = op_.attributes.find(name);
    if (found == op_.attributes.end()) return {};
    require(std::holds_alternative<T>(found->second), "attribute {:#x} has another type", static_cast<int>(name));
    return std::get<T>(found->second);
  }
  Dims list(dnnl_graph_op_attr_t name) const { return attribute<std::vector<int64_t>>(name); }
  int64_t whole(dnnl_graph_op_attr_t name, int64_t usual) const { return list(name).empty() ? usual : list(name)[0]; }
  float real(dnnl_graph_op_attr_t name, float usual) const {
    return op_.attributes.contains(name) ? attribute<std::vector<float>>(name)[0] : usual;
  }
  std::string word(dnnl_graph_op_attr_t name) const { return attribute<std::string>(name); }
  int axis(int usual, dnnl_graph_op_attr_t name = ATTR(axis)) const {
    const int64_t given = whole(name, usual);
    require(given >= -rank() && given < rank(), "the axis is {}, but the rank is {}", given, rank());
    return static_cast<int>(given < 0 ? given + rank() : given);
  }

  // Images have their channels last, unless the operation says otherwise.
  int channel_axis() const { return word(ATTR(data_format)) == "NCX" ? 1 : rank() - 1; }
  Dims stored_order() const { return channel_axis() == 1 ? row_major(rank()) : channels_last(rank()); }
  Value to_image(const Value& x) const { return transpose(x, inverse(stored_order())); }
  Value image(size_t index) const { return to_image(number(index)); }
  Value from_image(const Value& x) const { return transpose(x, stored_order()); }
  Value along(const Value& list, int axis) const {
    return reshape(list, joined({-1}, Dims::filled(std::max(rank() - 1 - axis, 0), 1)));
  }

  Value activated(const Activation& activation) const {
    float alpha = real(ATTR(alpha), 0), beta = real(ATTR(beta), 1);
    dnnl_alg_kind_t algorithm = word(ATTR(mode)) == "gelu_tanh" ? dnnl_eltwise_gelu_tanh : activation.algorithm;
    if (activation.forward == OP(clamp)) alpha = real(ATTR(min), -INFINITY), beta = real(ATTR(max), INFINITY);
    if (activation.forward == OP(hard_swish)) alpha = 1.0F / 6, beta = 0.5;
    if (activation.forward == OP(softplus)) alpha = beta;
    if (activation.forward == OP(pow)) alpha = 1;
    if (op_.kind == activation.forward) return activate(algorithm, number(0), alpha, beta);
    if (uses_result(activation.from_result) && whole(ATTR(use_dst), 1)) algorithm = activation.from_result;
    return activation_backward(algorithm, number(1), number(0), alpha, beta);
  }

  Value slope(const Value& x) const {
    return x.rank() == 1 && whole(ATTR(per_channel_broadcast), 1) ? along(x, channel_axis()) : x;
  }

  Value product() const {
    const auto operand = [&](int index, dnnl_graph_op_attr_t flag) {
      Dims order = row_major(input(index).rank());
      if (order.size() < 2 || !whole(flag, 0)) return number(index);
      std::swap(order.back(), order[order.size() - 2]);
      return transpose(number(index), order);
    };
    const Value sums = matmul(operand(0, ATTR(transpose_a)), operand(1, ATTR(transpose_b)));
    return inputs_.size() > 2 ? sums + number(2) : sums;
  }

  Value reduced(dnnl_alg_kind_t algorithm, float p = 0) const {
    const Dims axes = list(ATTR(axes));
    const Value kept = reduction(algorithm, number(0), axes, p);
    return whole(ATTR(keep_dims), 0) || axes.empty() ? kept : squeeze(kept, axes);
  }

  std::vector<Value> softmax_with_statistics() const {
    const Value x = number(0), y = softmax(x, axis(1)), largest = reduce_max(x, {axis(1)}, true);
    const Value statistics = largest + log(reduce_sum(exp(x - largest), {axis(1)}, true));
    if (word(ATTR(mode)) != "inf_as_zero") return {y, statistics};
    return {where(is_nan(y), 0, y), where(is_inf(largest), largest, statistics)};
  }

  Quantization quantization() const {
    const bool is_whole_tensor = is_one_of(word(ATTR(qtype)), "", "per_tensor");
    Quantization given{optional(1), inputs_.size() > 2 ? input(2) : Value(),
                       is_whole_tensor || word(ATTR(qtype)) == "per_group" ? -1 : axis(1)};
    if (given.scale) return given;
    const auto scales = attribute<std::vector<float>>(ATTR(scales));
    const auto zeros = attribute<std::vector<int64_t>>(ATTR(zps));
    require(!scales.empty(), "there are no scales");
    given.scale = input(0).graph().constant(view(scales.data(), {std::ssize(scales)}));
    // oneDNN gives a convolution's scales to its outputs, whichever axis is named, and programs rely on that.
    if (!is_whole_tensor && input(0).shape()[axis(1)] != std::ssize(scales))
      given.axis = input(0).shape().back() == std::ssize(scales) ? -1 : 0;
    const std::vector<int32_t> narrow(zeros.begin(), zeros.end());
    if (!narrow.empty()) given.zero_point = input(0).graph().constant(view(narrow.data(), {std::ssize(narrow)}));
    return given;
  }

  Value dequantized() const {
    Quantization given = quantization();
    const Dims groups = list(ATTR(group_shape));
    const auto is_grouped = [](int64_t group) { return group > 1; };
    if (std::ranges::count_if(groups, is_grouped) > 1)
      return (given.zero_point ? number(0) - spread(number(2), input(0).shape()) : number(0)) *
             spread(given.scale, input(0).shape());
    if (const auto* group = std::ranges::find_if(groups, is_grouped); group != groups.end())
      given.axis = static_cast<int>(group - groups.begin()), given.group = *group;
    return dequantize(input(0), given);
  }

  std::vector<Value> norm_results() const {
    const float epsilon = real(ATTR(epsilon), 1e-5F), momentum = real(ATTR(momentum), 0.5F);
    const auto with_statistics = [](const Value& y, const NormResult& norm) {
      return std::vector{y, norm.mean, norm.variance};
    };
    switch (op_.kind) {
      case OP(batch_norm_inference):
        return {from_image(batch_norm(image(0), flat(3), flat(4), flat(1), flat(2), epsilon))};
      case OP(batch_norm_forward_training): {
        const NormResult norm = batch_norm_training(image(0), optional(3), optional(4), epsilon);
        return {from_image(norm.output), number(1) * momentum + norm.mean * (1 - momentum),
                number(2) * momentum + norm.variance * (1 - momentum), norm.mean, norm.variance};
      }
      case OP(batch_norm_backward): {
        const NormGradients gradients =
            batch_norm_backward(image(1), image(0), number(2), rsqrt(number(3) + epsilon), optional(4));
        return {from_image(gradients.x), gradients.scale, gradients.shift};
      }
      case OP(group_norm): {
        const NormResult norm =
            group_norm_training(image(0), whole(ATTR(groups), 1), optional(1), optional(2), epsilon);
        return with_statistics(from_image(norm.output), norm);
      }
      case OP(layer_norm): {
        const NormResult norm =
            layer_norm_training(number(0), optional(1), optional(2), epsilon, axis(-1, ATTR(begin_norm_axis)));
        return with_statistics(norm.output, norm);
      }
      case OP(layer_norm_backward): {
        const NormGradients gradients = layer_norm_backward(number(1), number(0), number(2), rsqrt(number(3) + epsilon),
                                                            optional(4), axis(-1, ATTR(begin_norm_axis)));
        return {gradients.x, gradients.scale, gradients.shift};
      }
      case OP(rms_norm): return {rms_norm(number(0), optional(1), epsilon, axis(-1, ATTR(begin_norm_axis)))};
      default: return {window_result()};
    }
  }

  Window window() const {
    const std::string padding = word(ATTR(auto_pad));
    Window given{list(ATTR(strides)), part_of(list(ATTR(dilations)), 0, rank() - 2)};
    if (is_one_of(padding, "same_upper", "SAME_UPPER")) given.padding = Window::Padding::same_upper;
    if (is_one_of(padding, "same_lower", "SAME_LOWER")) given.padding = Window::Padding::same_lower;
    if (is_one_of(padding, "", "none", "None"))
      given.pad_before = list(ATTR(pads_begin)), given.pad_after = list(ATTR(pads_end));
    return given;
  }

  /// On stored images and weights.
  Value convolved(bool is_transposed, const Value& x, Value weights, const Value& bias = {}) const {
    const int64_t groups = whole(ATTR(groups), 1);
    require(weights.rank() == rank() && rank() > 2 && groups > 0, "the weights are {} in {} groups", weights.shape(),
            groups);
    if (!word(ATTR(weights_format)).ends_with('X'))
      weights = transpose(weights, joined({rank() - 1, rank() - 2}, row_major(rank() - 2)));
    if (!is_transposed) return from_image(conv(to_image(x), weights, bias, window(), groups));
    return from_image(conv_transpose(to_image(x), weights, bias, window(), groups, list(ATTR(output_padding))));
  }

  Value pooled(const Value& x) const {
    const bool rounds_up = word(ATTR(rounding_type)) == "ceil";
    if (is_one_of(op_.kind, OP(max_pool), OP(max_pool_backward)))
      return from_image(max_pool(to_image(x), list(ATTR(kernel)), window(), rounds_up));
    return from_image(average_pool(to_image(x), list(ATTR(kernel)), window(), rounds_up, !whole(ATTR(exclude_pad), 0)));
  }

  Value interpolated(const Value& x) const {
    const Value source = to_image(x);
    Dims sizes = list(ATTR(sizes));
    const auto scales = attribute<std::vector<float>>(ATTR(scales));
    for (int axis = sizes.size(); axis < std::min<int64_t>(std::ssize(scales), rank() - 2); ++axis)
      sizes.push_back(static_cast<int64_t>(static_cast<float>(source.shape()[axis + 2]) * scales[axis]));
    return from_image(resampling(word(ATTR(mode)) == "nearest" ? dnnl_resampling_nearest : dnnl_resampling_linear,
                                 source, joined(part_of(source.shape(), 0, 2), sizes)));
  }

  /// The gradient of a linear operator, whose argument has the result's shape and is never computed.
  Value linear_gradient(const Value& dy, dnnl_graph_op_attr_t shape_name,
                        const std::function<Value(const Value&)>& forward) const {
    const Value x = expand(reduce_sum(dy), list(shape_name).empty() ? shape_of(op_.outputs[0]) : list(shape_name));
    return grad({forward(x)}, {x}, {dy})[0];
  }

  Value window_result() const {
    const bool is_transposed =
        is_one_of(op_.kind, OP(conv_transpose), OP(conv_transpose_backward_data), OP(conv_transpose_backward_weights));
    const Value x = number(0);
    switch (op_.kind) {
      case OP(convolution):
      case OP(conv_transpose): return convolved(is_transposed, x, number(1), optional(2));
      case OP(convolution_backward_data):
        return linear_gradient(x, ATTR(dst_shape),
                               [&](const Value& data) { return convolved(false, data, number(1)); });
      case OP(conv_transpose_backward_data): return convolved(false, x, number(1));
      case OP(convolution_backward_weights):
      case OP(conv_transpose_backward_weights):
        return linear_gradient(number(1), ATTR(weights_shape),
                               [&](const Value& weights) { return convolved(is_transposed, x, weights); });
      case OP(max_pool):
      case OP(avg_pool): return pooled(x);
      case OP(max_pool_backward): return grad({pooled(x)}, {x}, {number(1)})[0];
      case OP(avg_pool_backward):
        return linear_gradient(x, ATTR(src_shape), [&](const Value& data) { return pooled(data); });
      case OP(interpolate): return interpolated(x);
      default: return grad({interpolated(x)}, {x}, {number(1)})[0];
    }
  }

  const Operation& op_;
  const std::vector<Value>& inputs_;
};

}  // namespace

bool is_supported(const Operation& op) {
  // These may take sizes as a last input, whose elements are not known when a partition is compiled.
  const bool reduces = op.kind >= OP(reduce_l1) && op.kind <= OP(reduce_sum);
  const size_t most_inputs = reduces || is_one_of(op.kind, OP(interpolate), OP(avg_pool_backward)) ? 1
                             : is_one_of(op.kind, OP(interpolate_backward), OP(convolution_backward_data),
                                         OP(convolution_backward_weights), OP(conv_transpose_backward_weights))
                                 ? 2
                                 : SIZE_MAX;
  const auto mode = op.attributes.find(ATTR(coordinate_transformation_mode));
  const auto* coordinates = mode == op.attributes.end() ? nullptr : std::get_if<std::string>(&mode->second);
  return !is_one_of(op.kind, OP(wildcard), OP(end), OP(dropout)) && op.kind < none && op.inputs.size() <= most_inputs &&
         (!coordinates || *coordinates == "half_pixel");
}

std::vector<Value> translate(const Operation& operation, const std::vector<Value>& inputs) {
  try {
    std::vector<Value> results = Translator(operation, inputs).results();
    require(results.size() >= operation.outputs.size(), "there are {} outputs, which is too many",
            operation.outputs.size());
    return results;
  } catch (const Error& error) {
    throw Refusal(error.kind() == Error::Kind::invalid ? dnnl_invalid_shape : dnnl_unimplemented,
                  text("operation {} ({}): {}", operation.id, operation.name, error.what()));
  }
}

}  // namespace kiln::dnnl
