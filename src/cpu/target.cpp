#include "cpu/target.hpp"

#include <cmath>

#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/contraction.hpp"
#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/split.hpp"
#include "cpu/kernels/window.hpp"
#include "cpu/kernels/winograd.hpp"
#include "expr/scalar.hpp"
#include "graph/plan.hpp"
#include "ops/host.hpp"

namespace kiln::cpu {
namespace {

using ops::Field;
using ops::Source;
using ops::Step;

bool is_window(const Step& step) {
  const auto* conv = step.as<ops::Convolution>();
  return step.as<ops::Pooling>() || (conv && has_small_groups(conv->groups, step.sources[1].shape));
}

/// The axis of a nest's output that its vectors lie along.
int lane_axis(const Step& step) {
  const bool channels = is_window(step) ? has_channel_lanes(step) : step.as<ops::Convolution>() != nullptr;
  return channels ? 1 : step.extents.size() - 1;
}

bool is_contiguous(const Source& source, int axis) { return source.shape[axis] == 1 || source.strides[axis] == 1; }

/// Copies a source into another order of axes. What it broadcasts stays broadcast, but for the innermost axis.
void reorder(ops::Schedule& schedule, Source& source, const Dims& order) {
  Field field = Field::load(source, source.shape);
  for (int axis = 0; axis < order.size(); ++axis)
    if (source.strides[axis] == 0 && axis != order.back()) field.slice(axis, 0, 1);
  schedule.store(field, order);
  field.broadcast(source.shape);
  source = {field.operands[0], source.shape};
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
  source = {schedule.temporary(f32, shape, memory_order(source.shape, source.strides)), shape};
  pad_into(schedule, field, source, shape, before,
           [&](const Dims&, const Dims& extents) { return Field::constant(f32, extents, expr::bits_of(f32, fill)); });
}

/// What is plain C++ on any CPU.
class HostRoutine final : public TaskRoutine {
 public:
  explicit HostRoutine(Step step) : step_(std::move(step)) {}
  std::string plan() const override { return "plain C++"; }

  void run_task(int64_t, const Pointer* operands, Pointer) const override {
    const auto* source = reinterpret_cast<const std::byte*>(operands[0]);
    if (step_.as<ops::Scan>())
      scan(step_, source, reinterpret_cast<std::byte*>(operands[1]));
    else
      check_indices(step_, source);
  }

 private:
  Step step_;
};

class CpuTarget final : public graph::Target {
 public:
  explicit CpuTarget(const CompileOptions& options) : options_(options) { machine(); }

  bool can_fuse(const Step& nest, const Step& fused) const override {
    const int axis = lane_axis(nest);
    if (nest.extents[axis] > 1 && fused.outputs[0].strides[axis] != 1) return false;
    if (nest.as<ops::Attention>()) return fused.formula.nodes[fused.formula.results[0]] == nest.formula.nodes[0];
    const auto is_cheap = [&](const ops::Access& input) {
      return nest.extents[axis] == 1 || input.strides[axis] == 0 || input.strides[axis] == 1;
    };
    return fused.formula.width() == float_bytes && std::ranges::all_of(fused.inputs, is_cheap);
  }

  int64_t packed_bytes(const Step& use, const Source& weights) const override {
    return packed_elements(use, weights) * float_bytes;
  }

  Source pack(ops::Schedule& schedule, const Step& use, const Source& weights,
              const ops::Access& place) const override {
    return pack_weights(schedule, use, weights, place);
  }

  void legalize(ops::Schedule& schedule, Step step) const override {
    if (step.as<ops::Loops>()) return add_loops(schedule, std::move(step));
    if (step.as<ops::Matmul>()) legalize_matmul(schedule, step);
    if (step.as<ops::Convolution>() && !step.sources[1].packed) pack_each_run(schedule, step);
    if (is_window(step))
      legalize_window(schedule, step);
    else if (step.as<ops::Convolution>())
      legalize_convolution(schedule, step);
    for (int i = 0; i < 3 && step.as<ops::Attention>(); ++i)
      if (!is_contiguous(step.sources[i], step.extents.size() - 1))
        reorder(schedule, step.sources[i], identity_order(step.extents.size()));
    schedule.add(std::move(step));
  }

  std::shared_ptr<const graph::Routine> build(const Step& step, int threads) const override {
    std::unique_ptr<TaskRoutine> routine;
    if (step.as<ops::Loops>())
      routine = std::make_unique<LoopsRoutine>(step, threads);
    else if (is_window(step))
      routine = make_window(step, threads);
    else if (step.as<ops::Convolution>() && step.sources.size() > 2)
      routine = make_winograd(step, threads);
    else if (step.as<ops::Matmul>() || step.as<ops::Convolution>())
      routine = make_contraction(step, threads);
    else if (step.as<ops::Attention>())
      routine = make_attention(step, threads);
    else
      routine = std::make_unique<HostRoutine>(step);
    routine->flush_denormals = options_.flush_denormals;
    return routine;
  }

 private:
  static void pack_each_run(ops::Schedule& schedule, Step& step) {
    step.sources[1] = pack_weights(schedule, step, step.sources[1],
                                   schedule.temporary(f32, {packed_elements(step, step.sources[1])}, {0}));
  }

  static void legalize_matmul(ops::Schedule& schedule, Step& step) {
    const int last = step.extents.size() - 1;
    Source &a = step.sources[0], &b = step.sources[1];
    const bool a_is_cached = a.shape[last] * std::abs(a.strides[last]) * float_bytes <= machine().l1_bytes;
    if (!is_contiguous(a, last) && !a_is_cached) reorder(schedule, a, identity_order(last + 1));
    const bool b_is_cached = b.shape[last - 1] * std::abs(b.strides[last - 1]) * float_bytes <= machine().l1_bytes;
    if (!b.packed && !(is_contiguous(b, last) && b_is_cached)) pack_each_run(schedule, step);
  }

  static void legalize_window(ops::Schedule& schedule, Step& step) {
    auto* pooling = std::get_if<ops::Pooling>(&step.nest);
    ops::Geometry& geometry = pooling ? pooling->geometry : std::get<ops::Convolution>(step.nest).geometry;
    if (has_channel_lanes(step) && !is_contiguous(step.sources[0], 1))
      reorder(schedule, step.sources[0], channels_last_order(step.extents.size()));
    if (geometry.kernel.back() > most_unrolled_taps && needs_padding(geometry, step.sources[0].shape, step.extents))
      pad_source(schedule, step, geometry, pooling && pooling->reducer == expr::Reducer::max ? -INFINITY : 0);
  }

  void legalize_convolution(ops::Schedule& schedule, Step& step) const {
    Source& x = step.sources[0];
    ops::Geometry& geometry = std::get<ops::Convolution>(step.nest).geometry;
    if (x.shape[1] >= machine().lanes() && !is_contiguous(x, 1))
      reorder(schedule, x, channels_last_order(x.shape.size()));
    if (!lists_taps(step) && needs_padding(geometry, x.shape, step.extents)) pad_source(schedule, step, geometry, 0);
    const bool constant = schedule.buffers[step.sources[1].buffer].packed;
    if (const int tile = options_.direct_arithmetic ? 0 : choose_winograd_tile(step, constant)) {
      const Dims shape = winograd_weights_shape(step, tile);
      const ops::Access place = constant ? schedule.constant(winograd_weights(schedule, step.sources[1], tile, shape))
                                         : schedule.temporary(f32, shape, identity_order(shape.size()));
      if (!constant) transform_weights(schedule, step.sources[1], tile, place, f32);
      step.sources.push_back({place, shape, true});
    }
  }

  /// Transforms constant weights once for all of the program's plans.
  Tensor winograd_weights(const ops::Schedule& schedule, Source packed, int tile, const Dims& shape) const {
    const Tensor& stored = schedule.buffers[packed.buffer].tensor;
    Key key;
    return transformed_
        .get(key << reinterpret_cast<Pointer>(stored.data()) << tile,
             [&] {
               auto weights = std::make_shared<Transformed>(Transformed{Tensor(f32, shape)});
               ops::Schedule once;
               packed.buffer = once.constant(stored).buffer;
               transform_weights(once, packed, tile, once.constant(weights->tensor), f32);
               graph::run_once(std::move(once), *this, 1);
               return weights;
             })
        ->tensor;
  }

  struct Transformed {
    Tensor tensor;
    size_t bytes() const { return tensor.size() * float_bytes; }
  };

  CompileOptions options_;
  mutable Cache<Transformed> transformed_{SIZE_MAX};  // At most two for each of the program's weights.
};

}  // namespace

std::unique_ptr<const graph::Target> make_target(const CompileOptions& options) {
  return std::make_unique<CpuTarget>(options);
}

}  // namespace kiln::cpu
