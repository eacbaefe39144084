#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

/// The last kernel of a routine whose first leaves partial results in the scratch: a reduction over the first axis of
/// its extents, which counts the parts.
class Afterword {
 public:
  Afterword(const ops::Step& owner, const Dims& extents) : owner_(owner), step_{ops::Loops{1}, extents} {}
  /// Over the owner's own extents.
  Afterword(const ops::Step& owner, int64_t parts) : Afterword(owner, joined({parts}, owner.extents)) {}
  Afterword(const Afterword&) = delete;
  Afterword& operator=(const Afterword&) = delete;

  const Dims& extents() const { return step_.extents; }
  /// Loads from an array in the routine's scratch, which grows to hold it. By default it starts at the end.
  expr::Expr read_scratch(Routine& routine, DType dtype, const Dims& strides, std::optional<int64_t> start = {});
  /// Stores into the owner's operand `number`. This comes after all loads.
  void write(int number, const ops::Access& access, expr::Expr value);
  /// Applies the owner's epilogue, and stores its results.
  void write_epilogue(expr::Expr sum);
  void add_to(Routine& routine, const Driver& driver);

 private:
  const ops::Step& owner_;
  ops::Step step_;
  std::vector<std::pair<int, int64_t>> places_;  ///< For each operand, the owner's and the bytes into that.
};

/// Adds the kernel that sums partial results, each dense in the given order of axes, and applies the step's epilogue.
void add_sum_of_parts(Routine& routine, const Driver& driver, const ops::Step& step, int64_t parts, const Dims& order);

}  // namespace kiln::gpu
