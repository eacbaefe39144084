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
#include "ops/weights.hpp"

namespace kiln::cpu {
namespace {

using ops::Access;
using ops::Field;
using ops::Source;
using ops::Step;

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

/// Whether most lanes of a tile would idle, and there are enough rows to repay turning B for dot products.
bool has_few_columns(const Step& step) {
  const int last = step.extents.size() - 1;
  const int64_t lanes = machine().lanes();
  const Source& a = step.sources[0];
  return a.dtype == f32 && step.sources[1].dtype == f32 && !step.as<ops::Matmul>()->coding && a.strides[last] == 1 &&
         step.extents[last] <= lanes / 2 && a.shape[last] >= 8 * lanes && step.extents[last - 1] >= 32;
}

void legalize_matmul(ops::Schedule& schedule, Step& step) {
  const int last = step.extents.size() - 1;
  Source &a = step.sources[0], &b = step.sources[1];
  // Dot products need a contiguous depth on both sides, and this copy is much the smaller one.
  if (!b.packed && !is_contiguous(a, last) && b.strides[last - 1] == 1 &&
      distinct_bytes(a, a.shape) * 8 < distinct_bytes(b, b.shape))
    reorder(schedule, a, identity_order(last + 1));
  if (has_few_columns(step)) {
    // One panel is a plain matrix, with room to spare in its rows.
    if (std::exchange(b.packed, false)) b.strides[last - 1] = machine().lanes(), b.strides[last] = 1;
    if (b.strides[last - 1] != 1) reorder(schedule, b, joined(identity_order(last - 1), {last, last - 1}));
  }
  if (b.packed || is_worth_packing(step))
    use_packed_weights(schedule, step);
  else
    convert_source(schedule, a, step.sum_type());
  if (Source& rows = step.sources[0];
      !is_contiguous(rows, last) &&
      rows.shape[last] * std::abs(rows.strides[last]) * size_of(rows.dtype) > machine().l1_bytes)
    reorder(schedule, rows, identity_order(last + 1));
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
  use_weight_sums_if_quicker(step);
  if (step.as<ops::ConvolutionWeights>()) return add_weight_sums(schedule, std::move(step), direct_arithmetic_);
  if (step.as<ops::AttentionGradient>()) return add_attention_gradient(schedule, std::move(step));

  if ((step.as<ops::Matmul>() || step.as<ops::Convolution>()) && !step.sources[1].packed &&
      follows_from_weights(schedule, step.sources[1]))
    step.sources[1] = pack_weights(schedule, step, schedule.temporary(u8, {packed_bytes(step)}, {0}));
  if (step.as<ops::Attention>()) {
    for (Source& source : std::span(step.sources).first(3))
      if (!is_contiguous(source, step.extents.size() - 1))
        reorder(schedule, source, identity_order(step.extents.size()));
    return add_attention(schedule, std::move(step));
  }

  if (step.as<ops::Matmul>()) legalize_matmul(schedule, step);
  if (step.as<ops::Convolution>()) {
    if (!step.sources[1].packed && !is_window(step) && step.sources[0].dtype == f32) {
      legalize_convolution(schedule, step);
      if (!is_worth_packing(step) && (direct_arithmetic_ || choose_winograd_tile(step, false) == 0))
        return schedule.add(std::move(step));
    }
    use_packed_weights(schedule, step);
  }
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
  const bool is_kept = constant || follows_from_weights(schedule, packed);
  const int tile = choose_winograd_tile(step, is_kept);
  if (tile == 0) return;
  const Dims shape = winograd_weights_shape(step, tile);
  if (!is_kept && transforms_weights_in_tasks(step, tile)) return step.sources.push_back({packed, shape});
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
