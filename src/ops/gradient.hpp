// What operators write their gradients with.
#pragma once

#include <functional>
#include <kiln/training.hpp>

#include "ops/operator.hpp"

namespace kiln::ops {

/// The inputs' gradients follow from the seeds: the gradients of the results, in their shapes and types.
struct Backward {
  std::vector<Value> inputs;
  std::vector<bool> wanted;           ///< For each input. The others' gradients are ignored.
  std::vector<Value> results, seeds;  ///< An operator has one of each. Of several seeds, some may be empty, for zero.

  const Value& result() const { return results[0]; }
  const Value& seed() const { return seeds[0]; }
};

/// As Operator::gradient. It must not hold a Value, which would keep its own graph alive.
using GradientRule = std::function<std::vector<Value>(const Backward&)>;

/// Nodes that `grad` takes for one operator.
struct Composite {
  std::vector<int> inputs, results;
  GradientRule gradient;
};

/// Makes `grad` go from the results straight to the inputs by this rule, and not through the nodes between. The
/// results are newer than the inputs. Inputs may be empty Values, and are so in the rule too.
void set_gradient(const std::vector<Value>& results, const std::vector<Value>& inputs, GradientRule rule);

/// If the terms are the gradients of slices that cut one axis into parts, their sum as a concat. Otherwise no value.
Value sum_of_slice_gradients(std::span<const Value> terms);

/// A number in the shape and type of a value, whose elements are not read.
Value filled_like(const Value& like, double number);
/// In the type that it is computed in, so that constants beside it and its shared terms are not rounded to 16 bits.
Value widened(const Value& x);
/// The size of one axis, and the product of several, each as a list of one size.
Value size_along(const Value& x, int axis);
Value count_along(const Value& x, AxisSet axes);
/// x with its axes from `first` up to `end` as one.
Value merged(const Value& x, int first, int end);
inline Dims listed(AxisSet axes) { return without(identity_order(max_rank), ~axes); }
/// The shape that a list of sizes stands for.
Dims as_shape(const Argument& sizes);

}  // namespace kiln::ops
