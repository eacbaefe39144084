// The backward passes of norms and softmax, and batch norm as training uses it.
#include "ops/norm_gradients.hpp"

#include "ops/norms.hpp"

namespace kiln {
namespace ops {
namespace {

void require_like(const Value& dy, const Value& x, std::string_view name) {
  require_float(x.dtype(), name);
  require_float(dy.dtype(), "dy");
  require((dy.dtype() == f64) == (x.dtype() == f64) && std::ranges::equal(dy.shape(), x.shape(), may_equal),
          "dy is {} {}, but {} is {} {}", dy.dtype(), dy.shape(), name, x.dtype(), x.shape());
}

/// x's sizes, but for 1 on the axes.
Value sizes_but(const Value& x, AxisSet axes) {
  std::vector<Value> sizes;
  sizes.reserve(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) sizes.push_back(count_along(x, ~axes & 1U << axis));
  return concat(sizes, 0);
}

/// A statistic or a scale in that shape, and in the compute type.
Value spread_over(const Value& value, const Value& x, AxisSet axes, std::string_view name) {
  if (!value) return value;
  return as_operator(name, [&] {
    require_float(value.dtype(), "its type");
    return cast(reshape(value, sizes_but(x, axes)), expr::compute_type(x.dtype()));
  });
}

/// `shared` are the axes along which the scale repeats. The other arguments are the caller's.
NormGradients gradients(NormBackward norm, AxisSet shared, bool has_own_statistics, const Value& x) {
  require(static_cast<bool>(norm.inverse_deviation), "the inverse deviation is an empty Value");
  const DType type = norm.scale ? norm.scale.dtype() : expr::compute_type(x.dtype());
  norm.mean = spread_over(norm.mean, norm.x, norm.axes, "the mean");
  norm.inverse_deviation = spread_over(norm.inverse_deviation, norm.x, norm.axes, "the inverse deviation");
  norm.scale = spread_over(norm.scale, norm.x, shared, "the scale");
  if (!has_own_statistics) norm.axes = 0;
  const Dims axes = listed(shared);
  const Value like = axes.empty() ? norm.x : reduce_sum(norm.x, axes, true);
  const auto finished = [&](const Value& sums) { return cast(squeeze(sums, axes), type); };
  return {reshape(cast(norm.to_x(), x.dtype()), shape_of(x)), finished(norm.to_scale(like)),
          finished(norm.to_shift(like))};
}

NormGradients over_last_axes(std::string_view name, NormBackward norm, int first_axis) {
  return as_operator(name, [&] {
    require_like(norm.dy, norm.x, "x");
    const int first = resolve_axis(first_axis, norm.x.rank());
    norm.axes = axes_between(first, norm.x.rank());
    return gradients(norm, axes_between(0, first), true, norm.x);
  });
}

/// How many samples share a byte of the mask. Bits go along the batch because vectors never do, in any layout.
Value samples_a_byte(const Value& x) {
  const Value batch = size_along(x, 0);
  return minimum(bitwise_and(batch, -batch), 8);
}

Value in_bytes(const Value& x) { return in_groups(x, 0, size_along(x, 0) / samples_a_byte(x)); }

/// 1, 2, 4 and so on, along axis 1 of `in_bytes(x)`.
Value bit_values(const Value& x) {
  const Value powers = pow(2, arange(0, squeeze(samples_a_byte(x), {0})));
  return unsqueeze(cast(powers, u8), listed(axes_between(1, x.rank())));
}

}  // namespace

Value in_groups(const Value& x, int axis, const Operand& count) {
  const Value sizes = shape_of(x), outer = reshape(value_of(count, x, s64), {1});
  return reshape(x, concat({slice(sizes, {0}, {0}, {axis}), outer, size_along(x, axis) / outer,
                            slice(sizes, {0}, {axis + 1}, {max_rank})},
                           0));
}

Value NormBackward::masked_dy() const {
  return mask ? where(equal(bitwise_and(mask, mask_bits), 0), 0, widened(dy)) : widened(dy);
}

bool NormBackward::is_per_row(const Value& value) const {
  const Dims shape = joined(Dims::filled(x.rank() - value.rank(), 1), value.shape());
  return axes && replaced(shape, axes, 1) == shape;
}

// What is the same all along a row stays out of the sums, so that all three gradients have the same ones.

Value NormBackward::to_x() const {
  const bool is_inside = scale && axes && !is_per_row(scale);
  const Value term = is_inside ? masked_dy() * scale : masked_dy();
  const Value factor = scale && !is_inside ? inverse_deviation * scale : inverse_deviation;
  if (!axes) return term * factor;
  const Value distance = deviation(), centred = mean ? term - reduce_mean(term, listed(axes), true) : term;
  const Value slope = reduce_mean(term * distance, listed(axes), true) * inverse_deviation * inverse_deviation;
  return (centred - distance * slope) * factor;
}

Value NormBackward::to_scale(const Value& like) const {
  const Value term = masked_dy() * deviation();
  if (!is_per_row(like)) return sum_to(term * inverse_deviation, like);
  const Value sums = sum_to(term, inverse_deviation);
  return sum_to(where(equal(sums, 0), 0, sums * inverse_deviation), like);  // An empty batch's statistics are NaN.
}

Value NormBackward::to_shift(const Value& like) const {
  return sum_to(is_per_row(like) ? sum_to(masked_dy(), inverse_deviation) : masked_dy(), like);
}

}  // namespace ops

NormGradients layer_norm_backward(const Value& dy, const Value& x, const Value& mean, const Value& inverse_deviation,
                                  const Value& scale, int first_axis) {
  require(static_cast<bool>(mean), "layer_norm_backward: the mean is an empty Value");
  return ops::over_last_axes("layer_norm_backward", {dy, x, mean, inverse_deviation, scale}, first_axis);
}

NormGradients rms_norm_backward(const Value& dy, const Value& x, const Value& inverse_deviation, const Value& scale,
                                int first_axis) {
  return ops::over_last_axes("rms_norm_backward", {dy, x, {}, inverse_deviation, scale}, first_axis);
}

NormGradients group_norm_backward(const Value& dy, const Value& x, int64_t groups, const Value& mean,
                                  const Value& inverse_deviation, const Value& scale) {
  return ops::as_operator("group_norm_backward", [&] {
    ops::require_like(dy, x, "x");
    require(static_cast<bool>(mean), "the mean is an empty Value");
    require(x.rank() >= 2 && groups > 0 && (x.shape()[1] == dynamic || x.shape()[1] % groups == 0),
            "the channels of {} do not divide into {} groups", x.shape(), groups);
    require(static_cast<bool>(inverse_deviation), "the inverse deviation is an empty Value");
    // One pass sums each channel of each image and one map gives the result, in any layout. All else is small.
    const Value grouped = ops::in_groups(x, 1, groups);
    const AxisSet spatial = axes_between(3, grouped.rank());
    const Value channels = ops::sizes_but(grouped, spatial);
    const auto per_channel = [&](const Value& value) { return ops::merged(expand(value, channels), 1, 3); };
    const Value centre = per_channel(ops::spread_over(mean, grouped, spatial | 4, "the mean"));
    const Value inverse = ops::spread_over(inverse_deviation, grouped, spatial | 4, "the inverse deviation");
    const Value factor = scale ? inverse * ops::spread_over(scale, grouped, spatial | 1, "the scale") : inverse;
    const auto summed = [&](const Value& term) { return reshape(sum_to(term, centre), channels); };
    const Value to_shift = summed(ops::widened(dy));
    const Value to_scale = summed(ops::widened(dy) * (ops::widened(x) - centre)) * inverse;
    const Value count = cast(ops::count_along(grouped, spatial | 4), inverse.dtype());
    const auto in_group = [&](const Value& sums) { return reduce_sum(sums * factor, {2}, true) / count; };
    const Value offset = per_channel(in_group(to_shift)), slope = per_channel(in_group(to_scale) * inverse);
    const Value dx = ops::widened(dy) * per_channel(factor) - offset - (ops::widened(x) - centre) * slope;
    const auto total = [&](const Value& sums) {
      return cast(reshape(reduce_sum(sums, {0}), ops::size_along(x, 1)), scale ? scale.dtype() : sums.dtype());
    };
    return NormGradients{cast(dx, x.dtype()), total(to_scale), total(to_shift)};
  });
}

NormGradients batch_norm_backward(const Value& dy, const Value& x, const Value& mean, const Value& inverse_deviation,
                                  const Value& scale, bool use_running_statistics, const Value& mask) {
  return ops::as_operator("batch_norm_backward", [&] {
    ops::require_like(dy, x, "x");
    require(static_cast<bool>(mean), "the mean is an empty Value");
    require(x.rank() >= 2, "x has rank {}, expected batch and channel axes at least", x.rank());
    ops::NormBackward norm{dy, x, mean, inverse_deviation, scale, axes_between(0, x.rank()) & ~2U};
    if (mask) {
      norm.dy = ops::in_bytes(dy), norm.x = ops::in_bytes(x), norm.axes = norm.axes << 1 | 1;
      const Dims shape = without(norm.x.shape(), 2);
      require(mask.dtype() == u8 && std::ranges::equal(mask.shape(), shape, may_equal),
              "the mask is {} {}, expected u8 {}", mask.dtype(), mask.shape(), shape);
      norm.mask = unsqueeze(mask, {1}), norm.mask_bits = ops::bit_values(x);
    }
    NormGradients result = ops::gradients(norm, norm.axes, !use_running_statistics, x);
    result.residual = mask ? reshape(cast(norm.masked_dy(), dy.dtype()), shape_of(x)) : dy;
    return result;
  });
}

FusedBatchNormResult fused_batch_norm(const Value& x, const Value& scale, const Value& shift,
                                      const BatchNormOptions& options) {
  return ops::as_operator("fused_batch_norm", [&] {
    const Value &old_mean = options.running_mean, &old_variance = options.running_variance;
    require(!old_mean == !old_variance && (old_mean || !options.use_running_statistics),
            "it needs both the running mean and the running variance");
    const NormResult norm =
        options.use_running_statistics
            ? NormResult{batch_norm(x, old_mean, old_variance, scale, shift, options.epsilon), old_mean, old_variance}
            : batch_norm_training(x, scale, shift, options.epsilon);
    FusedBatchNormResult result{norm.output, norm.mean, norm.variance, old_mean, old_variance};
    if (old_mean && !options.use_running_statistics) {
      const Value count = cast(ops::count_along(x, ~2U), norm.variance.dtype());
      const auto updated = [&](const Value& old, const Value& now) {
        require(std::ranges::equal(old.shape(), now.shape(), may_equal), "a running statistic is {}, expected {}",
                old.shape(), now.shape());
        ops::require_float(old.dtype(), "a running statistic");
        const Value mixed = cast(old, now.dtype()) * (1 - options.momentum) + stop_gradient(now) * options.momentum;
        return where(equal(count, 0), old, cast(mixed, old.dtype()));
      };
      result.running_mean = updated(old_mean, norm.mean);
      result.running_variance = updated(old_variance, norm.variance * (count / (count - 1)));
    }
    if (options.residual) result.output = result.output + options.residual;
    if (options.relu) {
      result.output = relu(result.output);
      result.mask = reduce_sum(where(equal(ops::in_bytes(result.output), 0), 0, ops::bit_values(x)), {1});
    }
    return result;
  });
}

Value softmax_backward(const Value& dy, const Value& y, int axis) {
  return ops::as_operator("softmax_backward", [&] {
    ops::require_like(dy, y, "y");
    const Value seed = ops::widened(dy), share = ops::widened(y);
    return cast((seed - reduce_sum(seed * share, {axis}, true)) * share, y.dtype());
  });
}

Value log_softmax_backward(const Value& dy, const Value& y, int axis) {
  return ops::as_operator("log_softmax_backward", [&] {
    ops::require_like(dy, y, "y");
    const Value seed = ops::widened(dy);
    return cast(seed - exp(ops::widened(y)) * reduce_sum(seed, {axis}, true), y.dtype());
  });
}

}  // namespace kiln
