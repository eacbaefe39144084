#pragma once

#include "ops/network.hpp"

namespace kiln::graph {

/// Where a matmul, convolution or pool reads the results of `dequantize` or of a widening cast, the same operator on
/// what they read. Otherwise no value.
Value on_narrow_sources(const ops::Operator& op, const std::vector<Value>& inputs);

}  // namespace kiln::graph
