// Operators that compute each element from the same element of their inputs.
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

/// Shapes a scale or a zero point, for the whole tensor, for an axis or for blocks, to broadcast against input 0.
Value quantization_parameter(const Node& node, int input) {
  const Value x = node[0];
  const Value parameter = node[input];
  if (node.integer("block_size", 0) != 0) {
    const int axis = node.axis(x.rank(), 1);
    return repeat_each(parameter, axis, node.positive("block_size"), size_at(x, axis));
  }
  if (parameter.rank() == 0 || parameter.shape() == Dims{1}) return node.scalar(input);
  return along(node.input(input, 1), node.axis(x.rank(), 1), x.rank());
}

Value quantize(const Value& scaled, const Value& zero_point, DType dtype) {
  if (!is_integer(dtype) || size_of(dtype) > 2) invalid("it quantizes to {}; expected 8 or 16 bits", name_of(dtype));
  const int count = 1 << (8 * size_of(dtype));
  const int lowest = dtype == s8 || dtype == s16 ? -count / 2 : 0;
  Value rounded = round(cast(scaled, f32));
  if (zero_point) rounded = rounded + cast(zero_point, f32);
  return cast(clip(rounded, lowest, lowest + count - 1), dtype);
}

Results convert_quantize(const Node& node) {
  const Value zero_point = node.optional(2) ? quantization_parameter(node, 2) : Value();
  const DType precision = node.dtype("precision", node[1].dtype());
  return quantize(cast(node[0], precision) / cast(quantization_parameter(node, 1), precision), zero_point,
                  zero_point ? zero_point.dtype() : node.dtype("output_dtype", u8));
}

Results convert_dequantize(const Node& node) {
  Value x = cast(node[0], f32);
  if (node.optional(2)) x = x - cast(quantization_parameter(node, 2), f32);
  return cast(x * cast(quantization_parameter(node, 1), f32), node.dtype("output_dtype", node[1].dtype()));
}

Results convert_dynamic_quantize(const Node& node) {
  const Value low = minimum(reduce_min(node[0]), 0);
  const Value range = maximum(reduce_max(node[0]), 0) - low;
  const Value scale = where(equal(range, 0), 1, range / 255);
  const Value zero_point = quantize(-low / scale, {}, u8);
  return {quantize(node[0] / scale, zero_point, u8), scale, zero_point};
}

}  // namespace

Converters elementwise_converters() {
  Converters table = {
      {"BitShift", convert_bit_shift},
      {"Cast", [](const Node& node) -> Results { return cast(node[0], node.dtype("to")); }},
      {"CastLike", [](const Node& node) -> Results { return cast(node[0], node[1].dtype()); }},
      {"Clip", convert_clip},
      {"DequantizeLinear", convert_dequantize},
      {"Dropout", convert_dropout},
      {"DynamicQuantizeLinear", convert_dynamic_quantize},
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
      {"QuantizeLinear", convert_quantize},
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
