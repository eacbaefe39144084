// The OpenCL 1.2 functions that Kiln calls.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <vector>

#include "gpu/library.hpp"

namespace kiln::gpu::opencl {

void check(int status, const char* call);

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define KILN_OPENCL(member, function) \
  Checked<decltype(function), check> member { library, #function }

struct Api {
  Library library{"OpenCL's loader", {"libOpenCL.so.1", "libOpenCL.so"}};
  KILN_OPENCL(platforms, clGetPlatformIDs);
  KILN_OPENCL(devices, clGetDeviceIDs);
  KILN_OPENCL(device_info, clGetDeviceInfo);
  KILN_OPENCL(context, clCreateContext);
  KILN_OPENCL(queue, clCreateCommandQueue);
  KILN_OPENCL(queue_info, clGetCommandQueueInfo);
  KILN_OPENCL(retain_queue, clRetainCommandQueue);
  KILN_OPENCL(flush, clFlush);
  KILN_OPENCL(finish, clFinish);

  KILN_OPENCL(buffer, clCreateBuffer);
  KILN_OPENCL(image, clCreateImage);
  KILN_OPENCL(memory_info, clGetMemObjectInfo);
  KILN_OPENCL(release_memory, clReleaseMemObject);
  KILN_OPENCL(write, clEnqueueWriteBuffer);
  KILN_OPENCL(read, clEnqueueReadBuffer);

  KILN_OPENCL(program_from_source, clCreateProgramWithSource);
  KILN_OPENCL(program_from_binary, clCreateProgramWithBinary);
  KILN_OPENCL(build, clBuildProgram);
  KILN_OPENCL(build_info, clGetProgramBuildInfo);
  KILN_OPENCL(program_info, clGetProgramInfo);
  KILN_OPENCL(release_program, clReleaseProgram);
  KILN_OPENCL(kernel, clCreateKernel);
  KILN_OPENCL(release_kernel, clReleaseKernel);
  KILN_OPENCL(set_argument, clSetKernelArg);
  KILN_OPENCL(launch, clEnqueueNDRangeKernel);

  KILN_OPENCL(mark, clEnqueueMarkerWithWaitList);
  KILN_OPENCL(wait_for, clEnqueueBarrierWithWaitList);
  KILN_OPENCL(event_info, clGetEventInfo);
  KILN_OPENCL(event_time, clGetEventProfilingInfo);
  KILN_OPENCL(release_event, clReleaseEvent);
};

#undef KILN_OPENCL

/// Throws if the loader is missing.
const Api& api();

/// The answer of one of the info functions, given all but its last three arguments.
template <class T, class Query, class... Arguments>
T info(const Query& query, Arguments... arguments) {
  T value{};
  query(arguments..., sizeof(T), &value, nullptr);  // NOLINT(bugprone-sizeof-expression): T may be a handle.
  return value;
}

template <class Query, class... Arguments>
std::string info_text(const Query& query, Arguments... arguments) {
  size_t size = 0;
  query(arguments..., 0, nullptr, &size);
  std::vector<char> characters(size + 1);
  query(arguments..., size, characters.data(), nullptr);
  return characters.data();
}

/// The devices of all platforms that can compile OpenCL 1.2, GPUs first. Throws if there is none.
const std::vector<cl_device_id>& system_devices();

}  // namespace kiln::gpu::opencl
