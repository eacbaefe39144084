// The contract nest: matmul, and convolution as a product whose sum also runs over the window's taps.
#pragma once

#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

/// Whether a convolution's rows find their taps through lists of addresses. That needs contiguous channels, and it
/// takes padding in its stride. Otherwise the source may lie anyhow, but must have been padded.
bool lists_taps(const ops::Step& step);
bool needs_padding(const ops::Geometry& geometry, const Dims& source, const Dims& extents);

/// Writes the addresses of each output pixel's taps, with `zeros` for those in the padding.
void list_taps(const ops::Geometry& geometry, const ops::Source& source, const Dims& extents, Range pixels,
               Pointer data, Pointer zeros, Pointer* list);

std::unique_ptr<TaskRoutine> make_contraction(const ops::Step& step, int threads);

}  // namespace kiln::cpu
