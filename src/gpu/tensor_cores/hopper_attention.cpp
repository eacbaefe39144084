// Blocks stay and take tile after tile, with 64 queries for each group of warps. A group starts the next scores and the
// last weights' product together, and does the softmax of the one while the other runs. Two groups take turns at
// starting theirs, so that one's softmax also runs beside the other's products.
#include "gpu/tensor_cores/attention.hpp"
#include "gpu/tensor_cores/hopper.hpp"
#include "gpu/tensor_cores/softmax.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

struct Strategy {
  int groups, keys, depth_panels, value_panels, stages;
  bool takes_turns;
  int64_t parts = 1, part_keys = 0;

  int rows() const { return 64 * groups; }
  int query_bytes() const { return depth_panels * rows() * panel_bytes; }
  int key_bytes() const { return depth_panels * keys * panel_bytes; }
  int value_bytes() const { return value_panels * keys * panel_bytes; }
  /// The next tile's queries come early if there is room for them.
  int query_stages() const { return depth_panels <= 2 ? 2 : 1; }
  int tile_bytes() const { return query_stages() * query_bytes() + stages * (key_bytes() + value_bytes()); }
};

class HopperWriter {
 public:
  HopperWriter(const Driver& driver, const AttentionProblem& problem, const TensorTypes& types,
               const Strategy& strategy)
      : problem_(problem),
        types_(types),
        s_(strategy),
        tiles_{problem.heads, s_.parts, ceil_div(problem.rows, s_.rows())},
        blocks_(std::min<int64_t>(element_count(tiles_), driver.capabilities.units)),
        w_(driver, problem.step, "attention_wgmma", (1 + s_.groups) * warp_group),
        shared_(begin_dynamic_memory(w_, s_.tile_bytes() + 256)),
        queries_(w_, barriers(0), s_.query_stages(), 4 * s_.groups),
        keys_(w_, barriers(1), s_.stages, 4 * s_.groups),
        values_(w_, barriers(2), s_.stages, 4 * s_.groups) {}

  Launch write() {
    specialize_warps(
        w_, s_.groups > 1, [&] { produce(); }, [&](const Code& consumer) { consume(consumer); });
    return w_.finish(blocks_);
  }

 private:
  struct Work {
    Code head, part, first_row, first_key, end;
  };

  Code barriers(int ring) { return w_.let("uint", "{} + {}", shared_, s_.tile_bytes() + 64 * ring); }
  Code query_stage() { return w_.variable("uint", text("{} + {} * {}", shared_, queries_.stage(), s_.query_bytes())); }
  Code key_stage() {
    return w_.variable("uint", text("{} + {} + {} * {}", shared_, s_.query_stages() * s_.query_bytes(), keys_.stage(),
                                    s_.key_bytes()));
  }
  Code value_stage() {
    return w_.variable("uint", text("{} + {} + {} * {}", shared_, s_.tile_bytes() - s_.stages * s_.value_bytes(),
                                    values_.stage(), s_.value_bytes()));
  }

  Writer::Scope each_tile() {
    return w_.block("for (Index round = 0; round < {}; ++round)", w_.size(ceil_div(element_count(tiles_), blocks_)));
  }

  /// Causal rows see ever more keys, so the blocks go through each round the other way, and the longest come first.
  Work work() {
    const Code tile = w_.index("{0} - round * {1} - (round & 1 ? {1} - 1 - BLOCK : BLOCK)",
                               w_.size(element_count(tiles_) - 1), w_.size(blocks_));
    w_.line("if ({} < 0) break;", tile);
    const Codes index = w_.unravel(tile, tiles_);
    const Code first_row = w_.product(index[2], s_.rows());
    const auto [first_key, end] = problem_.keys_seen(w_, index[0], first_row, s_.rows(), index[1], s_.part_keys);
    return {index[0], index[1], first_row, first_key, end};
  }

  void fill(const Ring& ring, int source, int rows, int panels, const Code& head, const Code& row) {
    const Code barrier = ring.begin_filling(panels * rows * panel_bytes);
    const Code stage = source == 0 ? query_stage() : source == 1 ? key_stage() : value_stage();
    for (int panel = 0; panel < panels; ++panel)
      tiles_of(problem_, source)
          ->box(w_, rows, head, std::to_string(64 * panel), row)
          .load(w_, text("{} + {}", stage, panel * rows * panel_bytes), barrier);
    ring.advance();
  }

  /// In the order in which they are needed: a tile's values come after the next one's keys.
  void produce() {
    const Writer::Scope tiles = each_tile();
    const Work tile = work();
    fill(queries_, 0, s_.rows(), s_.depth_panels, tile.head, tile.first_row);
    fill(keys_, 1, s_.keys, s_.depth_panels, tile.head, tile.first_key);
    w_.line("#pragma unroll 1");
    const Writer::Scope rounds = w_.block("for (Index keys = {};; keys += {})", tile.first_key, s_.keys);
    const Code has_more = w_.let("bool", "keys + {} < {}", s_.keys, tile.end);
    {
      const Writer::Scope next = w_.when(has_more);
      fill(keys_, 1, s_.keys, s_.depth_panels, tile.head, w_.sum("keys", s_.keys));
    }
    fill(values_, 2, s_.keys, s_.value_panels, tile.head, "keys");
    w_.line("if (!{}) break;", has_more);
  }

  void start_scores(const FragmentSoftmax& softmax, const Code& own_queries) {
    const Panels a{own_queries, true, s_.rows() * panel_bytes}, b{key_stage(), true, s_.keys * panel_bytes};
    pin(w_, softmax.scores, s_.keys / 2, f32);
    begin_products(w_);
    for (int bytes = 0; bytes < problem_.depth * 2; bytes += instruction_bytes)
      GroupProduct{types_, s_.keys}.start(w_, softmax.scores, 0, a.descriptor(bytes, 2), b.descriptor(bytes, 2),
                                          bytes ? "1" : "0");
    commit_products(w_);
  }

  void start_values(const FragmentSoftmax& softmax) {
    values_.await_full();
    const Panels b{value_stage(), false, s_.keys * panel_bytes};
    pin(w_, softmax.sums, 32 * s_.value_panels, f32);
    pin(w_, softmax.weights, s_.keys / 4, s32);
    begin_products(w_);
    for (int key = 0; key < s_.keys; key += 16)
      GroupProduct{types_, 64 * s_.value_panels, false, true, true}.start(
          w_, softmax.sums, 0, text("{} + {}", softmax.weights, key / 4), b.descriptor(2 * key, 2), "1");
    commit_products(w_);
  }

  void end_scores(const FragmentSoftmax& softmax, int pending) {
    await_products(w_, pending);
    pin(w_, softmax.scores, s_.keys / 2, f32);
    keys_.release();
    keys_.advance();
  }

  void end_values(const FragmentSoftmax& softmax) {
    await_products(w_, 0);
    pin(w_, softmax.sums, 32 * s_.value_panels, f32);
    pin(w_, softmax.weights, s_.keys / 4, s32);
    values_.release();
    values_.advance();
  }

  void consume(const Code& consumer) {
    if (s_.takes_turns) begin_turns(w_, consumer);
    const Writer::Scope tiles = each_tile();
    const Work tile = work();
    FragmentSoftmax softmax(w_, problem_, tile.head, w_.index("{} + THREAD / 32 * 16 - 64", tile.first_row), s_.keys,
                            64 * s_.value_panels);
    queries_.await_full();
    const Code own_queries = w_.let("uint", "{} + {} * {}", query_stage(), consumer, 64 * panel_bytes);
    keys_.await_full();
    start_scores(softmax, own_queries);
    end_scores(softmax, 0);
    softmax.weigh(tile.first_key, tile.end);
    softmax.prepare_product();
    {
      w_.line("#pragma unroll 1");
      const Writer::Scope rounds =
          w_.block("for (Index keys = {0} + {1}; keys < {2}; keys += {1})", tile.first_key, s_.keys, tile.end);
      keys_.await_full();
      if (s_.takes_turns) await_turn(w_, consumer);
      start_scores(softmax, own_queries);
      start_values(softmax);
      if (s_.takes_turns) pass_turn(w_, consumer);
      end_scores(softmax, 1);
      softmax.weigh("keys", tile.end);
      pin(w_, softmax.scores, s_.keys / 2, f32);
      // This passes at once, but its loop keeps the assembler from moving the next wait above the softmax.
      queries_.await_full();
      end_values(softmax);
      softmax.prepare_product();
    }
    queries_.release();
    queries_.advance();
    start_values(softmax);
    end_values(softmax);
    softmax.write(s_.parts, tile.part);
  }

  const AttentionProblem& problem_;
  const TensorTypes& types_;
  const Strategy& s_;
  const Dims tiles_;
  const int64_t blocks_;
  Writer w_;
  const Code shared_;
  const Ring queries_, keys_, values_;
};

double cycles_of(const Capabilities& device, const AttentionProblem& problem, const Strategy& s) {
  const auto waves =
      static_cast<double>(ceil_div(problem.heads * s.parts * ceil_div(problem.rows, s.rows()), device.units));
  const double products = s.keys * (static_cast<double>(round_up(problem.depth, 16)) + 64 * s.value_panels) / 32;
  const double softmax = s.keys * (5 + problem.nest.score.cost() / 2.0) + 32 * s.value_panels + 250;
  const double round =
      std::max({s.groups * (products + 0.13 * softmax), s.groups * softmax * (s.groups == 3 ? 0.68 : 0.8),
                0.6 * products + softmax, (s.key_bytes() + s.value_bytes()) / 40.0}) *
      (s.takes_turns ? 1.01 : 1) * (s.keys < 128 ? 1.05 : 1);
  return waves * (static_cast<double>(ceil_div(problem.count_seen(s.rows(), s.part_keys), s.keys)) * round + 1500) +
         2500 + (s.parts > 1 ? 4000 + 300 * waves : 0);
}

}  // namespace

std::optional<Tiles> tiles_of(const AttentionProblem& problem, int source) {
  return Tiles::of(problem.operands.sources[source], problem.step.sources[source].shape, problem.last,
                   source == 0 ? problem.row_axes : Dims{problem.last - 1}, problem.head_axes);
}

void add_hopper_attentions(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                           const TensorTypes& types) {
  // The engine would copy what a cache holds past its length, which may be NaN.
  if (driver.capabilities.architecture != 90 || problem->nest.cached || !tiles_of(*problem, 0) ||
      !tiles_of(*problem, 1) || !tiles_of(*problem, 2))
    return;
  const auto panels = [](int64_t size) { return static_cast<int>(ceil_div(size, 64)); };
  for (const auto& [groups, takes_turns] : {std::pair{1, false}, {2, false}, {2, true}, {3, false}})
    for (const int keys : {64, 80, 128, 176}) {
      Strategy s{groups, keys, panels(problem->depth), panels(problem->columns), 4, takes_turns};
      while (s.stages > 1 && s.tile_bytes() + 256 > driver.capabilities.local_bytes) --s.stages;
      if (s.stages < 2 || 32 * s.value_panels + keys * 3 / 4 > (groups == 3 ? 128 : 196)) continue;
      for (const auto& [parts, part_keys] : problem->key_splits()) {
        s.parts = parts, s.part_keys = part_keys;
        candidates.push_back({text("wgmma tile={}x{}{} stages={} split={}", s.rows(), keys, takes_turns ? " turns" : "",
                                   s.stages, parts),
                              cycles_of(driver.capabilities, *problem, s),
                              [&driver, problem, types, s](Routine& routine) {
                                routine.launches.push_back(HopperWriter(driver, *problem, types, s).write());
                                problem->finish_parts(routine, driver, s.parts);
                              }});
      }
    }
}

}  // namespace kiln::gpu
