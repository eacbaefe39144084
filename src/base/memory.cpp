#include "base/memory.hpp"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include "base/errors.hpp"
#include "base/resources.hpp"
#include "base/shapes.hpp"

namespace kiln {
namespace {

constexpr int64_t page = 4096, huge_page = 2 << 20;

/// The bytes in blocks larger than a page. Threads would contend for counting the others.
constinit std::atomic<int64_t> bytes_in_use = 0;

struct Block {
  std::byte* start;
  int64_t bytes;

  void operator()(const void*) const {
    if (bytes > page) bytes_in_use -= bytes;
    std::free(start);
  }

  void advise(int advice) const {
    const auto address = reinterpret_cast<intptr_t>(start);
    const int64_t first = round_up(address, page) - address, end = (address + bytes) / page * page - address;
    if (end > first) madvise(start + first, end - first, advice);
  }
};

void require_memory(int64_t bytes) {
  // Linux grants more memory than it has, and later kills a process that uses it.
  if (const int64_t used = bytes_in_use; bytes > resources().bytes - used)
    fail(Error::Kind::out_of_memory, "out of memory: {} bytes are needed, and {} of the {} that Kiln may use are taken",
         bytes, used, resources().bytes);
}

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t bytes) {
  if (bytes > page) require_memory(bytes);
  // Aligned by hand: glibc reuses large freed blocks for malloc, but poorly for aligned_alloc.
  const int64_t alignment = bytes >= huge_page ? huge_page : cache_line;
  auto* start = static_cast<std::byte*>(std::malloc(bytes + alignment));
  if (!start) fail(Error::Kind::out_of_memory, "out of memory: {} bytes could not be allocated", bytes);
  const auto address = reinterpret_cast<intptr_t>(start);
  std::byte* aligned = start + (round_up(address, alignment) - address);
  if (bytes >= huge_page) Block{aligned, bytes}.advise(MADV_HUGEPAGE);
  if (bytes + alignment > page) bytes_in_use += bytes + alignment;
  return {aligned, Block{start, bytes + alignment}};
}

std::shared_ptr<std::byte> allocate_pages(int64_t bytes) {
  if (bytes < huge_page) return allocate(bytes);
  if (bytes > resources().bytes) require_memory(bytes);  // These pages fill as what they replace is freed.
  void* start = mmap(nullptr, bytes + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail(Error::Kind::out_of_memory, "out of memory: {} bytes could not be allocated", bytes);
  const auto address = reinterpret_cast<intptr_t>(start);
  std::byte* aligned = static_cast<std::byte*>(start) + (round_up(address, huge_page) - address);
  Block{aligned, bytes}.advise(MADV_HUGEPAGE);
  return {aligned, [=](const void*) { munmap(start, bytes + huge_page); }};
}

bool is_sole_owner(const Tensor& tensor) {
  return tensor.owner().use_count() == 1 && std::get_deleter<Block>(tensor.owner()) != nullptr;
}

void discard(Tensor& tensor) {
  if (is_sole_owner(tensor)) std::get_deleter<Block>(tensor.owner())->advise(MADV_DONTNEED);
  tensor = {};
}

}  // namespace kiln
