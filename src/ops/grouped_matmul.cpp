// A grouped matmul is stated as the product of each row with every matrix, and a pick from those. The pick then narrows
// whatever the product was lowered to, so weights of every type and format serve.
#include <kiln/decoding.hpp>

#include "ops/gradient.hpp"
#include "ops/indexing.hpp"

namespace kiln {
namespace ops {
namespace {

/// The field with its first axis looked up by indices, which are [picks, rows]. `picked` has been so already.
Field picked_from(Schedule& schedule, const Field& all, Field indices, const Access& picked = {}) {
  const Dims domain = replaced(all.domain, 1U, indices.shape[0]), shape = replaced(all.shape, 1U, indices.shape[0]);
  Source widest{{.strides = Dims::filled(domain.size(), 0)}, all.domain};
  for (const Access& operand : all.operands)
    if (std::abs(operand.strides[0]) > std::abs(widest.strides[0])) widest = {operand, all.domain};
  Lookup lookup(schedule, widest, domain);
  indices = schedule.reshaped(indices, joined(indices.shape, Dims::filled(domain.size() - 2, 1)));
  const expr::Expr matrix = lookup.offsets(indices, all.shape[0], 1);
  FieldBuilder& builder = lookup.builder;
  const expr::Expr result = builder.formula().import(all.formula, [&](int, const expr::Node& node) {
    if (!node.has_operand()) return builder.formula().add(node);
    Access operand = all.operands[node.bits];
    if (operand.buffer == picked.buffer) return builder.load(picked);
    const int64_t stride = all.shape[0] > 1 ? operand.strides[0] : 0;
    operand.strides[0] = 0;
    return stride ? builder.load_at(operand, matrix * builder.size(stride, matrix.type())) : builder.load(operand);
  })[0];
  return all.reduces ? builder.finish_reduced(result, all.dtype, shape, all.reduced, all.per_row)
                     : builder.finish(result, all.dtype);
}

/// Inputs: products [matrices, rows, columns], and indices [picks, rows].
class PickProducts final : public Operator {
 public:
  std::string_view name() const override { return "grouped_matmul"; }
  Role role(int input) const override { return input == 0 ? Role::fused : Role::stored; }

  TensorType infer(Arguments arguments) const override {
    const Dims &all = arguments[0].shape, &indices = arguments[1].shape;
    require(may_equal(all[1], indices[1]), "x has {} rows, but the indices have {}", all[1], indices[1]);
    return {arguments[0].dtype, {indices[0], std::max(all[1], indices[1]), all[2]}};
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    Field &all = lowering.field(0), &indices = lowering.field(1);
    require(all.shape[0] > 0, "the weights hold no matrix");
    if (all.formula.has(expr::Op::load_at) || all.formula.has(expr::Op::position)) schedule.store(all);
    const auto product = std::find_if(schedule.steps.rbegin(), schedule.steps.rend(), [&](const Step& step) {
      return step.as<Matmul>() && all.shape == step.extents && !all.reduces &&
             std::ranges::count(all.operands, step.outputs[0].buffer, &Access::buffer) == 1;
    });
    if (product == schedule.steps.rend()) return picked_from(schedule, all, indices);

    const Dims& shape = lowering.result.shape;
    Step step = std::move(*product);
    schedule.steps.erase(std::next(product).base());
    const int replaced_buffer = step.outputs[0].buffer;
    const Access picked = schedule.temporary(step.outputs[0].dtype, shape, {1, 0, 2});
    for (Access& operand : all.operands)
      if (operand.buffer == replaced_buffer) operand.buffer = picked.buffer;
    const Source stored = schedule.source(indices);
    Field field = picked_from(schedule, all, indices, picked);  // Checks the indices first.
    step.sources.push_back(stored);
    schedule.add({GroupedMatmul{*step.as<Matmul>()}, shape, step.sources, {}, {}, {picked}});
    return field;
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const Value indices = expand(unsqueeze(backward.inputs[1], {2}), shape_of(backward.result()));
    return {scatter_elements(filled_like(backward.inputs[0], 0), indices, backward.seed(), 0, ScatterMode::add)};
  }
};

}  // namespace

}  // namespace ops

Value grouped_matmul(const Value& x, const Value& weights, const Value& indices) {
  return ops::as_operator("grouped_matmul", [&] {
    require(x.rank() == 2 && weights.rank() == 3, "x is {} and the weights are {}, expected ranks 2 and 3", x.shape(),
            weights.shape());
    require((indices.dtype() == s32 || indices.dtype() == s64) && (indices.rank() == 1 || indices.rank() == 2),
            "the indices are {} {}, expected s32 or s64 of rank 1 or 2", indices.dtype(), indices.shape());
    const bool picks_one = indices.rank() == 1;
    const Value picked = ops::add_node<ops::PickProducts>(
        {matmul(x, weights), picks_one ? unsqueeze(indices, {0}) : transpose(indices)});
    return picks_one ? squeeze(picked, {0}) : transpose(picked, {1, 0, 2});
  });
}

}  // namespace kiln
