// Turns a reduction of long rows into partial reductions and their combination.
#pragma once

#include "ops/schedule.hpp"

namespace kiln::graph {

/// Chunks of the outermost reduced axis.
struct Split {
  int axis;
  int64_t chunk;
  /// Whether the last axis, though reduced, is so short that it is best kept until the partial results are combined.
  bool keeps_swept = false;
  /// Whether chunks, which are then equal, take the axis's elements in turn. Chunks that run together so go through
  /// memory in its order, and leave its end in the cache.
  bool interleaves = false;
};

/// Whether the step combines such partial results. It repeats each row's result along the last axis.
bool is_combining(const ops::Step& step);

using AddStep = std::function<void(ops::Step)>;
/// Takes the first layer of reductions out of a step whose axes are simplified. `add` gets the steps that replace it.
void split_reduction(ops::Schedule& schedule, const ops::Step& step, const Split& split, const AddStep& add);

}  // namespace kiln::graph
