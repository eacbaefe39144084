#include "ops/bundle.hpp"

#include <algorithm>

namespace kiln::ops {

std::vector<Value> parts_of(const Value& bundle) {
  const Network& network = *bundle.network();
  const Node& node = network.at(bundle.node());
  std::vector<Value> parts;
  for (const TensorType& type : node.blamed([&] { return node.as<Bundle>()->infer_parts(network.arguments_of(node)); }))
    parts.push_back(add_node<Part>({bundle}, static_cast<int>(parts.size()), type));
  return parts;
}

std::vector<Value> add_bundle(std::shared_ptr<const Bundle> op, const std::vector<Value>& inputs) {
  const auto* host = dynamic_cast<const HostOperator*>(op.get());
  const Value bundle = add_node(std::move(op), inputs);
  std::vector<Value> parts = parts_of(bundle);
  if (!host || !std::ranges::all_of(inputs, [](const Value& input) { return input.constant().has_value(); }))
    return parts;
  std::vector<Tensor> known;
  for (const Value& input : inputs) known.push_back(input.constant().value());
  parts.clear();
  for (const Tensor& part : bundle.network()->at(bundle.node()).blamed([&] { return host->run(known); }))
    parts.push_back(bundle.graph().constant(part));
  return parts;
}

bool is_fully_known(const Tensor& elements) {
  return elements.dtype() != s64 ||
         std::count(elements.data<int64_t>(), elements.data<int64_t>() + elements.size(), unknown_size) == 0;
}

std::vector<bool> nodes_behind_sizes(const Network& network, const std::vector<bool>& ends) {
  std::vector<bool> behind(network.nodes.size());
  for (size_t id = behind.size(); id-- > 0;) {
    const Node& node = network.nodes[id];
    const bool passes = behind[id] && (ends.empty() || !ends[id]);
    for (int i = 0; i < std::ssize(node.inputs); ++i)
      if (const Role role = node.op->role(i); role == Role::sizes || (passes && role != Role::shape))
        behind[node.inputs[i]] = true;
  }
  return behind;
}

}  // namespace kiln::ops
