// Attention over keys and values that stay in the caller's memory from run to run.
#include "ops/cache.hpp"

#include <kiln/decoding.hpp>
#include <kiln/quantization.hpp>

#include "ops/attention.hpp"
#include "ops/matmul.hpp"

namespace kiln {
namespace ops {
namespace {

/// Inputs: the cache, the new positions, and the length, of the cache's rank. The result is the cache's own memory.
class AppendToCache final : public Operator {
 public:
  std::string_view name() const override { return "append"; }
  Role role(int) const override { return Role::stored; }
  bool reads_codes() const override { return true; }

  TensorType infer(Arguments arguments) const override {
    const Dims &cache = arguments[0].shape, &fresh = arguments[1].shape, &length = arguments[2].shape;
    const AxisSet positions = 1U << (cache.size() - 2);
    require(std::ranges::equal(without(cache, positions), without(fresh, positions), may_equal),
            "the cache is {}, but its new positions are {}", cache, fresh);
    require(may_equal(length[0], 1) || may_equal(length[0], cache[0]),
            "given {} lengths, expected 1 or one for each entry of the cache {}", length[0], cache);
    return arguments[0];
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    const auto& [dtype, shape] = lowering.result;
    const Field& cache = lowering.field(0);
    require(cache.is_load() && schedule.buffers[cache.operands[0].buffer].kind == Buffer::Kind::input,
            "the cache must be an input of the graph, or a view of one");
    for (int axis = 0; axis < shape.size(); ++axis)
      require(shape[axis] == 1 || cache.operands[0].strides[axis] != 0,
              "the cache has stride 0 on axis {}, so its elements overlap", axis);
    const Dims& extents = lowering.arguments[1].shape;
    if (element_count(extents) == 0) return cache;
    const Append nest{shape[shape.size() - 2]};
    require(extents[shape.size() - 2] <= nest.capacity, "the cache {} is too small for its new positions {}", shape,
            extents);
    const Source fresh = schedule.source(lowering.field(1), dtype);
    const Source length = over_batch(schedule.source(lowering.field(2), lowering.field(2).dtype), batch_of(shape));
    schedule.add({nest, extents, {fresh, length}, {}, {}, {cache.operands[0]}});
    return cache;
  }
};

void require_cache(const Value& cache, const Value& scales, const Value& fresh, std::string_view name) {
  require(static_cast<bool>(cache), "the cache has no {}s", name);
  require(fresh.rank() >= 2 && cache.rank() == fresh.rank(),
          "the cache's {0}s are {1} and the new {0}s are {2}, expected one rank of 2 or more", name, cache.shape(),
          fresh.shape());
  const bool has_bytes = cache.dtype() == s8 || cache.dtype() == f8e4m3 || cache.dtype() == f8e5m2;
  require(has_bytes || expr::compute_type(cache.dtype()) == f32,
          "the cache's {}s are {}, expected f32, f16, bf16, s8, f8e4m3 or f8e5m2", name, cache.dtype());
  require(has_bytes == static_cast<bool>(scales), "the cache's {}s are {}, so they {} scales", name, cache.dtype(),
          scales ? "take no" : "need");
  require(!scales || scales.dtype() == f32, "the cache's {} scales are {}, expected f32", name,
          scales ? scales.dtype() : f32);
}

}  // namespace

void check_length(const Step& step, int64_t length) {
  const int64_t capacity = step.as<Append>()->capacity, positions = step.extents[step.extents.size() - 2];
  require(length >= 0 && length <= capacity - positions,
          "{} new positions do not fit a cache of length {} and capacity {}", positions, length, capacity);
}

std::vector<bool> written_nodes(const Network& network) {
  std::vector<bool> written(network.nodes.size());
  for (size_t id = written.size(); id-- > 0;)
    if (const Node& node = network.nodes[id]; node.as<AppendToCache>() || (written[id] && node.op))
      written[node.inputs[0]] = true;
  return written;
}

}  // namespace ops

Value cached_attention(const Value& q, const Value& k, const Value& v, const KeyValueCache& cache,
                       const AttentionOptions& options) {
  return ops::as_operator("cached_attention", [&] {
    ops::require_same_type(q.dtype(), k.dtype(), "k");
    ops::require_same_type(q.dtype(), v.dtype(), "v");
    ops::require_cache(cache.keys, cache.key_scales, k, "key");
    ops::require_cache(cache.values, cache.value_scales, v, "value");
    ops::require_same_type(cache.keys.dtype(), cache.values.dtype(), "the cache of values");
    require(q.rank() == k.rank() && q.rank() == v.rank(), "q, k and v are {}, {} and {}, expected one rank", q.shape(),
            k.shape(), v.shape());
    require(static_cast<bool>(cache.length), "the cache has no length");
    require((cache.length.dtype() == s32 || cache.length.dtype() == s64) && cache.length.rank() <= (q.rank() > 2),
            "the length is {} {}, expected s32 or s64: one number, or one for each entry of a batch",
            cache.length.dtype(), cache.length.shape());

    const Value length = unsqueeze(cache.length, subrange(identity_order(q.rank()), cache.length.rank(), q.rank()));
    std::vector<Value> extras;
    const auto appended = [&](const Value& memory, const Value& scales, Value fresh) {
      if (scales) {
        fresh = cast(fresh, f32);
        const Quantization fit = fit_quantization(fresh, memory.dtype(), {-1});
        extras.push_back(ops::add_node<ops::AppendToCache>({scales, fit.scale, length}));
        fresh = quantize(fresh, memory.dtype(), fit);
      }
      return ops::add_node<ops::AppendToCache>({memory, cast(fresh, memory.dtype()), length});
    };
    const Value keys = appended(cache.keys, cache.key_scales, k),
                values = appended(cache.values, cache.value_scales, v);
    extras.insert(extras.end(), {length, k, v});
    return ops::add_attention(q, keys, values, options, extras);
  });
}

}  // namespace kiln
