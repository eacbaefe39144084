// Attention and rotary position embeddings.
#include <kiln/decoding.hpp>
#include <limits>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

/// An input as [batch, heads, positions, head size]. One of rank 3 has its heads side by side on the last axis.
Value split_heads(const Node& node, int input, std::string_view heads_attribute) {
  if (node[0].rank() != 3) return node.input(input, 4);
  const Value x = node.input(input, 3);
  const Value heads = integer(node.graph(), node.positive(heads_attribute));
  return transpose(reshape_to(x, {size_at(x, 0), size_at(x, 1), heads, size_at(x, 2) / heads}), {0, 2, 1, 3});
}

/// Gives a result the form that input 0 has.
Value join_heads(const Node& node, const Value& y) {
  if (node[0].rank() != 3) return y;
  return reshape_to(transpose(y, {0, 2, 1, 3}), {size_at(y, 0), size_at(y, 2), size_at(y, 1) * size_at(y, 3)});
}

/// Joins the node's mask, its causality if `with_causality`, and the lengths of its padded keys. May be no value.
Value mask_of(const Node& node, const Value& q, const Value& k, bool with_causality) {
  Value mask = node.optional(3);
  const bool is_additive = mask && mask.dtype() != boolean;
  const Operand hidden = is_additive ? Operand(minus_infinity) : Operand(0);
  if (is_additive) mask = cast(mask, q.dtype());
  // From opset 24 on, a mask may stop short of the last keys.
  if (mask && mask.rank() > 0 && node.opset() >= 24 &&
      (mask.shape().back() == dynamic || mask.shape().back() != k.shape()[2]))
    mask = pad_axis(mask, -1, integer(node.graph(), 0), size_at(k, 2) - size_at(mask, -1), hidden);
  const auto keep_only = [&](const Value& visible) { mask = mask ? where(visible, mask, hidden) : visible; };
  const Value key = arange(0, size_at(k, 2));
  if (with_causality)
    keep_only(less_equal(key, node.optional(4) ? positions(q, 2) + size_at(node[4], 2) : positions(q, 2)));
  if (node.optional(6)) keep_only(less(key, along(node.input(6, 1), 0, 4)));
  return mask;
}

Results convert_attention(const Node& node) {
  const Value q = split_heads(node, 0, "q_num_heads");
  Value k = split_heads(node, 1, "kv_num_heads");
  Value v = split_heads(node, 2, "kv_num_heads");
  const bool has_past = node.optional(4) || node.optional(5);
  if (has_past) {
    k = concat({node[4], k}, 2);
    v = concat({node[5], v}, 2);
  }
  const bool is_causal = node.flag("is_causal");
  const double cap = node.number("softcap", 0);
  const auto scale = node.has("scale") ? std::optional(node.number("scale")) : std::nullopt;
  if (cap <= 0 && !node.wants(3)) {
    // Past keys shift the diagonal, which takes a mask.
    const Value mask = mask_of(node, q, k, is_causal && has_past);
    return {join_heads(node, attention(q, k, v, {mask, is_causal && !has_past, scale})), k, v};
  }

  // The scores are capped or asked for, so they are spelled out.
  const Value heads = size_at(q, 1);
  const auto for_each_head = [&](const Value& x) { return repeat_each(x, 1, heads / size_at(x, 1), heads); };
  const Operand factor = scale ? Operand(*scale) : Operand(rsqrt(cast(size_at(q, 3), q.dtype())));
  const Value scores = matmul(q, transpose(for_each_head(k), {0, 1, 3, 2})) * factor;
  const Value capped = cap > 0 ? tanh(scores / cap) * cap : scores;
  const Value mask = mask_of(node, q, k, is_causal);
  const Value masked = !mask ? capped : mask.dtype() == boolean ? where(mask, capped, minus_infinity) : capped + mask;
  const Value weights = softmax(masked);
  const int64_t mode = node.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) invalid("qk_matmul_output_mode is {}; expected 0 to 3", mode);
  const Value stages[] = {scores, capped, masked, weights};
  return {join_heads(node, matmul(weights, for_each_head(v))), k, v, stages[mode]};
}

Results convert_rotary_embedding(const Node& node) {
  const Value x = split_heads(node, 0, "num_heads");
  const auto table = [&](int input) {
    return unsqueeze(node.optional(3) ? gather(node.input(input, 2), node.input(3, 2)) : node.input(input, 3), {1});
  };
  const Value cosine = table(1);
  const int64_t width = node.integer("rotary_embedding_dim", 0) ? node.positive("rotary_embedding_dim") : x.shape()[3];
  if (const int64_t pairs = cosine.shape().back(); pairs != dynamic && width != dynamic && 2 * pairs != width)
    invalid("its cosines have shape {}; expected {} on the last axis", to_string(node[1].shape()), width / 2);
  return join_heads(node, rotary_embedding(x, cosine, table(2), node.flag("interleaved")));
}

}  // namespace

Converters attention_converters() {
  return {{"Attention", convert_attention}, {"RotaryEmbedding", convert_rotary_embedding}};
}

}  // namespace kiln::onnx
