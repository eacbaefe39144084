// Scans, recurrent layers and segments on any strides and thread count. Their gradients are tested against autograd.
#include "check.hpp"

namespace kiln::test {
namespace {

/// The last state, and every state by position.
template <class Next>
Values scanned(const Value& start, const Value& x, bool reverse, const Next& next) {
  const auto body = [&](const Values& states, const Values& slices) {
    const Value state = next(states[0], slices[0]);
    return LoopResult{{state}, {state}};
  };
  const LoopResult result = scan({start}, {x}, body, reverse);
  return {result.states[0], result.outputs[0]};
}

template <class Next>
Arrays scanned(Array state, const Array& x, bool reverse, const Next& next) {
  Arrays history(x.shape[0] + 1, slice(unsqueeze(state, {0}), {0}, {0}, {0}));
  for (int64_t turn = 0; turn < x.shape[0]; ++turn) {
    const int64_t at = reverse ? x.shape[0] - 1 - turn : turn;
    state = next(state, squeeze(slice(x, {0}, {at}, {at + 1}), {0}));
    history[at] = unsqueeze(state, {0});
  }
  return {state, concat(history, 0)};
}

/// Some of these bodies mix their rows, so threads must not take a stretch each.
TEST(Loops, RandomBodies) {
  for_each_seed(80, [](Random& random) {
    const DType type = random.one_in(8) ? f64 : f32;
    const int64_t width = random.size(70), rows = random.one_in(2) ? width : random.size_or_zero(20);
    const int kind = random.between(0, rows == width ? 7 : 5);
    const bool reverse = random.one_in(2), wants_history = random.one_in(2);
    note("kind, reverse, history", {kind, reverse, wants_history});
    const Arrays inputs = {random.array(type, {random.size_or_zero(9), rows, width}), random.array(type, {rows, width}),
                           random.array(type, {width, width}, -0.2, 0.2)};
    const auto function = [=](const auto& x) {
      auto results = scanned(x[1], x[0], reverse, [&](const auto& state, const auto& given) {
        const auto sum = tanh(matmul(state, x[2]) + given);
        switch (kind) {
          case 0: return state * 0.5 + given;
          case 1: return sum;
          case 2: return sum - reduce_mean(sum, {0}, true);
          case 3: return slice(sum, {0}, {-1}, {INT64_MIN}, {-1}) * 0.5;
          case 4: return concat({slice(sum, {1}, {1}, {width}), slice(state, {1}, {0}, {1})}, 1);
          case 5: return softmax(matmul(sum, transpose(x[2])) + state);
          case 6: return transpose(state) * 0.5 + given;
          default: return tanh(matmul(x[2], state) + given);
        }
      });
      if (!wants_history) results.pop_back();
      return results;
    };
    check(random, inputs, function, chain_bound);
  });
}

TEST(Loops, BidirectionalGru) {
  for_each_seed(20, [](Random& random) {
    const int64_t steps = random.size_or_zero(8), batch = random.size_or_zero(30), features = random.size(40),
                  width = random.size(90);
    const Arrays inputs = {random.array(f32, {steps, batch, features}), random.array(f32, {2, batch, width}),
                           random.array(f32, {3 * width, features}, -0.3, 0.3),
                           random.array(f32, {3 * width, width}, -0.2, 0.2), random.array(f32, {3 * width})};
    const auto next = [&](const Array& state, const Array& x) {
      const auto gate = [&](const Array& sums, int i) { return slice(sums, {1}, {i * width}, {(i + 1) * width}); };
      const Array given = matmul(x, transpose(inputs[2])), own = matmul(state, transpose(inputs[3])) + inputs[4];
      const Array gates = elementwise("sigmoid", {given + own});
      return (1.0 - gate(gates, 1)) * tanh(gate(given, 2) + gate(gates, 0) * gate(own, 2)) + gate(gates, 1) * state;
    };
    Arrays sides;
    for (const int side : {0, 1})
      sides.push_back(scanned(squeeze(slice(inputs[1], {0}, {side}, {side + 1}), {0}), inputs[0], side, next)[1]);
    const auto build = [](const Values& x) {
      const RecurrentWeights weights{x[2], x[3], {}, x[4]};
      return gru(x[0], {weights, weights}, {.hidden = x[1], .direction = RecurrentOptions::Direction::both}).output;
    };
    check(random, inputs, {build, concat(sides, 2)}, chain_bound,
          {{Role::any, Role::any, Role::weights, Role::weights}});
  });
}

TEST(Segments, SelectionsBetweenFusedSteps) {
  for_each_seed(30, [](Random& random) {
    const Array x = random.array(f32, random.shape(random.between(1, 3), 500));
    std::vector<double> kept;
    for (const double value : x.values)
      if (value > 0) kept.push_back(2 * value);
    std::ranges::sort(kept);
    const auto build = [](const Values& inputs) {
      return sort(gather_nd(inputs[0] * 2, nonzero(relu(inputs[0])))).values;
    };
    check(random, {x}, {build, Array(f32, {std::ssize(kept)}, kept)});
  });
}

}  // namespace
}  // namespace kiln::test
