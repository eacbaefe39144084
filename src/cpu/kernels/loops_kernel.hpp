// The kernel of the map and reduce nests.
//
// It loops over rows. Within a row it sweeps one axis with vectors, and it has one pass for each layer of reductions.
// If the swept axis is reduced ("along"), lanes are combined after each pass. If it is kept ("across"), each lane is a
// reduction of its own. A map is the case with no reductions.
#pragma once

#include "cpu/kernels/emit.hpp"

namespace kiln::cpu {

struct LoopsKernelSpec {
  enum class Lanes : uint8_t { same, contiguous, strided, transposed };
  struct Operand {
    DType dtype;
    Lanes lanes;
    bool varies_in_row;  ///< Whether it moves along any reduced axis.
    bool varies_by_row;
    bool is_large;  ///< Whether it is worth prefetching.
  };

  expr::Formula formula;
  std::vector<Operand> operands;  ///< The inputs, then one output for each result.
  bool along = false;
  int reduced_loops = 0;   ///< Reduced axes other than the swept one.
  int unroll = 1;          ///< Vectors in a block.
  int tail = 0;            ///< Elements after the last whole vector.
  int fixed_vectors = -1;  ///< For a short axis, how many whole vectors it has: it is swept with no loop.
  int row_group =
      1;  ///< Rows done at once: where an operand is transposed, or rows are too short to hide their latencies.
  bool long_sums = false;       ///< Whether sums need a second level so as not to drift.
  uint32_t summed_outputs = 0;  ///< Bit i: results are added to output i, which all rows share.
  bool may_stash = false;       ///< Whether scratch can hold a value for each element, from one pass to the next.

  bool bypasses_cache =
      false;  ///< Whether whole vectors of the first output, which are aligned, go straight to memory.

  /// How long a chain of additions may grow in a long sum.
  static constexpr int64_t blocks_a_stretch = 64;

  int lanes() const { return machine().lanes(formula.width()); }

  // The kernel's arguments. The row step lies between the rows of a group, and the group step between groups.
  enum Argument { rows, blocks, single_vectors, has_tail, stretches, row_length, stash, first_reduced_extent };
  enum OperandArgument { address, row_step, group_step, lane_step, first_reduced_step };
  int argument(size_t operand, int which) const {
    return first_reduced_extent + reduced_loops + static_cast<int>(operand) * (first_reduced_step + reduced_loops) +
           which;
  }
};

KernelPointer loops_kernel(const LoopsKernelSpec& spec);

}  // namespace kiln::cpu
