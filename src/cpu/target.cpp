#include "cpu/target.hpp"

#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/attention_gradient.hpp"
#include "cpu/kernels/contraction.hpp"
#include "cpu/kernels/grouped.hpp"
#include "cpu/kernels/lanes.hpp"
#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/split.hpp"
#include "cpu/kernels/weight_sums.hpp"
#include "cpu/kernels/window.hpp"
#include "cpu/kernels/winograd.hpp"
#include "cpu/legalize.hpp"
#include "graph/repeat.hpp"
#include "ops/host.hpp"

namespace kiln::cpu {
namespace {

using ops::Source;
using ops::Step;

/// The axis of a nest's output that its vectors lie along.
int lane_axis(const Step& step) {
  const bool channels = is_window(step) ? has_channel_lanes(step) : step.as<ops::Convolution>() != nullptr;
  return channels ? 1 : step.extents.size() - 1;
}

/// What is plain C++ on any CPU.
class HostRoutine final : public TaskRoutine {
 public:
  HostRoutine(Step step, int threads) : step_(std::move(step)) {
    // Each part of a scatter may have to look at every index, so there are no more of them than threads.
    if (step_.as<ops::Scatter>())
      tasks = std::min<int64_t>(threads, wanted_tasks(static_cast<double>(element_count(step_.extents)) / 4, threads));
    threaded = tasks > 1;
  }
  std::string plan() const override { return "plain C++"; }

  void run_task(int64_t task, const Pointer* operands, Pointer) const override {
    const auto at = [&](int operand) { return reinterpret_cast<std::byte*>(operands[operand]); };
    if (step_.as<ops::Scan>())
      scan(step_, at(0), at(1));
    else if (step_.as<ops::Append>())
      append(step_, at(0), at(1), at(2));
    else if (step_.as<ops::Scatter>())
      scatter_part(step_, std::array{at(0), at(1), at(2), at(3)}, task, tasks);
    else
      check_indices(step_, at(0));
  }

 private:
  Step step_;
};

class CpuTarget final : public graph::Target {
 public:
  explicit CpuTarget(const CompileOptions& options) : options_(options), legalizer_(*this, options.direct_arithmetic) {
    machine();
  }

  bool can_fuse(const Step& nest, const Step& fused) const override {
    if (nest.as<ops::ConvolutionWeights>()) return true;  // Its epilogue is a map of its own.
    const int axis = lane_axis(nest);
    if (nest.extents[axis] > 1 && fused.outputs[0].strides[axis] != 1) return false;
    if (nest.as<ops::Attention>()) return fused.formula.nodes[fused.formula.results[0]] == nest.formula.nodes[0];
    const auto is_cheap = [&](const ops::Access& input) {
      return nest.extents[axis] == 1 || input.strides[axis] == 0 || input.strides[axis] == 1;
    };
    return fused.formula.width() == size_of(nest.sum_type()) && std::ranges::all_of(fused.inputs, is_cheap);
  }

  bool sums_over_rows(const Step& fused) const override { return can_sum_over_rows(fused); }

  int64_t cache_bytes() const override { return machine().l3_bytes; }

  int64_t packed_bytes(const Step& use, const Source&) const override { return cpu::packed_bytes(use); }

  Source pack(ops::Schedule& schedule, const Step& use, const Source&, const ops::Access& place) const override {
    return pack_weights(schedule, use, place);
  }

  void legalize(ops::Schedule& schedule, Step step) const override { legalizer_.add(schedule, std::move(step)); }

  std::shared_ptr<const graph::Routine> build(const Step& step, int threads) const override {
    if (step.as<ops::GroupedMatmul>()) return make_grouped_matmul(step, *this, threads);
    std::unique_ptr<TaskRoutine> routine;
    if (step.as<ops::Repeat>()) {
      routine = make_lanes(step, *this, threads);
      if (!routine)
        return std::make_shared<const graph::RepeatRoutine>(
            step, *this, graph::is_group(step) || has_long_turns(step) ? threads : 1);
    } else if (step.as<ops::Loops>())
      routine = std::make_unique<LoopsRoutine>(step, threads);
    else if (is_window(step))
      routine = make_window(step, threads);
    else if (step.as<ops::Convolution>() && step.sources.size() > 2)
      routine = make_winograd(step, threads);
    else if (step.as<ops::Matmul>() || step.as<ops::Convolution>())
      routine = make_contraction(step, threads);
    else if (step.as<ops::Attention>())
      routine = make_attention(step, threads);
    else if (step.as<ops::AttentionGradient>())
      routine = make_attention_gradient(step, threads);
    else if (step.as<ops::ConvolutionWeights>())
      routine = make_weight_sums(step, threads, options_.direct_arithmetic);
    else
      routine = std::make_unique<HostRoutine>(step, threads);
    routine->flush_denormals = options_.flush_denormals;
    return routine;
  }

 private:
  CompileOptions options_;
  Legalizer legalizer_;
};

}  // namespace

std::unique_ptr<const graph::Target> make_target(const CompileOptions& options) {
  return std::make_unique<CpuTarget>(options);
}

}  // namespace kiln::cpu
