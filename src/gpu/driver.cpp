#include "gpu/driver.hpp"

#include <pthread.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "base/disk_cache.hpp"
#include "base/errors.hpp"
#include "base/settings.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/opencl/driver.hpp"

namespace kiln::gpu {
namespace {

std::atomic<bool> forked = false;

/// Never destroyed: at exit, the vendor's library may be gone before Kiln is.
struct Registry {
  Registry() {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
  }
  std::mutex mutex;
  std::map<std::pair<Device::Kind, int>, std::unique_ptr<Driver>> drivers;
};

Registry& registry() {
  static auto* const one = new Registry;
  if (forked) unsupported("this process was forked from one that had opened a GPU driver; start it with spawn instead");
  return *one;
}

}  // namespace

bool is_forked() { return forked; }

int device_count(Device::Kind kind) {
  registry();
  return kind == Device::Kind::cuda ? cuda::device_count() : opencl::device_count();
}

const Driver& driver_of(Device device) {
  const std::scoped_lock lock(registry().mutex);
  auto& drivers = registry().drivers;
  if (const auto found = drivers.find({device.kind, device.index}); found != drivers.end()) return *found->second;
  try {
    const int count = device_count(device.kind);
    if (device.index < 0 || device.index >= count) unsupported("there are only {} of its kind", count);
    std::unique_ptr<Driver> driver = (device.kind == Device::Kind::cuda ? cuda::open : opencl::open)(device.index);
    driver->device = device;
    return *(drivers[{device.kind, device.index}] = std::move(driver));
  } catch (const Error& error) {
    fail(error.kind(), "the device '{}' is not available: {}", device.name(), error.what());
  }
}

Device add_driver(Device::Kind kind, std::unique_ptr<Driver> driver) {
  constexpr int first_added = 100;
  const std::scoped_lock lock(registry().mutex);
  Device device{kind, first_added};
  while (registry().drivers.contains({kind, device.index})) ++device.index;
  driver->device = device;
  registry().drivers[{kind, device.index}] = std::move(driver);
  return device;
}

std::shared_ptr<const Kernel> Driver::kernel(const std::string& name, const std::string& source,
                                             int dynamic_bytes) const {
  Key key;
  key << static_cast<int64_t>(stable_hash(source)) << static_cast<int64_t>(std::hash<std::string>()(source));
  return kernels_.get(key << dynamic_bytes,
                      [&] { return std::make_shared<const Kernel>(*this, name, source, dynamic_bytes); });
}

void* Kernel::handle() const {
  if (is_loaded_) return handle_.get();
  const std::scoped_lock lock(loading_);
  if (is_loaded_) return handle_.get();
  if (const std::filesystem::path folder = settings().dump_folder; !folder.empty()) {
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
    const char* extension = driver_.capabilities.is_cuda() ? "cu" : "cl";
    std::ofstream(folder / text("{}_{:016x}.{}", name, stable_hash(source), extension)) << source;
  }
  const std::string key = driver_.capabilities.identity + "\n" + source;
  std::string binary = disk_cache().get(key).value_or("");
  try {
    if (!binary.empty()) handle_ = driver_.load(*this, binary);
  } catch (const Error&) {
    // The driver no longer takes it, so it is compiled afresh.
  }
  if (!handle_) {
    binary.clear();
    handle_ = driver_.load(*this, binary);
    if (!binary.empty()) disk_cache().put(key, binary);
  }
  is_loaded_ = true;
  return handle_.get();
}

}  // namespace kiln::gpu
