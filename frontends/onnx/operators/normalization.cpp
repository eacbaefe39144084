// Softmax and the norms.
#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

double epsilon(const Node& node) { return node.number("epsilon", 1e-5F); }

/// An input in the type of input 0: a norm's parameters may have their own.
Value parameter(const Node& node, int input) { return cast(node[input], node[0].dtype()); }

Value hardmax(const Value& x, int axis) { return cast(equal(positions(x, axis), argmax(x, axis, true)), x.dtype()); }

template <Value (*normalize)(const Value&, int)>
Results convert_softmax(const Node& node) {
  const Value x = node[0];
  const bool spans_later_axes = node.opset() < 13;
  const int axis = node.axis(x.rank(), spans_later_axes ? 1 : -1);
  if (!spans_later_axes || axis == x.rank() - 1) return normalize(x, axis);
  return reshape(normalize(flatten_at(x, axis), 1), shape_of(x));
}

Results convert_layer_norm(const Node& node) {
  const Value x = node[0];
  const int axis = node.axis(x.rank(), -1);
  const auto [y, mean, variance] = layer_norm_training(x, node[1], node.optional(2), epsilon(node), axis);
  if (!node.wants(1) && !node.wants(2)) return y;
  const Dims axes = axes_between(axis, x.rank());
  const DType stash = node.dtype("stash_type", f32);
  return {y, unsqueeze(cast(mean, stash), axes), unsqueeze(cast(rsqrt(variance + epsilon(node)), stash), axes)};
}

Results convert_rms_norm(const Node& node) {
  const Value x = node[0];
  const Value scale = node[1];
  const int axis = node.axis(x.rank(), -1);
  if (scale.dtype() == x.dtype()) return rms_norm(x, scale, epsilon(node), axis);
  return cast(rms_norm(x, {}, epsilon(node), axis), scale.dtype()) * scale;
}

Results convert_group_norm(const Node& node) {
  const int64_t groups = node.positive("num_groups");
  // Before opset 21, scale and bias had one element for each group.
  const auto for_channels = [&](const Value& values) {
    const Value channels = size_at(node[0], 1);
    return node.opset() < 21 && values.shape() == Dims{groups} ? repeat_each(values, 0, channels / groups, channels)
                                                               : values;
  };
  return group_norm(node[0], groups, for_channels(node[1]), for_channels(node[2]), epsilon(node));
}

Results convert_batch_norm(const Node& node) {
  if (!node.flag("spatial", true)) unsupported("spatial = 0 is not supported");
  const Value scale = parameter(node, 1);
  const Value shift = parameter(node, 2);
  if (!node.flag("training_mode"))
    return batch_norm(node[0], parameter(node, 3), parameter(node, 4), scale, shift, epsilon(node));
  const NormResult result = batch_norm_training(node[0], scale, shift, epsilon(node));
  const double momentum = node.number("momentum", 0.9F);
  const auto running = [&](const Value& old, const Value& batch) {
    return old * momentum + cast(batch, old.dtype()) * (1 - momentum);
  };
  return {result.output, running(node[3], result.mean), running(node[4], result.variance)};
}

Results convert_lrn(const Node& node) {
  return lrn(node[0], node.positive("size"), node.number("alpha", 1e-4F), node.number("beta", 0.75),
             node.number("bias", 1));
}

Results convert_lp_normalization(const Node& node) {
  const Value x = widen(node[0]);
  const Dims axes = {node.axis(x.rank(), -1)};
  const int64_t p = node.integer("p", 2);
  if (p != 1 && p != 2) invalid("p is {}; expected 1 or 2", p);
  const Value norm = p == 1 ? reduce_sum(abs(x), axes, true) : sqrt(reduce_sum(square(x), axes, true));
  return cast(where(equal(norm, 0), 0, x / norm), node[0].dtype());
}

Results convert_mean_variance_normalization(const Node& node) {
  const Value x = widen(node[0]);
  const Dims axes = node.has("axes") ? Dims(node.integers("axes")) : Dims{0, 2, 3};
  return cast((x - reduce_mean(x, axes, true)) / (sqrt(reduce_variance(x, axes, true)) + 1e-9), node[0].dtype());
}

}  // namespace

Converters normalization_converters() {
  return {
      {"BatchNormalization", convert_batch_norm},
      {"GroupNormalization", convert_group_norm},
      {"Hardmax", convert_softmax<hardmax>},
      {"InstanceNormalization",
       [](const Node& node) -> Results { return instance_norm(node[0], node[1], node[2], epsilon(node)); }},
      {"LRN", convert_lrn},
      {"LayerNormalization", convert_layer_norm},
      {"LogSoftmax", convert_softmax<log_softmax>},
      {"LpNormalization", convert_lp_normalization},
      {"MeanVarianceNormalization", convert_mean_variance_normalization},
      {"RMSNormalization", convert_rms_norm},
      {"Softmax", convert_softmax<softmax>},
  };
}

}  // namespace kiln::onnx
