// The part of CUDA's driver interface that Kiln calls, as of CUDA 12.0. Building Kiln needs no toolkit.
#pragma once

#include <array>
#include <cstdint>

#include "gpu/library.hpp"

namespace kiln::gpu::cuda {

using Handle = void*;  ///< A context, stream, event, module, function, pool, graph or node, or device memory.

struct LaunchAttribute {
  enum : int64_t { cluster_size = 4, overlaps_previous = 6 } id;
  std::array<int, 16> value;
};

struct Grid {
  std::array<unsigned, 3> blocks, threads;
  unsigned dynamic_bytes;
};

struct LaunchConfig {
  Grid grid;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  Handle function;
  Grid grid;
  void** parameters;
  void** extra = nullptr;
};

struct PoolProperties {
  int pinned = 1, handle_types = 0, on_device = 1, device = 0;
  std::array<int64_t, 9> unused = {};
};

struct alignas(64) EncodedTensorMap {
  std::array<uint64_t, 16> words;
};

enum Attribute {
  multiprocessors = 16,
  major_version = 75,
  minor_version = 76,
  shared_bytes_a_block = 97,
  has_memory_pools = 115,
};
inline constexpr int dynamic_bytes_attribute = 8, release_threshold_attribute = 4;
inline constexpr int relaxed_capture = 2, non_blocking_stream = 1, untimed_event = 2;

void check(int status, const char* call);

struct Api {
  template <class... Parameters>
  using Call = Checked<int(Parameters...), check>;
  using Sizes = const uint64_t*;
  using Steps = const uint32_t*;

  Library library{"NVIDIA's driver", {"libcuda.so.1"}};
  Call<unsigned> init{library, "cuInit"};
  Call<int, const char**> error_text{library, "cuGetErrorString"};
  Call<int*> version{library, "cuDriverGetVersion"};
  Call<int*> device_count{library, "cuDeviceGetCount"};
  Call<int*, int> device_at{library, "cuDeviceGet"};
  Call<char*, int, int> device_name{library, "cuDeviceGetName"};
  Call<int*, int, int> device_attribute{library, "cuDeviceGetAttribute"};
  Call<size_t*, int> device_memory{library, "cuDeviceTotalMem_v2"};

  Call<Handle*, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Call<Handle> push_context{library, "cuCtxPushCurrent_v2"};
  Call<Handle*> pop_context{library, "cuCtxPopCurrent_v2"};
  Call<> finish_context{library, "cuCtxSynchronize"};

  Call<Handle*, size_t> allocate{library, "cuMemAlloc_v2"};
  Call<Handle> free{library, "cuMemFree_v2"};
  Call<Handle*, const PoolProperties*> create_pool{library, "cuMemPoolCreate"};
  Call<Handle, int, void*> set_pool_attribute{library, "cuMemPoolSetAttribute"};
  Call<Handle*, size_t, Handle, Handle> allocate_in_order{library, "cuMemAllocFromPoolAsync"};
  Call<Handle, Handle> free_in_order{library, "cuMemFreeAsync"};
  Call<Handle, const void*, size_t, Handle> write{library, "cuMemcpyHtoDAsync_v2"};
  Call<void*, Handle, size_t, Handle> read{library, "cuMemcpyDtoHAsync_v2"};

  Call<Handle*, unsigned> create_stream{library, "cuStreamCreate"};
  Call<Handle> destroy_stream{library, "cuStreamDestroy_v2"};
  Call<Handle> finish_stream{library, "cuStreamSynchronize"};
  Call<Handle, Handle, unsigned> wait_for_event{library, "cuStreamWaitEvent"};
  Call<Handle*, unsigned> create_event{library, "cuEventCreate"};
  Call<Handle> destroy_event{library, "cuEventDestroy_v2"};
  Call<Handle, Handle> record_event{library, "cuEventRecord"};
  Call<Handle> query_event{library, "cuEventQuery"};
  Call<float*, Handle, Handle> milliseconds_between{library, "cuEventElapsedTime"};

  Call<Handle*, const void*> load_module{library, "cuModuleLoadData"};
  Call<Handle> unload_module{library, "cuModuleUnload"};
  Call<Handle*, Handle, const char*> find_function{library, "cuModuleGetFunction"};
  Call<Handle, int, int> set_function_attribute{library, "cuFuncSetAttribute"};
  Call<const LaunchConfig*, Handle, void**, void**> launch{library, "cuLaunchKernelEx"};
  Call<EncodedTensorMap*, int, uint32_t, Handle, Sizes, Sizes, Steps, Steps, int, int, int, int> encode_tiles{
      library, "cuTensorMapEncodeTiled"};
  Call<EncodedTensorMap*, int, uint32_t, Handle, Sizes, Sizes, const int*, const int*, uint32_t, uint32_t, Steps, int,
       int, int, int>
      encode_windows{library, "cuTensorMapEncodeIm2col"};

  Call<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Call<Handle, int> begin_capture{library, "cuStreamBeginCapture_v2"};
  Call<Handle, Handle*> end_capture{library, "cuStreamEndCapture"};
  Call<Handle, int*, uint64_t*, Handle*, const Handle**, size_t*> capture_info{library, "cuStreamGetCaptureInfo_v2"};
  Call<Handle*, Handle, uint64_t> instantiate{library, "cuGraphInstantiateWithFlags"};
  Call<Handle, Handle, const KernelNode*> update_node{library, "cuGraphExecKernelNodeSetParams"};
  Call<Handle, Handle> upload_graph{library, "cuGraphUpload"};
  Call<Handle, Handle> launch_graph{library, "cuGraphLaunch"};
  Call<Handle> destroy_graph{library, "cuGraphDestroy"};
  Call<Handle> destroy_instance{library, "cuGraphExecDestroy"};
};

/// Throws if the driver is missing.
const Api& api();

}  // namespace kiln::gpu::cuda
