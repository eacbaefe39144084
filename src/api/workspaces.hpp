#pragma once

#include <algorithm>
#include <vector>

#include "base/lock.hpp"
#include "base/memory.hpp"

namespace kiln {

/// Memory that runs borrow. It holds at most one block for each run that was ever under way at the same time.
class Workspaces {
  struct Block {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

 public:
  class Loan {
   public:
    Loan(Workspaces& pool, int64_t bytes) : pool_(pool) {
      if (bytes == 0) return;
      if (const auto lock = lock_for(&pool); !pool.free_.empty()) {
        block_ = std::move(pool.free_.back());
        pool.free_.pop_back();
      }
      if (block_.bytes >= bytes) return;
      // Shapes that keep growing would otherwise fault in a whole new block each time. Untouched room costs nothing.
      if (block_.memory) bytes += std::min<int64_t>(bytes / 2, 256 << 20);
      block_ = {};
      block_ = {allocate(bytes), bytes};
    }
    ~Loan() {
      if (!block_.memory) return;
      const auto lock = lock_for(&pool_);
      pool_.free_.push_back(std::move(block_));
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

    std::byte* data() const { return block_.memory.get(); }

   private:
    Workspaces& pool_;
    Block block_;
  };

 private:
  std::vector<Block> free_;
};

}  // namespace kiln
