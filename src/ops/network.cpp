#include "ops/network.hpp"

#include <algorithm>

#include "ops/bundle.hpp"
#include "ops/gradient.hpp"
#include "ops/host.hpp"

namespace kiln::ops {

const Node& Network::at(int node) const {
  require(static_cast<size_t>(node) < nodes.size(), "this Value's graph was emptied by compile");
  return nodes[node];
}

int Network::push(Node node) {
  nodes.push_back(std::move(node));
  return static_cast<int>(nodes.size()) - 1;
}

int Network::add_input(std::string name, TensorType type) {
  inputs.push_back({std::move(name), push({.type = type})});
  return inputs.back().node;
}

int Network::add_constant(Tensor elements) {
  return push({.type = {elements.dtype(), elements.shape()}, .constant = elements});
}

std::vector<Argument> Network::arguments_of(const Node& node) const {
  std::vector<Argument> arguments;
  arguments.reserve(node.inputs.size());
  for (int input : node.inputs) arguments.push_back(at(input).argument());
  return arguments;
}

int Network::add(std::shared_ptr<const Operator> op, std::vector<int> arguments) {
  Node node{.op = std::move(op), .inputs = std::move(arguments), .label = label};
  std::vector<Argument> known = arguments_of(node);
  bool foldable = true;
  for (int i = 0; i < std::ssize(known); ++i) {
    const bool partly_known = nodes[node.inputs[i]].known_sizes.has_value();
    // An unknown size may be moved about, but not computed with.
    if (node.op->role(i) == Role::shape)
      foldable &= is_static(known[i].shape);
    else
      foldable &= known[i].elements && (!partly_known || node.op->copies(i));
  }

  std::optional<Tensor> elements = node.blamed([&] {
    for (int i = 0; i < std::ssize(known); ++i)
      require(
          !is_code(known[i].dtype) || node.op->copies(i) || node.op->reads_codes() || node.op->role(i) == Role::shape,
          "argument {} is {}, which is only for storage; cast or dequantize it first", i, known[i].dtype);
    node.type = node.op->infer(known);
    if (is_static(node.type.shape)) element_count(node.type.shape);
    std::optional<Tensor> sizes = node.op->from_shapes(known);
    return !sizes && foldable && is_small(known, node.type) ? evaluate_on_host(*node.op, known, node.type) : sizes;
  });
  if (!elements) return push(std::move(node));
  if (is_float(elements->dtype())) {
    const int id = add_constant(std::move(*elements));
    nodes[id].composite = std::make_shared<const Composite>(
        Composite{node.inputs, {id}, [op = node.op](const Backward& backward) { return op->gradient(backward); }});
    return id;
  }
  if (is_fully_known(*elements)) return add_constant(std::move(*elements));
  node.known_sizes = std::move(elements);
  return push(std::move(node));
}

std::vector<bool> Network::needed_nodes() const {
  std::vector<bool> needed(nodes.size());
  for (const Port& output : outputs) needed[output.node] = true;
  for (size_t id = nodes.size(); id-- > 0;)
    if (needed[id])
      for (int input : nodes[id].inputs) needed[input] = true;
  return needed;
}

std::vector<std::vector<int>> Network::readers() const {
  std::vector<std::vector<int>> readers(nodes.size());
  for (const Port& output : outputs) readers[output.node].push_back(-1);
  for (int id = static_cast<int>(nodes.size()) - 1; id >= 0; --id)
    for (int i = 0; i < std::ssize(nodes[id].inputs) && !readers[id].empty(); ++i)
      if (nodes[id].op->role(i) != Role::shape) readers[nodes[id].inputs[i]].push_back(id);
  return readers;
}

}  // namespace kiln::ops
