// The native instructions that the x86 expander picks and the emitter encodes.
#pragma once

#include <cstdint>

#include "cpu/vir/allocator.hpp"
#include "cpu/vir/function.hpp"
#include "cpu/x86/features.hpp"

// clang-format off
// Lists of instructions that share a form, by mnemonic. Those named as in SSE have a version with a v in front too.

// result = a op b, where b may be in memory.
#define KILN_X86_BINARY(X) \
  X(addps) X(addpd) X(subps) X(subpd) X(mulps) X(mulpd) X(divps) X(divpd) X(minps) X(minpd) X(maxps) X(maxpd) \
  X(andps) X(andnps) X(orps) X(xorps) X(unpcklps) X(unpckhps) X(paddd) X(paddq) X(psubd) X(psubq) X(pmulld) \
  X(pmuludq) X(pmaddwd) X(pmaddubsw) X(paddw) X(pminsd) X(pmaxsd) X(pcmpeqd) X(pcmpeqq) X(pcmpgtd) X(pcmpgtq) X(pshufb)
#define KILN_X86_AVX_BINARY(X) X(vpermilps) X(vpermps) X(vpmullq) X(vpminsq) X(vpmaxsq)
// The same, with an immediate.
#define KILN_X86_BINARY_IMMEDIATE(X) X(cmpps) X(cmppd) X(shufps)
#define KILN_X86_AVX_BINARY_IMMEDIATE(X) X(vblendps) X(vperm2f128) X(vshuff32x4)
#define KILN_X86_UNARY(X) X(sqrtps) X(sqrtpd) X(cvtdq2ps) X(cvttps2dq)
#define KILN_X86_AVX_UNARY(X) X(vcvtqq2pd) X(vcvttpd2qq)
#define KILN_X86_UNARY_IMMEDIATE(X) X(roundps) X(roundpd)
#define KILN_X86_AVX_UNARY_IMMEDIATE(X) X(vpermpd) X(vrndscaleps) X(vrndscalepd) X(vpsraq)
#define KILN_X86_SHIFT(X) X(psllw) X(pslld) X(psllq) X(psrlw) X(psrld) X(psrlq) X(psraw) X(psrad)
// From `bytes` bytes to a whole vector.
#define KILN_X86_WIDENING(X) \
  X(pmovsxbw) X(pmovzxbw) X(pmovsxbd) X(pmovzxbd) X(pmovsxwd) X(pmovzxwd) X(pmovsxdq) X(cvtps2pd) X(cvtdq2pd)
#define KILN_X86_AVX_WIDENING(X) \
  X(vcvtph2ps) X(vcvttps2qq) X(vpbroadcastb) X(vpbroadcastw) X(vbroadcastss) X(vbroadcastsd)
// From a whole vector to half of one.
#define KILN_X86_NARROWING(X) X(cvtpd2ps) X(cvttpd2dq)
#define KILN_X86_AVX_NARROWING(X) X(vcvtqq2ps) X(vpmovqd) X(vpmovdw)
// Into a mask register.
#define KILN_X86_MASK_COMPARISON(X) X(vcmpps) X(vcmppd) X(vpcmpd) X(vpcmpq)
#define KILN_X86_MASK_BINARY(X) X(kandw) X(korw) X(kxorw)

#define KILN_X86_LISTS(X) \
  KILN_X86_BINARY(X) KILN_X86_AVX_BINARY(X) KILN_X86_BINARY_IMMEDIATE(X) KILN_X86_AVX_BINARY_IMMEDIATE(X) \
  KILN_X86_UNARY(X) KILN_X86_AVX_UNARY(X) KILN_X86_UNARY_IMMEDIATE(X) KILN_X86_AVX_UNARY_IMMEDIATE(X) \
  KILN_X86_SHIFT(X) KILN_X86_WIDENING(X) KILN_X86_AVX_WIDENING(X) KILN_X86_NARROWING(X) KILN_X86_AVX_NARROWING(X) \
  KILN_X86_MASK_COMPARISON(X) KILN_X86_MASK_BINARY(X)
// clang-format on

namespace kiln::cpu::x86 {

#define KILN_NAME(name) name,
// clang-format off
enum class Opcode : uint8_t {
  KILN_X86_LISTS(KILN_NAME)
  vcvtps2ph, vpmovdb, vmaskmovps, vblendvps, vblendmps, vblendmpd, vpmovm2d, vpmovd2m,
  vpdpbusd, vpdpwssd, vdpbf16ps,  // The result is the third argument.
  fma_f32, fma_f64,
  load_masked, store_masked,  // The mask counts words if `bytes` is a multiple of 4, and otherwise bytes.
  insert_part,   // Replaces part `immediate` of a vector, where parts are `bytes` long: 16 or 32.
  extract_part,
  insert,        // Loads `bytes` bytes into element `immediate` of the first 16 bytes, and clears the rest.
  extract,       // Stores such an element.
  to_scalar,     // Lane 0, of `bytes` bytes.
  from_scalar,
};
// clang-format on
#undef KILN_NAME

/// All but the stack pointer and the one that points to the arguments.
constexpr int scalar_registers = 14;

void expand(vir::Function& function, const Features& features);
vir::MachineCode emit(const vir::Function& function, const vir::Allocation& allocation, const Features& features);

}  // namespace kiln::cpu::x86
