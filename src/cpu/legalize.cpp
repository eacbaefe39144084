#include "cpu/legalize.hpp"

#include <cmath>

#include "cpu/kernels/attention_gradient.hpp"
#include "cpu/kernels/contraction_problem.hpp"
#include "cpu/kernels/emit.hpp"
#include "cpu/kernels/key_split.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/split.hpp"
#include "cpu/kernels/weight_sums.hpp"
#include "cpu/kernels/window.hpp"
#include "cpu/kernels/winograd.hpp"
#include "cpu/staging.hpp"
#include "expr/scalar.hpp"
#include "graph/plan.hpp"
#include "ops/sources.hpp"

namespace kiln::cpu {
namespace {

using ops::Access;
using ops::Field;
using ops::Source;
using ops::Step;

/// Up to this many rows, packing B on each run would cost more than it saves.
constexpr int64_t few_rows = 40;
/// Unpacked rows are summed in small blocks, and a chain of too many would drift.
constexpr int64_t most_unpacked_depth = 16384;

bool is_contiguous(const Source& source, int axis) { return source.shape[axis] == 1 || source.strides[axis] == 1; }

/// Copies a source into another order of axes. What it broadcasts stays broadcast, but for the innermost axis.
void reorder(ops::Schedule& schedule, Source& source, const Dims& order) {
  Field field = Field::load(source, source.shape);
  for (int axis = 0; axis < order.size(); ++axis)
    if (source.strides[axis] == 0 && axis != order.back()) field.slice(axis, 0, 1);
  schedule.store(field, order);
  field.broadcast(source.shape);
  source = {field.operands[0], source.shape, false, source.zero_point};
}

/// Replaces a window's source by a copy that holds its padding.
void pad_source(ops::Schedule& schedule, Step& step, ops::Geometry& geometry, double fill) {
  Source& source = step.sources[0];
  Field field = Field::load(source, source.shape);
  Dims shape = source.shape, before = Dims::filled(shape.size(), 0);
  for (int axis = 0; axis < geometry.kernel.size(); ++axis) {
    const int64_t first = -geometry.pad_before[axis],
                  end = geometry.source_index(axis, step.extents[axis + 2] - 1, geometry.kernel[axis] - 1) + 1;
    const auto inside = [&](int64_t index) { return std::clamp<int64_t>(index, 0, source.shape[axis + 2]); };
    field.slice(axis + 2, inside(first), inside(end) - inside(first));
    shape[axis + 2] = end - first;
    before[axis + 2] = std::clamp<int64_t>(-first, 0, end - first);
    geometry.pad_before[axis] = 0;
  }
  const Dims order = (is_window(step) ? has_channel_lanes(step) : size_of(source.dtype) < float_bytes)
                         ? channels_last_order(shape.size())
                         : memory_order(source.shape, source.strides);
  source = {schedule.temporary(source.dtype, shape, order), shape, false, source.zero_point};
  pad_into(schedule, field, source, shape, before, [&](const Dims&, const Dims& extents) {
    return Field::constant(source.dtype, extents, expr::bits_of(expr::compute_type(source.dtype), fill));
  });
}

/// Packs the weights on each run, unless they are packed already, and gives the first source the form that suits them.
void use_packed_weights(ops::Schedule& schedule, Step& step) {
  if (!step.sources[1].packed)
    step.sources[1] = pack_weights(schedule, step, schedule.temporary(u8, {packed_bytes(step)}, {0}));
  if (!is_window(step)) stage_rows(schedule, step, Arithmetic::for_packed(step));
}

/// Rewrites a product with one B for its whole batch as (B' A')', if all its rows can be seen as one axis.
void swap_operands(Step& step) {
  const int last = step.extents.size() - 1;
  const Source &a = step.sources[0], &b = step.sources[1];
  const int64_t columns = step.extents[last], rows = element_count(step.extents) / columns, depth = a.shape[last];
  bool fits = true;
  const auto turned = [&](Access access, const Dims& shape) {
    const std::optional<Dims> strides = reshaped_strides(shape, access.strides, {rows, shape[last]});
    fits &= strides.has_value();
    if (strides) access.strides = permuted(*strides, {1, 0});
    return access;
  };
  Step swapped = step;
  swapped.extents = {columns, rows};
  swapped.sources = {{{b.buffer, b.dtype, b.offset, {b.strides[last], b.strides[last - 1]}}, {columns, depth}},
                     {turned(a, a.shape), {depth, rows}}};
  for (auto* operands : {&swapped.inputs, &swapped.outputs})
    for (Access& operand : *operands) operand = turned(operand, step.extents);
  if (fits) step = std::move(swapped);
}

/// Whether a product has a few rows and one unpacked B whose depth is contiguous. As tiles, those would leave most
/// lanes idle.
bool suits_dot_products(const Step& step) {
  if (!step.as<ops::Matmul>() || step.as<ops::Matmul>()->coding || !is_float(step.sum_type())) return false;
  const int last = step.extents.size() - 1;
  const Source &a = step.sources[0], &b = step.sources[1];
  const int64_t rows = element_count(step.extents) / step.extents[last];
  return !b.packed && rows <= std::max(machine().lanes() / 2, 4) && a.shape[last] >= 8 * int64_t{machine().lanes()} &&
         a.strides[last] == 1 && b.strides[last - 1] == 1 && b.shape[last] > rows &&
         distinct_bytes(b, subrange(b.shape, 0, last - 1)) == size_of(b.dtype);
}

/// One reduction reads each of B's columns once for all the rows, and a map applies the epilogue.
void add_dot_products(ops::Schedule& schedule, Step step) {
  const int last = step.extents.size() - 1;
  const Source &a = step.sources[0], &b = step.sources[1];
  const Access sums = schedule.temporary(step.sum_type(), step.extents, identity_order(last + 1));
  Step dots{
      ops::Loops{2}, {b.shape[last], a.shape[last]}, {}, {}, {{b.buffer, b.dtype, b.offset, {b.strides[last], 1}}}, {},
      step.nodes};
  const Dims rows = subrange(step.extents, 0, last);
  Dims row = Dims::filled(last, 0);
  do {
    const int operand = operand_number(dots.inputs, {a.buffer, a.dtype, a.offset + offset_of(row, a.strides), {0, 1}});
    dots.formula.results.push_back(
        reduce(expr::Reducer::sum, dots.formula.load(operand, a.dtype) * dots.formula.load(0, b.dtype)).id);
    dots.outputs.push_back({sums.buffer, sums.dtype, offset_of(row, sums.strides), {1, 0}});
  } while (next_index(row, rows));
  add_loops(schedule, std::move(dots));
  step.nest = ops::Loops{};
  step.sources.clear();
  step.inputs[0] = sums;
  add_loops(schedule, std::move(step));
}

void legalize_matmul(ops::Schedule& schedule, Step& step) {
  const auto last = [&] { return step.extents.size() - 1; };
  const auto spans_first_cache = [&](const Source& source, int axis) {
    return source.shape[axis] * std::abs(source.strides[axis]) * size_of(source.dtype) > machine().l1_bytes;
  };
  int64_t rows = step.extents[last() - 1];  // That each B serves.
  for (int axis = 0; axis < last() - 1; ++axis) rows *= step.sources[1].strides[axis] == 0 ? step.extents[axis] : 1;
  // A large B whose depth is contiguous can be read where it lies, as the operand that is broadcast.
  if (const Source& b = step.sources[1];
      !b.packed && size_of(b.dtype) >= float_bytes && b.dtype == step.sources[0].dtype && rows <= few_rows &&
      !is_contiguous(b, last()) && is_contiguous(b, last() - 1) && rows < b.shape[last()] &&
      rows * b.shape[last()] == element_count(step.extents))
    swap_operands(step);

  const Source& b = step.sources[1];
  // Dot products need packed weights, and repay the packing after fewer rows.
  const int terms = Arithmetic::for_packed(step).word_terms();
  if (b.packed || step.as<ops::Matmul>()->coding || !is_contiguous(b, last()) ||
      (terms > 1 && rows * terms > few_rows) ||
      ((rows > few_rows || b.shape[last() - 1] > most_unpacked_depth) && spans_first_cache(b, last() - 1)))
    use_packed_weights(schedule, step);
  else
    convert_source(schedule, step.sources[0], step.sum_type());
  if (Source& a = step.sources[0]; !is_contiguous(a, last()) && spans_first_cache(a, last()))
    reorder(schedule, a, identity_order(last() + 1));
}

void legalize_window(ops::Schedule& schedule, Step& step) {
  const auto* pooling = step.as<ops::Pooling>();
  const Source& x = step.sources[0];
  ops::Geometry& geometry = *step.geometry();
  if (has_channel_lanes(step) && !is_contiguous(step.sources[0], 1))
    reorder(schedule, step.sources[0], channels_last_order(step.extents.size()));
  if (geometry.kernel.back() > most_unrolled_taps && needs_padding(geometry, step.sources[0].shape, step.extents))
    pad_source(schedule, step, geometry,
               !pooling || pooling->reducer != expr::Reducer::max ? x.zero_point
               : is_float(x.dtype)                                ? -INFINITY
                                                                  : expr::limits_of(x.dtype).lowest);
}

void legalize_convolution(ops::Schedule& schedule, Step& step) {
  Source& x = step.sources[0];
  ops::Geometry& geometry = *step.geometry();
  if (x.shape[1] >= few_channels && !is_contiguous(x, 1)) reorder(schedule, x, channels_last_order(x.shape.size()));
  if (!lists_taps(step) && needs_padding(geometry, x.shape, step.extents))
    pad_source(schedule, step, geometry, x.zero_point);
}

/// Writing past the caches saves reading each line first. It pays where the output would be evicted before its use,
/// which is likelier for the program's own outputs than for what its next step reads.
bool may_bypass_cache(const ops::Schedule& schedule, const Step& step) {
  if (step.outputs.empty()) return false;
  const Access& output = step.outputs[0];
  const ops::Buffer& buffer = schedule.buffers[output.buffer];
  const int64_t written = distinct_bytes(output, step.extents);
  int64_t bytes = written;
  for (const Source& source : step.sources) bytes += distinct_bytes(source, source.shape);
  for (const Access& input : step.inputs) bytes += distinct_bytes(input, step.extents);
  const int64_t limit = buffer.kind == ops::Buffer::Kind::output ? machine().l3_bytes / 4 : machine().l3_bytes / 2;
  return bytes > limit && written > limit / 4 && output.dtype == f32 && buffer.is_aligned &&
         buffer.kind != ops::Buffer::Kind::constant && output.offset * float_bytes % cache_line == 0 &&
         is_dense(step.extents, output.strides);
}

}  // namespace

void Legalizer::add(ops::Schedule& schedule, Step step) const {
  const size_t first = schedule.steps.size();
  add_legal_steps(schedule, std::move(step));
  for (Step& added : std::span(schedule.steps).subspan(first))
    added.may_bypass_cache = may_bypass_cache(schedule, added);
}

void Legalizer::add_legal_steps(ops::Schedule& schedule, Step step) const {
  if (step.as<ops::Loops>()) return add_loops(schedule, std::move(step));
  if (suits_dot_products(step)) return add_dot_products(schedule, std::move(step));
  if (step.as<ops::ConvolutionWeights>()) return add_weight_sums(schedule, std::move(step));
  if (step.as<ops::AttentionGradient>()) return add_attention_gradient(schedule, std::move(step));
  if (step.as<ops::Attention>()) {
    for (Source& source : std::span(step.sources).first(3))
      if (!is_contiguous(source, step.extents.size() - 1))
        reorder(schedule, source, identity_order(step.extents.size()));
    return add_attention(schedule, std::move(step));
  }

  if (step.as<ops::Matmul>()) legalize_matmul(schedule, step);
  if (step.as<ops::Convolution>()) use_packed_weights(schedule, step);
  if (is_window(step)) {
    legalize_window(schedule, step);
  } else if (step.as<ops::Convolution>()) {
    legalize_convolution(schedule, step);
    if (!direct_arithmetic_ && step.sources[1].dtype == f32) use_winograd_if_quicker(schedule, step);
  }
  schedule.add(std::move(step));
}

void Legalizer::use_winograd_if_quicker(ops::Schedule& schedule, Step& step) const {
  Source packed = step.sources[1];
  const bool constant = schedule.buffers[packed.buffer].packed;
  const int tile = choose_winograd_tile(step, constant);
  if (tile == 0) return;
  const Dims shape = winograd_weights_shape(step, tile);
  if (!constant) {
    step.sources.push_back({schedule.temporary(f32, shape, identity_order(shape.size())), shape, true});
    return transform_weights(schedule, packed, tile, step.sources.back());
  }
  const Tensor stored = schedule.buffers[packed.buffer].tensor;
  const auto transform = [&] {
    const Tensor weights(f32, shape);
    ops::Schedule once;
    packed.buffer = once.constant(stored).buffer;
    transform_weights(once, packed, tile, once.constant(weights));
    graph::run_once(std::move(once), target_, 1);
    return std::make_shared<const Transformed>(Transformed{weights});
  };
  Key key;
  step.sources.push_back(
      {schedule.constant(transformed_.get(key << reinterpret_cast<Pointer>(stored.data()) << tile, transform)->tensor),
       shape, true});
}

}  // namespace kiln::cpu
