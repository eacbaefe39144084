// The formats of weights. They depend on the weights' shape and the vector length alone.
//
// Panels, for contractions: [matrix or group][columns / lanes][taps][depth][lanes], with the last panel filled up with
// zeros. A panel is one vector wide, so a tile of any width reads a few sequential streams.
// Channels, for the window nest: [taps][input within the group][outputs, with room to spare].
#pragma once

#include "ops/schedule.hpp"

namespace kiln::cpu {

/// Whether a convolution's groups are so small that each fits in a vector. Then it runs in the window nest.
bool has_small_groups(int64_t groups, const Dims& weights);

/// The floats from one tap's outputs to the next's.
int64_t window_weights_pitch(int64_t outputs);

int64_t packed_elements(const ops::Step& use, const ops::Source& weights);
ops::Source pack_weights(ops::Schedule& schedule, const ops::Step& use, const ops::Source& weights,
                         const ops::Access& place);

}  // namespace kiln::cpu
