#include <cmath>

#include "ops/cubic.hpp"
#include "ops/indexing.hpp"
#include "ops/taps.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;
using Coordinates = Resampling::Coordinates;
using Mode = Resampling::Mode;
using Rounding = Resampling::Rounding;

/// Where each output of one axis lies among its inputs.
struct AxisSampler {
  Resampling resampling;
  int axis;
  int64_t from, to;
  // The scale as a fraction, so that whole ratios stay exact.
  double numerator, denominator;

  double coordinate(int64_t output) const {
    const auto i = static_cast<double>(output), size = static_cast<double>(from);
    const double length = size * numerator / denominator, centred = (i + 0.5) * denominator / numerator - 0.5;
    switch (resampling.coordinates) {
      case Coordinates::half_pixel: return centred;
      case Coordinates::half_pixel_symmetric:
        return (i + 0.5 + (length - static_cast<double>(to)) / 2) * denominator / numerator - 0.5;
      case Coordinates::pytorch_half_pixel: return to > 1 ? centred : 0;
      case Coordinates::align_corners: return to > 1 ? i * (size - 1) / (length - 1) : 0;
      default: return i * denominator / numerator;
    }
  }
  double clamped(int64_t output) const { return std::clamp(coordinate(output), 0.0, static_cast<double>(from - 1)); }

  /// Whether neighbouring outputs are clearly less than one input apart.
  bool rises_slowly() const { return to > 1 && coordinate(1) - coordinate(0) < 0.99; }

  int64_t nearest(int64_t output) const {
    const double x = clamped(output);
    switch (resampling.rounding) {
      case Rounding::half_down: return std::llround(std::ceil(x - 0.5));
      case Rounding::half_up: return std::llround(std::floor(x + 0.5));
      case Rounding::floor: return std::llround(std::floor(x));
      default: return std::llround(std::ceil(x));
    }
  }

  std::vector<double> upper_weights() const {
    std::vector<double> weights(to);
    for (int64_t i = 0; i < to; ++i) weights[i] = clamped(i) - std::floor(clamped(i));
    return weights;
  }

  /// By how much the filter is widened.
  double stretch() const { return resampling.antialias ? std::max(denominator / numerator, 1.0) : 1; }
  /// Whether an output may read more than its two nearest inputs.
  bool is_wide() const { return resampling.mode == Mode::cubic || (resampling.mode == Mode::linear && stretch() > 1); }

  double filter(double distance) const {
    const double a = resampling.cubic_coefficient;
    if (resampling.mode == Mode::linear) return std::max(1 - distance, 0.0);
    return distance <= 1 ? cubic_near(distance, a) : distance < 2 ? cubic_far(distance, a) : 0;
  }

  std::vector<Links::Link> inputs_of(int64_t output, int64_t reach) const {
    if (resampling.mode == Mode::nearest) return {{nearest(output)}};
    const double x = is_wide() ? coordinate(output) : clamped(output);
    const int64_t below = std::llround(std::floor(x));
    std::vector<Links::Link> list;
    double total = 0;
    for (int64_t input = below + 1 - reach; input <= below + reach; ++input) {
      const int64_t inside = std::clamp<int64_t>(input, 0, from - 1);
      const double weight = filter(std::abs(static_cast<double>(input) - x) / stretch());
      if (weight == 0 || (resampling.exclude_outside && input != inside)) continue;
      list.push_back({inside, weight});
      total += weight;
    }
    for (Links::Link& link : list) link.weight /= total;
    return list;
  }

  Links inputs_of_outputs() const {
    const double reach = std::ceil(stretch() * (resampling.mode == Mode::cubic ? 2 : 1));
    if (2 * reach * static_cast<double>(to) > 0x1p26)
      unsupported("resizing an axis from {} to {} takes more than 2^26 weights", from, to);
    Links links(axis, to);
    for (int64_t i = 0; i < to; ++i) links.lists[i] = inputs_of(i, std::llround(reach));
    return links;
  }

  Links outputs_of_inputs() const {
    Links links(axis, from);
    const Links forward = inputs_of_outputs();
    for (int64_t i = 0; i < to; ++i)
      for (const auto& [input, weight] : forward.lists[i]) links.lists[input].push_back({i, weight});
    return links;
  }
};

/// Whether a vector of outputs finds its inputs in one vector, with one load for each corner.
bool reads_runs(std::span<const AxisSampler> samplers, const Access& source) {
  const AxisSampler& inner = samplers.back();
  return (samplers.size() == 1 || inner.resampling.mode == Mode::nearest) && source.strides[inner.axis] == 1 &&
         inner.from >= 16 && inner.from < INT32_MAX && inner.rises_slowly();
}

Field resample(Schedule& schedule, Field& x, std::span<const AxisSampler> samplers, DType dtype) {
  const Source source = schedule.source(x, x.dtype);
  Dims shape = x.shape;
  for (const AxisSampler& sampler : samplers) shape[sampler.axis] = sampler.to;
  Lookup lookup(schedule, source, shape);

  if (reads_runs(samplers, source)) lookup.run = lookup.builder.size(samplers.back().from, s32);

  struct Neighbours {
    Expr lower, upper, weight;
  };
  std::vector<Neighbours> axes;
  Expr nearest;
  for (const AxisSampler& sampler : samplers) {
    if (sampler.resampling.mode == Mode::nearest) {
      if (nearest.formula) lookup.move(nearest);
      nearest = lookup.offsets(sampler.axis, [&](int64_t i) { return sampler.nearest(i); });
      continue;
    }
    axes.push_back(
        {lookup.offsets(sampler.axis, [&](int64_t i) { return std::llround(std::floor(sampler.clamped(i))); }),
         lookup.offsets(sampler.axis, [&](int64_t i) { return std::llround(std::ceil(sampler.clamped(i))); }),
         lookup.table(sampler.axis, sampler.upper_weights(), expr::compute_type(x.dtype))});
  }
  // Each corner has one weight, which is computed once for all the channels.
  Expr sum;
  for (unsigned corner = 0; corner < 1U << axes.size(); ++corner) {
    Expr offset = nearest, share;
    for (size_t i = 0; i < axes.size(); ++i) {
      const bool is_upper = corner >> i & 1;
      const Expr further = is_upper ? axes[i].upper : axes[i].lower,
                 weight = is_upper ? axes[i].weight : 1 - axes[i].weight;
      offset = i ? offset + further : further;
      share = i ? share * weight : weight;
    }
    const Expr value = lookup.load(offset);
    sum = axes.empty() ? value : corner == 0 ? value * share : fma(value, share, sum);
  }
  Field field = lookup.builder.finish(sum, dtype);
  field.order = memory_order(source.shape, source.strides);
  return field;
}

class Resize final : public Operator {
 public:
  Resize(const Resampling& resampling, bool by_scales) : resampling_(resampling), by_scales_(by_scales) {}
  std::string_view name() const override { return "resize"; }
  Role role(int input) const override { return input == 0 ? Role::stored : Role::sizes; }

  TensorType infer(Arguments arguments) const override {
    const Argument &x = arguments[0], &amounts = arguments[1];
    if (resampling_.mode != Mode::nearest && !is_float(x.dtype)) unsupported("linear or cubic resizing of {}", x.dtype);
    require(amounts.shape == Dims{x.rank()}, "the sizes or scales have shape {}, expected [{}]", amounts.shape,
            x.rank());
    if (by_scales_) require_float(amounts.dtype, "the scales' type");
    Dims shape = by_scales_ ? x.shape : amounts.sizes();
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (by_scales_ ? !amounts.elements || shape[axis] == dynamic : shape[axis] == unknown_size) {
        shape[axis] = dynamic;
        continue;
      }
      const double size = amounts.number(axis) * (by_scales_ ? static_cast<double>(shape[axis]) : 1);
      require(size >= 0 && size < 0x1p53 && (size < 1 || x.shape[axis] != 0), "axis {} of {} can't be resized to {}",
              axis, x.shape, size);
      shape[axis] = static_cast<int64_t>(size);
    }
    return {x.dtype, shape};
  }

  Field lower(const Lowering& lowering) const override {
    Field x = lowering.field(0);
    const Source source = lowering.schedule.source(x, x.dtype);
    std::vector<AxisSampler> samplers =
        samplers_of(lowering.arguments, lowering.result.shape, memory_order(x.shape, source.strides));
    if (std::ranges::any_of(samplers, &AxisSampler::is_wide)) {
      std::vector<Links> links(samplers.size(), {0, 0});
      std::ranges::transform(samplers, links.begin(), &AxisSampler::inputs_of_outputs);
      return weighted_sums(lowering.schedule, x, links);
    }
    const DType between_passes = resampling_.mode == Mode::linear ? expr::compute_type(x.dtype) : x.dtype;
    // Along the contiguous axis each element may be a separate load, so that axis has a pass of its own. So has any
    // axis past the third, which would double the loads again.
    while (samplers.size() > 3 || (samplers.size() > 1 && x.operands[0].strides[samplers.back().axis] == 1 &&
                                   !reads_runs(samplers, x.operands[0]))) {
      x = resample(lowering.schedule, x, std::span(samplers).last(1), between_passes);
      lowering.schedule.store(x);
      samplers.pop_back();
    }
    return samplers.empty() ? x : resample(lowering.schedule, x, samplers, lowering.result.dtype);
  }

  std::vector<Value> gradient(const Backward& backward) const override { return {adjoint(*this, backward)}; }

  Field lower_adjoint(Schedule& schedule, Field& seed, Arguments arguments) const {
    std::vector<Links> links;
    for (const AxisSampler& sampler : samplers_of(arguments, seed.shape, schedule.natural_order(seed)))
      links.push_back(sampler.outputs_of_inputs());
    return weighted_sums(schedule, seed, links);
  }

 private:
  std::vector<AxisSampler> samplers_of(Arguments arguments, const Dims& shape, const Dims& order) const {
    std::vector<AxisSampler> samplers;
    for (int64_t axis : order) {
      const int64_t from = arguments[0].shape[axis];
      const double numerator = arguments[1].number(axis), denominator = by_scales_ ? 1 : static_cast<double>(from);
      if (numerator != denominator)
        samplers.push_back({resampling_, static_cast<int>(axis), from, shape[axis], numerator, denominator});
    }
    return samplers;
  }

  Resampling resampling_;
  bool by_scales_;
};

}  // namespace
}  // namespace ops

Value resize(const Value& x, const Sizes& shape, const Resampling& resampling) {
  return ops::add_node<ops::Resize>({x, ops::value_of(shape, x)}, resampling, false);
}

Value rescale(const Value& x, const Value& scales, const Resampling& resampling) {
  return ops::add_node<ops::Resize>({x, scales}, resampling, true);
}

}  // namespace kiln
