// The contract nest: matmul, and convolution as a product whose sum also runs over the window's taps.
#pragma once

#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

std::unique_ptr<TaskRoutine> make_contraction(const ops::Step& step, int threads);

}  // namespace kiln::cpu
