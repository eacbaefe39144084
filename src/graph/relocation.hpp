#pragma once

#include "ops/schedule.hpp"

namespace kiln::graph {

/// Removes each copy of a whole temporary, such as into its slice of a concat, by moving the temporary there: all of
/// its writers and readers then use that place.
void relocate_copied_buffers(ops::Schedule& schedule);

}  // namespace kiln::graph
