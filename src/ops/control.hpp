#pragma once

#include "ops/subgraph.hpp"

namespace kiln::ops {

/// Its inputs are the initial states, the sequences and what the body captured. The body gives the next states, and
/// then its outputs.
class ScanLoop : public Bundle {
 public:
  struct Form {
    int states, sequences;
    bool reverse;

    /// The parts are the last states, each state before and after every turn, and the body's outputs.
    int before(int state) const { return states + state; }
    int after(int output) const { return 2 * states + output; }
    int first_captured() const { return states + sequences; }
  };

  ScanLoop(std::shared_ptr<const Network> body, const Form& form);
  std::string_view name() const override { return "scan"; }
  Role role(int input) const override { return gives_sizes_[input] ? Role::sizes : Role::stored; }
  bool reads_codes() const override { return true; }
  std::vector<TensorType> infer_parts(Arguments arguments) const override;
  /// It takes a seed for each part.
  Values gradient(const Backward& backward) const override;

  const std::shared_ptr<const Network> body;
  const Form form;

 private:
  std::vector<bool> gives_sizes_;
};

/// Its inputs are the most turns, the condition, the initial states and what the body captured. The body takes the
/// turn's number and the states, and gives whether to go on, the next states and its outputs.
class WhileLoop final : public Interruption {
 public:
  WhileLoop(std::shared_ptr<const Network> body, int states) : body(std::move(body)), states(states) {}
  std::string_view name() const override { return "loop"; }
  bool reads_codes() const override { return true; }
  std::vector<TensorType> infer_parts(Arguments arguments) const override;

  const std::shared_ptr<const Network> body;
  const int states;
};

/// Its inputs are the condition, and then what each side captured.
class Branch final : public Interruption {
 public:
  Branch(std::shared_ptr<const Network> if_true, std::shared_ptr<const Network> if_false)
      : if_true(std::move(if_true)), if_false(std::move(if_false)) {}
  std::string_view name() const override { return "branch"; }
  bool reads_codes() const override { return true; }
  std::vector<TensorType> infer_parts(Arguments arguments) const override;

  const std::shared_ptr<const Network> if_true, if_false;
};

}  // namespace kiln::ops
