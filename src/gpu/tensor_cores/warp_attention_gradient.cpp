// Each warp owns 16 lines. The next tile of the others is copied while this one is multiplied: as it lies for the first
// two products, and turned for the gradients.
#include <cmath>

#include "gpu/kernels/exchange.hpp"
#include "gpu/tensor_cores/attention.hpp"
#include "gpu/tensor_cores/gradient_factors.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

struct Strategy {
  int lines, others, columns;
  std::array<int, 2> sizes;  ///< Of the two products' depths, in whole instructions.

  SharedTile own(int product) const { return {lines, sizes[product], 2, true}; }
  SharedTile other(int product) const { return {others, sizes[product], 2, true}; }
  int own_bytes() const { return own(0).bytes() + own(1).bytes(); }
  int stage_bytes() const { return other(0).bytes() + other(1).bytes(); }
  int shared_bytes() const { return own_bytes() + 2 * stage_bytes(); }
  int threads() const { return lines / 16 * warp; }
  int registers() const { return columns + others * 3 / 2 + 40; }
};

Launch write_pass(const Driver& driver, const AttentionProblem& problem, const TensorTypes& types, const Strategy& s,
                  bool owns_keys) {
  Writer w(driver, problem.step, "attention_gradient_mma", s.threads());
  w.resident_blocks = std::max(65536 / s.threads() / (s.registers() - (owns_keys ? 0 : 48)), 1);
  const Code shared = begin_dynamic_memory(w, s.shared_bytes());
  const GradientBlock block(w, problem, owns_keys, s.lines, s.columns);
  const Code warp_line = w.index("THREAD / {} * 16", warp);
  const auto own_at = [&](int product) { return text("{} + {}", shared, product * s.own(0).bytes()); };
  const auto other_at = [&](int product, const Code& half) {
    return w.variable(
        "uint", text("{} + {} + {} * {}", shared, s.own_bytes() + product * s.other(0).bytes(), half, s.stage_bytes()));
  };
  const auto start_copies = [&](const Code& half, const Code& others) {
    {
      const Writer::Scope remains = w.block("if ({} < {})", others, block.end_of_others);
      for (int i = 0; i < 2; ++i)
        s.other(i).fill(w, other_at(i, half), block.matrix(block.other_source(i), others, block.end_of_others, 8), "0",
                        w.size(block.size_of_product(i)));
    }
    commit_copies(w);
  };
  for (int i = 0; i < 2; ++i)
    s.own(i).fill(w, own_at(i), block.matrix(block.own_source(i), block.first_line, block.end_of_lines, 8), "0",
                  w.size(block.size_of_product(i)));
  start_copies("0", block.first_other);

  Codes sums;
  for (int i = 0; i < block.gradients(); ++i) sums.push_back(w.array("float", s.columns / 2, "0"));
  FragmentFactors between(w, block, w.sum(block.first_line, warp_line), s.others);
  const Code half = w.variable("int", "0");
  {
    const Writer::Scope each = w.block("for (Index others = {}; others < {}; others += {}, {} ^= 1)", block.first_other,
                                       block.end_of_others, s.others, half);
    await_copies(w, 0);
    w.line("SYNC();");
    start_copies(text("({} ^ 1)", half), w.sum("others", s.others));
    between.fetch();
    const std::array products = {w.array("float", s.others / 2, "0"), w.array("float", s.others / 2, "0")};
    for (int i = 0; i < 2; ++i)
      multiply_tiles(w, types, products[i], s.own(i), own_at(i), warp_line, s.other(i), other_at(i, half));
    const std::array factors = between.packed(products, types);
    for (int i = 0; i < block.gradients(); ++i)
      multiply_held(w, types, sums[i], factors[i], {s.sizes[i], s.others, 2, false}, other_at(i, half),
                    block.first_column, s.columns);
  }
  await_copies(w, 0);
  for (int i = 0; i < block.gradients(); ++i) between.write(i, sums[i], s.columns);
  return w.finish(block.count);
}

double cycles_of(const Capabilities& device, const AttentionProblem& problem, const Strategy& s) {
  const int64_t blocks =
      problem.heads * ceil_div(problem.keys, s.lines) * ceil_div(std::max(s.sizes[0], s.sizes[1]), s.columns);
  const auto in_turn = static_cast<double>(ceil_div(blocks, device.units));
  const double together = std::min({in_turn, std::floor(static_cast<double>(device.local_bytes) / s.shared_bytes()),
                                    std::floor(65536.0 / (s.threads() * s.registers()))});
  const double sizes = s.sizes[0] + s.sizes[1] + 1.5 * s.columns;
  const auto rounds = static_cast<double>(ceil_div(problem.count_seen(s.lines, problem.queries), s.others));
  const double busy = (s.others + 8) * (s.lines * (sizes / 1000 + 0.1) + sizes / 100);
  const double alone = std::max(1300.0, s.others * (sizes / 12 + 8) + 300);
  return 2 * std::max(in_turn * rounds * busy, std::ceil(in_turn / together) * (rounds * alone + 2000)) *
         (1 + 0.4 / together);
}

}  // namespace

void add_warp_attention_gradients(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                                  const TensorTypes& types) {
  int width = 8;
  for (int source = 0; source < 4; ++source) width = problem->operands.sources[source].width(problem->last, width);
  const std::array sizes = {static_cast<int>(round_up(problem->depth, 16)),
                            static_cast<int>(round_up(problem->columns, 16))};
  const int widest = std::max(sizes[0], sizes[1]);
  const auto columns = static_cast<int>(round_up(ceil_div(widest, ceil_div(widest, 128)), 16));
  for (const int lines : {32, 64, 128})
    for (const int others : {16, 32, 64}) {
      const Strategy s{lines, others, columns, sizes};
      if (width < 2 || s.shared_bytes() > driver.capabilities.local_bytes || s.registers() > 255 ||
          others * (sizes[0] + sizes[1]) / width / s.threads() > 40)
        continue;
      candidates.push_back({text("mma tile={}x{}", lines, others), cycles_of(driver.capabilities, *problem, s),
                            [&driver, problem, types, s](Routine& routine) {
                              for (const bool owns_keys : {false, true})
                                routine.launches.push_back(write_pass(driver, *problem, types, s, owns_keys));
                            }});
    }
}

}  // namespace kiln::gpu
