#pragma once

#include "ops/gradient.hpp"

namespace kiln::ops {

/// A norm's backward pass. Each method spells its terms out anew, so that none is shared and has to be stored, and
/// their steps can become one.
struct NormBackward {
  Value dy, x;
  Value mean, inverse_deviation, scale;  ///< These broadcast against x. The mean and the scale may be empty.
  AxisSet axes = 0;                      ///< That the statistics were taken over, or none if they were given.
  Value mask = {}, mask_bits = {};       ///< dy counts only where these two have a bit in common.

  Value masked_dy() const;
  Value to_x() const;
  /// In the shape of `like`, and in the compute type.
  Value to_scale(const Value& like) const;
  Value to_shift(const Value& like) const;

 private:
  Value deviation() const { return mean ? widened(x) - mean : widened(x); }
  /// Whether it has statistics of its own, and a value that broadcasts against x is the same all along their rows.
  bool is_per_row(const Value& value) const;
};

/// x with one axis split into [count, the rest].
Value in_groups(const Value& x, int axis, const Operand& count);

}  // namespace kiln::ops
