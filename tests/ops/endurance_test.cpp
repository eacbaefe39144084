// What goes wrong only in long-lived processes, on other threads, or with unlucky data.
#include <unistd.h>

#include <fstream>
#include <future>

#include "check.hpp"

namespace kiln::test {
namespace {

struct Footprint {
  int64_t bytes = 0, mappings = 0;

  static Footprint now() {
    Footprint footprint;
    int64_t addressed = 0, resident = 0;
    std::ifstream("/proc/self/statm") >> addressed >> resident;
    footprint.bytes = resident * sysconf(_SC_PAGESIZE);
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) ++footprint.mappings;
    return footprint;
  }
};

TEST(Endurance, LargeNumberOfShapesLeavesMemoryFlat) {
  constexpr int64_t side = 224, calls = 2 * side * side, width = 8;
  const std::vector<float> ones(side * side, 1);
  Graph graph;
  const Value a = graph.input("a", f32, {dynamic, width});
  graph.output(softmax(relu(matmul(a, graph.input("b", f32, {width, dynamic})))));
  const Program program = compile(graph, Device::cpu(), {.threads = 1});
  const Footprint first = Footprint::now();
  Footprint warm;
  for (int64_t call = 0; call < calls; ++call) {
    if (call == calls / 2) warm = Footprint::now();
    // Each shape comes twice, and its plan is long gone by then. The first round fills the caches.
    const int64_t pair = call * 7919 % (side * side), rows = 1 + pair / side, columns = 1 + pair % side;
    const Tensor y = program.run({view(ones.data(), {rows, width}), view(ones.data(), {width, columns})})[0];
    ASSERT_FLOAT_EQ(y.data<float>()[y.size() - 1], 1 / static_cast<float>(columns));
  }
  const Footprint last = Footprint::now();
  EXPECT_LE(warm.bytes, first.bytes + (int64_t{256 + 64} << 20));  // The budgets for plans and kernels.
  EXPECT_LE(last.bytes, warm.bytes + (4 << 20));
  EXPECT_LE(last.mappings, warm.mappings + 20);
}

TEST(Endurance, ProgramsOutliveTheThreadsThatMadeThem) {
  const std::vector<float> ones(size_t{200} * 200, 1);
  const View x = view(ones.data(), {200, 200});
  const auto on_new_thread = [](const auto& work) { return std::async(std::launch::async, work).get(); };
  std::optional program = on_new_thread([&] {
    Graph graph;
    graph.output(reduce_max(matmul(graph.input("x", f32, x.shape), graph.constant(x))));
    Program made = compile(graph);
    made.run({x});
    return made;
  });
  const auto run = [&] { return *program->run({x})[0].data<float>(); };
  EXPECT_EQ(on_new_thread(run), 200);
  EXPECT_EQ(run(), 200);
  on_new_thread([&] { program.reset(); });
}

TEST(Endurance, ConcurrentRunsOfAProgramInSegments) {
  Graph graph;
  const Value x = graph.input("x", f32, {dynamic});
  graph.output(reduce_sum(gather_nd(x, nonzero(x))));
  const Program program = compile(graph);
  std::vector<std::future<void>> threads(4);
  for (std::future<void>& thread : threads)
    thread = std::async(std::launch::async, [&] {
      std::vector<float> counting;
      for (int size = 1; size < 40; ++size) {
        counting.push_back(static_cast<float>(size % 2 * size));
        const int odd = (size + 1) / 2;
        EXPECT_EQ(*program.run({view(counting.data(), {size})})[0].data<float>(), odd * odd);
      }
    });
  for (std::future<void>& thread : threads) thread.get();
}

// Some CPUs take twenty times as long over a denormal, unless each thread that works flushes them.
TEST(Endurance, AllThreadsFlushDenormalsWhenAsked) {
  const Dims shape = {1, 32, 64, 64};
  const std::vector<float> tiny(element_count(shape), 0x1p-140F), large(size_t{64} * 64, 0x1p40F);
  for (const bool flush : {false, true}) {
    Graph graph;
    const Value x = graph.input("x", f32, shape);
    const auto weights = [&](const Dims& sizes) { return graph.constant(view(large.data(), sizes)); };
    for (const Value& output : {x * 0x1p40, reduce_sum(x, {1}) * 0x1p40, matmul(x, weights({64, 64})),
                                conv(x, weights({8, 32, 3, 3})), conv(x, weights({32, 1, 3, 3}), {}, {}, 32)})
      graph.output(output);
    const Program program = compile(graph, Device::cpu(), {.threads = 3, .flush_denormals = flush});
    for (const Tensor& y : program.run({view(tiny.data(), shape)}))
      EXPECT_EQ(std::count(y.data<float>(), y.data<float>() + y.size(), 0.0F), flush ? y.size() : 0);
  }
}

// On small whole numbers, a kernel that took one 16-bit type for the other would pass.
TEST(Endurance, TestDataTellsTheFloatTypesApart) {
  Random random(0);
  for (const auto& [type, narrower] : {std::pair{f32, f16}, {f32, bf16}, {f16, bf16}}) {
    const Array drawn = random.array(type, {1000}), rounded = cast(drawn, narrower);
    int changed = 0;
    for (size_t i = 0; i < drawn.values.size(); ++i) changed += drawn.values[i] != rounded.values[i];
    EXPECT_GT(changed, 800) << name_of(type) << " as " << name_of(narrower);
  }
}

}  // namespace
}  // namespace kiln::test
