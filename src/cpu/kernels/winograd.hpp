// 3 x 3 convolution by Winograd's transforms, around the shared product. A third source holds the transformed weights.
#pragma once

#include "cpu/kernels/routine.hpp"
#include "ops/schedule.hpp"

namespace kiln::cpu {

/// The side of the output tile that would be quickest, or 0 if direct arithmetic is.
int choose_winograd_tile(const ops::Step& step, bool constant_weights);

/// The shape of the transformed weights: packed weights with a tap for each point of the tile.
Dims winograd_weights_shape(const ops::Step& step, int tile);
void transform_weights(ops::Schedule& schedule, const ops::Source& packed, int tile, const ops::Access& place);

std::unique_ptr<TaskRoutine> make_winograd(const ops::Step& step, int threads);

}  // namespace kiln::cpu
