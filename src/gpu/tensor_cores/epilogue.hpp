// The epilogue of both main loops. Tensor cores leave a thread pairs of columns, so a warp passes its sums through
// shared memory, 8 rows at a time, to give each thread runs that make wide and neighbouring accesses.
#pragma once

#include "gpu/kernels/contraction_problem.hpp"

namespace kiln::gpu {

/// A warp's share of a tile: bands of 16 rows. Its sums lie band by band, and in each, 4 for every 8 columns.
struct WarpTile {
  int bands, band_spacing, columns;
  Code which, first_row, first_column;
  int64_t parts;
  Code part;

  int sums() const { return bands * columns / 2; }
};

inline constexpr int staging_bytes = 8 * 72 * 4;  ///< For each warp.

/// The epilogue's inputs that it reads in step with its results.
std::vector<const Operand*> loaded_inputs(const Contraction& problem);
/// Unrolled, such a formula would not fit the instruction cache.
inline bool has_long_epilogue(const Contraction& problem) { return problem.step.formula.cost() > 10; }

/// Asks for the epilogue's inputs to be brought into the cache while the main loop runs.
void prefetch_inputs(Writer& writer, const Contraction& problem, const WarpTile& tile, const Operand* but = nullptr);
void write_warp_tile(Writer& writer, const Contraction& problem, const WarpTile& tile, const Code& sums,
                     const Code& staging);

/// The cycles in which one warp's scheduler issues that for each of a thread's sums.
double epilogue_cycles(const Contraction& problem, int64_t parts);

}  // namespace kiln::gpu
