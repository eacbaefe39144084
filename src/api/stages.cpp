#include "api/stages.hpp"

#include <chrono>
#include <map>

#include "api/views.hpp"
#include "base/float_mode.hpp"
#include "gpu/driver.hpp"
#include "graph/patterns.hpp"
#include "graph/segments.hpp"
#include "ops/control.hpp"

namespace kiln {
namespace {

using Tensors = std::span<const Tensor>;
using Work = std::function<std::vector<Tensor>(Tensors, const RunOptions&)>;

std::vector<View> views_of(Tensors tensors) { return {tensors.begin(), tensors.end()}; }

Tensor on_host(const Tensor& tensor, const RunOptions& options) {
  if (is_host(tensor.view().device) && tensor.strides() == row_major_strides(tensor.shape())) return tensor;
  Tensor row_major(tensor.dtype(), tensor.shape());
  copy(tensor, row_major, is_host(tensor.view().device) ? nullptr : options.queue);
  return row_major;
}

bool is_true(const Tensor& flag, const RunOptions& options) {
  return *static_cast<const uint8_t*>(on_host(flag, options).data()) != 0;
}

/// Calls `run(options)`, and adds its steps to the end of any profile.
template <class Run>
std::vector<Tensor> profiled(const RunOptions& options, const Run& run) {
  if (!options.profile) return run(options);
  std::vector<StepInfo> steps, &all = *options.profile;
  RunOptions own = options;
  own.profile = &steps;
  std::vector<Tensor> results = run(own);
  const double start = all.empty() ? 0 : all.back().start + all.back().seconds;
  for (StepInfo& step : steps) step.start += start, all.push_back(std::move(step));
  return results;
}

std::vector<Tensor> run_program(const Program& program, Tensors inputs, const RunOptions& options) {
  return profiled(options, [&](const RunOptions& own) { return program.run_with(views_of(inputs), own); });
}

Work host_work(const ops::Node& node) {
  return [node](Tensors inputs, const RunOptions& options) {
    return profiled(options, [&](const RunOptions& own) {
      const auto began = std::chrono::steady_clock::now();
      std::vector<Tensor> copies;
      for (const Tensor& input : inputs) copies.push_back(on_host(input, own));
      const FloatMode mode(false);
      std::vector<Tensor> results = node.blamed([&] { return node.as<ops::HostOperator>()->run(copies); });
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - began;
      if (own.profile)
        own.profile->push_back({"host", std::string(node.op->name()), node.label, to_string(inputs[0].shape()),
                                "plain C++", 1, 0, 0, 0, time.count()});
      return results;
    });
  };
}

Work branch_work(const Program& if_true, const Program& if_false) {
  return [=](Tensors inputs, const RunOptions& options) {
    return is_true(inputs[0], options) ? run_program(if_true, inputs.subspan(1, if_true.inputs().size()), options)
                                       : run_program(if_false, inputs.last(if_false.inputs().size()), options);
  };
}

/// One output's turns on a new first axis.
Tensor stacked(const std::vector<Tensor>& turns, const Port& port, Device device, void* queue) {
  Dims shape = turns.empty() ? port.shape : turns[0].shape();
  std::ranges::replace(shape, dynamic, 0);
  Tensor whole(port.dtype, joined({std::ssize(turns)}, shape), device);
  View entry{whole.data(), port.dtype, shape, row_major_strides(shape), device};
  for (const Tensor& turn : turns) {
    require(turn.shape() == shape, "loop: an output is {} at one turn and {} at another", shape, turn.shape());
    copy(turn, entry, queue);
    const int64_t bytes = turn.size() * size_of(port.dtype);
    if (device.kind == Device::Kind::opencl)
      entry.offset += bytes;
    else
      entry.data = static_cast<std::byte*>(entry.data) + bytes;
  }
  return whole;
}

Work loop_work(const Program& body, int states) {
  return [=](Tensors inputs, const RunOptions& options) {
    const int64_t most_turns = *on_host(inputs[0], options).data<int64_t>();
    std::vector<Tensor> arguments(inputs.begin() + 1, inputs.end());
    std::vector<std::vector<Tensor>> outputs(body.outputs().size() - 1 - states);
    Tensor goes_on = std::exchange(arguments[0], Tensor(s64, {}));
    for (int64_t turn = 0; turn < most_turns && is_true(goes_on, options); ++turn) {
      *arguments[0].data<int64_t>() = turn;
      const std::vector<Tensor> results = run_program(body, arguments, options);
      goes_on = results[0];
      std::copy_n(results.begin() + 1, states, arguments.begin() + 1);
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i].push_back(results[1 + states + i]);
    }
    std::vector<Tensor> parts(arguments.begin() + 1, arguments.begin() + 1 + states);
    for (const std::vector<Tensor>& turns : outputs)
      parts.push_back(stacked(turns, body.outputs()[1 + parts.size()], body.device(), options.queue));
    return parts;
  };
}

/// The constants that bodies read move into them, and out of `reads`.
Work work_of(const ops::Network& whole, const ops::Node& node, std::vector<int>& reads, Device device,
             const CompileOptions& options) {
  if (node.as<ops::HostOperator>()) return host_work(node);
  const auto* loop = node.as<ops::WhileLoop>();
  reads.resize(loop ? 2 + loop->states : 1);
  auto next = node.inputs.begin() + std::ssize(reads);
  const auto compiled = [&](const ops::Network& body, int parameters) {
    std::vector<int> captured(next, next + (std::ssize(body.inputs) - parameters));
    next += std::ssize(captured);
    const std::shared_ptr<ops::Network> network = graph::rewrite_patterns(with_constants(body, whole, captured));
    reads.insert(reads.end(), captured.begin(), captured.end());
    return node.blamed([&] { return program_of(network, device, options); });
  };
  if (loop) return loop_work(compiled(*loop->body, 1 + loop->states), loop->states);
  const Program if_true = compiled(*node.as<ops::Branch>()->if_true, 0);
  return branch_work(if_true, compiled(*node.as<ops::Branch>()->if_false, 0));
}

}  // namespace

Stages::Stages(ops::Network network, Device device, const CompileOptions& options) : device_(device) {
  std::map<int, int> slots;
  const auto slots_of = [&](std::vector<int> nodes) {
    for (int& node : nodes) {
      const auto [entry, is_new] = slots.try_emplace(node, slots_.size());
      const bool is_constant = node >= 0 && network.nodes[node].constant;
      if (is_new) slots_.push_back(is_constant ? Tensor::copy_of(network.nodes[node].constant.value()) : Tensor());
      node = entry->second;
    }
    return nodes;
  };
  for (const ops::Network::Port& input : network.inputs) slots_of({input.node});

  CompileOptions inner = options;
  inner.keep_channels_last = false;
  std::vector<graph::Segment> segments = graph::cut_into_segments(network);
  for (graph::Segment& segment : segments) {
    Stage& stage = stages_.emplace_back();
    if (!segment.network)
      stage.run = work_of(network, network.nodes[segment.interruption], segment.reads, device, inner);
    stage.reads = slots_of(segment.reads);
    stage.writes = slots_of(segment.writes);
  }
  network = {};  // Now each weight can go as it is packed.
  for (size_t i = 0; i + 1 < segments.size(); ++i)
    if (segments[i].network)
      stages_[i].run = std::bind_front(run_program, program_of(segments[i].network, device, inner));
  last_ = program_of(segments.back().network, device, options);

  std::vector<size_t> last_uses(slots_.size());
  for (size_t i = 0; i < stages_.size(); ++i)
    for (const std::vector<int>* list : {&stages_[i].reads, &stages_[i].writes})
      for (int slot : *list) last_uses[slot] = i;
  for (int slot = 0; slot < std::ssize(slots_); ++slot) stages_[last_uses[slot]].frees.push_back(slot);
}

std::vector<Tensor> Stages::run(Views inputs, const Views* outputs, const RunOptions& options) const {
  require(is_host(device_) || !gpu::driver_of(device_).check_queue(options.queue),
          "this program waits for its own results, which a stream that is capturing a graph can't do");
  std::vector<Tensor> slots = slots_;
  for (size_t i = 0; i < inputs.size(); ++i) slots[i] = {inputs[i], nullptr};
  const auto arguments_of = [&](const Stage& stage) {
    std::vector<Tensor> arguments;
    for (int slot : stage.reads) arguments.push_back(slots[slot]);
    return arguments;
  };
  if (options.profile) options.profile->clear();
  RunOptions inner{.executor = options.executor, .profile = options.profile, .queue = options.queue};
  inner.copies_host_tensors = true;
  for (const Stage& stage : std::span(stages_).first(stages_.size() - 1)) {
    const std::vector<Tensor> results = stage.run(arguments_of(stage), inner);
    for (size_t i = 0; i < stage.writes.size(); ++i) slots[stage.writes[i]] = results[i];
    for (int slot : stage.frees) slots[slot] = {};
  }
  inner.allocate = options.allocate;
  const std::vector<Tensor> arguments = arguments_of(stages_.back());
  if (!outputs) return run_program(last_.value(), arguments, inner);
  return profiled(inner, [&](const RunOptions& own) {
    last_.value().run(views_of(arguments), *outputs, own);
    return std::vector<Tensor>();
  });
}

}  // namespace kiln
