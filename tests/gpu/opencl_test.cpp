// Working in the caller's own OpenCL context.
#include <future>
#include <kiln/advanced.hpp>
#include <thread>

#include "gpu/driver.hpp"
#include "gpu/opencl/api.hpp"
#include "recorder.hpp"
#include "support.hpp"

namespace kiln::test {
namespace {

using enum Error::Kind;
using gpu::opencl::api;

/// All of these tests share one context, since Kiln keeps each that it is given.
class CallersContext : public testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_DEVICE(Device::opencl());
    id = gpu::opencl::system_devices()[0];
    static const cl_context shared = api().context.make(nullptr, 1, &id, nullptr, nullptr);
    static const cl_command_queue first = api().queue.make(shared, id, 0);
    context = shared;
    device = opencl_device_of(first);
    queue = api().queue.make(context, id, 0);
  }

  /// A buffer of floats, each 7.
  Tensor buffer(int64_t count) const {
    Floats sevens(count, 7);
    cl_mem memory = api().buffer.make(context, CL_MEM_COPY_HOST_PTR, count * 4, sevens.data());
    return {{memory, f32, {count}, {1}, device}, std::shared_ptr<void>(memory, api().release_memory.unchecked)};
  }

  static View rows_in(const Tensor& buffer, int64_t rows, int64_t first = 0) {
    return {buffer.data(), f32, {rows, 24}, {24, 1}, buffer.view().device, 4 * first};
  }

  cl_device_id id = nullptr;
  cl_context context = nullptr;
  cl_command_queue queue = nullptr;
  Device device;
};

TEST_F(CallersContext, AQueueFindsItsDevice) {
  EXPECT_NE(device, Device::opencl());
  EXPECT_EQ(opencl_device_of(queue), device);
  EXPECT_EQ(opencl_device_of(default_queue(Device::opencl())), Device::opencl());
  expect_error([] { opencl_device_of(nullptr); }, invalid, "null");
}

TEST_F(CallersContext, TensorsLieAtOffsetsInOneBuffer) {
  constexpr int64_t size = 9 * 24;
  const Tensor x = random_tensor({9, 24}), memory = buffer(2 * size + 5);
  const View input = rows_in(memory, 9, 1), output = rows_in(memory, 9, size + 3);
  copy(x, input, queue);
  compile(small_network(), device).run({input}, {output}, {.queue = queue});
  synchronize(device, queue);
  expect_near(output, compile(small_network()).run({x})[0]);
  EXPECT_EQ(floats_of(input), floats_of(x));
  const Floats all = floats_of(memory);
  for (const int64_t gap : {int64_t{0}, size + 1, size + 2, 2 * size + 3, 2 * size + 4}) EXPECT_EQ(all[gap], 7);
}

TEST_F(CallersContext, ARunFollowsItsQueueAndDoesNotWait) {
  const Program program = compile(small_network(), device);
  const Tensor x = random_tensor({9, 24}), input = buffer(x.size()), output = buffer(x.size());
  const auto run = [&] { program.run({rows_in(input, 9)}, {rows_in(output, 9)}, {.queue = queue}); };
  run();
  synchronize(device, queue);

  // The queue stands still until the gate opens, so a run that waited would not return before that.
  cl_event gate = api().library.find<decltype(clCreateUserEvent)>("clCreateUserEvent")(context, nullptr);
  api().write(queue, static_cast<cl_mem>(input.data()), CL_FALSE, 0, 4 * x.size(), x.data(), 1, &gate, nullptr);
  const std::future<void> queued = std::async(std::launch::async, [&] { run(), run(); });
  EXPECT_EQ(queued.wait_for(std::chrono::seconds(60)), std::future_status::ready);
  api().library.find<decltype(clSetUserEventStatus)>("clSetUserEventStatus")(gate, CL_COMPLETE);
  queued.wait();
  synchronize(device, queue);
  expect_near(rows_in(output, 9), compile(small_network()).run({x})[0]);
}

TEST_F(CallersContext, ThreadsRunOnTwoQueuesAtOnce) {
  const Program program = compile(small_network(), device), on_cpu = compile(small_network());
  const cl_command_queue queues[] = {queue, api().queue.make(context, id, 0)};
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < 4; ++thread)
    threads.emplace_back([&, thread] {
      std::vector<Tensor> inputs, outputs;
      for (unsigned run = 0; run < 12; ++run)
        inputs.push_back(Tensor::copy_of(random_tensor({9, 24}, thread * 12 + run), device));
      for (const Tensor& input : inputs)
        outputs.push_back(program.run_with({input}, {.queue = queues[(thread + outputs.size()) % 2]})[0]);
      for (cl_command_queue each : queues) synchronize(device, each);
      for (size_t i = 0; i < inputs.size(); ++i) expect_near(outputs[i], on_cpu.run({Tensor::copy_of(inputs[i])})[0]);
    });
}

TEST_F(CallersContext, AnOutOfOrderQueueIsRefused) {
  cl_command_queue loose = api().queue.make(context, id, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
  const Tensor memory = buffer(24);
  expect_error([&] { compile(small_network(), device).run_with({rows_in(memory, 1)}, {.queue = loose}); }, unsupported,
               "out of order");
  expect_error([&] { copy(random_tensor({24}), memory, loose); }, unsupported, "out of order");
}

TEST_F(CallersContext, ATensorMustLieInItsBuffer) {
  const Program program = compile(small_network(), device);
  const Tensor memory = buffer(48), other = buffer(48);
  expect_error([&] { program.run({rows_in(memory, 2, 1)}); }, invalid, "input 'x': it reaches from byte 4 to 196");
  expect_error([&] { program.run({rows_in(memory, 2)}, {rows_in(other, 2, -1)}); }, invalid, "a buffer of 192 bytes");
  expect_error([&] { Tensor::copy_of(rows_in(memory, 3)); }, invalid, "a buffer of 192 bytes");
  View misaligned = rows_in(memory, 1);
  misaligned.offset = 2;
  expect_error([&] { program.run({misaligned}); }, invalid, "not aligned");
}

TEST_F(CallersContext, AnotherContextsObjectsAreRefused) {
  const Program program = compile(small_network(), Device::opencl());
  const Tensor memory = buffer(24), own(f32, {1, 24}, Device::opencl());
  View foreign = rows_in(memory, 1);
  foreign.device = Device::opencl();
  expect_error([&] { program.run({foreign}); }, invalid, "opencl_device_of");
  expect_error([&] { program.run_with({own}, {.queue = queue}); }, invalid, "opencl_device_of");
}

TEST(OpenCl, WeightsAreReadThroughAnImage) {
  REQUIRE_DEVICE(Device::opencl());
  if (!gpu::driver_of(Device::opencl()).capabilities.image_bytes) GTEST_SKIP() << "the device has no images";
  Graph graph;
  const Value x = graph.input("x", f32, {37, 70}), image = graph.input("image", f32, {1, 16, 9, 9});
  graph.output(matmul(x, graph.constant(random_tensor({70, 48}, 1))));
  graph.output(conv(image, graph.constant(random_tensor({24, 16, 3, 3}, 2))));
  const Program program = compile(graph, Device::opencl(), {.strategy = "image"});
  const Tensor inputs[] = {random_tensor({37, 70}), random_tensor({1, 16, 9, 9})};
  const RunOptions copied = {.copies_host_tensors = true};
  const auto uses_image = [](const StepInfo& step) { return step.plan.find("image") != std::string::npos; };
  EXPECT_EQ(std::ranges::count_if(program.explain({inputs[0], inputs[1]}, copied), uses_image), 2);
  const auto results = program.run_with({inputs[0], inputs[1]}, copied),
             expected = compile(graph).run({inputs[0], inputs[1]});
  for (size_t i = 0; i < results.size(); ++i) expect_near(results[i], expected[i]);
}

/// KILN_TEST_SUB_GROUPS names a driver that is known to have them, so that losing them is a failure.
TEST(OpenCl, SubGroupsReduceRowsWhereTheDeviceHasThem) {
  REQUIRE_DEVICE(Device::opencl());
  const gpu::Driver& driver = gpu::driver_of(Device::opencl());
  if (!driver.capabilities.has_sub_groups && !std::getenv("KILN_TEST_SUB_GROUPS"))
    GTEST_SKIP() << "it has no sub-groups";
  Recorder recorder(driver.capabilities);
  for (const DType type : {f32, f64}) {
    Graph graph;
    const Value x = cast(graph.input("x", f32, {3, 1500}), type);
    graph.output(cast(softmax(x), f32));
    graph.output(cast(layer_norm(x), f32));
    const Tensor rows = random_tensor({3, 1500});
    rows.data<float>()[1700] = NAN;
    const CompileOptions whole_block = {.strategy = "threads=1x64"};
    compile(graph, recorder.device, whole_block).run_with({rows}, {.copies_host_tensors = true});
    const auto results = compile(graph, Device::opencl(), whole_block).run({Tensor::copy_of(rows, Device::opencl())});
    const auto expected = compile(graph).run({rows});
    for (size_t i = 0; i < results.size(); ++i)
      EXPECT_THAT(floats_of(results[i]),
                  testing::Pointwise(testing::NanSensitiveFloatNear(1e-5), floats_of(expected[i])));
  }
  EXPECT_THAT(recorder.sources(), testing::Contains(testing::HasSubstr("sub_group_reduce_add")));
  EXPECT_THAT(recorder.sources(), testing::Contains(testing::HasSubstr("sub_group_reduce_max")));
}

}  // namespace
}  // namespace kiln::test
