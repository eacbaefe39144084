// Gives each operand of an expanded function a place, in one pass. It knows of a target only how many registers it has.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "cpu/vir/function.hpp"
#include "cpu/vir/target.hpp"

namespace kiln::cpu::vir {

struct Place {
  enum Kind : uint8_t {
    none,
    reg,
    memory,    // At `number` + `index` * `scale` + `offset`. A `number` of -1 is the start of the frame.
    slot,      // At byte `offset` of the frame.
    argument,  // Word `offset` of the argument array.
    constant,  // The vector or mask in virtual register `offset`.
    // Only copies read these.
    immediate,      // The scalar in virtual register `offset`.
    frame_address,  // The address of byte `offset` of the frame.
  };

  Kind kind = none;
  int8_t number = -1;  ///< The registers of each bank count from 0, and low numbers are used first.
  int8_t index = -1;
  uint8_t scale = 1;
  int32_t offset = 0;

  bool is_reg() const { return kind == reg; }
  friend bool operator==(Place a, Place b) { return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b); }
};

struct Placed {
  const Instruction* instruction;  ///< Null for a copy.
  bool vector;                     ///< Whether a copy is of one.
  Place result;
  std::array<Place, 3> args;
  Place address;
  bool mask = false;  ///< Whether a copy is of one.
  Place expiring;     ///< The register of one of the first two arguments, if nothing reads it afterwards.
};

struct Allocation {
  std::vector<Placed> code;
  int scalar_registers = 0;  ///< How many it uses.
  int frame_bytes = 0;       ///< Local memory and then spill slots. The frame is aligned to max_vector_bytes.

  HotLoop hot_loop() const;
};

/// The result points into the function.
Allocation allocate(const Function& function, int scalar_registers, int vector_registers, int mask_registers = 0);

}  // namespace kiln::cpu::vir
