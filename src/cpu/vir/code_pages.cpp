#include "cpu/vir/code_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/errors.hpp"
#include "base/lock.hpp"
#include "cpu/vir/target.hpp"

namespace kiln::cpu::vir {
namespace {

size_t whole_pages(size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

[[noreturn]] void fail_to(std::string_view action, int error) {
  fail(error == ENOMEM ? Error::Kind::out_of_memory : Error::Kind::unsupported, "could not {} for generated code: {}",
       action, std::generic_category().message(error));
}

/// Writable pages come from a batch, to share the cost of mapping them and faulting them in.
uint8_t* take_pages(size_t bytes) {
  static constinit std::span<uint8_t> unused;
  const auto lock = lock_for(&unused);
  if (unused.size() < bytes) {
    const size_t batch = whole_pages(std::max<size_t>(bytes, 128 << 10));
    void* pages = mmap(nullptr, batch, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (pages == MAP_FAILED) fail_to("map memory", errno);
    if (!unused.empty()) munmap(unused.data(), unused.size());
    unused = {static_cast<uint8_t*>(pages), batch};
  }
  return std::exchange(unused, unused.subspan(bytes)).data();
}

/// Kernels that all began a page would compete for the same sets of the instruction cache.
size_t stagger(size_t slack) {
  static constinit std::atomic<size_t> count = 0;
  return count.fetch_add(1, std::memory_order_relaxed) * 67 % (slack / MachineCode::alignment + 1) *
         MachineCode::alignment;
}

}  // namespace

CodePages::CodePages(std::span<const uint8_t> code)
    : bytes_(whole_pages(code.size())), pages_(take_pages(bytes_)), code_(pages_ + stagger(bytes_ - code.size())) {
  std::memcpy(code_, code.data(), code.size());
  if (mprotect(pages_, bytes_, PROT_READ | PROT_EXEC) != 0) {
    const int error = errno;
    munmap(pages_, bytes_);
    fail_to("make memory executable", error);
  }
  __builtin___clear_cache(reinterpret_cast<char*>(code_), reinterpret_cast<char*>(code_ + code.size()));
}

CodePages::~CodePages() { munmap(pages_, bytes_); }

bool CodePages::are_allowed() {
  const size_t bytes = whole_pages(1);
  uint8_t* page = take_pages(bytes);
  const bool is_allowed = mprotect(page, bytes, PROT_READ | PROT_EXEC) == 0;
  munmap(page, bytes);
  return is_allowed;
}

}  // namespace kiln::cpu::vir
