// Operators that compute each element from the same element of their inputs.
#include <kiln/quantization.hpp>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

/// An operator that is one of Kiln's under another name. Its float attributes follow its inputs as operands.
struct Renamed {
  std::string_view name;
  int inputs = 1;
  std::pair<std::string_view, float> attributes[2] = {};
};

const std::map<std::string_view, Renamed>& renamed() {
  // clang-format off
  static const std::map<std::string_view, Renamed> table = {
      {"Abs", {"abs"}}, {"Neg", {"neg"}}, {"Sign", {"sign"}}, {"Reciprocal", {"reciprocal"}}, {"Sqrt", {"sqrt"}},
      {"Ceil", {"ceil"}}, {"Floor", {"floor"}}, {"Round", {"round"}}, {"IsNaN", {"is_nan"}},
      {"Exp", {"exp"}}, {"Log", {"log"}}, {"Erf", {"erf"}},
      {"Sin", {"sin"}}, {"Cos", {"cos"}}, {"Tan", {"tan"}}, {"Asin", {"asin"}}, {"Acos", {"acos"}}, {"Atan", {"atan"}},
      {"Sinh", {"sinh"}}, {"Cosh", {"cosh"}}, {"Tanh", {"tanh"}},
      {"Asinh", {"asinh"}}, {"Acosh", {"acosh"}}, {"Atanh", {"atanh"}},
      {"Relu", {"relu"}}, {"Sigmoid", {"sigmoid"}}, {"Softplus", {"softplus"}}, {"Softsign", {"softsign"}},
      {"Mish", {"mish"}}, {"HardSwish", {"hard_swish"}}, {"PRelu", {"leaky_relu", 2}},
      {"LeakyRelu", {"leaky_relu", 1, {{"alpha", 0.01F}}}},
      {"Elu", {"elu", 1, {{"alpha", 1}}}},
      {"Celu", {"celu", 1, {{"alpha", 1}}}},
      {"Selu", {"selu", 1, {{"alpha", 1.67326319F}, {"gamma", 1.05070102F}}}},
      {"HardSigmoid", {"hard_sigmoid", 1, {{"alpha", 0.2F}, {"beta", 0.5F}}}},
      {"Add", {"add", 2}}, {"Sub", {"sub", 2}}, {"Mul", {"mul", 2}}, {"Div", {"div", 2}},
      {"Equal", {"equal", 2}}, {"Less", {"less", 2}}, {"LessOrEqual", {"less_equal", 2}},
      {"Greater", {"greater", 2}}, {"GreaterOrEqual", {"greater_equal", 2}}, {"Where", {"where", 3}},
      {"Not", {"bitwise_not"}}, {"And", {"bitwise_and", 2}}, {"Or", {"bitwise_or", 2}}, {"Xor", {"bitwise_xor", 2}},
      {"BitwiseNot", {"bitwise_not"}}, {"BitwiseAnd", {"bitwise_and", 2}}, {"BitwiseOr", {"bitwise_or", 2}},
      {"BitwiseXor", {"bitwise_xor", 2}}};
  // clang-format on
  return table;
}

Results convert_renamed(const Node& node) {
  const Renamed& entry = renamed().at(node.type());
  const std::vector<Value> inputs = node.inputs();
  if (std::ssize(inputs) != entry.inputs) invalid("it has {} inputs; expected {}", inputs.size(), entry.inputs);
  std::vector<Operand> operands(inputs.begin(), inputs.end());
  for (const auto& [name, fallback] : entry.attributes)
    if (!name.empty()) operands.emplace_back(node.number(name, fallback));
  return elementwise(entry.name, operands);
}

Value fold_inputs(const Node& node, std::string_view name) {
  Value result;
  for (const Value& input : node.inputs()) result = result ? elementwise(name, {result, input}) : input;
  return result;
}

Results convert_pow(const Node& node) {
  const Value base = is_float(node[1].dtype()) && !is_float(node[0].dtype()) ? widen(node[0]) : node[0];
  return cast(pow(base, cast(node[1], base.dtype())), node[0].dtype());
}

Results convert_clip(const Node& node) {
  const auto bound = [&](std::string_view name, int input) -> std::optional<Operand> {
    if (node.has(name)) return node.number(name);
    if (node.optional(input)) return node.scalar(input);
    return {};
  };
  const auto low = bound("min", 1);
  const auto high = bound("max", 2);
  if (low && high) return clip(node[0], *low, *high);
  return low ? maximum(node[0], *low) : high ? minimum(node[0], *high) : node[0];
}

Results convert_is_inf(const Node& node) {
  const Value x = node[0];
  Value result = is_inf(x);
  if (!node.flag("detect_negative", true)) result = bitwise_and(result, greater(x, 0));
  if (!node.flag("detect_positive", true)) result = bitwise_and(result, less(x, 0));
  return result;
}

Results convert_shrink(const Node& node) {
  const Value x = widen(node[0]);
  const double bias = node.number("bias", 0);
  const double threshold = node.number("lambd", 0.5);
  return cast(where(less(x, -threshold), x + bias, where(greater(x, threshold), x - bias, 0)), node[0].dtype());
}

Results convert_swish(const Node& node) {
  const double alpha = node.number("alpha", 1);
  return alpha == 1 ? silu(node[0]) : node[0] * sigmoid(node[0] * alpha);
}

/// Its types are unsigned, so they have at most 16 bits here.
Results convert_bit_shift(const Node& node) {
  const DType dtype = node[0].dtype();
  if (dtype != u8 && dtype != u16) invalid("its input is {}; expected an unsigned type", name_of(dtype));
  const Value x = cast(node[0], s64);
  const Value factor = pow(2, minimum(cast(node[1], s64), 16));
  return cast(node.choice("direction", {"LEFT", "RIGHT"}) == 0 ? x * factor : x / factor, dtype);
}

Results convert_dropout(const Node& node) {
  if (node.optional(2) && node.known_integer(2) != 0) unsupported("training_mode is not supported");
  if (!node.wants(1)) return node[0];
  return {node[0], expand(node.graph().scalar(1, node.opset() < 10 ? node[0].dtype() : boolean), shape_of(node[0]))};
}

Value cast_to(const Node& node, DType dtype) {
  // The type has no NaN, and ONNX's reference makes one a zero.
  if (dtype == f4e2m1 && is_float(node[0].dtype())) return cast(where(is_nan(node[0]), -0.0, node[0]), dtype);
  if ((dtype != f8e4m3 && dtype != f8e5m2) || !node.flag("saturate", true)) return cast(node[0], dtype);
  return quantize(cast(node[0], f32), dtype, {node.graph().scalar(1)});
}

}  // namespace

Converters elementwise_converters() {
  Converters table = {
      {"BitShift", convert_bit_shift},
      {"Cast", [](const Node& node) -> Results { return cast_to(node, node.dtype("to")); }},
      {"CastLike", [](const Node& node) -> Results { return cast_to(node, node[1].dtype()); }},
      {"Clip", convert_clip},
      {"Dropout", convert_dropout},
      {"Gelu",
       [](const Node& node) -> Results {
         return node.choice("approximate", {"none", "tanh"}) == 0 ? gelu(node[0]) : gelu_tanh(node[0]);
       }},
      {"IsInf", convert_is_inf},
      {"Max", [](const Node& node) -> Results { return fold_inputs(node, "maximum"); }},
      {"Mean", [](const Node& node) -> Results { return fold_inputs(node, "add") / std::ssize(node.inputs()); }},
      {"Min", [](const Node& node) -> Results { return fold_inputs(node, "minimum"); }},
      {"Mod",
       [](const Node& node) -> Results {
         return node.flag("fmod") ? fmod(node[0], node[1]) : remainder(node[0], node[1]);
       }},
      {"Pow", convert_pow},
      {"Shrink", convert_shrink},
      {"Sum", [](const Node& node) -> Results { return fold_inputs(node, "add"); }},
      {"Swish", convert_swish},
      {"ThresholdedRelu",
       [](const Node& node) -> Results { return where(greater(node[0], node.number("alpha", 1)), node[0], 0); }},
  };
  for (const auto& [name, entry] : renamed()) table.emplace(name, convert_renamed);
  return table;
}

}  // namespace kiln::onnx
