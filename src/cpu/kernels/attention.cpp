#include "cpu/kernels/attention.hpp"

#include <cmath>
#include <cstring>
#include <map>

#include "base/errors.hpp"
#include "cpu/kernels/few_queries.hpp"
#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/matrix_tile.hpp"
#include "cpu/kernels/product.hpp"
#include "expr/math.hpp"
#include "expr/scalar.hpp"

namespace kiln::cpu {
namespace {

using expr::Expr;
using expr::Reducer;
using ops::Access;
using Zeros = ops::Attention::Zeros;

constexpr int64_t keys_for_many = 256, keys_for_few = 512;  // The most in a block, by the count of queries.

enum SourceIndex { queries_source, keys_source, values_source, first_score_source };

/// The keys of one part of a cache. Parts are even, but none is so short that combining it would outweigh it.
Range part_of_cache(int64_t length, int64_t parts, int64_t part) {
  const int64_t size = std::max<int64_t>(round_up(ceil_div(length, parts), 64), 256);
  return {part * size, std::min((part + 1) * size, length)};
}

// Matrix registers multiply pairs of bf16. One bf16 would keep only 8 bits of a weight, so its pair is its rounded
// value and the rest, and both meet the same value. A NaN among the weights shows in their total.

Expr weight_pair(Expr weight) {
  const Expr high = (bitcast(weight, s32) + 0x8000) & -0x10000;
  return high | (bitcast(weight - bitcast(high, f32), s32) + 0x8000) >> 16;
}

/// The rest of a weight may be 0 or negative, so it must not meet an infinity.
Expr value_pair(Expr value) {
  const Expr high = bitcast(value, s32);
  return select(abs(value) < INFINITY, high | high >> 16, high);
}

std::unique_ptr<const LoopsRoutine> pairer(const Dims& extents, const Access& from, int64_t pitch, Expr (*pair)(Expr)) {
  ops::Step step{ops::Loops{}, extents, {}, {}, {from}, {in_memory(s32, {pitch, 1})}};
  step.formula.results = {pair(step.formula.load(0, from.dtype)).id};
  return std::make_unique<const LoopsRoutine>(std::move(step), 1);
}

/// With many queries, a vector holds queries: the scores are k q', keys are broadcast where they lie, and the softmax
/// needs no sums across lanes; narrow keys and values are widened a block at a time. With few, a vector holds keys, and
/// each score is a dot product.
class AttentionRoutine final : public TaskRoutine {
 public:
  AttentionRoutine(const ops::Step& step, int threads)
      : nest_(*step.as<ops::Attention>()),
        sources_(step.sources),
        outputs_(step.outputs),
        is_partial_(outputs_.size() > 2),
        scores_end_(sources_.size() - nest_.cache_sources()) {
    const int rank = step.extents.size();
    batch_ = subrange(step.extents, 0, rank - 2);
    new_keys_ = queries_ = step.extents[rank - 2];
    keys_ = sources_[keys_source].shape[rank - 2];
    depth_ = sources_[keys_source].shape[rank - 1];
    width_ = step.extents[rank - 1];
    if (nest_.causal && !nest_.cached) keys_ = std::min(keys_, queries_);
    if (queries_ == 1 && !nest_.causal) make_queries_of_heads();
    batch_order_ = memory_order(batch_, subrange(sources_[keys_source].strides, 0, rank - 2));
    // A short cache fills only its first parts, and those should not all fall to one thread.
    if (nest_.cached && is_partial_)
      std::rotate(batch_order_.begin(), std::ranges::find(batch_order_, 0) + 1, batch_order_.end());
    choose_blocks(threads);
    lay_out_scratch();
    if (nest_.cached) {
      // The blocks depend on the length, so they are made as they are met. None stashes more than 8 vectors a key.
      stash_at_ = reserve_scratch(8 * key_block_ * machine().vector_bytes);
      return;
    }
    for (int64_t query = 0; query < queries_; query += query_block_)
      for_each_key_block(query, 0, {0, keys_}, [&](int64_t, int64_t, const Shape& shape) {
        if (!blocks_.contains(shape)) blocks_.emplace(shape, make_block(shape));
      });
    int64_t stash = 0;
    for (const auto& [shape, block] : blocks_) stash = std::max(stash, block.softmax->scratch_bytes);
    stash_at_ = reserve_scratch(stash);
  }

  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override {
    const int64_t query_blocks = ceil_div(queries_, query_block_), query = task % query_blocks * query_block_;
    const Dims index =
        permuted(index_at(task / query_blocks, permuted(batch_, batch_order_)), inverse_order(batch_order_));
    const auto address = [&](size_t source, int64_t row, int64_t column) {
      const ops::Source& operand = sources_[source];
      return operands[source] +
             (offset_of(index, operand.strides) + row * row_stride(operand) + column * operand.strides.back()) *
                 size_of(operand.dtype);
    };
    const auto output = [&](size_t which, int64_t row) {
      const Access& operand = outputs_[which];
      return operands[sources_.size() + 1 + which] +
             (offset_of(index, operand.strides) + row * row_stride(operand)) * size_of(operand.dtype);
    };
    const auto copy = [&](const LoopsRoutine& routine, Pointer from, Pointer to) {
      routine.run_all(std::array{from, to}.data(), 0);
    };

    // Gives the address of a block's keys or values for a product.
    const auto rows_at = [&](const LoopsRoutine* routine, size_t source, int64_t key, int64_t place) {
      if (!routine) return address(source, key, 0);
      const Pointer scales = nest_.scaled ? address(scales_of(source), key, 0) : scratch + place;
      routine->run_all(std::array{address(source, key, 0), scales, scratch + place}.data(), 0);
      return scratch + place;
    };
    int64_t past = 0, length = keys_;
    if (nest_.cached) {
      const DType type = sources_.back().dtype;
      past = expr::integer_of(
          type, expr::load_element(type, reinterpret_cast<const void*>(address(sources_.size() - 1, 0, 0))));
      length = std::min(past + new_keys_, keys_);
    }
    const Range keys = nest_.cached && is_partial_ ? part_of_cache(length, batch_[0], index[0]) : Range{0, length};
    bool is_empty = true;
    for_each_key_block(query, past, keys, [&](int64_t key, int64_t count, const Shape& shape) {
      is_empty = false;
      const std::shared_ptr<const Block> met = nest_.cached ? meet_block(shape) : nullptr;
      const Block& block = met ? *met : blocks_.at(shape);
      const Pointer scores = scratch + scores_at_;
      const auto stream_rows = [&](const Kernel& kernel, size_t source, const std::array<Pointer, 4>& streams) {
        const size_t scales = nest_.scaled ? scales_of(source) : source;
        const auto step = [&](size_t which) { return row_stride(sources_[which]) * size_of(sources_[which].dtype); };
        kernel(std::array{count, ceil_div(count, FewQueriesSpec::keys_a_group), address(source, key, 0), step(source),
                          address(scales, key, 0), step(scales), scores, streams[0], streams[1], streams[2], streams[3]}
                   .data());
      };
      if (query_lanes_) {
        if (shape.is_first && shape.queries != lanes_for(shape.queries))  // Stale bytes could be denormal, and slow.
          std::memset(reinterpret_cast<void*>(scratch + queries_at_), 0, maxima_at_ - queries_at_);
        if (shape.is_first) copy(*block.queries, address(queries_source, query, 0), scratch + queries_at_);
        Product::Addresses at = {rows_at(block.keys.get(), keys_source, key, keys_at_), scratch + queries_at_};
        size_t stream = TileKernelSpec::first_stream;
        for (size_t i = 0; i < block.masks.size(); ++i, ++stream) {
          at[stream] = address(first_score_source + i, query, key);
          if (block.masks[i])
            copy(*block.masks[i], std::exchange(at[stream], scratch + masks_at_[i]), scratch + masks_at_[i]);
        }
        at[stream] = scores;
        block.scores.run(at, address(values_source, key, 0));
      } else {
        stream_rows(*block.dots, keys_source, {address(queries_source, query, 0)});
      }

      const Pointer maxima = scratch + maxima_at_, totals = scratch + totals_at_, decays = scratch + decays_at_,
                    sums = scratch + sums_at_, result = shape.is_last ? output(0, query) : sums;
      Pointer at[graph::max_operands + 4];
      const Range seen = nest_.keys_seen({past + query, past + query + 1});
      Pointer* free =
          std::ranges::copy(std::array{scores, maxima, totals, key, shape.crosses_end ? seen.end - 1 : key + count - 1,
                                       shape.crosses_start ? seen.first : 0},
                            at)
              .out;
      for (size_t i = first_score_source; i < scores_end_ && !query_lanes_; ++i) *free++ = address(i, query, key);
      std::ranges::copy(std::array{scores, maxima, totals, decays}, free);
      block.softmax->run_all(at, scratch + stash_at_);
      if (!query_lanes_) return stream_rows(*block.sums, values_source, {sums, decays, totals, result});

      const Pointer values = rows_at(block.values.get(), values_source, key, values_at_);
      const bool queries_come_next = shape.is_last && query + shape.queries < queries_;
      const Pointer next =
          queries_come_next ? address(queries_source, query + shape.queries, 0) : address(keys_source, key + count, 0);
      if (on_matrices_) copy(*block.weights, scores, scratch + weights_at_);
      block.weighted_sum.run({on_matrices_ ? scratch + weights_at_ : scores, values, 0, sums, decays, totals, result},
                             next);
    });
    for (int64_t i = 0; (outputs_.size() > 1 || is_empty) && i < std::min(query_block_, queries_ - query); ++i) {
      if (is_empty) std::memset(reinterpret_cast<void*>(output(0, query + i)), 0, width_ * size_of(outputs_[0].dtype));
      const float maximum = is_empty ? -INFINITY : reinterpret_cast<const float*>(scratch + maxima_at_)[i],
                  total = is_empty ? 0 : reinterpret_cast<const float*>(scratch + totals_at_)[i];
      // Unless it is partial, the total has become the normalizer.
      const float statistics[] = {is_partial_ || total == 0 ? maximum : maximum - std::log(total), total};
      for (size_t which = 1; which < outputs_.size(); ++which)
        *reinterpret_cast<float*>(output(which, query + i)) = statistics[which - 1];
    }
  }

  std::string plan() const override {
    return text("blocks of {} queries and {} keys, vectors of {}{}", query_block_, key_block_,
                query_lanes_ ? "queries" : "keys", on_matrices_ ? ", matrix tiles" : "");
  }

 private:
  struct Shape {
    int64_t queries, keys;
    bool is_first, is_last;
    bool crosses_start, crosses_end;                 ///< Of the keys that some query sees.
    auto operator<=>(const Shape&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 sees a 0 here.
  };
  struct Block {
    std::unique_ptr<const LoopsRoutine> queries, keys, softmax, weights, values;
    std::vector<std::unique_ptr<const LoopsRoutine>> masks;  ///< Transposes, where a score's operand needs one.
    Product scores, weighted_sum;
    KernelPointer dots, sums;  ///< Their stand-ins, for few queries.
    static size_t bytes() { return 16 << 10; }
  };

  std::shared_ptr<const Block> meet_block(const Shape& shape) const {
    Key key;
    key << shape.queries
        << (shape.keys << 4 | shape.is_first << 3 | shape.is_last << 2 | shape.crosses_start << 1 | shape.crosses_end);
    return met_blocks_.get(key, [&] { return std::make_shared<const Block>(make_block(shape)); });
  }

  size_t scales_of(size_t source) const { return scores_end_ + source - keys_source; }

  static int64_t row_stride(const Access& access) { return access.strides[access.strides.size() - 2]; }

  /// Heads that share their keys and values, and have one query each, read them once as one head of several queries.
  void make_queries_of_heads() {
    const int axis = batch_.size() - 1;
    if (axis < int{nest_.cached && is_partial_}) return;
    for (size_t i = keys_source; i < sources_.size(); ++i)
      if ((i < first_score_source || i >= scores_end_) && sources_[i].strides[axis] != 0) return;
    queries_ = std::exchange(batch_[axis], 1);
    for (Access& output : outputs_) output.strides[axis + 1] = output.strides[axis];
    for (size_t i = 0; i < scores_end_; ++i)
      if (i != keys_source && i != values_source) sources_[i].strides[axis + 1] = sources_[i].strides[axis];
  }

  /// Queries and keys are read as words of two elements.
  bool suits_matrices() const {
    const auto is_bf16 = [](const ops::Source& source) { return source.dtype == bf16; };
    return machine().dots.matrices && std::ranges::all_of(std::span(sources_).first(first_score_source), is_bf16) &&
           !nest_.scaled && depth_ >= 2 * MatrixTile::block_steps() &&
           (depth_ | row_stride(sources_[queries_source]) | row_stride(sources_[keys_source])) % 2 == 0;
  }

  /// The blocks of keys fix the order of the sums, so they depend on the problem alone.
  void choose_blocks(int threads) {
    const int64_t lanes = machine().lanes(), heads = element_count(batch_);
    query_lanes_ = 2 * queries_ > lanes || (2 * queries_ == lanes && depth_ > 128);
    on_matrices_ = query_lanes_ && suits_matrices();
    const auto even_blocks = [](int64_t total, int64_t most, int64_t multiple) {
      return round_up(ceil_div(total, ceil_div(total, most)), multiple);
    };
    // A unit is whole tiles in both products. More than two of the least would crowd the first cache.
    constexpr int64_t least_unit = 48;
    const int64_t unit = round_up(least_unit, 2 * lanes);
    const bool is_single = unit > least_unit || queries_ <= unit || heads * ceil_div(queries_, 2 * unit) < 32 ||
                           (nest_.causal && queries_ < 16 * unit) || nest_.keys_seen({0, 1}).size() < 16 * unit;
    query_block_ = !query_lanes_ ? queries_ : is_single ? unit : 2 * unit;
    if (query_lanes_ && !nest_.causal && unit == least_unit)
      query_block_ = even_blocks(queries_, query_block_ * 4 / 3, 2 * lanes);
    key_block_ = nest_.causal
                     ? 4 * unit
                     : even_blocks(keys_, query_lanes_ ? keys_for_many : keys_for_few, on_matrices_ ? lanes : 4);
    if (nest_.cached) key_block_ = query_lanes_ ? keys_for_many : keys_for_few;
    tasks = heads * ceil_div(queries_, query_block_);
    threaded = wanted_tasks(static_cast<double>(heads * std::max(queries_, lanes / 2)) *
                                static_cast<double>(keys_ * (depth_ + width_)) / static_cast<double>(2 * lanes),
                            threads) > 1;
  }

  /// Whole vectors of scores, with the excess masked, spare a growing cache new code for each length.
  bool rounds_keys() const {
    return nest_.cached && !query_lanes_ && scores_end_ == first_score_source &&
           nest_.keys_after == ops::Attention::unbounded;
  }

  template <class Visit>
  void for_each_key_block(int64_t query, int64_t past, Range range, const Visit& visit) const {
    // Queries that were heads have one position.
    const int64_t queries = std::min(query_block_, queries_ - query), positions = new_keys_ == 1 ? 1 : queries,
                  position = new_keys_ == 1 ? past : past + query;
    const Range seen = nest_.keys_seen({position, position + positions});
    const int64_t first = std::max(range.first, seen.first), end = std::min(range.end, seen.end);
    for (int64_t key = first; key < end; key += key_block_) {
      const int64_t keys = std::min(key_block_, end - key);
      visit(key, keys,
            Shape{queries, rounds_keys() ? round_up(keys, machine().lanes()) : keys, key == first, key + keys == end,
                  key<seen.first + positions - 1, key + keys> seen.end - positions + 1});
    }
  }

  void lay_out_scratch() {
    const auto padded = [](int64_t floats) { return odd_lines(floats * float_bytes) / float_bytes; };
    pitch_ = padded(query_lanes_ ? query_block_ : keys_for_few);
    score_strides_ = query_lanes_ ? Dims{1, pitch_} : Dims{pitch_, 1};
    const int64_t score_bytes = (query_lanes_ ? key_block_ : query_block_) * pitch_ * float_bytes;
    scores_at_ = reserve_scratch(score_bytes);
    queries_at_ = reserve_scratch(query_lanes_ ? depth_ * pitch_ * float_bytes : 0);
    for (size_t i = first_score_source; i < scores_end_; ++i)
      masks_at_.push_back(reserve_scratch(needs_transpose(sources_[i]) ? score_bytes : 0));
    for (int64_t* place : {&maxima_at_, &totals_at_, &decays_at_})
      *place = reserve_scratch(lanes_for(query_block_) * float_bytes);
    sums_at_ = reserve_scratch(query_block_ * padded(width_) * float_bytes);
    sums_pitch_ = padded(width_);
    weights_pitch_ = padded(key_block_);
    weights_at_ = reserve_scratch(on_matrices_ ? query_block_ * weights_pitch_ * float_bytes : 0);
    copies_keys_ = query_lanes_ && !on_matrices_ && sources_[keys_source].dtype != f32;
    keys_at_ = reserve_scratch(copies_keys_ ? key_block_ * depth_ * float_bytes : 0);
    copies_values_ =
        query_lanes_ && (sources_[values_source].dtype != f32 ||
                         (queries_ > 3 * machine().lanes() && row_stride(sources_[values_source]) > sums_pitch_));
    values_at_ = reserve_scratch(copies_values_ ? key_block_ * sums_pitch_ * float_bytes : 0);
  }

  /// Scratch has room for whole vectors of queries, so lengths that differ a little share their code.
  int64_t lanes_for(int64_t queries) const { return query_lanes_ ? round_up(queries, machine().lanes()) : queries; }

  /// Each product fetches the block that the other will want next, if that is one run of memory.
  int64_t prefetch_bytes(SourceIndex index, const Shape& shape) const {
    const ops::Source& source = sources_[index];
    return row_stride(source) == source.shape.back() ? shape.keys * row_stride(source) * size_of(source.dtype) : 0;
  }

  bool needs_transpose(const Access& operand) const { return query_lanes_ && row_stride(operand) != 0; }

  std::unique_ptr<const LoopsRoutine> rows_copier(SourceIndex index, const Shape& shape, int64_t pitch) const {
    const ops::Source& source = sources_[index];
    return copier({shape.keys, source.shape.back()}, in_memory(source.dtype, {row_stride(source), 1}),
                  in_memory(f32, {pitch, 1}),
                  nest_.scaled ? std::optional(row_stride(sources_[scales_of(index)])) : std::nullopt, nest_.format);
  }

  Block make_block(const Shape& shape) const {
    Block block;
    block.softmax = std::make_unique<const LoopsRoutine>(softmax_step(shape), 1);
    if (!query_lanes_) {
      const ops::Source &q = sources_[queries_source], &k = sources_[keys_source], &v = sources_[values_source];
      const auto spec = [&](const ops::Source& rows) {
        return FewQueriesSpec{
            static_cast<int>(queries_), rows.shape.back(), rows.dtype, nest_.format, nest_.scaled, pitch_};
      };
      block.dots = scores_kernel(spec(k), {q.dtype, queries_ > 1 ? row_stride(q) : 0, 1});
      block.sums = weighted_sum_kernel(spec(v), sum_epilogue(shape));
      return block;
    }
    make_scores_by_product(shape, block);

    if (on_matrices_) {
      make_sums_on_matrices(shape, block);
      return block;
    }
    if (copies_values_) block.values = rows_copier(values_source, shape, sums_pitch_);
    const ProductLayout layout{.a_row_stride = score_strides_[0],
                               .a_depth_stride = score_strides_[1],
                               .b_depth_stride = copies_values_ ? sums_pitch_ : row_stride(sources_[values_source]),
                               .b_vector_stride = machine().lanes(),
                               .epilogue = sum_epilogue(shape)};
    block.weighted_sum = Product(layout, Tiling::choose(shape.queries, width_), shape.keys,
                                 {Product::Order::columns_first, !shape.is_last, prefetch_bytes(keys_source, shape)});
    return block;
  }

  void make_sums_on_matrices(const Shape& shape, Block& block) const {
    const Access values = in_memory(bf16, {row_stride(sources_[values_source]), 1});
    block.weights = pairer({shape.queries, shape.keys}, in_memory(f32, score_strides_), weights_pitch_, weight_pair);
    block.values = pairer({shape.keys, width_}, values, sums_pitch_, value_pair);
    const ProductLayout layout{.a_row_stride = weights_pitch_,
                               .b_depth_stride = sums_pitch_,
                               .b_vector_stride = machine().lanes(),
                               .epilogue = sum_epilogue(shape),
                               .arithmetic = {bf16, bf16}};
    block.weighted_sum = Product(layout, Tiling::for_matrices(shape.queries, width_, layout.arithmetic), shape.keys,
                                 {Product::Order::columns_first, !shape.is_last});
  }

  void make_scores_by_product(const Shape& shape, Block& block) const {
    const ops::Source& q = sources_[queries_source];
    const int terms = on_matrices_ ? 2 : 1;  // In a word.
    if (shape.is_first)
      block.queries =
          copier({shape.queries, depth_ / terms}, in_memory(on_matrices_ ? s32 : q.dtype, {row_stride(q) / terms, 1}),
                 in_memory(on_matrices_ ? s32 : f32, {1, pitch_}));
    if (copies_keys_) block.keys = rows_copier(keys_source, shape, depth_);
    ProductLayout layout{.a_row_stride = copies_keys_ ? depth_ : row_stride(sources_[keys_source]) / terms,
                         .b_depth_stride = pitch_,
                         .b_vector_stride = machine().lanes(),
                         .epilogue = {nest_.score}};
    for (size_t i = first_score_source; i < scores_end_; ++i) {
      const ops::Source& operand = sources_[i];
      const bool turns = needs_transpose(operand);
      block.masks.push_back(turns ? copier({shape.queries, shape.keys},
                                           in_memory(operand.dtype, {row_stride(operand), operand.strides.back()}),
                                           in_memory(operand.dtype, score_strides_))
                                  : nullptr);
      layout.epilogue.streams.push_back(turns ? Stream{operand.dtype, pitch_, 1}
                                              : Stream{operand.dtype, operand.strides.back(), 0});
    }
    layout.epilogue.streams.push_back({f32, pitch_, 1});
    if (on_matrices_) layout.arithmetic = {bf16, bf16};
    const int64_t columns = lanes_for(shape.queries);
    const Tiling tiling = on_matrices_ ? Tiling::for_matrices(shape.keys, columns, layout.arithmetic)
                                       : Tiling::choose(shape.keys, columns);
    block.scores = Product(layout, tiling, depth_ / terms,
                           {Product::Order::rows_first, true, prefetch_bytes(values_source, shape)});
  }

  /// Turns scores into weights, in place, and updates each query's maximum and total. The decay is the factor by which
  /// what was summed under the old maximum shrinks. After the last block, the total is replaced by its reciprocal.
  ops::Step softmax_step(const Shape& shape) const {
    const Access scores = in_memory(f32, score_strides_), per_query = in_memory(f32, {1, 0});

    ops::Step step{ops::Loops{2U},
                   {lanes_for(shape.queries), shape.keys},
                   {},
                   {},
                   {scores,
                    per_query,
                    per_query,
                    {.strides = {0, 1}},
                    {.strides = {shape.crosses_end, 0}},
                    {.strides = {shape.crosses_start, 0}}},
                   {scores, per_query, per_query, per_query}};
    expr::Formula& formula = step.formula;
    Expr score = formula.load(0, f32);
    if (!query_lanes_) {
      const uint64_t shift = step.inputs.size() - 1;
      for (const ops::Source& mask : std::span(sources_).first(scores_end_).subspan(first_score_source))
        step.inputs.push_back(in_memory(mask.dtype, {row_stride(mask), mask.strides.back()}));
      score = formula.import(nest_.score, [&](int, expr::Node node) {
        if (node.op == expr::Op::load && node.bits > 0) node.bits += shift;
        return formula.add(node);
      })[0];
    }
    if (shape.crosses_start) score = select(formula.position(3, s32) >= formula.position(5, s32), score, -INFINITY);
    if (shape.crosses_end || rounds_keys())
      score = select(formula.position(3, s32) <= formula.position(4, s32), score, -INFINITY);
    const Expr old_maximum = shape.is_first ? score.like(-INFINITY) : formula.load(1, f32);
    const Expr maximum = max_or_second(reduce(Reducer::fast_max, score), old_maximum);
    const Expr origin = origin_for(maximum);
    const Expr weight = exp_of_nonpositive(score - origin);
    Expr total = reduce(Reducer::sum, weight), decay = score.like(0);
    if (!shape.is_first) total = fma(formula.load(2, f32), decay = exp_of_nonpositive(old_maximum - origin), total);
    if (shape.is_last && !is_partial_) total = normalizer(total, nest_.zeros);
    formula.results = {weight.id, maximum.id, total.id, decay.id};
    return step;
  }

  Epilogue sum_epilogue(const Shape& shape) const {
    const Stream sums{f32, sums_pitch_, 1}, per_query{f32, 1, 0};
    Epilogue epilogue{
        {}, {sums, per_query, per_query, shape.is_last ? Stream{outputs_[0].dtype, row_stride(outputs_[0]), 1} : sums}};
    expr::Formula& formula = epilogue.formula;
    Expr sum = formula.load(0, f32);
    if (!shape.is_first) sum = fma(formula.load(1, f32), formula.load(2, f32), sum);
    if (shape.is_last && !is_partial_) sum = normalized(sum, formula.load(3, f32));
    formula.results = {sum.id};
    return epilogue;
  }

  const ops::Attention nest_;
  std::vector<ops::Source> sources_;
  std::vector<Access> outputs_;
  const bool is_partial_;
  const size_t scores_end_;   ///< Among the sources.
  Dims batch_, batch_order_;  ///< Tasks follow the keys through memory.
  int64_t queries_ = 0, keys_ = 0, new_keys_ = 0, depth_ = 0, width_ = 0;
  int64_t query_block_ = 0, key_block_ = 0;
  bool query_lanes_ = true, on_matrices_ = false, copies_keys_ = false, copies_values_ = false;
  int64_t pitch_ = 0, sums_pitch_ = 0, weights_pitch_ = 0;
  Dims score_strides_;  ///< Along queries and along keys.
  int64_t scores_at_ = 0, queries_at_ = 0, maxima_at_ = 0, totals_at_ = 0, decays_at_ = 0, sums_at_ = 0, keys_at_ = 0,
          weights_at_ = 0, values_at_ = 0, stash_at_ = 0;
  std::vector<int64_t> masks_at_;
  std::map<Shape, Block> blocks_;
  mutable Cache<Block> met_blocks_{32 << 20};
};

}  // namespace

Expr origin_for(Expr maximum) { return select(equal(maximum, -INFINITY), 0.0, maximum); }

Expr normalizer(Expr total, Zeros zeros) {
  if (zeros == Zeros::none) return 1 / total;
  return select(zeros == Zeros::every_nan ? ~(total > 0) : equal(total, 0.0), 0.0, 1 / total);
}

Expr normalized(Expr sum, Expr normalizer) { return select(equal(normalizer, 0.0), 0.0, sum * normalizer); }

std::unique_ptr<TaskRoutine> make_attention(const ops::Step& step, int threads) {
  return std::make_unique<AttentionRoutine>(step, threads);
}

}  // namespace kiln::cpu
