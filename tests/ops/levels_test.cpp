// A little of every nest, small enough for the slowest emulator. tests/emulated runs these at each KILN_ISA level.
#include <cstdlib>

#include "check.hpp"

namespace kiln::test {
namespace {

TEST(Levels, IsTheOneThatTheTestIsFor) {
  const char* expected = std::getenv("KILN_TEST_ISA");
  if (!expected) GTEST_SKIP() << "KILN_TEST_ISA names no level";
  const auto lines = system_info();
  EXPECT_EQ(std::map(lines.begin(), lines.end()).at("isa"), expected);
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

/// inner_loops.py looks at the kernels that this generates.
TEST(Levels, DenseProduct) {
  for_each_seed(1, [](Random& random) {
    Graph graph;
    const Buffer weights = Buffer::input(random, Array(f32, {768, 768}, {1}));
    graph.output(matmul(graph.input("x", f32, {840, 768}), graph.constant(weights.view())));
    const std::vector<StepInfo> steps = compile(graph, Device::cpu()).explain({view(nullptr, f32, {840, 768})});
    ASSERT_EQ(steps.size(), 1U);
    EXPECT_EQ(steps[0].nest, "contract");
  });
}

}  // namespace
}  // namespace kiln::test
