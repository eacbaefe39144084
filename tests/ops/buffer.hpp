// Memory that catches a kernel which strays from its tensor.
#pragma once

#include <memory>
#include <span>

#include "array.hpp"

namespace kiln::test {

/// A tensor that touches one of two guard pages. Its gaps, and its elements until they are written, hold poison.
class Buffer {
 public:
  Buffer(Random& random, DType dtype, const Dims& shape, const Dims& strides);
  /// With random strides: dense, channels-last, permuted, padded, stepped or reversed.
  Buffer(Random& random, DType dtype, const Dims& shape);
  /// A read-only copy, with random strides unless they are given. An axis that repeats one value may get stride 0.
  static Buffer input(Random& random, const Array& array, const Dims& strides = {});

  const View& view() const { return view_; }
  std::span<unsigned char> pages() const { return pages_; }
  void write(const Array& array) const;
  Array read() const;
  /// Whether each byte outside the elements is still poison, and no float element is.
  bool is_written_exactly() const;

 private:
  unsigned char* address(const Dims& index) const;
  /// NaN around a float input, so that reading it shows. An output gets other bytes, since NaN may be its result.
  unsigned char poison() const { return !is_float(view_.dtype) ? 0xa5 : is_input_ ? 0xff : 0xfe; }

  std::shared_ptr<void> mapping_;
  std::span<unsigned char> pages_;
  View view_;
  bool is_input_ = false;
};

Dims channels_last_strides(const Dims& shape);

}  // namespace kiln::test
