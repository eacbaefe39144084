// The two main loops of a product on tensor cores. Each offers nothing for a step that it can't run.
#pragma once

#include "gpu/kernels/contraction_problem.hpp"
#include "gpu/tensor_cores/types.hpp"

namespace kiln::gpu {

using SharedContraction = std::shared_ptr<const Contraction>;

/// On mma.sync and cp.async, for every GPU since Ampere.
void add_warp_contractions(Candidates& candidates, const Driver& driver, const SharedContraction& problem,
                           const TensorTypes& types);
/// On wgmma and the copy engine, for Hopper.
void add_hopper_contractions(Candidates& candidates, const Driver& driver, const SharedContraction& problem,
                             const TensorTypes& types);

}  // namespace kiln::gpu
