#include "ports.hpp"

#include <cmath>
#include <kiln/quantization.hpp>

#include "formulas.hpp"

namespace kiln::dnnl {
namespace {

/// A layout with each axis cut into its outer part and its blocks.
struct Pieces {
  explicit Pieces(const Layout& layout) : order(layout.order()) {
    // Blocked axes go last, so that a copy between this and the whole axes keeps long runs of memory together.
    for (int64_t axis : layout.block_axes)
      std::stable_partition(order.begin(), order.end(), [&](int64_t other) { return other != axis; });
    for (int64_t axis : order) {
      const int64_t block = layout.block(static_cast<int>(axis));
      shape.push_back(layout.padded[axis] / block);
      strides.push_back(layout.strides[axis]);
      for (int i = 0; i < layout.block_axes.size(); ++i) {
        if (layout.block_axes[i] != axis) continue;
        shape.push_back(layout.block_sizes[i]);
        strides.push_back(element_count(part_of(layout.block_sizes, i + 1)));
      }
    }
  }

  /// The pieces from the outermost in memory to the innermost.
  Dims memory_order() const {
    Dims axes = row_major(shape.size());
    std::ranges::stable_sort(axes, std::greater(), [&](int64_t axis) { return strides[axis]; });
    return axes;
  }

  Dims order;  ///< Of the layout's own axes.
  Dims shape, strides;
};

bool is_plain(const Layout& layout) { return layout.block_axes.empty() && bits_of(layout.type) >= 8; }

/// Two elements to a byte: Kiln sees those bytes.
View view_of_nibbles(const Layout& layout) {
  support(layout.is_dense() && layout.offset % 2 == 0, "{} with gaps between its elements", layout.type);
  return view(nullptr, u8, {layout.element_bytes()});
}

/// e8m0 holds an exponent, with a bias of 127, or NaN.
Value powers_of_two(Graph graph) {
  const Tensor table(f32, {256});
  for (int code = 0; code < 256; ++code) table.data<float>()[code] = code == 255 ? NAN : std::ldexp(1.0F, code - 127);
  return graph.constant(table);
}

Value exponent_of(const Value& x) {
  const Value guess = clip(cast(round(log(widened(x)) / std::log(2.0)), s32) + 127, 0, 254);
  const Value is_above = greater(gather(powers_of_two(x.graph()), guess), widened(x));
  return where(is_nan(x), 255, maximum(guess - cast(is_above, s32), 0));
}

}  // namespace

Value power_below(const Value& x) { return gather(powers_of_two(x.graph()), exponent_of(x)); }

DType dtype_of(dnnl_data_type_t type) {
  constexpr std::pair<dnnl_data_type_t, DType> types[] = {
      {dnnl_f32, f32},        {dnnl_bf16, bf16},      {dnnl_f16, f16}, {dnnl_s8, s8},           {dnnl_u8, u8},
      {dnnl_s32, s32},        {dnnl_f64, f64},        {dnnl_s64, s64}, {dnnl_boolean, boolean}, {dnnl_f8_e4m3, f8e4m3},
      {dnnl_f8_e5m2, f8e5m2}, {dnnl_f4_e2m1, f4e2m1}, {dnnl_s4, s4},   {dnnl_u4, u4},           {dnnl_e8m0, u8}};
  const auto* found = std::ranges::find(types, type, &std::pair<dnnl_data_type_t, DType>::first);
  support(found != std::end(types), "the data type {}", type);
  return found->second;
}

Value Ports::read(const Layout& layout) {
  const DType type = dtype_of(layout.type);
  const auto declare = [&](const View& view) {
    inputs.push_back(view);
    return graph.input(std::to_string(inputs.size()), view.dtype, view.shape);
  };
  Value value;
  if (is_plain(layout)) {
    value = declare({nullptr, type, layout.dims, layout.strides});
  } else {
    const Pieces pieces(layout);
    if (bits_of(layout.type) < 8) {
      value = slice(unpack(declare(view_of_nibbles(layout)), type), {0}, {0}, {element_count(pieces.shape)});
      value = transpose(reshape(value, permuted(pieces.shape, pieces.memory_order())), inverse(pieces.memory_order()));
    } else {
      value = declare({nullptr, type, pieces.shape, pieces.strides});
    }
    value = transpose(reshape(value, permuted(layout.padded, pieces.order)), inverse(pieces.order));
    if (layout.padded != layout.dims)
      value = slice(value, row_major(layout.rank()), Dims::filled(layout.rank(), 0), layout.dims);
  }
  return layout.type == dnnl_e8m0 ? gather(powers_of_two(graph), cast(value, s32)) : value;
}

void Ports::write(const Layout& layout, const Value& value) {
  require(value.shape() == layout.dims, "a result is {}, but its descriptor says {}", value.shape(), layout.dims);
  const DType type = dtype_of(layout.type);
  Value result = converted(layout.type == dnnl_e8m0 ? exponent_of(value) : value, type);
  View place{nullptr, type, layout.dims, layout.strides};
  if (!is_plain(layout)) {
    const Pieces pieces(layout);
    const auto padded = [&](const Value& x, const Dims& shape) {
      Dims extra = shape;
      for (int axis = 0; axis < shape.size(); ++axis) extra[axis] -= x.shape()[axis];
      return x.shape() == shape ? x : pad(x, Dims::filled(shape.size(), 0), extra);
    };
    result = reshape(transpose(padded(result, layout.padded), pieces.order), pieces.shape);
    place = {nullptr, type, pieces.shape, pieces.strides};
    if (bits_of(layout.type) < 8) {
      place = view_of_nibbles(layout);
      result = reshape(transpose(result, pieces.memory_order()), {element_count(pieces.shape)});
      result = pack(padded(result, {2 * place.shape[0]}));
    }
  }
  graph.output(result);
  outputs.push_back(place);
}

}  // namespace kiln::dnnl
