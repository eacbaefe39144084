#include <kiln/backward.hpp>

#include "ops/conv.hpp"
#include "ops/gradient.hpp"
#include "ops/window.hpp"

namespace kiln {
namespace ops {
namespace {

/// Checks that dy has the shape that the convolution gives x, and returns where its window lies.
Placement checked_placement(const Dims& dy, const Dims& x, const Dims& weights, const Window& window, int64_t groups) {
  const Placement placement = place(window, kernel_of(weights), x, false, true);
  require(may_equal(x[1], weights[1] * groups), "x {} has {} channels, expected {} for the weights {} and {} group(s)",
          x, x[1], weights[1] * groups, weights, groups);
  const Dims expected = joined({x[0], weights[0]}, placement.outputs);
  require(std::ranges::equal(dy, expected, may_equal), "dy is {}, but the convolution of x {} gives {}", dy, x,
          expected);
  return placement;
}

/// Where x's size is dynamic, its gradient is computed for the largest x that dy allows, and this cuts it to size.
/// Inputs: that gradient, and then dy and x, for their shapes.
class CropToImage final : public Operator {
 public:
  CropToImage(const Window& window, const Dims& weights, int64_t groups)
      : window_(window), weights_(weights), groups_(groups) {}
  std::string_view name() const override { return "conv_data_gradient"; }
  Role role(int input) const override { return input == 0 ? Role::fused : Role::shape; }

  TensorType infer(Arguments arguments) const override {
    checked_placement(arguments[1].shape, arguments[2].shape, weights_, window_, groups_);
    return {arguments[0].dtype, replaced(arguments[2].shape, 2U, weights_[1] * groups_)};
  }

  Field lower(const Lowering& lowering) const override {
    if (element_count(lowering.arguments[1].shape) == 0) return lowering.filled(0);
    const Dims& shape = lowering.result.shape;
    const Dims before = place(window_, kernel_of(weights_), shape, false).geometry.pad_before;
    Field field = lowering.schedule.viewable(lowering.field(0));
    for (int axis = 0; axis < before.size(); ++axis)
      field.slice(axis + 2, window_.padding == Window::Padding::given ? 0 : before[axis], shape[axis + 2]);
    return field;
  }

 private:
  Window window_;
  Dims weights_;
  int64_t groups_;
};

/// A source as [channels, pixels], if its pixels lie at even steps.
std::optional<Source> as_matrix(const Source& image) {
  Dims order = identity_order(image.shape.size());
  std::swap(order[0], order[1]);
  const Dims shape = {image.shape[1], element_count(image.shape) / image.shape[1]};
  const auto strides = reshaped_strides(permuted(image.shape, order), permuted(image.strides, order), shape);
  if (!strides) return std::nullopt;
  return Source{{image.buffer, image.dtype, image.offset, *strides}, shape};
}

/// Inputs: dy and x.
class ConvWeightsGradient final : public Operator {
 public:
  ConvWeightsGradient(const Window& window, const Dims& weights, int64_t groups)
      : window_(window), weights_(weights), groups_(groups) {}
  std::string_view name() const override { return "conv_weights_gradient"; }
  Role role(int) const override { return Role::stored; }

  TensorType infer(Arguments arguments) const override {
    require_float(arguments[0].dtype, "dy");
    require_same_type(arguments[0].dtype, arguments[1].dtype, "x");
    checked_placement(arguments[0].shape, arguments[1].shape, weights_, window_, groups_);
    return {arguments[0].dtype, weights_};
  }

  Field lower(const Lowering& lowering) const override {
    if (element_count(lowering.field(0).shape) == 0 || element_count(lowering.field(1).shape) == 0)
      return lowering.filled(0);
    Schedule& schedule = lowering.schedule;
    const DType dtype = lowering.result.dtype;
    const Source dy = schedule.source(lowering.field(0)), x = schedule.source(lowering.field(1));
    const Geometry geometry = place(window_, kernel_of(weights_), x.shape, false).geometry;
    const Dims ones = Dims::filled(geometry.kernel.size(), 1), zeros = Dims::filled(geometry.kernel.size(), 0);
    std::optional<Source> a = as_matrix(dy), b = as_matrix(x);
    if (!a || !b || groups_ > 1 || geometry != Geometry{ones, ones, geometry.dilations, zeros} ||
        kernel_of(dy.shape) != kernel_of(x.shape))
      return schedule.add_nest({ConvolutionWeights{geometry, groups_}, weights_, {dy, x}}, dtype,
                               channels_last_order(weights_.size()));
    std::swap(b->shape[0], b->shape[1]);
    std::swap(b->strides[0], b->strides[1]);
    Field product = schedule.add_nest({Matmul{}, subrange(weights_, 0, 2), {*a, *b}}, dtype, {0, 1});
    return schedule.reshaped(product, weights_);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const Value &dy = backward.inputs[0], &x = backward.inputs[1];
    const Value weights = reshape(backward.seed(), weights_);  // A seed's shape need not be static.
    return {conv(x, weights, {}, window_, groups_), conv_data_gradient(dy, weights, x, window_, groups_)};
  }

 private:
  Window window_;
  Dims weights_;
  int64_t groups_;
};

}  // namespace

std::vector<Value> Conv::gradient(const Backward& backward) const {
  const Value &x = backward.inputs[0], &weights = backward.inputs[1], &dy = backward.seed();
  std::vector<Value> by = {backward.wanted[0] ? conv_data_gradient(dy, weights, x, window_, groups_) : Value(),
                           add_node<ConvWeightsGradient>({dy, x}, window_, weights.shape(), groups_)};
  if (backward.inputs.size() > 2) by.push_back(sum_to(dy, backward.inputs[2]));
  return by;
}

void set_transposed_gradient(const Value& y, const std::vector<Value>& inputs, const Window& window, int64_t groups) {
  set_gradient({y}, inputs, [=](const Backward& backward) {
    const Value &x = backward.inputs[0], &weights = backward.inputs[1], &dy = backward.seed();
    return std::vector{conv(dy, weights, {}, window, groups),
                       add_node<ConvWeightsGradient>({x, dy}, window, weights.shape(), groups),
                       backward.inputs[2] ? sum_to(dy, backward.inputs[2]) : Value()};
  });
}

}  // namespace ops

Value conv_data_gradient(const Value& dy, const Value& weights, const Value& x, const Window& window, int64_t groups) {
  return ops::as_operator("conv_data_gradient", [&] {
    const Window complete = ops::checked_window(x, weights, window, groups);
    const Dims image = x.shape(), shape = weights.shape();
    const ops::Placement placement = ops::checked_placement(dy.shape(), image, shape, complete, groups);
    const bool is_exact = is_static(image) && is_static(dy.shape()) && element_count(dy.shape()) > 0;
    Window inner = {complete.strides, complete.dilations};
    if (is_exact || window.padding == Window::Padding::given)
      inner.pad_before = placement.geometry.pad_before, inner.pad_after = placement.pad_after;
    // The rows of x past the last window.
    Dims unread;
    for (int axis = 0; axis < complete.strides.size(); ++axis)
      unread.push_back(is_exact
                           ? image[axis + 2] + inner.pad_after[axis] - 1 -
                                 placement.geometry.source_index(axis, placement.outputs[axis] - 1, shape[axis + 2] - 1)
                           : complete.strides[axis] - 1);
    Value dx = conv_transpose(dy, weights, {}, inner, groups, unread);
    if (is_exact) return dx;
    Value cropped = ops::add_node<ops::CropToImage>({dx, dy, x}, complete, shape, groups);
    ops::set_transposed_gradient(cropped, {dy, weights, {}}, complete, groups);
    return cropped;
  });
}

Value conv_weights_gradient(const Value& dy, const Value& x, const Dims& kernel, const Window& window, int64_t groups) {
  const Window complete = ops::as_operator("conv_weights_gradient", [&] {
    const Window checked = ops::completed(window, kernel);
    require(x.rank() == kernel.size() + 2 && dy.rank() == x.rank(),
            "dy is {} and x is {}, expected rank {} for the kernel {}", dy.shape(), x.shape(), kernel.size() + 2,
            kernel);
    if (dy.shape()[1] == dynamic || x.shape()[1] == dynamic)
      unsupported("the channels of dy {} and x {} must be static", dy.shape(), x.shape());
    require(groups > 0 && dy.shape()[1] % groups == 0 && x.shape()[1] % groups == 0,
            "the channels of dy {} and x {} do not divide into {} groups", dy.shape(), x.shape(), groups);
    return checked;
  });
  const Dims weights = joined({dy.shape()[1], x.shape()[1] / groups}, kernel);
  Value image = x;
  ops::make_depthwise_if_quicker(image, weights, groups);
  return ops::add_node<ops::ConvWeightsGradient>({dy, image}, complete, weights, groups);
}

}  // namespace kiln
