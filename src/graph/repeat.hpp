#pragma once

#include "graph/plan.hpp"

namespace kiln::graph {

/// A Repeat step, on any target. Its body's workspace is its scratch.
class RepeatRoutine final : public CpuRoutine {
 public:
  RepeatRoutine(const ops::Step& step, const Target& target, int threads);
  void run(const int64_t* operands, const RunContext& context) const override;
  std::string plan() const override;

  /// Calls `visit(step, inputs, outputs, turn)` for each step of each turn, in order.
  template <class Visit>
  void for_each_step(std::span<const Address> operands, Visit visit) const {
    std::vector<View> views(strides_.size());
    const Views inputs(views.data(), inputs_), outputs(views.data() + inputs_, views.size() - inputs_);
    for (int64_t turn = 0; turn < turns_; ++turn) {
      for (size_t i = 0; i < views.size(); ++i) {
        views[i].data = operands[i].buffer;
        views[i].offset = operands[i].offset + strides_[i] * (alternating_ >> i & 1 ? turn % 2 : turn);
      }
      for (size_t step = 0; step < body.steps().size(); ++step) visit(step, inputs, outputs, turn);
    }
  }

  const Plan body;

 private:
  int64_t turns_;
  size_t inputs_;
  uint64_t alternating_;
  std::vector<int64_t> strides_;  ///< In bytes.
};

/// Tells a Repeat step's body how its operands are aligned at every turn.
void place_body(const ops::Schedule& outer, ops::Step& step);

/// Puts two loops that don't depend on each other, such as a layer's directions, into a group: a Repeat step of one
/// turn. A target may run them side by side.
void group_loops(ops::Schedule& schedule, const ops::Network& network);
bool is_group(const ops::Step& step);

}  // namespace kiln::graph
