// The nodes of a graph, in an order in which they can be computed.
#pragma once

#include <string>

#include "ops/operator.hpp"

namespace kiln::ops {

struct Composite;

struct Node {
  std::shared_ptr<const Operator> op;  ///< Null for inputs and constants.
  std::vector<int> inputs;
  TensorType type;
  std::optional<Tensor> constant;
  bool packed = false;                ///< Whether the constant is in a target's format.
  std::optional<Tensor> known_sizes;  ///< Of a list of sizes, those that are static.
  std::string label;
  /// What `grad` sees in place of `op` and `inputs`. A result that was computed from constants keeps its past here.
  std::shared_ptr<const Composite> composite;

  template <class Op>
  const Op* as() const {
    return dynamic_cast<const Op*>(op.get());
  }
  Argument argument() const { return {type, constant ? &*constant : known_sizes ? &*known_sizes : nullptr}; }
  /// Runs `work`, and puts the node's name before the message of any error.
  template <class Work>
  auto blamed(const Work& work) const {
    try {
      return work();
    } catch (const Error& error) {
      fail(error.kind(), "{}{}: {}", op->name(), label.empty() ? "" : text(" {:?}", label), error.what());
    }
  }
};

class Network {
 public:
  struct Port {
    std::string name;
    int node;
  };

  std::vector<Node> nodes;
  std::vector<Port> inputs, outputs;
  std::string label;

  const Node& at(int node) const;
  int add_input(std::string name, TensorType type);
  int add_constant(Tensor elements);
  /// Checks the arguments. Where the result is small and follows from constants, the node is that constant.
  int add(std::shared_ptr<const Operator> op, std::vector<int> arguments);

  std::vector<Argument> arguments_of(const Node& node) const;
  /// For each node, the nodes that the outputs need and that read its elements: once for each time that they do.
  /// -1 stands for an output.
  std::vector<std::vector<int>> readers() const;
  std::vector<bool> needed_nodes() const;

 private:
  int push(Node node);
};

}  // namespace kiln::ops
