// The gradient of a convolution's weights where groups are small, as in a depthwise one.
#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

/// Whether this kernel takes the step. Any other is a contraction.
bool is_window_gradient(const ops::Step& step);
Candidates window_gradient_candidates(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
