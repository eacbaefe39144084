// Operators whose parts write into slices of one result.
#include <algorithm>

#include "ops/indexing.hpp"
#include "ops/taps.hpp"

namespace kiln {
namespace ops {
namespace {

class Concat final : public Operator {
 public:
  explicit Concat(int axis) : axis_(axis) {}
  std::string_view name() const override { return "concat"; }
  bool copies(int) const override { return true; }
  std::optional<int> joined_axis() const override { return axis_; }

  TensorType infer(Arguments parts) const override {
    Dims shape = parts[0].shape;
    const int axis = resolve_axis(axis_, shape.size());
    for (const Argument& part : parts.subspan(1)) {
      require_same_type(parts[0].dtype, part.dtype, "a part");
      require(part.rank() == shape.size(), "parts {} and {} differ in rank", parts[0].shape, part.shape);
      for (int other = 0; other < shape.size(); ++other) {
        if (other == axis) continue;
        require(may_equal(shape[other], part.shape[other]), "parts {} and {} differ off axis {}", parts[0].shape,
                part.shape, axis);
        shape[other] = std::max(shape[other], part.shape[other]);
      }
      shape[axis] =
          shape[axis] == dynamic || part.shape[axis] == dynamic ? dynamic : checked_add(shape[axis], part.shape[axis]);
    }
    return {parts[0].dtype, shape};
  }

  Field lower(const Lowering& lowering) const override {
    const auto& [dtype, shape] = lowering.result;
    const int axis = resolve_axis(axis_, shape.size());
    const Field* largest =
        *std::ranges::max_element(lowering.fields, {}, [&](const Field* part) { return part->shape[axis]; });
    if (largest->shape == shape) return *largest;  // Exported caches begin as a concat onto nothing.
    const Access whole = lowering.schedule.result(dtype, shape, lowering.schedule.natural_order(*largest));
    Access slot = whole;
    for (const Field* part : lowering.fields) {
      lowering.schedule.store_into(*part, slot);
      slice_access(slot, axis, part->shape[axis]);
    }
    return Field::load(whole, shape);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    std::vector<Value> parts;
    Value start = value_of(Sizes{0}, backward.seed());
    for (const Value& part : backward.inputs) {
      const Value end = start + size_along(part, axis_);
      parts.push_back(slice(backward.seed(), {axis_}, start, end));
      start = end;
    }
    return parts;
  }

 private:
  int axis_;
};

/// Inputs: the tensor, the fill, and the amounts before and after.
class Pad final : public Operator {
 public:
  explicit Pad(PadMode mode) : mode_(mode) {}
  std::string_view name() const override { return "pad"; }
  Role role(int input) const override { return input < 2 ? Role::fused : Role::sizes; }

  TensorType infer(Arguments arguments) const override {
    const Dims before = arguments[2].sizes(), after = arguments[3].sizes();
    Dims shape = arguments[0].shape;
    require(before.size() == shape.size() && after.size() == shape.size(),
            "given {} and {} amounts, expected {} on each side", before.size(), after.size(), shape.size());
    require_same_type(arguments[0].dtype, arguments[1].dtype, "the fill");
    for (int64_t size : arguments[1].shape)
      require(may_equal(size, 1), "the fill is {}, expected one element", arguments[1].shape);
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == dynamic || before[axis] == unknown_size || after[axis] == unknown_size) {
        shape[axis] = dynamic;
        continue;
      }
      const int64_t size = checked_add(checked_add(shape[axis], before[axis]), after[axis]);
      require(size >= 0, "amounts {} and {} crop more than the {} elements of axis {}", before[axis], after[axis],
              shape[axis], axis);
      require(mode_ == PadMode::constant || size == 0 ||
                  shape[axis] + std::min<int64_t>(before[axis], 0) + std::min<int64_t>(after[axis], 0) > 0,
              "axis {} has no elements to repeat", axis);
      shape[axis] = size;
    }
    return {arguments[0].dtype, shape};
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    const Dims& shape = lowering.result.shape;
    Dims before = lowering.arguments[2].sizes();
    const Dims after = lowering.arguments[3].sizes();
    Field x = schedule.viewable(lowering.field(0));
    for (int axis = 0; axis < shape.size(); ++axis) {
      const int64_t start = std::max<int64_t>(-before[axis], 0);
      x.slice(axis, start, std::max<int64_t>(x.shape[axis] - start + std::min<int64_t>(after[axis], 0), 0));
      before[axis] = std::clamp<int64_t>(before[axis], 0, shape[axis]);
    }
    if (x.shape == shape) return x;

    const Access whole = schedule.result(x.dtype, shape, schedule.natural_order(x));
    if (mode_ != PadMode::constant) schedule.store(x);
    Field fill = schedule.viewable(lowering.field(1));
    fill.reshape({});
    pad_into(schedule, x, whole, shape, before, [&](const Dims& start, const Dims& extents) {
      if (mode_ != PadMode::constant) return repeated(schedule, x, before, start, extents);
      Field border = fill;
      border.broadcast(extents);
      return border;
    });
    return Field::load(whole, shape);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    if (mode_ != PadMode::constant) return {adjoint(*this, backward)};
    const Value &x = backward.inputs[0], &before = backward.inputs[2], &after = backward.inputs[3];
    const Value is_fill = not_equal(pad(filled_like(x, 0), before, after, mode_, 1), 0);
    return {pad(backward.seed(), -before, -after),
            reshape(reduce_sum(where(is_fill, backward.seed(), 0)), shape_of(backward.inputs[1]))};
  }

  Field lower_adjoint(Schedule& schedule, Field& seed, Arguments arguments) const {
    const Dims before = arguments[2].sizes(), after = arguments[3].sizes();
    std::vector<Links> all;
    for (int axis = 0; axis < before.size(); ++axis) {
      if (before[axis] == 0 && after[axis] == 0) continue;
      const int64_t size = arguments[0].shape[axis], start = std::max<int64_t>(-before[axis], 0);
      const int64_t kept = size - start + std::min<int64_t>(after[axis], 0);
      Links& links = all.emplace_back(axis, size);
      for (int64_t i = 0; i < seed.shape[axis]; ++i)
        links.lists[start + source_index(i - start - before[axis], kept)].push_back({i});
    }
    return weighted_sums(schedule, seed, all);
  }

 private:
  int64_t source_index(int64_t index, int64_t size) const {
    const auto modulo = [](int64_t a, int64_t b) { return a - floor_div(a, b) * b; };
    if (mode_ == PadMode::wrap) return modulo(index, size);
    if (mode_ == PadMode::edge || size == 1) return std::clamp<int64_t>(index, 0, size - 1);
    return size - 1 - std::abs(modulo(index, 2 * size - 2) - (size - 1));
  }

  /// A box of the result, looked up in x.
  Field repeated(Schedule& schedule, const Field& x, const Dims& before, const Dims& start, const Dims& extents) const {
    Lookup lookup(schedule, {x.operands[0], x.shape}, extents);
    for (int axis = 0; axis < extents.size(); ++axis) {
      const int64_t first = start[axis] - before[axis];
      if (first == 0 && extents[axis] == x.shape[axis]) continue;
      lookup.move(lookup.offsets(axis, [&](int64_t i) { return source_index(first + i, x.shape[axis]); }));
    }
    return lookup.builder.finish(lookup.load(), x.dtype);
  }

  PadMode mode_;
};

}  // namespace
}  // namespace ops

Value concat(const std::vector<Value>& parts, int axis) {
  require(!parts.empty(), "concat: given no parts");
  return ops::add_node<ops::Concat>(parts, axis);
}

Value pad(const Value& x, const Sizes& before, const Sizes& after, PadMode mode, const Operand& fill) {
  return ops::add_node<ops::Pad>(
      {x, ops::value_of(fill, x, x.dtype()), ops::value_of(before, x), ops::value_of(after, x)}, mode);
}

}  // namespace kiln
