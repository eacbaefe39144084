// The formula of each elementwise operator.
#pragma once

#include <span>
#include <string_view>

#include "expr/formula.hpp"

namespace kiln::ops {

/// The element types that an operator takes.
enum class Accepts : uint8_t { floats, numbers, integers_and_booleans, anything };

struct ElementwiseRule {
  std::string_view name;
  int arity;
  Accepts accepts;
  /// The arguments have one compute type, but for the boolean condition of "where". So has the result, or boolean.
  expr::Expr (*formula)(std::span<const expr::Expr> x);
};

std::span<const ElementwiseRule> elementwise_rules();

}  // namespace kiln::ops
