#pragma once

#include "base/cache.hpp"
#include "graph/target.hpp"

namespace kiln::cpu {

/// Chooses each step's algorithm, and puts its operands in the form that it needs.
class Legalizer {
 public:
  Legalizer(const graph::Target& target, bool direct_arithmetic)
      : target_(target), direct_arithmetic_(direct_arithmetic) {}
  void add(ops::Schedule& schedule, ops::Step step) const;

 private:
  struct Transformed {
    Tensor tensor;
    size_t bytes() const { return tensor.size() * size_of(tensor.dtype()); }
  };

  void add_legal_steps(ops::Schedule& schedule, ops::Step step) const;
  void use_winograd_if_quicker(ops::Schedule& schedule, ops::Step& step) const;

  const graph::Target& target_;
  bool direct_arithmetic_;
  /// Constant weights are transformed once for all of a program's plans, so there are at most two for each.
  mutable Cache<Transformed> transformed_{SIZE_MAX};
};

}  // namespace kiln::cpu
