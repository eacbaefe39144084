// For frameworks that embed Kiln.
#pragma once

#include <cstddef>
#include <kiln/program.hpp>

namespace kiln {

/// A source of threads. Tasks never wait for each other, so they may run in any order, on any number of threads.
class KILN_API Executor {
 public:
  /// A borrowed callable. It does not throw.
  struct Task {
    void (*function)(const void* state, int index);
    const void* state;
    void operator()(int index) const { function(state, index); }
  };

  virtual ~Executor() = default;
  /// How many tasks are worth offering at once.
  virtual int concurrency() const = 0;
  /// Calls task(0) to task(count - 1) and returns when all have finished.
  virtual void run(int count, Task task) = 0;
};

/// The device that stands for a cl_command_queue's own device and context, so that programs work on that context's
/// buffers. The first queue given for a context becomes the device's own, and both are kept until the process ends.
KILN_API Device opencl_device_of(void* queue);

/// Where a device's work goes when no queue is given: an in-order cl_command_queue, from which its context can be had,
/// or CUDA's null stream.
KILN_API void* default_queue(Device device);

/// A CPU program that is planned at once for fixed layouts, and so runs from addresses alone. It is immutable: any
/// number of threads may run it at once.
class KILN_API PlannedProgram {
 public:
  struct Resources {
    /// What `pack` made of the weights that are given now. Without it, they are packed again.
    const void* packed;
    /// If this is too small, as it may be with more threads or an output that overlaps an input, Kiln lends its own.
    std::span<std::byte> scratch;
    Executor* executor;
  };

  /// The views give layouts: their data is ignored, so no size may depend on it. `weights` numbers the inputs that
  /// seldom change. Whatever follows from those alone is left to `pack`.
  PlannedProgram(Graph&& graph, Views inputs, Views outputs, const std::vector<int>& weights = {},
                 const CompileOptions& options = {});

  int64_t scratch_bytes() const;
  int64_t packed_bytes() const;
  /// Programs that give the same number pack alike, and may read each other's packed weights.
  uint64_t packed_format() const;
  /// The steps of a run that is given packed weights.
  std::vector<StepInfo> explain() const;

  /// Reads the weights among the inputs, and writes `packed_bytes`, from an address that starts on 64 bytes. The
  /// result holds no pointers, so it may be copied.
  void pack(std::span<const void* const> inputs, void* packed, Executor* executor = nullptr) const;
  /// Outputs may overlap inputs. The weights are given too, since a step may read them as they are.
  void run(std::span<const void* const> inputs, std::span<void* const> outputs, const Resources& resources = {}) const;

 private:
  class Impl;
  std::shared_ptr<const Impl> impl_;
};

/// The instruction set that Kiln generates code for, as KILN_ISA names it.
KILN_API std::string_view cpu_isa();
/// Does what KILN_ISA does, unless that is set. Returns false if it is too late, since Kiln has looked at the CPU.
KILN_API bool limit_cpu_isa(std::string_view level);

}  // namespace kiln
