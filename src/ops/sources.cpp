#include "ops/sources.hpp"

#include <utility>

#include "expr/codes.hpp"

namespace kiln::ops {
namespace {

using expr::Expr;

/// Replaces `sources[0]` by its dequantized copy. The parameters follow it.
void dequantize_source(Schedule& schedule, std::span<Source> sources, DType format, int axis, int64_t group,
                       DType dtype) {
  std::vector<Field> fields;
  for (const Source& source : sources) fields.push_back(Field::load(source, source.shape));
  for (int outer = 0; outer < sources[0].shape.size() - 2; ++outer)
    if (std::ranges::all_of(sources, [&](const Source& source) { return source.strides[outer] == 0; }))
      for (Field& field : fields) field.slice(outer, 0, 1);
  std::vector<Field*> pointers;
  for (Field& field : fields) pointers.push_back(&field);
  Field copy = combine_in_groups(schedule, pointers, axis, group, dtype,
                                 [&](FieldBuilder&, auto x) { return convert(dequantized(format, x), f32); });
  schedule.store(copy);
  copy.broadcast(sources[0].shape);
  sources[0] = {copy.operands[0], copy.shape};
}

}  // namespace

void convert_source(Schedule& schedule, Source& source, DType dtype) {
  if (source.dtype == dtype && source.zero_point == 0) return;
  FieldBuilder builder(source.shape);
  const Expr x = builder.load(source);
  Field copy = builder.finish(convert(source.zero_point ? x - source.zero_point : x, expr::compute_type(dtype)), dtype);
  source = {schedule.store(copy), source.shape};
}

void dequantize_rows(Schedule& schedule, Step& step, DType dtype) {
  auto* matmul = std::get_if<Matmul>(&step.nest);
  if (!matmul || !matmul->coding || !std::exchange(matmul->coding->has_row_scales, false)) return;
  Source rows[] = {step.sources[0], step.sources.back()};
  dequantize_source(schedule, rows, matmul->coding->row_format, step.extents.size() - 1, matmul->coding->group, dtype);
  step.sources[0] = rows[0];
  step.sources.pop_back();
}

void dequantize_sources(Schedule& schedule, Step& step, DType dtype) {
  if (!step.as<Matmul>() || !step.as<Matmul>()->coding) return;
  const Matmul::Coding coding = *step.as<Matmul>()->coding;
  const int last = step.extents.size() - 1;
  dequantize_rows(schedule, step, dtype);
  dequantize_source(schedule, std::span(step.sources).subspan(1, 2 + coding.has_zero_points), coding.format, last - 1,
                    coding.group, dtype);
  step.sources.resize(2);
  step.nest = Matmul{};
}

void reinterpret_sum(Step& step, DType type, const std::function<Expr(Expr)>& meaning) {
  expr::Formula formula;
  const Expr sum = meaning(formula.load(0, type));
  const auto substitute = [&](int, const expr::Node& node) {
    return node.op == expr::Op::load && node.bits == 0 ? sum : formula.add(node);
  };
  formula.results = {formula.import(step.formula, substitute)[0].id};
  step.formula = std::move(formula);
  step.inputs[0].dtype = type;
}

Expr dequantized(DType format, std::span<const Expr> operands) {
  const DType type = operands[1].type();
  const Expr x = decode(operands[0], format);
  if (operands.size() == 2) return convert(x, type) * operands[1];
  if (x.type() == operands[2].type()) return convert(x - operands[2], type) * operands[1];
  return (convert(x, type) - convert(operands[2], type)) * operands[1];
}

Field combine_in_groups(Schedule& schedule, std::span<Field* const> fields, int axis, int64_t group, DType dtype,
                        const Schedule::Combine& formula) {
  const Dims shape = fields[0]->shape;
  if (group == 0 || group >= shape[axis]) return schedule.combine(fields, shape, dtype, formula);
  const Access result = schedule.temporary(dtype, shape, schedule.natural_order(*fields[0]));
  // The whole groups and then the short one, each with the axis split in two.
  const int64_t whole = shape[axis] / group;
  for (const auto& [first, count, size] : {std::array{int64_t{0}, whole, group}, {whole, 1, shape[axis] % group}}) {
    if (size == 0) continue;
    const auto part_of = [&, first = first, count = count, size = size](Field field, bool is_parameter) {
      const bool broadcasts = field.shape[axis] == 1;
      if (!broadcasts) field.slice(axis, first * (is_parameter ? 1 : group), count * (is_parameter ? 1 : size));
      Dims split = replaced(field.shape, 1U << axis, is_parameter ? 1 : size);
      split.insert(axis, broadcasts ? 1 : count);
      field.reshape(split);
      return field;
    };
    std::vector<Field> parts;
    for (Field* field : fields) parts.push_back(part_of(schedule.viewable(*field), !parts.empty()));
    std::vector<Field*> pointers;
    for (Field& part : parts) pointers.push_back(&part);
    const Field target = part_of(Field::load(result, shape), false);
    schedule.store_into(schedule.combine(pointers, target.shape, dtype, formula), target.operands[0]);
  }
  return Field::load(result, shape);
}

}  // namespace kiln::ops
