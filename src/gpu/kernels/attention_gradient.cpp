#include "gpu/kernels/attention_gradient.hpp"

#include <numeric>

#include "expr/scalar.hpp"
#include "gpu/kernels/attention_tiles.hpp"
#include "gpu/kernels/exchange.hpp"

namespace kiln::gpu {
namespace {

using Nest = ops::AttentionGradient;

Launch write_pass(const Driver& driver, const AttentionProblem& problem, const AttentionTiles& tiles, bool owns_keys) {
  const Tile &tile = tiles.scores, &wide = tiles.values;
  Writer w(driver, problem.step, "attention_gradient", tile.threads());
  const GradientBlock block(w, problem, owns_keys, tile.rows, wide.columns);
  TileProduct first(w, tile, f32, true), second(w, wide, f32, true);
  Codes sums;
  for (int i = 0; i < block.gradients(); ++i)
    sums.push_back(w.array("float", int64_t{wide.thread_rows} * wide.thread_columns, "0"));
  {
    const Writer::Scope each = w.block("for (Index others = {}; others < {}; others += {})", block.first_other,
                                       block.end_of_others, tile.columns);
    Code products[2];
    for (int i = 0; i < 2; ++i) {
      products[i] = w.array("float", int64_t{tile.thread_rows} * tile.thread_columns, "0");
      const auto run = static_cast<int>(std::gcd(block.size_of_product(i), widest_access));
      first.add(products[i], block.matrix(block.own_source(i), block.first_line, block.end_of_lines, run),
                block.matrix(block.other_source(i), "others", block.end_of_others, run), "0",
                w.size(block.size_of_product(i)));
    }
    std::vector<Codes> factors[2] = {std::vector<Codes>(tile.thread_rows), std::vector<Codes>(tile.thread_rows)};
    for (int i = 0; i < tile.thread_rows * tile.thread_columns; ++i) {
      const int row = i / tile.thread_columns;
      const Code line = w.sum(block.first_line, first.row(row)),
                 other = w.sum("others", first.column(i % tile.thread_columns));
      const auto both = block.factors({text("{}[{}]", products[0], i), text("{}[{}]", products[1], i)},
                                      block.statistics(owns_keys ? other : line), line, other, true);
      factors[0][row].push_back(both[0]), factors[1][row].push_back(both[1]);
    }
    for (int i = 0; i < block.gradients(); ++i)
      second.add(sums[i], tiles.share(w, first, factors[i]), block.turned(block.other_source(i)), "others",
                 w.index("lesser(others + {}, {})", tile.columns, block.end_of_others));
  }
  for (int i = 0; i < block.gradients(); ++i)
    for (int row = 0; row < wide.thread_rows; ++row)
      block.write(i, w.sum(block.first_line, second.row(row)), tiles.runs(w, second, sums[i], row, "0"));
  return w.finish(block.count);
}

}  // namespace

GradientBlock::GradientBlock(Writer& writer, const AttentionProblem& problem, bool owns_keys, int lines, int columns)
    : owns_keys(owns_keys), w_(writer), problem_(problem) {
  const int64_t owned = owns_keys ? problem.keys : problem.queries;
  const Dims tiles = {problem.heads, ceil_div(owned, lines),
                      ceil_div(std::max(problem.depth, owns_keys ? problem.columns : 1), columns)};
  count = element_count(tiles);
  // Those with the most causal work start first.
  const Codes index = w_.unravel(owns_keys ? "BLOCK" : w_.index("{} - BLOCK", w_.size(count - 1)), tiles);
  head = index[0];
  first_line = w_.product(index[1], lines), end_of_lines = w_.size(owned);
  first_column = w_.product(index[2], columns);
  if (!owns_keys) {
    std::tie(first_other, end_of_others) = problem.keys_seen(w_, head, first_line, lines, "0", problem.keys);
    return;
  }
  const Range seeing = problem.nest.queries_seeing({0, lines});
  first_other = w_.index("greater({} - {}, 0)", first_line, w_.size(std::min(-seeing.first, owned)));
  end_of_others = w_.index("lesser({} + {}, {})", first_line, w_.size(std::min(seeing.end, problem.queries)),
                           w_.size(problem.queries));
}

Matrix GradientBlock::matrix(int source, const Code& first_position, const Code& limit, int most_width) const {
  const Operand& operand = problem_.operands.sources[source];
  return {operand, true, operand.width(problem_.last, most_width), 0,
          [=, this](const Code& line, const Code& at) -> Matrix::Found {
            const Code position = w_.sum(first_position, line);
            return {problem_.key_at(w_, source, head, position, at), w_.is_below(position, limit)};
          }};
}

Matrix GradientBlock::turned(int source) const {
  const Operand& operand = problem_.operands.sources[source];
  const int64_t size = problem_.step.sources[source].shape.back();
  return {operand, false, operand.width(problem_.last, size), 0,
          [=, this](const Code& line, const Code& position) -> Matrix::Found {
            return {problem_.key_at(w_, source, head, position, w_.or_zero(w_.sum(first_column, line), size))};
          }};
}

Code GradientBlock::is_at_edge(const Code& line, int line_count, const Code& other, int other_count) const {
  if (!owns_keys) return problem_.may_hide(w_, head, line, line_count, other, other_count, end_of_others);
  return w_.let("bool", "{} || {} + {} > {}",
                problem_.may_hide(w_, head, other, other_count, line, line_count, end_of_lines), other, other_count,
                end_of_others);
}

std::array<Code, 2> GradientBlock::statistics(const Code& query) const {
  const auto of_query = [&](int source) {
    const Code offset = problem_.key_at(w_, source, head, w_.or_zero(query, problem_.queries), "0");
    return load(w_, problem_.operands.sources[source], offset, 1).element(w_, 0);
  };
  return {of_query(Nest::log_sum_exp), of_query(Nest::row_sums)};
}

std::array<Code, 2> GradientBlock::factors(const std::array<Code, 2>& products, const std::array<Code, 2>& of_query,
                                           const Code& line, const Code& other, bool at_edge) const {
  const Code &query = owns_keys ? other : line, &key = owns_keys ? line : other;
  const Code score = problem_.score(w_, products[0], head, query, key,
                                    !at_edge    ? ""
                                    : owns_keys ? end_of_lines
                                                : end_of_others);
  const auto& [log_sum_exp, row_sum] = of_query;
  const Code weight = w_.let("float", "quick_exp({} - {})", score, log_sum_exp),
             factor = w_.variable("float", text("{} * ({} - {})", weight, products[1], row_sum));
  if (!at_edge && problem_.step.sources.size() == Nest::first_score_source) return {factor, weight};
  const Code counts = w_.both(w_.let("bool", "{} != {}", score, Reduction{expr::Reducer::max, f32}.identity()),
                              at_edge && owns_keys ? w_.is_below(other, end_of_others) : "");
  return {w_.let("float", "{} ? {} : 0", counts, factor), w_.let("float", "{} ? {} : 0", counts, weight)};
}

void GradientBlock::write(int gradient, const Code& line, std::span<const std::pair<Code, Codes>> runs) const {
  const int output = own_source(gradient);
  const Dims& shape = problem_.step.sources[output].shape;
  const Code scale = literal(f32, expr::bits_of(f32, gradient ? 1 : problem_.step.as<Nest>()->scale));
  std::vector<Results> results;
  for (const auto& [column, sums] : runs) {
    Codes values;
    for (const Code& sum : sums) values.push_back(w_.variable("float", text("{} * {}", sum, scale)));
    add_runs(w_, results, shape, {problem_.head_axes, Dims{problem_.last - 1}, Dims{problem_.last}}, head, line,
             w_.sum(first_column, column), values);
  }
  const expr::Formula nothing;
  Printer printer(w_, nothing, shape, {});
  for (const Results& run : results) {
    const Writer::Scope inside = w_.when(run.valid);
    printer.store(problem_.operands.outputs[output], run.place, run.sums);
  }
}

Candidates attention_gradient_candidates(const Driver& driver, const SharedAttention& problem) {
  const int64_t columns = std::max(problem->depth, problem->columns);
  Candidates candidates;
  for (const AttentionTiles& tiles : AttentionTiles::all(driver.capabilities, columns)) {
    const Tile& tile = tiles.scores;
    const int64_t blocks =
        problem->heads * ceil_div(problem->keys, tile.rows) * ceil_div(columns, tiles.values.columns);
    const auto rounds = static_cast<double>(ceil_div(problem->count_seen(tile.rows, problem->queries), tile.columns));
    candidates.push_back({tiles.name(), 4 * rounds * tiles.cycles(driver.capabilities, problem->depth, blocks),
                          [&driver, problem, tiles](Routine& routine) {
                            for (const bool owns_keys : {false, true})
                              routine.launches.push_back(write_pass(driver, *problem, tiles, owns_keys));
                          }});
  }
  return candidates;
}

}  // namespace kiln::gpu
