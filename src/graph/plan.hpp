#pragma once

#include <kiln/program.hpp>

#include "graph/target.hpp"
#include "ops/network.hpp"

namespace kiln::graph {

/// A schedule with its routines built and its memory laid out. Immutable, and it holds no addresses of a run.
class Plan {
 public:
  /// The network, which only names steps, must outlive the plan.
  Plan(ops::Schedule schedule, const Target& target, int threads, const ops::Network* network);

  /// What `run` needs for intermediates and scratch.
  int64_t workspace_bytes() const { return arena_bytes_ + scratch_bytes_; }
  void run(Views inputs, Views outputs, std::byte* workspace, Executor& executor, std::vector<StepInfo>* profile) const;
  std::vector<StepInfo> explain() const;
  /// About how much memory the plan itself holds.
  size_t bytes() const;

 private:
  struct Location {
    ops::Buffer::Kind base;  ///< A constant's offset is its address.
    int port;
    int64_t offset;
  };
  struct Call {
    std::shared_ptr<const Routine> routine;
    int first_location, locations;
  };

  void run_steps(Views inputs, Views outputs, std::byte* workspace, Executor& executor,
                 std::vector<StepInfo>* profile) const;
  void run_step(size_t index, Views inputs, Views outputs, std::byte* workspace, Executor& executor) const;

  const ops::Network* network_;
  int threads_, threaded_steps_ = 0;
  std::vector<ops::Step> steps_;
  std::vector<Call> calls_;
  std::vector<Location> locations_;
  std::vector<std::shared_ptr<const void>> constants_;
  int64_t arena_bytes_ = 0, scratch_bytes_ = 0, own_constant_bytes_ = 0;
};

/// Plans and runs steps that touch only constants and temporaries.
void run_once(ops::Schedule schedule, const Target& target, int threads);

}  // namespace kiln::graph
