#pragma once

#include <optional>
#include <string>

#include "gpu/driver.hpp"

namespace kiln::gpu {

/// One instruction multiplies this many bytes of depth, whatever the type.
inline constexpr int instruction_bytes = 32;

/// How tensor cores multiply two sources.
struct TensorTypes {
  std::string a, b;  ///< PTX's names.
  DType sum;
  int bytes;  ///< Of an element.

  /// Nothing if they can't. With `tf32`, f32 is cut to that.
  static std::optional<TensorTypes> of(const Capabilities& device, const ops::Source& a, const ops::Source& b,
                                       bool tf32);

  int depth() const { return instruction_bytes / bytes; }
  /// Whether a source may lie along its lines, not its depth.
  bool can_transpose() const { return bytes == 2; }
};

}  // namespace kiln::gpu
