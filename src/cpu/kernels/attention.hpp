// The attention nest: two products around a softmax that is brought up to date with each block of keys.
#pragma once

#include "cpu/kernels/loops.hpp"

namespace kiln::cpu {

/// What is subtracted from scores, given their maximum. While all are masked, their weights are 0 and not NaN.
expr::Expr origin_for(expr::Expr maximum);
/// What a row's weighted sum is multiplied by, given its total weight; 0 for a row that is to be zeros.
expr::Expr normalizer(expr::Expr total, ops::Attention::Zeros zeros);
expr::Expr normalized(expr::Expr sum, expr::Expr normalizer);

/// The last axis of q, k, v and the output must be contiguous. A step with three outputs covers only part of the
/// keys: it gives the weighted sum undivided, and each query's maximum score and total weight. Over a cache, its
/// first axis counts the parts, and the nest divides the length among them.
std::unique_ptr<TaskRoutine> make_attention(const ops::Step& step, int threads);

}  // namespace kiln::cpu
