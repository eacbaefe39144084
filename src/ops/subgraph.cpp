#include "ops/subgraph.hpp"

#include <algorithm>
#include <map>

#include "ops/gradient.hpp"

namespace kiln::ops {

Subgraph trace(const Graph& graph, const std::vector<TensorType>& parameters,
               const std::function<Values(const Values&)>& build) {
  const std::shared_ptr<Network>& outer = graph.network();
  Subgraph subgraph{std::make_shared<Network>()};
  Network& body = *subgraph.network;
  const int first = static_cast<int>(outer->nodes.size());
  std::map<int, int> copies;
  Values stand_ins;
  for (const TensorType& type : parameters) {
    stand_ins.emplace_back(outer, static_cast<int>(outer->nodes.size()));
    outer->nodes.push_back({.type = type});
    copies[stand_ins.back().node()] = body.add_input(text("parameter {}", body.inputs.size()), type);
  }
  const std::string label = outer->label;
  const Values results = build(stand_ins);
  outer->label = label;

  std::vector<int> pending;
  for (const Value& result : results) {
    require(result.network() == outer, "a result is an empty Value, or belongs to another graph");
    pending.push_back(result.node());
  }
  std::vector<bool> needed(outer->nodes.size() - first);
  while (!pending.empty()) {
    const int id = pending.back();
    pending.pop_back();
    if (id < first || needed[id - first] || !outer->nodes[id].op) continue;
    needed[id - first] = true;
    const Node& node = outer->nodes[id];
    pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    if (!node.composite) continue;
    pending.insert(pending.end(), node.composite->inputs.begin(), node.composite->inputs.end());
    pending.insert(pending.end(), node.composite->results.begin(), node.composite->results.end());
  }

  const auto copy_of = [&](int id) {
    const auto [entry, is_new] = copies.try_emplace(id);
    if (!is_new) return entry->second;
    // Other constants stay outside until the graph is compiled, so that they can have gradients.
    const Node& node = outer->nodes[id];
    if (node.constant && ((id >= first && !node.composite) || !is_float(node.type.dtype)))
      return entry->second = body.add_constant(*node.constant);
    subgraph.captured.emplace_back(outer, id);
    return entry->second = body.add_input(text("captured value {}", subgraph.captured.size()), node.type);
  };
  for (int i = 0; i < std::ssize(needed); ++i) {
    if (!needed[i]) continue;
    Node node = outer->nodes[first + i];
    for (int& input : node.inputs) input = copy_of(input);
    copies[first + i] = static_cast<int>(body.nodes.size());
    body.nodes.push_back(std::move(node));
  }
  for (int i = 0; i < std::ssize(needed); ++i) {
    if (!needed[i] || !outer->nodes[first + i].composite) continue;
    Composite composite = *outer->nodes[first + i].composite;
    for (std::vector<int>* ids : {&composite.inputs, &composite.results})
      for (int& id : *ids) id = id < 0 ? id : copy_of(id);
    body.nodes[copies[first + i]].composite = std::make_shared<const Composite>(std::move(composite));
  }
  for (const Value& result : results)
    body.outputs.push_back({text("result {}", body.outputs.size()), copy_of(result.node())});
  return subgraph;
}

Values replay(const Network& network, const Graph& graph, const Values& inputs, const Adjust& adjust) {
  Values values(network.nodes.size());
  for (size_t port = 0; port < inputs.size(); ++port) values[network.inputs[port].node] = inputs[port];
  const auto values_of = [&](const std::vector<int>& ids) {
    Values list;
    for (int id : ids) list.push_back(id < 0 ? Value() : values[id]);
    return list;
  };
  const auto is_complete = [](const Values& list) { return std::ranges::all_of(list, &Value::operator bool); };
  const std::string label = graph.network()->label;
  std::map<int, Values> parts;
  for (int id = 0; id < std::ssize(values); ++id) {
    const Node& node = network.nodes[id];
    if (node.constant) values[id] = {graph.network(), graph.network()->add_constant(*node.constant)};
    Values arguments = values_of(node.inputs);
    if (!node.op || !is_complete(arguments)) continue;
    if (adjust) adjust(id, arguments);
    graph.network()->label = node.label;
    values[id] = node.as<Part>() ? parts[node.inputs[0]][node.as<Part>()->index] : add_node(node.op, arguments);
    if (node.as<Bundle>()) parts[id] = parts_of(values[id]);
  }
  for (const Node& node : network.nodes)
    if (const auto& composite = node.composite; composite && is_complete(values_of(composite->results)))
      set_gradient(values_of(composite->results), values_of(composite->inputs), composite->gradient);
  graph.network()->label = label;
  return values;
}

Network with_constants(const Network& body, const Network& outer, std::vector<int>& captured) {
  Network copy = body;
  const size_t parameters = body.inputs.size() - captured.size();
  copy.inputs.resize(parameters);
  for (size_t port = parameters; const int id : std::exchange(captured, {})) {
    const Network::Port& input = body.inputs[port++];
    copy.nodes[input.node].constant = outer.nodes[id].constant;
    if (outer.nodes[id].constant) {
      copy.nodes[input.node].type = outer.nodes[id].type;
    } else {
      copy.inputs.push_back(input);
      captured.push_back(id);
    }
  }
  return copy;
}

}  // namespace kiln::ops
