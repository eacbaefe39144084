// The native instructions that the AVX2 expander picks and the emitter encodes.
#pragma once

#include <cstdint>

#include "cpu/vir/allocator.hpp"
#include "cpu/vir/function.hpp"

// clang-format off
// Lists of instructions that share a form, by mnemonic.

// result = a op b, where b may be in memory.
#define KILN_X86_BINARY(X) \
  X(vaddps) X(vaddpd) X(vsubps) X(vsubpd) X(vmulps) X(vmulpd) X(vdivps) X(vdivpd) X(vminps) X(vminpd) X(vmaxps) \
  X(vmaxpd) X(vandps) X(vorps) X(vxorps) X(vpand) X(vpandn) X(vpor) X(vpxor) X(vpaddd) X(vpaddq) X(vpsubd) \
  X(vpsubq) X(vpmulld) X(vpmuludq) X(vpminsd) X(vpmaxsd) X(vpcmpeqd) X(vpcmpeqq) X(vpcmpgtd) X(vpcmpgtq) \
  X(vpshufb) X(vpermps) X(vunpcklps) X(vunpckhps)
// The same, with an immediate.
#define KILN_X86_BINARY_IMMEDIATE(X) X(vcmpps) X(vcmppd) X(vshufps) X(vblendps) X(vperm2f128)
#define KILN_X86_UNARY(X) X(vsqrtps) X(vsqrtpd) X(vcvtdq2ps) X(vcvttps2dq)
#define KILN_X86_UNARY_IMMEDIATE(X) \
  X(vroundps) X(vroundpd) X(vpermilps) X(vpermpd) X(vpslld) X(vpsllq) X(vpsrld) X(vpsrlq) X(vpsrad)
// From 128 bits or fewer to 256.
#define KILN_X86_WIDENING(X) \
  X(vpmovsxbd) X(vpmovzxbd) X(vpmovsxwd) X(vpmovzxwd) X(vpmovsxdq) X(vcvtph2ps) X(vcvtps2pd) X(vcvtdq2pd) \
  X(vpbroadcastb) X(vpbroadcastw) X(vbroadcastss) X(vbroadcastsd)
// clang-format on

namespace kiln::cpu::x86 {

#define KILN_NAME(name) name,
// clang-format off
enum class Opcode : uint8_t {
  KILN_X86_BINARY(KILN_NAME)
  KILN_X86_BINARY_IMMEDIATE(KILN_NAME)
  KILN_X86_UNARY(KILN_NAME)
  KILN_X86_UNARY_IMMEDIATE(KILN_NAME)
  KILN_X86_WIDENING(KILN_NAME)
  vcvtpd2ps, vcvttpd2dq, vcvtps2ph, vextractf128, vinsertf128, vmaskmovps, vblendvps,
  fma_f32, fma_f64,
  insert,       // Loads `bytes` bytes into element `immediate` of the low half, and clears the high half.
  extract,      // Stores such an element.
  to_scalar,    // Lane 0, of `bytes` bytes.
  from_scalar,
};
// clang-format on
#undef KILN_NAME

constexpr int vector_bytes = 32;
constexpr int vector_registers = 16;
/// All but the stack pointer and the one that points to the arguments.
constexpr int scalar_registers = 14;

void expand(vir::Function& function);
vir::MachineCode emit(const vir::Function& function, const vir::Allocation& allocation);

}  // namespace kiln::cpu::x86
