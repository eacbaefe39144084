// Arithmetic on shapes and strides.
#pragma once

#include <kiln/dims.hpp>
#include <optional>

namespace kiln {

/// Bit i stands for axis i.
using AxisSet = uint32_t;
constexpr bool has_axis(AxisSet set, int64_t axis) { return (set >> axis & 1) != 0; }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0); }
constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

struct Range {
  int64_t first = 0, end = 0;
  int64_t size() const { return end - first; }
  friend bool operator==(const Range&, const Range&) = default;
};

/// Part `index` of `count` nearly equal parts of 0 to `total`.
inline Range part_of(int64_t total, int64_t count, int64_t index) {
  return {total * index / count, total * (index + 1) / count};
}

/// Sums and products of sizes, which throw on overflow.
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_multiply(int64_t a, int64_t b);

/// Counts a negative axis from the end, and throws if it is out of range.
int resolve_axis(int64_t axis, int rank);
AxisSet resolve_axes(const Dims& axes, int rank);
constexpr AxisSet axes_between(int first, int end) { return (1U << end) - (1U << first); }

bool is_static(const Dims& shape);
/// Whether two sizes could be equal once both are known.
constexpr bool may_equal(int64_t a, int64_t b) { return a == b || a == dynamic || b == dynamic; }

Dims subrange(const Dims& dims, int first, int end);
Dims joined(Dims first, const Dims& second);
Dims permuted(const Dims& dims, const Dims& order);
Dims inverse_order(const Dims& order);
Dims identity_order(int rank);
Dims channels_last_order(int rank);
/// `dims` with `value` on each of the axes, and without them.
Dims replaced(Dims dims, AxisSet axes, int64_t value);
Dims without(const Dims& dims, AxisSet axes);

/// NumPy's rule. Sizes may be dynamic.
Dims broadcast_shapes(const Dims& a, const Dims& b);
/// Whether `shape` may broadcast to `wider_shape` and leave that as it is.
bool broadcasts_to(const Dims& shape, const Dims& wider_shape);
Dims broadcast_strides(const Dims& shape, const Dims& strides, const Dims& wider_shape);

/// The axes from the outermost in memory to the innermost. Those of size 1 or stride 0 keep their places.
Dims memory_order(const Dims& shape, const Dims& strides);
Dims dense_strides(const Dims& shape, const Dims& order);
/// Whether the elements fill a block of memory, in any order of axes.
bool is_dense(const Dims& shape, const Dims& strides);
/// The strides that show the same elements, in row-major order, under another shape, if there are any.
std::optional<Dims> reshaped_strides(const Dims& shape, const Dims& strides, const Dims& new_shape);

/// The offsets that a tensor's elements lie between. It has some.
Range reach_of(const Dims& shape, const Dims& strides);

/// Steps to the next index in row-major order. Returns false after the last.
inline bool next_index(Dims& index, const Dims& shape) {
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

inline Dims index_at(int64_t position, const Dims& shape) {
  Dims index = shape;
  for (int axis = shape.size() - 1; axis > 0; --axis) {
    index[axis] = position % shape[axis];
    position /= shape[axis];
  }
  if (!shape.empty()) index[0] = position;
  return index;
}

/// Strides past the index's length are ignored.
inline int64_t offset_of(const Dims& index, const Dims& strides) {
  int64_t offset = 0;
  for (int axis = 0; axis < index.size(); ++axis) offset += index[axis] * strides[axis];
  return offset;
}

}  // namespace kiln
