#include "gpu/kernels/attention.hpp"

#include <cmath>

#include "gpu/kernels/attention_problem.hpp"
#include "gpu/kernels/exchange.hpp"

namespace kiln::gpu {
namespace {

using expr::Reducer;

struct Strategy {
  Tile scores, values;  ///< Queries by keys, and queries by the values' columns. They have the same threads.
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
    const Code first_key = w_.product(index[1], w_.size(strategy_.part_keys));
    end_ = w_.index("min((Index)({} + {}), (Index){})", first_key, w_.size(strategy_.part_keys),
                    problem_.end_of_keys(w_, head_, first_row_, tile_.rows));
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
    for (int i = 0; i < tile_.thread_rows; ++i) {
      rows.push_back({w_.sum(first_row_, values_.row(i)), tops_[i], totals[i]});
      for (int j = 0; j < wide.thread_columns; ++j) {
        if (j % values_.run_of(wide.thread_columns) == 0)
          rows.back().runs.push_back({w_.sum(first_column_, values_.column(j)), {}});
        rows.back().runs.back().second.push_back(text("{}[{}]", sums_, i * wide.thread_columns + j));
      }
    }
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
                         return problem_.key_at(w_, 1, head_, w_.index("min(keys + {}, {} - 1)", line, end_), depth);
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

  void add_values(const std::vector<Codes>& weights) {
    const Code shared = w_.local_array("uint", int64_t{tile_.columns} * Tile::pitch(tile_.rows), "weights");
    const int run = scores_.run_of(tile_.thread_rows);
    for (int j = 0; j < tile_.thread_columns; ++j)
      for (int i = 0; i < tile_.thread_rows; i += run) {
        Codes column;
        for (int lane = 0; lane < run; ++lane)
          column.push_back(
              problem_.scaled(w_, weights[i + lane][j], 2, head_, w_.sum("keys", scores_.column(j)), end_));
        store_local(w_, shared, w_.index("{} * {} + {}", scores_.column(j), Tile::pitch(tile_.rows), scores_.row(i)),
                    pack(w_, f32, column));
      }
    values_.add(sums_, shared,
                matrix(2, false,
                       [&](const Code& line, const Code& key) {
                         return problem_.key_at(w_, 2, head_, key,
                                                w_.or_zero(w_.sum(first_column_, line), problem_.columns));
                       }),
                "keys", w_.index("min(keys + {}, {})", tile_.columns, end_));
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
  const auto step_cycles = [](const Tile& tile) {
    return (tile.threads() * (tile.thread_rows * tile.thread_columns + 2.0 * (tile.thread_rows + tile.thread_columns)) +
            6.0 * (tile.rows + tile.columns)) /
           128;
  };
  const auto depth = static_cast<double>(round_up(problem.depth, scores.depth));
  const double busy =
      depth * step_cycles(scores) + scores.columns * step_cycles(values) + scores.rows * scores.columns / 6.0;
  const double waiting = 700 * (depth / scores.depth + 1.0 * scores.columns / values.depth + 2);
  const auto in_turn = static_cast<double>(ceil_div(blocks, device.units));
  const auto tiles = static_cast<double>(ceil_div(strategy.part_keys, scores.columns));
  // Too many keys in one sum would drift.
  return (tiles * std::max(in_turn * busy, std::ceil(in_turn / 4) * waiting) +
          (strategy.parts > 1 ? 5000 + in_turn * 1000 : 0)) *
         (strategy.part_keys > 8192 ? 2 : 1);
}

}  // namespace

Candidates attention_candidates(const Driver& driver, const ops::Step& step) {
  const Capabilities& device = driver.capabilities;
  const auto problem = std::make_shared<const AttentionProblem>(step);
  Candidates candidates;
  for (Tile scores : {Tile{64, 64, 0, 4, 4},
                      {64, 64, 0, 8, 4},
                      {32, 64, 0, 4, 4},
                      {32, 32, 0, 4, 4},
                      {16, 32, 0, 2, 4},
                      {4, 64, 0, 1, 2},
                      {4, 64, 0, 4, 1},
                      {4, 32, 0, 1, 2},
                      {1, 1, 0, 1, 1}})
    for (scores.depth = 8; scores.depth <= 32; scores.depth *= 2)
      for (int each = 1; each <= 8; each *= 2) {
        Tile values{scores.rows, scores.column_threads() * each, std::min(scores.depth, scores.columns),
                    scores.thread_rows, each};
        const int local =
            std::max(scores.local_elements(), Tile{scores.rows, values.columns, scores.depth}.local_elements()) +
            scores.columns * Tile::pitch(scores.rows) + scores.threads() * scores.thread_rows;
        const int staged = std::max(scores.rows + scores.columns, values.columns) * scores.depth / scores.threads();
        if (scores.threads() > device.max_threads || (scores.threads() == 1 && device.max_threads >= 64) ||
            local * 4 > std::min<int64_t>(device.local_bytes, 48 << 10) || staged > (device.is_cpu ? 16 : 36) ||
            (device.is_cpu && scores.thread_rows * std::max(each, scores.thread_columns) > 16) ||
            (each > 1 && values.columns >= 2 * problem->columns))
          continue;
        for (const auto& [parts, part_keys] : problem->key_splits()) {
          const Strategy strategy{scores, values, parts, part_keys};
          candidates.push_back({text("tile={}x{}x{} thread={}x{} values={} split={}", scores.rows, scores.columns,
                                     scores.depth, scores.thread_rows, scores.thread_columns, values.columns, parts),
                                cost_of(device, *problem, strategy), [&driver, problem, strategy](Routine& routine) {
                                  routine.launches.push_back(AttentionWriter(driver, *problem, strategy).write());
                                  problem->finish_parts(routine, driver, strategy.parts);
                                }});
        }
      }
  return candidates;
}

}  // namespace kiln::gpu
