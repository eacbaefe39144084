#pragma once

#include "cpu/kernels/routine.hpp"
#include "cpu/kernels/tile_kernel.hpp"

namespace kiln::cpu {

/// With fewer channels than this, a convolution reads its image in any layout.
inline constexpr int64_t few_channels = 8;

/// A contraction in the terms of a product. Strides are over the step's extents, in bytes, and the operands are
/// numbered as TileKernelSpec has them.
struct ContractionProblem {
  ProductLayout layout;
  ops::Source a;  ///< In words.
  std::vector<Dims> strides;
  std::vector<int64_t> group_steps;
  std::vector<int64_t> tap_offsets;
  int column_axis = 0;
  int64_t depth = 0, groups = 1;

  // The axes that are neither rows nor columns are an outer loop.
  int64_t rows = 1, columns = 1;
  Dims outer_extents;
  std::vector<Dims> outer_steps;

  /// How the tiles get at B. All but the first are for one that is not packed.
  enum class Reading : uint8_t {
    panels,
    in_place,  ///< Its columns are contiguous.
    turned,    ///< Its depth is, and it is transposed in registers.
    dots,      ///< The same, but as DotTiles.
    strips,    ///< Each task copies a strip at a time.
  };
  Reading reading = Reading::panels;
};

ContractionProblem contraction_problem(const ops::Step& step);

/// Whether a step's B, which is not packed, should be on each run. If not, A must be in the type of the sums.
bool is_worth_packing(ops::Step step);

/// Whether a convolution's rows find their taps through lists of addresses. That needs contiguous channels, and it
/// takes padding in its stride. Otherwise the source may lie anyhow, but must have been padded.
bool lists_taps(const ops::Step& step);
bool needs_padding(const ops::Geometry& geometry, const Dims& source, const Dims& extents);

/// Writes the addresses of each output pixel's taps, with `zeros` for those in the padding.
void list_taps(const ops::Geometry& geometry, const ops::Source& source, const Dims& extents, Range pixels,
               Pointer data, Pointer zeros, Pointer* list);

}  // namespace kiln::cpu
