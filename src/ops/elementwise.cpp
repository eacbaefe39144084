#include "ops/elementwise.hpp"

#include <algorithm>

#include "expr/codes.hpp"
#include "ops/gradient.hpp"

namespace kiln {
namespace ops {
namespace {

/// The first operand that has the operator's element type.
int first_typed(const ElementwiseRule& rule) { return rule.name == "where"; }

void require_accepted(Accepts accepts, DType dtype) {
  if (accepts == Accepts::floats) require_float(dtype, "the argument");
  require(accepts != Accepts::numbers || dtype != boolean, "the argument is boolean, expected a number");
  require(accepts != Accepts::integers_and_booleans || !is_float(dtype),
          "the argument is {}, expected an integer or boolean", dtype);
}

bool compares(const ElementwiseRule& rule) {
  expr::Formula trial;
  std::vector<expr::Expr> loads;
  loads.reserve(rule.arity);
  const DType type = rule.accepts == Accepts::integers_and_booleans ? s32 : f32;
  for (int i = 0; i < rule.arity; ++i) loads.push_back(trial.load(i, i < first_typed(rule) ? boolean : type));
  return rule.formula(loads).type() == boolean;
}

class Cast final : public Operator {
 public:
  explicit Cast(DType dtype) : dtype_(dtype) {}
  std::string_view name() const override { return "cast"; }
  bool reads_codes() const override { return true; }
  TensorType infer(Arguments arguments) const override { return {dtype_, arguments[0].shape}; }

  Field lower(const Lowering& lowering) const override {
    return lowering.schedule.combine(lowering.fields, lowering.result.shape, dtype_, [&](FieldBuilder&, auto x) {
      return encode(decode(x[0], lowering.arguments[0].dtype), dtype_);
    });
  }

  std::vector<Value> gradient(const Backward& backward) const override { return {backward.seed()}; }

 private:
  DType dtype_;
};

}  // namespace

Elementwise::Elementwise(const ElementwiseRule& rule) : rule(rule), compares_(compares(rule)) {}

TensorType Elementwise::infer(Arguments arguments) const {
  const int first = first_typed(rule);
  require(!first || arguments[0].dtype == boolean, "the condition is {}, expected boolean", arguments[0].dtype);
  const DType dtype = arguments[first].dtype;
  require_accepted(rule.accepts, dtype);
  Dims shape = arguments[0].shape;
  for (int i = 1; i < rule.arity; ++i) {
    require(arguments[i].dtype == dtype, "its operands are {} and {}, expected one type", dtype, arguments[i].dtype);
    shape = broadcast_shapes(shape, arguments[i].shape);
  }
  return {compares_ ? boolean : dtype, shape};
}

Field Elementwise::lower(const Lowering& lowering) const {
  return lowering.schedule.combine(lowering.fields, lowering.result.shape, lowering.result.dtype,
                                   [&](FieldBuilder&, auto x) { return rule.formula(x); });
}

std::vector<Value> Elementwise::gradient(const Backward& backward) const {
  if (!rule.gradient) return Operator::gradient(backward);
  std::vector<Value> gradients(rule.arity);
  for (int i = 0; i < rule.arity; ++i) {
    if (!backward.wanted[i]) continue;
    // Spelled out anew for each operand, since terms that two gradients shared would be stored.
    const auto operand = [&](int which) { return which < rule.arity ? widened(backward.inputs[which]) : Value(); };
    const Point point{operand(0), operand(1), operand(2), widened(backward.result()), widened(backward.seed())};
    const Value term = rule.gradient(point)[i];
    if (term) gradients[i] = sum_to(term.node() == point.dy.node() ? backward.seed() : term, backward.inputs[i]);
  }
  return gradients;
}

}  // namespace ops

std::vector<ElementwiseInfo> elementwise_operators() {
  std::vector<ElementwiseInfo> list;
  for (const ops::ElementwiseRule& rule : ops::elementwise_rules()) list.push_back({rule.name, rule.arity});
  return list;
}

Value elementwise(std::string_view name, const std::vector<Operand>& operands) {
  const auto rules = ops::elementwise_rules();
  const auto rule = std::ranges::find(rules, name, &ops::ElementwiseRule::name);
  require(rule != rules.end(), "there is no elementwise operator '{}'", name);
  require(std::ssize(operands) == rule->arity, "{}: given {} operands, expected {}", name, operands.size(),
          rule->arity);

  const auto is_value = [](const Operand& operand) { return std::holds_alternative<Value>(operand); };
  const auto any = std::ranges::find_if(operands, is_value);
  require(any != operands.end(), "{}: one operand at least must be a Value", name);
  const auto typed = std::find_if(operands.begin() + ops::first_typed(*rule), operands.end(), is_value);
  std::vector<Value> values;
  ops::as_operator(name, [&] {
    const DType dtype = typed == operands.end() ? f32 : std::get<Value>(*typed).dtype();
    for (const Operand& operand : operands) values.push_back(ops::value_of(operand, std::get<Value>(*any), dtype));
  });
  return ops::add_node<ops::Elementwise>(values, *rule);
}

Value cast(const Value& x, DType dtype) { return x.dtype() == dtype ? x : ops::add_node<ops::Cast>({x}, dtype); }

}  // namespace kiln
