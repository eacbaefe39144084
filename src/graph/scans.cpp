#include "graph/scans.hpp"

#include <map>
#include <set>

#include "graph/constants.hpp"
#include "graph/fusion.hpp"
#include "graph/lowering.hpp"
#include "graph/patterns.hpp"
#include "graph/relocation.hpp"
#include "ops/control.hpp"

namespace kiln::graph {
namespace {

using ops::Access;
using ops::Field;

/// With fewer turns, or fewer rows in all of them, packing weights for the loop would cost more than it saves.
constexpr int64_t many_turns = 4, many_rows = 32;

/// One position on an access's first axis.
Access entry_of(Access access, int64_t index) {
  access.offset += index * access.strides[0];
  access.strides.erase(0);
  return access;
}

class PreparedScan final : public ops::ScanLoop {
 public:
  PreparedScan(const std::shared_ptr<const ops::Network>& body, const Form& form, std::set<int> wanted,
               const Target& target)
      : ScanLoop(body, form), wanted_(std::move(wanted)), lowerer_(body, form.first_captured()), target_(target) {}

  std::vector<Field> lower_parts(const ops::Lowering& lowering) const override {
    ops::Schedule& schedule = lowering.schedule;
    const std::vector<ops::TensorType> types = infer_parts(lowering.arguments);
    const int64_t turns = lowering.arguments[form.states].shape[0];
    std::vector<Field> parts(types.size());
    const auto add_part = [&](int part, const Access& access) { parts[part] = Field::load(access, types[part].shape); };
    const auto allocate = [&](int part, int64_t count) {
      const auto& [dtype, shape] = types[part];
      if (!is_static(shape)) unsupported("a size in the body depends on elements that only a run knows");
      return schedule.temporary(dtype, replaced(shape, 1, count), identity_order(shape.size()));
    };

    // The first axis of each operand goes from turn to turn.
    std::vector<Access> inputs, outputs;
    const auto in_order = [&](Access access) {
      if (form.reverse) slice_access(access, 0, turns - 1, -1);
      return access;
    };
    for (int state = 0; state < form.states; ++state) {
      // Each turn reads one entry and writes the next. Unless the history is wanted, two entries take turns.
      const bool keeps = has_history(state);
      Access before = allocate(form.before(state), keeps ? turns + 1 : 2), after = before;
      slice_access(keeps && form.reverse ? before : after, 0, 1, keeps ? 1 : -1);
      add_part(form.before(state), before), add_part(form.after(state), after);
      inputs.push_back(keeps ? in_order(before) : before);
      outputs.push_back(keeps ? in_order(after) : after);
      schedule.store_into(lowering.field(state), entry_of(inputs.back(), 0));
      add_part(state, entry_of(inputs.back(), keeps ? turns : turns % 2));
    }
    for (int input = form.states; input < std::ssize(body->inputs); ++input) {
      Access access = lowering.fields[input] ? schedule.store(lowering.field(input))
                                             : schedule.constant(*lowering.arguments[input].elements);
      if (input >= form.first_captured()) access.strides.insert(0, 0);
      inputs.push_back(in_order(access));
    }
    for (int output = form.states; output < std::ssize(body->outputs); ++output) {
      const Access stack = allocate(form.after(output), turns);
      add_part(form.after(output), stack);
      outputs.push_back(in_order(stack));
    }
    if (turns == 0) return parts;

    ops::Schedule inner = lower_body(lowering.arguments, inputs, outputs);
    if (turns >= many_turns) pack_weights(schedule, inner, inputs, turns);
    if (inputs.size() + outputs.size() > max_operands)
      unsupported("its body has more than {} inputs and results", max_operands);
    ops::Repeat repeat{std::make_shared<const ops::Schedule>(std::move(inner)), body.get()};
    for (int state = 0; state < form.states; ++state)
      if (!has_history(state)) repeat.alternating |= (1 | uint64_t{1} << inputs.size()) << state;
    ops::Step step{repeat, {turns}};
    for (const Access& input : inputs)
      step.sources.push_back({{input.buffer, input.dtype, input.offset, {input.strides[0]}}, {turns}});
    for (const Access& output : outputs)
      step.outputs.push_back({output.buffer, output.dtype, output.offset, {output.strides[0]}});
    schedule.add(std::move(step));
    return parts;
  }

 private:
  bool has_history(int state) const {
    return wanted_.contains(form.before(state)) || wanted_.contains(form.after(state));
  }

  ops::Schedule lower_body(ops::Arguments arguments, const std::vector<Access>& inputs,
                           const std::vector<Access>& outputs) const {
    std::vector<View> views;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const bool is_sequence = i >= form.states && i < form.first_captured();
      views.push_back({lowerer_.needs_elements(i) ? arguments[i].elements->data() : nullptr, arguments[i].dtype,
                       without(arguments[i].shape, is_sequence), entry_of(inputs[i], 0).strides});
    }
    ops::Schedule schedule = lowerer_.lower(views, [&](ops::Schedule& inner, int port, const ops::TensorType& type) {
      return inner.add_buffer({.kind = ops::Buffer::Kind::output, .port = port}, type.dtype,
                              entry_of(outputs[port], 0).strides);
    });
    fuse_steps(schedule, target_);
    relocate_copied_buffers(schedule);
    join_maps(schedule);
    return schedule;
  }

  /// Weights that come at run time are packed before the loop, and become further inputs of its body.
  void pack_weights(ops::Schedule& outer, ops::Schedule& inner, std::vector<Access>& inputs, int64_t turns) const {
    for (ops::Step& step : inner.steps) {
      step.is_repeated = true;
      if (!step.as<ops::Matmul>() || step.sources.size() != 2 || step.extents.size() != 2) continue;
      ops::Source& weights = step.sources[1];
      if (!inner.buffers[weights.buffer].is_fixed || turns * step.extents[0] < many_rows) continue;
      const Access whole = inputs[inner.buffers[weights.buffer].port];
      ops::Step use{step.nest, step.extents, step.sources};
      use.sources[1].buffer = whole.buffer;
      use.sources[1].offset += whole.offset;
      const Access place = outer.temporary(u8, {target_.packed_bytes(use, use.sources[1])}, {0});
      weights = target_.pack(outer, use, use.sources[1], place);
      const ops::Buffer input{.kind = ops::Buffer::Kind::input, .port = static_cast<int>(inputs.size())};
      weights.buffer = inner.add_buffer(input, u8, {}).buffer;
      inputs.push_back({place.buffer, u8, 0, {0}});
    }
  }

  const std::set<int> wanted_;  ///< The parts that are read.
  const Lowerer lowerer_;
  const Target& target_;
};

}  // namespace

void prepare_scans(ops::Network& network, const Target& target, int threads) {
  std::map<int, std::set<int>> wanted;
  for (const ops::Node& node : network.nodes)
    if (const auto* part = node.as<ops::Part>()) wanted[node.inputs[0]].insert(part->index);
  for (const auto& entry : wanted) {
    ops::Node& node = network.nodes[entry.first];
    const std::set<int>& parts = entry.second;
    const auto* scan = node.as<ops::ScanLoop>();
    if (!scan) continue;
    const ops::ScanLoop::Form form = scan->form;
    std::vector<int> captured(node.inputs.begin() + form.first_captured(), node.inputs.end());
    ops::Network original = with_constants(*scan->body, network, captured);
    node.inputs.resize(form.first_captured());
    node.inputs.insert(node.inputs.end(), captured.begin(), captured.end());
    for (int output = form.states; output < std::ssize(original.outputs); ++output)
      if (!parts.contains(form.after(output))) original.outputs[output].node = original.add_constant(Tensor(u8, {0}));
    node.op = node.blamed([&] {
      const std::shared_ptr<ops::Network> body = rewrite_patterns(original);
      prepare_constants(*body, target, threads);
      return std::make_shared<const PreparedScan>(body, form, parts, target);
    });
  }
}

}  // namespace kiln::graph
