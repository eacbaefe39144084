#include "ops/control.hpp"

#include <algorithm>
#include <kiln/control.hpp>

#include "ops/gradient.hpp"
#include "ops/matmul.hpp"

namespace kiln {
namespace ops {
namespace {

TensorType type_of(const Value& value) { return {value.dtype(), value.shape()}; }
const TensorType& output_type(const Network& network, size_t port) {
  return network.nodes[network.outputs[port].node].type;
}
TensorType stacked(const TensorType& type, int64_t turns) { return {type.dtype, joined({turns}, type.shape)}; }

/// Also checks the sequence's length against `turns`, and notes it there.
TensorType slice_type(const TensorType& sequence, int64_t& turns) {
  require(!sequence.shape.empty(), "a sequence has rank 0, expected an axis to go along");
  require(may_equal(turns, sequence.shape[0]), "the sequences have {} and {} positions", turns, sequence.shape[0]);
  turns = std::max(turns, sequence.shape[0]);
  return {sequence.dtype, without(sequence.shape, 1)};
}

/// The type that covers two, with the sizes in which they differ dynamic.
TensorType either(const TensorType& a, const TensorType& b, const std::string& what) {
  require(a.dtype == b.dtype, "{} is {} or {}, expected one type", what, a.dtype, b.dtype);
  if (a.shape.size() != b.shape.size()) unsupported("{} is {} or {}, but ranks are static", what, a.shape, b.shape);
  TensorType type = a;
  for (int axis = 0; axis < a.shape.size(); ++axis)
    if (a.shape[axis] != b.shape[axis]) type.shape[axis] = dynamic;
  return type;
}

Value single(const Value& x, DType dtype, std::string_view argument) {
  require(x.dtype() == dtype && std::ranges::all_of(x.shape(), [](int64_t size) { return may_equal(size, 1); }),
          "{} is {} {}, expected one {} element", argument, x.dtype(), x.shape(), dtype);
  return reshape(x, Dims());
}

/// Sends `grad` to the operator's own rule, or its refusal. Otherwise the parts would pass for constants.
Values add_with_rule(const std::shared_ptr<const Bundle>& op, const Values& inputs) {
  Values parts = add_bundle(op, inputs);
  set_gradient(parts, inputs, [op](const Backward& backward) { return op->gradient(backward); });
  return parts;
}

int output_of(Network& body, int node) {
  const auto port = std::ranges::find(body.outputs, node, &Network::Port::node) - body.outputs.begin();
  if (port == std::ssize(body.outputs)) body.outputs.push_back({text("result {}", port), node});
  return static_cast<int>(port);
}

/// Offers each product, with what is added to it, as a further output. The gradient reads those instead of multiplying
/// again, and nothing else pays for them.
void offer_products(Network& body) {
  const std::vector<std::vector<int>> readers = body.readers();
  for (int id = 0; id < std::ssize(body.nodes); ++id) {
    if (!body.nodes[id].as<MatrixProduct>()) continue;
    const int reader = readers[id].size() == 1 ? readers[id][0] : -1;
    output_of(body, reader >= 0 && body.nodes[reader].op->name() == "add" ? reader : id);
  }
}

}  // namespace

ScanLoop::ScanLoop(std::shared_ptr<const Network> network, const Form& form) : body(std::move(network)), form(form) {
  const std::vector<bool> behind_sizes = nodes_behind_sizes(*body);
  for (const Network::Port& input : body->inputs) {
    if (behind_sizes[input.node] && std::ssize(gives_sizes_) < form.first_captured())
      unsupported("scan: a size in the body depends on the elements of a state or a sequence; use `loop`");
    gives_sizes_.push_back(behind_sizes[input.node]);
  }
  for (const Node& node : body->nodes)
    if (node.as<Interruption>()) unsupported("scan: the body holds '{}'; use `loop`", node.op->name());
}

std::vector<TensorType> ScanLoop::infer_parts(Arguments arguments) const {
  Graph graph;
  Values inputs;
  int64_t turns = dynamic;
  for (int i = 0; i < std::ssize(arguments); ++i) {
    const Argument& argument = arguments[i];
    const bool is_sequence = i >= form.states && i < form.first_captured();
    const TensorType type = is_sequence ? slice_type(argument, turns) : TensorType(argument);
    inputs.push_back(graph.input({}, type.dtype, type.shape));
    if (gives_sizes_[i] && argument.elements && is_fully_known(*argument.elements))
      inputs.back() = graph.constant(*argument.elements);
  }
  const Values values = replay(*body, graph, inputs);

  std::vector<TensorType> parts(arguments.begin(), arguments.begin() + form.states);
  for (int state = 0; state < form.states; ++state) {
    const TensorType next = type_of(values[body->outputs[state].node]);
    require(next.dtype == parts[state].dtype && std::ranges::equal(next.shape, parts[state].shape, may_equal),
            "state {} is {} {}, but the body makes it {} {}", state, parts[state].dtype, parts[state].shape, next.dtype,
            next.shape);
    parts.push_back(stacked(parts[state], turns));
  }
  for (int port = 0; port < std::ssize(body->outputs); ++port)
    parts.push_back(stacked(port < form.states ? parts[port] : type_of(values[body->outputs[port].node]), turns));
  return parts;
}

std::vector<TensorType> WhileLoop::infer_parts(Arguments) const {
  std::vector<TensorType> parts;
  for (int port = 1; port < std::ssize(body->outputs); ++port)
    parts.push_back(port <= states ? body->nodes[body->inputs[port].node].type
                                   : stacked(output_type(*body, port), dynamic));
  return parts;
}

std::vector<TensorType> Branch::infer_parts(Arguments) const {
  require(if_true->outputs.size() == if_false->outputs.size(), "its sides give {} and {} results",
          if_true->outputs.size(), if_false->outputs.size());
  std::vector<TensorType> parts;
  for (size_t port = 0; port < if_true->outputs.size(); ++port)
    parts.push_back(either(output_type(*if_true, port), output_type(*if_false, port), text("result {}", port)));
  return parts;
}

}  // namespace ops

using ops::chained;
using ops::Values;

LoopResult scan(const Values& states, const Values& sequences, const ScanBody& body, bool reverse) {
  require(!sequences.empty(), "scan: given no sequences");
  ops::ScanLoop::Form form{static_cast<int>(states.size()), static_cast<int>(sequences.size()), reverse};
  std::vector<ops::TensorType> types;
  for (const Value& state : states) types.push_back(ops::type_of(state));
  for (int64_t turns = dynamic; const Value& sequence : sequences)
    types.push_back(ops::as_operator("scan", [&] { return ops::slice_type(ops::type_of(sequence), turns); }));
  const ops::Subgraph subgraph = ops::trace(sequences[0].graph(), types, [&](const Values& all) {
    const LoopResult turn = body({all.begin(), all.begin() + form.states}, {all.begin() + form.states, all.end()});
    require(turn.states.size() == states.size(), "scan: the body gives {} states, expected {}", turn.states.size(),
            states.size());
    require(!turn.goes_on, "scan: the body gives `goes_on`, but a scan can't stop early; use `loop`");
    return chained(turn.states, turn.outputs);
  });

  // An output that is a state, a slice or another output shares its memory.
  ops::Network& network = *subgraph.network;
  const std::vector<ops::Network::Port> outputs(network.outputs.begin() + form.states, network.outputs.end());
  network.outputs.resize(form.states);
  LoopResult result;
  std::vector<int> places;
  for (const auto& [name, node] : outputs) {
    const bool is_slice = node >= form.states && node < form.first_captured();
    result.outputs.push_back(is_slice ? sequences[node - form.states] : Value());
    places.push_back(is_slice             ? -1
                     : node < form.states ? form.before(node)
                                          : form.after(ops::output_of(network, node)));
  }
  ops::offer_products(network);

  // A sequence that is not read need not be computed. One is kept for its length.
  Values inputs = chained(chained(states, sequences), subgraph.captured);
  const std::vector<bool> needed = network.needed_nodes();
  for (int input = form.first_captured() - 1; input >= form.states && form.sequences > 1; --input) {
    if (needed[input]) continue;
    inputs.erase(inputs.begin() + input);
    network.inputs.erase(network.inputs.begin() + input);
    --form.sequences;
  }

  const Values parts = ops::add_with_rule(std::make_shared<const ops::ScanLoop>(subgraph.network, form), inputs);
  result.states = {parts.begin(), parts.begin() + form.states};
  for (size_t i = 0; i < places.size(); ++i)
    if (places[i] >= 0) result.outputs[i] = parts[places[i]];
  return result;
}

LoopResult loop(const Value& most_turns, const Value& condition, const Values& states, const LoopBody& body) {
  require(most_turns || condition, "loop: given neither the most turns nor a condition");
  Graph graph = (most_turns ? most_turns : condition).graph();
  const Value yes = graph.scalar(1, boolean);
  const Values limits = {
      most_turns ? ops::single(most_turns, s64, "loop: most_turns") : ops::value_of(INT64_MAX, yes, s64),
      condition ? ops::single(condition, boolean, "loop: the condition") : yes};
  std::vector<ops::TensorType> types = {{s64, {}}};
  for (const Value& state : states) types.push_back(ops::type_of(state));
  ops::Subgraph subgraph;
  for (bool is_settled = false; !std::exchange(is_settled, true);) {
    subgraph = ops::trace(graph, types, [&](const Values& all) {
      const LoopResult turn = body(all[0], {all.begin() + 1, all.end()});
      require(turn.states.size() == states.size(), "loop: the body gives {} states, expected {}", turn.states.size(),
              states.size());
      const Value goes_on = turn.goes_on ? ops::single(turn.goes_on, boolean, "loop: goes_on") : yes;
      return chained(chained({goes_on}, turn.states), turn.outputs);
    });
    for (size_t i = 1; i < types.size(); ++i) {
      const Dims shape =
          ops::either(types[i], ops::output_type(*subgraph.network, i), text("loop: state {}", i - 1)).shape;
      is_settled &= std::exchange(types[i].shape, shape) == shape;
    }
  }
  const auto count = static_cast<int>(states.size());
  const Values parts = ops::add_with_rule(std::make_shared<const ops::WhileLoop>(subgraph.network, count),
                                          chained(chained(limits, states), subgraph.captured));
  return {{parts.begin(), parts.begin() + count}, {parts.begin() + count, parts.end()}};
}

Values branch(const Value& condition, const BranchBody& if_true, const BranchBody& if_false) {
  const Value choice = ops::single(condition, boolean, "branch: the condition");
  if (const std::optional<Tensor> known = choice.constant()) return *known->data<bool>() ? if_true() : if_false();
  const ops::Subgraph first = ops::trace(choice.graph(), {}, [&](const Values&) { return if_true(); });
  const ops::Subgraph second = ops::trace(choice.graph(), {}, [&](const Values&) { return if_false(); });
  return ops::add_with_rule(std::make_shared<const ops::Branch>(first.network, second.network),
                            chained(chained({choice}, first.captured), second.captured));
}

}  // namespace kiln
