// Recurrent layers on [steps, batch, features]. For a batch-first tensor, transpose it: that costs nothing.
#pragma once

#include <functional>
#include <kiln/ops.hpp>

namespace kiln {

/// Of one layer in one direction, with static shapes. G is 1 for `rnn`, 3 for `gru` and 4 for `lstm`. H is the cell's
/// width, and P is H unless there is a projection. All but the first two may be left out.
struct RecurrentWeights {
  Value input;             ///< [G * H, features]
  Value hidden;            ///< [G * H, P]
  Value input_bias = {};   ///< [G * H]
  Value hidden_bias = {};  ///< [G * H]
  Value peephole = {};     ///< Of an LSTM: [3 * H], in the gates' order.
  Value projection = {};   ///< Of an LSTM: [P, H].
};

struct RecurrentOptions {
  enum class Direction { forward, reverse, both };
  /// PyTorch's is input, forget, cell, output and reset, update, new. ONNX's is input, output, forget, cell and update,
  /// reset, new.
  enum class GateOrder { pytorch, onnx };
  using Activation = std::function<Value(const Value&)>;

  /// The initial states, [layers * directions, batch, P] and [..., H]. Left out, they are zero.
  Value hidden = {}, cell = {};
  /// Integers, [batch]. From its length on, a sample's input is ignored, its states stand still and its output is zero.
  Value lengths = {};
  /// Makes a GRU an AUGRU: [steps, batch]. Each update gate is multiplied by 1 - attention.
  Value attention = {};
  Direction direction = Direction::forward;
  GateOrder gate_order = GateOrder::pytorch;
  /// Whether a GRU's reset gate multiplies the state's product and its bias, as in PyTorch, or the state itself.
  bool reset_after_product = true;
  /// Whether an LSTM's forget gate is 1 - its input gate.
  bool couples_gates = false;
  /// Bounds what enters each gate's activation to -clip and clip.
  std::optional<double> clip = {};
  /// By default tanh for `rnn`; sigmoid and tanh for `gru`; sigmoid, tanh and tanh (gates, candidate, cell) for `lstm`.
  /// One such list, or one after the other for the two directions.
  std::vector<Activation> activations = {};
};

struct RecurrentResult {
  Value output;        ///< The last layer's, [steps, batch, directions * P].
  Value hidden, cell;  ///< The last states, shaped as the initial ones. Only an LSTM has a cell.
};

/// The weights are listed layer by layer, forward before reverse. Each layer reads both directions of the one before.
KILN_API RecurrentResult rnn(const Value& x, const std::vector<RecurrentWeights>& weights,
                             const RecurrentOptions& options = {});
KILN_API RecurrentResult lstm(const Value& x, const std::vector<RecurrentWeights>& weights,
                              const RecurrentOptions& options = {});
KILN_API RecurrentResult gru(const Value& x, const std::vector<RecurrentWeights>& weights,
                             const RecurrentOptions& options = {});

}  // namespace kiln
