#include "check.hpp"

#include <algorithm>
#include <queue>
#include <set>
#include <unordered_map>

#include "errors.hpp"
#include "node.hpp"

namespace kiln::onnx {
namespace {

/// The node that makes each name, or `given` for an input or an initializer.
using Producers = std::unordered_map<std::string_view, size_t>;
constexpr size_t given = SIZE_MAX;

Producers find_producers(const GraphProto& graph) {
  Producers producers;
  const auto define = [&](const std::string& name, size_t node) {
    if (!name.empty() && !producers.emplace(name, node).second) invalid("{:?} is defined twice", name);
  };
  for (const ValueInfo& input : graph.inputs) define(input.name, given);
  for (const auto& [name, tensor] : graph.initializers) define(name, given);
  for (size_t node = 0; node < graph.nodes.size(); ++node)
    for (const std::string& name : graph.nodes[node].outputs) define(name, node);
  return producers;
}

/// Keeps the file's order as far as `needs`, the nodes that each one reads from, allows.
void sort_nodes(std::vector<NodeProto>& nodes, const std::vector<std::vector<size_t>>& needs) {
  std::vector<std::vector<size_t>> users(nodes.size());
  std::vector<size_t> waiting(nodes.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (const size_t need : needs[node]) users[need].push_back(node);
    waiting[node] = needs[node].size();
    if (waiting[node] == 0) ready.push(node);
  }
  std::vector<NodeProto> sorted;
  while (!ready.empty()) {
    const size_t node = ready.top();
    ready.pop();
    sorted.push_back(std::move(nodes[node]));
    for (const size_t user : users[node])
      if (--waiting[user] == 0) ready.push(user);
  }
  if (sorted.size() < nodes.size()) {
    // Each node that is left waits for another that is left, so walking back ends up on a cycle.
    size_t node = std::ranges::max_element(waiting) - waiting.begin();
    for (std::vector<bool> seen(nodes.size()); !seen[node];) {
      seen[node] = true;
      node = *std::ranges::find_if(needs[node], [&](size_t need) { return waiting[need] > 0; });
    }
    invalid("the graph has a cycle through {}", nodes[node].describe());
  }
  nodes = std::move(sorted);
}

class Checker {
 public:
  explicit Checker(ModelProto& model) : model_(model) {}

  void run() {
    if (model_.graph.outputs.empty()) invalid("the model has no outputs");
    check_closed(model_.graph, model_.opset, 0);
    if (missing_.empty()) return;
    std::string list;
    for (const std::string& name : missing_) list += fmt::format("{}{:?}", list.empty() ? "" : ", ", name);
    unsupported("the model uses operators that Kiln does not support: {}", list);
  }

 private:
  /// What a graph comes to once its subgraphs and functions are expanded.
  struct Summary {
    int64_t nodes = 0;
    int depth = 0;
    std::map<std::string, std::string> outer_names;  ///< Those that it does not define, each with a reader.
  };

  Summary check_closed(GraphProto& graph, int64_t opset, int depth) {
    Summary summary = check_graph(graph, opset, depth);
    for (const auto& [name, reader] : summary.outer_names) invalid("{} uses {:?}, which is not defined", reader, name);
    return summary;
  }

  Summary check_graph(GraphProto& graph, int64_t opset, int depth) {
    require_depth(depth);
    Summary summary;
    const Producers producers = find_producers(graph);
    std::vector<std::vector<size_t>> needs;
    for (NodeProto& node : graph.nodes) {
      needs.emplace_back();
      const auto read = [&](const std::string& name) {
        const auto producer = producers.find(name);
        if (producer == producers.end())
          summary.outer_names.emplace(name, node.describe());
        else if (producer->second != given)
          needs.back().push_back(producer->second);
      };
      const auto include = [&](const Summary& inner) {
        summary.nodes += inner.nodes;
        summary.depth = std::max(summary.depth, inner.depth + 1);
        for (const auto& [name, reader] : inner.outer_names) read(name);
      };
      for (const std::string& name : node.inputs)
        if (!name.empty()) read(name);
      const auto function = model_.functions.find(node.id());
      if (function != model_.functions.end()) {
        refuse_graphs(node.attributes);
        include(check_function(node.type, function->second, depth + 1));
      } else {
        check_operator(node, opset);
      }
      for (const auto& [name, attribute] : node.attributes)
        if (const auto* subgraph = std::get_if<std::shared_ptr<GraphProto>>(&attribute))
          include(check_graph(**subgraph, opset, depth + 1));
      if (++summary.nodes > max_nodes) unsupported("the model's functions expand to more than {} nodes", max_nodes);
    }
    for (const ValueInfo& output : graph.outputs)
      if (!producers.contains(output.name)) summary.outer_names.emplace(output.name, "an output");
    require_depth(summary.depth);
    sort_nodes(graph.nodes, needs);
    return summary;
  }

  const Summary& check_function(const std::string& name, FunctionProto& function, int depth) {
    const auto [entry, is_new] = functions_.try_emplace(&function);
    std::optional<Summary>& summary = entry->second;
    if (is_new) {
      refuse_graphs(function.defaults);
      if (function.opset == 0) function.opset = model_.opset;
      summary = check_closed(function.body, function.opset, depth);
    }
    if (!summary) invalid("function {:?} calls itself", name);
    return *summary;
  }

  void check_operator(const NodeProto& node, int64_t opset) {
    if (!converters().contains(node.qualified_type())) missing_.insert(node.qualified_type());
    if (!node.domain.empty()) return;
    if (opset == 0) invalid("the model is truncated or damaged: it imports no opset for {}", node.describe());
    // Opset 7 changed the rules of broadcasting. Not alone has stayed as it was in opset 1.
    if (opset > newest_opset || (opset < 7 && node.type != "Not"))
      unsupported("the model uses opset {}; Kiln supports 7 to {}", opset, newest_opset);
  }

  static void require_depth(int depth) {
    if (depth > max_nesting) unsupported("subgraphs and functions nest more than {} deep", max_nesting);
  }

  static void refuse_graphs(const Attributes& attributes) {
    for (const auto& [name, attribute] : attributes)
      if (std::holds_alternative<std::shared_ptr<GraphProto>>(attribute))
        unsupported("passing a graph to a function, as attribute {:?} does, is not supported", name);
  }

  ModelProto& model_;
  std::set<std::string> missing_;
  std::map<const FunctionProto*, std::optional<Summary>> functions_;  ///< Empty while being checked.
};

}  // namespace

void check_and_sort(ModelProto& model) { Checker(model).run(); }

}  // namespace kiln::onnx
