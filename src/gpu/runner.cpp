#include "gpu/runner.hpp"

#include "base/errors.hpp"
#include "graph/repeat.hpp"
#include "ops/cache.hpp"

namespace kiln::gpu {
namespace {

constexpr int64_t fault_bytes = sizeof(int64_t);

const Routine& routine_of(const graph::Plan& plan, size_t step) {
  return static_cast<const Routine&>(plan.routine(step));
}

const graph::RepeatRoutine& repeat_of(const graph::Plan& plan, size_t step) {
  return static_cast<const graph::RepeatRoutine&>(plan.routine(step));
}

}  // namespace

/// One run's commands, with each loop written out.
class Runner::CommandList {
 public:
  /// In a caller's graph nobody would read a fault, so a check gets no place for one, and traps.
  CommandList(const graph::Plan& plan, bool reports) : reports_(reports) { addresses_.reserve(survey(plan)); }

  void add(const graph::Plan& plan, size_t step, Views inputs, Views outputs, Address memory) {
    const size_t first = addresses_.size();
    plan.for_each_address(step, inputs, outputs, memory, [&](Address address) { addresses_.push_back(address); });
    const Address scratch{memory.buffer, memory.offset + plan.scratch_offset()};
    if (plan.steps()[step].as<ops::Repeat>()) {
      const graph::RepeatRoutine& repeat = repeat_of(plan, step);
      return repeat.for_each_step(
          std::span(addresses_).subspan(first),
          [&](size_t inner, Views from, Views to, int64_t) { add(repeat.body, inner, from, to, scratch); });
    }
    addresses_.push_back(scratch);
    const auto check = std::ranges::find(checks, Check(&plan, step));
    addresses_.push_back(check != checks.end() ? Address{faults, fault_bytes * (check - checks.begin())} : Address{});
    for (const Launch& launch : routine_of(plan, step).launches)
      commands.push_back({&launch, std::span(addresses_).subspan(first)});
  }

  std::vector<const Routine*> routines;
  std::vector<Check> checks;
  void* faults = nullptr;
  std::vector<Command> commands;

 private:
  /// Lists the routines and the checks, and counts the addresses.
  size_t survey(const graph::Plan& plan) {
    size_t count = 0;
    for (size_t index = 0; index < plan.steps().size(); ++index) {
      const ops::Step& step = plan.steps()[index];
      count += fault_operand(step) + 1;
      if (step.as<ops::Repeat>())
        count += step.extents[0] * survey(repeat_of(plan, index).body);
      else
        routines.push_back(&routine_of(plan, index));
      if (ops::checks_elements(step) && reports_) checks.emplace_back(&plan, index);
    }
    return count;
  }

  const bool reports_;
  std::vector<Address> addresses_;
};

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
void Runner::report_faults(const Workspace& workspace, std::span<const Check> checks, void* queue) const {
  std::vector<int64_t> indices(checks.size());
  const int64_t bytes = std::ssize(checks) * fault_bytes;
  driver_.read(indices.data(), {workspace.faults.get()}, bytes, queue);
  for (size_t i = 0; i < checks.size(); ++i) {
    if (indices[i] == 0) continue;
    driver_.write({workspace.faults.get()}, std::vector<int64_t>(checks.size()).data(), bytes, queue);
    const auto& [plan, index] = checks[i];
    const ops::Step& step = plan->steps()[index];
    plan->blamed(index, [&] {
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
  CommandList list(*plan, !capture);
  const std::vector<Check>& checks = list.checks;
  const std::vector<Command>& commands = list.commands;
  load_kernels(list.routines);

  std::optional<Loan> loan;
  void* memory = nullptr;
  if (plan->workspace_bytes() > 0 || steps.size() > 1 || !checks.empty()) {
    Workspace& workspace = loan.emplace(*this, queue, capture, plan->workspace_bytes()).workspace();
    reserve(workspace, plan->workspace_bytes(), std::ssize(checks));
    memory = workspace.memory.get();
    list.faults = workspace.faults.get();
  }

  std::vector<size_t> starts;  // Of each step's commands, for a profile.
  for (size_t step = 0; step < steps.size(); ++step) {
    if (profile) starts.push_back(commands.size());
    list.add(*plan, step, inputs, outputs, {memory});
  }

  if (profile) {
    if (loan) loan->workspace().timeline->submit(nullptr, {}, queue);
    driver_.finish(queue);
    *profile = plan->explain();
    starts.push_back(commands.size());
    double clock = 0;
    for (size_t step = 0; step < steps.size(); ++step) {
      (*profile)[step].start = clock;
      clock += (*profile)[step].seconds =
          driver_.time(Commands(commands).subspan(starts[step], starts[step + 1] - starts[step]));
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
  if (!checks.empty()) report_faults(loan->workspace(), checks, queue);
}

}  // namespace kiln::gpu
