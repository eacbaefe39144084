#include "gpu/opencl/api.hpp"

namespace kiln::gpu::opencl {
namespace {

std::string_view reason_of(int status) {
  switch (status) {
    case CL_MEM_OBJECT_ALLOCATION_FAILURE:
    case CL_OUT_OF_HOST_MEMORY: return "out of memory";
    case CL_INVALID_BUFFER_SIZE: return "out of memory: that is more than one buffer can hold";
    case CL_OUT_OF_RESOURCES: return "the device is out of resources";
    case CL_INVALID_MEM_OBJECT: return "a tensor's data is not a cl_mem";
    case CL_INVALID_COMMAND_QUEUE: return "the queue is not a cl_command_queue";
    case CL_INVALID_CONTEXT: return "a buffer or queue belongs to another context";
    default: return "see the OpenCL specification";
  }
}

bool is_usable(cl_device_id device) {
  const std::string version = info_text(api().device_info, device, CL_DEVICE_VERSION);
  return version >= "OpenCL 1.2" && info<cl_bool>(api().device_info, device, CL_DEVICE_COMPILER_AVAILABLE) &&
         info<cl_bool>(api().device_info, device, CL_DEVICE_ENDIAN_LITTLE);
}

std::vector<cl_device_id> find_devices() {
  constexpr cl_uint most = 64;
  std::vector<cl_platform_id> platforms(most);
  cl_uint count = 0;
  // Having no platform, or no device, is reported as an error.
  platforms.resize(api().platforms.unchecked(most, platforms.data(), &count) == 0 ? std::min(count, most) : 0);
  std::vector<cl_device_id> found;
  for (cl_platform_id platform : platforms) {
    cl_device_id devices[most];
    if (api().devices.unchecked(platform, CL_DEVICE_TYPE_ALL, most, devices, &count) == 0)
      std::copy_if(devices, devices + std::min(count, most), std::back_inserter(found), is_usable);
  }
  if (platforms.empty()) unsupported("OpenCL's loader finds no driver; see OCL_ICD_VENDORS and /etc/OpenCL/vendors");
  if (found.empty()) unsupported("no OpenCL driver has a device that compiles OpenCL 1.2");
  std::stable_partition(found.begin(), found.end(), [](cl_device_id device) {
    return (info<cl_device_type>(api().device_info, device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0;
  });
  return found;
}

}  // namespace

const Api& api() {
  static const Api functions;
  return functions;
}

void check(int status, const char* call) {
  if (status == CL_SUCCESS) [[likely]]
    return;
  const std::string_view reason = reason_of(status);
  fail(reason.find("out of") != std::string_view::npos ? Error::Kind::out_of_memory : Error::Kind::invalid,
       "OpenCL: {} failed: {} (error {})", call, reason, status);
}

const std::vector<cl_device_id>& system_devices() {
  static const auto* const devices = new std::vector(find_devices());
  return *devices;
}

}  // namespace kiln::gpu::opencl
