#pragma once

#include <list>
#include <map>
#include <set>

#include "gpu/routine.hpp"

namespace kiln::gpu {

/// Queues one program's plans on a device, and lends them memory. Any number of threads may use it at once.
class Runner {
 public:
  explicit Runner(const Driver& driver) : driver_(driver) {}

  /// It waits for the device only to profile, or to learn whether indices were in range.
  void run(const std::shared_ptr<const graph::Plan>& plan, Views inputs, Views outputs, void* queue,
           std::vector<StepInfo>* profile) const;

  bool is_captured() const {
    const std::scoped_lock lock(mutex_);
    return !captured_.empty();
  }

 private:
  struct Workspace {
    std::shared_ptr<void> memory, faults;
    int64_t bytes = 0, fault_count = 0;
    std::unique_ptr<Timeline> timeline;
    void* queue = nullptr;  ///< Of its last run.
    uint64_t capture = 0;   ///< The caller's graph that it belongs to, if any.
  };
  class Loan;
  class CommandList;
  using Check = std::pair<const graph::Plan*, size_t>;  ///< A step that may leave a fault.

  void reserve(Workspace& workspace, int64_t bytes, int64_t faults) const;
  void report_faults(const Workspace& workspace, std::span<const Check> checks, void* queue) const;

  const Driver& driver_;
  mutable std::mutex mutex_;
  mutable std::list<Workspace> free_;
  /// The caller's graphs hold the addresses of these plans' kernels and constants.
  mutable std::set<std::shared_ptr<const graph::Plan>> captured_;
};

}  // namespace kiln::gpu
