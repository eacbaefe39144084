#include "base/shapes.hpp"

#include <cstdlib>

#include "base/errors.hpp"

namespace kiln {

int64_t element_count(const Dims& shape) {
  // Sizes of 0 are skipped so that strides can't overflow either, and the limit leaves room to count bytes.
  constexpr int64_t limit = int64_t{1} << 56;
  int64_t count = 1;
  bool empty = false;
  for (int64_t size : shape) {
    require(size >= 0, "shape {} has a negative or unknown size", shape);
    empty |= size == 0;
    require(!__builtin_mul_overflow(count, size ? size : 1, &count) && count <= limit, "shape {} has too many elements",
            shape);
  }
  return empty ? 0 : count;
}

std::string to_string(const Dims& shape) {
  std::string list;
  for (int64_t size : shape) list += (list.empty() ? "" : ", ") + (size == dynamic ? "?" : std::to_string(size));
  return "[" + list + "]";
}

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  require(!__builtin_add_overflow(a, b, &sum), "the size {} + {} overflows", a, b);
  return sum;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), "the size {} * {} overflows", a, b);
  return product;
}

int resolve_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

AxisSet resolve_axes(const Dims& axes, int rank) {
  AxisSet set = 0;
  for (int64_t given : axes) {
    const int axis = resolve_axis(given, rank);
    require(!has_axis(set, axis), "axis {} is listed twice", given);
    set |= 1U << axis;
  }
  return set;
}

bool is_static(const Dims& shape) { return std::ranges::find(shape, dynamic) == shape.end(); }

Dims subrange(const Dims& dims, int first, int end) { return {dims.begin() + first, dims.begin() + end}; }

Dims joined(Dims first, const Dims& second) {
  for (int64_t value : second) first.push_back(value);
  return first;
}

Dims permuted(const Dims& dims, const Dims& order) {
  Dims result;
  for (int64_t axis : order) result.push_back(dims[axis]);
  return result;
}

Dims inverse_order(const Dims& order) {
  Dims inverse = order;
  for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  return inverse;
}

Dims identity_order(int rank) {
  Dims order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  return order;
}

Dims channels_last_order(int rank) {
  Dims order = identity_order(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Dims replaced(Dims dims, AxisSet axes, int64_t value) {
  for (int axis = 0; axis < dims.size(); ++axis)
    if (has_axis(axes, axis)) dims[axis] = value;
  return dims;
}

Dims without(const Dims& dims, AxisSet axes) {
  Dims rest;
  for (int axis = 0; axis < dims.size(); ++axis)
    if (!has_axis(axes, axis)) rest.push_back(dims[axis]);
  return rest;
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  Dims result = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  for (int i = 0; i < shorter.size(); ++i) {
    int64_t& size = result[result.size() - shorter.size() + i];
    if (shorter[i] == 1) continue;
    require(size == 1 || may_equal(size, shorter[i]), "shapes {} and {} do not broadcast", a, b);
    if (size == 1 || size == dynamic) size = shorter[i];
  }
  return result;
}

bool broadcasts_to(const Dims& shape, const Dims& wider_shape) {
  const int added = wider_shape.size() - shape.size();
  for (int axis = 0; axis < shape.size() && added >= 0; ++axis)
    if (shape[axis] != 1 && !may_equal(shape[axis], wider_shape[axis + added])) return false;
  return added >= 0;
}

Dims broadcast_strides(const Dims& shape, const Dims& strides, const Dims& wider_shape) {
  Dims result = Dims::filled(wider_shape.size() - shape.size(), 0);
  for (int axis = 0; axis < shape.size(); ++axis) result.push_back(shape[axis] == 1 ? 0 : strides[axis]);
  return result;
}

Dims memory_order(const Dims& shape, const Dims& strides) {
  Dims order = identity_order(shape.size());
  const auto moves = [&](int axis) { return shape[axis] > 1 && strides[axis] != 0; };
  for (int outer = 0; outer < order.size(); ++outer)
    for (int inner = outer + 1; inner < order.size() && moves(outer); ++inner)
      if (moves(inner) && std::abs(strides[order[inner]]) > std::abs(strides[order[outer]]))
        std::swap(order[inner], order[outer]);
  return order;
}

Dims dense_strides(const Dims& shape, const Dims& order) {
  return permuted(row_major_strides(permuted(shape, order)), inverse_order(order));
}

Range reach_of(const Dims& shape, const Dims& strides) {
  Range reach{0, 1};
  for (int axis = 0; axis < shape.size(); ++axis)
    (strides[axis] < 0 ? reach.first : reach.end) += strides[axis] * (shape[axis] - 1);
  return reach;
}

bool is_dense(const Dims& shape, const Dims& strides) {
  const Dims dense = dense_strides(shape, memory_order(shape, strides));
  for (int axis = 0; axis < shape.size(); ++axis)
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
  return true;
}

std::optional<Dims> reshaped_strides(const Dims& shape, const Dims& strides, const Dims& new_shape) {
  Dims result = Dims::filled(new_shape.size(), 0);
  if (std::ranges::find(shape, 0) != shape.end()) return result;
  // From the inside out, each new axis takes its size from a run of old axes that continue one another.
  int old_axis = shape.size() - 1;
  int64_t run = 1, stride = 0;
  for (int axis = new_shape.size() - 1; axis >= 0; --axis) {
    if (new_shape[axis] == 1) continue;
    for (; run % new_shape[axis] != 0; --old_axis) {
      if (shape[old_axis] == 1) continue;
      if (run == 1) stride = strides[old_axis];
      if (strides[old_axis] != stride * run) return std::nullopt;
      run *= shape[old_axis];
    }
    result[axis] = stride;
    stride *= new_shape[axis];
    run /= new_shape[axis];
  }
  return result;
}

}  // namespace kiln
