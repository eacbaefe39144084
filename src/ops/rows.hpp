#pragma once

#include "ops/schedule.hpp"

namespace kiln::ops {

/// Builds a formula that reduces a field's rows: the elements that differ only on the reduced axes.
class Rows {
 public:
  /// With `nest`, reductions of the same rows that the field already holds stay in the formula.
  Rows(Schedule& schedule, Field& field, AxisSet reduced, bool nest = true);

  /// The number of elements in a row.
  expr::Expr count(DType type);
  /// The row's first element. Subtracting it first keeps means and variances exact when values lie far from zero.
  /// Needs `nest` off.
  expr::Expr pivot();

  Field each_element(expr::Expr result);
  Field each_row(expr::Expr result, DType dtype, const Dims& shape);

 private:
  const Field& field_;
  AxisSet reduced_;

 public:
  FieldBuilder builder;
  const expr::Expr x;
};

}  // namespace kiln::ops
