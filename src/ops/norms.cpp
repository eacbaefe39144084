#include "ops/norms.hpp"

#include <cmath>
#include <kiln/quantization.hpp>

#include "expr/math.hpp"
#include "ops/norm_gradients.hpp"
#include "ops/rows.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;
using expr::Reducer;

void require_parameter_type(DType x, DType parameter, std::string_view name) {
  require(is_float(parameter) && (parameter != f64 || x == f64), "{} is {}, expected {}", name, parameter,
          x == f64 ? "a float" : "f32, f16 or bf16");
}

/// Checks that the arguments after the first have fitting types and broadcast to its shape without widening it.
TensorType infer_with_parameters(Arguments arguments) {
  const Argument& x = arguments[0];
  require_float(x.dtype, "x");
  for (const Argument& parameter : arguments.subspan(1)) {
    require_parameter_type(x.dtype, parameter.dtype, "a scale, shift or statistic");
    require(broadcasts_to(parameter.shape, x.shape),
            "a scale, shift or statistic of shape {} does not fit x of shape {}", parameter.shape, x.shape);
  }
  return x;
}

struct Norm {
  std::string_view name;
  AxisSet axes;  ///< Of x, or with groups, of x with its channels split into [groups, the rest].
  double epsilon;
  bool centred = true;
  int64_t groups = 0;  ///< 0 for none.

  Dims domain(Dims shape) const {
    if (!groups) return shape;
    require(shape[1] == dynamic || shape[1] % groups == 0, "the channels of {} do not divide into {} groups", shape,
            groups);
    if (shape[1] != dynamic) shape[1] /= groups;
    shape.insert(1, groups);
    return shape;
  }

  Field over_domain(const Lowering& lowering, int input) const {
    Field field = lowering.schedule.viewable(lowering.field(input));
    field.broadcast(lowering.arguments[0].shape);
    field.reshape(domain(field.shape));
    return field;
  }
};

/// A norm and its saved statistics spell these alike, so that one step computes them once.
struct Moments {
  Moments(Rows& rows, bool centred) : mean(rows.x), deviation(rows.x), variance(rows.x) {
    const Expr count = rows.count(rows.x.type());
    if (!centred) {
      variance = reduce(Reducer::sum, rows.x * rows.x) / count;
      return;
    }
    const Expr pivot = rows.pivot(), near_zero = rows.x - pivot;
    variance = reduce(Reducer::spread, near_zero) / count;
    const Expr offset = reduce(Reducer::sum, near_zero) / count;
    mean = offset + pivot;
    deviation = near_zero - offset;
  }

  Expr mean, deviation, variance;
};

class SavedStatistic final : public Operator {
 public:
  SavedStatistic(const Norm& norm, Expr Moments::*which) : norm_(norm), which_(which) {}
  std::string_view name() const override { return which_ == &Moments::mean ? "mean" : "variance"; }
  bool reduces() const override { return true; }

  TensorType infer(Arguments arguments) const override {
    return {expr::compute_type(arguments[0].dtype), without(norm_.domain(arguments[0].shape), norm_.axes)};
  }

  Field lower(const Lowering& lowering) const override {
    if (element_count(lowering.arguments[0].shape) == 0) return lowering.filled(NAN);
    Field x = norm_.over_domain(lowering, 0);
    Rows rows(lowering.schedule, x, norm_.axes, false);
    return rows.each_row(Moments(rows, norm_.centred).*which_, lowering.result.dtype, lowering.result.shape);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const Value& input = backward.inputs[0];
    const Value x = widened(norm_.groups ? in_groups(input, 1, norm_.groups) : input);
    const Dims axes = listed(norm_.axes);
    const Value share = unsqueeze(backward.seed(), axes) / cast(count_along(x, norm_.axes), x.dtype());
    if (which_ == &Moments::mean) return {reshape(expand(share, shape_of(x)), shape_of(input))};
    const Value mean = unsqueeze(add_node<SavedStatistic>({input}, norm_, &Moments::mean), axes);
    return {reshape((norm_.centred ? x - mean : x) * (share * 2), shape_of(input))};
  }

 private:
  Norm norm_;
  Expr Moments::*which_;
};

/// Inputs: x, then the scale and the shift, where it has them.
class Normalize final : public Operator {
 public:
  Normalize(const Norm& norm, bool has_scale, bool has_shift)
      : norm_(norm), has_scale_(has_scale), has_shift_(has_shift) {}
  std::string_view name() const override { return norm_.name; }
  bool reduces() const override { return true; }

  TensorType infer(Arguments arguments) const override {
    norm_.domain(arguments[0].shape);
    return infer_with_parameters(arguments);
  }

  Field lower(const Lowering& lowering) const override {
    Field x = norm_.over_domain(lowering, 0);
    Rows rows(lowering.schedule, x, norm_.axes, false);
    const Moments moments(rows, norm_.centred);
    const auto parameter = [&](int input) {
      return convert(rows.builder.take(norm_.over_domain(lowering, input)), rows.x.type());
    };
    Expr factor = 1 / sqrt(moments.variance + norm_.epsilon);
    if (has_scale_) factor = factor * parameter(1);
    const Expr y = has_shift_ ? fma(moments.deviation, factor, parameter(1 + has_scale_)) : moments.deviation * factor;

    Field field = rows.each_element(y);
    field.reshape(lowering.result.shape);
    return field;
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const Value &x = backward.inputs[0], &shift = backward.inputs.back();
    const auto statistic = [&](Expr Moments::*which) {
      return unsqueeze(add_node<SavedStatistic>({x}, norm_, which), listed(norm_.axes));
    };
    const NormBackward norm{backward.seed(),
                            x,
                            norm_.centred ? statistic(&Moments::mean) : Value(),
                            rsqrt(statistic(&Moments::variance) + norm_.epsilon),
                            has_scale_ ? cast(backward.inputs[1], expr::compute_type(x.dtype())) : Value(),
                            norm_.axes};
    std::vector<Value> gradients;
    if (norm_.groups) {
      const NormGradients all =
          group_norm_backward(norm.dy, x, norm_.groups, norm.mean, norm.inverse_deviation, norm.scale);
      gradients.push_back(all.x);
      if (has_scale_) gradients.push_back(reshape(all.scale, shape_of(norm.scale)));
      if (has_shift_) gradients.push_back(reshape(all.shift, shape_of(shift)));
      return gradients;
    }
    gradients.push_back(norm.axes ? norm.to_x() : filled_like(x, 0));  // Over no axes, each element is its own mean.
    if (has_scale_) gradients.push_back(norm.to_scale(norm.scale));
    if (has_shift_) gradients.push_back(norm.to_shift(shift));
    return gradients;
  }

  std::optional<double> epsilon_if_affine() const {
    return has_scale_ && has_shift_ ? std::optional(norm_.epsilon) : std::nullopt;
  }

 private:
  Norm norm_;
  bool has_scale_, has_shift_;
};

bool is_byte(DType dtype) { return dtype == s8 || dtype == u8; }

/// A norm's result in the type of its x.
Value narrowed(const Value& y, DType dtype) {
  return is_byte(dtype) ? quantize(y, dtype, {y.graph().scalar(1, f32)}) : cast(y, dtype);
}

NormResult normalize(const Norm& norm, const Value& x, const Value& scale, const Value& shift, bool saves = false) {
  const Value floats = x && is_byte(x.dtype()) ? cast(x, f32) : x;
  std::vector<Value> inputs = {floats};
  if (scale) inputs.push_back(scale);
  if (shift) inputs.push_back(shift);
  const Value y = add_node<Normalize>(inputs, norm, static_cast<bool>(scale), static_cast<bool>(shift));
  NormResult result{narrowed(y, x.dtype())};
  if (saves && norm.centred) result.mean = add_node<SavedStatistic>({floats}, norm, &Moments::mean);
  if (saves) result.variance = add_node<SavedStatistic>({floats}, norm, &Moments::variance);
  return result;
}

Norm over_last_axes(std::string_view name, const Value& x, int first_axis, double epsilon, bool centred = true) {
  const AxisSet axes = as_operator(name, [&] { return axes_between(resolve_axis(first_axis, x.rank()), x.rank()); });
  return {name, axes, epsilon, centred};
}

Norm over_groups(const Value& x, int64_t groups, double epsilon) {
  require(groups > 0, "group_norm: groups is {}, expected 1 or more", groups);
  return {"group_norm", axes_between(2, x.rank() + 1), epsilon, true, groups};
}

NormResult normalize_channels(const Norm& norm, const Value& x, const Value& scale, const Value& shift,
                              bool saves = false) {
  const auto shaped = [&](const Value& value, std::string_view argument) {
    return as_operator(norm.name, [&] { return along_channels(value, x.rank(), argument); });
  };
  return normalize(norm, x, shaped(scale, "scale"), shaped(shift, "shift"), saves);
}

}  // namespace

std::optional<double> epsilon_of_instance_norm(const Operator& op) {
  return op.name() == "instance_norm" ? dynamic_cast<const Normalize&>(op).epsilon_if_affine() : std::nullopt;
}

TensorType Softmax::infer(Arguments arguments) const {
  require_float(arguments[0].dtype, "x");
  resolve_axis(axis, arguments[0].rank());
  return arguments[0];
}

Field Softmax::lower(const Lowering& lowering) const {
  Rows rows(lowering.schedule, lowering.field(0), 1U << resolve_axis(axis, lowering.result.shape.size()));
  const Expr shifted = rows.x - reduce(Reducer::fast_max, rows.x);
  const Expr power = exp_of_nonpositive(shifted), total = reduce(Reducer::sum, power);
  return rows.each_element(logarithm ? shifted - log(total) : power * (1 / total));
}

std::vector<Value> Softmax::gradient(const Backward& backward) const {
  return {(logarithm ? log_softmax_backward : softmax_backward)(backward.seed(), backward.result(), axis)};
}

std::vector<Value> BatchNorm::gradient(const Backward& backward) const {
  const Value &x = backward.inputs[0], &mean = backward.inputs[1], &factor = backward.inputs[2], &dy = backward.seed();
  return {dy * factor, sum_to(-dy * factor, mean), sum_to(dy * (x - mean), factor), sum_to(dy, backward.inputs[3])};
}

TensorType BatchNorm::infer(Arguments arguments) const { return infer_with_parameters(arguments); }

Field BatchNorm::lower(const Lowering& lowering) const {
  return lowering.schedule.combine(lowering.fields, lowering.result.shape, lowering.result.dtype,
                                   [](FieldBuilder&, auto x) { return fma(x[0] - x[1], x[2], x[3]); });
}

Value along_channels(const Value& value, int rank, std::string_view argument) {
  require(rank >= 2, "x has rank {}, expected batch and channel axes at least", rank);
  if (!value) return value;
  require(value.rank() == 1, "{} has shape {}, expected one element for each channel", argument, value.shape());
  return rank == 2 ? value : unsqueeze(value, subrange(identity_order(rank), 1, rank - 1));
}

}  // namespace ops

Value softmax(const Value& x, int axis) { return ops::add_node<ops::Softmax>({x}, axis, false); }
Value log_softmax(const Value& x, int axis) { return ops::add_node<ops::Softmax>({x}, axis, true); }

Value layer_norm(const Value& x, const Value& scale, const Value& shift, double epsilon, int first_axis) {
  return ops::normalize(ops::over_last_axes("layer_norm", x, first_axis, epsilon), x, scale, shift).output;
}

NormResult layer_norm_training(const Value& x, const Value& scale, const Value& shift, double epsilon, int first_axis) {
  return ops::normalize(ops::over_last_axes("layer_norm", x, first_axis, epsilon), x, scale, shift, true);
}

Value rms_norm(const Value& x, const Value& scale, double epsilon, int first_axis) {
  return ops::normalize(ops::over_last_axes("rms_norm", x, first_axis, epsilon, false), x, scale, {}).output;
}

NormResult rms_norm_training(const Value& x, const Value& scale, double epsilon, int first_axis) {
  return ops::normalize(ops::over_last_axes("rms_norm", x, first_axis, epsilon, false), x, scale, {}, true);
}

Value group_norm(const Value& x, int64_t groups, const Value& scale, const Value& shift, double epsilon) {
  return ops::normalize_channels(ops::over_groups(x, groups, epsilon), x, scale, shift).output;
}

NormResult group_norm_training(const Value& x, int64_t groups, const Value& scale, const Value& shift, double epsilon) {
  return ops::normalize_channels(ops::over_groups(x, groups, epsilon), x, scale, shift, true);
}

Value instance_norm(const Value& x, const Value& scale, const Value& shift, double epsilon) {
  return ops::normalize_channels({"instance_norm", axes_between(2, x.rank()), epsilon}, x, scale, shift).output;
}

Value batch_norm(const Value& x, const Value& mean, const Value& variance, const Value& scale, const Value& shift,
                 double epsilon) {
  const std::vector<Value> inputs = ops::as_operator("batch_norm", [&] {
    // All in the compute type, or the factor of a 16-bit float would be rounded before it is used.
    if (!ops::is_byte(x.dtype())) ops::require_float(x.dtype(), "x");
    const DType wide = x.dtype() == f64 ? f64 : f32;
    const auto shaped = [&](const Value& value, std::string_view name) {
      ops::require_parameter_type(x.dtype(), value.dtype(), name);
      return cast(ops::along_channels(value, x.rank(), name), wide);
    };
    const Value deviation = sqrt(shaped(variance, "variance") + epsilon);
    return std::vector{cast(x, wide), shaped(mean, "mean"), (scale ? Operand(shaped(scale, "scale")) : 1) / deviation,
                       shift ? shaped(shift, "shift") : x.graph().scalar(0, wide)};
  });
  return ops::narrowed(ops::add_node<ops::BatchNorm>(inputs), x.dtype());
}

NormResult batch_norm_training(const Value& x, const Value& scale, const Value& shift, double epsilon) {
  const ops::Norm norm{"batch_norm_training", axes_between(0, x.rank()) & ~2U, epsilon};
  return ops::normalize_channels(norm, x, scale, shift, true);
}

Value lrn(const Value& x, int64_t size, double alpha, double beta, double bias) {
  return ops::as_operator("lrn", [&] {
    require(x.rank() >= 2 && x.rank() <= 5, "x has shape {}, expected rank 2 to 5", x.shape());
    require(size > 0, "size is {}, expected 1 or more", size);
    // The channels become the one sliding axis of a pool; the spatial axes are its channels.
    const Value image = transpose(reshape(square(x), {0, 0, -1}, true), {0, 2, 1});
    const Value mean =
        average_pool(image, {size}, {.pad_before = {(size - 1) / 2}, .pad_after = {size / 2}}, false, true);
    const Value base = reshape(transpose(mean, {0, 2, 1}), shape_of(x)) * alpha + bias, factor = pow(base, -beta);
    // A division costs far less than another power.
    ops::set_gradient({factor}, {base}, [beta](const ops::Backward& backward) {
      return std::vector{backward.seed() * backward.result() / backward.inputs[0] * -beta};
    });
    return x * factor;
  });
}

}  // namespace kiln
