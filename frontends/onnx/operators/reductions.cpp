// Reductions, scans and losses.
#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

using Reduction = Value (*)(const Value&, const Dims&, bool);

/// Reduces x over the node's axes, which may be none.
Value reduce(const Node& node, Reduction reduction, const Value& x, bool always_keep_axes = false) {
  const Dims axes = node.known_integers("axes", 1);
  if (axes.empty() && node.flag("noop_with_empty_axes")) return x;
  return reduction(x, axes, always_keep_axes || node.flag("keepdims", true));
}

template <Reduction reduction>
Results convert_reduce(const Node& node) {
  return reduce(node, reduction, node[0]);
}

Results convert_log_sum_exp(const Node& node) {
  const Value x = widen(node[0]);
  const auto finite_peak = [&](bool keep_axes) {
    const Value peak = reduce(node, reduce_max, x, keep_axes);
    return where(is_inf(peak), 0, peak);
  };
  return cast(log(reduce(node, reduce_sum, exp(x - finite_peak(true)))) + finite_peak(false), node[0].dtype());
}

template <Value (*find)(const Value&, int, bool, bool)>
Results convert_arg(const Node& node) {
  return find(node[0], node.axis(node[0].rank(), 0), node.flag("keepdims", true), node.flag("select_last_index"));
}

Results convert_cumsum(const Node& node) {
  Value x = node[0];
  const int axis = from_front(node.known_integer(1), x.rank());
  const auto oriented = [&](const Value& v) {
    return node.flag("reverse") ? slice(v, {axis}, {-1}, {INT64_MIN}, {-1}) : v;
  };
  x = oriented(x);
  if (node.flag("exclusive")) {
    const Value zero = integer(node.graph(), 0);
    x = slice(pad_axis(x, axis, zero + 1, zero), {axis}, {0}, {-1});
  }
  return oriented(cumsum(x, axis));
}

Value negative_log_likelihood(const Node& node, const Value& log_probabilities) {
  Value target = cast(node[1], s64);
  Value counts = expand(node.graph().scalar(1, boolean), shape_of(target));
  if (node.has("ignore_index")) {
    counts = not_equal(target, node.integer("ignore_index"));
    target = where(counts, target, 0);
  }
  const Value weight = node.optional(2) ? where(counts, gather(node[2], target), 0) : cast(counts, node[0].dtype());
  const Value chosen = squeeze(gather_elements(log_probabilities, unsqueeze(target, {1}), 1), {1});
  Value loss = where(counts, -chosen * weight, 0);
  const int reduction = node.choice("reduction", {"mean", "sum", "none"});
  if (reduction == 2) return loss;
  const Value total = reduce_sum(widen(loss));
  return cast(reduction == 1 ? total : total / reduce_sum(widen(weight)), loss.dtype());
}

Results convert_cross_entropy(const Node& node) {
  const Value log_probabilities = log_softmax(node[0], 1);
  return {negative_log_likelihood(node, log_probabilities), log_probabilities};
}

}  // namespace

Converters reduction_converters() {
  return {
      {"ArgMax", convert_arg<argmax>},
      {"ArgMin", convert_arg<argmin>},
      {"CumSum", convert_cumsum},
      {"NegativeLogLikelihoodLoss", [](const Node& node) -> Results { return negative_log_likelihood(node, node[0]); }},
      {"ReduceL1", [](const Node& node) -> Results { return reduce(node, reduce_sum, abs(node[0])); }},
      {"ReduceL2",
       [](const Node& node) -> Results {
         return cast(sqrt(reduce(node, reduce_sum, square(widen(node[0])))), node[0].dtype());
       }},
      {"ReduceLogSum",
       [](const Node& node) -> Results {
         return cast(log(reduce(node, reduce_sum, widen(node[0]))), node[0].dtype());
       }},
      {"ReduceLogSumExp", convert_log_sum_exp},
      {"ReduceMax", convert_reduce<reduce_max>},
      {"ReduceMean", convert_reduce<reduce_mean>},
      {"ReduceMin", convert_reduce<reduce_min>},
      {"ReduceProd", convert_reduce<reduce_prod>},
      {"ReduceSum", convert_reduce<reduce_sum>},
      {"ReduceSumSquare", [](const Node& node) -> Results { return reduce(node, reduce_sum, square(node[0])); }},
      {"SoftmaxCrossEntropyLoss", convert_cross_entropy},
  };
}

}  // namespace kiln::onnx
