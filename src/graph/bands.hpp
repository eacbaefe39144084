#pragma once

#include "ops/schedule.hpp"

namespace kiln::graph {

/// Where a chain of convolutions and pools passes on images too large for the cache, runs the whole chain on a few
/// images at a time, or on a band of one image's lines. A band recomputes the lines that it shares with the next.
void split_into_bands(ops::Schedule& schedule, int64_t cache_bytes);

}  // namespace kiln::graph
