// What the x86 expander and emitter may use.
#pragma once

#include <cstdint>

namespace kiln::cpu::x86 {

struct Features {
  enum Level : uint8_t {
    sse41,
    avx,     ///< Integers go half a vector at a time.
    avx2,    ///< With FMA and F16C.
    avx512,  ///< F, VL, BW and DQ.
  };

  Level level = sse41;
  bool vnni = false, bf16 = false, amx = false;
  bool fills_first_cache = false;  ///< Whether prefetches for the second cache go to the first.
  bool windows = false;            ///< The calling convention; otherwise it is System V's.

  constexpr int vector_bytes() const { return level == avx512 ? 64 : level == sse41 ? 16 : 32; }
  /// Without FMA, the emitter keeps register 0 for products, and for arguments that SSE would overwrite.
  constexpr int reserved_vectors() const { return level < avx2; }
  constexpr int vector_registers() const { return (level == avx512 ? 32 : 16) - reserved_vectors(); }
  /// Mask register 0 can't mask.
  constexpr int mask_registers() const { return level == avx512 ? 7 : 0; }
};

}  // namespace kiln::cpu::x86
