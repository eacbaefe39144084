#pragma once

#include <algorithm>
#include <kiln/dims.hpp>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/lock.hpp"

namespace kiln {

/// The words that identify a cached thing. Short keys need no allocation.
class Key {
 public:
  Key() {}

  Key& operator<<(int64_t word) {
    if (size_ < inline_words) {
      inline_[size_] = word;
    } else {
      if (size_ == inline_words) long_.assign(inline_, inline_ + inline_words);
      long_.push_back(word);
    }
    ++size_;
    return *this;
  }
  Key& operator<<(const Dims& dims) {
    *this << dims.size();
    for (int64_t value : dims) *this << value;
    return *this;
  }
  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(size_ > inline_words ? long_.data() : inline_), size_ * sizeof(int64_t)};
  }

 private:
  static constexpr size_t inline_words = 192;
  size_t size_ = 0;
  int64_t inline_[inline_words];
  std::vector<int64_t> long_;
};

/// Keeps the most recently used values, up to a budget in bytes. Safe between threads. T has `bytes()`.
template <class T>
class Cache {
 public:
  explicit Cache(size_t budget) : budget_(budget) {}

  /// `make` runs with no lock held, so two threads may both run it; they still get the same value.
  template <class Make>
  std::shared_ptr<const T> get(const Key& key, const Make& make) {
    {
      const auto lock = lock_for(this);
      if (const Entry* entry = find(key.bytes())) return entry->value;
    }
    std::shared_ptr<const T> value = make();
    std::list<Entry> evicted;  // Destroyed after the lock is released.
    const auto lock = lock_for(this);
    if (const Entry* entry = find(key.bytes())) return entry->value;
    entries_.push_front({std::string(key.bytes()), value, value->bytes() + key.bytes().size()});
    index_.emplace(entries_.front().key, entries_.begin());
    for (used_ += entries_.front().bytes; used_ > budget_ && entries_.size() > 1;) {
      used_ -= entries_.back().bytes;
      index_.erase(entries_.back().key);
      evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
    }
    return value;
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const T> value;
    size_t bytes;
  };

  const Entry* find(std::string_view key) {
    if (!entries_.empty() && entries_.front().key == key) return &entries_.front();
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &entries_.front();
  }

  size_t budget_, used_ = 0;
  std::list<Entry> entries_;
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> index_;
};

}  // namespace kiln
