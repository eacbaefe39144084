#include "cpu/kernels/attention_gradient.hpp"

#include <cstring>
#include <map>

#include "base/errors.hpp"
#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/kernels/split.hpp"
#include "expr/math.hpp"

namespace kiln::cpu {
namespace {

using expr::Expr;
using Nest = ops::AttentionGradient;

constexpr int64_t most_keys = 256, most_queries = 96, enough_tasks = 16;

int64_t key_block_of(int64_t keys) { return round_up(ceil_div(keys, ceil_div(keys, most_keys)), machine().lanes()); }

/// A task is one head, or a part of its keys. A vector holds keys, so masks are read as they lie. Each block of keys is
/// transposed once and meets all the queries that see it. All sums wait in scratch, in f32.
class AttentionGradientRoutine final : public TaskRoutine {
 public:
  AttentionGradientRoutine(const ops::Step& step, int threads)
      : step_(step),
        nest_(step_.as<Nest>()->forward),
        rank_(step.extents.size()),
        batch_(subrange(step.extents, 0, rank_ - 2)),
        queries_(step.extents[rank_ - 2]),
        keys_(step.sources[Nest::k].shape[rank_ - 2]),
        key_block_(key_block_of(keys_)),
        query_block_(is_banded() ? 64 : ceil_div(queries_, ceil_div(queries_, most_queries))),
        pitch_(padded(key_block_)) {
    tasks = element_count(batch_);
    threaded = wanted_tasks(static_cast<double>(tasks * queries_) * static_cast<double>(keys_ * width(Nest::k)) /
                                static_cast<double>(machine().lanes()),
                            threads) > 1;
    const auto rows = [&](int64_t count, int source) { return reserve_scratch(count * row_bytes(source)); };
    rows_at_ = {rows(query_block_, Nest::q), rows(key_block_, Nest::k), 0, rows(query_block_, Nest::dy)};
    sums_at_ = {rows(queries_, Nest::q), rows(key_block_, Nest::k), rows(key_block_, Nest::v)};
    for (const int source : {Nest::k, Nest::v})
      turned_at_[source] = reserve_scratch(width(source) * pitch_ * float_bytes);
    weights_at_ = reserve_scratch(query_block_ * pitch_ * float_bytes);
    slopes_at_ = reserve_scratch(query_block_ * pitch_ * float_bytes);

    const Range seen = nest_.keys_seen({0, 1});
    for (int64_t offset = -queries_; offset < keys_ && is_banded(); ++offset)
      band_.push_back(offset >= seen.first && offset < seen.end ? -1 : 0);
    dq_writer_ = writer(Nest::q, queries_);
    for (int64_t key = 0; key < keys_; key += key_block_) {
      const int64_t count = std::min(key_block_, keys_ - key);
      if (!key_copies_.contains(count))
        key_copies_[count] = {reader(Nest::k, count), reader(Nest::k, count, true), reader(Nest::v, count, true),
                              writer(Nest::k, count), writer(Nest::v, count)};
      for_each_query_block({key, key + count}, [&](int64_t, int64_t, const Shape& shape) {
        if (!blocks_.contains(shape)) blocks_.emplace(shape, make_block(shape));
      });
    }
  }

  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override {
    const Dims index = index_at(task, batch_);
    const auto locate = [&](Pointer start, const ops::Access& operand, int64_t row, int64_t column) {
      return start + offset_of(joined(index, {row, column}), operand.strides) * size_of(operand.dtype);
    };
    const auto address = [&](size_t source, int64_t row, int64_t column = 0) {
      return locate(operands[source], step_.sources[source], row, column);
    };
    const auto copy = [](const Copier& routine, Pointer from, Pointer to) {
      routine->run_all(std::array{from, to}.data(), 0);
    };
    const auto sums = [&](int source, int64_t row) { return scratch + sums_at_[source] + row * row_bytes(source); };
    const auto clear = [&](int source, int64_t rows) {
      std::memset(reinterpret_cast<void*>(sums(source, 0)), 0, rows * row_bytes(source));
    };
    const auto write = [&](const Copier& routine, int source, int64_t row) {
      copy(routine, sums(source, 0), locate(operands[step_.sources.size() + source], step_.outputs[source], row, 0));
    };
    const Pointer q = scratch + rows_at_[Nest::q], k = scratch + rows_at_[Nest::k], dy = scratch + rows_at_[Nest::dy],
                  weights = scratch + weights_at_, slopes = scratch + slopes_at_;

    clear(Nest::q, queries_);
    for (int64_t first = index[0] * key_block_; first < keys_; first += batch_[0] * key_block_) {
      const int64_t count = std::min(key_block_, keys_ - first);
      const KeyCopies& copies = key_copies_.at(count);
      copy(copies.keys, address(Nest::k, first), k);
      copy(copies.turned_keys, address(Nest::k, first), scratch + turned_at_[Nest::k]);
      copy(copies.turned_values, address(Nest::v, first), scratch + turned_at_[Nest::v]);
      clear(Nest::k, count), clear(Nest::v, count);
      for_each_query_block({first, first + count}, [&](int64_t query, int64_t key, const Shape& shape) {
        const Block& block = blocks_.at(shape);
        const int64_t skipped = key - first;
        const auto turned = [&](int source) { return scratch + turned_at_[source] + skipped * float_bytes; };
        copy(block.queries, address(Nest::q, query), q);
        Product::Addresses at = {q, turned(Nest::k)};
        Pointer* stream = &at[TileKernelSpec::first_stream];
        for (size_t i = Nest::first_score_source; i < step_.sources.size(); ++i) *stream++ = address(i, query, key);
        *stream++ = address(Nest::log_sum_exp, query);
        if (shape.crosses_band) *stream++ = reinterpret_cast<Pointer>(&band_[queries_ + key - query]);
        *stream = weights;
        block.weights.run(at);
        copy(block.dy, address(Nest::dy, query), dy);
        block.dv.run({weights, dy, 0, sums(Nest::v, skipped), sums(Nest::v, skipped)});
        block.slopes.run({dy, turned(Nest::v), 0, weights, address(Nest::row_sums, query), slopes});
        block.dk.run({slopes, q, 0, sums(Nest::k, skipped), sums(Nest::k, skipped)});
        block.dq.run({slopes, k + skipped * row_bytes(Nest::k), 0, sums(Nest::q, query), sums(Nest::q, query)});
      });
      write(copies.dk, Nest::k, first), write(copies.dv, Nest::v, first);
    }
    write(dq_writer_, Nest::q, 0);
  }

  std::string plan() const override { return text("blocks of {} queries and {} keys", query_block_, key_block_); }

 private:
  struct Shape {
    int64_t queries, keys;
    bool crosses_band;                               ///< Whether some of its queries don't see some of its keys.
    auto operator<=>(const Shape&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 sees a 0 here.
  };
  struct Block {
    Copier queries, dy;
    Product weights, slopes, dq, dk, dv;  ///< The slopes are the gradient by q . k, but for its scale.
  };
  struct KeyCopies {
    Copier keys, turned_keys, turned_values, dk, dv;
  };

  static int64_t padded(int64_t floats) { return odd_lines(floats * float_bytes) / float_bytes; }
  bool is_banded() const { return nest_.causal || nest_.is_windowed(); }
  int64_t width(int source) const { return step_.sources[source].shape.back(); }
  int64_t row_bytes(int source) const { return padded(width(source)) * float_bytes; }
  ops::Access matrix_of(const ops::Access& operand) const {
    return in_memory(operand.dtype, subrange(operand.strides, rank_ - 2, rank_));
  }
  Stream stream_of(const ops::Source& source) const {
    return {source.dtype, source.strides[rank_ - 2], source.shape.back() > 1 ? source.strides.back() : 0};
  }

  Copier reader(int source, int64_t rows, bool turns = false) const {
    return copier({rows, width(source)}, matrix_of(step_.sources[source]),
                  in_memory(f32, turns ? Dims{1, pitch_} : Dims{padded(width(source)), 1}));
  }

  Copier writer(int source, int64_t rows) const {
    ops::Step step{ops::Loops{}, {rows, width(source)}, {}, {}, {in_memory(f32, {padded(width(source)), 1})}};
    step.outputs = {matrix_of(step_.outputs[source])};
    const Expr sum = step.formula.load(0, f32);
    step.formula.results = {(source == Nest::v ? sum : sum * step_.as<Nest>()->scale).id};
    return std::make_unique<const LoopsRoutine>(std::move(step), 1);
  }

  /// Each block of queries takes only the vectors of keys that it sees.
  template <class Visit>
  void for_each_query_block(Range keys, const Visit& visit) const {
    const Range seeing = nest_.queries_seeing(keys);
    const int64_t lanes = machine().lanes(), last = std::min(seeing.end, queries_);
    for (int64_t query = std::max<int64_t>(seeing.first, 0); query < last; query += query_block_) {
      const int64_t count = std::min(query_block_, last - query);
      const Range seen = nest_.keys_seen({query, query + count});
      const int64_t first = std::max(keys.first, seen.first) / lanes * lanes,
                    end = std::min(keys.end, round_up(seen.end, lanes));
      visit(query, first, Shape{count, end - first, first < seen.first + count - 1 || end > seen.end - count + 1});
    }
  }

  Product product(int64_t rows, int64_t columns, int64_t depth, const Dims& a_strides, int64_t b_pitch,
                  Epilogue epilogue) const {
    return {{.a_row_stride = a_strides[0],
             .a_depth_stride = a_strides[1],
             .b_depth_stride = b_pitch,
             .b_vector_stride = machine().lanes(),
             .epilogue = std::move(epilogue)},
            Tiling::choose(rows, columns),
            depth,
            {Product::Order::columns_first, true}};
  }

  Epilogue weights_epilogue(const Shape& shape) const {
    Epilogue epilogue{nest_.score};
    const auto load = [&](const Stream& stream) {
      epilogue.streams.push_back(stream);
      return epilogue.formula.load(static_cast<int>(epilogue.streams.size()), stream.dtype);
    };
    for (const ops::Source& mask : std::span(step_.sources).subspan(Nest::first_score_source))
      epilogue.streams.push_back(stream_of(mask));
    const Expr origin = origin_for(load(stream_of(step_.sources[Nest::log_sum_exp])));
    Expr weight = exp_of_nonpositive(min_or_second(0.0, epilogue.formula.at(nest_.score.results[0]) - origin));
    if (shape.crosses_band) weight = weight & load({f32, -1, 1});
    epilogue.formula.results = {weight.id};
    epilogue.streams.push_back({f32, pitch_, 1});
    return epilogue;
  }

  Block make_block(const Shape& shape) const {
    const auto [queries, keys, crosses_band] = shape;
    const Stream scores{f32, pitch_, 1};
    Epilogue slopes{{}, {scores, stream_of(step_.sources[Nest::row_sums]), scores}};
    slopes.formula.results = {
        ((slopes.formula.load(0, f32) - slopes.formula.load(2, f32)) * slopes.formula.load(1, f32)).id};
    const auto against_keys = [&](int source, Epilogue epilogue) {
      return product(shape.queries, shape.keys, width(source), {padded(width(source)), 1}, pitch_, std::move(epilogue));
    };
    const auto into_sums = [&](int source, int64_t rows, int64_t depth, const Dims& a_strides) {
      const int64_t pitch = padded(width(source));
      return product(rows, width(source), depth, a_strides, pitch, Epilogue::adding({f32, pitch, 1}));
    };
    return {reader(Nest::q, queries),
            reader(Nest::dy, queries),
            against_keys(Nest::k, weights_epilogue(shape)),
            against_keys(Nest::v, slopes),
            into_sums(Nest::q, queries, keys, {pitch_, 1}),
            into_sums(Nest::k, keys, queries, {1, pitch_}),
            into_sums(Nest::v, keys, queries, {1, pitch_})};
  }

  const ops::Step step_;
  const ops::Attention& nest_;
  const int rank_;
  const Dims batch_;
  const int64_t queries_, keys_, key_block_, query_block_, pitch_;
  std::array<int64_t, 4> rows_at_{}, sums_at_{}, turned_at_{};  ///< By source.
  int64_t weights_at_ = 0, slopes_at_ = 0;
  std::vector<int32_t> band_;  ///< All ones where a key is seen, by queries + key - query.
  std::map<Shape, Block> blocks_;
  std::map<int64_t, KeyCopies> key_copies_;
  Copier dq_writer_;
};

}  // namespace

void add_attention_gradient(ops::Schedule& schedule, ops::Step step) {
  const int rank = step.extents.size();
  const int64_t keys = step.sources[Nest::k].shape[rank - 2],
                heads = element_count(subrange(step.extents, 0, rank - 2));
  const int64_t parts = std::min(ceil_div(enough_tasks, heads), ceil_div(keys, 2 * key_block_of(keys)));
  step.extents.insert(0, parts);
  for (ops::Source& source : step.sources) source.shape.insert(0, parts), source.strides.insert(0, 0);
  for (ops::Access& output : step.outputs) output.strides.insert(0, 0);
  if (parts == 1) return schedule.add(std::move(step));
  ops::Step total{ops::Loops{1U}, step.sources[Nest::q].shape, {}, {}, {}, {step.outputs[0]}, step.nodes};
  total.inputs = {step.outputs[0] = schedule.temporary(f32, total.extents, identity_order(rank + 1))};
  total.formula.results = {reduce(expr::Reducer::sum, total.formula.load(0, f32)).id};
  schedule.add(std::move(step));
  add_loops(schedule, std::move(total));
}

std::unique_ptr<TaskRoutine> make_attention_gradient(const ops::Step& step, int threads) {
  return std::make_unique<AttentionGradientRoutine>(step, threads);
}

}  // namespace kiln::cpu
