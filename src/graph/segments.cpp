#include "graph/segments.hpp"

#include <algorithm>
#include <map>

#include "ops/bundle.hpp"
#include "ops/cache.hpp"
#include "ops/host.hpp"

namespace kiln::graph {
namespace {

using ops::Node;
using ops::Role;

/// The nodes that have to be run before anything that reads them can be planned. Planning itself only does arithmetic
/// on short lists.
std::vector<bool> awaited_nodes(const ops::Network& network) {
  const std::vector<Node>& nodes = network.nodes;
  std::vector<bool> from_data(nodes.size()), is_heavy(nodes.size()), ends_heavy_work(nodes.size());
  for (size_t id = 0; id < nodes.size(); ++id) {
    const Node& node = nodes[id];
    from_data[id] = is_heavy[id] = node.as<ops::Bundle>() != nullptr;
    if (!node.op) from_data[id] = !node.constant;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const int input = node.inputs[i];
      if (node.op->role(i) == Role::shape || !from_data[input]) continue;
      const ops::TensorType& type = nodes[input].type;
      const bool is_list = !nodes[input].op && type.shape.size() == 1 && !is_float(type.dtype);
      const bool is_large =
          (!is_list && !ops::is_small({}, type)) || (node.inputs.size() > 1 && node.op->role(1) == Role::weights);
      from_data[id] = true;
      is_heavy[id] = is_heavy[id] || is_heavy[input] || is_large;
      // Floats would seldom come twice, and so make poor keys for plans.
      ends_heavy_work[id] = ends_heavy_work[id] || is_large || (is_heavy[input] && is_float(type.dtype));
    }
  }
  std::vector<bool> awaited = ends_heavy_work;
  const std::vector<bool> behind_sizes = nodes_behind_sizes(network, ends_heavy_work);
  for (size_t id = 0; id < nodes.size(); ++id) {
    const bool is_on_host = nodes[id].as<ops::Part>() && nodes[nodes[id].inputs[0]].as<ops::Interruption>();
    awaited[id] = nodes[id].as<ops::Interruption>() || (awaited[id] && behind_sizes[id] && !is_on_host);
  }
  return awaited;
}

class Cutter {
 public:
  explicit Cutter(const ops::Network& whole) : whole_(whole), nodes_(whole.nodes), written_(ops::written_nodes(whole)) {
    // A node's level counts the waits before it. It runs in the latest segment that its readers allow.
    const std::vector<bool> awaited = awaited_nodes(whole);
    std::vector<int> levels(nodes_.size());
    int last = 0;
    for (size_t id = 0; id < nodes_.size(); ++id) {
      for (int input : nodes_[id].inputs) levels[id] = std::max(levels[id], levels[input] + awaited[input]);
      last = std::max(last, levels[id] + awaited[id]);
    }
    homes_.assign(nodes_.size(), last);
    for (size_t id = nodes_.size(); id-- > 0;) {
      if (awaited[id]) homes_[id] = levels[id];
      for (int input : nodes_[id].inputs) homes_[input] = std::min(homes_[input], homes_[id]);
    }
    drafts_.resize(last + 1);
  }

  std::vector<Segment> run() {
    Draft& last = drafts_.back();
    if (!whole_.inputs.empty()) copy_in(last, whole_.inputs[0].node);  // Its layout may decide the outputs'.
    std::map<int, size_t> places;                                      // Of each interruption in its level.
    for (int id = 0; id < std::ssize(nodes_); ++id) {
      const Node& node = nodes_[id];
      if (node.as<ops::Part>()) homes_[id] = homes_[node.inputs[0]];
      Draft& draft = drafts_[homes_[id]];
      if (node.as<ops::Interruption>()) {
        for (int input : node.inputs) offer(input);
        places[id] = draft.interruptions.size();
        draft.interruptions.push_back({nullptr, id, node.inputs});
      } else if (node.as<ops::Part>() && places.contains(node.inputs[0])) {
        std::vector<int>& writes = draft.interruptions[places[node.inputs[0]]].writes;
        const size_t index = node.as<ops::Part>()->index;
        writes.resize(std::max(writes.size(), index + 1), -1);
        writes[index] = id;
      } else if (node.op) {
        compute_in(draft, id);
      }
    }
    for (const auto& [name, node] : whole_.outputs)
      last.segment.network->outputs.push_back({name, copy_in(last, node)});

    std::vector<Segment> segments;
    for (Draft& draft : drafts_) {
      if (!draft.segment.network->outputs.empty()) segments.push_back(std::move(draft.segment));
      std::ranges::move(draft.interruptions, std::back_inserter(segments));
    }
    return segments;
  }

 private:
  /// One level's network, and the interruptions that follow it.
  struct Draft {
    Segment segment = {std::make_shared<ops::Network>()};
    std::map<int, int> copies;
    std::vector<Segment> interruptions;
  };

  int compute_in(Draft& draft, int id) {
    Node copy = nodes_[id];
    for (int& input : copy.inputs) input = copy_in(draft, input);
    draft.segment.network->nodes.push_back(std::move(copy));
    return draft.copies[id] = static_cast<int>(draft.segment.network->nodes.size()) - 1;
  }

  int copy_in(Draft& draft, int id) {
    if (const auto found = draft.copies.find(id); found != draft.copies.end()) return found->second;
    // A run writes through the view of a cache, so that can't be handed on as a copy.
    if (nodes_[id].constant || (nodes_[id].op && written_[id])) return compute_in(draft, id);
    offer(id);
    draft.segment.reads.push_back(id);
    const auto port = std::ranges::find(whole_.inputs, id, &ops::Network::Port::node);
    return draft.copies[id] = draft.segment.network->add_input(
               port == whole_.inputs.end() ? nodes_[id].label : port->name, nodes_[id].type);
  }

  /// Makes a node an output of the network that computes it, if one does.
  void offer(int id) {
    const Node& node = nodes_[id];
    if (!node.op || (node.as<ops::Part>() && nodes_[node.inputs[0]].as<ops::Interruption>())) return;
    Draft& home = drafts_[homes_[id]];
    if (std::ranges::count(home.segment.writes, id) > 0) return;
    home.segment.writes.push_back(id);
    home.segment.network->outputs.push_back({node.label, home.copies.at(id)});
  }

  const ops::Network& whole_;
  const std::vector<Node>& nodes_;
  const std::vector<bool> written_;
  std::vector<int> homes_;
  std::vector<Draft> drafts_;
};

}  // namespace

bool needs_segments(const ops::Network& network) { return std::ranges::count(awaited_nodes(network), true) > 0; }

std::vector<Segment> cut_into_segments(const ops::Network& network) { return Cutter(network).run(); }

}  // namespace kiln::graph
