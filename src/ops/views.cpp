// Operators that only change how elements are indexed.
#include <algorithm>
#include <map>

#include "ops/network.hpp"
#include "ops/taps.hpp"

namespace kiln {
namespace ops {
namespace {

class ShapeOf final : public Operator {
 public:
  std::string_view name() const override { return "shape_of"; }
  Role role(int) const override { return Role::shape; }
  TensorType infer(Arguments arguments) const override { return {s64, {arguments[0].rank()}}; }

  std::optional<Tensor> from_shapes(Arguments arguments) const override {
    Tensor sizes(s64, {arguments[0].rank()});
    std::ranges::replace_copy(arguments[0].shape, sizes.data<int64_t>(), dynamic, unknown_size);
    return sizes;
  }
  Field lower(const Lowering& lowering) const override {
    return lowering.schedule.constant_field(*from_shapes(lowering.arguments), false);
  }
};

/// Input 0 is the tensor; any others are lists of sizes.
class ViewOperator : public Operator {
 public:
  Role role(int input) const override { return input == 0 ? Role::fused : Role::sizes; }
  bool copies(int input) const override { return input == 0; }
  Field lower(const Lowering& lowering) const override {
    return lowering.schedule.reshaped(lowering.field(0), lowering.result.shape);
  }
  std::vector<Value> gradient(const Backward& backward) const override {
    return {reshape(backward.seed(), shape_of(backward.inputs[0]))};
  }
};

class Reshape final : public ViewOperator {
 public:
  explicit Reshape(bool zero_keeps_size) : zero_keeps_size_(zero_keeps_size) {}
  std::string_view name() const override { return "reshape"; }

  TensorType infer(Arguments arguments) const override {
    const Dims& from = arguments[0].shape;
    const Dims asked = arguments[1].sizes();
    Dims shape = asked;
    AxisSet kept = 0, free = 0;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (asked[axis] == unknown_size) {
        shape[axis] = dynamic;
      } else if (asked[axis] == 0 && zero_keeps_size_) {
        require(axis < from.size(), "size 0 on axis {} has nothing to keep in {}", axis, from);
        shape[axis] = from[axis];
        if (from[axis] == dynamic) kept |= 1U << axis;
      } else if (asked[axis] < 0) {
        require(asked[axis] == -1 && !free, "size {} on axis {}: only one size may be negative, and it must be -1",
                asked[axis], axis);
        free = 1U << axis;
      }
    }
    const Dims given = without(shape, kept | free), available = without(from, kept);
    if (!is_static(given) || !is_static(available)) return {arguments[0].dtype, shape};
    const int64_t count = element_count(available), part = element_count(given);
    require(free ? part > 0 && count % part == 0 : count == part || kept, "{} does not fit the shape {}", from, shape);
    return {arguments[0].dtype, free ? replaced(shape, free, count / part) : shape};
  }

 private:
  bool zero_keeps_size_;
};

class Squeeze final : public ViewOperator {
 public:
  explicit Squeeze(const Dims& axes) : axes_(axes) {}
  std::string_view name() const override { return "squeeze"; }

  TensorType infer(Arguments arguments) const override {
    const Dims& shape = arguments[0].shape;
    for (int64_t axis : axes_)
      require(may_equal(shape[resolve_axis(axis, shape.size())], 1), "axis {} of {} does not have size 1", axis, shape);
    return {arguments[0].dtype, without(shape, resolve_axes(axes_, shape.size()))};
  }

 private:
  Dims axes_;
};

class Unsqueeze final : public ViewOperator {
 public:
  explicit Unsqueeze(const Dims& axes) : axes_(axes) {}
  std::string_view name() const override { return "unsqueeze"; }

  TensorType infer(Arguments arguments) const override {
    Dims shape = arguments[0].shape;
    const int rank = shape.size() + axes_.size();
    const AxisSet added = resolve_axes(axes_, rank);
    for (int axis = 0; axis < rank; ++axis)
      if (has_axis(added, axis)) shape.insert(axis, 1);
    return {arguments[0].dtype, shape};
  }

 private:
  Dims axes_;
};

class Transpose final : public ViewOperator {
 public:
  explicit Transpose(const Dims& order) : order_(order) {}
  std::string_view name() const override { return "transpose"; }
  TensorType infer(Arguments arguments) const override {
    return {arguments[0].dtype, permuted(arguments[0].shape, order_)};
  }

  Field lower(const Lowering& lowering) const override {
    Field field = lowering.schedule.viewable(lowering.field(0));
    field.transpose(order_);
    return field;
  }
  std::vector<Value> gradient(const Backward& backward) const override {
    return {transpose(backward.seed(), inverse_order(order_))};
  }

 private:
  Dims order_;
};

class Expand final : public ViewOperator {
 public:
  std::string_view name() const override { return "expand"; }

  TensorType infer(Arguments arguments) const override {
    return {arguments[0].dtype, broadcast_shapes(arguments[0].shape, as_shape(arguments[1]))};
  }

  Field lower(const Lowering& lowering) const override {
    return lowering.schedule.combine(lowering.fields.first(1), lowering.result.shape, lowering.result.dtype,
                                     [](FieldBuilder&, auto x) { return x[0]; });
  }
  std::vector<Value> gradient(const Backward& backward) const override {
    return {sum_to(backward.seed(), backward.inputs[0])};
  }
};

class Slice final : public ViewOperator {
 public:
  explicit Slice(const Dims& axes) : axes_(axes) {}
  std::string_view name() const override { return "slice"; }

  TensorType infer(Arguments arguments) const override {
    Dims shape = arguments[0].shape;
    resolve_axes(axes_, shape.size());
    for (const Range& range : ranges(arguments)) shape[range.axis] = range.count;
    return {arguments[0].dtype, shape};
  }

  Field lower(const Lowering& lowering) const override {
    Field field = lowering.schedule.viewable(lowering.field(0));
    for (const Range& range : ranges(lowering.arguments)) field.slice(range.axis, range.start, range.count, range.step);
    return field;
  }

  std::vector<Value> gradient(const Backward& backward) const override { return {adjoint(*this, backward)}; }

  Field lower_adjoint(Schedule& schedule, Field& seed, Arguments arguments) const {
    const Dims& shape = arguments[0].shape;
    Field part = schedule.viewable(seed);
    Dims before = Dims::filled(shape.size(), 0);
    std::vector<Links> strided;
    for (const auto& [axis, start, count, step] : ranges(arguments)) {
      if (step == -1) part.slice(axis, count - 1, count, -1);
      if (count == 1 || std::abs(step) == 1) {
        before[axis] = std::min(start, start + (count - 1) * step);
        continue;
      }
      Links& links = strided.emplace_back(axis, shape[axis]);
      for (int64_t i = 0; i < count; ++i) links.lists[start + i * step] = {{i}};
    }
    part = weighted_sums(schedule, part, strided);
    if (part.shape == shape) return part;
    const Access whole = schedule.result(part.dtype, shape, schedule.natural_order(part));
    pad_into(schedule, part, whole, shape, before,
             [&](const Dims&, const Dims& extents) { return Field::constant(part.dtype, extents, 0); });
    return Field::load(whole, shape);
  }

  struct Range {
    int axis;
    int64_t start, count, step;
  };

  std::vector<Range> ranges(Arguments arguments) const {
    const Dims starts = arguments[1].sizes(), ends = arguments[2].sizes(), steps = arguments[3].sizes();
    require(starts.size() == axes_.size() && ends.size() == axes_.size() && steps.size() == axes_.size(),
            "given {} axes, but {} starts, {} ends and {} steps", axes_.size(), starts.size(), ends.size(),
            steps.size());
    std::vector<Range> ranges;
    for (int i = 0; i < axes_.size(); ++i) {
      const int axis = resolve_axis(axes_[i], arguments[0].rank());
      const int64_t size = arguments[0].shape[axis];
      require(steps[i] != 0, "the step on axis {} is 0", axis);
      if (size == dynamic || starts[i] == unknown_size || ends[i] == unknown_size || steps[i] == unknown_size) {
        ranges.push_back({axis, 0, dynamic, 1});
        continue;
      }
      const int64_t step = std::max(steps[i], -INT64_MAX), backward = step < 0;
      const auto place = [&](int64_t at) { return std::clamp(at < 0 ? at + size : at, -backward, size - backward); };
      const int64_t start = place(starts[i]), span = backward ? start - place(ends[i]) : place(ends[i]) - start;
      ranges.push_back({axis, start, std::max<int64_t>(0, ceil_div(span, std::abs(step))), step});
    }
    return ranges;
  }

 private:
  Dims axes_;
};

}  // namespace

Value sum_of_slice_gradients(std::span<const Value> terms) {
  std::map<std::pair<int64_t, int64_t>, Value> seeds;  // By their start and count.
  std::optional<int> axis;
  for (const Value& term : terms) {
    const Node& node = term.network()->at(term.node());
    const auto* adjoint = node.as<Adjoint<Slice>>();
    if (!adjoint) return {};
    const std::vector<Argument> arguments = term.network()->arguments_of(node);
    const std::vector<Slice::Range> ranges = adjoint->linear.ranges(std::span(arguments).subspan(1));
    if (ranges.size() != 1 || ranges[0].step != 1 || ranges[0].count == dynamic ||
        axis.value_or(ranges[0].axis) != ranges[0].axis)
      return {};
    axis = ranges[0].axis;
    seeds[{ranges[0].start, ranges[0].count}] = {term.network(), node.inputs[0]};
  }
  std::vector<Value> parts;
  int64_t end = 0;
  for (const auto& [range, seed] : seeds) {
    if (range.first != std::exchange(end, range.first + range.second)) return {};
    parts.push_back(seed);
  }
  return axis && parts.size() == terms.size() && end == terms[0].shape()[*axis] ? concat(parts, *axis) : Value();
}
}  // namespace ops

using ops::add_node;
using ops::value_of;

Value shape_of(const Value& x) { return add_node<ops::ShapeOf>({x}); }

Value reshape(const Value& x, const Sizes& shape, bool zero_keeps_size) {
  return add_node<ops::Reshape>({x, value_of(shape, x)}, zero_keeps_size);
}

Value transpose(const Value& x, const Dims& order) {
  Dims axes = order.empty() ? identity_order(x.rank()) : order;
  if (order.empty()) std::ranges::reverse(axes);
  ops::as_operator("transpose", [&] {
    require(axes.size() == x.rank(), "the order has {} axes, expected {}", axes.size(), x.rank());
    resolve_axes(axes, x.rank());
  });
  for (int64_t& axis : axes) axis = resolve_axis(axis, x.rank());
  return add_node<ops::Transpose>({x}, axes);
}

Value expand(const Value& x, const Sizes& shape) { return add_node<ops::Expand>({x, value_of(shape, x)}); }
Value squeeze(const Value& x, const Dims& axes) { return add_node<ops::Squeeze>({x}, axes); }
Value unsqueeze(const Value& x, const Dims& axes) { return add_node<ops::Unsqueeze>({x}, axes); }

Value slice(const Value& x, const Dims& axes, const Sizes& starts, const Sizes& ends, const Sizes& steps) {
  const bool unit_steps = std::holds_alternative<Dims>(steps) && std::get<Dims>(steps).empty();
  return add_node<ops::Slice>(
      {x, value_of(starts, x), value_of(ends, x), value_of(unit_steps ? Dims::filled(axes.size(), 1) : steps, x)},
      axes);
}

}  // namespace kiln
