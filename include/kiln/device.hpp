#pragma once

#include <cstdint>
#include <kiln/error.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kiln {

/// Where memory lives and programs run.
struct KILN_API Device {
  enum class Kind : uint8_t { cpu, cuda, opencl };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  static constexpr Device opencl(int index = 0) { return {Kind::opencl, index}; }
  /// Reads "cpu", "cuda" or "opencl", each with an optional ":N".
  static Device parse(std::string_view text);
  std::string name() const;

  friend bool operator==(const Device&, const Device&) = default;
};

/// The CPU, and then each GPU or other OpenCL device that works here.
KILN_API std::vector<Device> devices();

/// Waits for all work on a CUDA stream or an OpenCL command queue; by default, on the device's own.
KILN_API void synchronize(Device device, void* queue = nullptr);

KILN_API std::string_view version();

/// What Kiln found on this machine, as labelled lines: what `kiln info` prints.
KILN_API std::vector<std::pair<std::string, std::string>> system_info();

}  // namespace kiln
