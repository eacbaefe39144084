#include "ops/pool.hpp"

#include "expr/codes.hpp"
#include "ops/indexing.hpp"
#include "ops/taps.hpp"

namespace kiln {
namespace ops {

Pool::Pool(Kind kind, const Dims& kernel, const Window& window, bool ceil_mode)
    : kind_(kind),
      kernel_(kernel),
      window_(as_operator(name(), [&] { return completed(window, kernel); })),
      ceil_mode_(ceil_mode) {}

std::shared_ptr<const Pool> Pool::of_integers(int zero_point) const {
  const auto copy = std::make_shared<Pool>(*this);
  copy->zero_point_ = zero_point;
  return copy;
}

TensorType Pool::infer(Arguments arguments) const {
  const Argument& x = arguments[0];
  if (!zero_point_ && (!is_max() || size_of(x.dtype) >= 4 || x.dtype == boolean)) require_float(x.dtype, "x");
  const Dims outputs = place(window_, kernel_, x.shape, ceil_mode_).outputs;
  return {zero_point_ ? f32 : x.dtype, joined(subrange(x.shape, 0, 2), outputs)};
}

bool Pool::may_see_only_padding() const {
  for (int axis = 0; axis < kernel_.size(); ++axis)
    if (window_.dilations[axis] > 1 || std::max(window_.pad_before[axis], window_.pad_after[axis]) >= kernel_[axis])
      return true;
  return false;
}

Field Pool::lower(const Lowering& lowering) const {
  Schedule& schedule = lowering.schedule;
  const auto& [dtype, shape] = lowering.result;
  require(element_count(lowering.field(0).shape) > 0, "x {} has no elements to pool", lowering.field(0).shape);
  Source x = schedule.source(lowering.field(0));
  x.zero_point = zero_point_.value_or(0);
  const Placement placement = place(window_, kernel_, x.shape, ceil_mode_);
  const Pooling nest{placement.geometry, is_max() ? expr::Reducer::max : expr::Reducer::sum};
  const Field pooled =
      schedule.add_nest({nest, shape, {x}}, expr::compute_type(x.dtype), memory_order(x.shape, x.strides));

  Lookup lookup(schedule, x, shape);
  expr::Expr result = convert(lookup.builder.take(pooled), expr::compute_type(dtype));
  if (!is_max()) {
    expr::Expr factor = result.like(1);
    for (int axis = 0; axis < kernel_.size(); ++axis) {
      const std::vector<double> shares = tap_shares(placement, axis, x.shape[axis + 2]);
      const bool uniform = std::ranges::count(shares, shares[0]) == std::ssize(shares);
      factor = factor * (uniform ? result.like(shares[0]) : lookup.table(axis + 2, shares, result.type()));
    }
    result = result * factor;
  } else if (is_integer(dtype) && may_see_only_padding()) {
    result = maximum(result, expr::limits_of(dtype).lowest);
  }
  return lookup.builder.finish(convert(result, dtype), dtype);
}

Field Pool::lower_adjoint(Schedule& schedule, Field& seed, Arguments arguments) const {
  return weighted_sums(schedule, seed, links(arguments[0].shape, true));
}

std::vector<Links> Pool::links(const Dims& image, bool backwards) const {
  const Placement placement = place(window_, kernel_, image, ceil_mode_);
  std::vector<Links> all;
  for (int axis = 0; axis < kernel_.size(); ++axis) {
    const int64_t size = image[axis + 2], outputs = placement.outputs[axis];
    const std::vector<double> shares = tap_shares(placement, axis, size);
    Links& links = all.emplace_back(axis + 2, backwards ? size : outputs);
    for (int64_t output = 0; output < outputs; ++output)
      for (auto [tap, end] = placement.geometry.taps_inside(axis, output, 0, size); tap < end; ++tap) {
        const int64_t input = placement.geometry.source_index(axis, output, tap);
        links.lists[backwards ? input : output].push_back({backwards ? output : input, shares[output]});
      }
  }
  return all;
}

std::vector<double> Pool::tap_shares(const Placement& placement, int axis, int64_t size) const {
  const Geometry& geometry = placement.geometry;
  const bool padded = kind_ == Kind::average_with_padding;
  const int64_t low = padded ? -geometry.pad_before[axis] : 0, high = padded ? size + placement.pad_after[axis] : size;
  std::vector<double> shares(placement.outputs[axis]);
  for (int64_t i = 0; i < std::ssize(shares); ++i) {
    const auto [first, end] = geometry.taps_inside(axis, i, low, high);
    shares[i] = 1 / static_cast<double>(end - first);
  }
  return shares;
}

}  // namespace ops

Value max_pool(const Value& x, const Dims& kernel, const Window& window, bool ceil_mode) {
  return ops::add_node<ops::Pool>({x}, ops::Pool::Kind::max, kernel, window, ceil_mode);
}

Value average_pool(const Value& x, const Dims& kernel, const Window& window, bool ceil_mode, bool count_padding) {
  // One window over the whole image is a mean, which vectorizes and threads whatever the layout.
  const auto is_all = [](const Dims& list, int64_t value) { return std::ranges::count(list, value) == list.size(); };
  if (x.rank() > 2 && x.dtype() == f32 && subrange(x.shape(), 2, x.rank()) == kernel && element_count(kernel) > 0 &&
      window.padding == Window::Padding::given && is_all(window.pad_before, 0) && is_all(window.pad_after, 0) &&
      is_all(window.dilations, 1))
    return reduce_mean(x, subrange(identity_order(x.rank()), 2, x.rank()), true);
  return ops::add_node<ops::Pool>({x}, count_padding ? ops::Pool::Kind::average_with_padding : ops::Pool::Kind::average,
                                  kernel, window, ceil_mode);
}

}  // namespace kiln
