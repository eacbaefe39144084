#include <array>
#include <kiln/advanced.hpp>

#include "api/planner.hpp"
#include "api/views.hpp"
#include "api/workspaces.hpp"
#include "base/errors.hpp"
#include "base/executor.hpp"

namespace kiln {
namespace {

/// Shared by all planned programs, of which a host may keep thousands. Never destroyed, like the other caches.
Workspaces& workspaces() {
  static auto* const pool = new Workspaces;
  return *pool;
}

bool is_on_line(const void* address) { return reinterpret_cast<uintptr_t>(address) % cache_line == 0; }

}  // namespace

class PlannedProgram::Impl {
 public:
  Impl(Graph&& graph, Views inputs, Views outputs, const std::vector<int>& weights, const CompileOptions& options)
      : planner_(make_planner(std::move(graph), options, weights)), inputs_(inputs.size()) {
    layouts_.assign(inputs.begin(), inputs.end());
    layouts_.insert(layouts_.end(), outputs.begin(), outputs.end());
    // The usual plan is for tensors that are aligned and lie apart.
    intptr_t end = cache_line;
    for (View& layout : layouts_) {
      require(layout.strides.size() == layout.shape.size(), "a view of shape {} has {} strides", layout.shape,
              layout.strides.size());
      const Range reach = element_count(layout.shape) ? reach_of(layout.shape, layout.strides) : Range{};
      const Extent& extent = extents_.emplace_back(Extent{
          reach.first * size_of(layout.dtype), element_count(layout.shape) ? reach.size() * size_of(layout.dtype) : 0});
      const intptr_t start = round_up(end - extent.first, cache_line);
      layout.data = reinterpret_cast<void*>(start);
      extents_.back().is_large = starts_a_line(layout);
      end = start + extent.first + extent.bytes;
    }
    usual = plan_for(layouts_, nullptr);
  }

  void run(std::span<const void* const> inputs, std::span<void* const> outputs, const Resources& resources,
           void* packs_into) const {
    require(inputs.size() == inputs_, "given {} inputs, expected {}", inputs.size(), inputs_);
    require(packs_into || inputs_ + outputs.size() == layouts_.size(), "given {} outputs, expected {}", outputs.size(),
            layouts_.size() - inputs_);
    require(is_on_line(resources.packed) && is_on_line(packs_into), "packed weights must start on {} bytes",
            cache_line);
    constexpr size_t few = 16;
    std::array<View, few> nearby;
    std::vector<View> many(layouts_.size() < few ? 0 : layouts_.size() + 1);
    // A plan reads only the addresses. Its last input is the packed block.
    View* const views = many.empty() ? nearby.data() : many.data();
    const std::span in(views, inputs_ + 1), out(views + inputs_ + 1, outputs.size());
    Executor& executor = resources.executor ? *resources.executor : default_executor();
    bool is_usual = executor.concurrency() == threads_;
    for (size_t i = 0; i < inputs_; ++i) in[i].data = packs_into ? const_cast<void*>(inputs[i]) : checked(i, inputs[i]);
    for (size_t i = 0; i < outputs.size(); ++i) {
      out[i].data = checked(inputs_ + i, outputs[i]);
      is_usual &= !extents_[inputs_ + i].is_large || is_on_line(outputs[i]);
      for (size_t j = 0; j < inputs_; ++j)
        is_usual &= !extents_[inputs_ + i].overlaps(outputs[i], extents_[j], inputs[j]);
    }
    const std::shared_ptr<const graph::Plan> other = is_usual ? nullptr : plan_for(in, out, executor);
    const graph::Plan& plan = other ? *other : *usual;

    const ops::PackingSteps& packing = plan.packing();
    const bool is_same_format = packing.format == usual->packing().format;
    if (packs_into && !is_same_format) return run_packing(*usual, in, packs_into);
    const bool packs_anew = !packs_into && (!resources.packed || !is_same_format);
    const int64_t workspace_bytes = round_up(plan.workspace_bytes(), cache_line);
    void* scratch = resources.scratch.data();
    size_t room = resources.scratch.size();
    const int64_t bytes = workspace_bytes + (packs_anew ? packing.bytes : 0);
    const bool fits = std::align(cache_line, bytes, scratch, room) != nullptr;
    const Workspaces::Loan loan(workspaces(), fits ? 0 : bytes);
    std::byte* const workspace = fits ? static_cast<std::byte*>(scratch) : loan.data();
    in.back().data = packs_into   ? packs_into
                     : packs_anew ? workspace + workspace_bytes
                                  : const_cast<void*>(resources.packed);
    if (packs_into || packs_anew) plan.pack(in, workspace, executor);
    if (!packs_into) plan.run(in, out, workspace, executor, nullptr);
  }

  std::shared_ptr<const graph::Plan> usual;

 private:
  /// The bytes that a tensor's elements lie in, from its address.
  struct Extent {
    int64_t first, bytes;
    bool is_large = false;

    bool overlaps(const void* address, const Extent& other, const void* other_address) const {
      const intptr_t start = reinterpret_cast<intptr_t>(address) + first,
                     other_start = reinterpret_cast<intptr_t>(other_address) + other.first;
      return std::max(start, other_start) < std::min(start + bytes, other_start + other.bytes);
    }
  };

  static void run_packing(const graph::Plan& plan, std::span<View> in, void* packed) {
    in.back().data = packed;
    plan.pack(in, Workspaces::Loan(workspaces(), plan.workspace_bytes()).data(), default_executor());
  }

  void* checked(size_t port, const void* address) const {
    const bool is_aligned = (reinterpret_cast<intptr_t>(address) & (size_of(layouts_[port].dtype) - 1)) == 0;
    require((address && is_aligned) || extents_[port].bytes == 0, "{} {} has {}", port < inputs_ ? "input" : "output",
            port < inputs_ ? port : port - inputs_,
            address ? "data that is not aligned to its element size" : "no data");
    return const_cast<void*>(address);
  }

  std::shared_ptr<const graph::Plan> plan_for(std::span<View> in, std::span<View> out, Executor& executor) const {
    std::vector<View> views = layouts_;
    for (size_t i = 0; i < views.size() && !out.empty(); ++i)
      views[i].data = (i < inputs_ ? in[i] : out[i - inputs_]).data;
    return plan_for(views, &executor);
  }

  std::shared_ptr<const graph::Plan> plan_for(const std::vector<View>& views, Executor* executor) const {
    return planner_({views.data(), inputs_}, {views.data() + inputs_, views.size() - inputs_}, executor);
  }

  const Planner planner_;
  const size_t inputs_;
  const int threads_ = default_executor().concurrency();
  std::vector<View> layouts_;  ///< Of the inputs, and then of the outputs.
  std::vector<Extent> extents_;
};

PlannedProgram::PlannedProgram(Graph&& graph, Views inputs, Views outputs, const std::vector<int>& weights,
                               const CompileOptions& options)
    : impl_(std::make_shared<const Impl>(std::move(graph), inputs, outputs, weights, options)) {}

int64_t PlannedProgram::scratch_bytes() const {
  const int64_t bytes = impl_->usual->workspace_bytes();
  return bytes ? round_up(bytes, cache_line) + cache_line : 0;
}

int64_t PlannedProgram::packed_bytes() const { return impl_->usual->packing().bytes; }
uint64_t PlannedProgram::packed_format() const { return impl_->usual->packing().format; }

std::vector<StepInfo> PlannedProgram::explain() const {
  std::vector<StepInfo> steps = impl_->usual->explain();
  steps.erase(steps.begin(), steps.begin() + static_cast<ptrdiff_t>(impl_->usual->packing().steps));
  return steps;
}

void PlannedProgram::pack(std::span<const void* const> inputs, void* packed, Executor* executor) const {
  if (packed_bytes() == 0) return;
  require(packed != nullptr, "pack: there is no memory to pack into");
  impl_->run(inputs, {}, {.executor = executor}, packed);
}

void PlannedProgram::run(std::span<const void* const> inputs, std::span<void* const> outputs,
                         const Resources& resources) const {
  impl_->run(inputs, outputs, resources, nullptr);
}

}  // namespace kiln
