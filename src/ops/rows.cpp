#include "ops/rows.hpp"

namespace kiln::ops {
namespace {

const Field& reducible(Schedule& schedule, Field& field, AxisSet reduced, bool nest) {
  if (field.reduces && !(nest && !field.per_row && field.domain == field.shape && field.reduced == reduced))
    schedule.store(field);
  return field;
}

}  // namespace

Rows::Rows(Schedule& schedule, Field& field, AxisSet reduced, bool nest)
    : field_(reducible(schedule, field, reduced, nest)),
      reduced_(reduced),
      builder(field.shape),
      x(builder.take(field)) {}

expr::Expr Rows::count(DType type) { return builder.size(element_count(without(field_.shape, ~reduced_)), type); }

expr::Expr Rows::pivot() {
  Field first = field_;
  for (Access& operand : first.operands) operand.strides = replaced(operand.strides, reduced_, 0);
  return builder.take(first);
}

Field Rows::each_element(expr::Expr result) {
  return builder.finish_reduced(result, field_.dtype, field_.shape, reduced_, false);
}

Field Rows::each_row(expr::Expr result, DType dtype, const Dims& shape) {
  return builder.finish_reduced(result, dtype, shape, reduced_, true);
}

}  // namespace kiln::ops
