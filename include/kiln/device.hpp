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
  /// Reads "cpu", "cuda" or "opencl", each with an optional ":N".
  static Device parse(std::string_view text);
  std::string name() const;

  friend bool operator==(const Device&, const Device&) = default;
};

KILN_API std::string_view version();

/// What Kiln found on this machine, as labelled lines: what `kiln info` prints.
KILN_API std::vector<std::pair<std::string, std::string>> system_info();

}  // namespace kiln
