// The stand-in for oneDNN on a caller's threads. tests/python compares the rest with the real library.
#include <gtest/gtest.h>
#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_threadpool.h>

#include <algorithm>
#include <oneapi/dnnl/dnnl_threadpool_iface.hpp>
#include <thread>

namespace {

/// Starts a thread for each task, and leaves them running until it is asked to wait.
struct LatePool : dnnl::threadpool_interop::threadpool_iface {
  int get_num_threads() const override { return 3; }
  bool get_in_parallel() const override { return false; }
  uint64_t get_flags() const override { return ASYNCHRONOUS; }
  void wait() override { threads.clear(); }
  void parallel_for(int count, const std::function<void(int, int)>& task) override {
    ++calls;
    for (int index = 0; index < count; ++index) threads.emplace_back(task, index, count);
  }

  int calls = 0;
  std::vector<std::jthread> threads;
};

constexpr int size = 256;

TEST(Threadpool, RunsPrimitives) {
  LatePool pool;
  std::vector<float> ones(size * size, 1), product(size * size);
  dnnl_engine_t engine;
  dnnl_stream_t stream;
  dnnl_memory_desc_t layout;
  dnnl_memory_t source, result;
  dnnl_primitive_desc_t descriptor;
  dnnl_primitive_t matmul;
  const dnnl_dims_t dims = {size, size};
  ASSERT_FALSE(dnnl_engine_create(&engine, dnnl_cpu, 0));
  ASSERT_FALSE(dnnl_threadpool_interop_stream_create(&stream, engine, &pool));
  ASSERT_FALSE(dnnl_memory_desc_create_with_tag(&layout, 2, dims, dnnl_f32, dnnl_ab));
  ASSERT_FALSE(dnnl_memory_create(&source, layout, engine, ones.data()));
  ASSERT_FALSE(dnnl_memory_create(&result, layout, engine, product.data()));
  ASSERT_FALSE(dnnl_matmul_primitive_desc_create(&descriptor, engine, layout, layout, nullptr, layout, nullptr));
  ASSERT_FALSE(dnnl_primitive_create(&matmul, descriptor));
  const dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC, source}, {DNNL_ARG_WEIGHTS, source}, {DNNL_ARG_DST, result}};
  ASSERT_FALSE(dnnl_primitive_execute(matmul, stream, 3, arguments));
  EXPECT_EQ(std::ranges::count(product, size), size * size);
  EXPECT_GT(pool.calls, 0);
  dnnl_primitive_destroy(matmul), dnnl_primitive_desc_destroy(descriptor), dnnl_memory_destroy(source),
      dnnl_memory_destroy(result);
  dnnl_memory_desc_destroy(layout), dnnl_stream_destroy(stream), dnnl_engine_destroy(engine);
}

TEST(Threadpool, RunsBlas) {
  LatePool pool;
  std::vector<float> ones(size * size, 1), product(size * size, 1);
  ASSERT_FALSE(dnnl_threadpool_interop_sgemm('N', 'T', size, size, size, 2, ones.data(), size, ones.data(), size, 1,
                                             product.data(), size, &pool));
  EXPECT_EQ(std::ranges::count(product, 2 * size + 1), size * size);
  EXPECT_GT(pool.calls, 0);
}

}  // namespace
