// Arithmetic on sizes that may be dynamic. A size is an s64 value of rank 0; the graph folds those that are static.
#pragma once

#include <kiln/ops.hpp>
#include <span>
#include <vector>

namespace kiln::onnx {

/// Checks an axis, and counts it from the front.
int from_front(int64_t axis, int rank);
/// The axes first, first + 1 and so on, short of `last`.
Dims axes_between(int first, int last);

bool is_static(const Dims& shape);
/// Has the model specialized, if that is what it takes to know x's shape.
Dims static_shape(const Value& x);

Value integer(Graph graph, int64_t value);
Value integers(Graph graph, const std::vector<int64_t>& values);
Value floats(Graph graph, const std::vector<float>& values);
Value size_at(const Value& x, int axis);
std::vector<Value> sizes_of(const Value& x);
Value product(const Graph& graph, std::span<const Value> sizes);
/// Joins values of rank 0 into a list.
Value list_of(const Graph& graph, const std::vector<Value>& entries);
/// One entry of a list, as rank 0.
Value entry_at(const Value& list, int64_t position);

Value reshape_to(const Value& x, const std::vector<Value>& sizes);
/// A matrix whose rows are the axes before `axis`, and whose columns are the rest.
Value flatten_at(const Value& x, int axis);
/// The positions from `start` up to `end` on one axis.
Value slice_axis(const Value& x, int axis, const Value& start, const Value& end);
/// Adds `before` and `after` positions of `fill` on one axis, or crops if they are negative.
Value pad_axis(const Value& x, int axis, const Value& before, const Value& after, const Operand& fill = 0);
/// Shapes a list so that it broadcasts along one of `rank` axes.
Value along(const Value& list, int axis, int rank);
/// Each element's position on an axis of x, shaped to broadcast against x.
Value positions(const Value& x, int axis);
/// Stretches an axis to `size` by repeating each position `times` times.
Value repeat_each(const Value& x, int axis, const Operand& times, const Value& size);

/// x in a float type fit for intermediate results: f32 for 16-bit floats, and f64 for integers.
Value widen(const Value& x);

}  // namespace kiln::onnx
