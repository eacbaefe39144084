// What an emitter offers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/vir/function.hpp"

namespace kiln::cpu::vir {

/// What the innermost loop with the most arithmetic looks like after allocation, for tests of code quality.
struct HotLoop {
  int instructions = 0;
  int multiply_adds = 0;
  int spills = 0;  ///< Stores to and loads from spill slots, folded ones too.
  int moves = 0;
};

/// Instructions and then their constants, which run at any multiple of `alignment`. The entry is the first byte.
struct MachineCode {
  static constexpr size_t alignment = 64;

  std::vector<uint8_t> bytes;
  size_t instruction_bytes = 0;
  HotLoop hot_loop;
};

/// Which of Builder::dot's pairs of types take one instruction. With s8_s8 comes u8 by u8.
struct Dots {
  bool u8_s8 = false, s8_s8 = false, s16 = false, bf16 = false;
  bool short_sums = false;  ///< Whether there is Builder::short_dot. It takes two instructions.
  bool matrices = false;    ///< Whether there are matrix registers.
  int spare_for_s16 = 0;    ///< How many more registers that pair needs if it takes several.
  int s16_parts = 1;        ///< In how many parts it goes through a vector.
};

struct Target {
  int vector_bytes;
  int vector_registers;
  MachineCode (*compile)(Function function);
  bool multiplies_by_lane = false;  ///< See Machine.
  Dots dots;
  bool fuses_multiply_add = true;  ///< If not, fma rounds twice and takes two instructions.
};

}  // namespace kiln::cpu::vir
