#include "gpu/runner.hpp"

#include "base/errors.hpp"
#include "ops/cache.hpp"

namespace kiln::gpu {
namespace {

constexpr int64_t fault_bytes = sizeof(int64_t);

const Routine& routine_of(const graph::Plan& plan, size_t step) {
  return static_cast<const Routine&>(plan.routine(step));
}

}  // namespace

/// Takes a workspace that costs no wait: the one that this queue used last, or an idle one, or a new one. One that a
/// caller's graph refers to is never lent to anything else.
class Runner::Loan {
 public:
  Loan(const Runner& runner, void* queue, uint64_t capture, int64_t bytes) : runner_(runner) {
    const std::scoped_lock lock(runner.mutex_);
    auto found = std::ranges::find_if(runner.free_, [&](const Workspace& other) {
      return other.queue == queue && other.capture == capture && (!capture || other.bytes >= bytes);
    });
    if (found == runner.free_.end() && !capture)
      found = std::ranges::find_if(runner.free_,
                                   [](const Workspace& other) { return !other.capture && other.timeline->is_idle(); });
    if (found == runner.free_.end())
      held_.push_back({.timeline = runner.driver_.make_timeline(), .capture = capture});
    else
      held_.splice(held_.end(), runner.free_, found);
    workspace().queue = queue;
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    const std::scoped_lock lock(runner_.mutex_);
    runner_.free_.splice(runner_.free_.begin(), held_);
  }

  Workspace& workspace() { return held_.front(); }

 private:
  const Runner& runner_;
  std::list<Workspace> held_;
};

void Runner::reserve(Workspace& workspace, int64_t bytes, int64_t faults) const {
  if (workspace.bytes < bytes) {
    // Growing waits for the device, so lengths that creep up get room to spare.
    const int64_t wanted = std::max(bytes, std::min(2 * workspace.bytes, bytes + (64 << 20)));
    workspace.bytes = 0;
    workspace.memory.reset();
    workspace.memory = driver_.allocate(wanted);
    workspace.bytes = wanted;
  }
  if (workspace.fault_count >= faults) return;
  std::shared_ptr<void> cleared = driver_.allocate(faults * fault_bytes);
  driver_.write({cleared.get()}, std::vector<int64_t>(faults).data(), faults * fault_bytes, driver_.side_queue());
  workspace.faults = std::move(cleared);
  workspace.fault_count = faults;
}

/// A check leaves an index that is out of range in its place, which otherwise holds 0.
void Runner::report_faults(const graph::Plan& plan, const Workspace& workspace, std::span<const size_t> checks,
                           void* queue) const {
  std::vector<int64_t> indices(checks.size());
  const int64_t bytes = std::ssize(checks) * fault_bytes;
  driver_.read(indices.data(), {workspace.faults.get()}, bytes, queue);
  for (size_t i = 0; i < checks.size(); ++i) {
    if (indices[i] == 0) continue;
    driver_.write({workspace.faults.get()}, std::vector<int64_t>(checks.size()).data(), bytes, queue);
    const ops::Step& step = plan.steps()[checks[i]];
    plan.blamed(checks[i], [&] {
      if (step.as<ops::Append>()) return ops::check_length(step, indices[i]);
      step.as<ops::IndexCheck>()->check(indices[i]);
    });
  }
}

void Runner::run(const std::shared_ptr<const graph::Plan>& plan, Views inputs, Views outputs, void* queue,
                 std::vector<StepInfo>* profile) const {
  const uint64_t capture = driver_.check_queue(queue);
  require(!capture || !profile, "a run can't be profiled or logged while its stream captures a graph");
  const std::vector<ops::Step>& steps = plan->steps();
  std::vector<const Routine*> routines;
  std::vector<size_t> checks;
  size_t address_count = 0;
  for (size_t step = 0; step < steps.size(); ++step) {
    routines.push_back(&routine_of(*plan, step));
    address_count += fault_operand(steps[step]) + 1;
    if (ops::checks_elements(steps[step]) && !capture) checks.push_back(step);
  }
  load_kernels(routines);

  std::optional<Loan> loan;
  void *memory = nullptr, *faults = nullptr;
  if (plan->workspace_bytes() > 0 || steps.size() > 1 || !checks.empty()) {
    Workspace& workspace = loan.emplace(*this, queue, capture, plan->workspace_bytes()).workspace();
    reserve(workspace, plan->workspace_bytes(), std::ssize(checks));
    memory = workspace.memory.get();
    faults = workspace.faults.get();
  }

  std::vector<Address> addresses;
  addresses.reserve(address_count);
  std::vector<Command> commands;
  int64_t next_fault = 0;
  for (size_t step = 0; step < steps.size(); ++step) {
    const size_t first = addresses.size();
    plan->for_each_address(step, inputs, outputs, {memory}, [&](Address address) { addresses.push_back(address); });
    addresses.push_back({memory, plan->scratch_offset()});
    // In a caller's graph nobody would read a fault, so a check gets no place for one, and traps.
    const bool reports = ops::checks_elements(steps[step]) && !capture;
    addresses.push_back(reports ? Address{faults, fault_bytes * next_fault++} : Address{});
    for (const Launch& launch : routines[step]->launches)
      commands.push_back({&launch, std::span(addresses).subspan(first)});
  }

  if (profile) {
    if (loan) loan->workspace().timeline->submit(nullptr, {}, queue);
    driver_.finish(queue);
    *profile = plan->explain();
    Commands rest = commands;
    double clock = 0;
    for (size_t step = 0; step < steps.size(); ++step) {
      const size_t count = routines[step]->launches.size();
      (*profile)[step].start = clock;
      clock += (*profile)[step].seconds = driver_.time(rest.first(count));
      rest = rest.subspan(count);
    }
  } else if (loan && !capture) {
    loan->workspace().timeline->submit(plan, commands, queue);
  } else {
    driver_.launch(commands, queue);
  }
  if (capture) {
    const std::scoped_lock lock(mutex_);
    captured_.insert(plan);
  }
  if (!checks.empty()) report_faults(*plan, loan->workspace(), checks, queue);
}

}  // namespace kiln::gpu
