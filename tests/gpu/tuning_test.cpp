#include "recorder.hpp"
#include "support.hpp"

namespace kiln::test {
namespace {

std::string plan_on(const std::string& identity, int64_t rows, const CompileOptions& options = {}) {
  const Recorder recorder({.units = 8, .max_threads = 256, .local_bytes = 32 << 10}, identity);
  Graph graph;
  graph.output(softmax(graph.input("x", f32, {rows, 512})));
  return compile(graph, recorder.device, options).explain({Tensor(f32, {rows, 512}, recorder.device)})[0].plan;
}

TEST(Tuning, IsRememberedForOneProblemOnOneKindOfDevice) {
  const std::string device = "a device that the cache has not seen, " + std::to_string(std::random_device()());
  const std::string untuned = plan_on(device, 300), other_size = plan_on(device, 301);
  plan_on(device, 300, {.tune = true, .strategy = "lanes=4"});
  EXPECT_EQ(plan_on(device, 300), untuned);

  const std::string tuned = plan_on(device, 300, {.tune = true});
  EXPECT_NE(tuned, untuned);
  EXPECT_EQ(plan_on(device, 300), tuned);
  EXPECT_EQ(plan_on(device, 301), other_size);
  EXPECT_EQ(plan_on(device + ", with another driver", 300), untuned);
  EXPECT_EQ(plan_on(device, 300, {.strategy = untuned}), untuned);
}

}  // namespace
}  // namespace kiln::test
