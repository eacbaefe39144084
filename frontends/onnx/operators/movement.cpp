// Operators that rearrange or choose elements.
#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

Results convert_flatten(const Node& node) {
  const Value x = node[0];
  const int axis = node.integer("axis", 1) == x.rank() ? x.rank() : node.axis(x.rank(), 1);
  return flatten_at(x, axis);
}

Results convert_squeeze(const Node& node) {
  Dims axes = node.known_integers("axes", 1);
  if (axes.empty()) {
    const Dims shape = static_shape(node[0]);
    for (int axis = 0; axis < shape.size(); ++axis)
      if (shape[axis] == 1) axes.push_back(axis);
  }
  return axes.empty() ? node[0] : squeeze(node[0], axes);
}

Results convert_slice(const Node& node) {
  const bool is_old = node.opset() < 10;
  const Value starts = is_old ? integers(node.graph(), node.integers("starts")) : node.sizes(1);
  const Value ends = is_old ? integers(node.graph(), node.integers("ends")) : node.sizes(2);
  Dims axes = node.known_integers("axes", 3);
  if (axes.empty()) axes = axes_between(0, static_cast<int>(std::min<int64_t>(starts.shape()[0], max_rank)));
  return slice(node[0], axes, starts, ends, node.optional(4) ? Sizes(node.sizes(4)) : Sizes());
}

Results convert_split(const Node& node) {
  const Value x = node[0];
  const int axis = node.axis(x.rank(), 0);
  const int count = node.output_count();
  if (count == 0 || node.integer("num_outputs", count) != count)
    invalid("num_outputs is {}, and it has {} outputs", node.integer("num_outputs", count), count);
  const Value lengths = node.optional(1) ? node.sizes(1) : integers(node.graph(), node.integers("split"));
  const int64_t given = lengths.shape()[0];
  if (given != 0 && given != count) invalid("split has {} entries; expected {}, one for each output", given, count);
  const Value even_length = (size_at(x, axis) + (count - 1)) / count;
  Results parts;
  Value start = integer(node.graph(), 0);
  for (int part = 0; part < count; ++part) {
    const Value end = start + (given != 0 ? entry_at(lengths, part) : even_length);
    parts.push_back(slice_axis(x, axis, start, end));
    start = end;
  }
  const int64_t size = x.shape()[axis];
  if (const auto total = start.constant(); given != 0 && total && size != dynamic && *total->data<int64_t>() != size)
    invalid("split adds up to {}; expected {}, the size of axis {}", *total->data<int64_t>(), size, axis);
  return parts;
}

Results convert_tile(const Node& node) {
  Value x = node[0];
  const Value repeats = node.sizes(1);
  if (repeats.shape()[0] != x.rank()) invalid("repeats has {} entries; expected {}", repeats.shape()[0], x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Value times = entry_at(repeats, axis);
    if (const auto known = times.constant(); known && *known->data<int64_t>() == 1) continue;
    std::vector<Value> sizes = sizes_of(x);
    std::vector<Value> repeated = sizes;
    repeated.insert(repeated.begin() + axis, times);
    sizes[axis] = sizes[axis] * times;
    x = reshape_to(expand(unsqueeze(x, {axis}), list_of(node.graph(), repeated)), sizes);
  }
  return x;
}

Results convert_pad(const Node& node) {
  const Value x = node[0];
  const Value pads = node.opset() < 11 ? integers(node.graph(), node.integers("pads")) : node.sizes(1);
  const Dims axes = node.optional(3) ? Dims(node.known_integers(3)) : axes_between(0, x.rank());
  if (pads.shape()[0] != 2 * int64_t{axes.size()})
    invalid("pads has {} entries; expected {}", pads.shape()[0], 2 * axes.size());
  std::vector<Value> before(x.rank(), integer(node.graph(), 0));
  std::vector<Value> after = before;
  for (int i = 0; i < axes.size(); ++i) {
    const int axis = from_front(axes[i], x.rank());
    before[axis] = entry_at(pads, i);
    after[axis] = entry_at(pads, axes.size() + i);
  }
  const auto mode = static_cast<PadMode>(node.choice("mode", {"constant", "reflect", "edge", "wrap"}));
  const Operand fill = node.optional(2) ? Operand(node.scalar(2)) : Operand(node.number("value", 0));
  return pad(x, list_of(node.graph(), before), list_of(node.graph(), after), mode, fill);
}

Results convert_center_crop_pad(const Node& node) {
  Value x = node[0];
  const Dims axes = node.has("axes") ? Dims(node.integers("axes")) : axes_between(0, x.rank());
  const Value shape = node.sizes(1);
  if (shape.shape()[0] != axes.size()) invalid("shape has {} entries; expected {}", shape.shape()[0], axes.size());
  for (int i = 0; i < axes.size(); ++i) {
    const int axis = from_front(axes[i], x.rank());
    const Value growth = entry_at(shape, i) - size_at(x, axis);
    x = pad_axis(x, axis, growth / 2, growth - growth / 2);
  }
  return x;
}

Results convert_depth_to_space(const Node& node) {
  const Value x = node.input(0, 4);
  const std::vector<Value> sizes = sizes_of(x);
  const Value block = integer(node.graph(), node.positive("blocksize"));
  const Value channels = sizes[1] / (block * block);
  const Value blocks =
      node.choice("mode", {"DCR", "CRD"}) == 0
          ? transpose(reshape_to(x, {sizes[0], block, block, channels, sizes[2], sizes[3]}), {0, 3, 4, 1, 5, 2})
          : transpose(reshape_to(x, {sizes[0], channels, block, block, sizes[2], sizes[3]}), {0, 1, 4, 2, 5, 3});
  return reshape_to(blocks, {sizes[0], channels, sizes[2] * block, sizes[3] * block});
}

Results convert_space_to_depth(const Node& node) {
  const Value x = node.input(0, 4);
  const std::vector<Value> sizes = sizes_of(x);
  const Value block = integer(node.graph(), node.positive("blocksize"));
  const Value height = sizes[2] / block;
  const Value width = sizes[3] / block;
  const Value blocks = reshape_to(x, {sizes[0], sizes[1], height, block, width, block});
  return reshape_to(transpose(blocks, {0, 3, 5, 1, 2, 4}), {sizes[0], sizes[1] * block * block, height, width});
}

Results convert_trilu(const Node& node) {
  const Value x = node[0];
  const Value diagonal = positions(x, -1) - positions(x, -2);
  const Operand k = node.optional(1) ? Operand(node.scalar(1)) : Operand(0);
  return where(node.flag("upper", true) ? greater_equal(diagonal, k) : less_equal(diagonal, k), x, 0);
}

Results convert_reverse_sequence(const Node& node) {
  const Value x = node[0];
  const int time_axis = from_front(node.integer("time_axis", 0), x.rank());
  const Value length = along(node.input(1, 1), from_front(node.integer("batch_axis", 1), x.rank()), x.rank());
  const Value time = positions(x, time_axis);
  return gather_elements(x, expand(where(less(time, length), length - 1 - time, time), shape_of(x)), time_axis);
}

/// Each position of the cache looks up the update that lands on it, if one does.
Results convert_tensor_scatter(const Node& node) {
  const Value cache = node[0];
  const Value update = node.input(1, cache.rank());
  const int axis = node.axis(cache.rank(), -2);
  Value source = positions(cache, axis);
  if (node.optional(2)) source = source - along(node.input(2, 1), 0, cache.rank());
  if (node.choice("mode", {"linear", "circular"}) == 1) source = remainder(source, size_at(cache, axis));
  const Value is_updated = bitwise_and(greater_equal(source, 0), less(source, size_at(update, axis)));
  const Value indices = expand(where(is_updated, source, 0), shape_of(cache));
  return where(is_updated, gather_elements(update, indices, axis), cache);
}

ScatterMode scatter_mode(const Node& node) {
  return static_cast<ScatterMode>(node.choice("reduction", {"none", "add", "mul", "max", "min"}));
}

Results convert_scatter_elements(const Node& node) {
  return scatter_elements(node[0], node[1], node[2], node.axis(node[0].rank(), 0), scatter_mode(node));
}

Results convert_scatter_nd(const Node& node) {
  if (node[1].rank() > 0 && node[1].shape().back() == dynamic) static_shape(node[1]);
  return scatter_nd(node[0], node[1], node[2], scatter_mode(node));
}

}  // namespace

Converters movement_converters() {
  return {
      {"CenterCropPad", convert_center_crop_pad},
      {"Concat", [](const Node& node) -> Results { return concat(node.inputs(), node.axis(node[0].rank())); }},
      {"DepthToSpace", convert_depth_to_space},
      {"Expand", [](const Node& node) -> Results { return expand(node[0], node.sizes(1)); }},
      {"Flatten", convert_flatten},
      {"Gather", [](const Node& node) -> Results { return gather(node[0], node[1], node.axis(node[0].rank(), 0)); }},
      {"GatherElements",
       [](const Node& node) -> Results { return gather_elements(node[0], node[1], node.axis(node[0].rank(), 0)); }},
      {"GatherND",
       [](const Node& node) -> Results {
         if (node[1].rank() > 0 && node[1].shape().back() == dynamic) static_shape(node[1]);
         return gather_nd(node[0], node[1], from_front(node.integer("batch_dims", 0), node[0].rank()));
       }},
      {"Identity", [](const Node& node) -> Results { return node[0]; }},
      {"Pad", convert_pad},
      {"Reshape", [](const Node& node) -> Results { return reshape(node[0], node.sizes(1), !node.flag("allowzero")); }},
      {"ReverseSequence", convert_reverse_sequence},
      {"Slice", convert_slice},
      {"SpaceToDepth", convert_space_to_depth},
      {"Split", convert_split},
      {"Squeeze", convert_squeeze},
      {"Scatter", convert_scatter_elements},
      {"ScatterElements", convert_scatter_elements},
      {"ScatterND", convert_scatter_nd},
      {"TensorScatter", convert_tensor_scatter},
      {"Tile", convert_tile},
      {"Transpose", [](const Node& node) -> Results { return transpose(node[0], node.integers("perm")); }},
      {"Trilu", convert_trilu},
      {"Unsqueeze", [](const Node& node) -> Results { return unsqueeze(node[0], node.known_integers("axes", 1)); }},
  };
}

}  // namespace kiln::onnx
