#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kiln::cpu::vir {

/// Executable memory that holds one kernel. Its pages are its own and are never writable again, so making or freeing
/// one kernel can't disturb a thread that runs another.
class CodePages {
 public:
  explicit CodePages(std::span<const uint8_t> code);
  CodePages(const CodePages&) = delete;
  CodePages& operator=(const CodePages&) = delete;
  ~CodePages();

  /// Whether the host lets this process execute what it has written.
  static bool are_allowed();

  uint8_t* code() const { return code_; }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
  uint8_t* pages_;
  uint8_t* code_;
};

}  // namespace kiln::cpu::vir
