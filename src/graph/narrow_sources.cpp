#include "graph/narrow_sources.hpp"

#include "base/float16.hpp"
#include "expr/codes.hpp"
#include "ops/integer_products.hpp"
#include "ops/matmul.hpp"
#include "ops/pool.hpp"
#include "ops/quantization.hpp"

namespace kiln::graph {
namespace {

/// What a float value was made from. A 16-bit float has no scale.
struct Origin : Quantization {
  Value elements;

  /// Whether the scale and the zero point stay the same along these axes.
  bool is_uniform(AxisSet axes = ~0U) const {
    const auto stays = [&](const Value& x) { return !x || replaced(x.shape(), axes, 1) == x.shape(); };
    return stays(scale) && stays(zero_point);
  }
  /// Whether it can enter an integer sum over these axes.
  bool is_summable(AxisSet axes = ~0U) const {
    return scale && ops::is_byte_integer(elements.dtype()) && (!zero_point || is_integer(zero_point.dtype())) &&
           is_uniform(axes) && (group == 0 || is_uniform(1U << axis));
  }
  /// Whether its parameters change only from group to group along this axis, and at will along the others.
  bool has_groups_along(int along) const {
    return group && !is_uniform(1U << axis) ? axis == along : is_uniform(1U << along);
  }
};

Origin origin_of(const Value& value, int depth = 0) {
  constexpr int most_views = 6;
  const ops::Node node = value.network()->at(value.node());  // A copy, since nodes are added.
  std::vector<Value> inputs;
  for (int input : node.inputs) inputs.emplace_back(value.network(), input);
  Origin itself{{}, value};
  if (!node.op || expr::compute_type(value.dtype()) != f32) return itself;
  if (const auto* op = node.as<ops::Dequantize>())
    return {{inputs[1], inputs.size() > 2 ? inputs[2] : Value(), op->axis, op->group}, inputs[0]};
  if (node.op->name() == "cast" && value.dtype() == f32 && (inputs[0].dtype() == f16 || inputs[0].dtype() == bf16))
    return {{}, inputs[0]};
  if (!node.op->copies(0) || node.op->joined_axis() || depth == most_views) return itself;

  Origin origin = origin_of(inputs[0], depth + 1);
  const bool uniform = origin.is_uniform();
  if (origin.elements.node() == inputs[0].node() || (!uniform && node.op->name() != "transpose")) return itself;
  const auto moved = [&](const Value& x) {
    inputs[0] = x;
    return ops::add_node(node.op, inputs);
  };
  origin.elements = moved(origin.elements);
  for (Value* parameter : {&origin.scale, &origin.zero_point})
    if (*parameter) *parameter = uniform ? reshape(*parameter, Dims::filled(value.rank(), 1)) : moved(*parameter);
  if (uniform) origin.group = 0;
  if (origin.group) {
    const ops::Argument numbered{{u8, identity_order(value.rank())}};
    origin.axis = static_cast<int>(inverse_order(node.op->infer({&numbered, 1}).shape)[origin.axis]);
  }
  return origin;
}

/// The value in 16 bits, if it came from that.
Value narrow_float(const Origin& origin, const Value& value) { return origin.scale ? value : origin.elements; }

/// Constant scales in 16 bits, if that changes none of them. With int4 it saves a tenth of the bytes.
Value shortened(const Value& scales) {
  const ops::Node* node = &scales.network()->at(scales.node());
  while (node->op && node->op->copies(0) && !node->op->joined_axis()) node = &scales.network()->at(node->inputs[0]);
  if (!node->constant || scales.dtype() != f32) return scales;
  const std::span numbers(node->constant->data<float>(), node->constant->size());
  if (std::ranges::all_of(numbers, [](float x) { return bf16_to_float(float_to_bf16(x)) == x; }))
    return cast(scales, bf16);
  return std::ranges::all_of(numbers, [](float x) { return f16_to_float(float_to_f16(x)) == x; }) ? cast(scales, f16)
                                                                                                  : scales;
}

Value matmul_on(const Origin& a, const Origin& b, const std::vector<Value>& inputs) {
  constexpr int64_t group_multiple = 16;
  const DType dtype = inputs[0].dtype();
  const int a_depth = inputs[0].rank() - 1, b_depth = inputs[1].rank() - 2;
  if (a.is_summable(1U << a_depth) && b.is_summable(1U << b_depth)) {
    const Value sums = matmul_integer(a.elements, b.elements, a.zero_point, b.zero_point);
    return cast(cast(sums, f32) * (cast(a.scale, f32) * cast(b.scale, f32)), dtype);
  }
  const int64_t depth = inputs[1].shape()[b_depth];
  if (!b.scale || size_of(b.elements.dtype()) > 1 || !b.has_groups_along(b_depth) || depth == dynamic ||
      (!b.is_uniform(1U << b_depth) && b.group % group_multiple))
    return ops::add_node<ops::MatrixProduct>({narrow_float(a, inputs[0]), narrow_float(b, inputs[1])}, dtype);

  ops::Matmul::Coding coding{b.elements.dtype(), b.is_uniform(1U << b_depth) ? depth : b.group, bool{b.zero_point}};
  std::vector<Value> sources = {narrow_float(a, inputs[0]), b.elements, shortened(b.scale)};
  if (b.zero_point) sources.push_back(b.zero_point);
  if (a.scale && !a.zero_point && a.has_groups_along(a_depth)) {
    const auto is_fp8 = [](DType type) { return type == f8e4m3 || type == f8e5m2; };
    const DType format = a.elements.dtype();
    const int64_t group = a.is_uniform(1U << a_depth) ? coding.group : a.group;
    coding.has_row_scales =
        format == s8 && !expr::is_float_code(coding.format)
            ? group == coding.group || (coding.group == depth && group % group_multiple == 0)
            : is_fp8(format) && is_fp8(coding.format) && !b.zero_point && std::min(group, coding.group) == depth;
    if (coding.has_row_scales)
      coding.group = group, coding.row_format = format, sources[0] = a.elements, sources.push_back(a.scale);
  }
  return ops::add_node<ops::CodedProduct>(sources, coding, dtype);
}

Value conv_on(const ops::Conv& conv, const Origin& x, const Origin& weights, std::vector<Value> inputs) {
  const DType dtype = inputs[0].dtype();
  if (!x.is_summable() || !weights.is_summable(~1U)) return {};
  const Value sums = integer_conv(conv, x.elements, weights.elements, x.zero_point, weights.zero_point);
  const Value result = cast(sums, f32) * (cast(x.scale, f32) * squeeze(cast(weights.scale, f32), {1}));
  return cast(inputs.size() > 2 ? result + cast(inputs[2], f32) : result, dtype);
}

Value pool_on(const ops::Pool& pool, const Origin& x) {
  if (!x.is_summable()) return {};
  if (pool.is_max()) {
    if (!(ops::uniform_number(x.scale) > 0) || pool.may_see_only_padding()) return {};
    return dequantize(ops::add_node<ops::Pool>({x.elements}, pool), x);
  }
  const std::optional<double> zero = x.zero_point ? ops::uniform_number(x.zero_point) : 0;
  if (!zero || std::abs(*zero) > 255) return {};
  const Value mean = ops::add_node(pool.of_integers(static_cast<int>(*zero)), {x.elements});
  return cast(mean * cast(x.scale, f32), x.scale.dtype());
}

}  // namespace

Value on_narrow_sources(const ops::Operator& op, const std::vector<Value>& inputs) {
  if (const auto* pool = dynamic_cast<const ops::Pool*>(&op)) return pool_on(*pool, origin_of(inputs[0]));
  const auto* conv = dynamic_cast<const ops::Conv*>(&op);
  if ((!conv && !dynamic_cast<const ops::MatrixProduct*>(&op)) || !is_float(inputs[0].dtype())) return {};
  const Origin first = origin_of(inputs[0]), second = origin_of(inputs[1]);
  return conv ? conv_on(*conv, first, second, inputs) : matmul_on(first, second, inputs);
}

}  // namespace kiln::graph
