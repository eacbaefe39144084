#include "gpu/target.hpp"

#include <map>

#include "base/errors.hpp"
#include "gpu/kernels/attention.hpp"
#include "gpu/kernels/attention_gradient.hpp"
#include "gpu/kernels/contraction.hpp"
#include "gpu/kernels/loops.hpp"
#include "gpu/kernels/scan.hpp"
#include "gpu/kernels/scatter.hpp"
#include "gpu/kernels/window.hpp"
#include "gpu/kernels/window_gradient.hpp"
#include "gpu/legalize.hpp"
#include "gpu/tensor_cores/attention.hpp"
#include "gpu/tensor_cores/coded.hpp"
#include "gpu/tensor_cores/contraction.hpp"
#include "gpu/tuner.hpp"
#include "graph/repeat.hpp"
#include "ops/cache.hpp"

namespace kiln::gpu {
namespace {

using ops::Source;
using ops::Step;

class GpuTarget final : public graph::Target {
 public:
  GpuTarget(const Driver& driver, CompileOptions options, std::unique_ptr<const Target> host)
      : driver_(driver), options_(std::move(options)), host_(std::move(host)) {}

  bool can_fuse(const Step& nest, const Step& fused) const override {
    // Neighbouring threads must still write neighbouring elements.
    const int64_t axis = memory_order(nest.extents, nest.outputs[0].strides).back();
    return nest.extents[axis] == 1 || fused.outputs[0].strides[axis] == 1;
  }

  bool sums_over_rows(const Step& fused) const override {
    Step simple = fused;
    simplify_axes(simple);
    simple.alignments.assign(scratch_operand(simple), 1);
    return can_sum_over_rows(driver_.capabilities, simple);
  }

  int64_t cache_bytes() const override { return int64_t{1} << 60; }  // Bands would only starve a GPU of work.
  int64_t alignment() const override { return 256; }
  const Target& host() const override { return *host_; }

  int64_t packed_bytes(const Step& use, const Source& weights) const override {
    return reach_of(weights.shape, packed_strides(driver_.capabilities, use, weights)).size() * size_of(weights.dtype);
  }

  Source pack(ops::Schedule& schedule, const Step& use, const Source& weights,
              const ops::Access& place) const override {
    const int64_t offset = place.offset * size_of(place.dtype) / size_of(weights.dtype);
    const Source packed{{place.buffer, weights.dtype, offset, packed_strides(driver_.capabilities, use, weights)},
                        weights.shape};
    write_packed(driver_.capabilities, schedule, use, weights, packed);
    return packed;
  }

  Tensor moved_in(const Tensor& tensor) const override {
    View view = tensor.view();
    const Range reach = tensor.size() ? reach_of(view.shape, view.strides) : Range{};
    const int64_t element = size_of(view.dtype), start = round_up(-reach.first * element, alignment());
    const std::shared_ptr<void> memory = driver_.allocate(start + reach.end * element);
    if (reach.size() > 0)
      driver_.write({memory.get(), start + reach.first * element},
                    static_cast<std::byte*>(view.data) + reach.first * element, reach.size() * element,
                    driver_.side_queue());
    return {{memory.get(), view.dtype, view.shape, view.strides, driver_.device, start}, memory};
  }

  Tensor resident(const Tensor& constant) const override {
    if (constant.view().device == driver_.device) return constant;
    const std::scoped_lock lock(mutex_);
    const Range reach = reach_of(constant.shape(), constant.strides());
    std::weak_ptr<const Copy>& known = copies_[{constant.data(), reach.first, reach.end, constant.dtype()}];
    std::shared_ptr<const Copy> copy = known.lock();
    if (!copy) known = copy = std::make_shared<const Copy>(constant, moved_in(constant));
    if (copies_.size() > 2 * live_copies_ + 64) {
      std::erase_if(copies_, [](const auto& entry) { return entry.second.expired(); });
      live_copies_ = copies_.size();
    }
    return {copy->second.view(), copy};
  }

  void legalize(ops::Schedule& schedule, Step step) const override {
    gpu::legalize(driver_.capabilities, options_, schedule, std::move(step));
  }

  std::shared_ptr<const graph::Routine> build(const Step& step, int) const override {
    if (step.as<ops::Repeat>()) return std::make_shared<const graph::RepeatRoutine>(step, *this, 1);
    return choose(driver_, step, candidates(step), options_);
  }

 private:
  /// Plans share a constant's copy. It keeps the original, so that no other tensor gets that address.
  using Copy = std::pair<Tensor, Tensor>;

  Candidates candidates(const Step& step) const {
    if (step.as<ops::Loops>()) return loops_candidates(driver_, step);
    if (is_window(step)) return window_candidates(driver_, step);
    if (is_window_gradient(step)) return window_gradient_candidates(driver_, step);
    if (matmul_of(step) || step.as<ops::Convolution>() || step.as<ops::ConvolutionWeights>()) return contractions(step);
    if (step.as<ops::Attention>()) return attentions(step);
    if (step.as<ops::Scatter>())
      return {{"plain", 1, [&](Routine& routine) { routine.launches.push_back(write_scatter(driver_, step)); }}};
    if (step.as<ops::AttentionGradient>()) return attention_gradients(step);
    if (!step.as<ops::Scan>() && !ops::checks_elements(step)) unsupported("a step does not run on a GPU");
    const auto write = step.as<ops::Scan>() ? write_scan : step.as<ops::Append>() ? write_append : write_index_check;
    return {{"plain", 1, [&, write](Routine& routine) { routine.launches.push_back(write(driver_, step)); }}};
  }

  Candidates contractions(const Step& step) const {
    if (matmul_of(step) && matmul_of(step)->coding && !multiplies_codes(step)) return coded_candidates(driver_, step);
    Candidates all = contraction_candidates(driver_, step);
    if (const auto types = TensorTypes::of(driver_.capabilities, step, options_.allow_tf32)) {
      const auto problem = std::make_shared<const Contraction>(step, true);
      add_warp_contractions(all, driver_, problem, *types);
      // There a panel of A is 64 channels of one tap.
      add_hopper_contractions(all, driver_,
                              problem->sums_positions ? std::make_shared<const Contraction>(step, true, 64) : problem,
                              *types);
    }
    return all;
  }

  Candidates attentions(const Step& step) const {
    Candidates all = attention_candidates(driver_, step);
    const auto types = TensorTypes::of(driver_.capabilities, step, false);
    if (types && types->bytes == 2 && step.sources[2].dtype == step.sources[0].dtype &&
        !step.as<ops::Attention>()->scaled) {
      const auto problem = std::make_shared<const AttentionProblem>(step);
      add_warp_attentions(all, driver_, problem, *types);
      add_hopper_attentions(all, driver_, problem, *types);
    }
    return all;
  }

  Candidates attention_gradients(const Step& step) const {
    const auto problem = std::make_shared<const AttentionProblem>(step);
    Candidates all = attention_gradient_candidates(driver_, problem);
    const auto types = TensorTypes::of(driver_.capabilities, step, false);
    if (types && types->bytes == 2 && step.sources[2].dtype == step.sources[0].dtype &&
        step.sources[3].dtype == step.sources[0].dtype) {
      add_warp_attention_gradients(all, driver_, problem, *types);
      add_hopper_attention_gradients(all, driver_, problem, *types);
    }
    return all;
  }

  const Driver& driver_;
  const CompileOptions options_;
  const std::unique_ptr<const Target> host_;
  mutable std::mutex mutex_;
  mutable std::map<std::tuple<const void*, int64_t, int64_t, DType>, std::weak_ptr<const Copy>> copies_;
  mutable size_t live_copies_ = 0;
};

}  // namespace

std::unique_ptr<const graph::Target> make_target(const Driver& driver, const CompileOptions& options,
                                                 std::unique_ptr<const graph::Target> host) {
  return std::make_unique<GpuTarget>(driver, options, std::move(host));
}

}  // namespace kiln::gpu
