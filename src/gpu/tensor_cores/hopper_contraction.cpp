// Each block stays on its multiprocessor and takes tile after tile. One thread keeps the copy engine filling a ring of
// stages. Two groups of warps multiply: together on halves of a tile, or in turns on tiles of their own, so that one's
// epilogue runs beside the other's products. The blocks of a cluster take neighbouring rows, and each loads half of B.
#include <cmath>

#include "gpu/tensor_cores/contraction.hpp"
#include "gpu/tensor_cores/epilogue.hpp"
#include "gpu/tensor_cores/hopper.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

enum class Teamwork : uint8_t { alone, together, in_turns };

struct Strategy {
  Teamwork teamwork;
  int bands, columns;  ///< What a group sums: bands of 64 rows.
  int cluster = 1, stages = 0;
  int64_t parts = 1, part_slices = 0;

  int groups() const { return teamwork == Teamwork::alone ? 1 : 2; }
  int rows() const { return 64 * bands * (teamwork == Teamwork::together ? 2 : 1); }
  int stage_bytes() const { return (rows() + columns) * panel_bytes; }
  int other_bytes() const { return 4 * groups() * staging_bytes + 256; }
};

/// How the engine reaches both sides. A slice is one panel's depth, of one tap.
struct Sides {
  std::optional<Tiles> a, b;
  std::optional<TensorMap> windows;  ///< In A's place.
  int64_t slices_a_tap = 0, slices = 0;
};

std::optional<TensorMap> windows_of(const Contraction& problem) {
  const ops::Geometry& geometry = *problem.geometry;
  const Operand& x = problem.operands.sources[0];
  const Dims& shape = problem.step.sources[0].shape;
  const int bytes = size_of(x.dtype), axes = geometry.kernel.size();
  // The corners and the offsets of all axes share 16 bits.
  const int64_t limit = int64_t{1} << (16 / axes - 1);
  TensorMap map{bytes, {shape[2]}, {bytes}, {}, panel_bytes, {}, {}, {1}};
  for (int axis = axes - 1; axis >= -1; --axis) {
    const int at = axis < 0 ? 0 : axis + 3;
    map.strides.push_back(shape[at] > 1 ? x.strides[at] * bytes
                                        : round_up(map.sizes.back() * map.strides.back(), widest_access));
    map.sizes.push_back(shape[at]);
    if (axis < 0) break;
    map.lower_corner.push_back(-geometry.pad_before[axis]);
    map.upper_corner.push_back(geometry.source_index(axis, problem.step.extents[at] - 1, 0) + 1 - shape[at]);
    map.steps.push_back(geometry.strides[axis]);
    if (std::max(std::abs(map.lower_corner.back()), std::abs(map.upper_corner.back())) >= limit ||
        map.steps.back() > 8 || (geometry.kernel[axis] - 1) * geometry.dilations[axis] >= 2 * limit)
      return std::nullopt;
  }
  const bool fits = problem.a_layout.width * bytes == widest_access && std::ranges::min(map.strides) > 0 &&
                    std::ranges::max(map.strides) < int64_t{1} << 40 && problem.rows < (1 << 30);
  return fits ? std::optional(map) : std::nullopt;
}

Sides sides_of(const Contraction& problem, const TensorTypes& types) {
  const Dims &a_shape = problem.step.sources[0].shape, &b_shape = problem.step.sources[1].shape;
  const Operand &a = problem.operands.sources[0], &b = problem.operands.sources[1];
  const int last = a_shape.size() - 1;
  Sides sides;
  if (!problem.geometry) {
    const bool has_one_matrix = a_shape[last - 1] == problem.rows;
    if (problem.a_layout.is_along_depth)
      sides.a = Tiles::of(a, a_shape, last, problem.row_axes, problem.batch_axes);
    else if (types.can_transpose() && has_one_matrix)
      sides.a = Tiles::of(a, a_shape, last - 1, {last}, problem.batch_axes);
    if (problem.b_layout.is_along_depth)
      sides.b = Tiles::of(b, b_shape, last - 1, {last}, problem.batch_axes);
    else if (types.can_transpose())
      sides.b = Tiles::of(b, b_shape, last, {last - 1}, problem.batch_axes);
    sides.slices = sides.slices_a_tap = ceil_div(problem.depth * types.bytes, panel_bytes);
  } else if (problem.batch == 1) {
    const auto is_all = [](const Dims& list, int64_t value) { return std::ranges::count(list, value) == list.size(); };
    if (is_all(problem.geometry->kernel, 1) && is_all(problem.geometry->strides, 1) &&
        is_all(problem.geometry->pad_before, 0) &&
        subrange(a_shape, 3, last + 1) == subrange(problem.step.extents, 3, last + 1))
      sides.a = Tiles::of(a, a_shape, 2, problem.row_axes, {});
    if (!sides.a) sides.windows = windows_of(problem);
    // The weights' taps are their batch.
    sides.b = Tiles::of(b, b_shape, 2, {1}, subrange(identity_order(last + 1), 3, last + 1));
    sides.slices_a_tap = ceil_div(a_shape[2] * types.bytes, panel_bytes);
    sides.slices = sides.slices_a_tap * element_count(problem.geometry->kernel);
  }
  return sides;
}

class HopperWriter {
 public:
  HopperWriter(const Driver& driver, const Contraction& problem, const TensorTypes& types, const Strategy& strategy)
      : problem_(problem),
        types_(types),
        s_(strategy),
        sides_(sides_of(problem, types)),
        row_tiles_(ceil_div(problem.rows, int64_t{s_.rows()} * s_.cluster)),
        column_tiles_(ceil_div(problem.columns, s_.columns)),
        tiles_(problem.batch * s_.parts * row_tiles_ * column_tiles_),
        clusters_(std::min<int64_t>(tiles_, driver.capabilities.units / s_.cluster)),
        w_(driver, problem.original, "contract_wgmma", (1 + s_.groups()) * warp_group) {
    w_.cluster = s_.cluster;
  }

  Launch write() {
    const int ring_bytes = s_.stages * s_.stage_bytes();
    shared_ = begin_dynamic_memory(w_, ring_bytes + s_.other_bytes());
    const Ring ring(w_, w_.let("uint", "{} + {}", shared_, w_.dynamic_bytes - 256), s_.stages,
                    s_.teamwork == Teamwork::together ? 8 : 4);
    specialize_warps(
        w_, s_.groups() == 2 && s_.bands * s_.columns >= 128, [&] { produce(ring); },
        [&](const Code& consumer) { consume(ring, consumer, ring_bytes); });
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

  Work work() {
    const TilePlace place(w_, "tile", problem_.batch, s_.parts, row_tiles_, column_tiles_);
    const Code first = w_.product(place.part, w_.size(s_.part_slices));
    return {place.which,
            place.part,
            w_.index("({0} * {1} + BLOCK % {1}) * {2}", place.row_tile, s_.cluster, s_.rows()),
            w_.product(place.column_tile, s_.columns),
            first,
            w_.index("min((Index)({} + {}), (Index){})", first, w_.size(s_.part_slices), w_.size(sides_.slices))};
  }

  Code stage_of(const Ring& ring) {
    return w_.variable("uint", text("{} + {} * {}", shared_, ring.stage(), s_.stage_bytes()));
  }

  /// A side that lies along its lines takes a panel for each 64 of them.
  void load_side(const Tiles& tiles, bool is_along_depth, int lines, const Code& which, const Code& to,
                 const Code& barrier, const Code& line, const Code& depth, int mask) {
    const Tiles::Load load = tiles.loader(w_, is_along_depth ? lines : 64, which, mask);
    if (is_along_depth) return load(to, barrier, depth, line);
    for (int first = 0; first < lines; first += 64)
      load(text("{} + {}", to, first * panel_bytes), barrier, w_.sum(line, first), depth);
  }

  void produce(const Ring& ring) {
    const Writer::Scope tiles = each_tile();
    const Work tile = work();
    const Codes output =
        sides_.windows ? w_.unravel(tile.first_row, permuted(problem_.step.extents, problem_.row_axes)) : Codes();
    w_.line("#pragma unroll 1");
    const Writer::Scope slices =
        w_.block("for (Index slice = {}; slice < {}; ++slice)", tile.first_slice, tile.end_slice);
    const Code tap = problem_.geometry ? w_.index("slice / {}", sides_.slices_a_tap) : "0";
    const Code depth = w_.product(problem_.geometry ? w_.index("slice % {}", sides_.slices_a_tap) : "slice",
                                  panel_bytes / types_.bytes);
    // A few rows leave the rest of A's stage as it is, since nobody looks at their products.
    const int rows = sides_.a && problem_.a_layout.is_along_depth
                         ? static_cast<int>(std::min<int64_t>(s_.rows(), round_up(problem_.rows, 16)))
                         : s_.rows();
    const Code barrier = ring.begin_filling((rows + s_.columns) * panel_bytes), stage = stage_of(ring);
    if (sides_.a)
      load_side(*sides_.a, problem_.geometry || problem_.a_layout.is_along_depth, rows, tile.which, stage, barrier,
                tile.first_row, depth, 0);
    else
      load_windows(stage, barrier, output, tap, depth);
    const int share = s_.columns / s_.cluster;
    const Code own = w_.index("BLOCK % {} * {}", s_.cluster, share);
    load_side(*sides_.b, problem_.b_layout.is_along_depth, share, problem_.geometry ? tap : tile.which,
              w_.let("uint", "{} + ({} + {}) * {}", stage, s_.rows(), own, panel_bytes), barrier,
              w_.sum(tile.first_column, own), depth, s_.cluster > 1 ? (1 << s_.cluster) - 1 : 0);
    ring.advance();
  }

  void load_windows(const Code& to, const Code& barrier, const Codes& output, const Code& tap, const Code& channel) {
    const ops::Geometry& geometry = *problem_.geometry;
    const Codes taps = w_.unravel(tap, geometry.kernel);
    Codes coordinates = {channel}, offsets;
    for (int axis = geometry.kernel.size() - 1; axis >= 0; --axis) {
      coordinates.push_back(
          w_.index("{} * {} - ({})", output[axis + 1], geometry.strides[axis], geometry.pad_before[axis]));
      offsets.push_back(w_.product(taps[axis], geometry.dilations[axis]));
    }
    coordinates.push_back(output[0]);
    TensorMap map = *sides_.windows;
    map.box = {panel_bytes / types_.bytes, s_.rows()};
    start_copy(w_, to, barrier, w_.tensor_map(0, map), coordinates, offsets);
  }

  void consume(const Ring& ring, const Code& consumer, int staging_start) {
    const bool in_turns = s_.teamwork == Teamwork::in_turns;
    const Code own_rows = s_.teamwork == Teamwork::together ? w_.product(consumer, 64 * int64_t{s_.bands}) : "0";
    const Code staging = w_.let("auto", "(uint*)(dynamic + {} + (THREAD / 32 - 4) * {})", staging_start, staging_bytes);
    const Code turn = w_.variable("int", "1");
    const int count = s_.bands * s_.columns / 2;
    const Code sums = w_.array(type_name(types_.sum), count, "0");
    if (in_turns) begin_turns(w_, consumer);

    const Writer::Scope tiles = each_tile();
    const Work tile = work();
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
    prefetch_inputs(w_, problem_, own);
    if (in_turns) await_turn(w_, consumer);
    {
      w_.line("#pragma unroll 1");
      const Writer::Scope slices =
          w_.block("for (Index slice = {}; slice < {}; ++slice)", tile.first_slice, tile.end_slice);
      ring.await_full();
      multiply_stage(stage_of(ring), own_rows, sums, text("slice > {}", tile.first_slice));
      // The products of the stage before have now ended.
      await_products(w_, 1);
      {
        const Writer::Scope after_first = w_.block("if (slice > {})", tile.first_slice);
        ring.release(1);
      }
      ring.advance();
    }
    if (in_turns) pass_turn(w_, consumer);
    await_products(w_, 0);
    pin(w_, sums, count, types_.sum);
    ring.release(1);
    write_warp_tile(w_, problem_, own, sums, staging);
  }

  void multiply_stage(const Code& stage, const Code& own_rows, const Code& sums, const Code& adds) {
    const bool is_a_turned = !problem_.geometry && !problem_.a_layout.is_along_depth;
    const GroupProduct product{types_, s_.columns, is_a_turned, !problem_.b_layout.is_along_depth};
    const Panels b{text("{} + {}", stage, s_.rows() * panel_bytes), problem_.b_layout.is_along_depth, 64 * panel_bytes};
    begin_products(w_);
    for (int bytes = 0; bytes < panel_bytes; bytes += instruction_bytes)
      for (int band = 0; band < s_.bands; ++band) {
        const Panels a{text("{} + ({} + {}) * {}", stage, own_rows, band * 64, panel_bytes), !is_a_turned,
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
  Code shared_;
};

double cycles_of(const Capabilities& device, const Contraction& problem, const Strategy& s) {
  const int64_t tiles = problem.batch * s.parts * ceil_div(problem.rows, int64_t{s.rows()} * s.cluster) *
                        ceil_div(problem.columns, s.columns);
  const auto waves = static_cast<double>(ceil_div(tiles, device.units / s.cluster));
  const double crowding = std::min(static_cast<double>(tiles) * s.cluster / device.units, 1.0);
  // For a slice: the tensor cores, their reads of shared memory beside the engine's writes, and the cache.
  const double loaded =
      (std::min<double>(s.rows(), static_cast<double>(problem.rows)) + 1.0 * s.columns / s.cluster) * panel_bytes;
  const double reads = s.rows() / 64.0 * (64 + s.columns) + (s.rows() + s.columns) / 2.0;
  // One chain of dependent instructions leaves gaps, and so does one group.
  const double products = s.rows() * s.columns / 32.0 + (s.rows() == 64                     ? 150
                                                         : s.teamwork == Teamwork::together ? 0
                                                                                            : 50);
  const double slice =
      std::max({products + 0.08 * reads, reads, loaded / std::min(72.0, 54 / crowding), 1200.0 / s.stages});
  const double main_loop = slice * static_cast<double>(s.part_slices);
  const double issued = s.bands * s.columns / 2.0 * epilogue_cycles(problem, s.parts);
  const double cycles = s.teamwork == Teamwork::in_turns
                            ? waves * std::max(main_loop + 100, (main_loop + 2 * issued + 600) / 2) + 1.5 * issued + 650
                            : waves * (main_loop + (s.groups() == 2 ? 2.4 : 1.7) * issued + 700);
  // The most sums leave few registers for an epilogue's inputs, and a width between panels writes parts of lines.
  const bool is_cramped = s.bands * s.columns > 192 && problem.step.inputs.size() > 2;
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
  const Sides sides = sides_of(*problem, types);
  if (device.architecture != 90 || (!sides.a && !sides.windows) || !sides.b) return;
  for (const Teamwork teamwork : {Teamwork::alone, Teamwork::together, Teamwork::in_turns})
    for (const int bands : {1, 2})
      for (int columns = 32; columns <= 256; columns += 32)
        for (const int cluster : {1, 2}) {
          Strategy s{teamwork, bands, columns, cluster};
          if (bands * columns > (teamwork == Teamwork::alone ? 128 : 256) || columns >= problem->columns + 64 ||
              (!problem->b_layout.is_along_depth && columns / cluster % 64 != 0) ||
              (cluster > 1 && problem->rows <= s.rows()))
            continue;
          s.stages = static_cast<int>(std::min<int64_t>((device.local_bytes - s.other_bytes()) / s.stage_bytes(), 16));
          for (const auto& [parts, part_slices] : problem->depth_splits(sides.slices, 1)) {
            s.parts = parts, s.part_slices = part_slices;
            constexpr std::string_view names[] = {"alone", "together", "turns"};
            candidates.push_back({text("wgmma tile={}x{} {} stages={} cluster={} split={}", s.rows(), s.columns,
                                       names[static_cast<int>(teamwork)], s.stages, s.cluster, s.parts),
                                  cycles_of(device, *problem, s), [&driver, problem, types, s](Routine& routine) {
                                    routine.launches.push_back(HopperWriter(driver, *problem, types, s).write());
                                    problem->finish_parts(routine, driver, s.parts);
                                  }});
          }
        }
}

}  // namespace kiln::gpu
