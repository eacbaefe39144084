#include "shapes.hpp"

#include <algorithm>

#include "node.hpp"

namespace kiln::onnx {

int from_front(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) invalid("axis {} is out of range for a tensor with {} axes", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Dims axes_between(int first, int last) {
  Dims axes;
  for (int axis = first; axis < last; ++axis) axes.push_back(axis);
  return axes;
}

bool is_static(const Dims& shape) { return std::ranges::count(shape, dynamic) == 0; }

Dims static_shape(const Value& x) {
  if (!is_static(x.shape())) throw NotKnownYet{};
  return x.shape();
}

Value integer(Graph graph, int64_t value) { return graph.constant(view(&value, {})); }

Value integers(Graph graph, const std::vector<int64_t>& values) {
  return graph.constant(view(values.data(), {std::ssize(values)}));
}

Value floats(Graph graph, const std::vector<float>& values) {
  return graph.constant(view(values.data(), {std::ssize(values)}));
}

Value size_at(const Value& x, int axis) {
  axis = from_front(axis, x.rank());
  const int64_t size = x.shape()[axis];
  return size == dynamic ? entry_at(shape_of(x), axis) : integer(x.graph(), size);
}

std::vector<Value> sizes_of(const Value& x) {
  std::vector<Value> sizes(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) sizes[axis] = size_at(x, axis);
  return sizes;
}

Value product(const Graph& graph, std::span<const Value> sizes) {
  if (sizes.empty()) return integer(graph, 1);
  Value result = sizes[0];
  for (const Value& size : sizes.subspan(1)) result = result * size;
  return result;
}

Value list_of(const Graph& graph, const std::vector<Value>& entries) {
  if (entries.empty()) return integers(graph, {});
  std::vector<Value> parts = entries;
  for (Value& part : parts) part = unsqueeze(part, {0});
  return concat(parts, 0);
}

Value entry_at(const Value& list, int64_t position) { return gather(list, integer(list.graph(), position)); }

Value reshape_to(const Value& x, const std::vector<Value>& sizes) { return reshape(x, list_of(x.graph(), sizes)); }

Value flatten_at(const Value& x, int axis) {
  const std::vector<Value> sizes = sizes_of(x);
  return reshape_to(
      x, {product(x.graph(), std::span(sizes).first(axis)), product(x.graph(), std::span(sizes).subspan(axis))});
}

Value slice_axis(const Value& x, int axis, const Value& start, const Value& end) {
  return slice(x, {axis}, unsqueeze(start, {0}), unsqueeze(end, {0}));
}

Value pad_axis(const Value& x, int axis, const Value& before, const Value& after, const Operand& fill) {
  const auto amounts = [&](const Value& amount) {
    std::vector<Value> entries(x.rank(), integer(x.graph(), 0));
    entries[from_front(axis, x.rank())] = amount;
    return list_of(x.graph(), entries);
  };
  return pad(x, amounts(before), amounts(after), PadMode::constant, fill);
}

Value along(const Value& list, int axis, int rank) {
  return unsqueeze(list, axes_between(1, rank - from_front(axis, rank)));
}

Value positions(const Value& x, int axis) { return along(arange(0, size_at(x, axis)), axis, x.rank()); }

Value repeat_each(const Value& x, int axis, const Operand& times, const Value& size) {
  return gather(x, arange(0, size) / times, axis);
}

Value widen(const Value& x) { return cast(x, is_float(x.dtype()) && x.dtype() != f64 ? f32 : f64); }

}  // namespace kiln::onnx
