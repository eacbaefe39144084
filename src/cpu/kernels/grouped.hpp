// The grouped matmul: rows are sorted by their matrix, and each batch of them goes through an ordinary product.
#pragma once

#include "graph/target.hpp"

namespace kiln::cpu {

std::shared_ptr<const graph::Routine> make_grouped_matmul(const ops::Step& step, const graph::Target& target,
                                                          int threads);

}  // namespace kiln::cpu
