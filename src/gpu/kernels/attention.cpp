#include "gpu/kernels/attention.hpp"

#include "gpu/kernels/attention_problem.hpp"
#include "gpu/kernels/attention_tiles.hpp"
#include "gpu/kernels/exchange.hpp"

namespace kiln::gpu {
namespace {

using expr::Reducer;

struct Strategy : AttentionTiles {
  int64_t parts, part_keys;
};

class AttentionWriter {
 public:
  AttentionWriter(const Driver& driver, const AttentionProblem& problem, const Strategy& strategy)
      : problem_(problem),
        strategy_(strategy),
        tile_(strategy.scores),
        w_(driver, problem.step, "attention", tile_.threads()),
        scores_(w_, tile_, f32, true),
        values_(w_, strategy.values, f32, true),
        team_{tile_.column_threads(), true, true} {}

  Launch write() {
    const Tile& wide = strategy_.values;
    const Dims tiles = {problem_.heads, strategy_.parts, ceil_div(problem_.rows, tile_.rows),
                        ceil_div(problem_.columns, wide.columns)};
    // Going backwards, the rows that see the most keys start first.
    const Codes index = w_.unravel(w_.index("{} - BLOCK", w_.size(element_count(tiles) - 1)), tiles);
    head_ = index[0];
    first_row_ = w_.product(index[2], tile_.rows);
    first_column_ = w_.product(index[3], wide.columns);
    Code first_key;
    std::tie(first_key, end_) = problem_.keys_seen(w_, head_, first_row_, tile_.rows, index[1], strategy_.part_keys);
    sums_ = w_.array("float", int64_t{wide.thread_rows} * wide.thread_columns, "0");
    for (int i = 0; i < tile_.thread_rows; ++i) {
      tops_.push_back(w_.variable("float", lowest()));
      totals_.push_back(w_.variable("float", "0"));
    }
    {
      const Writer::Scope keys =
          w_.block("for (Index keys = {}; keys < {}; keys += {})", first_key, end_, tile_.columns);
      add_values(weigh(score_tile()));
    }

    const Codes totals = exchange(w_, team_, {Reducer::sum, f32}, totals_);
    std::vector<AttentionProblem::Row> rows;
    for (int i = 0; i < tile_.thread_rows; ++i)
      rows.push_back({w_.sum(first_row_, values_.row(i)), tops_[i], totals[i],
                      strategy_.runs(w_, values_, sums_, i, first_column_)});
    problem_.write(w_, head_, rows, strategy_.parts, index[1]);
    return w_.finish(element_count(tiles));
  }

 private:
  static Code lowest() { return Reduction{Reducer::max, f32}.identity(); }

  Matrix matrix(int source, bool is_along_depth, std::function<Code(const Code&, const Code&)> offset) const {
    const Operand& operand = problem_.operands.sources[source];
    return {operand,
            is_along_depth,
            operand.width(problem_.last, problem_.step.sources[source].shape.back()),
            0,
            [offset = std::move(offset)](const Code& line, const Code& depth) {
              return Matrix::Found{offset(line, depth)};
            },
            source > 0 && problem_.nest.scaled ? std::optional(problem_.nest.format) : std::nullopt};
  }

  /// The thread's scores, for each of its rows.
  std::vector<Codes> score_tile() {
    const Code products = w_.array("float", int64_t{tile_.thread_rows} * tile_.thread_columns, "0");
    scores_.add(products,
                matrix(0, true,
                       [&](const Code& line, const Code& depth) {
                         return problem_.query_at(w_, head_, w_.sum(first_row_, line), depth);
                       }),
                matrix(1, true,
                       [&](const Code& line, const Code& depth) {
                         return problem_.key_at(w_, 1, head_, w_.index("lesser(keys + {}, {} - 1)", line, end_), depth);
                       }),
                "0", w_.size(problem_.depth));
    std::vector<Codes> scores(tile_.thread_rows);
    for (int i = 0; i < tile_.thread_rows; ++i)
      for (int j = 0; j < tile_.thread_columns; ++j)
        scores[i].push_back(problem_.score(w_, text("{}[{}]", products, i * tile_.thread_columns + j), head_,
                                           w_.sum(first_row_, scores_.row(i)), w_.sum("keys", scores_.column(j)),
                                           end_));
    return scores;
  }

  /// Turns scores into weights below each row's new top, and brings what was summed before down to that.
  std::vector<Codes> weigh(std::vector<Codes> scores) {
    Codes tops = tops_;
    for (int i = 0; i < tile_.thread_rows; ++i)
      for (const Code& score : scores[i]) tops[i] = text("fmax({}, {})", tops[i], score);
    tops = exchange(w_, team_, {Reducer::fast_max, f32}, tops);
    for (int i = 0; i < tile_.thread_rows; ++i) {
      const Code shift = w_.variable("float", text("{0} == {1} ? 0 : {0}", tops[i], lowest()));
      const Code decay = w_.variable("float", text("quick_exp({} - {})", tops_[i], shift));
      Code total = text("{} * {}", totals_[i], decay);
      for (Code& score : scores[i]) total += " + " + (score = w_.let("float", "quick_exp({} - {})", score, shift));
      w_.line("{} = {}, {} = {};", tops_[i], tops[i], totals_[i], total);
      const Writer::Scope each = w_.unrolled("j", strategy_.values.thread_columns);
      w_.line("{}[{} + j] *= {};", sums_, i * strategy_.values.thread_columns, decay);
    }
    return scores;
  }

  void add_values(std::vector<Codes> weights) {
    for (Codes& row : weights)
      for (int j = 0; j < tile_.thread_columns; ++j)
        row[j] = problem_.scaled(w_, row[j], 2, head_, w_.sum("keys", scores_.column(j)), end_);
    values_.add(sums_, strategy_.share(w_, scores_, weights),
                matrix(2, false,
                       [&](const Code& line, const Code& key) {
                         return problem_.key_at(w_, 2, head_, key,
                                                w_.or_zero(w_.sum(first_column_, line), problem_.columns));
                       }),
                "keys", w_.index("lesser(keys + {}, {})", tile_.columns, end_));
  }

  const AttentionProblem& problem_;
  const Strategy& strategy_;
  const Tile& tile_;
  Writer w_;
  TileProduct scores_, values_;
  const Team team_;
  Code head_, first_row_, first_column_, end_, sums_;
  Codes tops_, totals_;
};

double cost_of(const Capabilities& device, const AttentionProblem& problem, const Strategy& strategy) {
  const Tile &scores = strategy.scores, &values = strategy.values;
  const int64_t blocks =
      problem.heads * strategy.parts * ceil_div(problem.rows, scores.rows) * ceil_div(problem.columns, values.columns);
  const auto tiles = static_cast<double>(ceil_div(problem.count_seen(scores.rows, strategy.part_keys), scores.columns));
  const auto in_turn = static_cast<double>(ceil_div(blocks, device.units));
  // Too many keys in one sum would drift.
  return (tiles * strategy.cycles(device, problem.depth, blocks) + (strategy.parts > 1 ? 5000 + in_turn * 1000 : 0)) *
         (strategy.part_keys > 8192 ? 2 : 1);
}

}  // namespace

Candidates attention_candidates(const Driver& driver, const ops::Step& step) {
  const auto problem = std::make_shared<const AttentionProblem>(step);
  Candidates candidates;
  for (const AttentionTiles& tiles : AttentionTiles::all(driver.capabilities, problem->columns))
    for (const auto& [parts, part_keys] : problem->key_splits()) {
      const Strategy strategy{tiles, parts, part_keys};
      candidates.push_back({text("{} split={}", tiles.name(), parts), cost_of(driver.capabilities, *problem, strategy),
                            [&driver, problem, strategy](Routine& routine) {
                              routine.launches.push_back(AttentionWriter(driver, *problem, strategy).write());
                              problem->finish_parts(routine, driver, strategy.parts);
                            }});
    }
  return candidates;
}

}  // namespace kiln::gpu
