// Operators that hold subgraphs.
#include <kiln/control.hpp>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

using Values = std::vector<Value>;

Values chained(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// A body's results from `first` on, of which some are states.
LoopResult split_results(const Values& results, size_t first, size_t states) {
  if (results.size() < first + states)
    invalid("its body has {} outputs; expected at least {}", results.size(), first + states);
  const auto outputs = results.begin() + static_cast<ptrdiff_t>(first + states);
  return {{outputs - static_cast<ptrdiff_t>(states), outputs}, {outputs, results.end()}};
}

Results convert_if(const Node& node) {
  // A model that is specialized on the condition never waits for it, and its sides may differ in rank.
  if (node[0].constant() || node.can_know(0))
    return node.inline_graph(node.known_integer(0) != 0 ? "then_branch" : "else_branch");
  return branch(
      node[0], [&] { return node.inline_graph("then_branch"); }, [&] { return node.inline_graph("else_branch"); });
}

Results convert_loop(const Node& node) {
  const Values states = node.inputs_from(2);
  const LoopResult result = loop(node.optional(0), node.optional(1), states, [&](const Value& turn, const Values& now) {
    const Values results = node.inline_graph("body", chained({turn, node.graph().scalar(1, boolean)}, now));
    LoopResult next = split_results(results, 1, states.size());
    if (node.optional(1)) next.goes_on = results[0];
    return next;
  });
  return chained(result.states, result.outputs);
}

Values scan_of(const Node& node, const Values& inputs, std::string_view directions) {
  const auto entry = [&](std::string_view name, size_t index) {
    const std::vector<int64_t> list = node.integers(name);
    if (!list.empty() && index >= list.size()) invalid("attribute {} has too few entries", name);
    return list.empty() ? 0 : list[index];
  };
  const auto reversed_if = [](int64_t flag, const Value& x) {
    return flag ? slice(x, {0}, {-1}, {INT64_MIN}, {-1}) : x;
  };
  const auto moved = [](const Value& x, int from, int to) {
    Dims order = axes_between(0, x.rank());
    order.erase(from);
    order.insert(to, from);
    return transpose(x, order);
  };
  const Values states(inputs.begin(), inputs.end() - node.positive("num_scan_inputs"));
  Values sequences;
  for (const Value& x : std::span(inputs).subspan(states.size())) {
    const size_t i = sequences.size();
    sequences.push_back(
        reversed_if(entry(directions, i), moved(x, from_front(entry("scan_input_axes", i), x.rank()), 0)));
  }
  LoopResult result = scan(states, sequences, [&](const Values& now, const Values& slices) {
    return split_results(node.inline_graph("body", chained(now, slices)), 0, states.size());
  });
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    Value& y = result.outputs[i];
    y = moved(reversed_if(entry("scan_output_directions", i), y), 0,
              from_front(entry("scan_output_axes", i), y.rank()));
  }
  return chained(result.states, result.outputs);
}

Results convert_scan(const Node& node) {
  const Values inputs = node.inputs_from(node.opset() < 9);
  if (node.positive("num_scan_inputs") > std::ssize(inputs))
    invalid("num_scan_inputs is {}, but it has {} inputs", node.integer("num_scan_inputs"), inputs.size());
  if (node.opset() >= 9) return scan_of(node, inputs, "scan_input_directions");
  // In opset 8, every input and output has a batch axis first.
  if (node.optional(0)) unsupported("sequence_lens is not supported");
  return scan({}, inputs,
              [&](const Values&, const Values& sample) {
                return LoopResult{{}, scan_of(node, sample, "directions")};
              })
      .outputs;
}

}  // namespace

Converters control_converters() { return {{"If", convert_if}, {"Loop", convert_loop}, {"Scan", convert_scan}}; }

}  // namespace kiln::onnx
