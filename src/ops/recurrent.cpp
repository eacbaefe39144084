// Each cell is a few ordinary operators in a scan, from which its fusion and its gradient follow.
#include <kiln/control.hpp>
#include <kiln/recurrent.hpp>

#include "ops/gradient.hpp"
#include "ops/subgraph.hpp"

namespace kiln {
namespace {

using ops::Values;
using Options = RecurrentOptions;

/// Each stands for its number of gates.
enum class Kind : uint8_t { rnn = 1, gru = 3, lstm = 4 };

void require_shape(const Value& x, const Dims& shape, std::string_view argument) {
  require(!x || std::ranges::equal(x.shape(), shape, may_equal), "{} is {}, expected {}", argument,
          x ? x.shape() : shape, shape);
}

/// One layer in one direction. Gates and an LSTM's cell are computed in at least 32 bits.
class Cell {
 public:
  Cell(Kind kind, const Value& x, const RecurrentWeights& weights, const Options& options, int direction)
      : kind_(kind), dtype_(x.dtype()), wide_(expr::compute_type(dtype_)), weights_(weights), options_(options) {
    check_weights(x.shape()[2]);
    if (weights.peephole) peepholes_ = gates(cast(weights.peephole, wide_), 3);
    const size_t count = kind == Kind::rnn ? 1 : static_cast<size_t>(kind) - 1, given = options.activations.size();
    require(given == 0 || given == count || (given == 2 * count && options.direction == Options::Direction::both),
            "given {} activations, expected {} for each direction", given, count);
    for (size_t i = 0; i < count; ++i)
      activations_.push_back(given                         ? options.activations[(direction * count + i) % given]
                             : i == 0 && kind != Kind::rnn ? Options::Activation(sigmoid)
                                                           : [](const Value& value) { return tanh(value); });
  }

  /// The type and width of each state.
  std::vector<std::pair<DType, int64_t>> states() const {
    if (kind_ != Kind::lstm) return {{dtype_, width_}};
    return {{dtype_, weights_.hidden.shape()[1]}, {wide_, width_}};
  }

  /// What needs no state, for all the steps at once.
  Value from_inputs(const Value& x) const {
    const bool has_own_bias = kind_ == Kind::gru && options_.reset_after_product;
    return plus(plus(product(x, weights_.input), weights_.input_bias), has_own_bias ? Value() : weights_.hidden_bias);
  }

  Values next(const Values& states, const Value& given, const Value& attention) const {
    if (kind_ == Kind::lstm) return next_of_lstm(states[0], states[1], given);
    if (kind_ == Kind::gru) return {cast(next_of_gru(states[0], given, attention), dtype_)};
    return {cast(activated(0, product(states[0], weights_.hidden) + given), dtype_)};
  }

 private:
  void check_weights(int64_t features) {
    const auto& [input, hidden, input_bias, hidden_bias, peephole, projection] = weights_;
    const auto gates = static_cast<int64_t>(kind_);
    require(input && hidden, "the input and hidden weights are both needed");
    require(hidden.rank() == 2 && is_static(hidden.shape()) && hidden.shape()[0] % gates == 0,
            "the hidden weights are {}, expected a static shape [{} * H, H]", hidden.shape(), gates);
    require(kind_ == Kind::lstm || (!peephole && !projection), "only an LSTM has a peephole or a projection");
    const int64_t rows = hidden.shape()[0];
    width_ = rows / gates;
    require_shape(hidden, {rows, projection ? hidden.shape()[1] : width_}, "the hidden weights' shape");
    require_shape(input, {rows, features}, "the input weights' shape");
    require_shape(input_bias, {rows}, "the input bias");
    require_shape(hidden_bias, {rows}, "the hidden bias");
    require_shape(peephole, {3 * width_}, "the peephole");
    require_shape(projection, {hidden.shape()[1], width_}, "the projection");
    for (const Value& matrix : {input, hidden, projection})
      if (matrix) ops::require_same_type(dtype_, matrix.dtype(), "a matrix of weights");
    for (const Value& list : {input_bias, hidden_bias, peephole})
      if (list) ops::require_float(list.dtype(), "a bias or a peephole");
  }

  /// The casts only say that the sums stay wide: the product reads both factors in their own type.
  Value product(const Value& x, const Value& weights) const {
    return matmul(cast(cast(x, dtype_), wide_), transpose(cast(weights, wide_)));
  }
  Value plus(const Value& x, const Value& bias) const { return bias ? x + cast(bias, wide_) : x; }
  Value part(const Value& x, int64_t first, int64_t end, int axis = -1) const {
    return slice(x, {axis}, {first * width_}, {end * width_});
  }
  Values gates(const Value& x, int count) const {
    Values parts;
    for (int i = 0; i < count; ++i) parts.push_back(part(x, i, i + 1));
    return parts;
  }
  Value activated(int which, const Value& x) const {
    return activations_[which](options_.clip ? clip(x, -*options_.clip, *options_.clip) : x);
  }
  bool has_onnx_order() const { return options_.gate_order == Options::GateOrder::onnx; }

  Values next_of_lstm(const Value& hidden, const Value& cell, const Value& given) const {
    const Values sums = gates(product(hidden, weights_.hidden) + given, 4);
    const auto gate = [&](int place, int peephole, const Value& seen) {
      return activated(0, peepholes_.empty() ? sums[place] : sums[place] + peepholes_[peephole] * seen);
    };
    const bool onnx = has_onnx_order();
    const Value input = gate(0, 0, cell);
    const Value forget = options_.couples_gates ? 1 - input : gate(onnx ? 2 : 1, onnx ? 2 : 1, cell);
    const Value next_cell = forget * cell + input * activated(1, sums[onnx ? 3 : 2]);
    const Value output = gate(onnx ? 1 : 3, onnx ? 1 : 2, next_cell) * activations_[2](next_cell);
    return {cast(weights_.projection ? product(output, weights_.projection) : output, dtype_), next_cell};
  }

  Value next_of_gru(const Value& hidden, const Value& given, const Value& attention) const {
    const int reset = has_onnx_order(), update = 1 - reset;
    const Value state = cast(hidden, wide_);
    Values sums;
    if (options_.reset_after_product) {
      const Values own = gates(plus(product(hidden, weights_.hidden), weights_.hidden_bias), 3);
      sums = gates(given, 3);
      sums[0] = sums[0] + own[0], sums[1] = sums[1] + own[1];
      sums[2] = sums[2] + activated(0, sums[reset]) * own[2];
    } else {
      sums = gates(product(hidden, part(weights_.hidden, 0, 2, 0)) + part(given, 0, 2), 2);
      sums.push_back(product(activated(0, sums[reset]) * state, part(weights_.hidden, 2, 3, 0)) + part(given, 2, 3));
    }
    const Value kept = activated(0, sums[update]), candidate = activated(1, sums[2]);
    return candidate + (attention ? (1 - cast(attention, wide_)) * kept : kept) * (state - candidate);
  }

  const Kind kind_;
  const DType dtype_, wide_;
  const RecurrentWeights& weights_;
  const Options& options_;
  int64_t width_ = 0;
  Values peepholes_;
  std::vector<Options::Activation> activations_;
};

void check_options(Kind kind, const Value& x, const Options& options) {
  require(x.rank() == 3, "x is {}, expected [steps, batch, features]", x.shape());
  ops::require_float(x.dtype(), "x");
  require(kind == Kind::lstm || (!options.cell && !options.couples_gates), "only an LSTM has a cell or coupled gates");
  require(kind == Kind::gru || !options.attention, "only a GRU takes attention");
  require(!options.clip || *options.clip > 0, "clip is {}, expected a positive number", options.clip.value_or(0));
  require_shape(options.attention, subrange(x.shape(), 0, 2), "attention");
  require_shape(options.lengths, {x.shape()[1]}, "lengths");
  if (options.lengths)
    require(is_integer(options.lengths.dtype()), "lengths is {}, expected integers", options.lengths.dtype());
}

/// Entry `index` of `count` initial states, or zeros, for x's batch.
Value initial_state(const Value& given, int64_t index, int64_t count, const Value& x, DType dtype, int64_t width) {
  require_shape(given, {count, x.shape()[1], width}, "an initial state");
  const Value shape = concat({ops::size_along(x, 1), ops::value_of(Dims{width}, x)}, 0);
  if (!given) return expand(x.graph().scalar(0, dtype), shape);
  ops::require_float(given.dtype(), "an initial state");
  return reshape(cast(slice(given, {0}, {index}, {index + 1}), dtype), shape);
}

RecurrentResult stack_of_layers(Kind kind, Value x, const std::vector<RecurrentWeights>& weights,
                                const Options& options) {
  check_options(kind, x, options);
  const int directions = options.direction == Options::Direction::both ? 2 : 1;
  const int64_t count = std::ssize(weights);
  require(count > 0 && count % directions == 0, "given {} sets of weights, expected {} for each layer", count,
          directions);

  Values sequences = {Value()};  // The first differs from cell to cell.
  Value counts;                  // Whether a step counts for a sample.
  if (options.attention) sequences.push_back(unsqueeze(options.attention, {2}));
  if (options.lengths) {
    const Value steps = arange(0, squeeze(ops::size_along(x, 0), {0}));
    counts = less(unsqueeze(steps, {1, 2}), unsqueeze(cast(options.lengths, s64), {1}));
    // Even a NaN in the padding must reach no gradient.
    x = where(counts, x, 0);
    if (options.attention) sequences[1] = where(counts, sequences[1], 0);
    sequences.push_back(counts);
  }

  Values outputs, last[2];
  for (int64_t index = 0; index < count; ++index) {
    const int direction = static_cast<int>(index % directions);
    const Cell cell(kind, x, weights[index], options, direction);
    Values initial;
    for (const auto& [dtype, width] : cell.states())
      initial.push_back(initial_state(initial.empty() ? options.hidden : options.cell, index, count, x, dtype, width));
    sequences[0] = cell.from_inputs(x);
    const auto step = [&](const Values& states, const Values& slices) -> LoopResult {
      Values next = cell.next(states, slices[0], options.attention ? slices[1] : Value());
      for (size_t i = 0; i < next.size() && counts; ++i) next[i] = where(slices.back(), next[i], states[i]);
      return {next, {next[0]}};
    };
    const LoopResult run =
        scan(initial, sequences, step, direction == 1 || options.direction == Options::Direction::reverse);
    for (size_t i = 0; i < initial.size(); ++i) last[i].push_back(unsqueeze(run.states[i], {0}));
    outputs.push_back(counts ? where(counts, run.outputs[0], 0) : run.outputs[0]);
    if (direction + 1 < directions) continue;
    x = directions == 1 ? outputs[0] : concat(outputs, 2);
    outputs.clear();
  }
  return {x, concat(last[0], 0),
          kind == Kind::lstm ? cast(concat(last[1], 0), (options.cell ? options.cell : x).dtype()) : Value()};
}

}  // namespace

RecurrentResult rnn(const Value& x, const std::vector<RecurrentWeights>& weights, const Options& options) {
  return ops::as_operator("rnn", [&] { return stack_of_layers(Kind::rnn, x, weights, options); });
}

RecurrentResult lstm(const Value& x, const std::vector<RecurrentWeights>& weights, const Options& options) {
  return ops::as_operator("lstm", [&] { return stack_of_layers(Kind::lstm, x, weights, options); });
}

RecurrentResult gru(const Value& x, const std::vector<RecurrentWeights>& weights, const Options& options) {
  return ops::as_operator("gru", [&] { return stack_of_layers(Kind::gru, x, weights, options); });
}

}  // namespace kiln
