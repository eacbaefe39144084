#include "graph/lowering.hpp"

#include "ops/bundle.hpp"
#include "ops/host.hpp"

namespace kiln::graph {

using ops::Field;
using ops::Node;
using ops::Role;

Lowerer::Lowerer(std::shared_ptr<const ops::Network> network, int first_fixed)
    : network_(std::move(network)), facts_(network_->nodes.size()), first_fixed_(first_fixed) {
  const std::vector<Node>& nodes = network_->nodes;
  for (int port = 0; port < std::ssize(network_->outputs); ++port)
    facts_[network_->outputs[port].node].outputs.push_back(port);

  const std::vector<bool> behind_sizes = nodes_behind_sizes(*network_);

  // A node's home is the node whose step computes it. Going backwards, each reader offers its own home.
  constexpr int no_home = -1;
  std::vector<int> home(nodes.size(), no_home), readers(nodes.size());
  std::vector<bool> home_reduces(nodes.size()), is_reduced(nodes.size());
  for (int id = static_cast<int>(nodes.size()) - 1; id >= 0; --id) {
    const Node& node = nodes[id];
    Facts& facts = facts_[id];
    facts.on_host = behind_sizes[id];
    facts.is_read |= !facts.outputs.empty();
    if (facts.is_shared || !facts.outputs.empty() || home[id] == no_home) home[id] = id;
    facts.has_many_readers = readers[id] > 1;
    facts.enters_reduction = home_reduces[home[id]] && (is_reduced[id] || facts.has_many_readers);
    if (node.op && node.op->reduces()) home_reduces[home[id]] = true;

    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const int input = node.inputs[i];
      const Role role = node.op->role(i);
      if (role == Role::sizes || role == Role::shape || !facts.is_read) continue;
      const int offered = role == Role::fused ? home[id] : id;
      facts_[input].is_read = true;
      facts_[input].is_shared |= readers[input]++ > 0 && (home[input] != offered || role != Role::fused);
      home[input] = role == Role::fused ? offered : no_home;
      is_reduced[input] = is_reduced[input] || node.op->reduces();
    }
  }
}

namespace {

/// What is known of a node in one lowering.
struct State {
  ops::TensorType type;
  std::optional<Tensor> computed;
  const Tensor* elements = nullptr;
  std::unique_ptr<Field> field;
  std::vector<ops::TensorType> part_types;  ///< Of a bundle, like the next.
  std::vector<Field> parts;
};

/// Whether a reduction, which goes over its rows several times, should find this field in memory.
bool is_better_stored(const ops::Schedule& schedule, const Field& field) {
  return !field.reduces && (schedule.reads_awaited_buffer(field) || field.formula.has(expr::Op::load_at));
}

/// Whether each reader does better to widen the narrow elements itself than to read the field from memory.
bool only_widens(const ops::Schedule& schedule, const Field& field) {
  if (field.reduces || field.formula.cost() > 4 || is_better_stored(schedule, field)) return false;
  const auto is_narrow = [&](const ops::Access& operand) {
    return operand.buffer != ops::Access::no_buffer && size_of(operand.dtype) < size_of(field.dtype);
  };
  const auto is_scalar = [&](const ops::Access& operand) {
    return distinct_bytes(operand, field.domain) == size_of(operand.dtype);
  };
  const auto main = std::ranges::find_if_not(field.operands, is_scalar);
  return main != field.operands.end() && is_narrow(*main) && std::all_of(main + 1, field.operands.end(), is_scalar);
}

}  // namespace

ops::Schedule Lowerer::lower(Views inputs, const Place& place, std::vector<Dims>* orders) const {
  const std::vector<Node>& nodes = network_->nodes;
  ops::Schedule schedule;
  std::vector<State> states(nodes.size());
  for (int port = 0; port < std::ssize(inputs); ++port) {
    const View& view = inputs[port];
    State& state = states[network_->inputs[port].node];
    state.type = {view.dtype, view.shape};
    const ops::Access access = schedule.add_buffer(
        {.kind = ops::Buffer::Kind::input, .port = port, .is_fixed = port >= first_fixed_}, view.dtype, view.strides);
    state.field = std::make_unique<Field>(Field::load(access, view.shape));
    if (std::ranges::count(weights, port)) schedule.weights.push_back(access.buffer);
    if (needs_elements(port)) state.elements = &state.computed.emplace(Tensor::copy_of(view));
  }

  // Only the graph's own constants become literals: one computed from sizes would make new code for each size.
  const auto field_of = [&](int id) {
    State& state = states[id];
    if (!state.field && nodes[id].packed)
      state.field = std::make_unique<Field>(Field::load(schedule.constant(*state.elements, true), state.type.shape));
    if (!state.field)
      state.field = std::make_unique<Field>(schedule.constant_field(*state.elements, nodes[id].constant.has_value()));
    return state.field.get();
  };

  std::vector<ops::Argument> arguments;
  std::vector<Field*> fields;
  std::vector<ops::Access> destinations;
  for (int id = 0; id < std::ssize(nodes); ++id) {
    const Node& node = nodes[id];
    const Facts& facts = facts_[id];
    State& state = states[id];
    if (node.constant) state.type = node.type, state.elements = &*node.constant;
    schedule.current_node = node.op ? id : -1;

    bool known = true;
    arguments.clear();
    for (int input : node.inputs) {
      known &= (states[input].elements && !nodes[input].packed) ||
               node.op->role(static_cast<int>(arguments.size())) == Role::shape;
      arguments.push_back({states[input].type, states[input].elements});
    }
    const auto gather_fields = [&] {
      fields.clear();
      for (int input : node.inputs) {
        const Role role = node.op->role(static_cast<int>(fields.size()));
        fields.push_back(role == Role::sizes || role == Role::shape ? nullptr : field_of(input));
      }
      return ops::Lowering{schedule, arguments, fields, state.type};
    };
    if (const auto* bundle = node.as<ops::Bundle>())
      node.blamed([&] {
        state.part_types = bundle->infer_parts(arguments);
        if (facts.is_read) state.parts = bundle->lower_parts(gather_fields());
      });
    else if (const auto* part = node.as<ops::Part>()) {
      if (facts.on_host) unsupported("a size in a loop's body depends on a scan's result");
      const State& whole = states[node.inputs[0]];
      state.type = whole.part_types[part->index];
      if (facts.is_read) state.field = std::make_unique<Field>(whole.parts[part->index]);
    } else if (node.op)
      node.blamed([&] {
        state.type = node.op->infer(arguments);
        const int64_t count = element_count(state.type.shape);
        state.computed = node.op->from_shapes(arguments);
        if (!state.computed && known &&
            (facts.on_host || (facts.is_read && count <= max_rank && is_small(arguments, state.type))))
          state.computed = evaluate_on_host(*node.op, arguments, state.type);
        if (state.computed)
          state.elements = &*state.computed;
        else if (facts.on_host)
          unsupported("a size depends on this operator's result");
      });

    destinations.clear();
    if (!orders)
      for (int port : facts.outputs) destinations.push_back(place(schedule, port, state.type));
    if (node.op && facts.is_read && !state.elements && !state.field && state.parts.empty()) {
      schedule.destination = destinations.empty() ? std::nullopt : std::optional(destinations[0]);
      const ops::Lowering lowering = gather_fields();
      state.field = std::make_unique<Field>(node.blamed(
          [&] { return element_count(state.type.shape) == 0 ? lowering.filled(0) : node.op->lower(lowering); }));
      if (Field& field = *state.field; !field.is_load()) {
        field.nodes.push_back(id);
        // A 16-bit float is rounded only when stored, and its readers must all see the same value.
        if (facts.has_many_readers && is_float(field.dtype))
          field.formula.results = {convert(field.formula.at(field.formula.results[0]), field.dtype).id};
      }
    }

    for (const ops::Access& destination : destinations) {
      Field& field = *field_of(id);
      if (!field.is_load() || field.operands[0].buffer != destination.buffer) schedule.store_into(field, destination);
      field = Field::load(destination, field.shape);
    }
    if (orders)
      for (int port : facts.outputs) {
        const ops::Access stored = schedule.store(*field_of(id));
        if (stored.buffer != ops::Access::no_buffer) schedule.buffers[stored.buffer].awaits_epilogue = false;
        (*orders)[port] = memory_order(state.type.shape, stored.strides);
      }
    if (!node.op || !state.field) continue;
    if ((facts.is_shared && !only_widens(schedule, *state.field)) ||
        (facts.enters_reduction && is_better_stored(schedule, *state.field)))
      schedule.buffers[schedule.store(*state.field).buffer].awaits_epilogue = false;
  }
  schedule.current_node = -1;
  schedule.destination.reset();
  return schedule;
}

}  // namespace kiln::graph
