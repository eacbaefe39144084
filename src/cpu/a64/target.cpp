#include "cpu/a64/target.hpp"

#include "base/errors.hpp"
#include "cpu/a64/instructions.hpp"
#include "cpu/vir/simplify.hpp"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace kiln::cpu::a64 {
namespace {

vir::MachineCode compile(vir::Function function) {
  merge_broadcasts(function);
  expand(function);
  vir::simplify(function);
  share_bases(function);
  const vir::Allocation allocation = vir::allocate(function, scalar_registers, vector_registers);
  vir::MachineCode code = emit(function, allocation);
  code.hot_loop = allocation.hot_loop();
  return code;
}

}  // namespace

const vir::Target* neon_target() {
  static constexpr vir::Target target = {vector_bytes, vector_registers, compile, true};
  return &target;
}

#if defined(__aarch64__)
/// Arm CPUs have no brand string, only these numbers, and Linux must offer to read them.
std::string model_name() {
  if (!(getauxval(AT_HWCAP) & HWCAP_CPUID)) return "AArch64";
  uint64_t id = 0;
  asm volatile("mrs %0, midr_el1" : "=r"(id));
  return text("AArch64, implementer {:#x}, part {:#x}", id >> 24 & 0xff, id >> 4 & 0xfff);
}
#endif

}  // namespace kiln::cpu::a64
