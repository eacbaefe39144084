#include "cpu/kernels/routine.hpp"

#include <exception>

#include "base/executor.hpp"
#include "base/float_mode.hpp"

namespace kiln::cpu {

int64_t wanted_tasks(double cycles, int threads) {
  // A thread's first task has to pay for waking it. Further ones only even out the ends, and each costs a cold start.
  constexpr double least_cycles = 3000;
  constexpr int64_t most_for_a_thread = 8, further_cost = 8;
  const auto affordable = static_cast<int64_t>(std::min(cycles / least_cycles, 1e9));
  if (threads == 1 || affordable < 2) return 1;
  return affordable < threads
             ? affordable
             : threads * std::clamp<int64_t>(affordable / threads / further_cost, 1, most_for_a_thread);
}

int64_t balanced_parts(int64_t parts, Range allowed, int64_t others, int threads) {
  const auto cost = [&](int64_t count) {
    return static_cast<double>(round_up(count * others, threads)) / static_cast<double>(count * others) +
           0.05 * static_cast<double>(std::abs(count - parts)) / static_cast<double>(parts);
  };
  int64_t best = parts;
  for (int64_t count = std::max(allowed.first, parts - threads); count < std::min(allowed.end, parts + threads);
       ++count)
    if (cost(count) < cost(best)) best = count;
  return best;
}

void TaskRoutine::run(const Pointer* operands, const graph::RunContext& context) const {
  const auto scratch = reinterpret_cast<Pointer>(context.scratch);
  const auto workers = static_cast<int>(std::min<int64_t>(context.threads, tasks));
  if (workers == 1 || !threaded) {
    const FloatMode mode(flush_denormals);
    for (int64_t task = 0; task < tasks; ++task)
      run_task(context.is_reversed ? tasks - 1 - task : task, operands, scratch);
    return;
  }

  // Reversed, each worker keeps its own stretch.
  const auto placed = [&](int64_t task) {
    if (!context.is_reversed) return task;
    const Range stretch = part_of(tasks, workers, ((task + 1) * workers - 1) / tasks);
    return stretch.first + stretch.end - 1 - task;
  };
  std::atomic_flag failed;
  std::exception_ptr failure;
  share_out(context.executor, workers, tasks, [&](int worker, const auto& next) {
    const FloatMode mode(flush_denormals);
    try {
      for (int64_t task = next(); task >= 0; task = next())
        run_task(placed(task), operands, scratch + worker * scratch_bytes);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kiln::cpu
