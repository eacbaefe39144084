// A few rows of 16-bit floats times quantized weights, which go from memory to the tensor cores through registers
// alone.
#pragma once

#include "gpu/routine.hpp"

namespace kiln::gpu {

/// Whether a coded product's weights may be rounded to its rows' type, which is what they are in the graph.
bool dequantizes_to_16_bits(const Capabilities& device, const ops::Step& step);
/// Whether its constant weights are packed two to a byte, the low half first. Their strides then count bytes. Of each
/// 128 codes, a thread's 16 bytes hold every fourth run of 8, so that four threads read neighbouring parts of a row.
bool packs_nibbles(const Capabilities& device, const ops::Step& step);
/// Whether this kernel takes it, once its first two sources are aligned along their depth.
bool suits_coded_kernel(const Capabilities& device, const ops::Step& step);

Candidates coded_candidates(const Driver& driver, const ops::Step& step);

}  // namespace kiln::gpu
