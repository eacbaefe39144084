// Each warp takes 16 queries. The next tile's keys and values are copied while this one's are multiplied.
#include <cmath>

#include "gpu/kernels/exchange.hpp"
#include "gpu/tensor_cores/attention.hpp"
#include "gpu/tensor_cores/softmax.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

struct Strategy {
  SharedTile queries, keys, values;
  int64_t parts, part_keys;

  int threads() const { return queries.lines / 16 * warp; }
  int stage_bytes() const { return keys.bytes() + values.bytes(); }
  int shared_bytes() const { return queries.bytes() + (part_keys > keys.lines ? 2 : 1) * stage_bytes(); }
};

int width_of(const AttentionProblem& problem, int source) {
  return problem.operands.sources[source].width(problem.last, 8);
}

Launch write(const Driver& driver, const AttentionProblem& problem, const TensorTypes& types, const Strategy& s) {
  const Dims tiles = {problem.heads, s.parts, ceil_div(problem.rows, s.queries.lines)};
  Writer w(driver, problem.step, "attention_mma", s.threads());
  const Code shared = begin_dynamic_memory(w, s.shared_bytes());
  const Codes index = w.unravel(w.index("{} - BLOCK", w.size(element_count(tiles) - 1)), tiles);
  const Code &head = index[0], first_row = w.product(index[2], s.queries.lines);
  Code first_key, end;
  std::tie(first_key, end) = problem.keys_seen(w, head, first_row, s.queries.lines, index[1], s.part_keys);
  const Code warp_row = w.index("THREAD / {} * 16", warp), depth = w.size(problem.depth);

  const auto matrix = [&](int source, decltype(Matrix::find) find) {
    return Matrix{problem.operands.sources[source], source < 2, width_of(problem, source), 0, std::move(find)};
  };
  const auto stage_at = [&](const Code& half) {
    return w.variable("uint", text("{} + {} + {} * {}", shared, s.queries.bytes(), half, s.stage_bytes()));
  };
  const auto start_copies = [&](const Code& half, const Code& keys) {
    {
      const Writer::Scope remains = w.block("if ({} < {})", keys, end);
      const Code address = stage_at(half);
      s.keys.fill(w, address,
                  matrix(1,
                         [&](const Code& line, const Code& at) -> Matrix::Found {
                           const Code key = w.sum(keys, line);
                           return {problem.key_at(w, 1, head, key, at), w.is_below(key, end)};
                         }),
                  "0", depth);
      s.values.fill(
          w, text("{} + {}", address, s.keys.bytes()),
          matrix(2,
                 [&](const Code& column, const Code& key) -> Matrix::Found {
                   const Code at = w.or_zero(column, problem.columns);
                   return {problem.key_at(w, 2, head, key, at), "", w.index("{} - {}", w.size(problem.columns), at)};
                 }),
          keys, end);
    }
    commit_copies(w);
  };
  s.queries.fill(w, shared,
                 matrix(0,
                        [&](const Code& line, const Code& at) -> Matrix::Found {
                          return {problem.query_at(w, head, w.sum(first_row, line), at)};
                        }),
                 "0", depth);
  start_copies("0", first_key);

  FragmentSoftmax softmax(w, problem, head, w.sum(first_row, warp_row), s.keys.lines, s.values.lines);
  const Code half = w.variable("int", "0");
  {
    const Writer::Scope each_tile =
        w.block("for (Index keys = {}; keys < {}; keys += {}, {} ^= 1)", first_key, end, s.keys.lines, half);
    await_copies(w, 0);
    w.line("SYNC();");
    start_copies(text("({} ^ 1)", half), w.sum("keys", s.keys.lines));
    const Code address = stage_at(half);
    for (int i = 0; i < s.keys.lines / 2; ++i) w.line("{}[{}] = 0;", softmax.scores, i);
    multiply_tiles(w, types, softmax.scores, s.queries, shared, warp_row, s.keys, address);
    softmax.weigh("keys", end);
    softmax.prepare_product();
    multiply_held(w, types, softmax.sums, softmax.weights, s.values, text("{} + {}", address, s.keys.bytes()), "0",
                  s.values.lines);
  }
  await_copies(w, 0);
  softmax.write(s.parts, index[1]);
  return w.finish(element_count(tiles));
}

double cycles_of(const Capabilities& device, const AttentionProblem& problem, const Strategy& s) {
  const auto in_turn =
      static_cast<double>(ceil_div(problem.heads * s.parts * ceil_div(problem.rows, s.queries.lines), device.units));
  const double together =
      std::min({in_turn, std::floor(static_cast<double>(device.local_bytes) / s.shared_bytes()),
                std::floor(65536.0 / (s.threads() * std::min(s.values.lines / 2 + s.keys.lines + 50, 255)))});
  const double sizes = s.keys.depth + s.values.lines,
               tiles = static_cast<double>(ceil_div(problem.count_seen(s.queries.lines, s.part_keys), s.keys.lines));
  const double busy = s.keys.lines * (s.queries.lines * (sizes / 1000 + 0.06) + sizes / 50);
  const double alone = std::max(1300.0, s.keys.lines * (sizes / 12 + 6) + 300);
  return 1.3 * std::max(in_turn * tiles * busy, std::ceil(in_turn / together) * (tiles * alone + 2000)) +
         (s.parts > 1 ? 4000 + 300 * in_turn : 0);
}

}  // namespace

void add_warp_attentions(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                         const TensorTypes& types) {
  if (std::min({width_of(*problem, 0), width_of(*problem, 1), width_of(*problem, 2)}) < 2) return;
  const auto depth = static_cast<int>(round_up(problem->depth, 16)),
             columns = static_cast<int>(round_up(problem->columns, 16));
  for (const int rows : {16, 32, 64, 128})
    for (const int keys : {16, 32, 64, 128})
      for (const auto& [parts, part_keys] : problem->key_splits()) {
        const Strategy s{{rows, depth, 2, true}, {keys, depth, 2, true}, {columns, keys, 2, false}, parts, part_keys};
        const int copies = keys * (depth / width_of(*problem, 1) + columns / width_of(*problem, 2)) / s.threads();
        if (s.shared_bytes() > driver.capabilities.local_bytes || columns / 2 + keys > 192 || copies > 40) continue;
        candidates.push_back({text("mma tile={}x{} split={}", rows, keys, parts),
                              cycles_of(driver.capabilities, *problem, s),
                              [&driver, problem, types, s](Routine& routine) {
                                routine.launches.push_back(write(driver, *problem, types, s));
                                problem->finish_parts(routine, driver, s.parts);
                              }});
      }
}

}  // namespace kiln::gpu
