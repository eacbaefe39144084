// The gradients of convolution and attention, and attention's window.
#include "device.hpp"
#include "geometry.hpp"

namespace kiln::test {
namespace {

/// The gradients take their channels from static shapes.
Role image_role(Random& random) { return random.pick({Role::fixed, Role::batched}); }

Array random_output_gradient(Random& random, const Array& x, const Dims& weights, const Window& window,
                             int64_t groups) {
  Graph graph;
  const Value y = conv(graph.input("x", f32, x.shape), graph.input("w", f32, weights), {}, window, groups);
  return random.array(x.dtype, y.shape());
}

void check_weights_gradient(Random& random, DType type, const Dims& image, const Dims& weights, const Window& window,
                            int64_t groups, const Bound& bound = winograd_bound) {
  const Array x = random.array(type, image), dy = random_output_gradient(random, x, weights, window, groups);
  const bool has_epilogue = type == f32 && random.one_in(3);
  check(random, {dy, x, random.array(type, weights)},
        [&](const auto& in) {
          const auto dw = conv_weights_gradient(in[0], in[1], part(weights, 2), window, groups);
          return has_epilogue ? in[2] + dw * 0.5 : dw;
        },
        bound, {{image_role(random), image_role(random), Role::fixed}});
}

TEST(ConvGradient, Weights) {
  for_each_seed(300, [](Random& random) {
    const Geometry g = random_geometry(random);
    const auto [groups, inputs, outputs] = random_channels(random);
    check_weights_gradient(random, random.float_type(), join({random.size_or_zero(3), groups * inputs}, g.sizes),
                           join({groups * outputs, inputs}, g.kernel), g.window, groups, {.of_terms = 2e-5});
  });
}

TEST(ConvGradient, Data) {
  for_each_seed(200, [](Random& random) {
    const Geometry g = random_geometry(random);
    const auto [groups, inputs, outputs] = random_channels(random);
    const Array x = random.array(random.float_type(), join({random.size_or_zero(3), groups * inputs}, g.sizes)),
                weights = random.array(x.dtype, join({groups * outputs, inputs}, g.kernel));
    check(random, {random_output_gradient(random, x, weights.shape, g.window, groups), weights, x},
          [&, groups = groups](const auto& in) { return conv_data_gradient(in[0], in[1], in[2], g.window, groups); },
          {.of_terms = 2e-5}, {{Role::any, Role::weights}});
  });
}

TEST(ConvGradient, LargeWeightSums) {
  const Window same = {.pad_before = {1, 1}, .pad_after = {1, 1}};
  for_each_seed(1, [&](Random& random) {
    check_weights_gradient(random, f32, {3, 19, 45, 38}, {35, 19, 3, 3}, same, 1);
    check_weights_gradient(random, f32, {2, 150, 9, 7}, {163, 150, 3, 3}, same, 1);
    check_weights_gradient(random, f32, {5, 300, 7, 7}, {290, 300, 1, 1}, {}, 1);
    check_weights_gradient(random, f32, {2, 530, 5, 9}, {520, 530, 1, 1}, {.strides = {2, 2}}, 1);
    check_weights_gradient(random, f32, {2, 70, 50, 47}, {70, 1, 3, 3}, same, 70);
    check_weights_gradient(random, f32, {2, 136, 20, 17}, {136, 4, 3, 3}, same, 34);
    check_weights_gradient(random, bf16, {2, 3, 99, 101}, {24, 3, 7, 7}, {{2, 2}, {}, {3, 3}, {3, 3}}, 1, sum_bound);
    check_weights_gradient(random, f32, {1, 9, 9000}, {9, 9, 2}, {.dilations = {2000}}, 1);
  });
}

TEST(ConvGradient, LargeWeightsThatServeFewPixels) {
  for_each_seed(2, [](Random& random) {
    const Window same = {.pad_before = {1, 1}, .pad_after = {1, 1}};
    const Array dy = random.sprinkle(random.array(f32, {2, 140, 11, 8}), {inf});
    check(random,
          {random.one_in(2) ? dy : random.array(f32, dy.shape), random.array(f32, {140, 131, 3, 3}),
           Array(f32, {2, 131, 11, 8}, {0})},
          [&](const auto& in) { return conv_data_gradient(in[0], in[1], in[2], same, 1); }, {.of_terms = 2e-5},
          {{Role::fixed, Role::fixed}});
  });
}

TEST(ConvGradient, LargeDepthKeepsWinogradsBound) {
  Random random(0);
  const Window same = {.pad_before = {1, 1}, .pad_after = {1, 1}};
  check(random,
        {random.array(f32, {1, 1000, 16, 16}), random.array(f32, {1000, 32, 3, 3}), Array(f32, {1, 32, 16, 16}, {0})},
        [&](const auto& in) { return conv_data_gradient(in[0], in[1], in[2], same, 1); },
        {.absolute = 1e-3, .l2 = 2e-6}, {{Role::fixed, Role::constant}});
}

TEST(ConvGradient, NotANumberReachesOnlyItsTaps) {
  Random random(0);
  Array x = random.array(f32, {2, 32, 14, 14});
  x.values[x.offset({1, 5, 0, 0})] = not_a_number;
  check(random, {random.array(f32, {2, 32, 12, 12}), x},
        [](const auto& in) {
          return conv_weights_gradient(in[0], in[1], {3, 3}, {}, 1);
        },
        {.of_terms = 2e-5}, {{Role::fixed, Role::fixed}});
}

TEST(ConvGradient, LargeLinearLayer) {
  for_each_seed(3, [](Random& random) {
    const int64_t depth = random.between(128, 5000);
    check(random, {random.array(f32, {depth, 37}), random.array(f32, {depth, 70}), random.array(f32, {70})},
          [](const auto& in) { return matmul(transpose(in[0]), in[1]) + in[2]; }, sum_bound,
          {.roles = {Role::batched, Role::batched}, .is_dense = true});
  });
}

TEST(ConvGradient, UnreadBordersGetZeros) {
  Random random(0);
  const Window window = {{3, 3}, {}, {1, 1}, {1, 1}};
  const Arrays inputs = {{f32, {1, 3, 10, 10}, {1}}, {f32, {3, 9, 5, 5}, {1}}, {f32, {1, 9, 32, 32}, {0}}};
  const Array dx =
      Subject(random, inputs, [&](const auto& in) { return conv_data_gradient(in[0], in[1], in[2], window, 1); },
              {{Role::any, Role::weights}})
          .run(inputs)[0];
  EXPECT_EQ(dx.values[0], 3);
  for (int64_t i = 0; i < 32; ++i) EXPECT_EQ((dx[{0, 4, 31, i}] + dx[{0, 8, i, 31}]), 0);
}

TEST(ConvGradient, RefusesAMisfitGradient) {
  Graph graph;
  const Value x = graph.input("x", f32, {1, 4, 8, 8}), dy = graph.input("dy", f32, {1, 2, 8, 8});
  EXPECT_THROW(conv_weights_gradient(dy, x, {3, 3}), Error);
  EXPECT_THROW(conv_data_gradient(dy, graph.input("w", f32, {2, 4, 3, 3}), x), Error);
}

/// The output, the log-sum-exp, dq, dk and dv. The inputs are q, k, v, dy and any mask.
Arrays attention_with_gradients(const Arrays& in, const ArrayAttentionOptions& options) {
  const Array &q = in[0], &dy = in[3];
  const auto turned = [](const Array& x) { return transpose(x, {0, 1, 3, 2}); };
  const Array scores = attention_scores(q, in[1], options), output = attention(q, in[1], in[2], options);
  Array log_sum = reduce_sum(exp(scores), {-1}, true);
  for (double& value : log_sum.values) value = std::log(value);
  const Array weights = Array::generate(q.dtype, scores.shape, [&](const Dims& index) {
    return scores[index] == -inf ? 0 : std::exp(scores[index] - log_sum[index]);
  });
  const Array slopes = weights *
                       (matmul(dy, turned(for_each_query_head(q, in[2]))) - reduce_sum(dy * output, {-1}, true)) *
                       options.scale.value_or(1 / std::sqrt(q.shape.back()));
  const auto summed_to = [&](const Array& gradient, const Dims& shape) {
    const Dims split = {q.shape[0], shape[1], q.shape[1] / shape[1], shape[2], shape[3]};
    return reshape(reduce_sum(reshape(gradient, split), shape[0] == 1 ? Dims{0, 2} : Dims{2}), shape, false);
  };
  log_sum.dtype = f32, log_sum.shape = part(log_sum.shape, 0, 3);
  return {output, log_sum, matmul(slopes, for_each_query_head(q, in[1])),
          summed_to(matmul(turned(slopes), q), in[1].shape), summed_to(matmul(turned(weights), dy), in[2].shape)};
}

void check_attention_gradients(Random& random, DType type, int64_t queries, int64_t keys, int64_t depth, int64_t width,
                               const Options& how = {}) {
  const Dims shared = {random.size(2), random.size(2)};
  const Dims batch = {random.one_in(4) ? 2 : shared[0], shared[1] * random.pick({1, 1, 2})};
  Arrays inputs = {random.array(type, join(batch, {queries, depth}), -2, 2),
                   random.array(type, join(shared, {keys, depth})), random.array(type, join(shared, {keys, width})),
                   random.array(type, join(batch, {queries, width}))};
  const auto bound = [&] { return random.one_in(2) ? std::optional(random.size(keys) - 1) : std::nullopt; };
  ArrayAttentionOptions options = {0.0, random.one_in(3), random.one_in(3) ? std::optional(0.125) : std::nullopt,
                                   bound(), bound()};
  note("causal, window", {options.causal, options.keys_before.value_or(-1), options.keys_after.value_or(-1)});
  if (const Dims shape = random.broadcastable_to(join(batch, {queries, keys})); random.one_in(2))
    inputs.push_back(options.mask = random.one_in(2) ? random.array(boolean, shape)
                                                     : random.sprinkle(random.array(type, shape), {-inf}));
  Function function(nullptr, 0.0);
  function.compute = [&](const Arrays& in) { return attention_with_gradients(in, options); };
  function.build = [&](const Values& in) {
    const AttentionOptions same = {in.size() > 4 ? in[4] : Value(), options.causal, options.scale, options.keys_before,
                                   options.keys_after};
    const Value output = attention(in[0], in[1], in[2], same),
                log_sum = attention_log_sum_exp(in[0], in[1], in[2], same);
    const AttentionGradients by = attention_gradients(in[0], in[1], in[2], output, log_sum, in[3], same);
    return Values{output, log_sum, by.q, by.k, by.v};
  };
  // The gradients start from the output as it was rounded, and sum over as many queries as there are.
  const double error = (type == f32 ? 4e-6 : 4 * ulp(type, 1)) * std::sqrt(1 + static_cast<double>(queries) / 8);
  check(random, inputs, function, {.relative = 4e-6, .absolute = error}, how);
}

TEST(AttentionGradient, MasksWindowsAndGroupedHeads) {
  for_each_seed(150, [](Random& random) {
    const Dims sizes = {random.size(70), random.size(70), random.size(40), random.size(40)};
    check_attention_gradients(random, random.narrow_float_type(), sizes[0], sizes[1], sizes[2], sizes[3]);
  });
}

TEST(AttentionGradient, LargeHeadsOfTheSizesThatTensorCoresTake) {
  for_each_seed(gpu_seeds(2, 100), [](Random& random) {
    const int64_t depth = random.pick({32, 40, 64, 64, 128, 144, 256}), width = random.one_in(4) ? 48 : depth;
    const Dims sizes = {random.size(200), random.size(300)};
    const std::string strategy = random.pick<std::string>(
        {"mma", "mma tile=128x32", "wgmma tile=64x64", "wgmma tile=128x64", "wgmma tile=128x128"});
    check_attention_gradients(random, random.pick({f16, bf16}), sizes[0], sizes[1], depth, width,
                              {std::vector(4, Role::fixed), {.strategy = strategy}, {}, true});
  });
}

TEST(AttentionGradient, LargeSequences) {
  for_each_seed(6, [](Random& random) {
    const Dims sizes = {random.between(200, 400), random.between(250, 700)};
    check_attention_gradients(random, f32, sizes[0], sizes[1], 16, 24);
  });
}

TEST(AttentionGradient, ARowThatAFiniteMaskHidesSpreadsEvenly) {
  for (const double hidden : {-1e9, -3e38})
    for_each_seed(2, [&](Random& random) {
      const Array mask =
          Array::generate(f32, {4, 4}, [&](const Dims& at) { return at[0] == 3 || at[1] > 0 ? hidden : 0; });
      // The first three rows see key 0 alone, and the last gives each key a quarter.
      const Array answer = Array::generate(f32, {4, 8}, [](const Dims& at) { return at[0] == 0 ? 3.25 : 0.25; });
      const auto build = [](const Values& x) {
        return grad({attention(x[0], x[0], x[1], {.mask = x[2], .causal = true})}, {x[1]})[0];
      };
      check(random, {random.array(f32, {4, 8}), random.array(f32, {4, 8}), mask}, {build, answer}, softmax_bound,
            {{Role::any, Role::fixed}});
    });
}

TEST(AttentionGradient, ResultsShareTheirSteps) {
  Graph graph;
  const Value q = graph.input("q", f32, {2, 40, 16}), dy = graph.input("dy", f32, {2, 40, 16}),
              log_sum = attention_log_sum_exp(q, q, q), y = attention(q, q, q);
  const AttentionGradients by = attention_gradients(q, q, q, y, log_sum, dy);
  graph.output(by.q + by.k + by.v + unsqueeze(attention_log_sum_exp(q, q, q), {2}));
  const std::vector<View> views(2, view(nullptr, f32, {2, 40, 16}));
  EXPECT_EQ(std::ranges::count(compile(graph, Device::cpu()).explain(views), "attention", &StepInfo::nest), 2);
}

TEST(AttentionWindow, LargeSequenceAveragesTheLastTenValues) {
  Random random(0);
  const Array ones(f32, {640, 8}, {1}), values = Array::generate(f32, {640, 8}, [](const Dims&at) { return at[0]; });
  const Array answer =
      Array::generate(f32, {640, 8}, [](const Dims& at) { return at[0] < 9 ? at[0] / 2.0 : at[0] - 4.5; });
  check(random, {ones, values},
        {[](const Values& in) { return attention(in[0], in[0], in[1], {.causal = true, .keys_before = 9}); }, answer},
        softmax_bound);
}

}  // namespace
}  // namespace kiln::test
