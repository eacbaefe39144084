#include "cpu/kernels/attention.hpp"

#include <cmath>
#include <cstring>
#include <map>

#include "base/errors.hpp"
#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/product.hpp"
#include "expr/math.hpp"

namespace kiln::cpu {
namespace {

using expr::Expr;
using expr::Reducer;
using ops::Access;
using Zeros = ops::Attention::Zeros;

enum SourceIndex { queries_source, keys_source, values_source, first_score_source };

Access in_memory(DType dtype, const Dims& strides) { return {0, dtype, 0, strides}; }

std::unique_ptr<const LoopsRoutine> copier(DType dtype, const Dims& extents, const Dims& from, const Dims& to) {
  ops::Step step{ops::Loops{}, extents, {}, {}, {in_memory(dtype, from)}, {in_memory(dtype, to)}};
  step.formula.results = {step.formula.load(0, dtype).id};
  return std::make_unique<const LoopsRoutine>(std::move(step), 1);
}

/// With many queries, a vector holds queries: the scores are k q', keys are broadcast where they lie, and the softmax
/// needs no sums across lanes. With few, a vector holds keys, and each score is a dot product.
class AttentionRoutine final : public TaskRoutine {
 public:
  AttentionRoutine(const ops::Step& step, int threads)
      : nest_(*step.as<ops::Attention>()),
        sources_(step.sources),
        outputs_(step.outputs),
        is_partial_(outputs_.size() > 1) {
    const int rank = step.extents.size();
    batch_ = subrange(step.extents, 0, rank - 2);
    queries_ = step.extents[rank - 2];
    keys_ = sources_[keys_source].shape[rank - 2];
    depth_ = sources_[keys_source].shape[rank - 1];
    width_ = step.extents[rank - 1];
    if (nest_.causal) keys_ = std::min(keys_, queries_);
    if (queries_ == 1 && !nest_.causal) make_queries_of_heads();
    batch_order_ = memory_order(batch_, subrange(sources_[keys_source].strides, 0, rank - 2));
    choose_blocks(threads);
    lay_out_scratch();
    for (int64_t query = 0; query < queries_; query += query_block_)
      for_each_key_block(query, [&](int64_t, const Shape& shape) {
        if (!blocks_.contains(shape)) blocks_.emplace(shape, make_block(shape));
      });
    int64_t stash = 0;
    for (const auto& [shape, block] : blocks_)
      stash = std::max({stash, block.softmax->scratch_bytes, block.dots ? block.dots->scratch_bytes : 0});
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

    for_each_key_block(query, [&](int64_t key, const Shape& shape) {
      const Block& block = blocks_.at(shape);
      const Pointer scores = scratch + scores_at_;
      if (query_lanes_) {
        if (shape.is_first && shape.queries != lanes_for(shape.queries))  // Stale bytes could be denormal, and slow.
          std::memset(reinterpret_cast<void*>(scratch + queries_at_), 0, maxima_at_ - queries_at_);
        if (shape.is_first) copy(*block.queries, address(queries_source, query, 0), scratch + queries_at_);
        Product::Addresses at = {address(keys_source, key, 0), scratch + queries_at_};
        size_t stream = TileKernelSpec::first_stream;
        for (size_t i = 0; i < block.masks.size(); ++i, ++stream) {
          at[stream] = address(first_score_source + i, query, key);
          if (block.masks[i])
            copy(*block.masks[i], std::exchange(at[stream], scratch + masks_at_[i]), scratch + masks_at_[i]);
        }
        at[stream] = scores;
        block.scores.run(at, address(values_source, key, 0));
      } else {
        Pointer at[graph::max_operands] = {address(queries_source, query, 0), address(keys_source, key, 0)};
        for (size_t i = first_score_source; i < sources_.size(); ++i) at[i - 1] = address(i, query, key);
        at[sources_.size() - 1] = scores;
        block.dots->run_all(at, scratch + stash_at_);
      }

      const Pointer maxima = scratch + maxima_at_, totals = scratch + totals_at_, decays = scratch + decays_at_,
                    sums = scratch + sums_at_;
      block.softmax->run_all(std::array{scores, maxima, totals, key, query, scores, maxima, totals, decays}.data(),
                             scratch + stash_at_);

      Pointer values = address(values_source, key, 0);
      if (block.values) copy(*block.values, std::exchange(values, scratch + values_at_), scratch + values_at_);
      const bool queries_come_next = shape.is_last && query + shape.queries < queries_;
      const Pointer next = queries_come_next ? address(queries_source, query + shape.queries, 0)
                                             : address(keys_source, key + shape.keys, 0);
      block.weighted_sum.run({scores, values, 0, sums, decays, totals, shape.is_last ? output(0, query) : sums}, next);
    });
    for (int64_t i = 0; is_partial_ && i < std::min(query_block_, queries_ - query); ++i)
      for (const auto& [which, place] : {std::pair{1, maxima_at_}, {2, totals_at_}})
        *reinterpret_cast<float*>(output(which, query + i)) = reinterpret_cast<const float*>(scratch + place)[i];
  }

  std::string plan() const override {
    return text("blocks of {} queries and {} keys, vectors of {}", query_block_, key_block_,
                query_lanes_ ? "queries" : "keys");
  }

 private:
  struct Shape {
    int64_t queries, keys;
    bool is_first, is_last, crosses_diagonal;
    auto operator<=>(const Shape&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 sees a 0 here.
  };
  struct Block {
    std::unique_ptr<const LoopsRoutine> queries, dots, softmax, values;
    std::vector<std::unique_ptr<const LoopsRoutine>> masks;  ///< Transposes, where a score's operand needs one.
    Product scores, weighted_sum;
  };

  static int64_t row_stride(const Access& access) { return access.strides[access.strides.size() - 2]; }

  /// Heads that share their keys and values, and have one query each, read them once as one head of several queries.
  void make_queries_of_heads() {
    const int axis = batch_.size() - 1;
    if (axis < 0 || sources_[keys_source].strides[axis] != 0 || sources_[values_source].strides[axis] != 0) return;
    queries_ = std::exchange(batch_[axis], 1);
    for (Access& output : outputs_) output.strides[axis + 1] = output.strides[axis];
    for (size_t i = 0; i < sources_.size(); ++i)
      if (i != keys_source && i != values_source) sources_[i].strides[axis + 1] = sources_[i].strides[axis];
  }

  /// The blocks of keys fix the order of the sums, so they depend on the problem alone.
  void choose_blocks(int threads) {
    const int64_t lanes = machine().lanes(), heads = element_count(batch_);
    query_lanes_ = 2 * queries_ >= lanes;
    const auto even_blocks = [](int64_t total, int64_t most, int64_t multiple) {
      return round_up(ceil_div(total, ceil_div(total, most)), multiple);
    };
    const int64_t unit = 6 * lanes;  // Whole tiles, in both products.
    query_block_ =
        !query_lanes_ ? queries_
        : queries_ <= unit || heads * ceil_div(queries_, 2 * unit) < 32 || (nest_.causal && queries_ < 16 * unit)
            ? unit
            : 2 * unit;
    if (query_lanes_ && !nest_.causal) query_block_ = even_blocks(queries_, query_block_ * 4 / 3, 2 * lanes);
    key_block_ = nest_.causal ? 4 * unit : even_blocks(keys_, query_lanes_ ? 256 : 2048, 4);
    tasks = heads * ceil_div(queries_, query_block_);
    threaded = wanted_tasks(static_cast<double>(heads * std::max(queries_, lanes / 2)) *
                                static_cast<double>(keys_ * (depth_ + width_)) / static_cast<double>(2 * lanes),
                            threads) > 1;
  }

  template <class Visit>
  void for_each_key_block(int64_t query, const Visit& visit) const {
    const int64_t queries = std::min(query_block_, queries_ - query),
                  end = nest_.causal ? std::min(keys_, query + queries) : keys_;
    for (int64_t key = 0; key < end; key += key_block_) {
      const int64_t keys = std::min(key_block_, end - key);
      visit(key, Shape{queries, keys, key == 0, key + keys == end, nest_.causal && key + keys - 1 > query});
    }
  }

  void lay_out_scratch() {
    const auto padded = [](int64_t floats) { return odd_lines(floats * float_bytes) / float_bytes; };
    pitch_ = padded(query_lanes_ ? query_block_ : key_block_);
    score_strides_ = query_lanes_ ? Dims{1, pitch_} : Dims{pitch_, 1};
    const int64_t score_bytes = (query_lanes_ ? key_block_ : query_block_) * pitch_ * float_bytes;
    scores_at_ = reserve_scratch(score_bytes);
    queries_at_ = reserve_scratch(query_lanes_ ? depth_ * pitch_ * float_bytes : 0);
    for (size_t i = first_score_source; i < sources_.size(); ++i)
      masks_at_.push_back(reserve_scratch(needs_transpose(sources_[i]) ? score_bytes : 0));
    for (int64_t* place : {&maxima_at_, &totals_at_, &decays_at_})
      *place = reserve_scratch(lanes_for(query_block_) * float_bytes);
    sums_at_ = reserve_scratch(query_block_ * padded(width_) * float_bytes);
    sums_pitch_ = padded(width_);
    copies_values_ =
        query_lanes_ && queries_ > 3 * machine().lanes() && row_stride(sources_[values_source]) > sums_pitch_;
    values_at_ = reserve_scratch(copies_values_ ? key_block_ * sums_pitch_ * float_bytes : 0);
  }

  /// Scratch has room for whole vectors of queries, so lengths that differ a little share their code.
  int64_t lanes_for(int64_t queries) const { return query_lanes_ ? round_up(queries, machine().lanes()) : queries; }

  /// Each product fetches the block that the other will want next, if that is one run of memory.
  int64_t prefetch_bytes(SourceIndex index, const Shape& shape) const {
    const ops::Source& source = sources_[index];
    return row_stride(source) == source.shape.back() && query_lanes_ ? shape.keys * row_stride(source) * float_bytes
                                                                     : 0;
  }

  bool needs_transpose(const Access& operand) const { return query_lanes_ && row_stride(operand) != 0; }

  Block make_block(const Shape& shape) const {
    Block block;
    if (query_lanes_)
      make_scores_by_product(shape, block);
    else
      make_scores_by_dots(shape, block);
    block.softmax = std::make_unique<const LoopsRoutine>(softmax_step(shape), 1);

    int64_t values_stride = row_stride(sources_[values_source]);
    if (copies_values_)
      block.values =
          copier(f32, {shape.keys, width_}, {std::exchange(values_stride, sums_pitch_), 1}, {sums_pitch_, 1});
    const ProductLayout layout{.a_row_stride = score_strides_[0],
                               .a_depth_stride = score_strides_[1],
                               .b_depth_stride = values_stride,
                               .b_vector_stride = machine().lanes(),
                               .epilogue = sum_epilogue(shape)};
    block.weighted_sum = Product(layout, Tiling::choose(shape.queries, width_), shape.keys,
                                 {Product::Order::columns_first, !shape.is_last, prefetch_bytes(keys_source, shape)});
    return block;
  }

  void make_scores_by_product(const Shape& shape, Block& block) const {
    if (shape.is_first)
      block.queries = copier(f32, {shape.queries, depth_}, {row_stride(sources_[queries_source]), 1}, {1, pitch_});
    ProductLayout layout{.a_row_stride = row_stride(sources_[keys_source]),
                         .b_depth_stride = pitch_,
                         .b_vector_stride = machine().lanes(),
                         .epilogue = {nest_.score}};
    for (size_t i = first_score_source; i < sources_.size(); ++i) {
      const ops::Source& operand = sources_[i];
      const bool turns = needs_transpose(operand);
      block.masks.push_back(turns ? copier(operand.dtype, {shape.queries, shape.keys},
                                           {row_stride(operand), operand.strides.back()}, score_strides_)
                                  : nullptr);
      layout.epilogue.streams.push_back(turns ? Stream{operand.dtype, pitch_, 1}
                                              : Stream{operand.dtype, operand.strides.back(), 0});
    }
    layout.epilogue.streams.push_back({f32, pitch_, 1});
    block.scores = Product(layout, Tiling::choose(shape.keys, lanes_for(shape.queries)), depth_,
                           {Product::Order::rows_first, true, prefetch_bytes(values_source, shape)});
  }

  void make_scores_by_dots(const Shape& shape, Block& block) const {
    ops::Step step{ops::Loops{4U}, {shape.queries, shape.keys, depth_}};
    step.inputs = {in_memory(f32, {row_stride(sources_[queries_source]), 0, 1}),
                   in_memory(f32, {0, row_stride(sources_[keys_source]), 1})};
    for (size_t i = first_score_source; i < sources_.size(); ++i)
      step.inputs.push_back(in_memory(sources_[i].dtype, {row_stride(sources_[i]), sources_[i].strides.back(), 0}));
    step.outputs = {in_memory(f32, joined(score_strides_, {0}))};
    expr::Formula& formula = step.formula;
    const Expr q = formula.load(0, f32), dot = reduce(Reducer::sum, q * formula.load(1, f32));
    formula.results = {formula
                           .import(nest_.score,
                                   [&](int, expr::Node node) {
                                     if (node.op == expr::Op::load && node.bits++ == 0) return dot;
                                     return formula.add(node);
                                   })[0]
                           .id};
    block.dots = std::make_unique<const LoopsRoutine>(std::move(step), 1);
  }

  /// Turns scores into weights, in place, and updates each query's maximum and total. The decay is the factor by which
  /// what was summed under the old maximum shrinks. After the last block, the total is replaced by its reciprocal.
  ops::Step softmax_step(const Shape& shape) const {
    const Access scores = in_memory(f32, score_strides_), per_query = in_memory(f32, {1, 0});
    ops::Step step{ops::Loops{2U},
                   {lanes_for(shape.queries), shape.keys},
                   {},
                   {},
                   {scores, per_query, per_query, {.strides = {0, 1}}, {.strides = {1, 0}}},
                   {scores, per_query, per_query, per_query}};
    expr::Formula& formula = step.formula;
    Expr score = formula.load(0, f32);
    if (shape.crosses_diagonal) score = select(formula.position(3, s32) <= formula.position(4, s32), score, -INFINITY);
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
  Dims batch_, batch_order_;  ///< Tasks follow the keys through memory.
  int64_t queries_ = 0, keys_ = 0, depth_ = 0, width_ = 0;
  int64_t query_block_ = 0, key_block_ = 0;
  bool query_lanes_ = true, copies_values_ = false;
  int64_t pitch_ = 0, sums_pitch_ = 0;
  Dims score_strides_;  ///< Along queries and along keys.
  int64_t scores_at_ = 0, queries_at_ = 0, maxima_at_ = 0, totals_at_ = 0, decays_at_ = 0, sums_at_ = 0, values_at_ = 0,
          stash_at_ = 0;
  std::vector<int64_t> masks_at_;
  std::map<Shape, Block> blocks_;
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
