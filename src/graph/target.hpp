// What the graph compiler asks of a back end.
#pragma once

#include <kiln/advanced.hpp>
#include <memory>
#include <string>

#include "base/memory.hpp"
#include "ops/schedule.hpp"

namespace kiln::graph {

/// The most addresses that a step has.
inline constexpr int max_operands = 64;

struct RunContext {
  Executor& executor;
  int threads;
  std::byte* scratch;  ///< Routine::scratch_bytes for each thread.
  /// Set at every other turn of a loop. Tasks then go last to first, and find the weights that were read last in cache.
  bool is_reversed = false;
};

/// A step, ready to run. It holds no addresses, so steps that do the same work share one.
class Routine {
 public:
  virtual ~Routine() = default;
  /// Its algorithm and tiles.
  virtual std::string plan() const = 0;

  int64_t scratch_bytes = 0;
  int64_t tasks = 1;
  bool threaded = false;  ///< Whether its tasks are worth sharing out.
  /// Whether its output may be the memory of an input that it reads at the same places.
  bool works_in_place = false;
};

/// What the CPU's target builds. A GPU's routines are lists of kernels, which its own runner queues.
class CpuRoutine : public Routine {
 public:
  /// The addresses are in the order of Step::for_each_access.
  virtual void run(const int64_t* operands, const RunContext& context) const = 0;
};

class Target {
 public:
  virtual ~Target() = default;

  /// Whether `nest` should take the epilogue and the output that it has in `fused`.
  virtual bool can_fuse(const ops::Step& nest, const ops::Step& fused) const = 0;

  /// Whether it can run a reduction that has Loops::summed_outputs, and so give row and column sums from one pass.
  virtual bool sums_over_rows(const ops::Step& /*fused*/) const { return false; }

  /// The size of the cache that chains of steps should keep their intermediates in.
  virtual int64_t cache_bytes() const = 0;

  /// The size of weights in the format in which a nest reads them fastest.
  virtual int64_t packed_bytes(const ops::Step& use, const ops::Source& weights) const = 0;
  /// Adds the steps that write that format at `place`, and returns the source that stands for it.
  virtual ops::Source pack(ops::Schedule& schedule, const ops::Step& use, const ops::Source& weights,
                           const ops::Access& place) const = 0;

  /// The target that computes constants and runs the steps that `pack` adds, in the host's memory.
  virtual const Target& host() const { return *this; }
  /// A constant where the target's steps can read it.
  virtual Tensor resident(const Tensor& constant) const { return constant; }
  /// The same for packed weights, which nobody reads in the host's memory again.
  virtual Tensor moved_in(const Tensor& packed) const { return packed; }
  /// Of each intermediate, in bytes.
  virtual int64_t alignment() const { return cache_line; }

  /// Adds the step to the schedule, in a form that `build` takes, after any copies that it needs.
  virtual void legalize(ops::Schedule& schedule, ops::Step step) const = 0;
  /// The bits of the result don't depend on `threads`, only the way in which the work is shared out.
  virtual std::shared_ptr<const Routine> build(const ops::Step& step, int threads) const = 0;
};

}  // namespace kiln::graph
