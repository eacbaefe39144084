#include <cmath>

#include "gpu/kernels/exchange.hpp"
#include "gpu/tensor_cores/contraction.hpp"
#include "gpu/tensor_cores/epilogue.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

struct Strategy {
  int rows, columns, row_warps, column_warps;
  int depth = 0, stages = 0;
  int64_t parts = 1, part_depth = 0;

  int threads() const { return row_warps * column_warps * warp; }
  int sums() const { return rows * columns / threads(); }
  SharedTile a(const Contraction& problem, int bytes) const {
    return {rows, depth, bytes, problem.a_layout.is_along_depth};
  }
  SharedTile b(const Contraction& problem, int bytes) const {
    return {columns, depth, bytes, problem.b_layout.is_along_depth};
  }
  int shared_bytes(const Contraction& problem, int bytes) const {
    return std::max(stages * (a(problem, bytes).bytes() + b(problem, bytes).bytes()),
                    row_warps * column_warps * staging_bytes);
  }
};

void write(Routine& routine, const Driver& driver, const Contraction& problem, const TensorTypes& types,
           const Strategy& s) {
  const int64_t row_tiles = ceil_div(problem.rows, s.rows), column_tiles = ceil_div(problem.columns, s.columns);
  const SharedTile a_tile = s.a(problem, types.bytes), b_tile = s.b(problem, types.bytes);
  Writer w(driver, problem.original, "contract_mma", s.threads());
  w.resident_blocks = s.sums() <= (types.sums_roughly() ? 32 : 64) ? std::max(384 / s.threads(), 2) : 1;
  const Code shared = begin_dynamic_memory(w, s.shared_bytes(problem, types.bytes));
  const TilePlace place(w, "BLOCK", problem.batch, s.parts, row_tiles, column_tiles);
  problem.skip_if_empty(w, place.which, "return");
  const Code first_row = w.product(place.row_tile, s.rows), first_column = w.product(place.column_tile, s.columns);
  const Code first = w.product(place.part, w.size(s.part_depth));
  const Code end = w.index("lesser({} + {}, {})", first, w.size(s.part_depth), w.size(problem.depth));
  const Code warp_row = w.index("THREAD / {} * {}", warp * s.column_warps, s.rows / s.row_warps),
             warp_column = w.index("THREAD / {} % {} * {}", warp, s.column_warps, s.columns / s.column_warps);
  const WarpTile own{s.rows / s.row_warps / 16,
                     16,
                     s.columns / s.column_warps,
                     place.which,
                     w.sum(first_row, warp_row),
                     w.sum(first_column, warp_column),
                     s.parts,
                     place.part};

  const Matrix a = problem.a(w, place.which, first_row), b = problem.b(w, place.which, first_column);
  const auto stage_at = [&](const Code& stage) {
    return w.variable("uint", text("{} + {} * {}", shared, stage, a_tile.bytes() + b_tile.bytes()));
  };
  const auto start_copies = [&](const Code& stage, const Code& depth) {
    {
      const Writer::Scope remains = w.block("if ({} < {})", depth, end);
      const Code address = stage_at(stage);
      a_tile.fill(w, address, a, depth, end);
      b_tile.fill(w, text("{} + {}", address, a_tile.bytes()), b, depth, end);
    }
    commit_copies(w);
  };

  {
    const Writer::Scope first_stages = w.block("for (int stage = 0; stage < {}; ++stage)", s.stages - 1);
    start_copies("stage", w.index("{} + stage * {}", first, s.depth));
  }
  prefetch_inputs(w, problem, own);
  const Code sums = w.array(type_name(types.sum), own.sums(), "0"), stage = w.variable("int", "0");
  {
    w.line("#pragma unroll 1");
    const Writer::Scope slices = w.block("for (Index depth = {}; depth < {}; depth += {})", first, end, s.depth);
    // Once this stage has come and all have left the one before, that one is filled again.
    await_copies(w, s.stages - 2);
    w.line("SYNC();");
    start_copies(text("({0} ? {0} - 1 : {1})", stage, s.stages - 1), w.sum("depth", (s.stages - 1) * int64_t{s.depth}));
    const Code address = stage_at(stage), own_sums = types.sums_roughly() ? w.array("float", own.sums(), "0") : sums;
    for (int k = 0; k < s.depth; k += types.depth()) {
      Codes bands;
      for (int band = 0; band < own.bands; ++band)
        bands.push_back(a_tile.fragment(w, address, w.sum(warp_row, band * 16), k));
      for (int column = 0; column < own.columns; column += 16) {
        const Code pair = b_tile.fragment(w, text("{} + {}", address, a_tile.bytes()), w.sum(warp_column, column), k);
        for (int band = 0; band < own.bands; ++band)
          multiply_fragments(w, types, own_sums, (band * own.columns + column) / 2, bands[band], pair);
      }
    }
    if (types.sums_roughly()) {
      const Writer::Scope each = w.unrolled("i", own.sums());
      w.line("{}[i] += {}[i];", sums, own_sums);
    }
    w.line("{0} = {0} == {1} ? 0 : {0} + 1;", stage, s.stages - 1);
  }
  w.line("SYNC();");
  write_warp_tile(w, problem, own, sums, w.let("auto", "(uint*)(dynamic + THREAD / {} * {})", warp, staging_bytes));
  problem.sort_rows(routine, driver);
  routine.launches.push_back(w.finish(problem.batch * s.parts * row_tiles * column_tiles));
  problem.finish_parts(routine, driver, s.parts);
}

double cycles_of(const Capabilities& device, const Contraction& problem, const TensorTypes& types, const Strategy& s) {
  const int64_t blocks =
      problem.batch * s.parts * ceil_div(problem.rows, s.rows) * ceil_div(problem.columns, s.columns);
  const auto in_turn = static_cast<double>(ceil_div(blocks, device.units));
  const double together =
      std::min({in_turn, std::floor(65536.0 / (s.threads() * (s.sums() + 64))),
                std::floor(static_cast<double>(device.local_bytes) / s.shared_bytes(problem, types.bytes))});
  const double bytes = s.depth * types.bytes, slices = static_cast<double>(ceil_div(s.part_depth, s.depth));
  const double copies =
      1.0 * s.depth * (1.0 * s.rows / problem.a_layout.width + 1.0 * s.columns / problem.b_layout.width);
  // For a slice: the tensor cores, shared memory, the cache, and the instructions that start the copies.
  const double busy =
      std::max({s.rows * s.columns * bytes / 2600,
                (s.rows * (s.column_warps + 1) + s.columns * (s.row_warps + 1)) * bytes / 128,
                (std::min<double>(s.rows, static_cast<double>(problem.rows)) + s.columns) * bytes / 36}) +
      // With few warps, their instructions wait for each other.
      copies * (problem.geometry ? 14 : 6) / 128 * std::max(384 / (together * s.threads()), 1.0);
  const double waiting = std::max(1300.0 / (s.stages - 1), 100 + bytes * (0.5 + s.sums() / 16.0));
  const double finishing = s.sums() * epilogue_cycles(problem, s.parts);
  const double cycles =
      std::max(in_turn * (slices * busy + finishing * s.threads() / 128),
               std::ceil(in_turn / together) * (slices * std::max(busy, waiting) + 2 * finishing + 1500));
  return problem.with_memory_cycles(device, cycles, s.parts) * (s.sums() > 64 && problem.geometry ? 1.25 : 1.05);
}

}  // namespace

void add_warp_contractions(Candidates& candidates, const Driver& driver, const SharedContraction& problem,
                           const TensorTypes& types) {
  for (const Matrix* side : {&problem->a_layout, &problem->b_layout})
    if (side->width * types.bytes < 4 ||
        (!side->is_along_depth && (!types.can_transpose() || (problem->geometry && !problem->sums_positions))))
      return;
  // A run of rows must not cross from one matrix into the next.
  const int64_t matrix_rows = problem->step.extents[problem->row_axes.back()];
  if (!problem->a_layout.is_along_depth && !problem->sums_positions && matrix_rows != problem->rows &&
      matrix_rows % problem->a_layout.width != 0)
    return;

  for (Strategy s : {Strategy{128, 256, 2, 4},
                     {128, 128, 2, 2},
                     {128, 128, 2, 4},
                     {256, 64, 4, 1},
                     {128, 64, 4, 1},
                     {128, 64, 2, 2},
                     {64, 128, 2, 2},
                     {64, 64, 2, 2},
                     {128, 32, 4, 1},
                     {128, 16, 4, 1},
                     {64, 32, 4, 1},
                     {32, 64, 1, 4},
                     {32, 32, 2, 2},
                     {16, 128, 1, 4},
                     {16, 64, 1, 4},
                     {16, 32, 1, 2},
                     {16, 16, 1, 1}})
    for (const int bytes : {64, 128, 256})
      for (const int stages : {2, 3, 4, 6}) {
        s.depth = bytes / types.bytes, s.stages = stages;
        const int copies =
            s.depth * (s.rows / problem->a_layout.width + s.columns / problem->b_layout.width) / s.threads();
        if (s.shared_bytes(*problem, types.bytes) > driver.capabilities.local_bytes || copies > 32 ||
            (types.sums_roughly() && (s.sums() > 64 || bytes > 128)))
          continue;
        for (const auto& [parts, part_depth] : problem->depth_splits(problem->depth, s.depth)) {
          s.parts = parts, s.part_depth = part_depth;
          if ((stages - 2) * int64_t{s.depth} >= part_depth) continue;
          candidates.push_back(
              {text("mma tile={}x{}x{} warps={}x{} stages={} split={}", s.rows, s.columns, s.depth, s.row_warps,
                    s.column_warps, s.stages, s.parts),
               cycles_of(driver.capabilities, *problem, types, s),
               [&driver, problem, types, s](Routine& routine) { write(routine, driver, *problem, types, s); }});
        }
      }
}

}  // namespace kiln::gpu
