// Reverse-mode differentiation: the walk over the graph. Each operator has its own rule.
#include "ops/gradient.hpp"

#include "ops/network.hpp"
#include "ops/rows.hpp"

namespace kiln {
namespace ops {
namespace {

class StopGradient final : public Operator {
 public:
  std::string_view name() const override { return "stop_gradient"; }
  bool copies(int) const override { return true; }
  TensorType infer(Arguments arguments) const override { return arguments[0]; }
  Field lower(const Lowering& lowering) const override { return lowering.field(0); }
};

/// The axes of `shape` that a tensor of the shape `part` is known to be broadcast along.
AxisSet broadcast_axes(const Dims& shape, const Dims& part) {
  const Dims aligned = joined(Dims::filled(shape.size() - part.size(), 1), part);
  AxisSet axes = 0;
  for (int axis = 0; axis < shape.size(); ++axis) axes |= AxisSet{aligned[axis] == 1 && shape[axis] != 1} << axis;
  return axes;
}

/// A dynamic size may turn out to be 1, so only planning knows all the axes.
class SumTo final : public Operator {
 public:
  explicit SumTo(bool reduces) : reduces_(reduces) {}
  std::string_view name() const override { return "sum_to"; }
  Role role(int input) const override { return input == 0 ? Role::fused : Role::shape; }
  bool reduces() const override { return reduces_; }

  TensorType infer(Arguments arguments) const override {
    const Dims &from = arguments[0].shape, &to = arguments[1].shape;
    require(arguments[0].dtype != boolean, "x is boolean, expected a number");
    require(broadcasts_to(to, from), "{} does not broadcast to x {}", to, from);
    return {arguments[0].dtype, to};
  }

  Field lower(const Lowering& lowering) const override {
    const auto& [dtype, shape] = lowering.result;
    Field& x = lowering.field(0);
    if (element_count(x.shape) == 0) return lowering.filled(0);
    const AxisSet axes = broadcast_axes(x.shape, shape);
    if (!axes) return lowering.schedule.reshaped(x, shape);
    Rows rows(lowering.schedule, x, axes);
    Field sums = rows.each_row(reduce(expr::Reducer::sum, rows.x), dtype, shape);
    lowering.schedule.store(sums);  // Now, while x is fresh, and not where an optimizer gets round to it.
    return sums;
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    return {expand(backward.seed(), shape_of(backward.inputs[0]))};
  }

 private:
  bool reduces_;
};

class Differentiator {
 public:
  Differentiator(std::shared_ptr<Network> network, const std::vector<Value>& inputs)
      : network_(std::move(network)), varies_(network_->nodes.size()), sums_(varies_.size()), terms_(varies_.size()) {
    for (const Value& input : inputs) varies_[input.node()] = true;
    for (int id = 0; id < std::ssize(varies_); ++id)
      if (const Node& node = network_->nodes[id]; is_float(node.type.dtype))
        varies_[id] = varies_[id] || std::ranges::count(wanted_inputs(node), true) > 0;
  }

  void add(int id, const Value& term) {
    const Value typed = cast(term, value(id).dtype());
    terms_[id].push_back(typed);
    const Value joined = sum_of_slice_gradients(terms_[id]);
    sums_[id] = joined ? joined : sums_[id] ? sums_[id] + typed : typed;
  }

  void run() {
    const std::string label = network_->label;
    for (int id = static_cast<int>(varies_.size()) - 1; id >= 0; --id) {
      if (!sums_[id] && !network_->nodes[id].composite) continue;
      const Node node = network_->nodes[id];  // A copy: the rule adds nodes.
      network_->label = node.label.empty() ? label : node.label + " (gradient)";
      try {
        pass_back(id, node);
      } catch (const Error& error) {
        network_->label = label;
        fail(error.kind(), "{}{}", error.what(), node.label.empty() ? "" : text(", at {:?}", node.label));
      }
    }
    network_->label = label;
  }

  Value gradient_of(const Value& input) const {
    return sums_[input.node()] ? sums_[input.node()] : filled_like(input, 0);
  }

 private:
  Value value(int id) const { return id < 0 ? Value() : Value(network_, id); }
  static const std::vector<int>& inputs_of(const Node& node) {
    return node.composite ? node.composite->inputs : node.inputs;
  }

  std::vector<bool> wanted_inputs(const Node& node) const {
    std::vector<bool> wanted;
    for (int input : inputs_of(node)) {
      const Role role = node.composite ? Role::fused : node.op->role(static_cast<int>(wanted.size()));
      wanted.push_back(input >= 0 && varies_[input] && role != Role::shape && role != Role::sizes);
    }
    return wanted;
  }

  void pass_back(int id, const Node& node) {
    const std::vector<int> results = node.composite ? node.composite->results : std::vector{id};
    if (id != std::ranges::min(results)) return;  // Only there are all the seeds complete.
    Backward backward{.wanted = wanted_inputs(node)};
    for (int input : inputs_of(node)) backward.inputs.push_back(value(input));
    for (int result : results) backward.results.push_back(value(result)), backward.seeds.push_back(sums_[result]);
    if (std::ranges::count(backward.wanted, true) == 0 || std::ranges::none_of(backward.seeds, &Value::operator bool))
      return;
    const std::vector<Value> terms = node.composite ? node.composite->gradient(backward) : node.op->gradient(backward);
    for (size_t i = 0; i < terms.size(); ++i)
      if (terms[i] && backward.wanted[i]) add(backward.inputs[i].node(), terms[i]);
  }

  std::shared_ptr<Network> network_;
  std::vector<bool> varies_;  ///< Whether a node depends on one of the inputs.
  std::vector<Value> sums_;
  std::vector<std::vector<Value>> terms_;  ///< Of each sum.
};

}  // namespace

std::vector<Value> Operator::gradient(const Backward&) const {
  unsupported("{} has no gradient; put stop_gradient before it if its argument is meant to be constant", name());
}

void set_gradient(const std::vector<Value>& results, const std::vector<Value>& inputs, GradientRule rule) {
  const auto composite = std::make_shared<Composite>(Composite{.gradient = std::move(rule)});
  for (const Value& input : inputs) composite->inputs.push_back(input.node());
  for (const Value& result : results) {
    composite->results.push_back(result.node());
    result.network()->nodes[result.node()].composite = composite;
  }
}

Value filled_like(const Value& like, double number) {
  return expand(like.graph().scalar(number, like.dtype()), shape_of(like));
}

Value widened(const Value& x) { return x && is_float(x.dtype()) ? cast(x, expr::compute_type(x.dtype())) : x; }

Value size_along(const Value& x, int axis) {
  const int64_t place = resolve_axis(axis, x.rank());
  return slice(shape_of(x), {0}, {place}, {place + 1});
}

Value count_along(const Value& x, AxisSet axes) {
  Value count;
  for (int64_t axis : listed(axes & axes_between(0, x.rank()))) {
    const Value size = size_along(x, static_cast<int>(axis));
    count = count ? count * size : size;
  }
  return count ? count : value_of(Sizes{1}, x);
}

Value merged(const Value& x, int first, int end) {
  const Value sizes = shape_of(x);
  return reshape(x, concat({slice(sizes, {0}, {0}, {first}), count_along(x, axes_between(first, end)),
                            slice(sizes, {0}, {end}, {max_rank})},
                           0));
}

Dims as_shape(const Argument& sizes) {
  Dims shape = sizes.sizes();
  for (int64_t& size : shape) {
    require(size >= 0 || size == unknown_size, "size {} is negative", size);
    size = std::max(size, dynamic);
  }
  return shape;
}

}  // namespace ops

std::vector<Value> grad(const std::vector<Value>& outputs, const std::vector<Value>& inputs,
                        const std::vector<Value>& seeds) {
  return ops::as_operator("grad", [&] {
    require(!outputs.empty(), "given no outputs");
    require(seeds.empty() || seeds.size() == outputs.size(), "given {} seeds for {} outputs", seeds.size(),
            outputs.size());
    const auto check = [&](const Value& value, std::string_view kind, size_t i) {
      require(static_cast<bool>(value), "{} {} is an empty Value", kind, i);
      require(value.network() == outputs[0].network(), "{} {} belongs to another graph", kind, i);
      ops::require_float(value.dtype(), text("{} {}", kind, i));
    };
    for (size_t i = 0; i < outputs.size(); ++i) check(outputs[i], "output", i);
    for (size_t i = 0; i < inputs.size(); ++i) check(inputs[i], "input", i);

    ops::Differentiator differentiator(outputs[0].network(), inputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Value& output = outputs[i];
      const Value seed = i < seeds.size() && seeds[i] ? seeds[i] : output.graph().scalar(1, output.dtype());
      check(seed, "seed", i);
      require(seed.dtype() == output.dtype() && broadcasts_to(seed.shape(), output.shape()),
              "seed {} is {} {}, but its output is {} {}", i, seed.dtype(), seed.shape(), output.dtype(),
              output.shape());
      const bool fits = is_static(output.shape()) && seed.shape() == output.shape();
      differentiator.add(output.node(), fits ? seed : expand(seed, shape_of(output)));
    }
    differentiator.run();
    std::vector<Value> gradients;
    gradients.reserve(inputs.size());
    for (const Value& input : inputs) gradients.push_back(differentiator.gradient_of(input));
    return gradients;
  });
}

Value stop_gradient(const Value& x) {
  Value result = ops::add_node<ops::StopGradient>({x});
  ops::set_gradient({result}, {}, {});
  return result;
}

Value sum_to(const Value& x, const Value& like) {
  if (is_static(x.shape()) && x.shape() == like.shape()) return x;
  return ops::add_node<ops::SumTo>({x, like}, x.rank() >= like.rank() && ops::broadcast_axes(x.shape(), like.shape()));
}

}  // namespace kiln
