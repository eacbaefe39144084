// Quantized tensors. A matmul, convolution or pool of `dequantize` reads the quantized elements themselves, and a
// `quantize` of its result is part of the same step.
#pragma once

#include <kiln/ops.hpp>

namespace kiln {

/// An element q stands for (q - zero_point) * scale.
struct Quantization {
  /// A float value with one element, with one for each index along `axis`, or of the tensor's rank, which broadcasts.
  Value scale;
  /// Shaped in one of the same ways. It may be left out.
  Value zero_point = {};
  int axis = -1;
  /// If set, each scale serves this many neighbours along `axis`. The last group may be shorter.
  int64_t group = 0;
};

/// x / scale + zero_point, rounded to nearest even and limited to the type's range. The type is an integer of 32 bits
/// at most, or a code.
KILN_API Value quantize(const Value& x, DType dtype, const Quantization& quantization);
/// The result has the scale's type.
KILN_API Value dequantize(const Value& x, const Quantization& quantization);

/// The parameters that spread x over a type's range. Elements that differ only along `axes` (all of them, if it is
/// empty) share a scale; with a `group`, that many along the one axis do. A symmetric fit has no zero point.
KILN_API Quantization fit_quantization(const Value& x, DType dtype, const Dims& axes = {}, int64_t group = 0,
                                       bool symmetric = true);

/// Codes as the u8 that files hold. Four-bit codes lie two to a byte along the last axis, the first in the low half.
KILN_API Value pack(const Value& codes);
KILN_API Value unpack(const Value& bytes, DType dtype);

/// (a - a_zero) (b - b_zero), for any mix of s8 and u8, summed exactly in s32. A zero point of rank 1 has one element
/// for each row of a, or column of b.
KILN_API Value matmul_integer(const Value& a, const Value& b, const Value& a_zero = {}, const Value& b_zero = {});
/// The same for convolution. x has one zero point, and the weights one or one for each output.
KILN_API Value conv_integer(const Value& x, const Value& weights, const Value& x_zero = {},
                            const Value& weights_zero = {}, const Window& window = {}, int64_t groups = 1);

}  // namespace kiln
