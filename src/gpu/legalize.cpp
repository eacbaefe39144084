#include "gpu/legalize.hpp"

#include <bit>

#include "gpu/kernels/contraction_problem.hpp"
#include "gpu/kernels/loops.hpp"
#include "gpu/kernels/window.hpp"
#include "gpu/kernels/window_gradient.hpp"
#include "gpu/source/memory.hpp"
#include "gpu/tensor_cores/coded.hpp"
#include "gpu/tensor_cores/types.hpp"
#include "ops/sources.hpp"

namespace kiln::gpu {
namespace {

using ops::Source;
using ops::Step;

/// Dense in an order of axes, but with each run on the innermost starting at a multiple of 16 bytes. A short run takes
/// the next power of two.
Dims aligned_strides(const Dims& shape, const Dims& order, DType dtype) {
  Dims padded = shape;
  int64_t& run = padded[order.back()];
  run = round_up(run,
                 std::min<int64_t>(widest_access / size_of(dtype), static_cast<int64_t>(std::bit_ceil<uint64_t>(run))));
  return dense_strides(padded, order);
}

Dims weights_strides(const Step& use, const Source& weights) {
  const int rank = weights.shape.size();
  Dims order = identity_order(rank);
  if (const auto* convolution = use.as<ops::Convolution>()) {
    const Dims kernel = subrange(order, 2, rank);
    return has_small_groups(*convolution, weights.shape)
               ? dense_strides(weights.shape, joined(kernel, {1, 0}))
               : aligned_strides(weights.shape, channels_last_order(rank), weights.dtype);
  }
  // Tensor cores want narrow types along the depth, and plain arithmetic wants each depth's columns together.
  if (size_of(weights.dtype) < 4) std::swap(order[rank - 2], order[rank - 1]);
  return aligned_strides(weights.shape, order, weights.dtype);
}

int alignment_of(const ops::Schedule& schedule, const ops::Access& access) {
  const int64_t start = access.buffer == ops::Access::no_buffer ? 1 : schedule.buffers[access.buffer].alignment;
  return 1 << std::countr_zero<uint64_t>(start | access.offset * size_of(access.dtype));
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

/// Copies a source, unless its runs on an axis are as well aligned already as the copy's would be.
void align(ops::Schedule& schedule, Source& source, const Dims& order) {
  const Dims strides = aligned_strides(source.shape, order, source.dtype);
  const auto width = [&](const Dims& layout, int alignment) {
    return Operand{0, source.dtype, broadcast_strides(source.shape, layout, source.shape), alignment}.width(
        static_cast<int>(order.back()), widest_access);
  };
  if (width(source.strides, alignment_of(schedule, source)) < width(strides, widest_access))
    relay(schedule, source, strides);
}

void legalize_convolution(ops::Schedule& schedule, Step& step, bool on_tensor_cores) {
  Source &x = step.sources[0], &weights = step.sources[1];
  const Dims channels_last = channels_last_order(x.shape.size());
  if (on_tensor_cores && !is_window(step)) {
    align(schedule, x, channels_last);
    align(schedule, weights, channels_last);
    return;
  }
  // A few channels are read where they lie.
  if (!is_window(step) && weights.shape[1] >= 8 && std::abs(x.strides[1]) > 1)
    relay(schedule, x, dense_strides(x.shape, channels_last));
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

/// Tensor cores want aligned runs. A copy that gives them pays if each element is used often enough.
void align_matrices(ops::Schedule& schedule, Step& step, const TensorTypes& types) {
  const int last = step.extents.size() - 1;
  const int64_t products = element_count(step.extents) * step.sources[0].shape[last];
  for (int side = 0; side < 2; ++side) {
    Source& source = step.sources[side];
    if (products < 12 * distinct_bytes(source, source.shape) / types.bytes) continue;
    const int depth_axis = last - side, line_axis = last - 1 + side;
    const bool stays_turned = types.can_transpose() && source.shape[line_axis] > 1 && source.strides[line_axis] == 1;
    align(schedule, source,
          joined(identity_order(last - 1), stays_turned ? Dims{depth_axis, line_axis} : Dims{line_axis, depth_axis}));
  }
}

/// The bytes of packed nibbles, in the other of their two orders: a chunk's 4 by 4 words are transposed.
ops::Field with_turned_words(const ops::Access& bytes, int64_t count) {
  return ops::Field::load({bytes.buffer, u8, bytes.offset, {64, 4, 16, 1}}, {count / 64, 4, 4, 4});
}

/// Gives each code its own byte again, a pair at a time.
void unpack_nibbles(ops::Schedule& schedule, Source& weights) {
  const int depth_axis = weights.shape.size() - 2;
  ops::Field pairs = with_turned_words(weights, ops::distinct_bytes(weights, weights.shape) / 2);
  ops::Field* const fields[] = {&pairs};
  ops::Field spread = schedule.combine(fields, pairs.shape, u16,
                                       [](ops::FieldBuilder&, auto x) { return (x[0] & 15) | (x[0] >> 4) << 8; });
  weights.buffer = schedule.store(spread, identity_order(4)).buffer;
  weights.offset = 0;
  for (int axis = 0; axis < weights.shape.size(); ++axis) weights.strides[axis] *= axis == depth_axis ? 1 : 2;
}

/// Leaves a product of 8-bit floats only its codes as sources.
void scale_in_epilogue(Step& step) {
  const int last = step.extents.size() - 1;
  reinterpret_sum(step, f32, [&](expr::Expr sum) {
    const auto scale = [&](ops::Access source, int group_axis) {
      source.strides[group_axis] = 0;
      step.inputs.push_back(source);
      return sum.formula->load(static_cast<int>(step.inputs.size()) - 1, source.dtype);
    };
    const expr::Expr of_columns = scale(step.sources[2], last - 1);
    return sum * (scale(step.sources[3], last) * of_columns);
  });
  step.sources.resize(2);
}

/// Gives whether the coded kernel takes the step. Otherwise its sources become floats.
bool legalize_codes(const Capabilities& device, ops::Schedule& schedule, Step& step) {
  const int last = step.extents.size() - 1;
  if (suits_coded_kernel(device, step)) {
    align(schedule, step.sources[0], identity_order(last + 1));
    if (!step.sources[1].packed) align(schedule, step.sources[1], joined(identity_order(last - 1), {last, last - 1}));
    return true;
  }
  if (step.sources[1].packed && packs_nibbles(device, step)) unpack_nibbles(schedule, step.sources[1]);
  step.sources[1].packed = false;
  dequantize_sources(schedule, step, dequantizes_to_16_bits(device, step) ? step.sources[0].dtype : f32);
  return false;
}

void legalize_matmul(const Capabilities& device, bool tf32, ops::Schedule& schedule, Step& step, bool is_grouped) {
  if (const auto& coding = step.as<ops::Matmul>()->coding) {
    if (coding->row_format != s8 && !is_grouped)
      scale_in_epilogue(step);
    else if (legalize_codes(device, schedule, step))
      return;
  }
  if (const auto types = TensorTypes::of(device, step, tf32)) align_matrices(schedule, step, *types);
}

/// Its product is treated as any other.
void legalize_grouped(const Capabilities& device, bool tf32, ops::Schedule& schedule, Step& step) {
  const Source indices = step.sources.back();
  step.sources.pop_back();
  step.nest = ops::Matmul(step.as<ops::GroupedMatmul>()->product);
  legalize_matmul(device, tf32, schedule, step, true);
  step.nest = ops::GroupedMatmul{*step.as<ops::Matmul>()};
  step.sources.push_back(indices);
}

void add_loops(const Capabilities& device, ops::Schedule& schedule, Step step) {
  simplify_axes(step);
  if (!step.reduced() && step.formula.has(expr::Op::reduce)) drop_reductions(step);
  if (const std::optional<graph::Split> split = choose_split(device, step))
    return graph::split_reduction(schedule, step, *split,
                                  [&](Step part) { add_loops(device, schedule, std::move(part)); });
  schedule.add(std::move(step));
}

void add_nest(const Capabilities& device, const CompileOptions& options, ops::Schedule& schedule, Step step) {
  if (const auto* check = step.as<ops::IndexCheck>(); check && check->size == 0) check->check(0);
  if (step.as<ops::GroupedMatmul>()) legalize_grouped(device, options.allow_tf32, schedule, step);
  if (step.as<ops::Matmul>()) legalize_matmul(device, options.allow_tf32, schedule, step, false);
  if (step.as<ops::Convolution>())
    legalize_convolution(schedule, step, TensorTypes::of(device, step, options.allow_tf32).has_value());
  if (step.as<ops::ConvolutionWeights>() && (is_window_gradient(step) || TensorTypes::of(device, step, false)))
    for (Source& image : step.sources) align(schedule, image, channels_last_order(image.shape.size()));
  schedule.add(std::move(step));
}

}  // namespace

Dims packed_strides(const Capabilities& device, const Step& use, const Source& weights) {
  Dims strides = weights_strides(use, weights);
  if (packs_nibbles(device, use))
    for (int axis = 0; axis < strides.size(); ++axis) strides[axis] /= axis == strides.size() - 2 ? 1 : 2;
  return strides;
}

void write_packed(const Capabilities& device, ops::Schedule& schedule, const Step& use, const Source& weights,
                  const ops::Access& packed) {
  ops::Field low = ops::Field::load(weights, weights.shape), high = low;
  if (!packs_nibbles(device, use)) return schedule.store_into(low, packed);
  const int axis = weights.shape.size() - 2;
  low.slice(axis, 0, weights.shape[axis] / 2, 2);
  high.slice(axis, 1, weights.shape[axis] / 2, 2);
  ops::Field* const halves[] = {&low, &high};
  const int64_t count = element_count(low.shape);
  const ops::Access pairs = {schedule.temporary(u8, {count}, {0}).buffer, u8, 0, packed.strides};
  schedule.store_into(schedule.combine(halves, low.shape, u8,
                                       [](ops::FieldBuilder&, auto x) { return (x[0] & 15) | (x[1] & 15) << 4; }),
                      pairs);
  schedule.store_into(with_turned_words(pairs, count), {packed.buffer, u8, packed.offset, {64, 16, 4, 1}});
}

void legalize(const Capabilities& device, const CompileOptions& options, ops::Schedule& schedule, Step step) {
  const size_t first = schedule.steps.size();
  if (step.as<ops::Loops>())
    add_loops(device, schedule, std::move(step));
  else
    add_nest(device, options, schedule, std::move(step));

  std::vector<Step> added(schedule.steps.begin() + static_cast<ptrdiff_t>(first), schedule.steps.end());
  schedule.steps.resize(first);
  for (Step& next : added) {
    if (next.as<ops::Loops>()) simplify_axes(next);
    next.alignments.clear();
    next.for_each_access([&](const ops::Access& access) { next.alignments.push_back(alignment_of(schedule, access)); });
    schedule.steps.push_back(std::move(next));
  }
}

}  // namespace kiln::gpu
