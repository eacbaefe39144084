#pragma once

#include <optional>
#include <string>

#include "gpu/driver.hpp"

namespace kiln::gpu {

/// One instruction multiplies this many bytes of depth, whatever the type.
inline constexpr int instruction_bytes = 32;

/// How tensor cores multiply a step's first two sources.
struct TensorTypes {
  std::string a, b;  ///< PTX's names.
  DType sum;
  int bytes;  ///< Of an element.

  /// Nothing if they can't. With `tf32`, f32 is cut to that.
  static std::optional<TensorTypes> of(const Capabilities& device, const ops::Step& step, bool tf32);

  int depth() const { return instruction_bytes / bytes; }
  /// Whether a source may lie along its lines, not its depth.
  bool can_transpose() const { return bytes == 2; }
  /// The sums of 8-bit floats keep only about 14 bits, so they are added up in f32 every 128 bytes of depth.
  bool sums_roughly() const { return bytes == 1 && sum == f32; }
};

}  // namespace kiln::gpu
