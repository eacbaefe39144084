#include <charconv>
#include <kiln/device.hpp>

#include "base/errors.hpp"
#include "base/executor.hpp"
#include "cpu/machine.hpp"

namespace kiln {
namespace {

constexpr std::string_view kind_names[] = {"cpu", "cuda", "opencl"};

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

std::string_view version() { return KILN_VERSION; }

std::vector<std::pair<std::string, std::string>> system_info() {
  const cpu::Machine& machine = cpu::machine();
  return {
      {"version", std::string(version())},
      {"cpu", machine.model},
      {"isa", std::string(machine.isa) + (machine.note.empty() ? "" : " (" + machine.note + ")")},
      {"vectors", text("{} registers of {} bytes", machine.vector_registers, machine.vector_bytes)},
      {"caches",
       text("L1 {} KiB, L2 {} KiB, L3 {} KiB", machine.l1_bytes >> 10, machine.l2_bytes >> 10, machine.l3_bytes >> 10)},
      {"threads", std::to_string(default_executor().concurrency())},
      {"devices", "cpu"},
  };
}

}  // namespace kiln
