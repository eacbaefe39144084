#include <cmath>

#include "ops/gradient.hpp"
#include "ops/rows.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;
using expr::Reducer;

class Reduction : public Operator {
 public:
  Reduction(const Dims& axes, bool keep_axes) : axes_(axes), keep_axes_(keep_axes) {}
  bool reduces() const override { return true; }

 protected:
  AxisSet reduced(int rank) const { return axes_.empty() ? axes_between(0, rank) : resolve_axes(axes_, rank); }
  Dims reduced_shape(const Dims& shape) const {
    return keep_axes_ ? replaced(shape, reduced(shape.size()), 1) : without(shape, reduced(shape.size()));
  }

  /// A result, or its gradient, with the reduced axes back.
  Value with_axes(const Value& result, int rank) const {
    return keep_axes_ ? result : unsqueeze(result, listed(reduced(rank)));
  }

 private:
  Dims axes_;
  bool keep_axes_;
};

struct Statistic {
  std::string_view name;
  Reducer reducer;
  bool averages = false;
  bool about_pivot = false;
};

class Reduce final : public Reduction {
 public:
  Reduce(const Statistic& statistic, const Dims& axes, bool keep_axes)
      : Reduction(axes, keep_axes), statistic_(statistic) {}
  std::string_view name() const override { return statistic_.name; }

  TensorType infer(Arguments arguments) const override {
    const DType dtype = arguments[0].dtype;
    if (statistic_.about_pivot) require_float(dtype, "the argument");
    require(dtype != boolean || is_extreme(), "the argument is boolean, expected a number");
    return {dtype, reduced_shape(arguments[0].shape)};
  }

  Field lower(const Lowering& lowering) const override {
    const auto& [dtype, shape] = lowering.result;
    Field& field = lowering.field(0);
    if (element_count(field.shape) == 0) return of_nothing(lowering);
    Rows rows(lowering.schedule, field, reduced(field.shape.size()), !statistic_.about_pivot);
    const Expr term = statistic_.about_pivot                     ? rows.x - rows.pivot()
                      : statistic_.averages && is_integer(dtype) ? convert(rows.x, s64)
                                                                 : rows.x;
    Expr result = reduce(statistic_.reducer, term);
    if (statistic_.averages) result = result / rows.count(result.type());
    return rows.each_row(result, dtype, shape);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const int rank = backward.inputs[0].rank();
    const Dims axes = listed(reduced(rank));
    const Value x = widened(backward.inputs[0]);
    Value dy = with_axes(backward.seed(), rank);
    if (statistic_.averages) dy = widened(dy) / cast(squeeze(count_along(x, reduced(rank)), {0}), x.dtype());
    if (statistic_.reducer == Reducer::sum) return {expand(dy, shape_of(x))};
    if (statistic_.reducer == Reducer::spread) return {(x - reduce_mean(x, axes, true)) * (dy * 2)};
    if (is_extreme()) {  // Equal extremes share alike.
      const Value wins = cast(equal(backward.inputs[0], with_axes(backward.result(), rank)), x.dtype());
      return {wins * (widened(dy) / reduce_sum(wins, axes, true))};
    }
    // The product of the others, with no division by zero.
    const Value zeros = cast(equal(x, 0), x.dtype()), factors = where(equal(x, 0), 1, x);
    const Value others = reduce_prod(factors, axes, true) / factors;
    return {where(equal(reduce_sum(zeros, axes, true), zeros), others, 0) * widened(dy)};
  }

 private:
  bool is_extreme() const { return statistic_.reducer == Reducer::max || statistic_.reducer == Reducer::min; }

  Field of_nothing(const Lowering& lowering) const {
    const DType dtype = lowering.result.dtype;
    if (statistic_.averages) return lowering.filled(is_float(dtype) ? NAN : 0);
    if (is_extreme() && is_integer(dtype) && size_of(dtype) < 4) {
      const double values = std::exp2(8 * size_of(dtype)), lowest = dtype == u8 || dtype == u16 ? 0 : -values / 2;
      return lowering.filled(statistic_.reducer == Reducer::max ? lowest : lowest + values - 1);
    }
    expr::Formula formula;
    return Field::constant(dtype, lowering.result.shape,
                           identity(statistic_.reducer, formula, expr::compute_type(dtype)).node().bits);
  }

  Statistic statistic_;
};

class ArgExtreme final : public Reduction {
 public:
  ArgExtreme(Reducer reducer, int axis, bool keep_axis, bool last)
      : Reduction({axis}, keep_axis), reducer_(reducer), axis_(axis), last_(last) {}
  std::string_view name() const override { return reducer_ == Reducer::max ? "argmax" : "argmin"; }

  TensorType infer(Arguments arguments) const override {
    const Dims& shape = arguments[0].shape;
    require(shape[resolve_axis(axis_, shape.size())] != 0, "axis {} of {} is empty", axis_, shape);
    return {s64, reduced_shape(shape)};
  }

  Field lower(const Lowering& lowering) const override {
    Field& field = lowering.field(0);
    const int axis = resolve_axis(axis_, field.shape.size());
    const DType type = index_type(field.shape[axis]);
    Rows rows(lowering.schedule, field, 1U << axis);
    const Reducer choice = last_ ? Reducer::max : Reducer::min;
    const Expr is_extreme = equal(rows.x, reduce(reducer_, rows.x)) | is_nan(rows.x);
    const Expr candidate =
        select(is_extreme, rows.builder.position(axis, type), identity(choice, rows.builder.formula(), type));
    // Widened in a step of its own: s64 would halve the lanes of the search.
    Field index = rows.each_row(reduce(choice, candidate), type, lowering.result.shape);
    FieldBuilder wide(index.shape);
    return wide.finish(convert(wide.load(lowering.schedule.store(index)), s64), s64);
  }

 private:
  Reducer reducer_;
  int axis_;
  bool last_;
};

class Cumsum final : public Operator {
 public:
  explicit Cumsum(int axis) : axis_(axis) {}
  std::string_view name() const override { return "cumsum"; }
  Role role(int) const override { return Role::stored; }

  TensorType infer(Arguments arguments) const override {
    require(arguments[0].dtype != boolean, "the argument is boolean, expected a number");
    resolve_axis(axis_, arguments[0].rank());
    return arguments[0];
  }

  Field lower(const Lowering& lowering) const override {
    const auto& [dtype, shape] = lowering.result;
    Schedule& schedule = lowering.schedule;
    const Source source = schedule.source(lowering.field(0), dtype);
    const Access target = schedule.result(dtype, shape, memory_order(shape, source.strides));
    schedule.add(
        {.nest = Scan{resolve_axis(axis_, shape.size())}, .extents = shape, .sources = {source}, .outputs = {target}});
    return Field::load(target, shape);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const auto reversed = [&](const Value& x) { return slice(x, {axis_}, {-1}, {INT64_MIN}, {-1}); };
    return {reversed(cumsum(reversed(backward.seed()), axis_))};
  }

 private:
  int axis_;
};

Value statistic(const Statistic& statistic, const Value& x, const Dims& axes, bool keep_axes) {
  return add_node<Reduce>({x}, statistic, axes, keep_axes);
}

}  // namespace
}  // namespace ops

using expr::Reducer;
using ops::statistic;

Value reduce_sum(const Value& x, const Dims& axes, bool keep_axes) {
  return statistic({"reduce_sum", Reducer::sum}, x, axes, keep_axes);
}
Value reduce_mean(const Value& x, const Dims& axes, bool keep_axes) {
  return statistic({"reduce_mean", Reducer::sum, true}, x, axes, keep_axes);
}
Value reduce_prod(const Value& x, const Dims& axes, bool keep_axes) {
  return statistic({"reduce_prod", Reducer::product}, x, axes, keep_axes);
}
Value reduce_max(const Value& x, const Dims& axes, bool keep_axes) {
  return statistic({"reduce_max", Reducer::max}, x, axes, keep_axes);
}
Value reduce_min(const Value& x, const Dims& axes, bool keep_axes) {
  return statistic({"reduce_min", Reducer::min}, x, axes, keep_axes);
}
Value reduce_variance(const Value& x, const Dims& axes, bool keep_axes) {
  return statistic({"reduce_variance", Reducer::spread, true, true}, x, axes, keep_axes);
}

Value argmax(const Value& x, int axis, bool keep_axis, bool last) {
  return ops::add_node<ops::ArgExtreme>({x}, Reducer::max, axis, keep_axis, last);
}
Value argmin(const Value& x, int axis, bool keep_axis, bool last) {
  return ops::add_node<ops::ArgExtreme>({x}, Reducer::min, axis, keep_axis, last);
}
Value cumsum(const Value& x, int axis) { return ops::add_node<ops::Cumsum>({x}, axis); }

}  // namespace kiln
