#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <kiln/advanced.hpp>

namespace kiln {

/// OpenMP's threads. In a forked child, where libgomp would hang, the calling thread alone.
Executor& default_executor();

inline constexpr int max_workers = 256;

template <class Function>
Executor::Task task_of(const Function& function) {
  return {[](const void* state, int index) { (*static_cast<const Function*>(state))(index); }, &function};
}

/// Runs `work(worker, next)` for each worker, where `next()` gives a task's number, or -1 when none is left.
/// A worker takes its own stretch of the tasks in order, so that data stays in its cache from step to step, and then
/// takes from the far end of the others' stretches.
template <class Work>
void share_out(Executor& executor, int workers, int64_t tasks, const Work& work) {
  struct alignas(64) Stretch {
    std::atomic<int64_t> left, front, back;
  };
  union Stretches {
    Stretches() {}  // Leaves the many that go unused untouched.
    Stretch of[max_workers];
  } stretches;
  for (int worker = 0; worker < workers; ++worker) {
    const int64_t first = tasks * worker / workers, end = tasks * (worker + 1) / workers;
    new (&stretches.of[worker]) Stretch{end - first, first, end};
  }

  const auto run_worker = [&](int worker) {
    int visited = 0;
    work(worker, [&]() -> int64_t {
      for (; visited < workers; ++visited) {
        Stretch& stretch = stretches.of[(worker + visited) % workers];
        if (stretch.left.load(std::memory_order_relaxed) > 0 && stretch.left.fetch_sub(1) > 0)
          return visited == 0 ? stretch.front.fetch_add(1) : stretch.back.fetch_sub(1) - 1;
      }
      return -1;
    });
  };
  executor.run(workers, task_of(run_worker));
}

}  // namespace kiln
