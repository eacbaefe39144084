// A little of every nest, small enough for the slowest emulator. tests/emulated runs these at each KILN_ISA level.
#include <cstdlib>
#include <cstring>

#include "check.hpp"
#include "device.hpp"

namespace kiln::test {
namespace {

std::string level() {
  const auto lines = system_info();
  return std::map(lines.begin(), lines.end()).at("isa");
}

TEST(Levels, IsTheOneThatTheTestIsFor) {
  const char* expected = std::getenv("KILN_TEST_ISA");
  if (!expected) GTEST_SKIP() << "KILN_TEST_ISA names no level";
  EXPECT_EQ(level(), expected);
}

TEST(Levels, SmallNetwork) {
  for_each_seed(1, [](Random& random) {
    const auto weights = [&](const Dims& shape) { return random.array(f32, shape, -0.3, 0.3); };
    const Arrays inputs = {
        random.array(f32, {1, 3, 15, 13}), weights({19, 3, 3, 3}), weights({19}),   weights({19, 1, 3, 3}),
        weights({19, 19, 3, 3}),           weights({19, 35}),      weights({35, 7})};
    const auto network = [](const auto& x) {
      const Window same = {.padding = Window::Padding::same_upper};
      const auto image = relu(conv(x[0], x[1], x[2], same));
      const auto pooled = max_pool(conv(image, x[3], x[2], same, 19) + image, {2, 2}, {{2, 2}});
      const auto tokens = transpose(reshape(conv(pooled, x[4], x[2], same), {1, 19, 42}), {0, 2, 1});
      const auto hidden = layer_norm(gelu(matmul(tokens, x[5])));
      return softmax(matmul(reduce_mean(attention(hidden, hidden, hidden), {1}), x[6]));
    };
    Options options = {std::vector(inputs.size(), Role::constant)};
    options.roles[0] = Role::fixed;
    check(random, inputs, network, chain_bound, options);
  });
}

TEST(Levels, FewQueries) {
  for_each_seed(1, [](Random& random) {
    const Arrays inputs = {random.array(f16, {2, 1, 21}), random.array(f16, {1, 19, 21}),
                           random.array(f16, {1, 19, 21})};
    check(
        random, inputs, [](const auto& x) { return attention(x[0], x[1], x[2]); }, attention_bound);
  });
}

Value no_bias(const Value&) { return {}; }
Array no_bias(const Array&) { return 0.0; }

void expect_matrix_registers_if_any(const std::vector<StepInfo>& steps) {
  if (tested_device() != Device::cpu()) return;
  const auto uses_them = [](const StepInfo& step) { return step.plan.find("matrix") != std::string::npos; };
  EXPECT_EQ(std::ranges::any_of(steps, uses_them), level() == "amx" || level().starts_with("interpreter"));
}

/// With whole and partial tiles of every level. The float64 sums of bytes are exact, so all levels give the same bits.
TEST(Levels, NarrowProducts) {
  for_each_seed(1, [](Random& random) {
    for (const auto& [a, b] : {std::pair{u8, s8}, {s8, s8}, {s8, u8}, {u8, u8}, {bf16, bf16}}) {
      const bool is_bytes = a != bf16;
      const auto draw = [&](DType type, const Dims& shape) {
        return !is_bytes    ? random.array(type, shape)
               : type == s8 ? random.array(s8, shape, -128, 127)
                            : random.array(u8, shape, 0, 255);
      };
      const auto compare = [&](const Arrays& inputs, const auto& sums, const auto& integer_sums) {
        Array exact = is_bytes ? sums(Arrays{cast(inputs[0], f64), cast(inputs[1], f64)}) : Array();
        exact.dtype = s32;
        Subject subject(random, inputs, is_bytes ? Function(integer_sums, exact) : Function(sums),
                        {{Role::fixed, Role::constant}, {.direct_arithmetic = true}});
        subject.check(inputs, is_bytes ? Bound{} : sum_bound);
        expect_matrix_registers_if_any(subject.steps(inputs));
      };
      compare(
          {draw(a, {35, 149}), draw(b, {149, 37})}, [](const auto& x) { return matmul(x[0], x[1]); },
          [](const Values& x) { return matmul_integer(x[0], x[1]); });
      // With padding the taps are listed.
      const Window window = {.padding = b == u8 ? Window::Padding::given : Window::Padding::same_upper};
      compare(
          {draw(a, {1, 70, 3, 6}), draw(b, {18, 70, 2, 2})},
          [&](const auto& x) { return conv(x[0], x[1], no_bias(x[0]), window); },
          [&](const Values& x) { return conv_integer(x[0], x[1], {}, {}, window); });
    }
  });
}

TEST(Levels, NarrowAttention) {
  for (const bool causal : {false, true})
    for_each_seed(1, [&](Random& random) {
      const int64_t keys = causal ? 19 : 277;
      Arrays inputs = {random.array(bf16, {19, 38}, -2, 2), random.array(bf16, {keys, 38}, -2, 2),
                       random.array(bf16, {keys, 21}), random.array(bf16, {19, keys})};
      inputs[2].values[0] = inf;
      inputs[3].values.back() = inputs[3].values[keys] = not_a_number;
      const auto function = [&](const auto& x) { return attention(x[0], x[1], x[2], {x[3], causal}); };
      Subject subject(random, inputs, function, {{Role::fixed, Role::fixed, Role::fixed, Role::fixed}, {}, {38, 1}});
      subject.check(inputs, attention_bound);
      expect_matrix_registers_if_any(subject.steps(inputs));
    });
}

/// inner_loops.py looks at the kernels that this generates.
TEST(Levels, DenseProducts) {
  for (const auto& [a, b] : {std::pair{f32, f32}, {u8, s8}, {bf16, bf16}}) {
    Graph graph;
    const Tensor weights(b, {768, 768});
    std::memset(weights.data(), 0, weights.size() * size_of(b));
    const Value x = graph.input("x", a, {840, 768}), w = graph.constant(weights);
    graph.output(a == u8 ? matmul_integer(x, w) : matmul(x, w));
    EXPECT_EQ(compile(graph, Device::cpu()).explain({view(nullptr, a, {840, 768})}).back().nest, "contract");
  }
}

}  // namespace
}  // namespace kiln::test
