// Formulas in which each element reads a few others, at places that tables list: how gradients find their way back
// through pools, resizes and pads with no scatter.
#pragma once

#include "ops/gradient.hpp"

namespace kiln::ops {

/// For each index along one axis of a result, the indices that it reads along that axis of a source.
struct Links {
  struct Link {
    int64_t index = 0;
    double weight = 1;
  };
  Links(int axis, int64_t size) : axis(axis), lists(size) {}
  int64_t longest() const;

  int axis;
  std::vector<std::vector<Link>> lists;
};

/// Builds a field that reduces each element's taps: all combinations of its links. A short list repeats its last link.
class Taps {
 public:
  /// The result follows `like` in its layout, and in its sizes off the linked axes.
  Taps(Schedule& schedule, const Source& like, std::span<const Links> links);

  expr::Expr load(Source source);
  /// A number for each link. It is `padding`, if that is given, where a list has run out.
  using Entry = std::function<double(int64_t index, const Links::Link&)>;
  expr::Expr table(const Links& links, DType type, const Entry& entry, std::optional<double> padding = {});
  expr::Expr reduce(expr::Reducer reducer, expr::Expr term) const;
  Field finish(expr::Expr result, DType dtype);

 private:
  Schedule& schedule_;
  std::span<const Links> links_;
  Dims counts_, order_, shape_;  ///< The domain is the counts of taps, and then the shape, which is in memory order.
  FieldBuilder builder_;
};

/// Each element is the sum of those that it is linked to, times the links' weights.
Field weighted_sums(Schedule& schedule, Field x, std::span<const Links> links);

/// The gradient of an operator that is linear in its first input, and has `lower_adjoint`. The inputs are the seed, and
/// then those of the operator.
template <class Linear>
class Adjoint final : public Operator {
 public:
  explicit Adjoint(const Linear& linear) : linear(linear), name_(text("{}_backward", linear.name())) {}
  std::string_view name() const override { return name_; }
  Role role(int input) const override {
    return input == 0 ? linear.role(0) : linear.role(input - 1) == Role::sizes ? Role::sizes : Role::shape;
  }
  TensorType infer(Arguments arguments) const override { return arguments[1]; }
  Field lower(const Lowering& lowering) const override {
    if (element_count(lowering.field(0).shape) == 0) return lowering.filled(0);
    return linear.lower_adjoint(lowering.schedule, lowering.field(0), lowering.arguments.subspan(1));
  }
  std::vector<Value> gradient(const Backward& backward) const override {
    std::vector<Value> inputs(backward.inputs.begin() + 1, backward.inputs.end());
    inputs[0] = backward.seed();
    return {add_node<Linear>(inputs, linear)};
  }

  const Linear linear;

 private:
  std::string name_;
};

template <class Linear>
Value adjoint(const Linear& linear, const Backward& backward) {
  std::vector<Value> inputs = backward.inputs;
  inputs.insert(inputs.begin(), backward.seed());
  return add_node<Adjoint<Linear>>(inputs, linear);
}

}  // namespace kiln::ops
