#include <charconv>
#include <kiln/device.hpp>

#include "base/errors.hpp"
#include "base/executor.hpp"
#include "base/resources.hpp"
#include "cpu/machine.hpp"
#include "gpu/opencl/driver.hpp"

namespace kiln {
namespace {

constexpr std::string_view kind_names[] = {"cpu", "cuda", "opencl"};

/// Each GPU that works, with a line about it, and for the others a line that says why not.
std::vector<Device> survey(std::vector<std::pair<std::string, std::string>>& lines) {
  std::vector<Device> working = {Device::cpu()};
  for (const Device::Kind kind : {Device::Kind::cuda, Device::Kind::opencl}) {
    Device device{kind};
    for (int count = 1; device.index < count; ++device.index) {
      try {
        count = gpu::device_count(kind);
        const gpu::Capabilities& found = gpu::driver_of(device).capabilities;
        lines.emplace_back(device.name(), text("{}, {} units, {} MiB{}", found.name, found.units,
                                               found.memory_bytes >> 20, found.is_cpu ? ", on the CPU" : ""));
        working.push_back(device);
      } catch (const Error& error) {
        lines.emplace_back(device.name(), text("missing: {}", error.what()));
      }
    }
  }
  return working;
}

}  // namespace

Device Device::parse(std::string_view text) {
  const std::string_view kind = text.substr(0, text.find(':'));
  const auto* found = std::ranges::find(kind_names, kind);
  Device device{static_cast<Kind>(found - kind_names)};
  bool valid = found != std::end(kind_names);
  if (kind.size() < text.size()) {
    const auto [end, error] = std::from_chars(text.data() + kind.size() + 1, text.data() + text.size(), device.index);
    valid &= error == std::errc() && end == text.data() + text.size() && device.index >= 0;
  }
  require(valid, "the device is '{}', expected cpu, cuda or opencl, with an optional :N", text);
  return device;
}

std::string Device::name() const {
  return std::string(kind_names[static_cast<int>(kind)]) + (index ? ":" + std::to_string(index) : "");
}

std::vector<Device> devices() {
  std::vector<std::pair<std::string, std::string>> lines;
  return survey(lines);
}

void synchronize(Device device, void* queue) {
  if (device.kind != Device::Kind::cpu) gpu::driver_of(device).finish(queue);
}

Device opencl_device_of(void* queue) { return gpu::opencl::device_of(queue); }

void* default_queue(Device device) {
  return device.kind == Device::Kind::cpu ? nullptr : gpu::driver_of(device).own_queue();
}

std::string_view version() { return KILN_VERSION; }

std::vector<std::pair<std::string, std::string>> system_info() {
  const cpu::Machine& machine = cpu::machine();
  std::vector<std::pair<std::string, std::string>> lines = {
      {"version", std::string(version())},
      {"cpu", machine.model},
      {"isa", std::string(machine.isa) + (machine.note.empty() ? "" : " (" + machine.note + ")")},
      {"vectors", text("{} registers of {} bytes", machine.vector_registers, machine.vector_bytes)},
      {"caches",
       text("L1 {} KiB, L2 {} KiB, L3 {} KiB", machine.l1_bytes >> 10, machine.l2_bytes >> 10, machine.l3_bytes >> 10)},
      {"threads", std::to_string(default_executor().concurrency())},
      {"memory", text("{} MiB", resources().bytes >> 20)},
  };
  std::string names;
  for (const Device device : survey(lines)) names += (names.empty() ? "" : ", ") + device.name();
  lines.emplace_back("devices", names);
  return lines;
}

}  // namespace kiln
