// Operators that sort, or whose shapes depend on their input's elements.
#include <kiln/selection.hpp>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

Results convert_top_k(const Node& node) {
  const Sorted top = top_k(node[0], node.opset() < 10 ? Operand(node.integer("k")) : node[1],
                           node.axis(node[0].rank(), -1), node.flag("largest", true));
  return {top.values, top.indices};
}

/// With no axis, an operator works on the flattened input.
std::pair<Value, int> input_and_axis(const Node& node) {
  if (node.has("axis")) return {node[0], node.axis(node[0].rank())};
  return {reshape_to(node[0], {product(node.graph(), sizes_of(node[0]))}), 0};
}

Results convert_compress(const Node& node) {
  const auto [x, axis] = input_and_axis(node);
  return gather(x, squeeze(nonzero(node.input(1, 1)), {1}), axis);
}

Results convert_unique(const Node& node) {
  const auto [x, axis] = input_and_axis(node);
  const Unique found = unique(x, axis, node.flag("sorted", true));
  return {found.values, found.indices, found.inverse, found.counts};
}

Results convert_non_max_suppression(const Node& node) {
  Value boxes = node.input(0, 3);
  if (node.flag("center_point_box")) {
    const Value centres = slice(boxes, {2}, {0}, {2}), halves = slice(boxes, {2}, {2}, {4}) / 2;
    boxes = concat({centres - halves, centres + halves}, 2);
  }
  const auto or_zero = [&](int input) { return node.optional(input) ? Operand(node[input]) : Operand(0); };
  return non_max_suppression(boxes, node[1], or_zero(2), or_zero(3),
                             node.optional(4) ? std::optional<Operand>(node[4]) : std::nullopt);
}

Results convert_non_zero(const Node& node) {
  constexpr int64_t coordinates = -1;  // Exporters ask again for each use of a mask.
  return node.remembered(node[0], coordinates, [&] { return transpose(nonzero(node[0])); });
}

}  // namespace

Converters selection_converters() {
  return {{"Compress", convert_compress},
          {"NonMaxSuppression", convert_non_max_suppression},
          {"NonZero", convert_non_zero},
          {"TopK", convert_top_k},
          {"Unique", convert_unique}};
}

}  // namespace kiln::onnx
