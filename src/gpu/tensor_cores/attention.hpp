// Attention in f16 and bf16 on tensor cores. Each kernel offers nothing for a step that it can't run.
#pragma once

#include "gpu/kernels/attention_problem.hpp"
#include "gpu/tensor_cores/hopper.hpp"

namespace kiln::gpu {

/// How Hopper's copy engine walks q, k, v or dy, if it can.
std::optional<Tiles> tiles_of(const AttentionProblem& problem, int source);

void add_warp_attentions(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                         const TensorTypes& types);
void add_hopper_attentions(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                           const TensorTypes& types);

void add_warp_attention_gradients(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                                  const TensorTypes& types);

void add_hopper_attention_gradients(Candidates& candidates, const Driver& driver, const SharedAttention& problem,
                                    const TensorTypes& types);

}  // namespace kiln::gpu
