#include "device.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <kiln/advanced.hpp>

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

namespace kiln::test {
namespace {

template <class Function>
Function* opencl(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), name));
}

Tensor over_host_memory(const View& bytes) {
  cl_context context = nullptr;
  opencl<decltype(clGetCommandQueueInfo)>("clGetCommandQueueInfo")(
      static_cast<cl_command_queue>(default_queue(tested_device())), CL_QUEUE_CONTEXT, sizeof(context), &context,
      nullptr);
  cl_mem buffer = opencl<decltype(clCreateBuffer)>("clCreateBuffer")(context, CL_MEM_USE_HOST_PTR, bytes.shape[0],
                                                                     bytes.data, nullptr);
  return {{buffer, u8, bytes.shape, {1}, tested_device()}, std::shared_ptr<void>(buffer, [](cl_mem dropped) {
            synchronize(tested_device());
            opencl<decltype(clReleaseMemObject)>("clReleaseMemObject")(dropped);
          })};
}

/// Ends the tests, as skipped, if their device is missing.
class DevicePresent : public testing::Environment {
  void SetUp() override {
    try {
      synchronize(tested_device());
      if (!std::getenv("KILN_TEST_NEEDS_GPU")) return;
      for (const auto& [label, text] : system_info())
        if (label == tested_device().name() && text.ends_with("on the CPU"))
          throw Error(Error::Kind::unsupported, label + " is no GPU: " + text);
    } catch (const Error& error) {
      std::printf("[  SKIPPED ] %s\n", error.what());
      std::exit(KILN_SKIPPED);
    }
  }
};
[[maybe_unused]] const auto* const device_present = testing::AddGlobalTestEnvironment(new DevicePresent);

}  // namespace

Device tested_device() {
  const char* name = std::getenv("KILN_TEST_DEVICE");
  return name ? Device::parse(name) : Device::cpu();
}

std::string random_strategy(Random& random) {
  if (const char* chosen = std::getenv("KILN_TEST_STRATEGY")) return chosen;
  if (random.one_in(2)) return "";
  return random.pick<std::string>({"lanes=1",      "lanes=2",          "items=1",    "items=4",
                                   "streamed",     "streamed items=2", "peeled",     "peeled streamed",
                                   "threads=1x64", "cluster=2",        "split=2",    "split=4",
                                   "image",        "thread=4x4",       "thread=8x4", "thread=8x8",
                                   "patch=2x2",    "patch=1x4",        "patch=1x7",  "mma",
                                   "wgmma",        "mma split=2"});
}

Mirror::Mirror(const Buffer& buffer)
    : view_(buffer.view()), host_bytes_(kiln::view(buffer.pages().data(), {std::ssize(buffer.pages())})) {
  view_.device = tested_device();
  if (view_.device == Device::cpu() || buffer.pages().empty()) return;
  const int64_t start = static_cast<unsigned char*>(view_.data) - buffer.pages().data();
  if (view_.device.kind == Device::Kind::opencl) {
    bytes_ = over_host_memory(host_bytes_);
    view_.data = bytes_.data();
    view_.offset = start;
  } else {
    bytes_ = Tensor::copy_of(host_bytes_, view_.device);
    view_.data = static_cast<std::byte*>(bytes_.data()) + start;
  }
}

void Mirror::fetch() const {
  if (bytes_.data()) copy(Tensor::copy_of(bytes_), host_bytes_);
}

}  // namespace kiln::test
