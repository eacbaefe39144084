#pragma once

#include <cstdint>

namespace kiln::cpu::vir {

/// A virtual register.
struct Reg {
  int32_t id = -1;
  explicit operator bool() const { return id >= 0; }
  friend bool operator==(Reg, Reg) = default;
};

struct Function {};

}  // namespace kiln::cpu::vir
