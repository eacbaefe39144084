// What holds for every program: threads, aliasing, wide offsets and errors.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <kiln/advanced.hpp>
#include <thread>

#include "check.hpp"

namespace kiln::test {
namespace {

/// Starts its threads afresh for each call, and hands the tasks out from the last to the first.
class Threads : public Executor {
 public:
  explicit Threads(int count) : count_(count) {}
  int concurrency() const override { return count_; }
  void run(int count, Task task) override {
    ++calls;
    std::atomic<int> left = count;
    std::vector<std::jthread> threads;
    threads.reserve(count_);
    for (int i = 0; i < count_; ++i)
      threads.emplace_back([&] {
        for (int index = --left; index >= 0; index = --left) task(index);
      });
  }

  int calls = 0;

 private:
  int count_;
};

/// A program with a step of each nest, each large enough to be shared between threads.
struct Workload {
  Workload() {
    Random random(1);
    Graph graph;
    const auto constant = [&](const Dims& shape) {
      return graph.constant(Buffer::input(random, random.array(f32, shape)).view());
    };
    const Value image = graph.input("image", f32, {dynamic, 48, 40, 40}), rows = reshape(image, {-1, 400, 192});
    const Value features = relu(conv(image, constant({48, 48, 3, 3}), {}, {.padding = Window::Padding::same_upper}));
    for (const Value& output :
         {max_pool(features, {3, 3}), conv(image, constant({48, 1, 5, 5}), {}, {}, 48),
          batch_norm_training(image).output, reduce_sum(image), reduce_sum(rows, {0, 1}), softmax(rows),
          gelu(matmul(rows, constant({192, 100}))), matmul(reshape(image, {-1, 38400}), constant({38400, 5})),
          attention(rows, rows, rows), transpose(exp(rows)), cumsum(rows, 1)})
      graph.output(output);
    const Value heads = reshape(image, {-1, 2, 600, 64}), spaced = slice(features, {2, 3}, {0, 0}, {40, 40}, {2, 2});
    const Window same = {.padding = Window::Padding::same_upper},
                 halving = {.strides = {2, 2}, .padding = same.padding};
    for (const Value& gradient : {conv_weights_gradient(features, image, {3, 3}, same),
                                  conv_weights_gradient(features, image, {5, 5}, same, 48),
                                  conv_weights_gradient(spaced, image, {3, 3}, halving),
                                  grad({attention(heads, heads, heads, {.keys_before = 300})}, {heads})[0]})
      graph.output(gradient);
    const auto rounded = [](const Value& x, DType type, int axis) {
      const Quantization fit = fit_quantization(x, type, {axis}, 32);
      return dequantize(quantize(x, type, fit), fit);
    };
    const Value weights = constant({192, 100}), codes = rounded(weights, s4, 0);
    for (const Value& output : {matmul(rows, codes), matmul(rounded(rows, s8, -1), codes),
                                cast(matmul(cast(rows, bf16), cast(weights, bf16)), f32)})
      graph.output(output);
    program = compile(graph);
    input = Tensor::copy_of(Buffer::input(random, random.array(f32, {3, 48, 40, 40})).view());
  }

  std::string bytes(int64_t batch, Executor* executor = nullptr) const {
    std::string all;
    for (const Tensor& output : program->run_with({view(input.data<float>(), {batch, 48, 40, 40})}, {executor}))
      all.append(static_cast<const char*>(output.data()), output.size() * sizeof(float));
    return all;
  }

  std::optional<Program> program;
  Tensor input;
};

TEST(LargeWorkload, SameBitsOnAnyNumberOfThreads) {
  const Workload workload;
  for (int64_t batch : {1, 3}) {
    const std::string expected = workload.bytes(batch);
    for (int count : {1, 2, 7}) {
      Threads threads(count);
      EXPECT_TRUE(workload.bytes(batch, &threads) == expected) << count << " threads, batch " << batch;
      EXPECT_TRUE(count == 1 || threads.calls > 0);
    }
  }
}

TEST(LargeWorkload, ConcurrentRunsPlanAndRunAlike) {
  const Workload alone, shared;
  const std::string expected[] = {alone.bytes(1), alone.bytes(2), alone.bytes(3)};
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i)
    threads.emplace_back([&, i] {
      for (int run = i / 2; run < 5; ++run) EXPECT_TRUE(shared.bytes(run % 3 + 1) == expected[run % 3]);
    });
}

TEST(LargeWorkload, RunsInAForkedChild) {
  const Workload workload;
  const std::string expected = workload.bytes(2);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(120);  // Turns a hang into a failure.
    _exit(workload.bytes(2) == expected && workload.bytes(1) == Workload().bytes(1) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Runtime, OutputsMayOverlapInputs) {
  const Function functions[] = {
      [](const auto& x) { return relu(x[0]) + 1.0; },
      [](const auto& x) { return transpose(x[0]); },
      [](const auto& x) { return x[0] + slice(x[0], {0}, {0}, {1}); },
      [](const auto& x) { return softmax(x[0]); },
      [](const auto& x) { return matmul(x[0], x[0]) + x[0]; },
      [](const auto& x) {
        return std::vector{x[0] * 2.0, reduce_sum(x[0], {0}), x[0]};
      },
  };
  for (const Function& function : functions)
    for_each_seed(8, [&](Random& random) {
      const int64_t size = random.between(2, 70), shift = random.between(0, 1);
      note("function, size, shift", {&function - functions, size, shift});
      Graph graph;
      for (const Value& output : function.build({graph.input("x", f32, {size, size})})) graph.output(output);
      const Program program = compile(graph);

      // The first output lies on the input, or one row further on.
      const Array before = random.array(f32, {size + 1, size});
      const Buffer memory(random, f32, before.shape);
      memory.write(before);
      View input = memory.view();
      input.shape[0] = size;
      std::vector<View> outputs = {input};
      outputs[0].data = static_cast<float*>(input.data) + shift * input.strides[0];
      const Arrays expected = function.compute({slice(before, {0}, {0}, {size})});
      std::vector<Buffer> others;
      for (size_t i = 1; i < expected.size(); ++i)
        outputs.push_back(others.emplace_back(random, f32, expected[i].shape).view());
      program.run({input}, outputs);
      expect_close(slice(memory.read(), {0}, {shift}, {size + shift}), expected[0], chain_bound);
      for (size_t i = 1; i < expected.size(); ++i) expect_close(others[i - 1].read(), expected[i], chain_bound);
    });
}

TEST(Runtime, OffsetsPastThirtyTwoBits) {
  // Only the pages that the rows touch ever get memory.
  constexpr int64_t stride = (int64_t{1} << 31) + 24, rows = 3, bytes = rows * stride * sizeof(float);
  void* memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "no room for 24 GB of addresses";
  auto* data = static_cast<float*>(memory);
  const Array x(f32, {rows, 5}, {1, 2, 3, 4, 5, 6, 7});
  for (int64_t row = 0; row < rows; ++row) {
    ASSERT_EQ(mprotect(data + (row << 31), 4096, PROT_READ | PROT_WRITE), 0);
    std::copy_n(x.values.begin() + row * 5, 5, data + row * stride);
  }
  const Function function = [](const auto& x) {
    const auto order = argmin(x[0], 0);
    return std::vector{x[0] + 1.0,
                       transpose(x[0]),
                       reduce_sum(x[0], {0}),
                       reduce_sum(x[0], {1}),
                       matmul(x[0], transpose(x[0])),
                       gather(x[0], order),
                       gather(transpose(x[0]), order, 1)};
  };
  Graph graph;
  for (const Value& output : function.build({graph.input("x", f32, x.shape)})) graph.output(output);
  const std::vector<Tensor> actual = compile(graph).run({view(data, x.shape, {stride, 1})});
  const Arrays expected = function.compute({x});
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_EQ(std::vector<double>(actual[i].data<float>(), actual[i].data<float>() + actual[i].size()),
              expected[i].values)
        << "output " << i;
  munmap(memory, bytes);
}

TEST(Runtime, DenormalsAreKeptUnlessFlushedAndTheModeIsRestored) {
  for (bool flush : {false, true}) {
    Graph graph;
    graph.output(graph.input("x", f32, {}) * 0.5);
    volatile float tiny = 0x1p-140F;
    const float x = tiny;
    EXPECT_EQ(*compile(graph, Device::cpu(), {.flush_denormals = flush}).run({view(&x, {})})[0].data<float>(),
              flush ? 0 : 0x1p-141F);
    EXPECT_GT(tiny * 0.5F, 0);
  }
}

TEST(Runtime, KeepsChannelsLastWhenAsked) {
  const Dims shape = {2, 3, 4, 5};
  const std::vector<float> data(120, 1);
  for (bool keep : {false, true}) {
    Graph graph;
    graph.output(relu(graph.input("x", f32, shape)));
    const Program program = compile(graph, Device::cpu(), {.keep_channels_last = keep});
    EXPECT_EQ(program.run({view(data.data(), shape, channels_last_strides(shape))})[0].strides(),
              keep ? channels_last_strides(shape) : row_major_strides(shape));
  }
}

void expect_error(const std::function<void()>& action, const std::vector<std::string>& words) {
  try {
    action();
    ADD_FAILURE() << "no error about " << testing::PrintToString(words);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::invalid) << error.what();
    for (const std::string& word : words)
      EXPECT_NE(std::string(error.what()).find(word), std::string::npos) << '"' << error.what() << "\" lacks " << word;
  }
}

TEST(Errors, NameTheOperatorAndTheBadValue) {
  Graph graph;
  const Value x = graph.input("x", f32, {6, 7}), image = graph.input("image", f32, {1, 6, 9, 9});
  const Value whole = graph.input("whole", s32, {6, 7}), weights = graph.input("weights", f32, {4, 6, 3, 3});
  expect_error([&] { x + transpose(x); }, {"add", "6", "7"});
  expect_error([&] { x + whole; }, {"add", "f32", "s32"});
  expect_error([&] { exp(whole); }, {"exp", "s32"});
  expect_error([&] { bitwise_and(x, x); }, {"bitwise_and", "f32"});
  expect_error([&] { where(x, x, x); }, {"where", "boolean"});
  expect_error([&] { elementwise("cube", {x}); }, {"cube"});
  expect_error([&] { elementwise("add", {x}); }, {"add", "2"});
  expect_error([&] { relu(Value()); }, {"relu"});
  expect_error([&] { x + Graph().input("other", f32, {}); }, {"graph"});
  expect_error([&] { reshape(x, {5, -1}); }, {"reshape", "5"});
  expect_error([&] { reshape(x, {-1, -1}); }, {"reshape", "-1"});
  expect_error([&] { transpose(x, {1, 1}); }, {"transpose", "1"});
  expect_error([&] { squeeze(x, {0}); }, {"squeeze", "6"});
  expect_error([&] { expand(x, {5, 7}); }, {"expand", "5"});
  expect_error([&] { slice(x, {0}, {0}, {3}, {0}); }, {"slice", "step"});
  expect_error([&] { concat({x, transpose(x)}, 0); }, {"concat", "6", "7"});
  expect_error([&] { pad(x, {1}, {1}); }, {"pad", "2"});
  expect_error([&] { pad(x, {-9, 0}, {0, 0}); }, {"pad"});
  expect_error([&] { gather(x, x); }, {"gather", "f32"});
  expect_error([&] { reduce_sum(x, {2}); }, {"reduce_sum", "2"});
  expect_error([&] { softmax(x, -3); }, {"softmax", "-3"});
  expect_error([&] { group_norm(image, 4); }, {"group_norm", "4", "6"});
  expect_error([&] { group_norm(image, 0); }, {"group_norm", "0"});
  expect_error([&] { lrn(image, 0); }, {"lrn", "0"});
  expect_error([&] { matmul(x, x); }, {"matmul", "6", "7"});
  expect_error([&] { conv(image, weights, {}, {}, 2); }, {"conv", "6"});
  expect_error([&] { conv(image, weights, {}, {}, 0); }, {"conv", "0"});
  expect_error([&] { conv(image, weights, {}, {{0, 1}}); }, {"conv", "stride"});
  expect_error([&] { conv(image, weights, reduce_sum(x, {0})); }, {"conv", "bias", "7"});
  expect_error([&] { max_pool(image, {3}); }, {"max_pool", "kernel"});
  expect_error([&] { max_pool(image, {11, 11}); }, {"max_pool", "11"});
  expect_error([&] { resize(image, {9, 9}); }, {"resize", "4"});
  expect_error([&] { attention(x, transpose(x), x); }, {"attention", "6", "7"});
}

TEST(Errors, TensorsThatDoNotFitTheProgram) {
  Graph graph;
  const Value left = graph.input("left", f32, {dynamic, 3});
  graph.output(left + graph.input("right", f32, {dynamic, 3}), "sum");
  const Program program = compile(graph);
  const Tensor good(f32, {2, 3});
  expect_error([&] { program.run({good}); }, {"2", "1"});
  expect_error([&] { program.run({good, Tensor(s32, {2, 3})}); }, {"right", "f32", "s32"});
  expect_error([&] { program.run({Tensor(f32, {2, 4}), good}); }, {"left", "3", "4"});
  expect_error([&] { program.run({good, Tensor(f32, {5, 3})}); }, {"add", "2", "5"});
  expect_error([&] { program.run({good, view(nullptr, f32, {2, 3})}); }, {"right"});
  expect_error([&] { program.run({good, good}, {Tensor(f32, {7, 3})}); }, {"sum", "2", "7"});
}

TEST(Errors, IndicesOutOfRange) {
  const std::function<Value(const Value&, const Value&)> gathers[] = {
      [](const Value& x, const Value& indices) { return gather(x, indices); },
      [](const Value& x, const Value& indices) { return gather_elements(x, indices, 0); },
      [](const Value& x, const Value& indices) { return gather_nd(x, indices); },
  };
  for (const auto& take : gathers)
    for_each_seed(8, [&](Random& random) {
      Graph graph;
      const Value table = graph.input("x", f32, {5, 1});
      graph.output(relu(take(table, graph.input("indices", s64, {19, 1}))));
      const Program program = compile(graph);
      const Buffer x = Buffer::input(random, random.array(f32, {5, 1}));
      const Array good = random.array(s64, {19, 1}, -5, 4),
                  bad = random.sprinkle(good, {random.pick({5.0, -6.0, 0x1p32, -0x1p62})});
      expect_error([&] { program.run({x.view(), Buffer::input(random, bad).view()}); }, {"gather", "ind"});
      EXPECT_NO_THROW(program.run({x.view(), Buffer::input(random, good).view()}));
    });
}

}  // namespace
}  // namespace kiln::test
