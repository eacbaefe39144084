// The map and reduce nests. A step's elements are rows by columns, where the columns are what is reduced; a map picks
// its own. A thread takes `items` runs of `lanes` neighbours on the last axis, all in one row or run of rows.
#pragma once

#include "gpu/source/printer.hpp"

namespace kiln::gpu {

struct LoopsTiling {
  AxisSet columns = 0;
  int lanes = 1, items = 1;
  int row_threads = 1, column_threads = 1;
  int cluster = 1;  ///< The blocks that share a row.
  /// Whether a thread's items are neighbours, so that an input which is contiguous that way can be read in vectors.
  bool has_adjacent_items = false;
  /// Whether each pass goes over the row in memory. Otherwise the row is read once and stays in registers.
  bool streams = false;
  /// With outputs that are summed over the rows: the blocks that share those out. Each leaves its own sums, one row
  /// of the output further on.
  int64_t summing_blocks = 0;

  /// For rows on the last axis alone that are not whole aligned runs: the runs start where `peeled_operand` is aligned,
  /// and the first threads each take one of the elements that are left at the ends.
  bool peels = false;

  int threads() const { return row_threads * column_threads; }
  /// The runs of a row that a block, or a cluster, takes at once.
  int64_t span() const { return int64_t{items} * column_threads * cluster; }
};

/// A step's axes under a tiling.
struct LoopsShape {
  LoopsShape(const ops::Step& step, const LoopsTiling& tiling);

  Dims row_axes, column_axes;
  bool is_along;          ///< Whether the last axis, and so the lanes, lie along a row.
  int64_t rows, columns;  ///< In runs.
  int64_t row_tiles, column_tiles, blocks;
};

/// The large input that peeling would align, if there is one.
std::optional<Operand> peeled_operand(const ops::Step& step);

/// How many blocks should fit a unit. Left alone, the compiler takes registers that more threads would use better.
int resident_blocks(const ops::Step& step, const LoopsTiling& tiling);

/// The step's axes are simplified.
Launch write_loops(const Driver& driver, const ops::Step& step, const LoopsTiling& tiling);

}  // namespace kiln::gpu
