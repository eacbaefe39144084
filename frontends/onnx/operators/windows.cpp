// Convolution, pooling and resizing.
#include <algorithm>
#include <kiln/training.hpp>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

Dims spatial_axes(const Value& x) {
  if (x.rank() < 3) invalid("its input has shape {}; expected at least 3 axes", to_string(x.shape()));
  return axes_between(2, x.rank());
}

/// A list attribute with `per_axis` entries for each spatial axis. They are bounded, so sums of them can't overflow.
Dims spatial_list(const Node& node, std::string_view name, int64_t fallback, int per_axis = 1) {
  const int count = spatial_axes(node[0]).size() * per_axis;
  const Dims list = node.integers(name);
  if (list.empty()) return Dims::filled(count, fallback);
  if (list.size() != count || std::ranges::any_of(list, [](int64_t entry) { return entry < 0 || entry > INT32_MAX; }))
    invalid("{} is {}; expected {} entries from 0 to {}", name, to_string(list), count, INT32_MAX);
  return list;
}

Results convert_conv(const Node& node) {
  static_shape(node[1]);
  return conv(node[0], node[1], node.optional(2), window_of(node), node.positive("group", 1));
}

Results convert_conv_transpose(const Node& node) {
  const Value x = node[0];
  const Dims weights = static_shape(node.input(1, x.rank()));
  const Dims output_padding = spatial_list(node, "output_padding", 0);
  Window window = window_of(node);
  const Dims wanted = node.integers("output_shape");  // It may begin with the batch and the channels.
  if (!wanted.empty() || window.padding != Window::Padding::given) {
    const int count = output_padding.size();
    if (!wanted.empty() && wanted.size() != count && wanted.size() != x.rank())
      invalid("output_shape is {}; expected {} entries", to_string(wanted), count);
    window.pad_before = window.pad_after = Dims::filled(count, 0);
    for (int i = 0; i < count; ++i) {
      // With no output_shape, the output has stride times the input's size, which then cancels out.
      const __int128 size = wanted.empty() ? 1 : static_shape(x)[2 + i];
      const __int128 full =
          window.strides[i] * (size - 1) + output_padding[i] + (weights[2 + i] - __int128{1}) * window.dilations[i] + 1;
      const __int128 excess = full - (wanted.empty() ? window.strides[i] : wanted[wanted.size() - count + i]);
      if (excess < INT32_MIN || excess > INT32_MAX) invalid("the padding that its output's shape implies overflows");
      const auto total = static_cast<int64_t>(excess);
      window.pad_before[i] =
          std::max<int64_t>(window.padding == Window::Padding::same_upper ? total / 2 : total - total / 2, 0);
      window.pad_after[i] = total - window.pad_before[i];
    }
    window.padding = Window::Padding::given;
  }
  return conv_transpose(x, node[1], node.optional(2), window, node.positive("group", 1), output_padding);
}

Results convert_causal_conv(const Node& node) {
  const Value x = node.input(0, 3);
  const Dims weights = static_shape(node.input(1, 3));
  const Value history = integer(node.graph(), weights[2] - 1);
  const Value padded = node.optional(3) ? concat({node[3], x}, 2) : pad_axis(x, 2, history, integer(node.graph(), 0));
  const Value y = conv(padded, node[1], node.optional(2), {}, weights[0]);
  return {node.choice("activation", {"none", "silu", "swish"}) == 0 ? y : silu(y),
          slice_axis(padded, 2, size_at(x, 2), size_at(padded, 2))};
}

Dims kernel_of(const Node& node) {
  if (!node.has("kernel_shape")) invalid("attribute kernel_shape is required, but is left out");
  return spatial_list(node, "kernel_shape", 0);
}

Results convert_max_pool(const Node& node) {
  const Value x = node[0], y = max_pool(x, kernel_of(node), window_of(node), node.flag("ceil_mode"));
  if (!node.wants(1)) return y;
  // ONNX counts through the whole tensor, and with `storage_order` through each image from its first axis on.
  Value rest = max_pool_indices(x, kernel_of(node), window_of(node), node.flag("ceil_mode"));
  const auto size = [&](int64_t axis) { return reshape(slice(shape_of(x), {0}, {axis}, {axis + 1}), Dims()); };
  const Value images = arange(0, size(0) * size(1));
  Value index = unsqueeze(reshape(images, slice(shape_of(x), {0}, {0}, {2})), spatial_axes(x));
  const bool is_reversed = node.flag("storage_order");
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    index = index * size(axis);
    if (is_reversed) index = index + fmod(rest, size(axis)), rest = rest / size(axis);
  }
  return {y, is_reversed ? index : index + rest};
}

Results convert_average_pool(const Node& node) {
  return average_pool(node[0], kernel_of(node), window_of(node), node.flag("ceil_mode"),
                      node.flag("count_include_pad"));
}

Results convert_lp_pool(const Node& node) {
  if (node.flag("ceil_mode")) unsupported("ceil_mode is not supported");
  const int64_t p = node.positive("p", 2);
  const Dims kernel = kernel_of(node);
  const Value mean = average_pool(pow(abs(node[0]), p), kernel, window_of(node), false, true);
  return pow(mean * element_count(kernel), 1 / static_cast<double>(p));
}

Results convert_global_lp_pool(const Node& node) {
  const int64_t p = node.positive("p", 2);
  const Value sum = reduce_sum(pow(abs(widen(node[0])), p), spatial_axes(node[0]), true);
  return cast(pow(sum, 1 / static_cast<double>(p)), node[0].dtype());
}

Resampling::Mode mode_of(const Node& node) {
  return static_cast<Resampling::Mode>(node.choice("mode", {"nearest", "linear", "cubic"}));
}

/// Also Resize, in opset 10.
Results convert_upsample(const Node& node) {
  const Value scales = node.has("scales") ? floats(node.graph(), node.numbers("scales")) : node[1];
  return rescale(node[0], scales, {mode_of(node), Resampling::Coordinates::asymmetric, Resampling::Rounding::floor});
}

Results convert_resize(const Node& node) {
  if (node.opset() < 11) return convert_upsample(node);

  // The choices are in the order of Resampling's.
  const Resampling resampling{
      mode_of(node),
      static_cast<Resampling::Coordinates>(
          node.choice("coordinate_transformation_mode",
                      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"})),
      static_cast<Resampling::Rounding>(
          node.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
      node.flag("antialias"),
      node.flag("exclude_outside"),
      node.number("cubic_coeff_a", -0.75)};
  const Value x = node[0];
  const auto for_all_axes = [&](const Value& list, std::vector<Value> entries) {
    const Dims axes = node.integers("axes");
    if (axes.empty()) return list;
    if (static_shape(list) != Dims{axes.size()})
      invalid("its scales or sizes have shape {}; expected [{}]", to_string(list.shape()), axes.size());
    for (int i = 0; i < axes.size(); ++i) entries[from_front(axes[i], x.rank())] = entry_at(list, i);
    return list_of(node.graph(), entries);
  };
  if (node.optional(3) && node[3].shape() != Dims{0}) {
    node.choice("keep_aspect_ratio_policy", {"stretch"});
    return resize(x, for_all_axes(node.sizes(3), sizes_of(x)), resampling);
  }
  static_shape(node[2]);
  return rescale(x, for_all_axes(node[2], std::vector(x.rank(), node.graph().scalar(1))), resampling);
}

}  // namespace

Window window_of(const Node& node) {
  Window window{spatial_list(node, "strides", 1), spatial_list(node, "dilations", 1)};
  // Some exporters write an empty string for NOTSET.
  const int mode = node.choice("auto_pad", {"NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"});
  if (mode < 2) {
    const Dims pads = spatial_list(node, "pads", 0, 2);
    window.pad_before = Dims(pads.begin(), pads.begin() + pads.size() / 2);
    window.pad_after = Dims(pads.begin() + pads.size() / 2, pads.end());
  } else if (mode > 2) {
    window.padding = mode == 3 ? Window::Padding::same_upper : Window::Padding::same_lower;
  }
  return window;
}

Converters window_converters() {
  return {
      {"AveragePool", convert_average_pool},
      {"CausalConvWithState", convert_causal_conv},
      {"Conv", convert_conv},
      {"ConvTranspose", convert_conv_transpose},
      {"GlobalAveragePool",
       [](const Node& node) -> Results { return reduce_mean(node[0], spatial_axes(node[0]), true); }},
      {"GlobalLpPool", convert_global_lp_pool},
      {"GlobalMaxPool", [](const Node& node) -> Results { return reduce_max(node[0], spatial_axes(node[0]), true); }},
      {"LpPool", convert_lp_pool},
      {"MaxPool", convert_max_pool},
      {"Resize", convert_resize},
      {"Upsample", convert_upsample},
  };
}

}  // namespace kiln::onnx
