// A grouped matmul is a batch of ordinary products. Each takes a bundle: some of the pairs of a pick and a row that
// chose one matrix. A first kernel sorts the pairs into bundles, in the routine's scratch.
#pragma once

#include "gpu/routine.hpp"
#include "gpu/source/memory.hpp"

namespace kiln::gpu {

class Bundles {
 public:
  explicit Bundles(const ops::Step& step);

  void add_sort(Routine& routine, const Driver& driver) const;
  /// Adds a kernel that copies the bundles' rows of A to `gathered`. They must be aligned along their depth.
  void add_gather(Routine& routine, const Driver& driver) const;
  /// [count, rows, depth], which starts `gathered_start` bytes into the scratch.
  Operand gathered() const;
  int64_t gathered_start() const { return round_up(4 * count * (rows + 1), 256); }

  /// -1 for a bundle that holds nothing.
  Code matrix(Writer& writer, const Code& bundle) const;
  /// Its row-major position, or the number of pairs for a row that holds none.
  Code pair(Writer& writer, const Code& bundle, const Code& row) const;

  int64_t pairs, rows, count;

 private:
  Operand table() const { return {scratch_operand(step_), s32}; }

  const ops::Step& step_;
  int64_t matrices_;
};

}  // namespace kiln::gpu
