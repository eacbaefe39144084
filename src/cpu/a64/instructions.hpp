// What the NEON expander, the passes around it and the emitter share.
#pragma once

#include "cpu/a64/encoding.hpp"
#include "cpu/vir/allocator.hpp"
#include "cpu/vir/function.hpp"

namespace kiln::cpu::a64 {

/// The `opcode` of a native instruction. Its `immediate` is the word, less the registers.
enum class Form : uint8_t {
  plain,       ///< result = op(a, b).
  accumulate,  ///< result = op(a, b) + c, in c's register.
  select,      ///< result = a ? b : c, in the register of any of them.
  from_scalar,
  to_scalar,
  load_lane,  ///< The other lanes come from a.
  store_lane,
};

/// The optional extensions.
struct Features {
  bool dot = false, i8mm = false, bf16 = false;
};

constexpr int vector_bytes = 16;
constexpr int vector_registers = 32;
/// All but x0, which points to the arguments, the linker's x16 and x17, the platform's x18, and x29 to x31.
constexpr int scalar_registers = 25;

/// The access that a load, store or prefetch makes, unless it is one to a single lane.
std::optional<Access> access_of(const vir::Instruction& instruction);

/// Before expansion: broadcasts of four adjacent words become one load and four shuffles. A multiply-add can take its
/// factor from any lane, so there the shuffles cost nothing.
void merge_broadcasts(vir::Function& function);
void expand(vir::Function& function, const Features& features);
/// After expansion: accesses that lie too far from their base share a nearer one, or take the distance from a register.
/// The emitter can reach any address without this, but with more instructions.
void share_bases(vir::Function& function);
vir::MachineCode emit(const vir::Function& function, const vir::Allocation& allocation);

}  // namespace kiln::cpu::a64
