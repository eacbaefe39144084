// What a run promises, on each kind of GPU.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "support.hpp"

namespace kiln::test {
namespace {

using enum Error::Kind;

class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { REQUIRE_DEVICE(device); }
  Tensor there(const View& view) const { return Tensor::copy_of(view, device); }

  void expect_usable() const {
    const Tensor x = random_tensor({9, 24});
    expect_near(compile(small_network(), device).run({there(x)})[0], compile(small_network()).run({x})[0]);
  }

  const Device device = Device::parse(GetParam());
};
INSTANTIATE_TEST_SUITE_P(, OnDevice, testing::Values("opencl", "cuda"), [](const auto& info) { return info.param; });

TEST_P(OnDevice, CopiesKeepAnyLayout) {
  const Tensor x = random_tensor({6, 10});
  View transposed = x, stepped = x;
  transposed.shape = {10, 6}, transposed.strides = {1, 10};
  stepped.shape = {6, 5}, stepped.strides = {10, 2};
  const Tensor kept = dense_like(transposed, device);
  copy(transposed, kept);
  EXPECT_EQ(kept.strides(), transposed.strides);
  EXPECT_EQ(floats_of(kept), floats_of(transposed));
  EXPECT_EQ(floats_of(there(stepped)), floats_of(stepped));

  const Tensor whole = there(x), odd = random_tensor({6, 5}, 7);
  View gaps = whole;
  gaps.shape = stepped.shape, gaps.strides = stepped.strides;
  copy(odd, gaps);
  copy(odd, stepped);
  EXPECT_EQ(floats_of(whole), floats_of(x));
}

TEST_P(OnDevice, HostTensorsAreCopiedOnlyOnRequest) {
  const Program program = compile(small_network(), device);
  const Tensor x = random_tensor({9, 24}), y(f32, {9, 24});
  expect_error([&] { program.run({x}); }, invalid, "'x' is on cpu, expected " + device.name());
  program.run({x}, {y}, {.copies_host_tensors = true});
  expect_near(y, compile(small_network()).run({x})[0]);
}

TEST_P(OnDevice, OutputsComeFromTheCallersAllocator) {
  const Program program = compile(small_network(), device);
  const Tensor x = there(random_tensor({9, 24})), y(f32, {9, 24}, device);
  EXPECT_EQ(program.run_with({x}, {.allocate = [&](const View&) { return y; }})[0].data(), y.data());
  EXPECT_EQ(floats_of(y), floats_of(program.run({x})[0]));
  expect_error([&] { program.run_with({x}, {.allocate = [](const View&) {
                                        return Tensor(f32, {9, 24});
                                      }}); }, invalid,
               "the allocator's tensor");
}

TEST_P(OnDevice, OutputsMayOverlapInputs) {
  Graph graph;
  const Value x = graph.input("x", f32, {70, 70});
  graph.output(x - transpose(x));
  const Tensor square = random_tensor({70, 70}), both = there(square);
  compile(graph, device).run({both}, {both});
  EXPECT_EQ(floats_of(both), floats_of(compile(graph).run({square})[0]));

  const Tensor rows = random_tensor({9, 24}), in_place = there(rows);
  compile(small_network(), device).run({in_place}, {in_place});
  expect_near(in_place, compile(small_network()).run({rows})[0]);
}

TEST_P(OnDevice, SizesMayBeGivenOnEitherSide) {
  Graph graph;
  const Value x = graph.input("x", f32, {12}), shape = graph.input("shape", s64, {2});
  graph.output(reduce_sum(reshape(x, shape), {0}) + cast(reduce_max(shape), f32));
  const Program program = compile(graph, device), on_cpu = compile(graph);
  const Tensor elements = random_tensor({12});
  for (const Dims& sizes : {Dims{3, 4}, Dims{2, 6}}) {
    const View given = view(sizes.begin(), {2});
    const Tensor expected = on_cpu.run({elements, given})[0];
    expect_near(program.run({there(elements), given})[0], expected);
    expect_near(program.run({there(elements), there(given)})[0], expected);
  }
}

TEST_P(OnDevice, AnIndexOutOfRangeIsAnError) {
  Graph graph;
  const Value table = graph.input("table", f32, {5, 3});
  graph.output(gather(table, graph.input("indices", s64, {2})));
  const Program program = compile(graph, device);
  const Tensor rows = random_tensor({5, 3});
  for (const int64_t bad : {int64_t{5}, int64_t{-6}, int64_t{1} << 40}) {
    const int64_t indices[] = {1, bad}, good[] = {4, -5};
    expect_error([&] { program.run({there(rows), there(view(indices, {2}))}); }, invalid, std::to_string(bad));
    expect_near(program.run({there(rows), there(view(good, {2}))})[0], compile(graph).run({rows, view(good, {2})})[0],
                0);
  }
}

TEST_P(OnDevice, RunningOutOfMemoryLeavesItUsable) {
  constexpr int64_t side = 1 << 20;
  expect_error([&] { Tensor(f32, {side, side}, device); }, out_of_memory, "out of memory");
  Graph graph;
  const Value x = graph.input("x", f32, {dynamic, 4});
  graph.output(matmul(matmul(x, transpose(x)), x));  // The first product is a temporary.
  const Program program = compile(graph, device);
  const Tensor few = random_tensor({8, 4}), one_row = there(few);
  View many = one_row;
  many.shape = {side, 4}, many.strides = {0, 1};
  expect_error([&] { program.run({many}); }, out_of_memory, "out of memory");
  expect_near(program.run({one_row})[0], compile(graph).run({few})[0]);
}

TEST_P(OnDevice, BitsAreTheSameInEveryRun) {
  Graph graph;
  const Value x = graph.input("x", f32, {3, 40001});
  graph.output(reduce_sum(x));
  graph.output(matmul(x, transpose(x)));
  const Tensor input = there(random_tensor({3, 40001}));
  const std::vector<Tensor> first = compile(graph, device).run({input});
  const Program again = compile(graph, device);
  for (int run = 0; run < 10; ++run) {
    const std::vector<Tensor> results = again.run({input});
    for (size_t i = 0; i < first.size(); ++i) EXPECT_EQ(floats_of(results[i]), floats_of(first[i]));
  }
}

TEST_P(OnDevice, ManyThreadsShareAProgram) {
  const Program program = compile(small_network(), device), on_cpu = compile(small_network());
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < 6; ++thread)
    threads.emplace_back([&, thread] {
      for (unsigned run = 0; run < 10; ++run) {
        const Tensor x = random_tensor({9 + thread % 2, 24}, thread * 10 + run);
        expect_near(program.run({there(x)})[0], on_cpu.run({x})[0]);
      }
    });
}

TEST_P(OnDevice, QueuedWorkOutlivesItsProgramAndInputs) {
  const Tensor x = random_tensor({9, 24});
  std::vector<Tensor> results;
  {
    const Program program = compile(small_network(), device);
    results.push_back(there(x));
    for (int run = 0; run < 5; ++run) results = program.run({results[0]});
  }
  std::vector<Tensor> expected = {x};
  for (int run = 0; run < 5; ++run) expected = compile(small_network()).run({expected[0]});
  expect_near(results[0], expected[0], 1e-3);
}

TEST_P(OnDevice, AForkedChildIsRefusedAndKeepsTheCpu) {
  std::optional<Program> program = compile(small_network(), device);
  const Tensor x = random_tensor({9, 24});
  std::optional<Tensor> input = there(x);
  const Tensor expected = Tensor::copy_of(program->run({*input})[0]);
  if (fork() == 0) {
    expect_error([&] { program->run({*input}); }, unsupported, "forked");
    expect_error([&] { there(x); }, unsupported, "forked");
    program.reset();
    input.reset();
    expect_near(compile(small_network()).run({x})[0], expected);
    std::fflush(stdout);
    _exit(HasFailure());
  }
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
  expect_usable();
}

TEST_P(OnDevice, RowAndColumnSumsComeFromOnePass) {
  for (const Dims& shape : {Dims{700, 96}, Dims{33, 1001}}) {
    Graph graph;
    const Value x = graph.input("x", f32, shape);
    graph.output(reduce_sum(x, {1}));
    graph.output(reduce_sum(x * x, {0}));
    const Program program = compile(graph, device);
    const Tensor matrix = random_tensor(shape), input = there(matrix);
    const auto reads_it_all = [&](const StepInfo& step) {
      return step.bytes >= 4.0 * static_cast<double>(matrix.size());
    };
    EXPECT_EQ(std::ranges::count_if(program.explain({input}), reads_it_all), 1);
    const std::vector<Tensor> sums = program.run({input}), expected = compile(graph).run({matrix});
    for (size_t i = 0; i < sums.size(); ++i) expect_near(sums[i], expected[i], 1e-3);
  }
}

TEST_P(OnDevice, AProfileTimesEachStep) {
  const Tensor x = random_tensor({9, 24});
  std::vector<StepInfo> steps;
  const Tensor y = compile(small_network(), device).run_with({there(x)}, {.profile = &steps})[0];
  expect_near(y, compile(small_network()).run({x})[0]);
  ASSERT_GE(steps.size(), 3);
  for (const StepInfo& step : steps) EXPECT_GT(step.seconds, 0) << step.operators;
}

}  // namespace
}  // namespace kiln::test
