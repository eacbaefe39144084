#include "cpu/x86/target.hpp"

#if defined(__x86_64__)

#include <cpuid.h>

#include "cpu/vir/simplify.hpp"
#include "cpu/x86/instructions.hpp"

namespace kiln::cpu::x86 {
namespace {

vir::MachineCode compile(vir::Function function) {
  expand(function);
  vir::simplify(function);
  const vir::Allocation allocation = vir::allocate(function, scalar_registers, vector_registers);
  vir::MachineCode code = emit(function, allocation);
  code.hot_loop = allocation.hot_loop();
  return code;
}

/// eax, ebx, ecx and edx, or zeros if there is no such leaf.
std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> words = {};
  __get_cpuid(leaf, &words[0], &words[1], &words[2], &words[3]);
  return words;
}

}  // namespace

const vir::Target* avx2_target() {
  static constexpr vir::Target target = {vector_bytes, vector_registers, compile};
  __builtin_cpu_init();
  const bool has_f16c = cpuid(1)[2] & bit_F16C;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c ? &target : nullptr;
}

std::string model_name() {
  const std::array<std::array<unsigned, 4>, 4> words = {cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004)};
  std::string name = reinterpret_cast<const char*>(words.data());
  name.erase(name.find_last_not_of(' ') + 1);
  return name.erase(0, name.find_first_not_of(' '));
}

}  // namespace kiln::cpu::x86

#endif
