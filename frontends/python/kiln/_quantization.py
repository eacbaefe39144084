"""The operators of <kiln/quantization.hpp>."""

from __future__ import annotations

from typing import Any

from kiln._dtypes import to_dtype
from kiln._graph import apply
from kiln._operators import A, Array, Operand, Padding, PerAxis, _listed, _window, operator
from kiln._values import Axes, Value

__all__ = ["conv_integer", "dequantize", "fit_quantization", "matmul_integer", "pack", "quantize", "unpack"]


def _beside(x: Any, operand: Operand, dtype: str) -> Any:
    return operand if operand is None or isinstance(operand, Value) else x.graph.scalar(operand, dtype)


@operator
def quantize(
    x: A,
    dtype: object,
    scale: Operand,
    zero_point: Operand = None,
    axis: int = -1,
    group: int = 0,
    *,
    out: A | None = None,
) -> A:
    """x / scale + zero_point, rounded to nearest even and limited to the type's range.

    The scale and the zero point have one element, one for each index along `axis`, or x's rank, and broadcast. With a
    `group`, each serves that many neighbours along `axis`.
    """
    return apply("quantize", x, to_dtype(dtype), _beside(x, scale, "f32"), _beside(x, zero_point, "s32"), axis, group)


@operator
def dequantize(
    x: A, scale: Operand, zero_point: Operand = None, axis: int = -1, group: int = 0, *, out: A | None = None
) -> A:
    """(x - zero_point) * scale, in the scale's type. Under `kiln.jit`, a matmul, conv or pool of it reads x itself."""
    return apply("dequantize", x, _beside(x, scale, "f32"), _beside(x, zero_point, "s32"), axis, group)


@operator
def fit_quantization(
    x: A, dtype: object, axes: Axes = None, group: int = 0, symmetric: bool = True
) -> tuple[A, A | None, int, int]:
    """The scale, zero point, axis and group that spread x over a type's range, as `quantize` takes them.

    Elements that differ only along `axes` share a scale; with a `group`, that many along the one axis do.
    """
    listed = _listed(axes)
    scale, *zero_point = apply("fit_quantization", x, to_dtype(dtype), listed, group, symmetric)
    return scale, zero_point[0] if zero_point else None, listed[0] if group else -1, group


@operator
def pack(codes: A, *, out: A | None = None) -> A:
    """Codes as uint8. Four-bit codes lie two to a byte along the last axis, the first in the low half."""
    return apply("pack", codes)


@operator
def unpack(data: A, dtype: object, *, out: A | None = None) -> A:
    """The codes that `pack` made these bytes of."""
    return apply("unpack", data, to_dtype(dtype))


@operator
def matmul_integer(a: A, b: Array, a_zero: Operand = None, b_zero: Operand = None, *, out: A | None = None) -> A:
    """(a - a_zero) @ (b - b_zero), for any mix of int8 and uint8, summed exactly in int32."""
    return apply("matmul_integer", a, b, _beside(a, a_zero, "s32"), _beside(a, b_zero, "s32"))


@operator
def conv_integer(
    x: A,
    weights: Array,
    x_zero: Operand = None,
    weights_zero: Operand = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: A | None = None,
) -> A:
    """Convolution of x - x_zero with weights - weights_zero, summed exactly in int32."""
    zeros = _beside(x, x_zero, "s32"), _beside(x, weights_zero, "s32")
    return apply("conv_integer", x, weights, *zeros, _window(x, stride, padding, dilation), groups)
