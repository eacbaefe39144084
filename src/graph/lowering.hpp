#pragma once

#include <functional>
#include <kiln/program.hpp>

#include "ops/network.hpp"

namespace kiln::graph {

/// Turns a network into steps, for particular inputs. What doesn't depend on their shapes is worked out once.
class Lowerer {
 public:
  /// In a loop's body, the inputs from `first_fixed` on are the same at every turn.
  explicit Lowerer(std::shared_ptr<const ops::Network> network, int first_fixed = INT32_MAX);

  /// Whether sizes depend on this input's elements.
  bool needs_elements(int input) const { return facts_[network_->inputs[input].node].on_host; }

  /// `place(schedule, output, type)` says where an output goes. With `orders` they are stored as temporaries would be,
  /// and it receives the orders of their axes.
  using Place = std::function<ops::Access(ops::Schedule&, int output, const ops::TensorType&)>;
  ops::Schedule lower(Views inputs, const Place& place, std::vector<Dims>* orders = nullptr) const;

  std::vector<int> weights;  ///< The inputs that become Schedule::weights.

 private:
  struct Facts {
    bool on_host = false;  ///< A size depends on its elements.
    bool is_read = false, has_many_readers = false;
    bool is_shared = false;         ///< Read by formulas that end in different steps, so it has to be stored.
    bool enters_reduction = false;  ///< The last point at which it could still be a nest's epilogue.
    std::vector<int> outputs;
  };

  std::shared_ptr<const ops::Network> network_;
  std::vector<Facts> facts_;
  int first_fixed_;
};

}  // namespace kiln::graph
