// Loops and branches. Each calls the given functions while the graph is built. They may use any value from outside, and
// what they compute leaves only through their results.
#pragma once

#include <functional>
#include <kiln/ops.hpp>

namespace kiln {

/// What one turn of a loop gives, or the whole loop. That gives the last states, and stacks the outputs of its turns on
/// a new first axis.
struct LoopResult {
  std::vector<Value> states;
  std::vector<Value> outputs = {};
  Value goes_on = {};  ///< From a turn of `loop`: a boolean of one element. Left out, it counts as true.
};

/// One turn for each position on the sequences' first axis, from the last if `reverse` is set. Outputs are stacked by
/// position. States keep their shapes. It is planned once for all turns, never waits for a GPU and has a gradient.
using ScanBody = std::function<LoopResult(const std::vector<Value>& states, const std::vector<Value>& slices)>;
KILN_API LoopResult scan(const std::vector<Value>& states, const std::vector<Value>& sequences, const ScanBody& body,
                         bool reverse = false);

/// Runs while `condition`, and after that each turn's `goes_on`, is true, for at most `most_turns` (s64) turns. Both
/// have one element, and either may be left out. `turn` counts from 0. States keep their ranks. Where one changes its
/// shape, `body` is called again with those sizes dynamic.
using LoopBody = std::function<LoopResult(const Value& turn, const std::vector<Value>& states)>;
KILN_API LoopResult loop(const Value& most_turns, const Value& condition, const std::vector<Value>& states,
                         const LoopBody& body);

/// Runs only the side that a boolean of one element picks. The two give the same types and ranks.
using BranchBody = std::function<std::vector<Value>()>;
KILN_API std::vector<Value> branch(const Value& condition, const BranchBody& if_true, const BranchBody& if_false);

}  // namespace kiln
