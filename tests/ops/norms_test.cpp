// The norms' other types, their saved statistics, and that each is one pass.
#include <cmath>

#include "check.hpp"
#include "device.hpp"

namespace kiln::test {
namespace {

/// A norm's data, then four lists of parameters.
struct NormCase {
  NormCase(Random& random, DType type, const Dims& shape, const Dims& parameters) {
    const bool is_bytes = !is_float(type);
    const DType beside = random.one_in(4) ? random.pick({f16, bf16}) : type == f64 && random.one_in(2) ? f64 : f32;
    // Large enough that some bytes saturate.
    const double size = is_bytes ? 80 : 1;
    inputs = {type == u8 ? random.array(u8, shape, 0, 255) : random.array(type, shape),
              random.array(beside, parameters, size / 2, size * 1.5), random.array(beside, parameters, -size, size),
              random.array(beside, parameters, 0, size),
              random.array(beside, parameters, size * size / 4, size * size)};
    for (Array input : inputs) input.dtype = f64, exact.push_back(input);
  }

  /// `build` gives the result, then statistics; `expected` has the same in float64.
  void check(Random& random, const std::function<Values(const Values&)>& build, Arrays expected) const {
    Function function([](const auto& x) { return x[0]; });
    function.build = build;
    const Arrays actual = Subject(random, inputs, function).run(inputs);
    const DType type = inputs[0].dtype;
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      SCOPED_TRACE("output " + std::to_string(i));
      expected[i].dtype = i == 0 || type == f64 ? type : f32;
      if (i == 0 && !is_float(type))
        expect_rounded(actual[0], expected[0]);
      else
        expect_close(actual[i], expected[i], is_float(type) ? norm_bound : Bound{.relative = 1e-5, .absolute = 1e-4});
    }
  }

  static void expect_rounded(const Array& actual, const Array& expected) {
    ASSERT_EQ(actual.dtype, expected.dtype);
    ASSERT_EQ(actual.shape, expected.shape);
    const double low = actual.dtype == u8 ? 0 : -128;
    for (size_t i = 0; i < actual.values.size(); ++i)
      ASSERT_NEAR(actual.values[i], std::clamp(expected.values[i], low, low + 255), 0.503) << "element " << i;
  }

  Arrays inputs, exact;
};

Values all_of(const NormResult& result) {
  return result.mean ? Values{result.output, result.mean, result.variance} : Values{result.output, result.variance};
}

/// Runs a trial for each type in turn, however few the seeds.
void for_each_norm_type(int seeds, const std::function<void(Random&, DType)>& trial) {
  for (const DType type : {f32, f64, f16, bf16, s8, u8})
    for_each_seed(seeds, [&](Random& random) {
      for (int skipped = 0; skipped < static_cast<int>(type); ++skipped) random.between(0, 1);
      trial(random, type);
    });
}

TEST(NormTypes, LayerAndRmsNormOverSixAxes) {
  for_each_norm_type(25, [](Random& random, DType type) {
    const Dims shape = random.shape(random.one_in(2) ? 6 : random.between(1, 5));
    const int first = random.one_in(2) ? shape.size() - 1 : random.between(0, shape.size() - 1);
    note("first axis", {first});
    const NormCase norm(random, type, shape, part(shape, first));
    const Arrays& e = norm.exact;
    Dims axes;
    for (int axis = first; axis < shape.size(); ++axis) axes.push_back(axis);
    const bool scales = !random.one_in(3), shifts = !random.one_in(3);
    const Array scale = scales ? e[1] : 1.0, shift = shifts ? e[2] : 0.0;
    norm.check(
        random,
        [&](const Values& x) {
          return all_of(layer_norm_training(x[0], scales ? x[1] : Value(), shifts ? x[2] : Value(), 1e-3, first));
        },
        {layer_norm(e[0], scale, shift, 1e-3, first), reduce_mean(e[0], axes), reduce_variance(e[0], axes)});
    norm.check(random, [&](const Values& x) { return all_of(rms_norm_training(x[0], x[1], 1e-3, first)); },
               {rms_norm(e[0], e[1], 1e-3, first), reduce_mean(e[0] * e[0], axes)});
  });
}

TEST(NormTypes, GroupAndBatchNorm) {
  for_each_norm_type(12, [](Random& random, DType type) {
    const int64_t groups = random.size(5), channels = groups * random.size(9);
    const Dims shape = join({random.size(3), channels}, random.shape(random.between(1, 3), 100, false));
    note("groups", {groups});
    const NormCase norm(random, type, shape, {channels});
    const Arrays& e = norm.exact;
    const Array grouped = reshape(e[0], {shape[0], groups, element_count(part(shape, 1)) / groups});
    norm.check(random, [&](const Values& x) { return all_of(group_norm_training(x[0], groups, x[1], x[2], 1e-3)); },
               {group_norm(e[0], groups, e[1], e[2], 1e-3), reduce_mean(grouped, {2}), reduce_variance(grouped, {2})});
    const NormalizedBatch batch = batch_norm_training(e[0], e[1], e[2], 1e-3);
    norm.check(random, [](const Values& x) { return all_of(batch_norm_training(x[0], x[1], x[2], 1e-3)); },
               {batch.output, batch.mean, batch.variance});
    norm.check(random, [](const Values& x) { return Values{batch_norm(x[0], x[3], x[4], x[1], x[2])}; },
               {batch_norm(e[0], e[3], e[4], e[1], e[2])});
  });
}

TEST(NormTypes, QuantizedSoftmaxAndLayerNorm) {
  for_each_seed(10, [](Random& random) {
    NormCase norm(random, u8, random.shape(2, 3000, false), {});
    const auto between_scales = [&](auto normalize, double step, int zero) {
      const auto build = [&](const Values& x) {
        Graph graph = x[0].graph();
        const Value y = normalize(dequantize(x[0], {graph.scalar(0.0625, f32), graph.scalar(3, u8)}));
        return Values{quantize(y, u8, {graph.scalar(step, f32), graph.scalar(zero, u8)})};
      };
      norm.check(random, build, {normalize((norm.exact[0] - 3.0) * 0.0625) / step + zero});
    };
    between_scales([](const auto& x) { return softmax(x); }, 1.0 / 256, 0);
    between_scales([](const auto& x) { return layer_norm(x); }, 1.0 / 64, 128);
  });
}

/// The number of steps for a graph of x and a list of parameters in f32.
size_t step_count(DType type, const Dims& shape, int64_t parameters,
                  const std::function<Values(const Value&, const Value&)>& build) {
  Graph graph;
  const Value x = graph.input("x", type, shape);
  for (const Value& output : build(x, graph.input("parameters", f32, {parameters}))) graph.output(output);
  return compile(graph, tested_device())
      .explain({view(nullptr, type, shape), view(nullptr, f32, {parameters})}, {.copies_host_tensors = true})
      .size();
}

TEST(NormTypes, StatisticsAndConversionsShareOneStep) {
  for (const DType type : {f32, f64, bf16, s8}) {
    SCOPED_TRACE(name_of(type));
    EXPECT_EQ(step_count(type, {900, 96}, 96, [](auto x, auto p) { return all_of(layer_norm_training(x, p, p)); }), 1);
    EXPECT_EQ(step_count(type, {900, 96}, 96, [](auto x, auto p) { return all_of(rms_norm_training(x, p)); }), 1);
    EXPECT_EQ(step_count(type, {40, 32, 9}, 32, [](auto x, auto p) { return all_of(group_norm_training(x, 8, p, p)); }),
              1);
    EXPECT_EQ(step_count(type, {2, 600, 9}, 600, [](auto x, auto p) { return all_of(batch_norm_training(x, p, p)); }),
              1);
  }
  const auto requantized = [](const Value& x, const Value& p) {
    const Quantization half{x.graph().scalar(0.5, f32)};
    NormResult result = layer_norm_training(dequantize(x, half), p, p);
    result.output = quantize(result.output, s8, half);
    return all_of(result);
  };
  EXPECT_EQ(step_count(u8, {900, 96}, 96, requantized), 1);
  const auto probabilities = [](const Value& x, const Value&) {
    const Quantization step{x.graph().scalar(1.0 / 256, f32)};
    return Values{quantize(softmax(dequantize(x, step)), u8, step)};
  };
  EXPECT_EQ(step_count(s8, {900, 96}, 1, probabilities), 1);
}

TEST(NormTypes, WrongTypesAreNamed) {
  Graph graph;
  const Value x = graph.input("x", f16, {3, 4});
  for (const DType type : {f64, s8})
    EXPECT_THROW(layer_norm(x, graph.input(std::string(name_of(type)), type, {4})), Error);
  EXPECT_THROW(layer_norm(cast(x, s32)), Error);
}

}  // namespace
}  // namespace kiln::test
