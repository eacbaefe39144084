#pragma once

#include <kiln/tensor.hpp>
#include <string_view>

#include "files.hpp"

namespace kiln::onnx {

/// The element type for one of TensorProto's DataType codes.
DType dtype_from_code(int64_t code);

/// Copies a TensorProto's elements. `files` holds the message, or is null if that was given in memory.
Tensor decode_tensor(std::string_view message, ModelFiles* files);

}  // namespace kiln::onnx
