// A scan's gradient is a scan in the other direction, whose body is `grad` of the first one's.
#include <algorithm>
#include <kiln/control.hpp>

#include "ops/control.hpp"
#include "ops/gradient.hpp"
#include "ops/matmul.hpp"

namespace kiln::ops {
namespace {

/// A node of its own, so that `grad` tells this use of a value from the others.
Value alias_of(const Value& x) { return unsqueeze(x, {}); }

Value as_rows(const Value& x) {
  return reshape(x, concat({reduce_prod(slice(shape_of(x), {0}, {0}, {-1}), {0}, true), size_along(x, -1)}, 0));
}

class ScanGradient {
 public:
  ScanGradient(const ScanLoop& loop, const Backward& backward)
      : body_(*loop.body), form_(loop.form), backward_(backward), graph_(backward.inputs[0].graph()) {
    // The weights and biases of products get their gradients after the loop, from all turns at once. Whatever else the
    // body captured sums its own from turn to turn.
    Values captured(form_.first_captured());
    for (const Value& input : std::span(backward.inputs).subspan(captured.size())) captured.push_back(alias_of(input));
    fixed_ = replay(body_, graph_, captured);
    std::vector<bool> is_term(fixed_.size());
    for (const Network::Port& output : body_.outputs) is_term[output.node] = true;
    for (int id = static_cast<int>(fixed_.size()) - 1; id >= 0; --id) {
      const std::vector<int>& inputs = body_.nodes[id].inputs;
      const bool has_weights = !fixed_[id] && inputs.size() == 2 && fixed_[inputs[1]] &&
                               (is_product(id) ? fixed_[inputs[1]].rank() == 2
                                               : body_.nodes[id].op->name() == "add" && is_product(inputs[0]));
      if (has_weights) products_.push_back(id);
      for (int input : std::span(inputs).first(has_weights ? 1 : inputs.size()))
        is_term[input] = is_term[input] || is_term[id];
    }
    for (int input = 0; input < std::ssize(body_.inputs); ++input) {
      if (input < form_.states ? !is_float(backward.inputs[input].dtype()) : !backward.wanted[input]) continue;
      if (input >= form_.states && input < form_.first_captured())
        stacked_.push_back(input);
      else if (input < form_.states || is_term[body_.inputs[input].node])
        carried_.push_back(input);
      if (input >= form_.first_captured()) wanted_captures_.push_back(input);
    }
    if (wanted_captures_.empty()) products_.clear();
  }

  Values run() const {
    const Values &inputs = backward_.inputs, &seeds = backward_.seeds;
    Values initial;
    for (int input : carried_)
      initial.push_back(input >= form_.states ? filled_like(widened(inputs[input]), 0)
                        : seeds[input]        ? seeds[input]
                                              : filled_like(inputs[input], 0));
    // Each turn gets its slices, all that the first scan stacked, and the seeds of that.
    Values sequences(inputs.begin() + form_.states, inputs.begin() + form_.first_captured());
    sequences.insert(sequences.end(), backward_.results.begin() + form_.states, backward_.results.end());
    std::copy_if(seeds.begin() + form_.states, seeds.end(), std::back_inserter(sequences),
                 [](const Value& seed) { return static_cast<bool>(seed); });
    const LoopResult result =
        kiln::scan(initial, sequences, std::bind_front(&ScanGradient::turn, this), !form_.reverse);

    Values gradients(inputs.size());
    for (size_t i = 0; i < carried_.size(); ++i) gradients[carried_[i]] = result.states[i];
    for (size_t i = 0; i < stacked_.size(); ++i) gradients[stacked_[i]] = result.outputs[i];
    if (!products_.empty()) add_weights(std::span(result.outputs).subspan(stacked_.size()), gradients);
    return gradients;
  }

 private:
  bool is_product(int id) const { return body_.nodes[id].as<MatrixProduct>() != nullptr; }

  LoopResult turn(const Values& carried, const Values& slices) const {
    const auto part = [&](int index) { return slices[form_.sequences + index - form_.states]; };
    Values inputs;
    for (int i = 0; i < std::ssize(body_.inputs); ++i)
      inputs.push_back(i < form_.states             ? part(form_.before(i))
                       : i < form_.first_captured() ? slices[i - form_.states]
                                                    : alias_of(backward_.inputs[i]));
    const Values values = replay(body_, graph_, inputs, [&](int id, Values& arguments) {
      if (std::ranges::count(products_, id) > 0) arguments[1] = stop_gradient(arguments[1]);
    });

    Values outputs, seeds, wanted;
    for (size_t i = 0; i < carried_.size(); ++i) {
      wanted.push_back(inputs[carried_[i]]);
      if (carried_[i] >= form_.states) continue;
      outputs.push_back(values[body_.outputs[carried_[i]].node]);
      seeds.push_back(carried[i]);
    }
    auto next_seed = slices.begin() + form_.sequences + std::ssize(backward_.results) - form_.states;
    for (int index = form_.states; index < std::ssize(backward_.seeds); ++index) {
      if (!backward_.seeds[index]) continue;
      const int output = index - form_.after(0);
      outputs.push_back(output < 0 ? inputs[index - form_.before(0)] : values[body_.outputs[output].node]);
      seeds.push_back(*next_seed++);
    }
    for (int input : stacked_) wanted.push_back(inputs[input]);
    for (int product : products_) wanted.push_back(values[product]);
    const Values gradients = grad(outputs, wanted, seeds);

    // What the first scan gave is read, not computed again.
    for (int output = 0; output < std::ssize(body_.outputs); ++output) {
      const Node& node = body_.nodes[body_.outputs[output].node];
      if (!node.op || node.composite) continue;
      const int recalled = alias_of(part(form_.after(output))).node();
      graph_.network()->nodes[values[body_.outputs[output].node].node()] = graph_.network()->nodes[recalled];
    }

    LoopResult result{{}, {gradients.begin() + std::ssize(carried_), gradients.end()}};
    for (size_t i = 0; i < carried_.size(); ++i)
      result.states.push_back(carried_[i] < form_.states ? gradients[i] : carried[i] + widened(gradients[i]));
    for (int product : products_) result.outputs.push_back(values[body_.nodes[product].inputs[0]]);
    return result;
  }

  /// `stacks` are each product's gradient, and then each one's left factor.
  void add_weights(std::span<const Value> stacks, Values& gradients) const {
    Values weights, seeds, captured;
    for (size_t i = 0; i < products_.size(); ++i) {
      weights.push_back(fixed_[body_.nodes[products_[i]].inputs[1]]);
      // Weights mostly lie with their depth contiguous, and so should their gradient.
      seeds.push_back(is_product(products_[i])
                          ? transpose(matmul(transpose(as_rows(stacks[i])), as_rows(stacks[products_.size() + i])))
                          : sum_to(stacks[i], weights.back()));
    }
    for (int input : wanted_captures_) captured.push_back(fixed_[body_.inputs[input].node]);
    const Values terms = grad(weights, captured, seeds);
    for (size_t i = 0; i < terms.size(); ++i) {
      Value& sum = gradients[wanted_captures_[i]];
      sum = sum ? sum + widened(terms[i]) : terms[i];
    }
  }

  const Network& body_;
  const ScanLoop::Form form_;
  const Backward& backward_;
  const Graph graph_;
  Values fixed_;               ///< The body's nodes that are the same at every turn, outside the loop.
  std::vector<int> products_;  ///< Its nodes that multiply by such a matrix, or add such a bias.
  /// The inputs whose gradients are states of the second scan, and outputs of it.
  std::vector<int> carried_, stacked_;
  std::vector<int> wanted_captures_;
};

}  // namespace

Values ScanLoop::gradient(const Backward& backward) const { return ScanGradient(*this, backward).run(); }

}  // namespace kiln::ops
