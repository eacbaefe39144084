// Quantized operators: ONNX's own, and those of com.microsoft that ONNX Runtime's quantizers write.
#include <kiln/quantization.hpp>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

/// The scale at an input and the zero point after it.
Quantization parameters_at(const Node& node, int input, int axis = 1) {
  return {node[input], node.optional(input + 1), axis};
}

/// Those of a QuantizeLinear or DequantizeLinear.
Quantization own_parameters(const Node& node) {
  Quantization parameters = parameters_at(node, 1);
  if (node.integer("block_size", 0) != 0) parameters.group = node.positive("block_size");
  if (parameters.group || (node[1].rank() > 0 && node[1].shape() != Dims{1}))
    parameters.axis = node.axis(node[0].rank(), 1);
  return parameters;
}

Results convert_quantize(const Node& node) {
  Quantization parameters = own_parameters(node);
  const DType precision = node.dtype("precision", node[1].dtype()),
              dtype = parameters.zero_point ? parameters.zero_point.dtype() : node.dtype("output_dtype", u8);
  const Value x = cast(node[0], precision);
  parameters.scale = cast(parameters.scale, precision);
  if (node.flag("saturate", true) || (dtype != f8e4m3 && dtype != f8e5m2)) return quantize(x, dtype, parameters);
  if (parameters.group) unsupported("saturate = 0 is not supported with blocks");
  const bool per_axis = parameters.scale.rank() > 0 && parameters.scale.shape() != Dims{1};
  return cast(x / (per_axis ? along(parameters.scale, parameters.axis, x.rank()) : reshape(parameters.scale, Dims())),
              dtype);
}

Results convert_dequantize(const Node& node) {
  Quantization parameters = own_parameters(node);
  const DType dtype = node.dtype("output_dtype", node[1].dtype());
  if (dtype != node[1].dtype()) parameters.scale = cast(parameters.scale, f32);
  return cast(dequantize(node[0], parameters), dtype);
}

Results convert_dynamic_quantize(const Node& node) {
  const Value low = minimum(reduce_min(node[0]), 0);
  const Value range = maximum(reduce_max(node[0]), 0) - low;
  const Value scale = where(equal(range, 0), 1, range / 255);
  const Value zero_point = quantize(-low, u8, {scale});
  return {quantize(node[0], u8, {scale, zero_point}), scale, zero_point};
}

/// The codes at an input, with their scale and zero point after them.
Value dequantized(const Node& node, int input) { return dequantize(node[input], parameters_at(node, input + 1)); }

/// `y` in the codes of the scale at an input and the zero point after it. Without that, they are like those of `like`.
Value requantized(const Node& node, const Value& y, int input, int like = 0) {
  const Value zero_point = node.optional(input + 1);
  return quantize(y, (zero_point ? zero_point : node[like]).dtype(), {cast(node[input], y.dtype()), zero_point});
}

/// The product of the scales of a's rows and b's columns.
Value product_scale(const Node& node) {
  const Value rows = cast(node[1], f32);
  return (rows.rank() == 1 && rows.shape() != Dims{1} ? unsqueeze(rows, {1}) : rows) * cast(node[4], f32);
}

Results convert_qlinear_matmul(const Node& node) {
  const Value sums = matmul_integer(node[0], node[3], node.optional(2), node.optional(5));
  return requantized(node, cast(sums, f32) * product_scale(node), 6);
}

Results convert_quantized_gemm(const Node& node) {
  const auto operand = [&](int input, std::string_view flag) {
    return node.flag(flag) ? transpose(node.input(input, 2)) : node.input(input, 2);
  };
  Value sums = matmul_integer(operand(0, "transA"), operand(3, "transB"), node.optional(2), node.optional(5));
  if (node.optional(6)) sums = sums + node[6];
  const Value y = cast(sums, f32) * (product_scale(node) * node.number("alpha", 1));
  return node.optional(7) ? requantized(node, y, 7) : y;
}

Value convolved(const Node& node, int weights, int x_zero, int weights_zero) {
  static_shape(node[weights]);
  return conv_integer(node[0], node[weights], node.optional(x_zero), node.optional(weights_zero), window_of(node),
                      node.positive("group", 1));
}

Results convert_qlinear_conv(const Node& node) {
  Value sums = convolved(node, 3, 2, 5);
  const auto for_outputs = [&](const Value& list) { return along(reshape(list, {-1}), 1, sums.rank()); };
  if (node.optional(8)) sums = sums + for_outputs(node[8]);
  return requantized(node, cast(sums, f32) * for_outputs(node.scalar(1) * node[4]), 6);
}

/// An operator that is the float one of the same name, less "QLinear", on its dequantized operands.
template <int operands>
Results convert_qlinear(const Node& node) {
  if (node.flag("channels_last")) unsupported("channels_last is not supported");
  std::vector<Value> inputs(operands);
  for (int i = 0; i < operands; ++i) inputs[i] = dequantized(node, 3 * i);
  const std::string type = node.type().substr(std::string_view("QLinear").size());
  return requantized(node, node.convert_as(type, inputs, node.integer("opset", 13))[0], 3 * operands);
}

Results convert_qlinear_concat(const Node& node) {
  std::vector<Value> parts;
  for (int input = 2; input == 2 || node.optional(input); input += 3)
    parts.push_back(requantized(node, dequantized(node, input), 0, input));
  return concat(parts, node.axis(parts[0].rank()));
}

Results convert_qlinear_where(const Node& node) {
  return requantized(node, where(node[0], dequantized(node, 1), dequantized(node, 4)), 7, 1);
}

/// The first `count` codes in each of the rows of bytes, as u4 or u8.
Value unpacked(const Value& bytes, int64_t rows, int64_t count, int64_t bits) {
  if (bytes.dtype() != u8) invalid("its codes are {}; expected u8", name_of(bytes.dtype()));
  Value codes = reshape(bytes, {rows, -1});
  if (bits == 4) codes = unpack(codes, u4);
  if (bits == 2) {
    const Value places = cast(integers(bytes.graph(), {1, 4, 16, 64}), u8);
    codes = cast(reshape(bitwise_and(unsqueeze(codes, {2}) / places, 3), {rows, -1}), u4);
  }
  if (static_shape(codes)[1] < count)
    invalid("its bytes {} hold fewer than {} rows of {} codes", to_string(bytes.shape()), rows, count);
  return slice(codes, {1}, {0}, {count});
}

Results convert_matmul_n_bits(const Node& node) {
  const int64_t depth = node.positive("K"), columns = node.positive("N"), group = node.positive("block_size"),
                bits = node.integer("bits", 4), groups = (depth + group - 1) / group;
  if (bits != 2 && bits != 4 && bits != 8) unsupported("bits is {}; Kiln has 2, 4 and 8", bits);
  if (node.optional(4) || node.flag("weight_prepacked")) unsupported("g_idx and weight_prepacked are not supported");
  Value codes = unpacked(node[1], columns, depth, bits);
  Quantization parameters{reshape(node[2], {columns, groups}), {}, 1, group};
  if (const Value zero = node.optional(3)) {
    parameters.zero_point =
        is_float(zero.dtype()) ? reshape(zero, {columns, groups}) : unpacked(zero, columns, groups, bits);
  } else {
    // Signed codes have the default zero point built in.
    codes = cast(cast(codes, s16) - (1 << (bits - 1)), bits == 8 ? s8 : s4);
  }
  Value x = node[0];
  if (node.integer("accuracy_level", 0) == 4 && x.rank() > 0 && x.shape().back() != dynamic)
    x = node.remembered(x, group, [&] {
      const Quantization fit = fit_quantization(x, s8, {-1}, group);
      return dequantize(quantize(x, s8, fit), fit);
    });
  const Value y = matmul(x, transpose(dequantize(codes, parameters)));
  return node.optional(5) ? y + node[5] : y;
}

}  // namespace

Converters quantization_converters() {
  return {
      {"ConvInteger", [](const Node& node) -> Results { return convolved(node, 1, 2, 3); }},
      {"DequantizeLinear", convert_dequantize},
      {"DynamicQuantizeLinear", convert_dynamic_quantize},
      {"MatMulInteger",
       [](const Node& node) -> Results {
         return matmul_integer(node[0], node[1], node.optional(2), node.optional(3));
       }},
      {"QLinearConv", convert_qlinear_conv},
      {"QLinearMatMul", convert_qlinear_matmul},
      {"QuantizeLinear", convert_quantize},
      {"com.microsoft.DequantizeLinear", convert_dequantize},
      {"com.microsoft.MatMulNBits", convert_matmul_n_bits},
      {"com.microsoft.QGemm", convert_quantized_gemm},
      {"com.microsoft.QLinearAdd", convert_qlinear<2>},
      {"com.microsoft.QLinearAveragePool", convert_qlinear<1>},
      {"com.microsoft.QLinearConcat", convert_qlinear_concat},
      {"com.microsoft.QLinearGlobalAveragePool", convert_qlinear<1>},
      {"com.microsoft.QLinearLeakyRelu", convert_qlinear<1>},
      {"com.microsoft.QLinearMul", convert_qlinear<2>},
      {"com.microsoft.QLinearSigmoid", convert_qlinear<1>},
      {"com.microsoft.QLinearSoftmax", convert_qlinear<1>},
      {"com.microsoft.QLinearWhere", convert_qlinear_where},
      {"com.microsoft.QuantizeLinear", convert_quantize},
  };
}

}  // namespace kiln::onnx
