#include "cpu/kernels/product.hpp"

#include "base/errors.hpp"

namespace kiln::cpu {
namespace {

using Spec = TileKernelSpec;

/// Two multiply-adds and two loads issue each cycle, and a sum can be added to every fourth.
double tile_cycles(int64_t rows, int64_t vectors) {
  if (rows == 0 || vectors == 0) return 0;
  const auto loads = static_cast<double>(rows + vectors);
  return std::max({static_cast<double>(rows * vectors) / 2, loads / 2, 4.5}) + 0.02 * static_cast<double>(rows) +
         0.001 * knob("VC", 60) * static_cast<double>(vectors);
}

}  // namespace

double Tiling::cycles() const {
  const int64_t vectors = ceil_div(columns, machine().lanes());
  const auto row_of_tiles = [&](int height) {
    return static_cast<double>(vectors / tile_vectors) * tile_cycles(height, tile_vectors) +
           tile_cycles(height, vectors % tile_vectors);
  };
  return static_cast<double>(tall_tiles()) * row_of_tiles(tile_rows) +
         static_cast<double>(row_tiles() - tall_tiles()) * row_of_tiles(tile_rows - 1);
}

Tiling Tiling::choose(int64_t rows, int64_t columns, bool lists) {
  constexpr int most_listed_rows = 8, most_vectors = 8;
  const int registers = machine().vector_registers;
  Tiling best;
  for (int vectors = 1; vectors <= std::min<int64_t>(most_vectors, ceil_div(columns, machine().lanes())); ++vectors) {
    int height = lists ? most_listed_rows : registers * 3 / 4;
    while (height * vectors + std::min(height, vectors) + 1 > registers) --height;
    const Tiling candidate{rows, columns, static_cast<int>(ceil_div(rows, ceil_div(rows, height))), vectors};
    if (vectors == 1 || candidate.cycles() < best.cycles()) best = candidate;
  }
  return best;
}

std::string Tiling::name() const { return text("tile {}x{}", tile_rows, std::min(tile_columns(), columns)); }

Product::Product(const ProductLayout& layout, const Tiling& tiling, int64_t depth, Order order)
    : tiling_(tiling),
      order_(order == Order::streaming && depth <= Spec::most_fixed_depth ? Order::columns_first : order),
      depth_(depth),
      row_tiles_(tiling.row_tiles()),
      tall_tiles_(tiling.tall_tiles()),
      column_tiles_(tiling.column_tiles()),
      wide_tiles_(tiling.columns / tiling.tile_columns()),
      strip_bytes_(layout.tap_count * depth * layout.b_depth_stride * float_bytes),
      taps_(layout.tap_count),
      lanes_(machine().lanes()),
      steps_(operand_steps(layout)) {
  for (const bool is_short : {false, true})
    for (const bool is_narrow : {false, true}) {
      if ((is_short && tall_tiles_ == row_tiles_) || wide_tiles_ == (is_narrow ? column_tiles_ : 0)) continue;
      const auto columns = static_cast<int>(is_narrow ? tiling.columns % tiling.tile_columns() : tiling.tile_columns());
      kernels_[is_short][is_narrow] = tile_kernel(layout, {tiling.tile_rows - is_short, columns, depth,
                                                           order_ == Order::rows_first, order_ == Order::streaming});
    }
}

void Product::move(Addresses& addresses, int64_t rows, int64_t columns) const {
  const int64_t vectors = columns >> std::countr_zero<unsigned>(lanes_);
  for (size_t i = 0; i < steps_.size(); ++i) addresses[i] += rows * steps_[i].row + vectors * steps_[i].vector;
}

void Product::run(const Addresses& addresses, const Block& block) const {
  int64_t arguments[Spec::first_address + 2 * max_operands];
  arguments[Spec::depth_blocks] = depth_ / Spec::unroll;
  const int64_t tall = std::clamp<int64_t>(tall_tiles_ - block.row_tiles.first, 0, block.row_tiles.size());
  const int64_t wide = std::clamp<int64_t>(wide_tiles_ - block.column_tiles.first, 0, block.column_tiles.size());
  const int64_t heights[] = {tall, block.row_tiles.size() - tall}, widths[] = {wide, block.column_tiles.size() - wide};

  const auto call = [&](bool is_short, bool is_narrow, int64_t column_tile, int64_t outer, int64_t inner) {
    const int64_t row = is_short ? tall * tiling_.tile_rows : 0, vector = column_tile * tiling_.tile_vectors;
    for (size_t i = 0; i < steps_.size(); ++i) {
      arguments[Spec::address(i)] = addresses[i] + row * steps_[i].row + vector * steps_[i].vector;
      arguments[Spec::outer_step(i)] = order_ == Order::rows_first ? steps_[i].row * (tiling_.tile_rows - is_short)
                                       : block.repeat_steps        ? (*block.repeat_steps)[i]
                                                                   : steps_[i].vector * tiling_.tile_vectors;
    }
    arguments[Spec::outer_count] = outer;
    arguments[Spec::inner_count] = inner;
    (*kernels_[is_short][is_narrow])(arguments);
  };

  if (order_ == Order::rows_first) {
    for (const bool is_short : {false, true})
      for (const bool is_narrow : {false, true})
        if (heights[is_short] && widths[is_narrow])
          call(is_short, is_narrow, is_narrow ? wide : 0, heights[is_short], widths[is_narrow]);
    return;
  }

  // Each row of tiles fetches its share of the next strip, a line at most for each block of the depth.
  const int64_t blocks_a_tile = taps_ * (depth_ / Spec::unroll);
  if (order_ == Order::streaming)
    arguments[Spec::prefetch_step] =
        std::min(cache_line, ceil_div(strip_bytes_, blocks_a_tile * block.row_tiles.size()));
  for (int64_t tile = 0; tile < block.column_tiles.size(); ++tile)
    for (const bool is_short : {false, true}) {
      if (!heights[is_short]) continue;
      if (order_ == Order::streaming) {
        const bool jumps = block.next_b && tile + 1 == block.column_tiles.size();
        const Pointer next =
            jumps ? block.next_b : addresses[Spec::b] + (tile + 1) * tiling_.tile_vectors * steps_[Spec::b].vector;
        arguments[Spec::prefetch_address] =
            next + (is_short ? tall * blocks_a_tile * arguments[Spec::prefetch_step] : 0);
      }
      call(is_short, tile >= wide, tile, block.repeats, heights[is_short]);
    }
}

}  // namespace kiln::cpu
