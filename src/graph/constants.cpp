#include "graph/constants.hpp"

#include <map>

#include "base/memory.hpp"
#include "base/resources.hpp"
#include "graph/plan.hpp"
#include "graph/scans.hpp"
#include "ops/bundle.hpp"
#include "ops/host.hpp"

namespace kiln::graph {
namespace {

using ops::Node;
using ops::Role;

ops::Source source_of(ops::Schedule& schedule, const Tensor& tensor) {
  return {schedule.constant(tensor), tensor.shape()};
}

Tensor tensor_of(const ops::Schedule& schedule, const ops::Access& access, const Dims& shape) {
  const Tensor& whole = schedule.buffers[access.buffer].tensor;
  auto* data = static_cast<std::byte*>(whole.data()) + access.offset * size_of(access.dtype);
  return {{data, access.dtype, shape, access.strides}, whole.owner()};
}

class Preparer {
 public:
  Preparer(ops::Network& network, const Target& target, int threads)
      : network_(network), nodes_(network.nodes), target_(target), threads_(threads) {}

  void fold_all() {
    drop_unused();
    count_uses();
    for (int id = 0; id < std::ssize(nodes_); ++id) fold(id);
    drop_unused();
  }

  void run() {
    fold_all();
    prepare_scans(network_, target_, threads_);
    drop_unused();
    count_uses();
    pack_weights();
    for (Node& node : nodes_)
      if (node.constant && !node.packed) make_private(*node.constant);
    drop_unused();
  }

 private:
  void drop_unused() {
    std::vector<bool> needed = network_.needed_nodes();
    for (const auto& port : network_.inputs) needed[port.node] = true;
    // Constants go first, since packed weights were added after their readers.
    std::vector<Node> kept;
    std::vector<int> moved_to(nodes_.size());
    for (const bool leaves : {true, false})
      for (size_t id = 0; id < needed.size(); ++id) {
        if (!needed[id] || nodes_[id].inputs.empty() != leaves) continue;
        needed[id] = false;
        moved_to[id] = static_cast<int>(kept.size());
        for (int& input : nodes_[id].inputs) input = moved_to[input];
        kept.push_back(std::move(nodes_[id]));
      }
    nodes_ = std::move(kept);
    for (auto* ports : {&network_.inputs, &network_.outputs})
      for (auto& port : *ports) port.node = moved_to[port.node];
  }

  void count_uses() {
    uses_.assign(nodes_.size(), 0);
    for (const Node& node : nodes_)
      for (int input : node.inputs) ++uses_[input];
    for (const auto& port : network_.outputs) ++uses_[port.node];
  }

  /// Frees a constant with its last use, so that a model's weights are never in memory twice.
  void release(int id) {
    if (--uses_[id] > 0 || !nodes_[id].constant) return;
    discard(*nodes_[id].constant);
    nodes_[id].constant.reset();
  }

  void fold(int id) {
    Node& node = nodes_[id];
    if (!node.op || node.as<ops::Bundle>() ||
        !std::ranges::all_of(node.inputs, [&](int input) { return nodes_[input].constant.has_value(); }))
      return;
    node.constant = node.blamed([&] { return computed(node); });
    for (int input : node.inputs) release(input);
    node.op = nullptr;
    node.inputs.clear();
    node.type.shape = node.constant->shape();
  }

  Tensor computed(const Node& node) const {
    const std::vector<ops::Argument> arguments = network_.arguments_of(node);
    const ops::TensorType type = node.op->infer(arguments);
    if (element_count(type.shape) == 0) return {type.dtype, type.shape};
    // A broadcast takes no memory, so a small model could otherwise ask for years of work on one.
    for (const ops::Argument& argument : arguments)
      if (element_count(argument.shape) > resources().bytes)
        fail(Error::Kind::out_of_memory,
             "out of memory: a constant of shape {} is larger than the {} bytes that Kiln may use", argument.shape,
             resources().bytes);
    ops::Schedule schedule;
    ops::Field field = lower_on_constants(schedule, *node.op, arguments, type);
    // A view of a large constant stays a view, and so does a broadcast. Small ones are read as row-major lists.
    const ops::Access result =
        ops::is_small({}, type) ? schedule.store(field, identity_order(type.shape.size())) : schedule.store(field);
    if (ops::Buffer& buffer = schedule.buffers[result.buffer]; buffer.kind == ops::Buffer::Kind::temporary)
      buffer = {.kind = ops::Buffer::Kind::constant, .tensor = Tensor(u8, {buffer.bytes})};
    Tensor tensor = tensor_of(schedule, result, type.shape);
    run_once(std::move(schedule), target_, threads_);
    return tensor;
  }

  /// Gives `use` the node's weights as sources, and of its other sources the types.
  void add_sources(ops::Step& use, const Node& node, ops::Schedule& schedule) const {
    use.sources.clear();
    for (int i = 0; i < std::ssize(node.inputs) && node.op->role(i) != Role::fused; ++i) {
      const Node& input = nodes_[node.inputs[i]];
      use.sources.push_back(node.op->role(i) == Role::weights ? source_of(schedule, *input.constant) : ops::Source{});
      use.sources.back().dtype = expr::storage_type(input.type.dtype);
    }
  }

  void pack_weights() {
    struct Job {
      int weights;
      ops::Step use;
      std::vector<int> readers;
      int64_t offset;
    };
    std::vector<Job> jobs;
    std::multimap<int, size_t> jobs_of_weights;
    int64_t total = 0;
    for (int id = 0; id < std::ssize(nodes_); ++id) {
      const Node& node = nodes_[id];
      if (node.inputs.size() < 2 || node.op->role(1) != Role::weights) continue;
      const int weights = node.inputs[1];
      const std::optional<Tensor>& tensor = nodes_[weights].constant;
      std::optional<ops::Step> use = node.op->weights_use(network_.arguments_of(node));
      if (!tensor || tensor->size() == 0 || !use) continue;
      ops::Schedule unused;
      add_sources(*use, node, unused);
      const auto [first, end] = jobs_of_weights.equal_range(weights);
      if (const auto same =
              std::find_if(first, end,
                           [&](const auto& job) {
                             const Node& other = nodes_[jobs[job.second].readers[0]];
                             return jobs[job.second].use.nest == use->nest &&
                                    jobs[job.second].use.sources[0].dtype == use->sources[0].dtype &&
                                    (use->sources.size() == 2 ||
                                     std::equal(node.inputs.begin() + 2, node.inputs.end(), other.inputs.begin() + 2));
                           });
          same != end) {
        jobs[same->second].readers.push_back(id);
        continue;
      }
      jobs_of_weights.emplace(weights, jobs.size());
      jobs.push_back({weights, *use, {id}, total});
      total += round_up(target_.packed_bytes(*use, use->sources[1]), cache_line) / 4;
    }

    // One block, in the order of use, so that even small weights lie on huge pages.
    const std::shared_ptr<std::byte> pages = allocate_pages(total * size_of(f32));
    const Tensor block(view(pages.get(), f32, {total}), pages);
    for (Job& job : jobs) {
      ops::Schedule schedule;
      ops::Access place = schedule.constant(block);
      place.offset = job.offset;
      add_sources(job.use, nodes_[job.readers[0]], schedule);
      const ops::Source packed = target_.pack(schedule, job.use, job.use.sources[1], place);
      nodes_.push_back(
          {.type = nodes_[job.weights].type, .constant = tensor_of(schedule, packed, packed.shape), .packed = true});
      run_once(std::move(schedule), target_, threads_);
      nodes_.back().constant = target_.moved_in(*nodes_.back().constant);
      for (int reader : job.readers) {
        nodes_[reader].inputs[1] = static_cast<int>(nodes_.size()) - 1;
        release(job.weights);
      }
    }
  }

  /// Copies a tensor that others still refer to, keeping its broadcasts and its order in memory.
  static void make_private(Tensor& tensor) {
    if (is_sole_owner(tensor)) return;
    View distinct = tensor.view();
    for (int axis = 0; axis < distinct.shape.size(); ++axis)
      if (distinct.strides[axis] == 0) distinct.shape[axis] = std::min<int64_t>(distinct.shape[axis], 1);
    const Dims order = memory_order(distinct.shape, distinct.strides);
    const Tensor copy = Tensor::copy_of(
        {distinct.data, distinct.dtype, permuted(distinct.shape, order), permuted(distinct.strides, order)});
    const Dims strides = broadcast_strides(distinct.shape, dense_strides(distinct.shape, order), distinct.shape);
    tensor = {{copy.data(), copy.dtype(), tensor.shape(), strides}, copy.owner()};
  }

  ops::Network& network_;
  std::vector<Node>& nodes_;
  const Target& target_;
  int threads_;
  std::vector<int> uses_;
};

}  // namespace

void fold_constants(ops::Network& network, const Target& target, int threads) {
  Preparer(network, target, threads).fold_all();
}

void prepare_constants(ops::Network& network, const Target& target, int threads) {
  Preparer(network, target, threads).run();
}

}  // namespace kiln::graph
