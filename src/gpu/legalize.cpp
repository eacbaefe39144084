#include "gpu/legalize.hpp"

#include <bit>

#include "gpu/kernels/loops.hpp"
#include "gpu/kernels/window.hpp"
#include "gpu/source/memory.hpp"
#include "ops/grouped_matmul.hpp"
#include "ops/sources.hpp"

namespace kiln::gpu {
namespace {

using ops::Source;
using ops::Step;

/// Dense in an order of axes, but with each run on the innermost starting at a multiple of 16 bytes.
Dims aligned_strides(const Dims& shape, const Dims& order, DType dtype) {
  Dims padded = shape;
  if (const int64_t unit = widest_access / size_of(dtype); shape[order.back()] > unit)
    padded[order.back()] = round_up(shape[order.back()], unit);
  return dense_strides(padded, order);
}

/// What the source broadcasts stays broadcast.
void relay(ops::Schedule& schedule, Source& source, const Dims& strides) {
  ops::Field field = ops::Field::load(source, source.shape);
  ops::Access copy = schedule.temporary(source.dtype, {reach_of(source.shape, strides).size()}, {0});
  copy.strides = strides;
  for (int axis = 0; axis < strides.size(); ++axis)
    if (source.strides[axis] == 0) field.slice(axis, 0, 1), copy.strides[axis] = 0;
  schedule.store_into(field, copy);
  static_cast<ops::Access&>(source) = copy;
}

void legalize_convolution(ops::Schedule& schedule, Step& step) {
  Source &x = step.sources[0], &weights = step.sources[1];
  // A few channels are read where they lie.
  if (!is_window(step) && weights.shape[1] >= 8 && std::abs(x.strides[1]) > 1)
    relay(schedule, x, dense_strides(x.shape, channels_last_order(x.shape.size())));
  const int lane_axis = is_window(step) ? 0 : 1;
  if (!weights.packed && weights.shape[lane_axis] >= 8 && std::abs(weights.strides[lane_axis]) > 1 &&
      (!is_window(step) || step.outputs[0].strides[1] == 1) && element_count(step.extents) > (1 << 16))
    relay(schedule, weights, weights_strides(step, weights));
}

/// Rows of one element make a map, whose threads must not combine their values.
void drop_reductions(Step& step) {
  expr::Formula formula;
  const auto alone = [&](int, const expr::Node& node) {
    if (node.op != expr::Op::reduce) return formula.add(node);
    const expr::Expr x = formula.at(node.args[0]);
    return static_cast<expr::Reducer>(node.bits) == expr::Reducer::spread ? x - x : x;
  };
  for (const expr::Expr result : formula.import(step.formula, alone)) formula.results.push_back(result.id);
  step.formula = std::move(formula);
}

void add_loops(const Capabilities& device, ops::Schedule& schedule, Step step) {
  simplify_axes(step);
  if (!step.reduced() && step.formula.has(expr::Op::reduce)) drop_reductions(step);
  if (const std::optional<graph::Split> split = choose_split(device, step))
    return graph::split_reduction(schedule, step, *split,
                                  [&](Step part) { add_loops(device, schedule, std::move(part)); });
  schedule.add(std::move(step));
}

void add_nest(ops::Schedule& schedule, Step step) {
  if (const auto* check = step.as<ops::IndexCheck>(); check && check->size == 0) check->check(0);
  if (step.as<ops::Matmul>() && step.as<ops::Matmul>()->coding) {
    step.sources[1].packed = false;
    dequantize_sources(schedule, step);
  }
  if (step.as<ops::Convolution>()) legalize_convolution(schedule, step);
  schedule.add(std::move(step));
}

}  // namespace

Dims weights_strides(const Step& use, const Source& weights) {
  const int rank = weights.shape.size();
  Dims order = identity_order(rank);
  if (const auto* convolution = use.as<ops::Convolution>()) {
    const Dims kernel = subrange(order, 2, rank);
    return dense_strides(weights.shape, has_small_groups(*convolution, weights.shape) ? joined(kernel, {1, 0})
                                                                                      : channels_last_order(rank));
  }
  // Tensor cores want narrow types along the depth, and plain arithmetic wants each depth's columns together.
  if (size_of(weights.dtype) < 4) std::swap(order[rank - 2], order[rank - 1]);
  return aligned_strides(weights.shape, order, weights.dtype);
}

void legalize(const Capabilities& device, ops::Schedule& schedule, Step step) {
  if (step.as<ops::GroupedMatmul>()) {
    for (Step& plain : ops::ungrouped(schedule, step)) legalize(device, schedule, std::move(plain));
    return;
  }
  const size_t first = schedule.steps.size();
  if (step.as<ops::Loops>())
    add_loops(device, schedule, std::move(step));
  else
    add_nest(schedule, std::move(step));

  std::vector<Step> added(schedule.steps.begin() + static_cast<ptrdiff_t>(first), schedule.steps.end());
  schedule.steps.resize(first);
  for (Step& next : added) {
    if (next.as<ops::Loops>()) simplify_axes(next);
    next.alignments.clear();
    next.for_each_access([&](const ops::Access& access) {
      const int64_t start = access.buffer == ops::Access::no_buffer ? 1 : schedule.buffers[access.buffer].alignment;
      next.alignments.push_back(1 << std::countr_zero<uint64_t>(start | access.offset * size_of(access.dtype)));
    });
    schedule.steps.push_back(std::move(next));
  }
}

}  // namespace kiln::gpu
