#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <kiln/kiln.hpp>
#include <random>

namespace kiln::test {

using Floats = std::vector<float>;

/// Skips the test if the device is missing.
#define REQUIRE_DEVICE(device)      \
  try {                             \
    synchronize(device);            \
  } catch (const Error& missing) {  \
    GTEST_SKIP() << missing.what(); \
  }

inline Tensor random_tensor(const Dims& shape, unsigned seed = 0) {
  Tensor tensor(f32, shape);
  std::mt19937 random(seed);
  std::generate_n(tensor.data<float>(), tensor.size(), [&] { return static_cast<float>(random() % 2001) / 1000 - 1; });
  return tensor;
}

inline Floats floats_of(const View& view) {
  const Tensor host = Tensor::copy_of(view);
  return {host.data<float>(), host.data<float>() + host.size()};
}

inline void expect_near(const View& actual, const View& expected, double tolerance = 1e-4) {
  ASSERT_EQ(actual.shape, expected.shape);
  EXPECT_THAT(floats_of(actual), testing::Pointwise(testing::FloatNear(tolerance), floats_of(expected)));
}

inline void expect_error(const std::function<void()>& call, Error::Kind kind, const std::string& words) {
  try {
    call();
    ADD_FAILURE() << "no error; expected one about " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_THAT(error.what(), testing::HasSubstr(words));
  }
}

/// Three steps, with temporaries between them, on [any number, 24].
inline Graph small_network() {
  Graph graph;
  const Value x = graph.input("x", f32, {dynamic, 24});
  const Value hidden = relu(matmul(x, graph.constant(random_tensor({24, 40}, 1))));
  graph.output(softmax(matmul(hidden, graph.constant(random_tensor({40, 24}, 2))) + x));
  return graph;
}

}  // namespace kiln::test
