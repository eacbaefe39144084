#include "gpu/kernels/contraction.hpp"

#include <cmath>

#include "gpu/kernels/contraction_problem.hpp"

namespace kiln::gpu {
namespace {

/// Floats are summed in blocks of this depth, so that a long sum doesn't drift.
constexpr int64_t block_depth = 1024;

struct Strategy {
  Tile tile;
  int64_t parts, part_depth;
  bool through_image;
};

void write_contraction(Routine& routine, const Driver& driver, const Contraction& problem, const Strategy& strategy) {
  const Tile& tile = strategy.tile;
  const DType type = problem.step.sum_type();
  const int count = tile.thread_rows * tile.thread_columns;
  const int64_t row_tiles = ceil_div(problem.rows, tile.rows), column_tiles = ceil_div(problem.columns, tile.columns);
  Writer w(driver, problem.original, "contract", tile.threads());
  w.resident_blocks = std::max((count * size_of(type) <= 256 ? 384 : 256) / tile.threads(), 1);
  const TilePlace place(w, "BLOCK", problem.batch, strategy.parts, row_tiles, column_tiles);
  problem.skip_if_empty(w, place.which, "return");
  const Code first_row = w.product(place.row_tile, tile.rows),
             first_column = w.product(place.column_tile, tile.columns);
  const Code first = w.product(place.part, w.size(strategy.part_depth));
  const Code end = w.index("lesser({} + {}, {})", first, w.size(strategy.part_depth), w.size(problem.depth));

  TileProduct product(w, tile, type, false);
  const Code sums = w.array(is_float(type) ? type_name(type) : "uint", count, "0");
  Matrix b = problem.b(w, place.which, first_column);
  b.operand.through_image = strategy.through_image;
  const Matrix a = problem.a(w, place.which, first_row);
  if (type != f32 || strategy.part_depth <= block_depth) {
    product.add(sums, a, b, first, end);
  } else {
    // Being volatile, the totals stay out of the registers.
    const Code totals = w.array("volatile float", count, "0");
    product.add(sums, a, b, first, end, [&](const Code& depth) {
      const Writer::Scope block_ends =
          w.block("if ((uint)({} - {}) % {} == {})", depth, first, block_depth, block_depth - tile.depth);
      const Writer::Scope each = w.unrolled("i", count);
      w.line("{1}[i] += {0}[i], {0}[i] = 0;", sums, totals);
    });
    const Writer::Scope each = w.unrolled("i", count);
    w.line("{}[i] += {}[i];", sums, totals);
  }

  const int run = product.run_of(tile.thread_columns);
  std::vector<Results> results;
  for (int i = 0; i < tile.thread_rows; ++i) {
    for (int j = 0; j < tile.thread_columns; j += run) {
      Codes values;
      for (int lane = 0; lane < run; ++lane) values.push_back(text("{}[{}]", sums, i * tile.thread_columns + j + lane));
      problem.add_results(w, results, place.which, w.sum(first_row, product.row(i)),
                          w.sum(first_column, product.column(j)), values);
    }
    if ((i + 1) * tile.thread_columns % 16 == 0 || i + 1 == tile.thread_rows)
      problem.write(w, std::exchange(results, {}), strategy.parts, place.part);
  }
  problem.sort_rows(routine, driver);
  routine.launches.push_back(w.finish(problem.batch * strategy.parts * row_tiles * column_tiles));
  problem.finish_parts(routine, driver, strategy.parts);
}

/// In cycles of a unit that does 128 multiplications in each.
double cost_of(const Capabilities& device, const Contraction& problem, const Strategy& strategy) {
  const Tile& tile = strategy.tile;
  const int64_t blocks =
      problem.batch * strategy.parts * ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns);
  const double held = tile.thread_rows * tile.thread_columns, threads = tile.threads();
  const auto staging = [&](const Matrix& side, int lines) {
    const int width = std::min({side.width, 4, std::max(lines * tile.depth / tile.threads(), 1)});
    return lines * (2 + (problem.geometry ? 24.0 : 8.0) / width);
  };
  // For one step of depth: instructions issued, words read from local memory, and bytes from the cache.
  const double issued = (threads * (held + (tile.thread_rows + tile.thread_columns) / 3.0 + 20.0 / tile.depth) +
                         staging(problem.a_layout, tile.rows) + staging(problem.b_layout, tile.columns)) /
                        128;
  const double read = threads * (tile.thread_rows + tile.thread_columns) / 64;
  const double fetched =
      (tile.rows * size_of(problem.a_layout.operand.dtype) + tile.columns * size_of(problem.b_layout.operand.dtype)) /
      20.0;
  const double together = std::max(std::floor(65536 / (threads * std::min(2 * held + 36, 255.0))), 1.0);
  const auto in_turn = static_cast<double>(ceil_div(blocks, device.units));
  const auto depth = static_cast<double>(round_up(strategy.part_depth, tile.depth));
  // A slice takes a trip to memory at least, and a unit needs many threads to issue in every cycle.
  const double busy = (std::max({issued, read, fetched}) + 0.5 * std::min(issued, read)) *
                      (1 + 96 / (threads * std::min(together, in_turn)));
  const double cycles = std::max(in_turn * busy, std::ceil(in_turn / together) * 900 / tile.depth) * (depth + 24);
  return problem.with_memory_cycles(device, cycles, strategy.parts) * (strategy.through_image ? 1.01 : 1);
}

}  // namespace

Candidates contraction_candidates(const Driver& driver, const ops::Step& step) {
  const Capabilities& device = driver.capabilities;
  const auto problem = std::make_shared<const Contraction>(step);
  const ops::Source& weights = step.sources[1];
  const bool has_image =
      weights.packed && problem->b_layout.width * size_of(weights.dtype) == widest_access &&
      reach_of(weights.shape, weights.strides).size() * size_of(weights.dtype) + 16 <= device.image_bytes;
  const int word = size_of(step.sum_type());
  Candidates candidates;
  for (Tile tile :
       {Tile{128, 128, 0, 8, 8}, {128, 128, 0, 16, 8}, {128, 128, 0, 8, 16}, {256, 128, 0, 16, 8}, {128, 256, 0, 8, 16},
        {128, 64, 0, 8, 8},      {64, 128, 0, 8, 8},   {128, 64, 0, 8, 4},   {64, 64, 0, 8, 4},    {64, 64, 0, 4, 4},
        {128, 32, 0, 8, 4},      {32, 128, 0, 4, 8},   {32, 32, 0, 4, 4},    {128, 16, 0, 4, 4},   {16, 128, 0, 4, 4},
        {16, 64, 0, 4, 2},       {16, 16, 0, 2, 2},    {8, 8, 0, 1, 1},      {4, 128, 0, 4, 1},    {128, 4, 0, 1, 4},
        {4, 4, 0, 4, 4}})
    for (tile.depth = 8; tile.depth <= 32; tile.depth *= 2) {
      const int held = tile.thread_rows * tile.thread_columns * word, staged = (tile.rows + tile.columns) * tile.depth;
      if (tile.threads() > device.max_threads || held > (device.is_cpu ? 128 : 512) ||
          staged > (tile.threads() == 1 ? 64
                    : device.is_cpu     ? 16
                                        : 36) *
                       tile.threads() ||
          tile.local_elements() * word > std::min<int64_t>(device.local_bytes, 48 << 10))
        continue;
      if (tile.threads() == 1 && device.max_threads >= 64) continue;
      for (const auto& [parts, part_depth] : problem->depth_splits(problem->depth, 32)) {
        for (const bool through_image : {false, true}) {
          if (through_image && !has_image) continue;
          const Strategy strategy{tile, parts, part_depth, through_image};
          candidates.push_back({text("tile={}x{}x{} thread={}x{} split={}{}", tile.rows, tile.columns, tile.depth,
                                     tile.thread_rows, tile.thread_columns, parts, through_image ? " image" : ""),
                                cost_of(device, *problem, strategy), [&driver, problem, strategy](Routine& routine) {
                                  write_contraction(routine, driver, *problem, strategy);
                                }});
        }
      }
    }
  return candidates;
}

}  // namespace kiln::gpu
