// Operators for language models that generate a few positions at a time.
#pragma once

#include <kiln/ops.hpp>

namespace kiln {

/// The caller's memory for the keys and values of earlier positions. Each tensor is an input of the graph, or a view
/// of one, and a run writes into it. Positions from the length on need not be initialized.
struct KeyValueCache {
  /// [..., heads, capacity, head size], in f32, f16 or bf16, or with scales in s8, f8e4m3 or f8e5m2.
  Value keys, values;
  /// How many positions it holds before the run: s32 or s64, one number or one for each entry of the first axis.
  /// It is read when the program runs, so a new length needs no new plan.
  Value length;
  /// f32 [..., heads, capacity, 1]. Each key and value of an 8-bit cache is scaled to fill its type's range.
  Value key_scales = {}, value_scales = {};
};

/// Writes k and v, which have one position for each query, after those that the cache holds, and attends to all of
/// them. With `causal`, query i sees keys 0 to length + i. A mask broadcasts to [..., queries, capacity].
/// The run throws if the new positions don't fit.
KILN_API Value cached_attention(const Value& q, const Value& k, const Value& v, const KeyValueCache& cache,
                                const AttentionOptions& options = {.causal = true});

/// Turns pairs (a, b) on the last axis into (a cos - b sin, a sin + b cos). `cosine` and `sine` have one entry for each
/// of n pairs on their last axis, and broadcast on the others. Pair i is elements i and n + i or, if `interleaved`,
/// 2i and 2i + 1. Elements from 2n on are kept.
KILN_API Value rotary_embedding(const Value& x, const Value& cosine, const Value& sine, bool interleaved = false);

/// For mixtures of experts: each row of x [rows, depth] times the matrices that its indices pick from weights
/// [matrices, depth, columns]. Indices [rows] give [rows, columns], and [rows, picks] give [rows, picks, columns].
/// Only the matrices that are picked are read, each once for a batch of its rows.
KILN_API Value grouped_matmul(const Value& x, const Value& weights, const Value& indices);

}  // namespace kiln
