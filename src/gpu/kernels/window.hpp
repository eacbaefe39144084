// Pooling, and convolutions whose groups are too small for a product of tiles.
#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

/// For a convolution's weights, [outputs, inputs / groups, kernel...].
bool has_small_groups(const ops::Convolution& convolution, const Dims& weights);
bool is_window(const ops::Step& step);

Candidates window_candidates(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
