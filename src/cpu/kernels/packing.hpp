// The formats of weights. They depend on the weights' shape, on the operands' types and on the CPU alone.
//
// Panels, for contractions: [matrix or group][columns / lanes][taps][steps of the depth][lanes], filled up with zeros.
// A panel is one vector wide, so a tile of any width reads a few sequential streams. Arithmetic tells what a step is.
// Where a word is four bytes, each matrix or set of groups is followed by the sums of its columns.
// Channels, for the window nest: [taps][input within the group][outputs, with room to spare]. Integers are s16 there,
// each in the low half of a word.
#pragma once

#include "ops/schedule.hpp"

namespace kiln::cpu {

/// The words from one tap's outputs to the next's.
int64_t window_weights_pitch(int64_t outputs, int64_t word_bytes);

// The weights are the step's source 1.

int64_t packed_bytes(const ops::Step& use);
ops::Source pack_weights(ops::Schedule& schedule, const ops::Step& use, const ops::Access& place);

/// From one panel to the next.
int64_t panel_bytes(const ops::Step& step);
/// The sums of the packed weights' columns, over the step's extents.
ops::Access column_sums(const ops::Step& step);

}  // namespace kiln::cpu
