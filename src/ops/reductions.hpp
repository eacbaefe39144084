#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// The mean as the norms compute it, so that a norm and its statistics share their passes.
Value mean_about_pivot(const Value& x, const Dims& axes);

}  // namespace kiln::ops
