// The arithmetic of a sliding kernel, shared by convolution and pooling.
#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// Checks a window against a kernel, and fills in the lists that were left empty.
Window completed(Window window, const Dims& kernel);

struct Placement {
  Geometry geometry;
  Dims pad_after;
  Dims outputs;  ///< Dynamic where the input's size is.
};

/// Lays a completed window over an image of shape [N, C, spatial...]. With `may_be_empty`, a kernel that is longer
/// than the padded image gives no outputs, not an error.
Placement place(const Window& window, const Dims& kernel, const Dims& image, bool ceil_mode, bool may_be_empty = false);

}  // namespace kiln::ops
