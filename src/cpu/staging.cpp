#include "cpu/staging.hpp"

#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/split.hpp"
#include "ops/sources.hpp"

namespace kiln::cpu {
namespace {

using expr::Expr;
using ops::Access;
using ops::Field;
using ops::Source;

/// The shape with one axis as two.
Dims split(Dims shape, int axis, int64_t outer, int64_t inner) {
  shape[axis] = inner;
  shape.insert(axis, outer);
  return shape;
}

/// Copies a source with its depth innermost, and each group's share of that filled up with zeros to `depth`.
void copy_rows(ops::Schedule& schedule, Source& source, DType type, int axis, int64_t groups, int64_t depth) {
  // Bytes change their signedness by moving half their range. Wider types have room to lose the zero point.
  const int shift = size_of(type) > 1 ? source.zero_point : type == source.dtype ? 0 : type == s8 ? 128 : -128;
  ops::FieldBuilder builder(source.shape);
  Field field = builder.finish(shift ? builder.load(source) - shift : builder.load(source), type);
  for (int other = 0; other < source.shape.size(); ++other)
    if (other != axis && source.strides[other] == 0) field.slice(other, 0, 1);
  const Dims shape = replaced(field.shape, 1U << axis, groups * depth), padded = split(shape, axis, groups, depth);
  Access copy = schedule.temporary(type, shape, joined(without(identity_order(shape.size()), 1U << axis), {axis}));
  Access target = copy;
  target.strides = split(copy.strides, axis, depth, 1);
  field.reshape(split(shape, axis, groups, source.shape[axis] / groups));
  pad_into(schedule, field, target, padded, Dims::filled(padded.size(), 0),
           [&](const Dims&, const Dims& extents) { return Field::constant(type, extents, 0); });
  source.shape[axis] = groups * depth;
  copy.strides = broadcast_strides(shape, copy.strides, source.shape);
  source = {copy, source.shape, false, source.zero_point - shift};
}

/// Lays the scale and the sum of each chunk of bytes behind it.
void interleave_scales(ops::Schedule& schedule, ops::Step& step, const Arithmetic& arithmetic) {
  Source& rows = step.sources[0];
  const Source& scales = step.sources.back();
  const int last = rows.shape.size() - 1;
  const int64_t chunk = arithmetic.chunk, chunks = rows.shape[last] / chunk, groups = scales.shape[last];
  const int64_t words = arithmetic.row_chunk_words();
  const int64_t chunks_a_group = groups > 1 ? step.as<ops::Matmul>()->coding->group / chunk : chunks;
  const Access copy =
      schedule.temporary(s32, replaced(rows.shape, 1U << last, chunks * words), identity_order(last + 1));
  const Dims outer = subrange(rows.shape, 0, last);
  const auto place = [&](DType type, int64_t word, int64_t step) {
    Access part{copy.buffer, type, word, joined(subrange(copy.strides, 0, last), {chunks_a_group * words, words, 0})};
    for (int64_t& stride : part.strides) stride *= size_of(s32) / size_of(type);
    part.strides.back() = step;
    return part;
  };
  Access codes = rows, factors = scales;
  codes.strides = joined(subrange(rows.strides, 0, last), {chunks_a_group * chunk, chunk, 1});
  factors.strides = joined(scales.strides, {0, 0});
  // The whole groups, and then the chunks of a short one.
  const int64_t whole = chunks / chunks_a_group;
  for (const auto& [first, count, size] :
       {std::array{int64_t{0}, whole, chunks_a_group}, {whole, 1, chunks % chunks_a_group}}) {
    if (count * size == 0) continue;
    const DType sum_type = arithmetic.zero_point ? f32 : s32;
    ops::Step stage{ops::Loops{1U << (last + 2)}, joined(outer, {count, size, chunk})};
    stage.inputs = {codes, factors};
    stage.outputs = {place(s8, 0, 1), place(f32, chunk / 4, 0), place(sum_type, chunk / 4 + 1, 0)};
    for (auto* operands : {&stage.inputs, &stage.outputs})
      for (Access& operand : *operands) ops::slice_access(operand, last, first);
    const Expr x = stage.formula.load(0, s8), scale = stage.formula.load(1, factors.dtype);
    const Expr sum = reduce(expr::Reducer::sum, x) * arithmetic.row_sum_factor();
    stage.formula.results = {x.id, scale.id, convert(sum, sum_type).id};
    add_loops(schedule, std::move(stage));
  }
  Access interleaved = place(s8, 0, 1);
  interleaved.strides = without(interleaved.strides, 3U << last);
  rows = {interleaved, rows.shape};
}

}  // namespace

void stage_rows(ops::Schedule& schedule, ops::Step& step, const Arithmetic& arithmetic) {
  const auto* conv = step.as<ops::Convolution>();
  const bool has_row_scales = arithmetic.chunk && arithmetic.a == s8;
  if (!has_row_scales) dequantize_rows(schedule, step);
  Source& a = step.sources[0];
  const int axis = conv ? 1 : a.shape.size() - 1;
  const int64_t groups = conv ? conv->groups : 1, depth = round_up(a.shape[axis] / groups, arithmetic.step_terms());
  if (a.dtype != arithmetic.a || groups * depth != a.shape[axis] ||
      (arithmetic.step_terms() > 1 && !lies_in_words(a, axis, arithmetic.word_terms())))
    copy_rows(schedule, a, arithmetic.a, axis, groups, depth);
  if (has_row_scales) interleave_scales(schedule, step, arithmetic);
  if (a.zero_point == 0) return;
  const int operand = operand_number(step.inputs, column_sums(step));
  reinterpret_sum(step, s32, [&](Expr sum) { return sum - sum.formula->load(operand, s32) * a.zero_point; });
}

}  // namespace kiln::cpu
