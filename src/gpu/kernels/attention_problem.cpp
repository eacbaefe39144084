#include "gpu/kernels/attention_problem.hpp"

#include <cmath>

#include "expr/math.hpp"
#include "gpu/kernels/afterword.hpp"
#include "gpu/kernels/exchange.hpp"

namespace kiln::gpu {

using Zeros = ops::Attention::Zeros;

AttentionProblem::AttentionProblem(const ops::Step& given)
    : step(given),
      nest(given.as<ops::Attention>() ? *given.as<ops::Attention>() : given.as<ops::AttentionGradient>()->forward),
      operands(given),
      last(given.extents.size() - 1),
      queries(given.extents[last - 1]),
      keys(given.sources[2].shape[last - 1]),
      depth(given.sources[0].shape[last]),
      columns(given.extents[last]) {
  const bool is_forward = step.as<ops::Attention>() != nullptr;
  if (is_forward && step.outputs.size() > 1) log_sum_exp = operands.outputs.back(), operands.outputs.pop_back();
  for (int axis = 0; axis < last; ++axis) {
    const auto stays = [&](const Operand& source) { return source.strides[axis] == 0; };
    const bool shares_keys = is_forward && queries < 64 && stays(operands.sources[1]) && stays(operands.sources[2]) &&
                             std::ranges::all_of(std::span(operands.sources).last(nest.cache_sources()), stays);
    (axis == last - 1 || shares_keys ? row_axes : head_axes).push_back(axis);
  }
  heads = element_count(permuted(step.extents, head_axes));
  rows = element_count(permuted(step.extents, row_axes));
}

Code AttentionProblem::query_at(Writer& w, const Code& head, const Code& row, const Code& depth_index) const {
  return offset_of(w, step.sources[0].shape, operands.sources[0],
                   {{head_axes, head}, {row_axes, w.or_zero(row, rows)}, {{last}, depth_index}});
}

Code AttentionProblem::key_at(Writer& w, int source, const Code& head, const Code& key, const Code& depth_index) const {
  return offset_of(w, step.sources[source].shape, operands.sources[source],
                   {{head_axes, head}, {{last - 1}, key}, {{last}, depth_index}});
}

Code AttentionProblem::past(Writer& w, const Code& head) const {
  if (!nest.cached) return "0";
  // A length that does not fit is reported only after the run, so it must do no harm until then.
  const Operand& lengths = operands.sources.back();
  const Code length = load(w, lengths, offset_of(w, step.extents, lengths, {{head_axes, head}}), 1).element(w, 0);
  return w.index("{0} >= 0 && {0} <= {1} ? {0} : 0", length, w.size(keys - queries));
}

std::pair<Code, Code> AttentionProblem::sight(Writer& w, const Code& head, const Code& first_row, int tile_rows,
                                              bool of_all) const {
  Code low = first_row, high = w.sum(first_row, tile_rows - 1);
  if (rows != queries && tile_rows > 1)
    low = "0", high = w.size(queries - 1);
  else if (rows != queries)
    low = high = w.divide(first_row, queries).second;
  if (of_all) std::swap(low, high);
  const auto [before, after] = std::pair{nest.keys_before, nest.causal ? 0 : nest.keys_after};
  return {before == nest.unbounded ? "" : w.index("{} - {}", w.sum(past(w, head), low), w.size(before)),
          after == nest.unbounded ? "" : w.sum(w.sum(past(w, head), high), w.size(after))};
}

std::pair<Code, Code> AttentionProblem::keys_seen(Writer& w, const Code& head, const Code& first_row, int tile_rows,
                                                  const Code& part, int64_t part_keys) const {
  const auto [low, high] = sight(w, head, first_row, tile_rows, false);
  const Code first = w.product(part, w.size(part_keys));
  Code end = w.index("lesser({} + {}, {})", first, w.size(part_keys),
                     nest.cached ? w.sum(past(w, head), w.size(queries)) : w.size(keys));
  if (!high.empty()) end = w.index("lesser({}, {} + 1)", end, high);
  return {low.empty() ? first : w.index("greater({}, {})", first, low), end};
}

int64_t AttentionProblem::count_seen(int tile_rows, int64_t part_keys) const {
  return std::min(part_keys, nest.keys_seen({0, tile_rows}).size());
}

Code AttentionProblem::may_hide(Writer& w, const Code& head, const Code& first_row, int tile_rows,
                                const Code& first_key, int tile_keys, const Code& end) const {
  const auto [low, high] = sight(w, head, first_row, tile_rows, true);
  const Code last_key = w.sum(first_key, tile_keys - 1);
  return w.let("bool", "{} >= {}{}{}", last_key, end, low.empty() ? "" : text(" || {} < {}", first_key, low),
               high.empty() ? "" : text(" || {} > {}", last_key, high));
}

Code AttentionProblem::scaled(Writer& w, const Code& x, int source, const Code& head, const Code& key,
                              const Code& end) const {
  if (!nest.scaled) return x;
  const int scales = static_cast<int>(operands.sources.size()) - nest.cache_sources() + source - 1;
  const Code offset = key_at(w, scales, head, w.index("lesser({}, {} - 1)", key, end), "0");
  return w.let("float", "{} * {}", x, load(w, operands.sources[scales], offset, 1).element(w, 0));
}

Code AttentionProblem::score(Writer& w, const Code& product, const Code& head, const Code& row, const Code& key,
                             const Code& end) const {
  std::vector<Operand> inputs = {{}};
  inputs.insert(inputs.end(),
                operands.sources.begin() + (step.as<ops::Attention>() ? 3 : ops::AttentionGradient::first_score_source),
                operands.sources.end() - nest.cache_sources());
  Printer printer(w, nest.score, replaced(step.extents, 1U << last, keys), inputs);
  const Place place = inputs.size() == 1 ? Place()
                                         : Place{{head_axes, head},
                                                 {row_axes, w.or_zero(row, rows)},
                                                 {{last}, end.empty() ? key : w.or_zero(key, keys)}};
  Code value = printer.value(nest.score.results[0], place,
                             printer.given(scaled(w, w.variable("float", product), 1, head, key, end)));
  if (end.empty()) return value;
  Code is_seen = w.is_below(key, end);
  const auto [low, high] = sight(w, head, row, 1, true);
  if (!low.empty()) is_seen = w.both(is_seen, w.let("bool", "{} >= {}", key, low));
  if (!high.empty()) is_seen = w.both(is_seen, w.let("bool", "{} <= {}", key, high));
  return w.let("float", "{} ? {} : {}", is_seen, value, Reduction{expr::Reducer::max, f32}.identity());
}

void AttentionProblem::write(Writer& w, const Code& head, std::span<const Row> finished, int64_t parts,
                             const Code& part) const {
  std::vector<Results> results;
  const Operand scratch{scratch_operand(step), f32, dense_strides(step.extents, order()), widest_access};
  const int64_t count = element_count(step.extents);
  for (const auto& [row, top, total, runs] : finished) {
    const Code is_row = w.is_below(row, w.size(rows)), factor = w.variable("float", "1 / " + total);
    const Code is_zero =
        nest.zeros == Zeros::none
            ? "false"
            : w.variable("bool", text(nest.zeros == Zeros::every_nan ? "!({} > 0)" : "{} == 0", total));
    for (const auto& [column, sums] : runs) {
      Codes values;
      for (const Code& sum : sums) values.push_back(parts > 1 ? sum : text("{} ? 0 : {} * {}", is_zero, sum, factor));
      add_runs(w, results, step.extents, {head_axes, row_axes, Dims{last}}, head, row, column, values);
    }
    if (parts == 1 && !log_sum_exp) continue;
    const Writer::Scope once = w.when(w.both(is_row, w.let("bool", "{} == 0", runs[0].first)));
    if (log_sum_exp) {
      store(w, *log_sum_exp, offset_of(w, step.extents, *log_sum_exp, {{head_axes, head}, {row_axes, row}}),
            Codes{w.let("float", "{} + log({})", top, total)});
      continue;
    }
    // After all the sums come each row's top score and total, in pairs.
    const Code pair = w.index("({} * {} + {}) * {} + {}", part, w.size(heads), head, w.size(rows), row);
    store(w, scratch, w.index("{} + 2 * {}", w.size(round_up(parts * count, 4)), pair), Codes{top, total});
  }
  if (parts == 1) return write_epilogue(w, step, operands, results);
  write_part(w, step, scratch, w.product(part, w.size(count)), results);
}

void AttentionProblem::finish_parts(Routine& routine, const Driver& driver, int64_t parts) const {
  if (parts == 1) return;
  using expr::Expr, expr::Reducer;
  Afterword joiner(step, parts);
  const Expr sums =
      joiner.read_scratch(routine, f32, joined({element_count(step.extents)}, dense_strides(step.extents, order())));
  Dims pairs = joined({2 * heads * rows}, dense_strides(replaced(step.extents, 1U << last, 2), order()));
  pairs.back() = 0;
  const int64_t start = routine.scratch_bytes;
  const Expr tops = joiner.read_scratch(routine, f32, pairs),
             totals = joiner.read_scratch(routine, f32, pairs, start + 4);
  const Expr weight = select(equal(tops, -INFINITY), 0.0, exp_of_nonpositive(tops - reduce(Reducer::fast_max, tops)));
  const Expr total = reduce(Reducer::sum, weight * totals), result = reduce(Reducer::sum, weight * sums) / total;
  joiner.write_epilogue(nest.zeros == Zeros::none           ? result
                        : nest.zeros == Zeros::fully_masked ? select(equal(total, 0.0), 0.0, result)
                                                            : select(total > 0.0, result, 0.0));
  joiner.add_to(routine, driver);
}

std::vector<std::pair<int64_t, int64_t>> AttentionProblem::key_splits() const {
  std::vector<std::pair<int64_t, int64_t>> splits = {{1, keys}};
  for (int64_t wanted = 2; wanted <= 256 && !log_sum_exp && step.extents.size() < max_rank; wanted *= 2) {
    const int64_t length = round_up(ceil_div(keys, wanted), 128), parts = ceil_div(keys, length);
    if (parts > splits.back().first && parts * element_count(step.extents) <= (1 << 24))
      splits.emplace_back(parts, length);
  }
  return splits;
}

}  // namespace kiln::gpu
