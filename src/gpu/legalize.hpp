// Layouts that a GPU's nests read well, and the copies that give them.
#pragma once

#include "gpu/driver.hpp"

namespace kiln::gpu {

/// The strides at which a nest reads its weights fastest. They leave gaps where that aligns a row.
Dims weights_strides(const ops::Step& use, const ops::Source& weights);

void legalize(const Capabilities& device, ops::Schedule& schedule, ops::Step step);

}  // namespace kiln::gpu
