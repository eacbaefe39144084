#pragma once

#include "proto.hpp"

namespace kiln::onnx {

inline constexpr int64_t newest_opset = 27;

/// Checks all that needs no types or shapes, and puts each graph's nodes in an order that can run. After this, every
/// name is defined once, every operator is known, and nesting and the count of nodes are within their limits.
void check_and_sort(ModelProto& model);

}  // namespace kiln::onnx
