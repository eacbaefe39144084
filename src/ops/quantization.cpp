#include "ops/quantization.hpp"

#include <cfloat>
#include <cmath>

#include "expr/codes.hpp"
#include "expr/math.hpp"
#include "ops/sources.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;

void require_quantized(DType dtype) {
  require(is_code(dtype) || (is_integer(dtype) && dtype != s64),
          "the quantized type is {}, expected a code or an integer of 32 bits at most", dtype);
}

class Quantize final : public Quantizer {
 public:
  Quantize(int axis, int64_t group, DType dtype) : Quantizer(axis, group), dtype_(dtype) {}
  std::string_view name() const override { return "quantize"; }
  TensorType infer(Arguments arguments) const override { return {dtype_, checked_shape(arguments)}; }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    // A nest's sums are rounded more coarsely than a reciprocal is, and dividing would take longer than the rest.
    const bool follows_nest = schedule.reads_awaited_buffer(lowering.field(0));
    Field codes = combine_in_groups(schedule, lowering.fields, axis, group, dtype_, [&](FieldBuilder&, auto x) {
      const DType type = dtype_ == s32 || x[0].type() == f64 ? f64 : f32;  // It has to hold the limits.
      const auto [lowest, highest] = expr::limits_of(dtype_);
      const Expr value = convert(x[0], type), scale = convert(x[1], type);
      const bool inverts = follows_nest && scale.is_constant() && std::isnormal(static_cast<float>(1 / scale.number()));
      Expr steps = inverts ? value * (1 / scale) : value / scale;
      if (x.size() > 2 && x[2].is_constant() && x[2].type() == s32 && std::abs(x[2].number()) <= UINT16_MAX &&
          !expr::is_float_code(dtype_)) {
        // Added last, a zero point cancels against that of a `dequantize` in the same step.
        const double zero = x[2].number();
        return encode(convert(round(min_or_second(max_or_second(steps, lowest - zero), highest - zero)), s32) + x[2],
                      dtype_);
      }
      if (!expr::is_float_code(dtype_)) steps = round(steps);
      if (x.size() > 2) steps = steps + convert(x[2], type);
      if (expr::is_float_code(dtype_)) return encode(clamp(steps, lowest, highest), dtype_);
      return encode(min_or_second(max_or_second(steps, lowest), highest), dtype_);
    });
    // Where two nests' results meet, one has to wait in memory, and it should do so as codes and not as sums.
    if (!codes.reduces && schedule.reads_awaited_buffer(codes)) {
      codes.nodes.push_back(schedule.current_node);
      schedule.buffers[schedule.store(codes).buffer].awaits_epilogue = true;
    }
    return codes;
  }

 private:
  DType dtype_;
};

/// Between bytes and codes, in either direction.
class Packing final : public Operator {
 public:
  Packing(DType code, bool packs) : code_(code), packs_(packs) {}
  std::string_view name() const override { return packs_ ? "pack" : "unpack"; }
  bool reads_codes() const override { return true; }

  TensorType infer(Arguments arguments) const override {
    require(is_code(code_), "the codes' type is {}, expected f8e4m3, f8e5m2, f4e2m1, s4 or u4", code_);
    require(packs_ || arguments[0].dtype == u8, "the bytes are {}, expected u8", arguments[0].dtype);
    Dims shape = arguments[0].shape;
    if (expr::bit_count(code_) == 4) {
      require(!shape.empty() && (!packs_ || shape.back() % 2 != 1), "{} has no last axis that makes whole bytes",
              shape);
      if (shape.back() != dynamic) shape.back() = packs_ ? shape.back() / 2 : checked_multiply(shape.back(), 2);
    }
    return {packs_ ? u8 : code_, shape};
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    const auto& [dtype, shape] = lowering.result;
    if (expr::bit_count(code_) == 8)
      return schedule.combine(lowering.fields, shape, dtype, [](FieldBuilder&, auto x) { return x[0]; });
    // Two neighbours are one u16, so that no access is strided.
    const Dims order = identity_order(shape.size());
    const auto as_codes = [&](Access pairs, const Dims& codes) {
      return Access{pairs.buffer, code_, 0, row_major_strides(codes)};
    };
    if (!packs_) {
      Field pairs = schedule.combine(lowering.fields, lowering.field(0).shape, u16,
                                     [](FieldBuilder&, auto x) { return (x[0] | x[0] << 4) & 0x0f0f; });
      return Field::load(as_codes(schedule.store(pairs, order), shape), shape);
    }
    Field pairs = Field::load(schedule.temporary(u16, shape, order), shape);
    schedule.store_into(lowering.field(0), as_codes(pairs.operands[0], lowering.field(0).shape));
    return schedule.combine(std::array{&pairs}, shape, u8,
                            [](FieldBuilder&, auto x) { return (x[0] & 0x0f) | (x[0] >> 4 & 0xf0); });
  }

 private:
  DType code_;
  bool packs_;
};

/// A node's inputs, and its axis.
std::pair<std::vector<Value>, int> quantizer_inputs(const Value& x, const Quantization& given) {
  require(x && given.scale, "{} is an empty Value", x ? "the scale" : "x");
  require_float(given.scale.dtype(), "the scale");
  require(given.group >= 0, "the group is {}, expected 0 or more", given.group);
  const int rank = x.rank();
  const auto shaped = [&](const Value& parameter, std::string_view name) {
    if (parameter.rank() == rank) return parameter;
    if (std::ranges::count(parameter.shape(), 1) == parameter.rank()) return reshape(parameter, Dims::filled(rank, 1));
    require(parameter.rank() == 1, "{} is {}, expected one element, rank 1 or the rank of x {}", name,
            parameter.shape(), x.shape());
    return unsqueeze(parameter, without(identity_order(rank), 1U << resolve_axis(given.axis, rank)));
  };
  std::vector<Value> inputs = {x, shaped(given.scale, "the scale")};
  if (const Value& zero = given.zero_point; zero && uniform_number(zero) != 0) {
    const DType type = zero.dtype();
    require(type != boolean, "the zero point is boolean, expected a number");
    inputs.push_back(shaped(cast(zero, expr::is_float_code(type) ? f32 : is_code(type) ? s8 : type), "the zero point"));
  }
  return {inputs, given.group ? resolve_axis(given.axis, rank) : 0};
}

/// x with its axis split into the groups and their members. A short group is filled with zeros.
Value in_groups(const Value& x, int axis, int64_t group) {
  const int64_t size = x.shape()[axis], count = ceil_div(size, group);
  if (size == dynamic) unsupported("the grouped axis of {} must be static", x.shape());
  const Dims none = Dims::filled(x.rank(), 0);
  const Value whole = size % group ? pad(x, none, replaced(none, 1U << axis, count * group - size)) : x;
  const Value shape = shape_of(x), split = value_of(Sizes{count, group}, x);
  return reshape(whole, concat({slice(shape, {0}, {0}, {axis}), split, slice(shape, {0}, {axis + 1}, {x.rank()})}, 0));
}

}  // namespace

Dims Quantizer::checked_shape(Arguments arguments) const {
  const Dims& shape = arguments[0].shape;
  Dims expected = shape;
  if (group && shape[axis] != dynamic) expected[axis] = ceil_div(shape[axis], group);
  for (const Argument& parameter : arguments.subspan(1))
    for (int i = 0; i < shape.size(); ++i)
      require(parameter.shape[i] == 1 || may_equal(parameter.shape[i], expected[i]),
              "the {} is {}, which does not broadcast to {}", &parameter == &arguments[1] ? "scale" : "zero point",
              parameter.shape, expected);
  return shape;
}

Field Dequantize::lower(const Lowering& lowering) const {
  return combine_in_groups(lowering.schedule, lowering.fields, axis, group, lowering.result.dtype,
                           [&](FieldBuilder&, auto x) { return dequantized(lowering.arguments[0].dtype, x); });
}

std::optional<double> uniform_number(const Value& value) {
  const std::optional<Tensor> elements = value.constant();
  if (!elements || elements->size() == 0) return std::nullopt;
  const Argument argument{{elements->dtype(), elements->shape()}, &*elements};
  for (int64_t i = 1; i < elements->size(); ++i)
    if (argument.number(i) != argument.number()) return std::nullopt;
  return argument.number();
}

}  // namespace ops

Value quantize(const Value& x, DType dtype, const Quantization& quantization) {
  const auto [inputs, axis] = ops::as_operator("quantize", [&] {
    ops::require_quantized(dtype);
    require(!x || is_float(x.dtype()) || x.dtype() == s32, "x is {}, expected a float type or s32", x.dtype());
    return ops::quantizer_inputs(x, quantization);
  });
  return ops::add_node<ops::Quantize>(inputs, axis, quantization.group, dtype);
}

Value dequantize(const Value& x, const Quantization& quantization) {
  const auto [inputs, axis] = ops::as_operator("dequantize", [&] {
    if (x) ops::require_quantized(x.dtype());
    return ops::quantizer_inputs(x, quantization);
  });
  return ops::add_node<ops::Dequantize>(inputs, axis, quantization.group);
}

Quantization fit_quantization(const Value& x, DType dtype, const Dims& axes, int64_t group, bool symmetric) {
  return ops::as_operator("fit_quantization", [&] {
    ops::require_float(x.dtype(), "x");
    ops::require_quantized(dtype);
    const auto [lowest, highest] = expr::limits_of(dtype);
    require(symmetric ? lowest < 0 : !expr::is_float_code(dtype), "{} has no {} fit", dtype,
            symmetric ? "symmetric" : "asymmetric");
    require(group == 0 || (group > 0 && axes.size() == 1),
            "a group of {} along the axes {}, expected 1 or more along one", group, axes);
    Quantization fit{.axis = group ? resolve_axis(axes[0], x.rank()) : -1, .group = group};
    const Value wide = cast(group ? ops::in_groups(x, fit.axis, group) : x, expr::compute_type(x.dtype()));
    const Dims over = group ? Dims{fit.axis + 1} : axes;
    // A scale of 0 would make NaNs of a group of zeros.
    const auto scale_for = [&](const Value& range, double steps) {
      return cast(maximum(range / steps, x.dtype() == f16 ? 0x1p-24 : FLT_MIN), x.dtype());
    };
    if (symmetric) {
      fit.scale = scale_for(reduce_max(abs(wide), over, !group), highest);
      return fit;
    }
    const Value low = minimum(reduce_min(wide, over, !group), 0), high = maximum(reduce_max(wide, over, !group), 0);
    fit.scale = scale_for(high - low, highest - lowest);
    fit.zero_point = cast(clip(round(lowest - low / cast(fit.scale, low.dtype())), lowest, highest), dtype);
    return fit;
  });
}

Value pack(const Value& codes) { return ops::add_node<ops::Packing>({codes}, codes.dtype(), true); }
Value unpack(const Value& bytes, DType dtype) { return ops::add_node<ops::Packing>({bytes}, dtype, false); }

}  // namespace kiln
