// Layouts that a GPU's nests read well, and the copies that give them.
#pragma once

#include "gpu/driver.hpp"

namespace kiln::gpu {

/// The strides at which a nest reads its constant weights fastest. They leave gaps where that aligns a row.
Dims packed_strides(const Capabilities& device, const ops::Step& use, const ops::Source& weights);
/// Adds the step that writes weights at those strides.
void write_packed(const Capabilities& device, ops::Schedule& schedule, const ops::Step& use, const ops::Source& weights,
                  const ops::Access& packed);

void legalize(const Capabilities& device, const CompileOptions& options, ops::Schedule& schedule, ops::Step step);

}  // namespace kiln::gpu
