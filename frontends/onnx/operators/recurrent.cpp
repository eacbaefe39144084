#include <algorithm>
#include <cctype>
#include <kiln/recurrent.hpp>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

using Activation = RecurrentOptions::Activation;

/// Each takes the next alpha and beta from the lists, if it needs one.
std::vector<Activation> activations_of(const Node& node) {
  const auto taker = [&](std::string_view name) {
    return [list = node.numbers(name), next = size_t{0}](float fallback) mutable -> double {
      return next < list.size() ? list[next++] : fallback;
    };
  };
  auto alpha = taker("activation_alpha"), beta = taker("activation_beta");
  const auto named = [&](std::string name) -> Activation {
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    if (name == "relu" || name == "tanh" || name == "sigmoid" || name == "softsign" || name == "softplus")
      return [name](const Value& x) { return elementwise(name, {x}); };
    if (name == "affine") return [a = alpha(1), b = beta(0)](const Value& x) { return a * x + b; };
    if (name == "leakyrelu") return [a = alpha(0.01F)](const Value& x) { return leaky_relu(x, a); };
    if (name == "thresholdedrelu") return [a = alpha(1)](const Value& x) { return where(greater(x, a), x, 0); };
    if (name == "scaledtanh") return [a = alpha(1), b = beta(1)](const Value& x) { return a * tanh(b * x); };
    if (name == "hardsigmoid")
      return [a = alpha(0.2F), b = beta(0.5F)](const Value& x) { return hard_sigmoid(x, a, b); };
    if (name == "elu") return [a = alpha(1)](const Value& x) { return elu(x, a); };
    unsupported("the activation {:?} is not supported", name);
  };
  std::vector<Activation> activations;
  for (const std::string& name : node.texts("activations")) activations.push_back(named(name));
  return activations;
}

Results convert_recurrent(const Node& node) {
  // With layout 1, the batch comes before the steps and the directions.
  const bool batch_first = node.flag("layout");
  const auto swapped = [&](const Value& x) { return x && batch_first ? transpose(x, {1, 0, 2}) : x; };
  RecurrentOptions options{.hidden = swapped(node.optional(5)),
                           .cell = swapped(node.optional(6)),
                           .lengths = node.optional(4),
                           .direction = static_cast<RecurrentOptions::Direction>(
                               node.choice("direction", {"forward", "reverse", "bidirectional"})),
                           .gate_order = RecurrentOptions::GateOrder::onnx,
                           .reset_after_product = node.flag("linear_before_reset"),
                           .couples_gates = node.flag("input_forget"),
                           .clip = node.has("clip") ? std::optional(node.number("clip")) : std::nullopt,
                           .activations = activations_of(node)};
  const int64_t directions = options.direction == RecurrentOptions::Direction::both ? 2 : 1;
  if (node.type() == "RNN" && std::ssize(options.activations) > directions) options.activations.resize(directions);

  const Dims shape = static_shape(node.input(2, 3));
  if (node.integer("hidden_size", shape[2]) != shape[2])
    invalid("hidden_size is {}, but R is {}", node.integer("hidden_size"), to_string(shape));
  std::vector<RecurrentWeights> weights;
  for (int64_t direction = 0; direction < directions; ++direction) {
    const auto part = [&](int input, int64_t start = 0, int64_t end = INT64_MAX) {
      if (!node.optional(input)) return Value();
      const Dims sizes = static_shape(node.input(input, input < 3 ? 3 : 2));
      if (sizes[0] != directions)
        invalid("input {} is {}; expected {} directions", input, to_string(sizes), directions);
      return squeeze(slice(node[input], {0, 1}, {direction, start}, {direction + 1, end}), {0});
    };
    weights.push_back({part(1), part(2), part(3, 0, shape[1]), part(3, shape[1]), part(7)});
  }
  const auto layer = node.type() == "LSTM" ? lstm : node.type() == "GRU" ? gru : rnn;
  const RecurrentResult result = layer(swapped(node.input(0, 3)), weights, options);
  const Value y = reshape(result.output, {0, 0, directions, shape[2]}, true);
  return {transpose(y, batch_first ? Dims{1, 0, 2, 3} : Dims{0, 2, 1, 3}), swapped(result.hidden),
          swapped(result.cell)};
}

}  // namespace

Converters recurrent_converters() {
  return {{"GRU", convert_recurrent}, {"LSTM", convert_recurrent}, {"RNN", convert_recurrent}};
}

}  // namespace kiln::onnx
