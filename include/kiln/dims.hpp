#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <kiln/error.hpp>
#include <string>
#include <vector>

namespace kiln {

/// In a graph's shapes, a size that is known only when the program runs.
inline constexpr int64_t dynamic = -1;
inline constexpr int max_rank = 12;

/// Up to `max_rank` sizes, strides or axes, held without allocating.
class Dims {
 public:
  using value_type = int64_t;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const std::vector<int64_t>& values) : Dims(values.begin(), values.end()) {}
  template <std::input_iterator Iterator>
  Dims(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(static_cast<int64_t>(*first));
  }

  static Dims filled(int count, int64_t value) {
    Dims dims;
    for (int i = 0; i < count; ++i) dims.push_back(value);
    return dims;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t* begin() { return values_; }
  int64_t* end() { return values_ + size_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }
  int64_t& operator[](int64_t i) { return values_[i]; }
  int64_t operator[](int64_t i) const { return values_[i]; }
  int64_t& back() { return values_[size_ - 1]; }
  int64_t back() const { return values_[size_ - 1]; }

  void push_back(int64_t value) {
    if (size_ == max_rank)
      throw Error(Error::Kind::unsupported, "a tensor has at most " + std::to_string(max_rank) + " axes");
    values_[size_++] = value;
  }
  void insert(int position, int64_t value) {
    push_back(value);
    std::rotate(begin() + position, end() - 1, end());
  }
  void erase(int position) {
    std::copy(begin() + position + 1, end(), begin() + position);
    --size_;
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    if (a.size_ != b.size_) return false;
    for (int i = 0; i < a.size_; ++i)
      if (a.values_[i] != b.values_[i]) return false;
    return true;
  }

 private:
  int size_ = 0;
  int64_t values_[max_rank];  // Only the first size_ are set: clearing the rest would slow tiny calls.
};

/// The product of the sizes. Throws if one is negative or the product overflows.
KILN_API int64_t element_count(const Dims& shape);

/// The strides, in elements, of a dense tensor whose last axis is contiguous.
inline Dims row_major_strides(const Dims& shape) {
  Dims strides = shape;
  uint64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(std::max<int64_t>(shape[axis], 1));
  }
  return strides;
}

/// Such as "[?, 768]", where "?" is a dynamic size.
KILN_API std::string to_string(const Dims& shape);

}  // namespace kiln
