// 3 x 3 convolution by Winograd's transforms, around the shared product. A third source holds the transformed weights.
#pragma once

#include "cpu/kernels/emit.hpp"
#include "cpu/kernels/routine.hpp"
#include "ops/schedule.hpp"

namespace kiln::cpu {

/// The side of the output tile that would be quickest, or 0 if direct arithmetic is.
int choose_winograd_tile(const ops::Step& step, bool constant_weights);

/// Whether weights that change with each run serve so few tiles that their transforms should never leave the caches.
/// The third source is then the second in the transformed shape, and not marked as packed.
bool transforms_weights_in_tasks(const ops::Step& step, int tile);

/// The shape of the transformed weights: packed weights with a tap for each point of the tile.
Dims winograd_weights_shape(const ops::Step& step, int tile);
void transform_weights(ops::Schedule& schedule, const ops::Source& packed, int tile, const ops::Access& place);

/// Transforms the channels of a square of pixels. Arguments: where point 0 goes, and then the address of each pixel.
/// With a `lookahead` in bytes, it fetches the pixels that the next tile adds.
KernelPointer winograd_transform(const expr::Formula& formula, int side, int tile, int64_t channels,
                                 int64_t point_bytes, int64_t lookahead);
/// The addresses of a square of pixels, from the number of its image, its top and its left. Those outside get `zeros`.
void list_square(const ops::Source& image, const std::array<int64_t, 3>& corner, int side, Pointer data, Pointer zeros,
                 Pointer* pixels);

std::unique_ptr<TaskRoutine> make_winograd(const ops::Step& step, int threads);

}  // namespace kiln::cpu
