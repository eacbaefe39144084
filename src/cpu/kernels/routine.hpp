#pragma once

#include "base/memory.hpp"
#include "base/shapes.hpp"
#include "graph/target.hpp"

namespace kiln::cpu {

/// Addresses are integers here, as kernels take them.
using Pointer = int64_t;

/// How many tasks to cut work into, given the cycles that it takes: 1 if waking threads would cost more than it saves,
/// and otherwise several for each thread, so that a slow one can be helped.
int64_t wanted_tasks(double cycles, int threads);

/// A number of parts near `parts`, and in the range, that leaves few threads idle in the last round of
/// `others` tasks for each part.
int64_t balanced_parts(int64_t parts, Range allowed, int64_t others, int threads);

/// A routine made of tasks that share nothing but their inputs.
class TaskRoutine : public graph::CpuRoutine {
 public:
  void run(const Pointer* operands, const graph::RunContext& context) const final;
  virtual void run_task(int64_t task, const Pointer* operands, Pointer scratch) const = 0;

  bool flush_denormals = false;

 protected:
  /// Sets a part of each thread's scratch aside, and returns its offset.
  int64_t reserve_scratch(int64_t bytes) {
    return std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, cache_line));
  }
};

}  // namespace kiln::cpu
