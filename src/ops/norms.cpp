#include "ops/norms.hpp"

#include "expr/math.hpp"
#include "ops/reductions.hpp"
#include "ops/rows.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;
using expr::Reducer;

/// Checks that the arguments after the first have its type and broadcast to its shape without widening it.
TensorType infer_with_parameters(Arguments arguments) {
  const Argument& x = arguments[0];
  require_float(x.dtype, "x");
  for (const Argument& parameter : arguments.subspan(1)) {
    require_same_type(x.dtype, parameter.dtype, "a scale, shift or statistic");
    bool fits = parameter.rank() <= x.rank();
    for (int i = 1; fits && i <= parameter.rank(); ++i)
      fits = parameter.shape[parameter.rank() - i] == 1 ||
             may_equal(parameter.shape[parameter.rank() - i], x.shape[x.rank() - i]);
    require(fits, "a scale, shift or statistic of shape {} does not fit x of shape {}", parameter.shape, x.shape);
  }
  return x;
}

struct Norm {
  std::string_view name;
  AxisSet axes;  ///< Of x, or with groups, of x with its channels split into [groups, the rest].
  double epsilon;
  bool centred = true;
  int64_t groups = 0;  ///< 0 for none.
};

/// Inputs: x, then the scale and the shift, where it has them.
class Normalize final : public Operator {
 public:
  Normalize(const Norm& norm, bool has_scale, bool has_shift)
      : norm_(norm), has_scale_(has_scale), has_shift_(has_shift) {}
  std::string_view name() const override { return norm_.name; }
  bool reduces() const override { return true; }

  TensorType infer(Arguments arguments) const override {
    const Dims& shape = arguments[0].shape;
    require(!norm_.groups || shape[1] == dynamic || shape[1] % norm_.groups == 0,
            "the channels of {} do not divide into {} groups", shape, norm_.groups);
    return infer_with_parameters(arguments);
  }

  Field lower(const Lowering& lowering) const override {
    Dims domain = lowering.result.shape;
    if (norm_.groups) {
      domain[1] /= norm_.groups;
      domain.insert(1, norm_.groups);
    }
    const auto over_domain = [&](int input) {
      Field field = lowering.schedule.viewable(lowering.field(input));
      field.broadcast(lowering.result.shape);
      field.reshape(domain);
      return field;
    };

    Field x = over_domain(0);
    Rows rows(lowering.schedule, x, norm_.axes, false);
    Expr deviation = rows.x, squares;
    if (norm_.centred) {
      const Expr near_zero = rows.x - rows.pivot();
      squares = reduce(Reducer::spread, near_zero);
      deviation = near_zero - reduce(Reducer::sum, near_zero) / rows.count(rows.x.type());
    } else {
      squares = reduce(Reducer::sum, rows.x * rows.x);
    }
    const auto parameter = [&](int input) { return rows.builder.take(over_domain(input)); };
    Expr factor = 1 / sqrt(squares / rows.count(rows.x.type()) + norm_.epsilon);
    if (has_scale_) factor = factor * parameter(1);
    const Expr y = has_shift_ ? fma(deviation, factor, parameter(1 + has_scale_)) : deviation * factor;

    Field field = rows.each_element(y);
    field.reshape(lowering.result.shape);
    return field;
  }

 private:
  Norm norm_;
  bool has_scale_, has_shift_;
};

Value normalize(const Norm& norm, const Value& x, const Value& scale, const Value& shift) {
  std::vector<Value> inputs = {x};
  if (scale) inputs.push_back(scale);
  if (shift) inputs.push_back(shift);
  return add_node<Normalize>(inputs, norm, static_cast<bool>(scale), static_cast<bool>(shift));
}

AxisSet trailing_axes(std::string_view name, const Value& x, int first_axis) {
  return as_operator(name, [&] { return axes_between(resolve_axis(first_axis, x.rank()), x.rank()); });
}

Value normalize_channels(const Norm& norm, const Value& x, const Value& scale, const Value& shift) {
  const auto shaped = [&](const Value& value, std::string_view argument) {
    return as_operator(norm.name, [&] { return along_channels(value, x.rank(), argument); });
  };
  return normalize(norm, x, shaped(scale, "scale"), shaped(shift, "shift"));
}

}  // namespace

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
  return ops::normalize({"layer_norm", ops::trailing_axes("layer_norm", x, first_axis), epsilon}, x, scale, shift);
}

Value rms_norm(const Value& x, const Value& scale, double epsilon, int first_axis) {
  return ops::normalize({"rms_norm", ops::trailing_axes("rms_norm", x, first_axis), epsilon, false}, x, scale, {});
}

Value group_norm(const Value& x, int64_t groups, const Value& scale, const Value& shift, double epsilon) {
  require(groups > 0, "group_norm: groups is {}, expected 1 or more", groups);
  return ops::normalize_channels({"group_norm", axes_between(2, x.rank() + 1), epsilon, true, groups}, x, scale, shift);
}

Value instance_norm(const Value& x, const Value& scale, const Value& shift, double epsilon) {
  return ops::normalize_channels({"instance_norm", axes_between(2, x.rank()), epsilon}, x, scale, shift);
}

Value batch_norm(const Value& x, const Value& mean, const Value& variance, const Value& scale, const Value& shift,
                 double epsilon) {
  const std::vector<Value> inputs = ops::as_operator("batch_norm", [&] {
    // All in the compute type, or the factor of a 16-bit float would be rounded before it is used.
    ops::require_float(x.dtype(), "x");
    const DType wide = expr::compute_type(x.dtype());
    const auto shaped = [&](const Value& value, std::string_view name) {
      ops::require_same_type(x.dtype(), value.dtype(), name);
      return cast(ops::along_channels(value, x.rank(), name), wide);
    };
    const Value deviation = sqrt(shaped(variance, "variance") + epsilon);
    return std::vector{cast(x, wide), shaped(mean, "mean"), (scale ? Operand(shaped(scale, "scale")) : 1) / deviation,
                       shift ? shaped(shift, "shift") : x.graph().scalar(0, wide)};
  });
  return cast(ops::add_node<ops::BatchNorm>(inputs), x.dtype());
}

BatchNormResult batch_norm_training(const Value& x, const Value& scale, const Value& shift, double epsilon) {
  const Value output =
      ops::normalize_channels({"batch_norm_training", axes_between(0, x.rank()) & ~2U, epsilon}, x, scale, shift);
  const Dims axes = without(identity_order(x.rank()), 2U);
  return {output, ops::mean_about_pivot(x, axes), reduce_variance(x, axes)};
}

Value lrn(const Value& x, int64_t size, double alpha, double beta, double bias) {
  return ops::as_operator("lrn", [&] {
    require(x.rank() >= 2 && x.rank() <= 5, "x has shape {}, expected rank 2 to 5", x.shape());
    require(size > 0, "size is {}, expected 1 or more", size);
    // The channels become the one sliding axis of a pool; the spatial axes are its channels.
    const Value image = transpose(reshape(square(x), {0, 0, -1}, true), {0, 2, 1});
    const Value mean =
        average_pool(image, {size}, {.pad_before = {(size - 1) / 2}, .pad_after = {size / 2}}, false, true);
    return x * pow(reshape(transpose(mean, {0, 2, 1}), shape_of(x)) * alpha + bias, -beta);
  });
}

}  // namespace kiln
