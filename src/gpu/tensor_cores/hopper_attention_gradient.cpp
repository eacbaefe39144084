// Each group of warps owns 64 lines, and one thread keeps a ring of the others coming. While one group works out its
// factors another's products run: that of the same block, or of a second block on the multiprocessor.
#include "gpu/tensor_cores/attention.hpp"
#include "gpu/tensor_cores/gradient_factors.hpp"
#include "gpu/tensor_cores/hopper.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

struct Strategy {
  int groups, others;
  std::array<int, 2> panels;  ///< Of the two products' depths.
  int stages = 4;

  int lines() const { return 64 * groups; }
  int blocks() const { return 3 - groups; }  ///< On a multiprocessor.
  int bytes(int rows) const { return (panels[0] + panels[1]) * rows * panel_bytes; }
  int tile_bytes() const { return bytes(lines()) + stages * bytes(others); }
};

class PassWriter {
 public:
  PassWriter(const Driver& driver, const AttentionProblem& problem, const TensorTypes& types, const Strategy& strategy,
             bool owns_keys)
      : problem_(problem),
        types_(types),
        s_(strategy),
        w_(driver, problem.step, "attention_gradient_wgmma", (1 + s_.groups) * warp_group),
        shared_(begin_dynamic_memory(w_, s_.tile_bytes() + 128)),
        block_(w_, problem, owns_keys, s_.lines(), 128),
        own_(w_, w_.let("uint", "{} + {}", shared_, s_.tile_bytes()), 1, 1),
        others_(w_, w_.let("uint", "{} + {}", shared_, s_.tile_bytes() + 16), s_.stages, 4 * s_.groups) {
    w_.resident_blocks = s_.blocks();
  }

  Launch write() {
    specialize_warps(
        w_, true, [&] { produce(); }, [&](const Code& consumer) { consume(consumer); });
    return w_.finish(block_.count);
  }

 private:
  Writer::Scope each_tile() {
    w_.line("#pragma unroll 1");
    return w_.block("for (Index others = {}; others < {}; others += {})", block_.first_other, block_.end_of_others,
                    s_.others);
  }
  Code stage() {
    return w_.variable("uint",
                       text("{} + {} + {} * {}", shared_, s_.bytes(s_.lines()), others_.stage(), s_.bytes(s_.others)));
  }
  /// Product 1's panels follow those of product 0.
  Panels panels(const Code& start, int rows, int product, bool is_along_depth) const {
    return {text("{} + {}", start, product * s_.panels[0] * rows * panel_bytes), is_along_depth, rows * panel_bytes};
  }

  void fill(const Ring& ring, const Code& start, bool is_own, const Code& first) {
    const int rows = is_own ? s_.lines() : s_.others;
    const Code barrier = ring.begin_filling(s_.bytes(rows));
    for (int i = 0; i < 2; ++i)
      for (int panel = 0; panel < s_.panels[i]; ++panel)
        tiles_of(problem_, is_own ? block_.own_source(i) : block_.other_source(i))
            ->box(w_, rows, block_.head, std::to_string(64 * panel), first)
            .load(w_, text("{} + {}", panels(start, rows, i, true).address, panel * rows * panel_bytes), barrier);
  }

  void produce() {
    fill(own_, shared_, true, block_.first_line);
    const Writer::Scope tiles = each_tile();
    fill(others_, stage(), false, "others");
    others_.advance();
  }

  void consume(const Code& consumer) {
    Codes sums;
    for (int i = 0; i < block_.gradients(); ++i) sums.push_back(w_.array("float", 32 * int64_t{s_.panels[i]}, "0"));
    const std::array products = {w_.array("float", s_.others / 2, "0"), w_.array("float", s_.others / 2, "0")};
    FragmentFactors between(w_, block_, w_.index("{} + THREAD / 32 * 16 - 64", block_.first_line), s_.others);
    const Code own_lines = w_.let("uint", "{} + {} * {}", shared_, consumer, 64 * panel_bytes);
    own_.await_full();
    {
      const Writer::Scope tiles = each_tile();
      between.fetch();
      others_.await_full();
      const Code start = stage();
      multiply(products, {s_.others / 2, s_.others / 2}, [&](int i) {
        for (int bytes = 0; bytes < 2 * block_.size_of_product(i); bytes += instruction_bytes)
          GroupProduct{types_, s_.others}.start(
              w_, products[i], 0, panels(own_lines, s_.lines(), i, true).descriptor(bytes, 2),
              panels(start, s_.others, i, true).descriptor(bytes, 2), bytes ? "1" : "0");
      });
      const std::array factors = between.packed(products, types_);
      for (int i = 0; i < block_.gradients(); ++i) pin(w_, factors[i], s_.others / 4, s32);
      multiply(sums, {32 * s_.panels[0], 32 * s_.panels[1]}, [&](int i) {
        for (int other = 0; other < s_.others; other += 16)
          GroupProduct{types_, 64 * s_.panels[i], false, true, true}.start(
              w_, sums[i], 0, text("{} + {}", factors[i], other / 4),
              panels(start, s_.others, i, false).descriptor(2 * other, 2), "1");
      });
      for (int i = 0; i < block_.gradients(); ++i) pin(w_, factors[i], s_.others / 4, s32);
      others_.release();
      others_.advance();
    }
    for (int i = 0; i < block_.gradients(); ++i) between.write(i, sums[i], 64 * s_.panels[i]);
  }

  /// Starts a product into each array, and waits for them all.
  void multiply(std::span<const Code> arrays, std::array<int, 2> counts, const std::function<void(int)>& start) {
    for (int i = 0; i < std::ssize(arrays); ++i) pin(w_, arrays[i], counts[i], f32);
    begin_products(w_);
    for (int i = 0; i < std::ssize(arrays); ++i) start(i);
    commit_products(w_);
    await_products(w_, 0);
    for (int i = 0; i < std::ssize(arrays); ++i) pin(w_, arrays[i], counts[i], f32);
  }

  const AttentionProblem& problem_;
  const TensorTypes& types_;
  const Strategy& s_;
  Writer w_;
  const Code shared_;
  const GradientBlock block_;
  const Ring own_, others_;
};

}  // namespace

void add_hopper_attention_gradients(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                                    const TensorTypes& types) {
  const Capabilities& device = driver.capabilities;
  const std::array panels = {static_cast<int>(ceil_div(problem->depth, 64)),
                             static_cast<int>(ceil_div(problem->columns, 64))};
  if (device.architecture != 90 || std::max(panels[0], panels[1]) > 2) return;
  for (int source = 0; source < 4; ++source)
    if (!tiles_of(*problem, source)) return;
  for (const int groups : {1, 2})
    for (const int others : {64, 128}) {
      Strategy s{groups, others, panels};
      while (s.blocks() * (s.tile_bytes() + 1152) > device.local_bytes + 1024 && s.stages > 1) --s.stages;
      if (s.stages < 2 || 32 * (panels[0] + panels[1]) + others > 192) continue;
      const auto waves = static_cast<double>(
          ceil_div(problem->heads * ceil_div(problem->keys, s.lines()), int64_t{device.units} * s.blocks()));
      const auto rounds = static_cast<double>(ceil_div(problem->count_seen(s.lines(), problem->queries), others));
      const double cost =
          waves * (rounds * (others + 16) * (16 * (panels[0] + panels[1]) + 12 + s.blocks()) + 3000 * groups);
      candidates.push_back({text("wgmma tile={}x{} stages={}", s.lines(), others, s.stages), cost,
                            [&driver, problem, types, s](Routine& routine) {
                              for (const bool owns_keys : {false, true})
                                routine.launches.push_back(PassWriter(driver, *problem, types, s, owns_keys).write());
                            }});
    }
}

}  // namespace kiln::gpu
