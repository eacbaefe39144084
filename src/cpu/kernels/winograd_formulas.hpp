// The transforms of Winograd's F(m x m, 3 x 3), derived from their interpolation points. Y = A' (G g G' . B' d B) A.
#pragma once

#include "expr/formula.hpp"

namespace kiln::cpu {

/// Each reads its operands, and gives its results, as a square in row-major order. `outputs` is m: 2 or 4.
expr::Formula winograd_weights_formula(int outputs);
expr::Formula winograd_input_formula(int outputs);
expr::Formula winograd_output_formula(int outputs);
/// For the weights' gradient, the transposes of the output's transform and of the weights': A dy A', and G' m G.
expr::Formula winograd_gradient_formula(int outputs);
expr::Formula winograd_taps_formula(int outputs);

}  // namespace kiln::cpu
