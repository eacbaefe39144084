#pragma once

#include <cstdint>

namespace kiln {

/// Puts this thread in Kiln's floating-point mode (round to nearest, no traps) and restores the host's afterwards.
class FloatMode {
 public:
  explicit FloatMode(bool flush_denormals)
      : found_(read()), changed_((found_ & control_bits) != wanted(flush_denormals)) {
    if (changed_) write(wanted(flush_denormals));
  }
  ~FloatMode() {
    if (changed_) write(found_);
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint32_t control_bits = 0xffc0;
  static uint32_t wanted(bool flush) { return flush ? 0x9fc0 : 0x1f80; }
  static uint32_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint32_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint32_t control_bits = UINT32_MAX;
  static uint32_t wanted(bool flush) { return flush ? 1 << 24 : 0; }
  static uint32_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return static_cast<uint32_t>(mode);
  }
  static void write(uint32_t mode) { asm volatile("msr fpcr, %0" : : "r"(uint64_t{mode}) : "memory"); }
#else
  static constexpr uint32_t control_bits = 0;
  static uint32_t wanted(bool) { return 0; }
  static uint32_t read() { return 0; }
  static void write(uint32_t) {}
#endif

  uint32_t found_;
  bool changed_;
};

}  // namespace kiln
