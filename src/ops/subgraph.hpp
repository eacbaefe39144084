// The networks that loops and branches hold.
#pragma once

#include <functional>

#include "ops/bundle.hpp"

namespace kiln::ops {

using Values = std::vector<Value>;

inline Values chained(Values first, std::span<const Value> second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Subgraph {
  std::shared_ptr<Network> network;  ///< Its inputs are its parameters, and then what it captured.
  Values captured;
};

/// Calls `build` on stand-ins for the parameters, and copies out the nodes that it adds to the graph.
Subgraph trace(const Graph& graph, const std::vector<TensorType>& parameters,
               const std::function<Values(const Values&)>& build);

/// Adds a network's operators to a graph, on these inputs, and gives a value for each node. One that follows from an
/// empty Value is empty. `adjust` may change a node's arguments first.
using Adjust = std::function<void(int node, Values& arguments)>;
Values replay(const Network& network, const Graph& graph, const Values& inputs, const Adjust& adjust = {});

/// A copy of a body that holds the constants among the values that it captured, which it then lacks as inputs.
/// `captured` are nodes of `outer`, and loses those too.
Network with_constants(const Network& body, const Network& outer, std::vector<int>& captured);

}  // namespace kiln::ops
