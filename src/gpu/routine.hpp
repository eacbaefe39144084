#pragma once

#include <functional>

#include "gpu/driver.hpp"

namespace kiln::gpu {

/// A step's kernels. Their operands are the step's addresses, then its scratch, then where it reports a bad index.
class Routine final : public graph::Routine {
 public:
  std::string plan() const override { return strategy; }

  std::string strategy;
  std::vector<Launch> launches;
};

inline int scratch_operand(const ops::Step& step) {
  return static_cast<int>(step.sources.size() + step.inputs.size() + step.outputs.size());
}
inline int fault_operand(const ops::Step& step) { return scratch_operand(step) + 1; }

/// One legal way to run a step.
struct Candidate {
  std::string strategy;  ///< Words such as "tile=64x64", by which it is shown, forced and remembered.
  double cost;           ///< The model's guess, which is compared only with those of the same step.
  std::function<void(Routine&)> write;
};
using Candidates = std::vector<Candidate>;

inline const Candidate& cheapest(const Candidates& candidates) {
  return *std::ranges::min_element(candidates, {}, &Candidate::cost);
}

/// Compiles the kernels that are not loaded yet, on all cores.
void load_kernels(std::span<const Routine* const> routines);

}  // namespace kiln::gpu
