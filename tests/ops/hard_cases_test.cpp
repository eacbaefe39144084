// Small inputs with known answers, each standing for a kind of fault that kernel libraries are prone to.
#include <unistd.h>

#include <cfloat>
#include <cstring>

#include "check.hpp"
#include "device.hpp"

namespace kiln::test {
namespace {

/// Tries several layouts, and inputs both as constants and at run time.
void expect_answer(const Arrays& inputs, const std::function<Value(const Values&)>& build, const Array& answer,
                   const Bound& bound = {}, const Options& options = {}) {
  for_each_seed(6, [&](Random& random) { check(random, inputs, {build, answer}, bound, options); });
}

Array filled(const Dims& shape, double value, DType type = f32) { return {type, shape, {value}}; }

/// Each row holds its own number.
Array numbered_rows(const Dims& shape, DType type = f32) {
  return Array::generate(type, shape, [](const Dims& index) { return index[index.size() - 2]; });
}

const Options static_weights = {{Role::any, Role::weights}};
Value multiply(const Values& x) { return matmul(x[0], x[1]); }
Value multiply_bytes(const Values& x) { return matmul_integer(x[0], x[1]); }
Value last_axis_softmax(const Values& x) { return softmax(x[0]); }
Value masked_attention(const Values& x) { return attention(x[0], x[1], x[2], {.mask = x[3]}); }

TEST(HardCase, TransposedConvLeavesUnreachedBordersZero) {
  const auto taps = [](int64_t at) { return at == 31 ? 0 : 1 + (at >= 2 && at < 29 && at % 3 != 1); };
  expect_answer(
      {filled({1, 3, 10, 10}, 1), filled({3, 9, 5, 5}, 1)},
      [](const Values& x) {
        return conv_transpose(x[0], x[1], {}, {{3, 3}, {}, {1, 1}, {1, 1}}, 1, {2, 2});
      },
      Array::generate(f32, {1, 9, 32, 32}, [&](const Dims& index) { return 3 * taps(index[2]) * taps(index[3]); }), {},
      static_weights);
}

TEST(HardCase, EveryWindowInThePadding) {
  expect_answer({filled({2, 64, 1, 1}, 1), filled({1, 64, 125, 1}, 1), filled({1}, 0.5)},
                [](const Values& x) {
                  return conv(x[0], x[1], x[2], {{2, 2}, {}, {63, 63}, {63, 63}});
                },
                filled({2, 1, 2, 64}, 0.5), {}, {static_weights.roles, {}, channels_last_strides({2, 64, 1, 1})});
}

TEST(HardCase, CeilModeCountsOnlyRealPadding) {
  expect_answer({Array(f32, {1, 1, 9}, {1, 2, 3, 4, 5, 6, 7, 8, 9})},
                [](const Values& x) {
                  return average_pool(x[0], {7}, {{3}, {}, {3}, {3}}, true, true);
                },
                Array(f32, {1, 1, 4}, {10.0 / 7, 4, 39.0 / 7, 4}), {.ulps = 2});
}

TEST(HardCase, TailsDoNotLeakBetweenRows) {
  for (DType type : {f32, bf16}) {
    const auto first_row = [&](const Dims& shape, double value) {
      return Array::generate(type, shape, [&](const Dims& index) { return index[0] == 0 ? value : not_a_number; });
    };
    expect_answer({first_row({5, 33}, 1), filled({33, 19}, 1, type)}, multiply, first_row({5, 19}, 33));
    expect_answer({filled({1, 14, 17, 64}, 0, type), filled({1, 14, 129, 64}, 1, type),
                   numbered_rows({1, 14, 129, 64}, type), filled({17, 129}, 0, type)},
                  masked_attention, filled({1, 14, 17, 64}, 64, type), {.relative = 1e-6});
  }
}

TEST(HardCase, StrideOfAnAxisOfSizeOneMeansNothing) {
  expect_answer({filled({1, 512}, 1), filled({512, 512}, 1)}, multiply, filled({1, 512}, 512), {},
                {{Role::fixed}, {}, {0, 1}});
  expect_answer({filled({1, 512}, 1, s8), filled({512, 512}, 1, s8)}, multiply_bytes, filled({1, 512}, 512, s32), {},
                {{Role::fixed}, {}, {0, 1}});
}

TEST(HardCase, ElementAlignment) {
  const Array a = Array::generate(bf16, {1057, 129}, [](const Dims& index) { return (index[0] + index[1]) % 5; });
  const Array b =
      Array::generate(bf16, {129, 1}, [](const Dims& index) { return (index[0] == 0) + 8 * (index[0] == 128); });
  expect_answer({a, b}, multiply, Array(bf16, {1057, 1}, {24, 33, 2, 11, 20}));
}

TEST(HardCase, LargeFilterWidth) {
  for_each_seed(1, [](Random& random) {
    check(random, {filled({1, 1, 241408}, 1), filled({256, 1, 769}, 1)},
          {[](const Values& x) { return conv(x[0], x[1], {}, {{64}}); }, filled({1, 256, 3760}, 769)}, {},
          {{Role::fixed, Role::constant}, {}, {241408, 241408, 1}});
  });
}

TEST(HardCase, LargeResultNeedsWideIndices) {
  constexpr int64_t size = 46341;
  constexpr uint16_t one = 0x3f80, sixty_four = 0x4280;
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < 3 * size * size * size_of(bf16))
    GTEST_SKIP() << "too little memory";
  const std::vector<uint16_t> ones(size * 64, one);
  Graph graph;
  const Value a = graph.input("a", bf16, {size, 64});
  graph.output(matmul(a, graph.input("b", bf16, {64, size})));
  Random random(0);
  const Device device = tested_device();
  const auto placed = [&](const Dims& shape) { return Tensor::copy_of(view(ones.data(), bf16, shape), device); };
  const Program program = compile(graph, device, {.strategy = device == Device::cpu() ? "" : random_strategy(random)});
  Tensor result = program.run({placed({size, 64}), placed({64, size})})[0];
  if (device != Device::cpu()) result = Tensor::copy_of(result);
  const auto* elements = static_cast<const uint16_t*>(result.data());
  EXPECT_EQ(elements[0], sixty_four);
  EXPECT_EQ(std::memcmp(elements, elements + 1, (size * size - 1) * sizeof(uint16_t)), 0);
}

TEST(HardCase, EmptyAxes) {
  expect_answer({filled({0, 4}, 1), filled({4, 3}, 1)}, multiply, filled({0, 3}, 0));
  expect_answer({filled({16, 0}, 1), filled({0, 16}, 1)}, multiply, filled({16, 16}, 0));
  expect_answer({filled({2, 1, 0}, 1)}, last_axis_softmax, filled({2, 1, 0}, 0));
}

TEST(HardCase, BytesDoNotSaturate) {
  expect_answer({filled({2}, 255, u8), filled({2}, 127, s8)}, multiply_bytes, filled({}, 64770, s32));
  // Each pairing at its extremes, with enough rows and columns for every kind of tile.
  for (const auto& [a_type, a] : {std::pair{u8, 255}, {s8, -128}})
    for (const auto& [b_type, b] : {std::pair{u8, 255}, {s8, -128}, {s8, 127}})
      for (const int64_t rows : {1, 100})
        expect_answer({filled({rows, 66}, a, a_type), filled({66, 19}, b, b_type)}, multiply_bytes,
                      filled({rows, 19}, 66 * a * b, s32), {}, static_weights);
  // Products of bytes and of 4-bit codes may be summed in 16 bits.
  expect_answer({filled({3, 256}, -128, s8), filled({256, 19}, 15, s8)},
                [](const Values& x) {
                  const Quantization plain = {x[0].graph().scalar(1)};
                  return matmul(dequantize(x[0], plain), dequantize(cast(x[1], u4), plain));
                },
                filled({3, 19}, -128 * 15 * 256), {}, {{Role::fixed, Role::weights}});
}

TEST(HardCase, CodedWeightsKeepInfinitiesApart) {
  for (const int64_t rows : {3, 100})
    for (const DType format : {u4, s4, s8, f8e4m3}) {
      const auto by_row = [&](const Dims& shape, double plain, double special) {
        return Array::generate(f32, shape, [&](const Dims& at) { return at[0] == 1 && at[1] < 19 ? special : plain; });
      };
      expect_answer({by_row({rows, 33}, 1, inf), filled({33, 19}, 3, s8)},
                    [&](const Values& x) {
                      const Quantization q = {x[0].graph().scalar(2), x[0].graph().scalar(format == u4 ? 4 : 0, s8)};
                      return matmul(x[0], dequantize(cast(x[1], format), q));
                    },
                    format == u4 ? by_row({rows, 19}, -66, -inf) : by_row({rows, 19}, 198, inf), {},
                    {{Role::fixed, Role::weights}});
    }
}

TEST(HardCase, NormsDoNotCancel) {
  const auto normalize = [](const Values& x) { return layer_norm(x[0]); };
  expect_answer({Array(f32, {4}, {40000, 40001, 40002, 40003})}, normalize,
                Array(f32, {4}, {-1.341635, -0.447212, 0.447212, 1.341635}), {.absolute = 1e-6});
  expect_answer({filled({256}, 1234)}, normalize, filled({256}, 0));
  const Dims shape = {5, 11, 7, 9};
  const Array constants =
      Array::generate(f32, shape, [](const Dims& index) { return 1e10 + 12345.0 * static_cast<double>(index[1]); });
  expect_answer(
      {cast(constants, f32)}, [](const Values& x) { return batch_norm_training(x[0]).output; }, filled(shape, 0));
}

TEST(HardCase, SpecialValues) {
  expect_answer({filled({2}, -1e30)}, last_axis_softmax, filled({2}, 0.5));
  for (int64_t length : {127, 128})
    expect_answer({filled({length}, -inf)}, last_axis_softmax, filled({length}, not_a_number));
  for (double value : {not_a_number, -inf})
    expect_answer(
        {filled({1, 9, 4, 4}, value)},
        [](const Values& x) {
          return max_pool(x[0], {3, 3}, {{}, {}, {1, 1}, {1, 1}});
        },
        filled({1, 9, 4, 4}, value));
  const Array large(f32, {3}, {inf, 5e30, 75});
  expect_answer(
      {large}, [](const Values& x) { return gelu(x[0]); }, large);
  expect_answer(
      {large}, [](const Values& x) { return gelu_tanh(x[0]); }, large);
  expect_answer(
      {filled({11}, not_a_number)}, [](const Values& x) { return relu(x[0]); }, filled({11}, not_a_number));
  expect_answer(
      {Array(f16, {4}, {4, 5, 8, 12})}, [](const Values& x) { return tanh(x[0]); },
      Array(f16, {4}, {0.99951171875, 1, 1, 1}));
}

/// Tensor cores take dense tensors of 16 bits.
Options options_for(DType type) { return {.is_dense = type != f32}; }

TEST(HardCase, SlidingWindowMask) {
  const Dims shape = {1, 1, 640, 8};
  const Array sees =
      Array::generate(boolean, {640, 640}, [](const Dims& at) { return at[1] <= at[0] && at[1] >= at[0] - 9; });
  for (const DType type : {f32, f16}) {
    const Array answer = Array::generate(type, shape, [](const Dims& index) {
      const auto i = static_cast<double>(index[2]);
      return i < 9 ? i / 2 : i - 4.5;
    });
    const Array ones = filled(shape, 1, type);
    for (const Array& mask : {sees, cast(elementwise("where", {sees, filled({}, 0), -inf}), type)})
      expect_answer({ones, ones, numbered_rows(shape, type), mask}, masked_attention, answer, {.relative = 1e-6},
                    options_for(type));
  }
}

TEST(HardCase, FullyMaskedRows) {
  for (const DType type : {f32, bf16}) {
    const auto second_row = [&](const Dims& shape, double value, double others) {
      return Array::generate(type, shape,
                             [&](const Dims& index) { return index[index.size() - 2] == 1 ? value : others; });
    };
    const auto expect = [&](const Arrays& inputs, const std::function<Value(const Values&)>& build, double value) {
      expect_answer(inputs, build, second_row(inputs[0].shape, value, 10), {.relative = 1e-6}, options_for(type));
    };
    const Array q = filled({1, 2, 5, 16}, 1, type), k = filled({1, 2, 21, 16}, 1, type),
                v = numbered_rows(k.shape, type);
    expect({q, k, v, second_row({5, 21}, type == f32 ? -FLT_MAX : -0x1.fep127, 0)}, masked_attention, 10);
    expect({second_row(q.shape, not_a_number, 1), k, v, filled({5, 21}, 0, type)}, masked_attention, not_a_number);
    const Arrays blind = {q, k, v, second_row({5, 21}, -inf, 0)};
    expect(blind, masked_attention, 0);
    expect(
        blind,
        [](const Values& x) {
          return matmul(softmax(matmul(x[0], transpose(x[1], {0, 1, 3, 2})) * 0.25 + x[3]), x[2]);
        },
        not_a_number);
  }
}

TEST(HardCase, OneNanReachesNinePositions) {
  Array x = filled({1, 64, 28, 28}, 1);
  x.values[x.offset({0, 30, 14, 14})] = not_a_number;
  const auto taps = [](int64_t at) { return at == 0 || at == 27 ? 2 : 3; };
  const Array answer = Array::generate(f32, x.shape, [&](const Dims& at) {
    return std::abs(at[2] - 14) <= 1 && std::abs(at[3] - 14) <= 1 ? not_a_number : 64 * taps(at[2]) * taps(at[3]);
  });
  expect_answer(
      {x, filled({64, 64, 3, 3}, 1)},
      [](const Values& x) {
        return conv(x[0], x[1], {}, {{}, {}, {1, 1}, {1, 1}});
      },
      answer, {.relative = 2e-5}, static_weights);
}

TEST(HardCase, LargeConvKeepsNanAndInfinityLocal) {
  for (const DType type : {f32, bf16})
    for_each_seed(3, [&](Random& random) {
      Array x = random.array(type, {1, 64, 28, 28});
      x.values[x.offset({0, 30, 14, 14})] = not_a_number;
      x.values[x.offset({0, 7, 3, 27})] = inf;
      check(random, {x, random.array(type, {64, 64, 3, 3}), filled({64}, 0, type)},
            [](const auto& x) {
              return conv(x[0], x[1], x[2], {{}, {}, {1, 1}, {1, 1}});
            },
            type == f32 ? winograd_bound : Bound{.of_terms = winograd_bound.of_terms}, {{Role::fixed, Role::constant}});
    });
}

}  // namespace
}  // namespace kiln::test
