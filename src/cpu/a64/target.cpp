#include "cpu/a64/target.hpp"

#if defined(__aarch64__)

#include <sys/auxv.h>

#include "base/errors.hpp"
#include "cpu/a64/instructions.hpp"
#include "cpu/vir/simplify.hpp"

namespace kiln::cpu::a64 {
namespace {

/// Linux lists what all the cores have.
Features features() {
  constexpr unsigned long dot = 1 << 20, i8mm = 1 << 13, bf16 = 1 << 14;  // Older headers lack their names.
  return {(getauxval(AT_HWCAP) & dot) != 0, (getauxval(AT_HWCAP2) & i8mm) != 0, (getauxval(AT_HWCAP2) & bf16) != 0};
}

vir::MachineCode compile(vir::Function function) {
  merge_broadcasts(function);
  expand(function, features());
  vir::simplify(function);
  share_bases(function);
  const vir::Allocation allocation = vir::allocate(function, scalar_registers, vector_registers);
  vir::MachineCode code = emit(function, allocation);
  code.hot_loop = allocation.hot_loop();
  return code;
}

}  // namespace

const vir::Target* neon_target() {
  static const vir::Target target = {
      .vector_bytes = vector_bytes,
      .vector_registers = vector_registers,
      .compile = compile,
      .multiplies_by_lane = true,
      .dots = {.u8_s8 = features().i8mm, .s8_s8 = features().dot, .bf16 = features().bf16, .spare_for_s16 = 1}};
  return &target;
}

/// Arm CPUs have no brand string, only these numbers, and Linux must offer to read them.
std::string model_name() {
  uint64_t id = 0;
  if (getauxval(AT_HWCAP) & HWCAP_CPUID) asm volatile("mrs %0, midr_el1" : "=r"(id));
  const Features has = features();
  return text("AArch64, implementer {:#x}, part {:#x}{}{}{}", id >> 24 & 0xff, id >> 4 & 0xfff,
              has.dot ? ", dotprod" : "", has.i8mm ? ", i8mm" : "", has.bf16 ? ", bf16" : "");
}

}  // namespace kiln::cpu::a64

#endif
