// The recurrent layers. A backward pass computes the forward pass again, so the workspace holds nothing.
#include <cmath>
#include <kiln/recurrent.hpp>
#include <kiln/training.hpp>

#include "builder.hpp"

using namespace kiln;
using namespace kiln::dnnl;

namespace {

constexpr int gradient = DNNL_ARG_DIFF_SRC - DNNL_ARG_SRC;
constexpr int inputs[] = {DNNL_ARG_SRC_LAYER,        DNNL_ARG_SRC_ITER,           DNNL_ARG_SRC_ITER_C,
                          DNNL_ARG_AUGRU_ATTENTION,  DNNL_ARG_WEIGHTS_LAYER,      DNNL_ARG_WEIGHTS_ITER,
                          DNNL_ARG_WEIGHTS_PEEPHOLE, DNNL_ARG_WEIGHTS_PROJECTION, DNNL_ARG_BIAS};
constexpr int outputs[] = {DNNL_ARG_DST_LAYER, DNNL_ARG_DST_ITER, DNNL_ARG_DST_ITER_C};

class Stack {
 public:
  explicit Stack(Builder& b)
      : b_(b),
        cell_(b.primitive().parameter<int>(dnnl_query_cell_kind)),
        direction_(b.primitive().parameter<int>(dnnl_query_direction)) {
    check_sizes();
    if (b.is_forward()) b.choose_packed(DNNL_ARG_WEIGHTS_ITER, {});
    for (const auto& [argument, layout] : b.primitive().layouts) b.choose(argument, {});
    if (b.primitive().propagation != dnnl_forward_inference)
      b.declare(DNNL_ARG_WORKSPACE, Layout::dense({64}, dnnl_u8));
    b.takes_rnn_scales = true;
    const dnnl_primitive_attr& given = b.attributes();
    support(!std::isnan(given.rnn_scale) && !std::isnan(given.rnn_shift), "scales that come at run time");
    for (int argument : inputs) {
      Value& value = values_[argument] = b.number(argument);
      if (!value || !is_byte(b.type(argument))) continue;
      value =
          argument < DNNL_ARG_WEIGHTS
              ? (value - given.rnn_shift) / given.rnn_scale
              : value / b.rnn_scales(argument == DNNL_ARG_WEIGHTS_PROJECTION ? given.rnn_projection : given.rnn_weights,
                                     value.shape());
    }
  }

  void add_forward() {
    const std::vector<Value> results = forward();
    for (size_t i = 0; i < results.size(); ++i)
      if (b_.has(outputs[i]))
        b_.output(outputs[i], is_byte(b_.type(outputs[i]))
                                  ? results[i] * b_.attributes().rnn_scale + b_.attributes().rnn_shift
                                  : results[i]);
  }

  void add_backward() {
    const std::vector<Value> results = forward();
    std::vector<Value> used, seeds, wanted;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!b_.has(outputs[i] + gradient)) continue;
      b_.require_alike(outputs[i], outputs[i] + gradient);
      used.push_back(results[i]), seeds.push_back(b_.number(outputs[i] + gradient));
    }
    std::vector<int> arguments;
    for (int argument : inputs)
      if (b_.has(argument) && b_.has(argument + gradient))
        arguments.push_back(argument + gradient), wanted.push_back(values_[argument]);
    const std::vector<Value> gradients = grad(used, wanted, seeds);
    const bool overwrites = b_.primitive().parameter<int>(dnnl_query_flags) & dnnl_rnn_flags_diff_weights_overwrite;
    for (size_t i = 0; i < arguments.size(); ++i)
      b_.output(arguments[i], overwrites || arguments[i] < DNNL_ARG_DIFF_WEIGHTS
                                  ? gradients[i]
                                  : gradients[i] + b_.number(arguments[i]));
  }

 private:
  bool is_lstm() const { return cell_ == dnnl_vanilla_lstm; }
  bool resets_late() const { return is_one_of(cell_, dnnl_lbr_gru, dnnl_lbr_augru); }
  int64_t directions() const { return direction_ >= dnnl_bidirectional_concat ? 2 : 1; }

  void check_sizes() const {
    const Dims source = b_.dims(DNNL_ARG_SRC_LAYER), weights = b_.dims(DNNL_ARG_WEIGHTS_LAYER);
    require(source.size() == 3 && weights.size() == 5 && direction_ > 0 && direction_ <= dnnl_bidirectional_sum,
            "a source of {}, weights of {} and direction {}", source, weights, direction_);
    const int64_t steps = source[0], batch = source[1], layers = weights[0], sides = directions(), width = weights[4];
    const int64_t gates = is_lstm() ? 4 : cell_ == dnnl_vanilla_rnn ? 1 : 3;
    const int64_t state = b_.has(DNNL_ARG_WEIGHTS_PROJECTION) ? b_.dims(DNNL_ARG_WEIGHTS_PROJECTION).back() : width;
    // For one step, the state that comes in may have any width, unless the cell mixes it into the new one.
    const int64_t given = steps == 1 && gates != 3 && b_.layout(DNNL_ARG_WEIGHTS_ITER).rank() == 5
                              ? b_.dims(DNNL_ARG_WEIGHTS_ITER)[2]
                              : state;
    const std::pair<int, Dims> expected[] = {
        {DNNL_ARG_SRC_LAYER, {steps, batch, layers > 1 ? state : source[2]}},
        {DNNL_ARG_SRC_ITER, {layers, sides, batch, given}},
        {DNNL_ARG_SRC_ITER_C, {layers, sides, batch, width}},
        {DNNL_ARG_AUGRU_ATTENTION, {steps, batch, 1}},
        {DNNL_ARG_WEIGHTS_LAYER, {layers, sides, source[2], gates, width}},
        {DNNL_ARG_WEIGHTS_ITER, {layers, sides, given, gates, width}},
        {DNNL_ARG_WEIGHTS_PEEPHOLE, {layers, sides, 3, width}},
        {DNNL_ARG_WEIGHTS_PROJECTION, {layers, sides, width, state}},
        {DNNL_ARG_BIAS, {layers, sides, gates + resets_late(), width}},
        {DNNL_ARG_DST_LAYER, {steps, batch, direction_ == dnnl_bidirectional_concat ? 2 * state : state}},
        {DNNL_ARG_DST_ITER, {layers, sides, batch, state}},
        {DNNL_ARG_DST_ITER_C, {layers, sides, batch, width}}};
    for (const auto& [argument, dims] : expected) {
      const bool is_needed = is_one_of(argument, DNNL_ARG_WEIGHTS_ITER, DNNL_ARG_DST_LAYER);
      require((!b_.has(argument) && !is_needed) || b_.dims(argument) == dims, "argument {} is {}, expected {}",
              argument, b_.primitive().layout(argument).dims, dims);
    }
    require(!is_lstm() || (b_.has(DNNL_ARG_SRC_ITER) == b_.has(DNNL_ARG_SRC_ITER_C) &&
                           b_.has(DNNL_ARG_DST_ITER) == b_.has(DNNL_ARG_DST_ITER_C)),
            "an LSTM's two states are given together or not at all");
  }

  /// An argument's part for one layer and direction, without the direction's axis.
  Value part_for(int argument, int64_t layer, int64_t side) {
    const Value& all = values_[argument];
    return all ? squeeze(slice(all, {0, 1}, {layer, side}, {layer + 1, side + 1}), {1}) : all;
  }

  RecurrentWeights weights_of(int64_t layer, int64_t side) {
    const auto part = [&](int argument, bool is_matrix) {
      Value one = part_for(argument, layer, side);
      if (!one) return one;
      return is_matrix ? transpose(reshape(one, {one.shape()[1], element_count(part_of(one.shape(), 2))}))
                       : reshape(one, {element_count(one.shape())});
    };
    RecurrentWeights weights{
        part(DNNL_ARG_WEIGHTS_LAYER, true),     part(DNNL_ARG_WEIGHTS_ITER, true),      part(DNNL_ARG_BIAS, false), {},
        part(DNNL_ARG_WEIGHTS_PEEPHOLE, false), part(DNNL_ARG_WEIGHTS_PROJECTION, true)};
    if (const Value bias = weights.input_bias; bias && resets_late()) {
      const int64_t width = bias.shape()[0] / 4;
      weights.input_bias = slice(bias, {0}, {0}, {3 * width});
      weights.hidden_bias = pad(slice(bias, {0}, {3 * width}, {4 * width}), {2 * width}, {0});
    }
    return weights;
  }

  RecurrentResult layer_on(Value x, int64_t layer, int64_t side) {
    RecurrentOptions options{.hidden = part_for(DNNL_ARG_SRC_ITER, layer, side),
                             .cell = part_for(DNNL_ARG_SRC_ITER_C, layer, side),
                             .reset_after_product = resets_late()};
    if (side == 1 || direction_ == dnnl_unidirectional_right2left)
      options.direction = RecurrentOptions::Direction::reverse;
    if (!is_lstm()) options.gate_order = RecurrentOptions::GateOrder::onnx;
    if (const Value& attention = values_[DNNL_ARG_AUGRU_ATTENTION]) options.attention = squeeze(attention, {2});
    if (cell_ == dnnl_vanilla_rnn) options.activations = {[this](const Value& sums) { return activation(sums); }};
    RecurrentWeights weights = weights_of(layer, side);
    // A state of another width is only more input.
    if (const int64_t state = weights.projection ? weights.projection.shape()[0] : b_.dims(DNNL_ARG_WEIGHTS_ITER)[4];
        state != weights.hidden.shape()[1]) {
      if (options.hidden)
        x = concat({x, std::exchange(options.hidden, {})}, 2),
        weights.input = concat({weights.input, weights.hidden}, 1);
      weights.hidden = expand(b_.graph().scalar(0, x.dtype()), {weights.hidden.shape()[0], state});
    }
    return (is_lstm() ? lstm : cell_ == dnnl_vanilla_rnn ? rnn : gru)(x, {weights}, options);
  }

  /// The two directions are stacks of their own, which meet only in the last layer's output.
  std::vector<Value> forward() {
    const int64_t layers = b_.dims(DNNL_ARG_WEIGHTS_LAYER)[0];
    std::vector<Value> sequences(directions(), values_[DNNL_ARG_SRC_LAYER]), hidden, cells;
    for (int64_t layer = 0; layer < layers; ++layer)
      for (int64_t side = 0; side < directions(); ++side) {
        const RecurrentResult result = layer_on(sequences[side], layer, side);
        sequences[side] = result.output, hidden.push_back(result.hidden), cells.push_back(result.cell);
      }
    const auto together = [](const std::vector<Value>& parts, int axis) {
      return parts.size() == 1 ? parts[0] : concat(parts, axis);
    };
    const auto stacked = [&](const std::vector<Value>& states) {
      const Value all = together(states, 0);
      return reshape(all, joined({layers, directions()}, part_of(all.shape(), 1)));
    };
    std::vector<Value> results = {
        direction_ == dnnl_bidirectional_sum ? sequences[0] + sequences[1] : together(sequences, 2), stacked(hidden)};
    if (is_lstm()) results.push_back(stacked(cells));
    return results;
  }

  Value activation(const Value& x) const {
    const auto algorithm = static_cast<dnnl_alg_kind_t>(b_.primitive().parameter<int>(dnnl_query_activation_kind));
    require(is_one_of(algorithm, dnnl_eltwise_relu, dnnl_eltwise_tanh, dnnl_eltwise_logistic), "an RNN can't use {}",
            algorithm);
    return activate(algorithm, x, b_.primitive().parameter<float>(dnnl_query_alpha_f32), 0);
  }

  Builder& b_;
  const int cell_, direction_;
  std::map<int, Value> values_;
};

struct Cell {
  dnnl_alg_kind_t kind, activation = dnnl_alg_kind_undef;
  float alpha = 0, beta = 0;
};

/// The descriptors are in the order of `inputs` and `outputs`, and then, for a backward pass, their gradients'.
dnnl_status_t create_stack(dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation, Cell cell,
                           dnnl_rnn_direction_t direction, const std::vector<const Layout*>& layouts, unsigned flags,
                           const_dnnl_primitive_attr_t attr) {
  Request request{dnnl_rnn,
                  propagation,
                  {},
                  {{dnnl_query_cell_kind, cell.kind},
                   {dnnl_query_activation_kind, cell.activation},
                   {dnnl_query_direction, direction},
                   {dnnl_query_alpha_f32, cell.alpha},
                   {dnnl_query_beta_f32, cell.beta},
                   {dnnl_query_flags, static_cast<int>(flags)}}};
  constexpr size_t each = std::size(inputs) + std::size(outputs);
  for (size_t i = 0; i < layouts.size(); ++i) {
    const int argument = i % each < std::size(inputs) ? inputs[i % each] : outputs[i % each - std::size(inputs)];
    if (argument != DNNL_ARG_SRC_ITER_C || cell.kind == dnnl_vanilla_lstm)
      request.arguments.emplace_back(argument + (i < each ? 0 : gradient), layouts[i]);
  }
  return create(made, engine, attr, request, [&](Builder& b) {
    require(b.is_forward() == (layouts.size() == each), "the propagation is {}", dnnl_prop_kind2str(propagation));
    b.is_forward() ? Stack(b).add_forward() : Stack(b).add_backward();
  });
}

}  // namespace

// Each function takes its descriptors once for the forward pass, or twice, with the prefix d for the gradients.
// clang-format off
#define KILN_START dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation
#define KILN_PLAIN(d) \
  const Layout* d##x, const Layout* d##h, const Layout* d##w, const Layout* d##u, const Layout* d##b, \
  const Layout* d##y, const Layout* d##last
#define KILN_PLAIN_LIST(d) d##x, d##h, nullptr, nullptr, d##w, d##u, nullptr, nullptr, d##b, d##y, d##last, nullptr
#define KILN_ATTENDING(d) \
  const Layout* d##x, const Layout* d##h, const Layout* d##attention, const Layout* d##w, const Layout* d##u, \
  const Layout* d##b, const Layout* d##y, const Layout* d##last
#define KILN_ATTENDING_LIST(d) \
  d##x, d##h, nullptr, d##attention, d##w, d##u, nullptr, nullptr, d##b, d##y, d##last, nullptr
#define KILN_LSTM(d) \
  const Layout* d##x, const Layout* d##h, const Layout* d##c, const Layout* d##w, const Layout* d##u, \
  const Layout* d##peephole, const Layout* d##projection, const Layout* d##b, const Layout* d##y, \
  const Layout* d##last, const Layout* d##last_c
#define KILN_LSTM_LIST(d) \
  d##x, d##h, d##c, nullptr, d##w, d##u, d##peephole, d##projection, d##b, d##y, d##last, d##last_c

#define KILN_CELL(name, kind, FORM) \
  dnnl_status_t dnnl_##name##_forward_primitive_desc_create( \
      KILN_START, dnnl_rnn_direction_t direction, FORM(), unsigned flags, const_dnnl_primitive_attr_t attr) { \
    return create_stack(made, engine, propagation, {kind}, direction, {FORM##_LIST()}, flags, attr); \
  } \
  dnnl_status_t dnnl_##name##_backward_primitive_desc_create( \
      KILN_START, dnnl_rnn_direction_t direction, FORM(), FORM(d), unsigned flags, const_dnnl_primitive_desc_t, \
      const_dnnl_primitive_attr_t attr) { \
    return create_stack(made, engine, propagation, {kind}, direction, {FORM##_LIST(), FORM##_LIST(d)}, flags, attr); \
  }
// clang-format on

KILN_CELL(lstm, dnnl_vanilla_lstm, KILN_LSTM)
KILN_CELL(gru, dnnl_vanilla_gru, KILN_PLAIN)
KILN_CELL(lbr_gru, dnnl_lbr_gru, KILN_PLAIN)
KILN_CELL(augru, dnnl_vanilla_augru, KILN_ATTENDING)
KILN_CELL(lbr_augru, dnnl_lbr_augru, KILN_ATTENDING)

dnnl_status_t dnnl_vanilla_rnn_forward_primitive_desc_create(KILN_START, dnnl_alg_kind_t activation,
                                                             dnnl_rnn_direction_t direction, KILN_PLAIN(),
                                                             unsigned flags, float alpha, float beta,
                                                             const_dnnl_primitive_attr_t attr) {
  return create_stack(made, engine, propagation, {dnnl_vanilla_rnn, activation, alpha, beta}, direction,
                      {KILN_PLAIN_LIST()}, flags, attr);
}

dnnl_status_t dnnl_vanilla_rnn_backward_primitive_desc_create(KILN_START, dnnl_alg_kind_t activation,
                                                              dnnl_rnn_direction_t direction, KILN_PLAIN(),
                                                              KILN_PLAIN(d), unsigned flags, float alpha, float beta,
                                                              const_dnnl_primitive_desc_t,
                                                              const_dnnl_primitive_attr_t attr) {
  return create_stack(made, engine, propagation, {dnnl_vanilla_rnn, activation, alpha, beta}, direction,
                      {KILN_PLAIN_LIST(), KILN_PLAIN_LIST(d)}, flags, attr);
}
