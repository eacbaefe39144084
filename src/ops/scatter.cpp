// Operators that write at computed places. Each is the reverse of a gather, which checks its shapes.
#include "ops/gradient.hpp"
#include "ops/indexing.hpp"
#include "ops/rows.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;
using expr::Reducer;

Field add_scatter(Schedule& schedule, const Source& x, const Source& indices, const Source& updates,
                  const Scatter& nest) {
  if (element_count(updates.shape) == 0) return Field::load(x, x.shape);
  const Access target = schedule.temporary(x.dtype, x.shape, memory_order(x.shape, x.strides));
  schedule.add({.nest = nest, .extents = x.shape, .sources = {x, indices, updates}, .outputs = {target}});
  return Field::load(target, x.shape);
}

/// Many floats that add up in a few places would drift, and keep few threads busy. So chunks of them get sums of their
/// own first.
Field scattered(Schedule& schedule, const Source& x, Source indices, Source updates, const Scatter& nest) {
  const int axis = nest.axis;
  const int64_t chunk = std::max<int64_t>(4 * x.shape[axis], 64), chunks = updates.shape[axis] / chunk;
  if (nest.reducer != Reducer::sum || !is_float(x.dtype) || chunks < 4 || x.shape.size() == max_rank)
    return add_scatter(schedule, x, indices, updates, nest);
  const auto take_chunks = [&](Source& rest) {
    Source taken = rest;
    taken.shape[axis] = chunk;
    taken.shape.insert(0, chunks);
    taken.strides.insert(0, chunk * rest.strides[axis]);
    slice_access(rest, axis, chunks * chunk);
    rest.shape[axis] -= chunks * chunk;
    return taken;
  };
  Field zeros = Field::constant(x.dtype, joined({chunks}, x.shape), 0);
  Field parts = add_scatter(schedule, schedule.source(zeros), take_chunks(indices), take_chunks(updates),
                            {axis + 1, Reducer::sum});
  Field rest = add_scatter(schedule, x, indices, updates, nest);
  rest.broadcast(parts.shape);
  Rows rows(schedule, parts, 1);
  Field sums = rows.each_row(reduce(Reducer::sum, rows.x) + rows.builder.take(rest), x.dtype, x.shape);
  schedule.store(sums);
  return sums;
}

/// Inputs: x, the indices, the updates and, for its shape, what the gather gives.
class ScatterOperator final : public Operator {
 public:
  enum class Kind : uint8_t { slices, elements, coordinates };

  /// With coordinates, the axis is the number of batch axes.
  static Value add(Kind kind, const Value& x, const Value& indices, const Value& updates, int axis, ScatterMode mode) {
    const auto op = std::make_shared<const ScatterOperator>(kind, axis, mode);
    return add_node(op, {x, indices, updates, as_operator(op->name(), [&] { return op->gathered(x, indices); })});
  }

  ScatterOperator(Kind kind, int axis, ScatterMode mode) : kind_(kind), axis_(axis), mode_(mode) {}
  std::string_view name() const override {
    return kind_ == Kind::slices ? "scatter" : kind_ == Kind::elements ? "scatter_elements" : "scatter_nd";
  }
  Role role(int input) const override { return input < 3 ? Role::stored : Role::shape; }

  TensorType infer(Arguments arguments) const override {
    require_same_type(arguments[0].dtype, arguments[2].dtype, "the updates' type");
    require(broadcasts_to(arguments[2].shape, arguments[3].shape),
            "the updates are {}, expected them to broadcast to {}", arguments[2].shape, arguments[3].shape);
    return arguments[0];
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    const DType dtype = lowering.result.dtype;
    const Dims& shape = lowering.result.shape;
    const Dims& picked = lowering.arguments[3].shape;
    if (element_count(picked) == 0) return lowering.field(0);

    // The axes that the indices address become one, and so do the axes of the indices that stand in for those.
    const int axis = resolve_axis(axis_, shape.size());
    const int end = axis + (kind_ == Kind::coordinates ? static_cast<int>(lowering.arguments[1].shape.back()) : 1);
    const auto around = [&](const Dims& dims) {
      const int trailing = dims.size() - (shape.size() - end);
      return joined(joined(subrange(dims, 0, axis), {element_count(subrange(dims, axis, trailing))}),
                    subrange(dims, trailing, dims.size()));
    };
    const Dims extents = around(shape), updated = around(picked);
    Field x = schedule.reshaped(lowering.field(0), extents), updates = schedule.viewable(lowering.field(2));
    updates.broadcast(picked);
    updates = schedule.reshaped(updates, updated);
    Field indices = places(schedule, lowering.field(1), subrange(shape, axis, end), updated, axis);

    const DType type = dtype == boolean ? s32 : mode_ == ScatterMode::set ? dtype : expr::compute_type(dtype);
    Field result;
    if (updated == replaced(extents, 1U << axis, 1)) {
      // One update for each line is a map, as in the gradient of a loss.
      Field* const fields[] = {&x, &indices, &updates};
      schedule.viewable(x);
      result = schedule.combine(fields, extents, dtype, [&](FieldBuilder& builder, auto a) {
        const Expr merged = reducer() ? combine(*reducer(), convert(a[0], type), convert(a[2], type)) : a[2];
        return select(equal(a[1], builder.position(axis, a[1].type())), convert(merged, a[0].type()), a[0]);
      });
    } else {
      const Field stored = scattered(schedule, schedule.source(x, type), schedule.source(indices),
                                     schedule.source(updates, type), {axis, reducer()});
      FieldBuilder builder(extents);
      result = builder.finish(type == dtype ? builder.take(stored) : convert(builder.take(stored), dtype), dtype);
    }
    return schedule.reshaped(result, shape);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const Value &x = backward.inputs[0], &indices = backward.inputs[1], &updates = backward.inputs[2],
                &dy = backward.seed();
    const auto at = [&](const Value& all) { return gathered(all, indices); };
    const auto into = [&](const Value& all, const Value& some, ScatterMode mode) {
      return add(kind_, all, indices, some, axis_, mode);
    };
    const auto count = [&](const Value& condition) { return cast(condition, expr::compute_type(x.dtype())); };
    Value dx = dy, to_updates = at(dy);
    if (mode_ == ScatterMode::set) {
      dx = into(dy, x.graph().scalar(0, x.dtype()), mode_);
    } else if (mode_ == ScatterMode::mul) {
      const Value zeros = count(equal(updates, 0)), factors = where(equal(updates, 0), 1, updates);
      const Value is_alone = equal(at(into(filled_like(widened(x), 0), zeros, ScatterMode::add)), zeros);
      dx = into(dy, updates, mode_);
      to_updates = where(is_alone, at(into(dy * x, factors, mode_)) / factors, 0);
    } else if (mode_ != ScatterMode::add) {
      // Equal extremes share alike.
      const Value own = count(equal(x, backward.result())), wins = count(equal(updates, at(backward.result())));
      const Value share = widened(dy) / into(own, wins, ScatterMode::add);
      dx = own * share;
      to_updates = wins * at(share);
    }
    return {dx, {}, sum_to(to_updates, updates)};
  }

 private:
  Value gathered(const Value& x, const Value& indices) const {
    return (kind_ == Kind::slices ? gather : kind_ == Kind::elements ? gather_elements : gather_nd)(x, indices, axis_);
  }

  std::optional<Reducer> reducer() const {
    constexpr std::optional<Reducer> reducers[] = {{}, Reducer::sum, Reducer::product, Reducer::max, Reducer::min};
    return reducers[static_cast<int>(mode_)];
  }

  /// For each update, the checked row-major position among the addressed axes, whose sizes are given.
  Field places(Schedule& schedule, Field& indices, const Dims& sizes, const Dims& updated, int axis) const {
    const AxisSet own = kind_ == Kind::elements      ? ~0U
                        : kind_ == Kind::coordinates ? axes_between(0, axis + 1)
                                                     : 1U << axis;
    const Dims strides = row_major_strides(sizes);
    Lookup lookup(schedule, {{.strides = strides}, sizes}, updated);
    schedule.store(indices);
    Expr place;
    for (int i = 0; i < sizes.size(); ++i) {
      Field coordinate = indices;
      if (kind_ == Kind::coordinates) coordinate.slice(indices.shape.size() - 1, i, 1);
      const Expr step = lookup.offsets(schedule.reshaped(coordinate, replaced(updated, ~own, 1)), sizes[i], strides[i]);
      place = i ? place + step : step;
    }
    return lookup.builder.finish(place, place.type());
  }

  Kind kind_;
  int axis_;
  ScatterMode mode_;
};

}  // namespace
}  // namespace ops

using ops::ScatterOperator;

Value scatter(const Value& x, const Value& indices, const Value& updates, int axis, ScatterMode mode) {
  return ScatterOperator::add(ScatterOperator::Kind::slices, x, indices, updates, axis, mode);
}

Value scatter_elements(const Value& x, const Value& indices, const Value& updates, int axis, ScatterMode mode) {
  return ScatterOperator::add(ScatterOperator::Kind::elements, x, indices, updates, axis, mode);
}

Value scatter_nd(const Value& x, const Value& indices, const Value& updates, ScatterMode mode, int batch_axes) {
  return ScatterOperator::add(ScatterOperator::Kind::coordinates, x, indices, updates, batch_axes, mode);
}

}  // namespace kiln
