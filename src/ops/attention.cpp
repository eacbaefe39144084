#include "ops/attention.hpp"

#include <cmath>

#include "ops/gradient.hpp"
#include "ops/matmul.hpp"

namespace kiln {
namespace ops {
namespace {

int64_t heads_of(const Dims& shape) { return shape.size() > 2 ? shape[shape.size() - 3] : 1; }

/// Whether keys or values of this shape have fewer heads than the queries, each serving a group.
bool is_grouped(const Dims& q, const Dims& shape) {
  return heads_of(shape) > 1 && heads_of(q) > heads_of(shape) && heads_of(q) % heads_of(shape) == 0;
}

Dims batch_beside(const Dims& q, const Dims& shape) {
  Dims batch = batch_of(shape);
  if (is_grouped(q, shape) || (heads_of(q) == dynamic && heads_of(shape) > 1)) batch.back() = heads_of(q);
  return batch;
}

}  // namespace

Step* find_same(Schedule& schedule, const Step& step) {
  const auto is_same_source = [](const Source& a, const Source& b) { return a == b && a.shape == b.shape; };
  const auto found = std::find_if(schedule.steps.rbegin(), schedule.steps.rend(), [&](const Step& other) {
    return other.nest == step.nest && std::ranges::equal(other.sources, step.sources, is_same_source);
  });
  return found == schedule.steps.rend() ? nullptr : &*found;
}

double default_scale(const Dims& q) { return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(q.back(), 1))); }

Dims order_like(const Source& source) {
  const int last = source.shape.size() - 1;
  return joined(memory_order(subrange(source.shape, 0, last), subrange(source.strides, 0, last)), {last});
}

TensorType ScaledAttention::infer(Arguments arguments) const {
  const Dims &q = arguments[0].shape, &k = arguments[1].shape, &v = arguments[2].shape;
  require_f32_or_narrower(arguments[0].dtype, "q");
  if (!nest_.cached) {
    require_same_type(arguments[0].dtype, arguments[1].dtype, "k");
    require_same_type(arguments[0].dtype, arguments[2].dtype, "v");
  }
  require(q.size() >= 2 && k.size() >= 2 && v.size() >= 2, "q, k and v are {}, {} and {}, expected rank 2 or more", q,
          k, v);
  require(may_equal(q.back(), k.back()), "q {} and k {} differ in head size", q, k);
  // In a spelled-out attention, a mask may broadcast one key to many.
  const bool one_key = positions_of(k) == 1 && nest_.zeros != Attention::Zeros::fully_masked;
  require(one_key || may_equal(positions_of(k), positions_of(v)), "k {} and v {} differ in length", k, v);
  require(!(is_grouped(q, k) || is_grouped(q, v)) || may_equal(heads_of(k), heads_of(v)),
          "k {} and v {} differ in heads", k, v);

  Dims scores = joined(broadcast_shapes(broadcast_shapes(batch_of(q), batch_beside(q, k)), batch_beside(q, v)),
                       {positions_of(q), positions_of(k)});
  if (nest_.cached) {
    for (const Argument& fresh : arguments.last(2))
      require(may_equal(positions_of(fresh.shape), positions_of(q)), "q {} and the new k or v {} differ in length", q,
              fresh.shape);
    arguments = arguments.first(sources_);
    for (const Argument& scales : arguments.last(nest_.cache_sources()).first(nest_.cache_sources() - 1))
      require(may_equal(positions_of(scales.shape), positions_of(k)),
              "the cache {} and its scales {} differ in capacity", k, scales.shape);
    require(!(positions_of(k) == 0 && positions_of(q) > 0), "the cache {} has no room", k);
  }
  for (const Argument& operand : arguments.first(arguments.size() - nest_.cache_sources()).subspan(3))
    scores = broadcast_shapes(scores, operand.shape);
  require(!nest_.cached || (scores.size() == q.size() && may_equal(positions_of(scores), positions_of(q))),
          "the mask does not broadcast to q {} and the cache {}", q, k);
  require(may_equal(scores.back(), positions_of(v)), "the mask has {} columns, but there are {} keys", scores.back(),
          positions_of(v));
  scores.back() = v.back();
  return {arguments[0].dtype, scores};
}

Step ScaledAttention::step(const Lowering& lowering) const {
  Schedule& schedule = lowering.schedule;
  TensorType result = infer(lowering.arguments);
  auto& [dtype, shape] = result;
  shape.back() = std::max<int64_t>(shape.back(), 1);
  const Dims &q = lowering.arguments[0].shape, &k = lowering.arguments[1].shape;
  const int64_t keys = positions_of(lowering.arguments[2].shape);

  // Grouped heads become two axes, and the keys and values broadcast along the inner one.
  const int head_axis = shape.size() - 3;
  const int64_t group = is_grouped(q, k) ? heads_of(q) / heads_of(k) : 1;
  const auto split = [&](Dims dims, int64_t outer, int64_t inner) {
    dims[head_axis] = inner;
    dims.insert(head_axis, outer);
    return dims;
  };

  Step step{nest_, group > 1 ? split(shape, heads_of(k), group) : shape};
  const int sources = std::min(static_cast<int>(lowering.fields.size()), sources_);
  for (int i = 0; i < sources; ++i) {
    // Heads of size 0 score as if they held one 0.
    Field nothing = Field::constant(dtype, {1, 1}, 0);
    Field& field = i < 3 && lowering.arguments[i].shape.back() == 0 ? nothing : lowering.field(i);
    Source source = schedule.source(field, field.dtype);
    const bool is_of_cache = i >= sources - nest_.cache_sources(), is_past = nest_.cached && i == sources - 1;
    const bool is_key_or_value = i == 1 || i == 2 || is_of_cache;
    Dims full = replaced(shape, 1U << (shape.size() - 1), i < 3 || is_of_cache ? source.shape.back() : keys);
    if (is_key_or_value) full[full.size() - 2] = is_past ? 1 : keys;
    source.strides = broadcast_strides(source.shape, source.strides, full);
    source.shape = full;
    if (group > 1) {
      const int64_t stride = source.strides[head_axis];
      source.strides =
          is_key_or_value ? split(source.strides, stride, 0) : split(source.strides, stride * group, stride);
      source.shape = split(full, heads_of(k), group);
    }
    step.sources.push_back(source);
  }
  auto& nest = std::get<Attention>(step.nest);
  if (nest.keys_after == 0) nest.causal = true;
  if (nest.causal || nest.keys_after >= keys - 1) nest.keys_after = Attention::unbounded;
  if (nest.keys_before >= (nest.cached ? keys : positions_of(shape)) - 1) nest.keys_before = Attention::unbounded;
  // The one new position comes after all that the cache holds.
  if (nest.cached && positions_of(shape) == 1) nest.causal = false;
  if (default_scale_) {
    expr::Formula scaled;
    const double scale = default_scale(q);
    const auto score = scaled.import(nest_.score, [&](int, const expr::Node& node) {
      return node.op == expr::Op::load && node.bits == 0 ? scaled.add(node) * scale : scaled.add(node);
    });
    scaled.results = {score[0].id};
    nest.score = std::move(scaled);
  }
  return step;
}

Step& ScaledAttention::scheduled_step(const Lowering& lowering) const {
  const Step wanted = step(lowering);
  // A cache may have changed since.
  if (Step* same = nest_.cached ? nullptr : find_same(lowering.schedule, wanted)) return *same;
  lowering.schedule.add_nest(wanted, lowering.arguments[0].dtype, order_like(wanted.sources[0]));
  return lowering.schedule.steps.back();
}

Field ScaledAttention::lower(const Lowering& lowering) const {
  if (positions_of(lowering.arguments[2].shape) == 0) return lowering.filled(0);
  const Step& nest = scheduled_step(lowering);
  Field field = Field::load(nest.outputs[0], nest.extents);
  return lowering.schedule.reshaped(field, lowering.result.shape);
}

std::shared_ptr<const ScaledAttention> make_attention(std::vector<Value>& inputs, const AttentionOptions& options,
                                                      const std::vector<Value>& cache) {
  const auto bound = [](std::optional<int64_t> keys, std::string_view name) {
    require(keys.value_or(0) >= 0, "attention: {} is {}, expected 0 or more", name, keys.value_or(0));
    return keys.value_or(Attention::unbounded);
  };
  Attention nest{.causal = options.causal,
                 .zeros = Attention::Zeros::fully_masked,
                 .cached = !cache.empty(),
                 .scaled = cache.size() > 3,
                 .format = cache.empty() ? f32 : inputs[1].dtype(),
                 .keys_before = bound(options.keys_before, "keys_before"),
                 .keys_after = bound(options.keys_after, "keys_after")};
  expr::Expr score = nest.score.load(0, f32);
  if (options.scale) score = score * *options.scale;
  if (options.mask) {
    const DType type = options.mask.dtype();
    require(type == boolean || expr::compute_type(type) == f32,
            "attention: the mask is {}, expected boolean, f32, f16 or bf16", type);
    const expr::Expr mask = nest.score.load(1, type);
    score = score + (type == boolean ? select(mask, score.like(0), -INFINITY) : mask);
    inputs.push_back(options.mask);
  }
  nest.score.results = {score.id};
  const int sources = static_cast<int>(inputs.size()) + nest.cache_sources();
  inputs.insert(inputs.end(), cache.begin(), cache.end());
  return std::make_shared<const ScaledAttention>(std::move(nest), !options.scale, sources);
}

Value add_attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                    const std::vector<Value>& cache) {
  std::vector<Value> inputs = {q, k, v};
  const auto op = make_attention(inputs, options, cache);
  return add_node(op, inputs);
}

}  // namespace ops

Value attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options) {
  Value output = ops::add_attention(q, k, v, options, {});
  AttentionOptions unmasked = options;
  unmasked.mask = {};
  ops::set_gradient({output}, {q, k, v, options.mask},
                    [unmasked](const ops::Backward& backward) { return ops::attention_backward(backward, unmasked); });
  return output;
}

}  // namespace kiln
