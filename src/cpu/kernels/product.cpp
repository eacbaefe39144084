#include "cpu/kernels/product.hpp"

#include <cmath>

#include "base/errors.hpp"
#include "cpu/kernels/chunk_kernel.hpp"
#include "cpu/kernels/dot_tile.hpp"
#include "cpu/kernels/matrix_tile.hpp"
namespace kiln::cpu {
namespace {

using Spec = TileKernelSpec;

/// Two multiply-adds and two loads issue each cycle, and a sum can be added to every fourth. Of equal tiles, the one
/// that draws least from the second cache is best, and a vector of B is more bytes than an element of A.
double tile_cycles(int64_t rows, int64_t vectors, const Arithmetic& arithmetic) {
  if (rows == 0 || vectors == 0) return 0;
  const auto height = static_cast<double>(rows), width = static_cast<double>(vectors);
  // Widening mostly runs beside the products. A chunk's scales are more loads, and its rows' share is the larger.
  const double widening = !arithmetic.widens_b() ? 0 : arithmetic.chunk ? 0.25 : 0.1;
  const double loads = (height + width) * (arithmetic.chunk ? 1.5 : 1), row_share = arithmetic.chunk ? 0.05 : 0.02;
  return (std::max({(height / 2 + widening) * width, loads / 2, 4.5}) + row_share * height + 0.04 * width) *
         arithmetic.step_products();
}

/// The shorter side of a tile waits in registers while the other goes by.
int operand_registers(int rows, int vectors, const Arithmetic& arithmetic) {
  // Where products take a factor from any lane, each row's next words wait too.
  const int for_lanes = machine().multiplies_by_lane ? rows : 0;
  // Codes wait packed too, beside their masks. As floats, they may be taken from two sets of lanes by turns.
  if (arithmetic.chunk)
    return vectors + std::min(rows, vectors) + (arithmetic.a == f32 && rows < vectors ? 5 : 3) +
           for_lanes * (arithmetic.a == f32 ? 2 : 1);
  if (loads_b_ahead(arithmetic)) return rows + 2;
  const int spare = arithmetic.a == s16 ? machine().dots.spare_for_s16 : arithmetic.a == s32;
  const int for_a = rows < vectors ? rows : 1, for_b = rows < vectors ? 1 : vectors;
  return for_lanes + for_a + for_b + spare;
}

}  // namespace

double Tiling::cycles() const {
  const int64_t vectors = ceil_div(columns, arithmetic.lanes()), wide_tiles = vectors / tile_vectors;
  // A matrix register takes a cycle for each row of a block.
  if (on_matrices) return static_cast<double>(round_up(rows, 8) * vectors) / MatrixTile::block_steps();
  const auto row_of_tiles = [&](int height) {
    return static_cast<double>(wide_tiles) * tile_cycles(height, tile_vectors, arithmetic) +
           tile_cycles(height, vectors % tile_vectors, arithmetic);
  };
  return static_cast<double>(tall_tiles()) * row_of_tiles(tile_rows) +
         static_cast<double>(row_tiles() - tall_tiles()) * row_of_tiles(tile_rows - 1);
}

Tiling Tiling::choose(int64_t rows, int64_t columns, bool lists, int64_t threads, const Arithmetic& arithmetic) {
  constexpr int most_listed_rows = 8;
  // Each vector is a stream from memory, and more than four lines at a time only get in each other's way. Decoding
  // to floats needs more to hide its latency. One row of bytes needs none, since its chunks overlap.
  const int most_vectors = !arithmetic.chunk                 ? std::min(8, 256 / machine().vector_bytes)
                           : arithmetic.a == s8 && rows == 1 ? static_cast<int>(cache_line / machine().vector_bytes)
                                                             : 8;
  const int registers = machine().vector_registers;
  Tiling best;
  double least = INFINITY;
  for (int vectors = 1; vectors <= std::min<int64_t>(most_vectors, ceil_div(columns, arithmetic.lanes())); ++vectors) {
    int height = lists ? most_listed_rows : registers * 3 / 4;
    while (height > 0 && height * vectors + operand_registers(height, vectors, arithmetic) > registers) --height;
    for (bool is_enough = false; !is_enough && height > 0; --height) {
      const Tiling candidate{rows, columns, static_cast<int>(ceil_div(rows, ceil_div(rows, height))), vectors,
                             arithmetic};
      const int64_t tiles = candidate.row_tiles() * candidate.column_tiles();
      is_enough = tiles >= 2 * threads || threads <= 2;
      const double idling = is_enough ? 1 : static_cast<double>(round_up(tiles, threads)) / static_cast<double>(tiles);
      if (const double cycles = candidate.cycles() * idling; cycles < least) best = candidate, least = cycles;
    }
  }
  return best;
}

Tiling Tiling::for_matrices(int64_t rows, int64_t columns, const Arithmetic& arithmetic) {
  const auto height = static_cast<int>(ceil_div(rows, ceil_div(rows, MatrixTile::most_rows())));
  return {rows, columns, height, MatrixTile::most_vectors, arithmetic, true};
}

Tiling Tiling::for_transposed(int64_t rows, int64_t columns, const ProductLayout& layout) {
  // A transpose takes twice the registers that it fills.
  const int most = layout.as_dots
                       ? DotTile::most_rows(layout.arithmetic)
                       : (machine().vector_registers - 2 * Spec::unroll) / (1 + machine().multiplies_by_lane);
  return {rows, columns, static_cast<int>(ceil_div(rows, ceil_div(rows, most))), 1, layout.arithmetic};
}

std::string Tiling::name() const {
  return text("{}tile {}x{}", on_matrices ? "matrix " : "", tile_rows, std::min(tile_columns(), columns));
}

Product::Product(const ProductLayout& stored, const Tiling& tiling, int64_t depth, const Options& options)
    : tiling_(tiling),
      depth_(depth),
      operands_(Spec::first_stream + stored.epilogue.streams.size()),
      streaming_(options.order == Order::streaming && !tiling.on_matrices),

      row_tiles_(tiling.row_tiles()),
      tall_tiles_(tiling.tall_tiles()),
      column_tiles_(tiling.column_tiles()),
      wide_tiles_(tiling.columns / tiling.tile_columns()) {
  ProductLayout layout = stored;
  if (options.widens_strips || options.copies_strips) steps_ = operand_steps(stored);
  if (options.widens_strips) {
    widening_ = widening_kernel(stored);
    depth *= stored.arithmetic.step_products();
    layout.arithmetic = stored.arithmetic.widened();
    layout.a_depth_stride /= stored.arithmetic.step_products();
    layout.use_panels(depth);
  }
  const int64_t block = layout.arithmetic.chunk ? 1
                        : tiling.on_matrices    ? MatrixTile::block_steps()
                        : layout.as_dots        ? layout.arithmetic.lanes()
                                                : Spec::unroll;
  depth_blocks_ = depth / block;
  blocks_a_row_ = ceil_div(depth_blocks_, tiling.tile_rows - (tall_tiles_ < row_tiles_));
  strip_step_ = layout.b_bytes(layout.b_vector_stride * tiling.tile_vectors);
  constexpr int64_t most_lines = 16;
  const int64_t blocks = std::max<int64_t>(layout.tap_count * depth_blocks_ * row_tiles_ * column_tiles_, 1);
  prefetch_step_ = streaming_ ? Spec::unroll * layout.b_bytes(layout.b_depth_stride)
                              : std::min(ceil_div(options.prefetch_bytes, blocks), most_lines * cache_line);
  prefetched_lines_ = ceil_div(prefetch_step_, cache_line * (streaming_ ? row_tiles_ : 1));
  if (layout.as_dots) {
    prefetch_step_ = layout.b_bytes(block);
    prefetched_lines_ = streaming_ ? DotTile::group_columns(layout.arithmetic) : 0;
  }
  if (options.prefetched_lines) prefetched_lines_ = options.prefetched_lines;
  if (options.copies_strips) plan_copies(stored, layout);
  std::vector<int64_t> repeat_prefetches = options.repeat_bytes;
  for (int64_t& bytes : repeat_prefetches) bytes = std::min(ceil_div(bytes, blocks), most_lines * cache_line);
  kernel_ = tile_kernel(
      layout,
      {.rows = tiling.tile_rows,
       .has_short = tall_tiles_ < row_tiles_,
       .wide_columns = static_cast<int>(wide_tiles_ ? tiling.tile_columns() : 0),
       .narrow_columns = static_cast<int>(tiling.columns % tiling.tile_columns()),
       .depth = layout.arithmetic.chunk || tiling.on_matrices || layout.as_dots ? depth % block : depth,
       .rows_first = options.order == Order::rows_first,
       .prefetches_strip = streaming_,
       .prefetched_lines = static_cast<int>(prefetched_lines_),
       .prefetches_streams = !options.streams_are_cached &&
                             depth * layout.tap_count * layout.arithmetic.step_products() > Spec::most_fixed_depth,
       .spreads_streams = !options.streams_are_cached && row_tiles_ >= 4 && depth > Spec::most_fixed_depth &&
                          layout.taps == ProductLayout::Taps::none && !tiling.on_matrices && !layout.as_dots &&
                          !layout.arithmetic.chunk,
       .prefetches_nearby = streaming_ && row_tiles_ == 1 && tiling.tile_rows <= 8 && !layout.as_dots,
       .repeat_prefetches = repeat_prefetches,
       .on_matrices = tiling.on_matrices,
       .prefetch_pitch = turns_.line_pitch,
       .is_brief = options.is_brief});
}

/// In a copy, a tile's columns are innermost, and the taps and the depth keep their order.
void Product::plan_copies(const ProductLayout& stored, ProductLayout& copied) {
  const int64_t width = tiling_.tile_columns();
  copied.arithmetic = stored.arithmetic.widened();
  copied.b_column_stride = 1, copied.b_vector_stride = copied.arithmetic.lanes();
  copied.b_depth_stride = width, copied.b_tap_stride = depth_ * width;
  if (stored.b_tap_stride < stored.b_depth_stride)
    copied.b_tap_stride = width, copied.b_depth_stride = stored.tap_count * width;
  const auto copy = [&](int64_t columns) -> std::shared_ptr<const LoopsRoutine> {
    if (columns == 0) return nullptr;
    ops::Step step{ops::Loops{}, {stored.tap_count, depth_, columns}};
    step.inputs = {{0, stored.arithmetic.b, 0, {stored.b_tap_stride, stored.b_depth_stride, stored.b_column_stride}}};
    step.outputs = {{1, copied.arithmetic.b, 0, {copied.b_tap_stride, copied.b_depth_stride, 1}}};
    step.formula.results = {step.formula.load(0, stored.arithmetic.b).id};
    return std::make_shared<const LoopsRoutine>(std::move(step), 1);
  };
  wide_copy_ = copy(wide_tiles_ ? width : 0), narrow_copy_ = copy(tiling_.columns % width);

  // A turn fetches some columns from end to end, or else a row of the strip for each block of the depth.
  if (stored.b_column_stride != 1) {
    prefetched_lines_ = std::min<int64_t>(ceil_div(width, row_tiles_), 16);
    prefetch_step_ = stored.b_bytes(Spec::unroll);
    const int64_t pitch = stored.b_bytes(stored.b_column_stride);
    turns_ = {ceil_div(width, prefetched_lines_), prefetched_lines_ * pitch, pitch};
  } else {
    prefetched_lines_ = ceil_div(stored.b_bytes(width), cache_line) + 1;
    prefetch_step_ = stored.b_bytes(stored.b_depth_stride);
    turns_ = {Spec::unroll, stored.tap_count * depth_blocks_ * prefetch_step_};
  }
}

void Product::run(const Addresses& addresses, const Block& block) const {
  if (steps_.empty()) return run_tiles(addresses, block);
  Addresses at = addresses;
  for (int64_t strip = block.column_tiles.first; strip < block.column_tiles.end; ++strip) {
    const Block one{block.row_tiles, {strip, strip + 1}};
    const Pointer stored = std::exchange(at[Spec::b], block.scratch);
    const int64_t arguments[] = {stored, block.scratch,
                                 ceil_div(tiling_.columns_of(one.column_tiles).size(), tiling_.arithmetic.lanes()),
                                 depth_};
    if (widening_) {
      (*widening_)(arguments);
      run_tiles(at, one);
    } else {
      (strip < wide_tiles_ ? wide_copy_ : narrow_copy_)->run_all(arguments, 0);
      const bool is_named = block.prefetch && strip + 1 == block.column_tiles.end;
      run_copied_strip(at, one, is_named ? block.prefetch : stored + strip_step_);
    }
    at[Spec::b] = stored;
    for (size_t i = 0; i < operands_; ++i) at[i] += steps_[i].vector * tiling_.tile_vectors;
  }
}

void Product::run_copied_strip(Addresses at, const Block& block, Pointer next) const {
  int64_t tile = block.row_tiles.first;
  for (int64_t turn = 0; turn < turns_.count && tile < block.row_tiles.end; ++turn, ++tile) {
    run_tiles(at, {{tile, tile + 1}, block.column_tiles, next + turn * turns_.distance});
    for (size_t i = 0; i < operands_; ++i) at[i] += steps_[i].row * tiling_.rows_of({tile, tile + 1}).size();
  }
  if (tile < block.row_tiles.end) run_tiles(at, {{tile, block.row_tiles.end}, block.column_tiles, next}, false);
}

void Product::run_tiles(const Addresses& addresses, const Block& block, bool fetches) const {
  int64_t arguments[Spec::first_address + 2 * max_operands];
  arguments[Spec::repeats] = block.repeats;
  arguments[Spec::tall_tiles] = std::clamp<int64_t>(tall_tiles_ - block.row_tiles.first, 0, block.row_tiles.size());
  arguments[Spec::short_tiles] = block.row_tiles.size() - arguments[Spec::tall_tiles];
  arguments[Spec::wide_tiles] =
      std::clamp<int64_t>(wide_tiles_ - block.column_tiles.first, 0, block.column_tiles.size());
  arguments[Spec::narrow_tiles] = block.column_tiles.size() - arguments[Spec::wide_tiles];
  arguments[Spec::depth_blocks] = depth_blocks_;
  arguments[Spec::blocks_a_row] = blocks_a_row_;
  arguments[Spec::prefetch_address] = block.prefetch;
  arguments[Spec::prefetch_step] = fetches ? block.prefetch_step.value_or(prefetch_step_) : 0;
  if (streaming_) {
    // Each row of tiles fetches its share of the next strip.
    arguments[Spec::prefetch_address] =
        block.prefetch ? block.prefetch - addresses[Spec::b] : block.column_tiles.size() * strip_step_;
    arguments[Spec::prefetch_step] =
        std::min(prefetched_lines_ * cache_line, ceil_div(prefetch_step_, block.row_tiles.size()));
  }
  for (size_t i = 0; i < operands_; ++i) {
    arguments[Spec::address(i)] = addresses[i];
    arguments[Spec::repeat_step(i)] = block.repeat_steps ? (*block.repeat_steps)[i] : 0;
  }
  (*kernel_)(arguments);
}

}  // namespace kiln::cpu
