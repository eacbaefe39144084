#include "ops/window.hpp"

namespace kiln::ops {

Window completed(Window window, const Dims& kernel) {
  if (kernel.empty() || kernel.size() > 3)
    unsupported("the kernel {} has {} axes; 1 to 3 are supported", kernel, kernel.size());
  const auto complete = [&](Dims& list, std::string_view name, int64_t usual, int64_t least) {
    if (list.empty()) list = Dims::filled(kernel.size(), usual);
    require(list.size() == kernel.size(), "{} has {} entries, expected {}", name, list.size(), kernel.size());
    for (int64_t value : list)
      require(value >= least && value <= INT32_MAX, "{} holds {}, expected {} to {}", name, value, least, INT32_MAX);
  };
  Dims sizes = kernel;
  complete(sizes, "the kernel", 1, 1);
  complete(window.strides, "strides", 1, 1);
  complete(window.dilations, "dilations", 1, 1);
  complete(window.pad_before, "pad_before", 0, -INT32_MAX);
  complete(window.pad_after, "pad_after", 0, -INT32_MAX);
  return window;
}

Placement place(const Window& window, const Dims& kernel, const Dims& image, bool ceil_mode, bool may_be_empty) {
  require(image.size() == kernel.size() + 2, "x has shape {}, expected rank {} for the kernel {}", image,
          kernel.size() + 2, kernel);
  Placement placement{{kernel, window.strides, window.dilations, window.pad_before}, window.pad_after};
  for (int axis = 0; axis < kernel.size(); ++axis) {
    const int64_t size = image[axis + 2], stride = window.strides[axis],
                  reach = (kernel[axis] - 1) * window.dilations[axis] + 1;
    int64_t &before = placement.geometry.pad_before[axis], &after = placement.pad_after[axis];
    if (size == dynamic) {
      placement.outputs.push_back(dynamic);
      continue;
    }
    if (window.padding != Window::Padding::given) {
      const int64_t total = std::max<int64_t>((ceil_div(size, stride) - 1) * stride + reach - size, 0);
      before = window.padding == Window::Padding::same_upper ? total / 2 : total - total / 2;
      after = total - before;
    }
    const int64_t slack = size + before + after - reach;
    int64_t outputs = (ceil_mode ? ceil_div(slack, stride) : floor_div(slack, stride)) + 1;
    if (ceil_mode && (outputs - 1) * stride >= size + before) --outputs;  // The last window must start inside.
    require(outputs > 0 || may_be_empty || size == 0,
            "the kernel spans {} on axis {}, but x {} has only {} with its padding", reach, axis + 2, image,
            size + before + after);
    placement.outputs.push_back(std::max<int64_t>(outputs, 0));
  }
  return placement;
}

}  // namespace kiln::ops
