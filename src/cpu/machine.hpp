// What loop nests may know about the CPU.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "cpu/vir/target.hpp"

namespace kiln::cpu {

struct Machine {
  std::string_view isa;  ///< As KILN_ISA names it. For reports only: nests ask for the capabilities below.
  std::string note;      ///< Why the interpreter runs, if it does.
  std::string model;
  int vector_bytes;
  int vector_registers;
  int64_t l1_bytes, l2_bytes, l3_bytes;  ///< The data caches that one core sees.
  const vir::Target* target = nullptr;   ///< None if the interpreter runs.

  /// Whether broadcasts of adjacent words that feed multiply-adds share one load, and one register while they last.
  bool multiplies_by_lane = false;
  vir::Dots dots;
  bool fuses_multiply_add = true;

  int lanes(int element_bytes = 4) const { return vector_bytes / element_bytes; }
};

/// This CPU, under KILN_ISA's cap. Throws if that names no known level.
const Machine& machine();

}  // namespace kiln::cpu
