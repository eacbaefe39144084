// A step is one loop nest with formulas in its holes. Operators are lowered to steps, and targets run them.
#pragma once

#include <kiln/tensor.hpp>
#include <optional>
#include <variant>
#include <vector>

#include "base/shapes.hpp"
#include "expr/formula.hpp"

namespace kiln::ops {

class Network;
class Schedule;

/// A strided view of a buffer, in elements. With no buffer, its "addresses" are the numbers that Op::position gives.
struct Access {
  static constexpr int no_buffer = -1;

  int buffer = no_buffer;
  DType dtype = u8;
  int64_t offset = 0;
  Dims strides;

  friend bool operator==(const Access&, const Access&) = default;
};

/// An operand that a nest walks by its own rule, not in step with the output. It comes in its storage type. The two
/// of a product may differ: any of f32, f16 and bf16; any of s8 and u8; or both f64.
struct Source : Access {
  Dims shape;
  bool packed = false;  ///< Weights in the target's own format: the strides mean nothing.
  int zero_point = 0;   ///< Of a convolution's or a pool's integer image: it is subtracted from each element.
};

/// How a kernel slides. Each list has one entry for each sliding axis. Taps outside the source count for nothing.
struct Geometry {
  Dims kernel, strides, dilations, pad_before;

  int64_t source_index(int axis, int64_t output, int64_t tap) const {
    return output * strides[axis] - pad_before[axis] + tap * dilations[axis];
  }
  /// The range of an output's taps that fall on indices from `low` up to `high`.
  std::pair<int64_t, int64_t> taps_inside(int axis, int64_t output, int64_t low, int64_t high) const {
    const auto taps_below = [&](int64_t index) {
      const int64_t distance = index - source_index(axis, output, 0);
      return std::clamp<int64_t>(dilations[axis] == 1 ? distance : ceil_div(distance, dilations[axis]), 0,
                                 kernel[axis]);
    };
    return {taps_below(low), taps_below(high)};
  }
  friend bool operator==(const Geometry&, const Geometry&) = default;
};

/// The map nest, and with reduced axes the reduce nest. An output with stride 0 on those holds one value a row.
struct Loops {
  AxisSet reduced = 0;
  /// Bit i: output i takes the sum of its result over all rows, for each place in a row. See Target::sums_over_rows.
  uint32_t summed_outputs = 0;
  friend bool operator==(const Loops&, const Loops&) = default;
};

/// Extents [batch..., rows, columns]; sources [batch..., rows, depth] and [batch..., depth, columns].
struct Matmul {
  /// Source 1 holds codes, which stand for (code - zero point) * scale. Source 2 holds the scales and source 3 any zero
  /// points, as numbers, each [batch..., groups, columns]. `dequantize_sources` turns this into a plain product.
  struct Coding {
    DType format = s8;  ///< s8, u8 or a code.
    int64_t group = 0;  ///< The depth that one scale serves. The last group may be shorter.
    bool has_zero_points = false;
    /// Whether source 0 holds codes, with the last source as their scales, [batch..., rows, groups]. Otherwise it is a
    /// float.
    bool has_row_scales = false;
    DType row_format = s8;  ///< Or an 8-bit float. Then the weights are too, in one group and with no zero points.
    friend bool operator==(const Coding&, const Coding&) = default;
  };

  std::optional<Coding> coding;
  friend bool operator==(const Matmul&, const Matmul&) = default;
};

/// Extents [picks, rows, columns]. The sources are a product's, with one batch axis over its matrices, and then checked
/// indices [picks, rows] into that axis. It has no epilogue.
struct GroupedMatmul {
  Matmul product;
  friend bool operator==(const GroupedMatmul&, const GroupedMatmul&) = default;
};

/// Extents [N, outputs, spatial...]; sources [N, inputs, spatial...] and [outputs, inputs / groups, kernel...].
struct Convolution {
  Geometry geometry;
  int64_t groups = 1;
  friend bool operator==(const Convolution&, const Convolution&) = default;
};

/// A convolution's gradient by its weights. Extents [outputs, inputs / groups, kernel...]; sources dy
/// [N, outputs, spatial...] and x [N, inputs, spatial...], of one float type. The geometry is the convolution's.
struct ConvolutionWeights {
  Geometry geometry;
  int64_t groups = 1;
  friend bool operator==(const ConvolutionWeights&, const ConvolutionWeights&) = default;
};

/// Extents and source [N, C, spatial...].
struct Pooling {
  Geometry geometry;
  expr::Reducer reducer = expr::Reducer::sum;
  friend bool operator==(const Pooling&, const Pooling&) = default;
};

/// Extents [batch..., queries, value size]. Sources: q, k and v, each [batch..., positions, size], and then the
/// score's operands from 1 on, each [batch..., queries, keys]. The nest converts q, k and v to f32.
/// A second output, in f32 and with stride 0 on the last axis, takes each row's log-sum-exp: -infinity if it sees no
/// key. Such a step has no cache, and no epilogue is fused into it.
struct Attention {
  /// Which rows give zeros, where a plain softmax gives NaN.
  enum class Zeros : uint8_t { none, fully_masked, every_nan };

  expr::Formula score;  ///< Operand 0 is q . k.
  bool causal = false;
  Zeros zeros = Zeros::none;
  /// The last source is an integer "past", [batch..., 1, 1]. Only the keys below past + queries may be read, and with
  /// `causal`, query i sees keys 0 to past + i.
  bool cached = false;
  /// The two sources before that are f32 [batch..., keys, 1], by which the keys and the values are multiplied.
  bool scaled = false;
  DType format = f32;  ///< Of a cache's elements, for expr::decode.

  /// A sliding window: query i sees no keys but i - keys_before to i + keys_after, counted as for `causal`. A bound is
  /// `unbounded`, or less than the count of queries and keys together.
  static constexpr int64_t unbounded = int64_t{1} << 60;
  int64_t keys_before = unbounded, keys_after = unbounded;

  bool is_windowed() const { return keys_before != unbounded || keys_after != unbounded; }
  /// By the window and `causal`. These ranges reach past the keys and queries that there are.
  Range keys_seen(Range queries) const {
    return {queries.first - keys_before, queries.end + (causal ? 0 : keys_after)};
  }
  Range queries_seeing(Range keys) const { return {keys.first - (causal ? 0 : keys_after), keys.end + keys_before}; }
  /// How many sources follow the score's operands.
  int cache_sources() const { return cached + 2 * scaled; }
  friend bool operator==(const Attention&, const Attention&) = default;
};

/// With p = exp(score - log_sum_exp), or 0 where the score is -infinity, and s = p (dy . v - row_sum) scale:
/// dq = s k, dk = s' q and dv = p' dy. The extents are dy's. The outputs are dq, dk and dv, each of the whole shape of
/// its source, so nothing is summed over the batch, and in q's type or f32. There are no inputs and no epilogue.
struct AttentionGradient {
  /// The log-sum-exp and the rows' sums of dy * output are f32 [batch..., queries, 1]. The score's operands follow.
  enum SourceIndex { q, k, v, dy, log_sum_exp, row_sums, first_score_source };

  Attention forward;  ///< It has no cache.
  double scale = 1;   ///< The score's derivative by q . k.
  friend bool operator==(const AttentionGradient&, const AttentionGradient&) = default;
};

/// Extents and source 0 [batch..., positions, size]. Copies that into the output, further along the positions by
/// source 1, an integer [batch..., 1, 1]. Throws unless all of them then lie from 0 up to the capacity.
struct Append {
  int64_t capacity = 0;
  friend bool operator==(const Append&, const Append&) = default;
};

/// Running sums of the source.
struct Scan {
  int axis = 0;
  friend bool operator==(const Scan&, const Scan&) = default;
};

/// Source 0, which has the extents, with updates. Source 1 holds checked indices along the axis and source 2 the
/// updates; they have one shape, within the extents on the other axes. Updates to one place go in the order of the
/// axis. It has no epilogue.
struct Scatter {
  int axis = 0;
  std::optional<expr::Reducer> reducer;  ///< With none, an update replaces. With one, the type is a compute type.
  friend bool operator==(const Scatter&, const Scatter&) = default;
};

/// Throws unless each element of the source is from -size to size - 1. It has no output.
struct IndexCheck {
  int64_t size = 0;
  void check(int64_t index) const;
  friend bool operator==(const IndexCheck&, const IndexCheck&) = default;
};

/// Extents [turns]. Runs a body's steps at each turn, with the sources as its inputs and the outputs as its own. Each
/// of those has one stride, by which it moves from turn to turn.
struct Repeat {
  std::shared_ptr<const Schedule> body;
  const Network* network = nullptr;  ///< Names the body's steps.
  uint64_t alternating = 0;          ///< Bit i: operand i goes back and forth between two places instead.
  friend bool operator==(const Repeat&, const Repeat&) = default;
};

struct Step {
  std::variant<Loops, Matmul, GroupedMatmul, Convolution, ConvolutionWeights, Pooling, Attention, AttentionGradient,
               Append, Scan, Scatter, IndexCheck, Repeat>
      nest;
  Dims extents;  ///< Never empty of elements.
  std::vector<Source> sources;
  /// One result for each output. In any nest but Loops this is the epilogue: its operand 0 is the nest's own
  /// result, and inputs[0] only holds that place.
  expr::Formula formula;
  std::vector<Access> inputs, outputs;  ///< Their strides go with the extents.
  std::vector<int> nodes;               ///< The graph's nodes that it computes, the main one first.

  /// Set by the target: the first output lies in whole cache lines, and won't be read again while it could stay cached.
  bool may_bypass_cache = false;
  /// Whether it belongs to a Repeat's body, and so reads the same weights again and again.
  bool is_repeated = false;
  /// Set by a GPU target: for each access, the power of two up to 16 that its address is a multiple of.
  std::vector<int> alignments;

  template <class Nest>
  const Nest* as() const {
    return std::get_if<Nest>(&nest);
  }
  /// Of a convolution or a pool; otherwise null.
  Geometry* geometry() {
    if (auto* pooling = std::get_if<Pooling>(&nest)) return &pooling->geometry;
    return as<Convolution>() ? &std::get<Convolution>(nest).geometry : nullptr;
  }
  const Geometry* geometry() const { return const_cast<Step*>(this)->geometry(); }
  /// The type in which a nest with sources sums, and so that of its epilogue's operand 0: f32, f64 or s32.
  DType sum_type() const { return as<Matmul>() && as<Matmul>()->coding ? f32 : expr::compute_type(sources[0].dtype); }
  const Dims& output_shape(size_t i) const { return as<AttentionGradient>() ? sources[i].shape : extents; }
  AxisSet reduced() const { return as<Loops>() ? as<Loops>()->reduced : 0; }

  /// Visits the sources, the inputs and the outputs, in the order in which routines get their addresses.
  template <class Visit>
  void for_each_read(Visit visit) const {
    for (const Access& access : sources) visit(access);
    for (const Access& access : inputs) visit(access);
  }
  template <class Visit>
  void for_each_access(Visit visit) const {
    for_each_read(visit);
    for (const Access& access : outputs) visit(access);
  }
};

/// The size of the different elements that an access reaches over these extents.
int64_t distinct_bytes(const Access& access, const Dims& extents);

/// The number of `access` in the list, to which it is added if it is new.
int operand_number(std::vector<Access>& operands, const Access& access);

/// Copies a formula into another, numbering its operands by `into_operands`, and returns its results.
/// `substitute(id, node)` may give what stands for a node instead; its arguments have been copied.
template <class Substitute>
std::vector<expr::Expr> import_formula(expr::Formula& into, std::vector<Access>& into_operands,
                                       const expr::Formula& formula, const std::vector<Access>& operands,
                                       Substitute substitute) {
  return into.import(formula, [&](int id, expr::Node node) {
    if (const expr::Expr other = substitute(id, node); other.formula) return other;
    if (node.has_operand()) node.bits = operand_number(into_operands, operands[node.bits]);
    return into.add(node);
  });
}
std::vector<expr::Expr> import_formula(expr::Formula& into, std::vector<Access>& into_operands,
                                       const expr::Formula& formula, const std::vector<Access>& operands);

/// Drops the nodes and inputs that a Loops step's results don't need.
void prune(Step& step);

/// Sorts a Loops step's axes by their order in its main operand's memory, drops those of size 1 and merges those that
/// continue one another in every operand. One axis at least is left.
void simplify_axes(Step& step);

/// Whether two steps differ only in where their operands are.
bool same_work(const Step& a, const Step& b);

}  // namespace kiln::ops
