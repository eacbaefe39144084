// Each block stays on its multiprocessor and takes tile after tile. One thread keeps the copy engine filling a ring of
// stages. Groups of warps multiply: together on parts of a tile, or two in turns on tiles of their own, so that one's
// epilogue runs beside the other's products. The blocks of a cluster take neighbouring rows, and each loads half of B.
#include <cmath>

#include "gpu/tensor_cores/contraction.hpp"
#include "gpu/tensor_cores/epilogue.hpp"
#include "gpu/tensor_cores/hopper_epilogue.hpp"
#include "gpu/tensor_cores/hopper_sides.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

enum class Teamwork : uint8_t { alone, together, in_turns, three_together };

/// For 16 stages, and then one for each warp.
constexpr int barrier_bytes = 16 * 16 + 12 * 8;

struct Strategy {
  Teamwork teamwork;
  int bands, columns;  ///< What a group sums: bands of 64 rows.
  int cluster = 1, stages = 0;
  int copied_bytes = 0;  ///< For each warp, if the engine serves the epilogue.
  int64_t parts = 1, part_slices = 0;

  int groups() const { return teamwork == Teamwork::alone ? 1 : teamwork == Teamwork::three_together ? 3 : 2; }
  int sharing_groups() const { return teamwork == Teamwork::in_turns ? 1 : groups(); }
  int rows() const { return 64 * bands * sharing_groups(); }
  int stage_bytes() const { return (rows() + columns) * panel_bytes; }
  int warp_bytes() const { return copied_bytes ? copied_bytes : staging_bytes; }
  int other_bytes() const { return 4 * groups() * warp_bytes() + barrier_bytes; }
};

class HopperWriter {
 public:
  HopperWriter(const Driver& driver, const Contraction& problem, const TensorTypes& types, const Strategy& strategy)
      : problem_(problem),
        types_(types),
        s_(strategy),
        sides_(problem, types),
        row_tiles_(ceil_div(problem.rows, int64_t{s_.rows()} * s_.cluster)),
        column_tiles_(ceil_div(problem.columns, s_.columns)),
        tiles_(problem.batch * s_.parts * row_tiles_ * column_tiles_),
        clusters_(std::min<int64_t>(tiles_, driver.capabilities.units / s_.cluster)),
        w_(driver, problem.original, "contract_wgmma", (1 + s_.groups()) * warp_group) {
    w_.cluster = s_.cluster;
  }

  Launch write() {
    shared_ = begin_dynamic_memory(w_, s_.stages * s_.stage_bytes() + s_.other_bytes());
    barriers_ = w_.let("uint", "{} + {}", shared_, w_.dynamic_bytes - barrier_bytes);
    const Ring ring(w_, barriers_, s_.stages, 4 * s_.sharing_groups());
    if (s_.copied_bytes) w_.line("if (THREAD < 12) set_up_barrier({} + 256 + 8 * THREAD, 1);", barriers_);
    if (!problem_.bundles) prefetch_b();
    specialize_warps(
        w_, s_.groups() > 1 && s_.bands * s_.columns >= (types_.sums_roughly() ? 64 : 128), [&] { produce(ring); },
        [&](const Code& consumer) { consume(ring, consumer); });
    return w_.finish(clusters_ * s_.cluster);
  }

 private:
  struct Work {
    Code which, part, first_row, first_column, first_slice, end_slice;
  };

  Writer::Scope each_tile() {
    return w_.block("for (Index tile = BLOCK / {}; tile < {}; tile += {})", s_.cluster, w_.size(tiles_),
                    w_.size(clusters_));
  }

  Work work(const Code& tile) {
    const TilePlace place(w_, tile, problem_.batch, s_.parts, row_tiles_, column_tiles_);
    problem_.skip_if_empty(w_, place.which, "continue");
    const Code first = w_.product(place.part, w_.size(s_.part_slices));
    return {place.which,
            place.part,
            w_.index("({0} * {1} + BLOCK % {1}) * {2}", place.row_tile, s_.cluster, s_.rows()),
            w_.product(place.column_tile, s_.columns),
            first,
            w_.index("lesser({} + {}, {})", first, w_.size(s_.part_slices), w_.size(sides_.slices))};
  }

  Code stage_of(const Ring& ring) {
    return w_.variable("uint", text("{} + {} * {}", shared_, ring.stage(), s_.stage_bytes()));
  }

  /// Where this block's share of B starts in a tile, and its panels.
  std::pair<Code, std::vector<Box>> share_of_b(const Work& tile, const Code& slice) {
    const int share = s_.columns / s_.cluster;
    const Code own = w_.index("BLOCK % {} * {}", s_.cluster, share);
    return {own, sides_.b(w_, share, tile.which, w_.sum(tile.first_column, own), slice)};
  }

  /// B is mostly weights, which come from memory while the kernel ahead ends.
  void prefetch_b() {
    const Writer::Scope one = w_.block("if (THREAD == 32)");
    const Work tile = work(w_.index("BLOCK / {}", s_.cluster));
    const Writer::Scope slices = w_.block("for (Index slice = {0}; slice < lesser({0} + {1}, {2}); ++slice)",
                                          tile.first_slice, s_.stages, tile.end_slice);
    for (const Box& box : share_of_b(tile, "slice").second) box.prefetch(w_);
  }

  void produce(const Ring& ring) {
    const Writer::Scope tiles = each_tile();
    const Work tile = work("tile");
    const Writer::Scope slices = each_slice(tile);
    // A few rows leave the rest of A's stage as it is, since nobody looks at their products.
    const auto rows =
        static_cast<int>(std::min<int64_t>(s_.rows(), round_up(problem_.rows, sides_.is_a_turned ? 64 : 16)));
    const std::vector<Box> of_a = sides_.a(w_, rows, tile.which, tile.first_row, "slice");
    const auto [own, of_b] = share_of_b(tile, "slice");
    const Code barrier = ring.begin_filling((rows + s_.columns) * panel_bytes), stage = stage_of(ring);
    for (size_t i = 0; i < of_a.size(); ++i) of_a[i].load(w_, text("{} + {}", stage, i * 64 * panel_bytes), barrier);
    for (size_t i = 0; i < of_b.size(); ++i)
      of_b[i].load(w_, text("{} + ({} + {}) * {}", stage, s_.rows() + i * 64, own, panel_bytes), barrier,
                   s_.cluster > 1 ? (1 << s_.cluster) - 1 : 0);
    ring.advance();
  }

  void consume(const Ring& ring, const Code& consumer) {
    const bool in_turns = s_.teamwork == Teamwork::in_turns;
    const Code own_rows = s_.sharing_groups() > 1 ? w_.product(consumer, 64 * int64_t{s_.bands}) : "0";
    const Code own_bytes = w_.let("int", "{} + (THREAD / 32 - 4) * {}", s_.stages * s_.stage_bytes(), s_.warp_bytes());
    const Code turn = w_.variable("int", "1");
    const Code sums = w_.array(type_name(types_.sum), s_.bands * s_.columns / 2, "0");
    std::optional<CopiedEpilogue> copied;
    if (s_.copied_bytes)
      copied.emplace(w_, problem_, w_.let("uint", "{} + {}", shared_, own_bytes),
                     w_.let("uint", "{} + 256 + (THREAD / 32 - 4) * 8", barriers_));
    if (in_turns) begin_turns(w_, consumer);
    {
      const Writer::Scope tiles = each_tile();
      const Work tile = work("tile");
      if (in_turns) {
        const Writer::Scope not_ours = w_.block("if (({} ^= 1) != {})", turn, consumer);
        ring.skip(text("{} - {}", tile.end_slice, tile.first_slice));
        w_.line("continue;");
      }
      const WarpTile own{s_.bands,
                         64,
                         s_.columns,
                         tile.which,
                         w_.index("{} + {} + THREAD / 32 % 4 * 16", tile.first_row, own_rows),
                         tile.first_column,
                         s_.parts,
                         tile.part};
      prefetch_inputs(w_, problem_, own, copied ? copied->input() : nullptr);
      if (copied) copied->start_input(own);
      if (in_turns) await_turn(w_, consumer);
      if (types_.sums_roughly())
        sum_each_slice_apart(ring, tile, own_rows, sums);
      else
        sum_slices(ring, tile, own_rows, sums, consumer);
      if (copied)
        copied->write(own, sums);
      else
        write_warp_tile(w_, problem_, own, sums, w_.let("auto", "(uint*)(dynamic + {})", own_bytes));
    }
    if (copied) copied->await_stores(0);
  }

  Writer::Scope each_slice(const Work& tile) {
    w_.line("#pragma unroll 1");
    return w_.block("for (Index slice = {}; slice < {}; ++slice)", tile.first_slice, tile.end_slice);
  }

  void sum_slices(const Ring& ring, const Work& tile, const Code& own_rows, const Code& sums, const Code& consumer) {
    {
      const Writer::Scope slices = each_slice(tile);
      multiply_stage(ring, own_rows, sums, text("slice > {}", tile.first_slice));
      // The products of the stage before have now ended.
      await_products(w_, 1);
      {
        const Writer::Scope after_first = w_.block("if (slice > {})", tile.first_slice);
        ring.release(1);
      }
      ring.advance();
    }
    if (s_.teamwork == Teamwork::in_turns) pass_turn(w_, consumer);
    await_products(w_, 0);
    pin(w_, sums, s_.bands * s_.columns / 2, types_.sum);
    ring.release(1);
  }

  /// While one group adds a slice's sums to its totals, the other's products run.
  void sum_each_slice_apart(const Ring& ring, const Work& tile, const Code& own_rows, const Code& totals) {
    const int count = s_.bands * s_.columns / 2;
    const Code sums = w_.array("float", count, "0");
    w_.line("for (float& total : {}) total = 0;", totals);
    const Writer::Scope slices = each_slice(tile);
    pin(w_, sums, count, f32);
    multiply_stage(ring, own_rows, sums, "0");
    await_products(w_, 0);
    pin(w_, sums, count, f32);
    ring.release();
    ring.advance();
    const Writer::Scope each = w_.unrolled("i", count);
    w_.line("{}[i] += {}[i];", totals, sums);
  }

  void multiply_stage(const Ring& ring, const Code& own_rows, const Code& sums, const Code& adds) {
    ring.await_full();
    const Code stage = stage_of(ring);
    const GroupProduct product{types_, s_.columns, sides_.is_a_turned, sides_.is_b_turned};
    const Panels b{text("{} + {}", stage, s_.rows() * panel_bytes), !sides_.is_b_turned, 64 * panel_bytes};
    begin_products(w_);
    for (int bytes = 0; bytes < panel_bytes; bytes += instruction_bytes)
      for (int band = 0; band < s_.bands; ++band) {
        const Panels a{text("{} + ({} + {}) * {}", stage, own_rows, band * 64, panel_bytes), !sides_.is_a_turned,
                       64 * panel_bytes};
        product.start(w_, sums, band * s_.columns / 2, a.descriptor(bytes, types_.bytes),
                      b.descriptor(bytes, types_.bytes), bytes ? "1" : adds);
      }
    commit_products(w_);
  }

  const Contraction& problem_;
  const TensorTypes& types_;
  const Strategy& s_;
  const Sides sides_;
  const int64_t row_tiles_, column_tiles_, tiles_, clusters_;
  Writer w_;
  Code shared_, barriers_;
};

double cycles_of(const Capabilities& device, const Contraction& problem, const TensorTypes& types, const Strategy& s) {
  const int64_t tiles = problem.batch * s.parts * ceil_div(problem.rows, int64_t{s.rows()} * s.cluster) *
                        ceil_div(problem.columns, s.columns);
  const auto waves = static_cast<double>(ceil_div(tiles, device.units / s.cluster));
  const double crowding = std::min(static_cast<double>(tiles) * s.cluster / device.units, 1.0);
  // For a slice: the tensor cores, their reads of shared memory beside the engine's writes, and the cache.
  const double loaded =
      (std::min<double>(s.rows(), static_cast<double>(problem.rows)) + 1.0 * s.columns / s.cluster) * panel_bytes;
  const double reads = s.rows() / 64.0 * (64 + s.columns) + (s.rows() + s.columns) / 2.0;
  // One chain of dependent instructions leaves gaps, and so does one group.
  const double products = s.rows() * s.columns / 32.0 + (s.rows() == 64 || types.sums_roughly() ? 150
                                                         : s.sharing_groups() > 1               ? 0
                                                                                                : 30);
  // The engine is slow at windows that skip positions.
  const double gathering = problem.geometry && problem.geometry->strides.back() > 1 ? 5.0 * s.rows() : 0;
  const double slice =
      std::max({products + 0.08 * reads, gathering, reads, loaded / std::min(72.0, 54 / crowding), 1200.0 / s.stages});
  const double main_loop = slice * static_cast<double>(s.part_slices);
  const double issued = s.bands * s.columns / 2.0 *
                        (s.copied_bytes ? CopiedEpilogue::cycles(problem) : epilogue_cycles(problem, s.parts));
  const double cycles = s.teamwork == Teamwork::in_turns
                            ? waves * std::max(main_loop + 100, (main_loop + 2 * issued + 600) / 2) + 1.5 * issued + 650
                            : waves * (main_loop + (1 + 0.7 * s.groups()) * issued + 700);
  // The most sums leave few registers for an epilogue's inputs, and a width between panels writes parts of lines.
  const bool is_cramped = s.copied_bytes ? s.stages < 4 : s.bands * s.columns > 192 && problem.step.inputs.size() > 2;
  const double ragged = s.columns > 64 && s.columns % 64 != 0 ? 0.8 * waves * issued : 0;
  // Blocks in a cluster wait for each other, which pays where B comes from memory.
  const ops::Source& b = problem.step.sources[1];
  const double coupling = s.cluster == 1                            ? 1
                          : problem.geometry                        ? 1.25
                          : distinct_bytes(b, b.shape) > (24 << 20) ? 0.97
                                                                    : 1.03;
  return (problem.with_memory_cycles(device, cycles + 1800, s.parts) + ragged) * (is_cramped ? 1.06 : 1) * coupling +
         (s.cluster > 1 ? 600 : 0);
}

}  // namespace

void add_hopper_contractions(Candidates& candidates, const Driver& driver, const SharedContraction& problem,
                             const TensorTypes& types) {
  const Capabilities& device = driver.capabilities;
  const Sides sides(*problem, types);
  if (device.architecture != 90 || !sides.are_reachable()) return;
  const auto add = [&](Strategy s) {
    s.stages = static_cast<int>(std::min<int64_t>((device.local_bytes - s.other_bytes()) / s.stage_bytes(), 16));
    const int64_t tiles = problem->batch * ceil_div(problem->rows, s.rows()) * ceil_div(problem->columns, s.columns);
    for (const auto& [parts, part_slices] : problem->depth_splits(sides.slices, 1, device.units / tiles)) {
      if (s.stages < 2 || (s.copied_bytes && parts > 1)) break;
      s.parts = parts, s.part_slices = part_slices;
      constexpr std::string_view names[] = {"alone", "together", "turns", "together"};
      candidates.push_back(
          {text("wgmma tile={}x{} {} {} stages={} cluster={} split={}", s.rows(), s.columns,
                names[static_cast<int>(s.teamwork)], s.copied_bytes ? "copied" : "stored", s.stages, s.cluster, parts),
           cycles_of(device, *problem, types, s), [&driver, problem, types, s](Routine& routine) {
             problem->sort_rows(routine, driver, true);
             routine.launches.push_back(HopperWriter(driver, *problem, types, s).write());
             problem->finish_parts(routine, driver, s.parts);
           }});
    }
  };
  for (const Teamwork teamwork : {Teamwork::alone, Teamwork::together, Teamwork::in_turns, Teamwork::three_together})
    for (const int bands : {1, 2})
      for (int columns = 32; columns <= 256; columns += 32)
        for (const int cluster : {1, 2}) {
          Strategy s{teamwork, bands, columns, cluster};
          // What the registers hold. Rough sums need twice as many, and another group's products to run beside them.
          const int most_columns = (types.sums_roughly() ? std::array{128, 192, 0, 128}
                                                         : std::array{128, 256, 256, 192})[static_cast<int>(teamwork)];
          constexpr int most_box_rows = 256;
          if (bands * columns > most_columns || s.rows() > most_box_rows || columns >= problem->columns + 64 ||
              (sides.is_b_turned && columns / cluster % 64 != 0) || (cluster > 1 && problem->rows <= s.rows()))
            continue;
          add(s);
          s.copied_bytes = CopiedEpilogue::bytes(*problem, bands, columns);
          if (s.copied_bytes) add(s);
        }
}

}  // namespace kiln::gpu
