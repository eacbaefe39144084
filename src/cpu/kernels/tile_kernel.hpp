// The kernel of every contraction: a tile of results held in registers, with rows of A broadcast against vectors of B.
#pragma once

#include "base/memory.hpp"
#include "cpu/kernels/arithmetic.hpp"
#include "cpu/kernels/emit.hpp"

namespace kiln::cpu {

/// How the operands of a product lie, in the arithmetic's units. The sum runs over taps, and within each over the
/// steps of the depth.
struct ProductLayout {
  enum class Taps : uint8_t {
    none,
    offsets,  ///< A table gives each tap's distance in bytes, the same for all rows.
    lists,    ///< Each row has a list of its taps' addresses, and A's own address is an offset from those.
  };

  Taps taps = Taps::none;
  int64_t tap_count = 1;
  int64_t a_row_stride = 0, a_depth_stride = 1;
  int64_t b_depth_stride = 0, b_vector_stride = 0, b_tap_stride = 0;
  int64_t list_length = 0;  ///< Of each row; the product may cover only some of its taps.
  bool b_padded = false;    ///< Whether B's last vector may be read whole.
  Epilogue epilogue;
  Arithmetic arithmetic = {};
  /// Where B's depth is contiguous instead of its columns, tiles are one vector wide. They transpose B in registers,
  /// or else they are DotTiles.
  int64_t b_column_stride = 1;
  bool as_dots = false;
  /// For a tile of one vector: the steps of the depth add to several sums in turn, so that none waits for the last.
  bool takes_turns = false;

  /// Gives B the strides of packed panels.
  void use_panels(int64_t depth) {
    b_depth_stride = arithmetic.panel_step();
    b_tap_stride = depth * b_depth_stride;
    b_vector_stride = tap_count * b_tap_stride;
    b_padded = true;
  }
  int64_t a_bytes(int64_t stride) const { return stride * arithmetic.word_bytes(); }
  int64_t b_bytes(int64_t stride) const { return stride * arithmetic.b_unit(); }
};

/// A kernel runs a grid of tiles, several times over. Tall rows of tiles come before those that are one row shorter,
/// and wide tiles before a narrow one.
struct TileKernelSpec {
  static constexpr int unroll = 4, most_fixed_depth = 16;

  int rows = 0;
  bool has_short = false;
  int wide_columns = 0, narrow_columns = 0;  ///< 0 where there is no such tile.
  int64_t depth = 0;                         ///< Code depends only on its remainder, unless it is small.
  bool rows_first = false;
  bool prefetches_strip = false;  ///< Whether the next strip of B is fetched during this one.
  int prefetched_lines = 0;  ///< For each block of the depth: of each of its vectors, or else of some other memory.
  bool prefetches_streams = false;  ///< Whether a tile asks for its epilogue's lines before it starts.
  /// Whether it asks for those of the tile below instead, a row at a time between stretches of its depth. All at once,
  /// lines from memory would hold up its own loads.
  bool spreads_streams = false;
  /// With little to do for each vector of B, a strip fetches just ahead of itself instead, so that no line is moved
  /// twice.
  bool prefetches_nearby = false;
  /// For each operand, the bytes of later repeats that each block of the depth fetches.
  std::vector<int64_t> repeat_prefetches;
  bool on_matrices =
      false;  ///< Whether tiles are MatrixTiles. With those or DotTiles, `depth` is what whole blocks leave over.
  int64_t prefetch_pitch = cache_line;  ///< Between the lines that a block fetches of other memory.
  bool is_brief = false;  ///< Whether it has so little to do that short code matters more than its last cycles.

  /// Each operand has an address and a step from one repeat to the next.
  enum Argument {
    repeats,
    tall_tiles,
    short_tiles,
    wide_tiles,
    narrow_tiles,
    depth_blocks,
    blocks_a_row,  ///< Of the depth, where the streams are spread over it.
    prefetch_address,
    prefetch_step,
    first_address
  };
  enum Operand { a, b, table, first_stream };
  static int address(size_t operand) { return first_address + 2 * static_cast<int>(operand); }
  static int repeat_step(size_t operand) { return address(operand) + 1; }
};

/// Where products take a factor from any lane, A waits in registers, and each vector of B is loaded during the products
/// of the one before. Cores that run in order would otherwise wait for it.
inline bool loads_b_ahead(const Arithmetic& arithmetic) {
  return machine().multiplies_by_lane && arithmetic.a != s16 && arithmetic.a != s32;
}

KernelPointer tile_kernel(const ProductLayout& layout, const TileKernelSpec& spec);

/// The bytes by which each address moves from one row to the next, and from one whole vector to the next.
struct OperandSteps {
  int64_t row, vector;
};
std::vector<OperandSteps> operand_steps(const ProductLayout& layout);

}  // namespace kiln::cpu
