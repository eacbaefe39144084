// The formula and the gradient of each elementwise operator.
#pragma once

#include <kiln/graph.hpp>
#include <span>
#include <string_view>

#include "expr/formula.hpp"

namespace kiln::ops {

/// The element types that an operator takes.
enum class Accepts : uint8_t { floats, numbers, integers_and_booleans, anything };

/// Where a gradient is taken: the operands x, b and c, the result, and its gradient. Floats are f32 or f64.
struct Point {
  Value x, b, c, y, dy;
};
using Partials = std::array<Value, 3>;

struct ElementwiseRule {
  std::string_view name;
  int arity;
  Accepts accepts;
  /// The arguments have one compute type, but for the boolean condition of "where". So has the result, or boolean.
  expr::Expr (*formula)(std::span<const expr::Expr> x);
  /// For each operand, before any broadcast is undone; an empty one is zero. Without this, `grad` throws.
  Partials (*gradient)(const Point& point) = nullptr;
};

std::span<const ElementwiseRule> elementwise_rules();

}  // namespace kiln::ops
