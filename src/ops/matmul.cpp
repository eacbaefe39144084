#include "ops/matmul.hpp"

#include "ops/gradient.hpp"
#include "ops/network.hpp"
#include "ops/quantization.hpp"
#include "ops/rows.hpp"
#include "ops/sources.hpp"
#include "ops/weights.hpp"

namespace kiln {
namespace ops {
namespace {

/// The product as a sum of elementwise products, which works in any type.
Field as_reduction(const Lowering& lowering) {
  const Dims& shape = lowering.result.shape;
  Dims domain = shape;
  const int depth_axis = shape.size() - 1;
  domain.insert(depth_axis, lowering.field(0).shape.back());
  FieldBuilder builder(domain);
  const auto factor = [&](int input, int missing_axis) {
    Source source = over_batch(lowering.schedule.source(lowering.field(input)), batch_of(shape));
    source.strides.insert(missing_axis, 0);
    return builder.load(source);
  };
  const expr::Expr a = factor(0, depth_axis + 1), b = factor(1, depth_axis - 1);
  return builder.finish_reduced(reduce(expr::Reducer::sum, a * b), lowering.result.dtype, shape, 1U << depth_axis,
                                true);
}

/// The same for a step with a coding and whole groups.
Field as_reduction(const Step& step, DType dtype) {
  const Matmul::Coding& coding = *step.as<Matmul>()->coding;
  const int rank = step.extents.size();
  FieldBuilder builder(joined(step.extents, {step.sources[0].shape.back() / coding.group, coding.group}));
  // The first source of each factor has an element for each term, and the others one for each group.
  const auto factor = [&](const std::vector<Source>& sources, DType format, bool has_rows) {
    std::vector<expr::Expr> operands;
    for (Source source : sources) {
      const int depth_axis = has_rows ? rank - 1 : rank - 2;
      const int64_t stride = source.strides[depth_axis];
      source.strides = joined(replaced(source.strides, 1U << depth_axis, 0),
                              operands.empty() ? Dims{stride * coding.group, stride} : Dims{stride, 0});
      operands.push_back(builder.load(source));
    }
    return operands.size() > 1 ? dequantized(format, operands) : operands[0];
  };
  const std::vector<Source>& all = step.sources;
  const expr::Expr a =
      factor(coding.has_row_scales ? std::vector{all[0], all.back()} : std::vector{all[0]}, coding.row_format, true);
  const expr::Expr b = factor({all.begin() + 1, all.end() - coding.has_row_scales}, coding.format, false);
  return builder.finish_reduced(reduce(expr::Reducer::sum, a * b), dtype, step.extents, 3U << rank, true);
}

}  // namespace

Source over_batch(Source source, const Dims& batch) {
  const Dims shape = joined(batch, subrange(source.shape, source.shape.size() - 2, source.shape.size()));
  source.strides = broadcast_strides(source.shape, source.strides, shape);
  source.shape = shape;
  return source;
}

TensorType MatrixProduct::infer(Arguments arguments) const {
  const Dims &a = arguments[0].shape, &b = arguments[1].shape;
  require(arguments[0].dtype != boolean, "a is boolean, expected a number");
  if (!result_) require_same_type(arguments[0].dtype, arguments[1].dtype, "b");
  require(may_equal(a.back(), b[b.size() - 2]), "a {} has {} columns, but b {} has {} rows", a, a.back(), b,
          b[b.size() - 2]);
  return {result_.value_or(arguments[0].dtype),
          joined(broadcast_shapes(batch_of(a), batch_of(b)), {a[a.size() - 2], b.back()})};
}

std::optional<Step> MatrixProduct::weights_use(Arguments arguments) const {
  const DType type = arguments[1].dtype;
  if ((!is_float(type) && !is_byte_integer(type)) || arguments[1].shape.back() == 1) return std::nullopt;
  return Step{Matmul{}};
}

Field MatrixProduct::lower(const Lowering& lowering) const {
  const auto& [dtype, shape] = lowering.result;
  if (lowering.field(0).shape.back() == 0) return lowering.filled(0);
  if (!weights_use(lowering.arguments)) return as_reduction(lowering);

  Schedule& schedule = lowering.schedule;
  const Source a = over_batch(schedule.source(lowering.field(0)), batch_of(shape));
  const Source b = over_batch(schedule.source(lowering.field(1)), batch_of(shape));
  // One row times unpacked columns is a list of dot products, each over contiguous memory. A loop packs them.
  constexpr int64_t least_dot_depth = 64;  // Below it, adding up the lanes would be most of the work.
  const bool one_row_each = element_count(shape) == element_count(lowering.field(1).shape) / a.shape.back();
  if (!b.packed && !schedule.buffers[b.buffer].is_fixed && one_row_each && b.strides[shape.size() - 2] == 1 &&
      !follows_from_weights(schedule, b) && (a.shape.back() >= least_dot_depth || shape.back() == 1))
    return as_reduction(lowering);
  return schedule.add_nest({Matmul{}, shape, {a, b}}, dtype, identity_order(shape.size()));
}

std::vector<Value> MatrixProduct::gradient(const Backward& backward) const {
  const auto turned = [](const Value& x) {
    return transpose(x, joined(identity_order(x.rank() - 2), {x.rank() - 1, x.rank() - 2}));
  };
  // An operand that was transposed, as weights often are, gets its gradient in the layout that it had.
  const auto product_for = [&](const Value& operand, const Value& left, const Value& right) {
    const Node& node = operand.network()->at(operand.node());
    const bool was_turned = node.op && node.op->name() == "transpose" && operand.rank() == 2;
    return sum_to(was_turned ? turned(matmul(turned(right), turned(left))) : matmul(left, right), operand);
  };
  const Value &a = backward.inputs[0], &b = backward.inputs[1], &dy = backward.seed();
  // Where one b serves the whole batch, the batch is more depth.
  const auto rows = [&](const Value& x) { return b.rank() == 2 ? merged(x, 0, x.rank() - 1) : x; };
  return {product_for(a, dy, turned(b)), product_for(b, turned(rows(a)), rows(dy))};
}

std::optional<Step> CodedProduct::weights_use(Arguments arguments) const {
  if (!arguments[2].elements || !arguments[2 + coding_.has_zero_points].elements) return std::nullopt;
  return Step{Matmul{coding_}};
}

Field CodedProduct::lower(const Lowering& lowering) const {
  const auto& [dtype, shape] = lowering.result;
  const int64_t depth = lowering.field(0).shape.back();
  if (depth == 0) return lowering.filled(0);
  Step step{Matmul{coding_}, shape};
  for (int input = 0; input < std::ssize(lowering.fields); ++input) {
    Source source = over_batch(lowering.schedule.source(lowering.field(input)), batch_of(shape));
    if (input > 1) {
      const int64_t groups = ceil_div(depth, coding_.group);
      const Dims full = joined(batch_of(shape), role(input) == Role::weights ? Dims{groups, shape.back()}
                                                                             : Dims{shape[shape.size() - 2], groups});
      source.strides = broadcast_strides(source.shape, source.strides, full);
      source.shape = full;
    }
    step.sources.push_back(source);
  }
  // Packing on each run costs more than decoding for each of a few rows.
  constexpr int64_t few_rows = 4;
  const bool packs_ahead = follows_from_weights(lowering.schedule, step.sources[1]) && weights_use(lowering.arguments);
  if (!step.sources[1].packed && !packs_ahead && depth % coding_.group == 0 &&
      element_count(shape) <= few_rows * (element_count(lowering.field(1).shape) / depth))
    return as_reduction(step, dtype);
  return lowering.schedule.add_nest(std::move(step), dtype, identity_order(shape.size()));
}

}  // namespace ops

Value matmul(const Value& a, const Value& b) {
  require(a.rank() > 0 && b.rank() > 0, "matmul: a is {} and b is {}, expected rank 1 or more", a.shape(), b.shape());
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, {1})), {-1});
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, {0}), b), {-2});
  return ops::add_node<ops::MatrixProduct>({a, b});
}

}  // namespace kiln
