#include "cpu/kernels/few_queries.hpp"

#include "base/memory.hpp"
#include "expr/codes.hpp"

namespace kiln::cpu {
namespace {

using expr::Op;
using Spec = FewQueriesSpec;

Key key_of(const Spec& spec) {
  Key key;
  return key << spec.queries << spec.size << static_cast<int>(spec.dtype) << static_cast<int>(spec.format)
             << spec.scaled << spec.score_pitch;
}

/// Some elements of a key or a value, in f32 and not yet scaled.
Reg load_row(Builder& b, const Spec& spec, Reg row, int64_t first, int lanes) {
  expr::Formula formula;
  const int result = convert(decode(formula.load(0, spec.dtype), spec.format), f32).id;
  NodeValues values(formula.nodes.size());
  emit_node(b, formula, result, {&values, 1}, [&](int, int) {
    return b.load(spec.dtype, {row, first * size_of(spec.dtype)}, lanes);
  });
  return values[result];
}

/// Asks for a later row. The hardware's prefetcher alone falls behind when there is arithmetic between the loads.
void prefetch_ahead(Builder& b, const Spec& spec, Reg row) {
  constexpr int64_t bytes_ahead = 4096;
  const int64_t bytes = spec.size * size_of(spec.dtype);
  const Reg distance = b.scalar_op(Op::mul, b.argument(Spec::row_step), b.scalar(ceil_div(bytes_ahead, bytes)));
  for (int64_t offset = 0; offset < bytes; offset += cache_line) b.prefetch({row, offset, distance}, 1);
}

/// For some queries and a group of keys, the sums of products in each lane.
std::vector<Reg> lane_sums(Builder& b, const Spec& spec, const Stream& stream, Range queries, std::vector<Reg> keys) {
  constexpr int64_t most_unrolled = 8;
  const int lanes = machine().lanes();
  const Reg zero = b.constant(f32, 0);
  Reg query = b.argument(Spec::first_stream);
  std::vector<Reg> sums(queries.size() * keys.size());
  for (Reg& sum : sums) sum = b.variable(zero);
  const auto multiply_add = [&](int64_t first, int count) {
    const auto clean = [&](Reg x) { return count < lanes ? keep_lanes(b, f32, x, 0, count, zero) : x; };
    std::vector<Reg> elements = keys;
    for (Reg& key : elements) key = clean(load_row(b, spec, key, first, count));
    auto sum = sums.begin();
    for (int64_t row = queries.first; row < queries.end; ++row) {
      const Reg q = clean(b.load(stream.dtype, {query, row * stream.row_bytes() + first * stream.lane_bytes()}, count));
      for (Reg key : elements) b.update(*sum, Op::fma, q, key, *sum), ++sum;
    }
  };
  const int64_t stretch = most_unrolled * lanes, looped = (spec.size - 1) / stretch;
  if (looped > 0) {
    query = b.variable(query);
    for (Reg& key : keys) key = b.variable(key);
    b.loop(b.scalar(looped), [&] {
      for (int64_t first = 0; first < stretch; first += lanes) multiply_add(first, lanes);
      b.advance(query, stretch * stream.lane_bytes());
      for (Reg key : keys) b.advance(key, stretch * size_of(spec.dtype));
    });
  }
  for (int64_t first = 0, rest = spec.size - looped * stretch; first < rest; first += lanes)
    multiply_add(first, static_cast<int>(std::min<int64_t>(lanes, rest - first)));
  return sums;
}

void generate_scores(Builder& b, const Spec& spec, const Stream& stream) {
  constexpr int group = Spec::keys_a_group;
  const int64_t parts = ceil_div(spec.queries, (machine().vector_registers - 4) / group);
  const Reg first = b.variable(b.scalar(0)), scores = b.variable(b.argument(Spec::scores)),
            last = b.offset(b.argument(Spec::count), -1);
  b.loop(b.argument(Spec::groups), [&] {
    // A short group repeats its last key.
    const auto address = [&](int key, Spec::Argument start, Spec::Argument step) {
      const Reg index = b.scalar_op(Op::min, b.offset(first, key), last);
      return b.scalar_op(Op::add, b.argument(start), b.scalar_op(Op::mul, index, b.argument(step)));
    };
    std::vector<Reg> keys, scales;
    for (int key = 0; key < group; ++key) {
      keys.push_back(address(key, Spec::rows, Spec::row_step));
      if (spec.scaled) scales.push_back(address(key, Spec::scales, Spec::scale_step));
      prefetch_ahead(b, spec, keys.back());
    }
    for (int64_t part = 0; part < parts; ++part) {
      const Range queries = part_of(spec.queries, parts, part);
      std::vector<Reg> sums = lane_sums(b, spec, stream, queries, keys);
      for (int64_t query = queries.first; query < queries.end; ++query) {
        Reg* own = &sums[(query - queries.first) * group];
        for (int key = 0; key < std::ssize(scales); ++key)
          own[key] = b.op(Op::mul, f32, own[key], b.broadcast(f32, {scales[key]}));
        const Reg low = fold_lanes(b, f32, own[0], own[1], 1);
        Reg dots = fold_lanes(b, f32, low, fold_lanes(b, f32, own[2], own[3], 1), 2);
        for (int distance = group; distance < machine().lanes(); distance *= 2)
          dots = fold_lanes(b, f32, dots, dots, distance);
        b.store(f32, {scores, query * spec.score_pitch * float_bytes}, dots, group);
      }
    }
    b.advance(first, group);
    b.advance(scores, group * float_bytes);
  });
}

void generate_weighted_sum(Builder& b, const Spec& spec, const Epilogue& epilogue) {
  const int lanes = machine().lanes();
  const int64_t vectors = ceil_div(spec.size, lanes),
                parts = ceil_div(vectors, std::max((machine().vector_registers - 4) / (spec.queries + 1), 1));
  std::vector<Reg> streams(epilogue.streams.size());
  for (size_t i = 0; i < streams.size(); ++i) streams[i] = b.argument(Spec::first_stream + static_cast<int>(i));
  for (int64_t part = 0; part < parts; ++part) {
    const Range columns = part_of(vectors, parts, part);
    std::vector<Epilogue::Slot> sums;
    for (int query = 0; query < spec.queries; ++query)
      for (int64_t first = columns.first * lanes; first < columns.end * lanes; first += lanes)
        sums.push_back({b.variable(b.constant(f32, 0)), query, first,
                        static_cast<int>(std::min<int64_t>(lanes, spec.size - first))});
    const Reg row = b.variable(b.argument(Spec::rows)), weights = b.variable(b.argument(Spec::scores)),
              scale = b.variable(b.argument(Spec::scales));
    b.loop(b.argument(Spec::count), [&] {
      if (part == 0) prefetch_ahead(b, spec, row);
      std::vector<Reg> values(columns.size());
      for (size_t i = 0; i < values.size(); ++i) values[i] = load_row(b, spec, row, sums[i].first_lane, sums[i].lanes);
      const Reg factor = spec.scaled ? b.broadcast(f32, {scale}) : Reg{};
      auto sum = sums.begin();
      for (int query = 0; query < spec.queries; ++query) {
        Reg weight = b.broadcast(f32, {weights, query * spec.score_pitch * float_bytes});
        if (factor) weight = b.op(Op::mul, f32, weight, factor);
        for (Reg value : values) b.update(sum->value, Op::fma, value, weight, sum->value), ++sum;
      }
      b.advance(row, b.argument(Spec::row_step));
      b.advance(weights, float_bytes);
      if (spec.scaled) b.advance(scale, b.argument(Spec::scale_step));
    });
    epilogue.emit(b, streams, sums);
  }
}

}  // namespace

KernelPointer scores_kernel(const Spec& spec, const Stream& queries) {
  Key key = key_of(spec);
  return cached_kernel("scores", key << static_cast<int>(queries.dtype) << queries.row_stride,
                       [&](Builder& builder) { generate_scores(builder, spec, queries); });
}

KernelPointer weighted_sum_kernel(const Spec& spec, const Epilogue& epilogue) {
  Key key = key_of(spec);
  return cached_kernel("weighted_sum", key << epilogue,
                       [&](Builder& builder) { generate_weighted_sum(builder, spec, epilogue); });
}

}  // namespace kiln::cpu
