// A matrix product on one thread, cut into register tiles. Every nest that multiplies matrices is built on it.
#pragma once

#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/tile_kernel.hpp"

namespace kiln::cpu {

/// Rows are shared evenly, so tiles are `tile_rows` high or one less. Only the last tile of a row is narrower.
struct Tiling {
  int64_t rows = 0, columns = 0;
  int tile_rows = 1, tile_vectors = 1;
  Arithmetic arithmetic = {};
  bool on_matrices = false;

  /// The legal tiling that takes the fewest cycles. Lists of taps need a register for each row. Tiles get smaller
  /// where there would be too few for the threads that share them, which changes no sum.
  static Tiling choose(int64_t rows, int64_t columns, bool lists = false, int64_t threads = 1,
                       const Arithmetic& arithmetic = {});
  /// For a product that MatrixTile suits.
  static Tiling for_matrices(int64_t rows, int64_t columns, const Arithmetic& arithmetic);
  /// For a layout whose B has a contiguous depth.
  static Tiling for_transposed(int64_t rows, int64_t columns, const ProductLayout& layout);
  /// For each step of the depth.
  double cycles() const;

  int64_t tile_columns() const { return int64_t{tile_vectors} * arithmetic.lanes(); }
  int64_t row_tiles() const { return ceil_div(rows, tile_rows); }
  int64_t column_tiles() const { return ceil_div(columns, tile_columns()); }
  int64_t tall_tiles() const { return rows - row_tiles() * (tile_rows - 1); }
  int64_t first_row(int64_t tile) const { return tile * (tile_rows - 1) + std::min(tile, tall_tiles()); }
  Range rows_of(Range tiles) const { return {first_row(tiles.first), first_row(tiles.end)}; }
  Range columns_of(Range tiles) const {
    return {tiles.first * tile_columns(), std::min(tiles.end * tile_columns(), columns)};
  }
  std::string name() const;
};

class Product {
 public:
  enum class Order : uint8_t {
    rows_first,     ///< A row of tiles at a time: for a B that stays in the first cache.
    columns_first,  ///< A strip of B at a time, against all the rows.
    streaming,      ///< The same, and the next strip is fetched from memory meanwhile.
  };
  static constexpr size_t max_operands = 20;
  /// As TileKernelSpec::Operand numbers them.
  using Addresses = std::array<Pointer, max_operands>;

  struct Options {
    Order order = Order::columns_first;
    bool streams_are_cached = false;  ///< Whether the epilogue works on scratch that is in the cache already.
    int64_t prefetch_bytes = 0;       ///< If not streaming: how much of some other memory to fetch over all the tiles.
    bool widens_strips = false;  ///< Whether each strip of packed B is first widened into scratch, for all the rows.
    std::vector<int64_t> repeat_bytes;  ///< If later repeats are to be fetched: how far apart each operand's are.
    bool copies_strips = false;  ///< Whether each strip of a B that lies anyhow is first copied there, in the same way.
    /// In place of `prefetch_bytes`: each block of the depth fetches so many lines, and moves on by
    /// Block::prefetch_step.
    int64_t prefetched_lines = 0;
    bool is_brief = false;
  };

  Product() = default;
  Product(const ProductLayout& layout, const Tiling& tiling, int64_t depth, const Options& options);

  struct Block {
    Range row_tiles, column_tiles;
    /// If streaming or copying strips, the strip of B that is wanted after this block's last; by default, the one
    /// beside it. Otherwise, where the other memory starts.
    Pointer prefetch = 0;
    int64_t repeats = 1;  ///< How many such products there are, each `repeat_steps` after the last.
    const Addresses* repeat_steps = nullptr;
    Pointer scratch = 0;  ///< For a widened or copied strip.
    std::optional<int64_t> prefetch_step;
  };
  /// The addresses are those of the block's first row and column.
  void run(const Addresses& addresses, const Block& block) const;
  void run(const Addresses& addresses, Pointer prefetch = 0) const {
    run(addresses, {{0, row_tiles_}, {0, column_tiles_}, prefetch});
  }

 private:
  /// The first rows of tiles take turns to fetch the next strip that is to be copied. All is in bytes.
  struct Turns {
    int64_t count = 0, distance = 0, line_pitch = cache_line;
  };

  void plan_copies(const ProductLayout& stored, ProductLayout& copied);
  void run_copied_strip(Addresses at, const Block& block, Pointer next) const;
  void run_tiles(const Addresses& addresses, const Block& block, bool fetches = true) const;

  KernelPointer kernel_, widening_;
  std::shared_ptr<const LoopsRoutine> wide_copy_, narrow_copy_;
  std::vector<OperandSteps> steps_;  ///< If strips are widened or copied, like the next three.
  Tiling tiling_;
  int64_t depth_ = 0;
  Turns turns_;
  size_t operands_ = 0;
  bool streaming_ = false;
  int64_t depth_blocks_ = 0, row_tiles_ = 0, tall_tiles_ = 0, column_tiles_ = 0, wide_tiles_ = 0, strip_step_ = 0;
  int64_t blocks_a_row_ = 0, prefetched_lines_ = 0;
  int64_t prefetch_step_ = 0;  ///< If streaming, for one row of tiles; more rows share it.
};

}  // namespace kiln::cpu
