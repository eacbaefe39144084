#include "ops/conv.hpp"

#include <numeric>

#include "ops/norms.hpp"
#include "ops/window.hpp"

namespace kiln {
namespace ops {
namespace {

/// The outputs of a transposed convolution that are a whole number of strides apart make an ordinary convolution,
/// with no zeros to multiply: a phase. This lays the phases into one result.
/// Inputs: x, for its shape, and then the phases in row-major order; each broadcasts to its place.
class Interleave final : public Operator {
 public:
  /// Each spatial size is x's times the stride, plus the excess.
  Interleave(const Dims& strides, const Dims& excess, int64_t channels)
      : strides_(strides), excess_(excess), channels_(channels) {}
  std::string_view name() const override { return "conv_transpose"; }
  Role role(int input) const override { return input == 0 ? Role::shape : Role::fused; }

  TensorType infer(Arguments arguments) const override {
    Dims shape = arguments[0].shape;
    shape[1] = channels_;
    for (int axis = 0; axis < strides_.size(); ++axis) {
      int64_t& size = shape[axis + 2];
      if (size == dynamic) continue;
      size = checked_add(checked_multiply(size, strides_[axis]), excess_[axis]);
      require(size >= 0, "the padding crops more than the whole output on axis {}", axis + 2);
    }
    return {arguments[0].dtype, shape};
  }

  Field lower(const Lowering& lowering) const override {
    const auto& [dtype, shape] = lowering.result;
    const Dims order = channels_last_order(shape.size());
    // The phases can be written in place only where channels are contiguous.
    const auto& destination = lowering.schedule.destination;
    const Access whole =
        destination && destination->strides[1] == 1 ? *destination : lowering.schedule.temporary(dtype, shape, order);
    Dims phase = Dims::filled(strides_.size(), 0);
    for (Field* part : lowering.fields.subspan(1)) {
      Access slot = whole;
      Dims extents = shape;
      for (int axis = 0; axis < strides_.size(); ++axis) {
        slice_access(slot, axis + 2, phase[axis], strides_[axis]);
        extents[axis + 2] = std::max<int64_t>(ceil_div(shape[axis + 2] - phase[axis], strides_[axis]), 0);
      }
      Field field = lowering.schedule.viewable(*part);
      field.broadcast(extents);
      lowering.schedule.store_into(field, slot);
      next_index(phase, strides_);
    }
    return Field::load(whole, shape);
  }

 private:
  Dims strides_, excess_;
  int64_t channels_;
};

/// The convolution that gives one phase, or no value if no tap reaches it. The weights are laid out as conv's.
Value phase_of(const Value& x, Value weights, const Value& bias, const Window& window, int64_t groups,
               const Dims& excess, const Dims& phase) {
  Window inner{.strides = Dims::filled(phase.size(), 1)};
  for (int axis = 0; axis < phase.size(); ++axis) {
    const int64_t stride = window.strides[axis], dilation = window.dilations[axis], common = std::gcd(stride, dilation);
    const auto distance = [&](int64_t tap) { return phase[axis] + window.pad_before[axis] - tap * dilation; };
    int64_t last = weights.shape()[axis + 2] - 1;
    while (last >= 0 && distance(last) % stride != 0) --last;
    if (last < 0) return {};
    weights = slice(weights, {axis + 2}, {last}, {INT64_MIN}, {-stride / common});
    inner.dilations.push_back(dilation / common);
    inner.pad_before.push_back(-distance(last) / stride);
    inner.pad_after.push_back(ceil_div(excess[axis] - phase[axis], stride) +
                              (weights.shape()[axis + 2] - 1) * inner.dilations.back() - inner.pad_before.back());
  }
  return add_node<Conv>(bias ? std::vector{x, weights, bias} : std::vector{x, weights}, inner, groups, true);
}

}  // namespace

Window checked_window(const Value& x, const Value& weights, const Window& window, int64_t groups) {
  const Dims shape = weights.shape();
  require(shape.size() >= 3 && shape.size() == x.rank(), "x is {} and the weights are {}, expected one rank, of 3 to 5",
          x.shape(), shape);
  if (!is_static(shape)) unsupported("the weights' shape {} must be static", shape);
  require(groups > 0 && shape[0] % groups == 0, "the weights {} do not divide into {} groups", shape, groups);
  return completed(window, kernel_of(shape));
}

void make_depthwise_if_quicker(Value& x, const Dims& weights, int64_t& groups) {
  const int64_t outputs = weights[0], multiplier = outputs / groups;
  if (groups == 1 || x.shape()[1] != groups || weights[1] != 1 || multiplier <= 1 || multiplier >= 8) return;
  const Tensor repeats(s32, {outputs});
  for (int64_t i = 0; i < outputs; ++i) repeats.data<int32_t>()[i] = static_cast<int32_t>(i / multiplier);
  x = gather(x, x.graph().constant(repeats), 1);
  groups = outputs;
}

std::shared_ptr<const Conv> Conv::mixed(DType result, int zero_point) const {
  const auto copy = std::make_shared<Conv>(*this);
  copy->result_ = result;
  copy->zero_point_ = zero_point;
  return copy;
}

TensorType Conv::infer(Arguments arguments) const {
  const Argument &x = arguments[0], &weights = arguments[1];
  if (!result_) {
    require_float(x.dtype, "x");
    require_same_type(x.dtype, weights.dtype, "the weights' type");
  }
  require(may_equal(x.shape[1], weights.shape[1] * groups_),
          "x {} has {} channels, expected {} for these weights and {} group(s)", x.shape, x.shape[1],
          weights.shape[1] * groups_, groups_);
  if (arguments.size() > 2) {
    require_same_type(x.dtype, arguments[2].dtype, "the bias");
    require(may_equal(arguments[2].shape[0], weights.shape[0]), "the bias has {} elements, expected {}",
            arguments[2].shape[0], weights.shape[0]);
  }
  return {result_.value_or(x.dtype),
          joined({x.shape[0], weights.shape[0]},
                 place(window_, kernel_of(weights.shape), x.shape, false, is_phase_).outputs)};
}

std::optional<Step> Conv::weights_use(Arguments) const {
  return Step{Convolution{{.strides = window_.strides}, groups_}};
}

Field Conv::lower(const Lowering& lowering) const {
  Schedule& schedule = lowering.schedule;
  const auto& [dtype, shape] = lowering.result;
  Field sum = lowering.filled(0);
  if (element_count(lowering.field(0).shape) > 0) {
    Source x = schedule.source(lowering.field(0));
    x.zero_point = zero_point_;
    const Source weights = schedule.source(lowering.field(1));
    const Convolution nest{place(window_, kernel_of(weights.shape), x.shape, false).geometry, groups_};
    // A depthwise convolution works in any layout, so it keeps the one that it is given.
    const bool depthwise = groups_ > 1 && groups_ == shape[1] && groups_ == x.shape[1];
    sum = schedule.add_nest({nest, shape, {x, weights}}, expr::compute_type(dtype),
                            depthwise ? memory_order(x.shape, x.strides) : channels_last_order(shape.size()));
  }
  std::vector<Field*> terms = {&sum};
  if (lowering.fields.size() > 2) terms.push_back(lowering.fields[2]);
  return schedule.combine(terms, shape, dtype, [](FieldBuilder&, auto x) { return x.size() > 1 ? x[0] + x[1] : x[0]; });
}

}  // namespace ops

Value conv(const Value& x, const Value& weights, const Value& bias, const Window& window, int64_t groups) {
  std::vector<Value> inputs = {x, weights};
  const Window complete = ops::as_operator("conv", [&] {
    const Window checked = ops::checked_window(x, weights, window, groups);
    if (bias) inputs.push_back(ops::along_channels(bias, x.rank(), "the bias"));
    return checked;
  });
  ops::make_depthwise_if_quicker(inputs[0], weights.shape(), groups);
  return ops::add_node<ops::Conv>(inputs, complete, groups, false);
}

Value conv_transpose(const Value& x, const Value& weights, const Value& bias, const Window& window, int64_t groups,
                     const Dims& output_padding) {
  const Dims shape = weights.shape();
  Value shaped_bias;
  Dims excess;
  Window complete;
  ops::as_operator("conv_transpose", [&] {
    complete = ops::checked_window(x, weights, window, groups);
    shaped_bias = ops::along_channels(bias, x.rank(), "the bias");
    const int axes = x.rank() - 2;
    require(output_padding.empty() || output_padding.size() == axes, "output_padding has {} entries, expected {}",
            output_padding.size(), axes);
    if (element_count(complete.strides) > 4096) unsupported("strides {} multiply to more than 4096", complete.strides);
    for (int axis = 0; axis < axes; ++axis) {
      const int64_t extra = output_padding.empty() ? 0 : output_padding[axis];
      require(extra >= 0 && extra <= INT32_MAX, "output_padding holds {}, expected 0 to {}", extra, INT32_MAX);
      const int64_t unpadded = (shape[axis + 2] - 1) * complete.dilations[axis] + 1 + extra - complete.strides[axis];
      if (window.padding != Window::Padding::given) {
        const int64_t half = floor_div(unpadded, 2);
        complete.pad_before[axis] = window.padding == Window::Padding::same_upper ? half : unpadded - half;
        complete.pad_after[axis] = unpadded - complete.pad_before[axis];
      }
      excess.push_back(unpadded - complete.pad_before[axis] - complete.pad_after[axis]);
    }
  });

  const Dims kernel = ops::kernel_of(shape);
  Dims swap = identity_order(shape.size() + 1);
  std::swap(swap[1], swap[2]);
  const Value swapped =
      reshape(transpose(reshape(weights, joined({groups, shape[0] / groups, shape[1]}, kernel)), swap),
              joined({groups * shape[1], shape[0] / groups}, kernel));
  std::vector<Value> inputs = {x};
  Dims phase = Dims::filled(kernel.size(), 0);
  do {
    const Value part = ops::phase_of(x, swapped, shaped_bias, complete, groups, excess, phase);
    inputs.push_back(part ? part : bias ? shaped_bias : x.graph().scalar(0, x.dtype()));
  } while (next_index(phase, complete.strides));
  Value y = inputs.size() == 2 ? inputs[1]
                               : ops::add_node<ops::Interleave>(inputs, complete.strides, excess, groups * shape[1]);
  complete.padding = Window::Padding::given;
  for (int axis = 0; axis < output_padding.size(); ++axis) complete.pad_after[axis] -= output_padding[axis];
  ops::set_transposed_gradient(y, {x, weights, shaped_bias}, complete, groups);
  return y;
}

}  // namespace kiln
