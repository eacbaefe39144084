#pragma once

#include <kiln/program.hpp>

#include "graph/target.hpp"
#include "ops/network.hpp"
#include "ops/weights.hpp"

namespace kiln::graph {

/// A place in memory: some bytes past a pointer, or into an OpenCL buffer. A plain number has no buffer.
struct Address {
  void* buffer = nullptr;
  int64_t offset = 0;
  friend bool operator==(const Address&, const Address&) = default;
};

/// A schedule with its routines built and its memory laid out. Immutable, and it holds no addresses of a run.
class Plan {
 public:
  /// The network, which only names steps, must outlive the plan.
  Plan(ops::Schedule schedule, const Target& target, int threads, const ops::Network* network);

  /// What `run` needs for intermediates and scratch.
  int64_t workspace_bytes() const { return arena_bytes_ + scratch_bytes_; }
  /// On the CPU.
  void run(Views inputs, Views outputs, std::byte* workspace, Executor& executor, std::vector<StepInfo>* profile) const;
  /// With Schedule::weights, the steps that `run` leaves out. Both then take the packed block as one more input.
  const ops::PackingSteps& packing() const { return packing_; }
  void pack(Views inputs, std::byte* workspace, Executor& executor) const;
  std::vector<StepInfo> explain() const;
  /// About how much memory the plan itself holds.
  size_t bytes() const;

  const std::vector<ops::Step>& steps() const { return steps_; }
  const Routine& routine(size_t step) const { return *calls_[step].routine; }
  int64_t scratch_offset() const { return arena_bytes_; }
  void run_step(size_t index, Views inputs, Views outputs, std::byte* workspace, Executor& executor,
                bool is_reversed = false) const;

  /// Calls `visit` with each of a step's addresses, in the order of Step::for_each_access.
  template <class Visit>
  void for_each_address(size_t step, Views inputs, Views outputs, Address workspace, Visit visit) const {
    using Kind = ops::Buffer::Kind;
    for (const auto& [base, port, place] :
         std::span(locations_).subspan(calls_[step].first_location, calls_[step].locations)) {
      if (base == Kind::input || base == Kind::output) {
        const View& view = (base == Kind::input ? inputs : outputs)[port];
        visit(Address{view.data, view.offset + place.offset});
      } else {
        visit(base == Kind::temporary ? Address{workspace.buffer, workspace.offset + place.offset} : place);
      }
    }
  }

  /// Runs `work`, and names the step's operator in any error.
  template <class Work>
  void blamed(size_t step, const Work& work) const {
    network_->nodes[steps_[step].nodes[0]].blamed(work);
  }

 private:
  struct Location {
    ops::Buffer::Kind base;
    int port;
    Address place;  ///< Only a constant's has a buffer.
  };
  struct Call {
    std::shared_ptr<const Routine> routine;
    int first_location, locations;
  };

  void run_steps(Views inputs, Views outputs, std::byte* workspace, Executor& executor,
                 std::vector<StepInfo>* profile) const;

  const ops::Network* network_;
  int threads_, threaded_steps_ = 0;
  ops::PackingSteps packing_;
  std::vector<ops::Step> steps_;
  std::vector<Call> calls_;
  std::vector<Location> locations_;
  std::vector<std::shared_ptr<const void>> constants_;
  int64_t arena_bytes_ = 0, scratch_bytes_ = 0, own_constant_bytes_ = 0;
};

/// Plans and runs steps that touch only constants and temporaries, on the target's host.
void run_once(ops::Schedule schedule, const Target& target, int threads);

}  // namespace kiln::graph
