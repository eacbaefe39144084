// Packed weights and scratch in the caller's memory.
#include <gtest/gtest.h>

#include <algorithm>
#include <kiln/advanced.hpp>
#include <kiln/kiln.hpp>
#include <random>

namespace kiln::test {
namespace {

/// relu(conv(x, w) + z), large enough for Winograd's weights to be packed too.
struct ResidualLayer {
  static Graph graph() {
    Graph g;
    const Value x = g.input("x", f32, {1, 32, 20, 20}), w = g.input("w", f32, {32, 32, 3, 3});
    g.output(relu(conv(x, w, {}, {.pad_before = {1, 1}, .pad_after = {1, 1}}) + g.input("z", f32, x.shape())));
    return g;
  }

  static std::vector<float> numbers(size_t count) {
    std::mt19937 random(count);
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
    return values;
  }

  static View image(const std::vector<float>& values) {
    return view(values.data(), {1, 32, 20, 20}, {12800, 1, 640, 32});
  }

  void expect_right(const std::vector<float>& result) const {
    for (size_t i = 0; i < result.size(); ++i) ASSERT_NEAR(result[i], expected[i], 1e-4) << i;
  }

  explicit ResidualLayer(bool direct)
      : program(graph(), {image(x), weights, image(z)}, {image(y)}, {1}, {.direct_arithmetic = direct}) {
    compile(graph()).run({image(x), weights, image(z)}, {image(expected)});
  }

  std::vector<float> x = numbers(12800), w = numbers(9216), z = numbers(12801), y = x, expected = x;
  View weights = view(w.data(), {32, 32, 3, 3});
  PlannedProgram program;
};

TEST(PlannedProgram, PacksIntoTheCallersMemory) {
  for (const bool direct : {false, true}) {
    ResidualLayer layer(direct);
    const void* inputs[] = {layer.x.data(), layer.w.data(), layer.z.data()};
    void* outputs[] = {layer.y.data()};
    layer.program.run(inputs, outputs);
    layer.expect_right(layer.y);
    const std::vector<float> unpacked = layer.y;

    ASSERT_GT(layer.program.packed_bytes(), 0);
    EXPECT_EQ(layer.program.explain().size(), 1);
    EXPECT_EQ(layer.program.packed_format(), ResidualLayer(direct).program.packed_format());
    const Tensor packed(u8, {layer.program.packed_bytes()});
    layer.program.pack(inputs, packed.data());
    std::ranges::fill(layer.w, NAN);
    std::vector<std::byte> scratch(layer.program.scratch_bytes());
    layer.program.run(inputs, outputs, {Tensor::copy_of(packed).data(), scratch});
    EXPECT_EQ(layer.y, unpacked);

    // The residual's memory takes the result.
    outputs[0] = layer.z.data();
    layer.program.run(inputs, outputs, {packed.data(), scratch});
    EXPECT_TRUE(std::equal(unpacked.begin(), unpacked.end(), layer.z.begin()));
  }
}

TEST(PlannedProgram, RefusesBadAddresses) {
  ResidualLayer layer(true);
  const void* inputs[] = {layer.x.data(), layer.w.data(), nullptr};
  void* outputs[] = {layer.y.data()};
  EXPECT_THROW(layer.program.run(inputs, outputs), Error);
  EXPECT_THROW(layer.program.run({inputs, 2}, outputs), Error);
  const Tensor packed(u8, {layer.program.packed_bytes() + 4});
  EXPECT_THROW(layer.program.pack(inputs, packed.data<uint8_t>() + 4), Error);
}

}  // namespace
}  // namespace kiln::test
