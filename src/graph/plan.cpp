#include "graph/plan.hpp"

#include <chrono>
#include <unordered_map>

#include "base/executor.hpp"
#include "base/memory.hpp"
#include "base/team.hpp"
#include "graph/arena.hpp"
#include "graph/describe.hpp"
#include "graph/repeat.hpp"
#include "ops/cache.hpp"

namespace kiln::graph {

using Kind = ops::Buffer::Kind;

Plan::Plan(ops::Schedule schedule, const Target& target, int threads, const ops::Network* network)
    : network_(network), threads_(threads) {
  std::vector<ops::Step> portable = std::exchange(schedule.steps, {});
  schedule.steps.reserve(portable.size());
  for (ops::Step& step : portable) {
    schedule.current_node = step.nodes.empty() ? -1 : step.nodes[0];
    if (step.as<ops::Repeat>()) {
      place_body(schedule, step);
      schedule.add(std::move(step));
    } else {
      target.legalize(schedule, std::move(step));
    }
  }

  packing_ = ops::separate_packing(schedule);

  // A network repeats its layers, so most steps find their routine already built.
  std::unordered_multimap<int64_t, size_t> built;
  std::vector<bool> in_place;
  for (const ops::Step& step : schedule.steps) {
    const int64_t hash = element_count(step.extents) + static_cast<int64_t>(step.formula.nodes.size());
    const auto [first, end] = built.equal_range(hash);
    const auto same =
        std::find_if(first, end, [&](const auto& entry) { return same_work(schedule.steps[entry.second], step); });
    calls_.push_back({same != end ? calls_[same->second].routine : target.build(step, threads)});
    if (same == end) built.emplace(hash, calls_.size() - 1);
    if (threads > 1 && calls_.size() > packing_.steps && calls_.back().routine->threaded)
      threaded_steps_ += step.as<ops::Repeat>() ? 2 : 1;
    in_place.push_back(calls_.back().routine->works_in_place);
    scratch_bytes_ = std::max(scratch_bytes_, calls_.back().routine->scratch_bytes * threads);
  }

  const ArenaLayout arena = lay_out_arena(schedule, in_place, target.alignment());
  arena_bytes_ = arena.bytes;
  for (ops::Buffer& buffer : schedule.buffers) {
    if (!buffer.tensor.owner()) continue;
    if (is_sole_owner(buffer.tensor)) own_constant_bytes_ += buffer.tensor.size() * size_of(buffer.tensor.dtype());
    buffer.tensor = target.resident(buffer.tensor);
    constants_.push_back(buffer.tensor.owner());
  }
  for (size_t index = 0; index < calls_.size(); ++index) {
    calls_[index].first_location = static_cast<int>(locations_.size());
    schedule.steps[index].for_each_access([&](const ops::Access& access) {
      if (access.buffer == ops::Access::no_buffer)
        return locations_.push_back({Kind::constant, 0, {nullptr, access.offset}});
      const ops::Buffer& buffer = schedule.buffers[access.buffer];
      const int64_t start = buffer.kind == Kind::temporary ? arena.offsets[access.buffer] : buffer.tensor.view().offset;
      locations_.push_back(
          {buffer.kind, buffer.port, {buffer.tensor.data(), start + access.offset * size_of(access.dtype)}});
    });
    calls_[index].locations = static_cast<int>(locations_.size()) - calls_[index].first_location;
    if (calls_[index].locations > max_operands) unsupported("a fused step has more than {} operands", max_operands);
  }
  steps_ = std::move(schedule.steps);
}

void Plan::run_step(size_t index, Views inputs, Views outputs, std::byte* workspace, Executor& executor,
                    bool is_reversed) const {
  int64_t operands[max_operands], *next = operands;
  for_each_address(index, inputs, outputs, {workspace},
                   [&](Address address) { *next++ = reinterpret_cast<int64_t>(address.buffer) + address.offset; });
  const auto work = [&] {
    static_cast<const CpuRoutine&>(routine(index))
        .run(operands, {executor, threads_, workspace + arena_bytes_, is_reversed});
  };
  if (network_ && ops::checks_elements(steps_[index]))
    blamed(index, work);
  else
    work();
}

void Plan::run(Views inputs, Views outputs, std::byte* workspace, Executor& executor,
               std::vector<StepInfo>* profile) const {
  // A host's executor keeps its promise that tasks never wait for each other.
  if (threaded_steps_ < 2 || &executor != &default_executor())
    return run_steps(inputs, outputs, workspace, executor, profile);
  run_as_team(executor, threads_, [&](Executor& team) { run_steps(inputs, outputs, workspace, team, profile); });
}

void Plan::pack(Views inputs, std::byte* workspace, Executor& executor) const {
  for (size_t index = 0; index < packing_.steps; ++index) run_step(index, inputs, {}, workspace, executor);
}

void Plan::run_steps(Views inputs, Views outputs, std::byte* workspace, Executor& executor,
                     std::vector<StepInfo>* profile) const {
  if (!profile) {
    for (size_t index = packing_.steps; index < calls_.size(); ++index)
      run_step(index, inputs, outputs, workspace, executor);
    return;
  }
  *profile = explain();
  const auto began = std::chrono::steady_clock::now();
  const auto now = [&] { return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count(); };
  for (size_t index = 0; index < calls_.size(); ++index) {
    StepInfo& info = (*profile)[index];
    info.start = now();
    run_step(index, inputs, outputs, workspace, executor);
    info.seconds = now() - info.start;
  }
}

std::vector<StepInfo> Plan::explain() const {
  std::vector<StepInfo> steps;
  for (size_t index = 0; index < steps_.size(); ++index) {
    steps.push_back(describe(steps_[index], *network_));
    steps.back().plan = calls_[index].routine->plan();
    steps.back().tasks = calls_[index].routine->tasks;
  }
  return steps;
}

size_t Plan::bytes() const {
  constexpr size_t bytes_a_step = 16 << 10;  // With its routine, and a share of the code that it keeps alive.
  size_t count = steps_.size() + 1;
  for (const ops::Step& step : steps_)
    if (const auto* repeat = step.as<ops::Repeat>()) count += repeat->body->steps.size() * threads_;
  return count * bytes_a_step + own_constant_bytes_;
}

void run_once(ops::Schedule schedule, const Target& target, int threads) {
  const Plan plan(std::move(schedule), target.host(), threads, nullptr);
  plan.run({}, {}, allocate(plan.workspace_bytes()).get(), default_executor(), nullptr);
}

}  // namespace kiln::graph
