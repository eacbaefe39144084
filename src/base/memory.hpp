#pragma once

#include <cstddef>
#include <kiln/tensor.hpp>
#include <memory>

namespace kiln {

inline constexpr int64_t cache_line = 64;

/// Rounds a size up to an odd number of cache lines. Rows that far apart spread over all of a cache's sets.
constexpr int64_t odd_lines(int64_t bytes) { return ((bytes + cache_line - 1) / cache_line | 1) * cache_line; }

/// Host memory, aligned to a cache line, on huge pages where it is large enough.
std::shared_ptr<std::byte> allocate(int64_t bytes);

/// The same for what is kept for long, in pages of its own. Those that malloc has used before would stay small.
std::shared_ptr<std::byte> allocate_pages(int64_t bytes);

/// Whether the tensor's memory came from `allocate` and nothing else refers to it.
bool is_sole_owner(const Tensor& tensor);

/// Drops a tensor. If that frees its memory, the pages go back to the system at once, which malloc may not do.
void discard(Tensor& tensor);

}  // namespace kiln
