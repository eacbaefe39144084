"""The operators of <kiln/backward.hpp>. `dy` is the gradient of the forward operator's result."""

from __future__ import annotations

import typing

from kiln._graph import apply
from kiln._operators import A, Array, KeyWindow, Padding, PerAxis, _attention_options, _listed, _window, operator
from kiln._values import Value

__all__ = ["attention_gradients", "attention_log_sum_exp", "conv_data_gradient", "conv_weights_gradient"]


@operator
def conv_data_gradient(
    dy: A,
    weights: Array,
    x: Array,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: A | None = None,
) -> A:
    """The gradient of `conv` by x, of which only the shape is read."""
    return apply("conv_data_gradient", dy, weights, x, _window(dy, stride, padding, dilation), groups)


@operator
def conv_weights_gradient(
    dy: A,
    x: Array,
    kernel: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: A | None = None,
) -> A:
    """The gradient of `conv` by its weights. For `conv_transpose`, swap dy and x."""
    sizes = _listed(kernel, typing.cast(Value, dy).ndim - 2)
    return apply("conv_weights_gradient", dy, x, sizes, _window(dy, stride, padding, dilation), groups)


@operator
def attention_log_sum_exp(
    q: A,
    k: Array,
    v: Array,
    mask: Array = None,
    causal: bool = False,
    scale: float | None = None,
    window: KeyWindow = (None, None),
    *,
    out: A | None = None,
) -> A:
    """The logarithm of each softmax's denominator, as f32 [..., queries].

    Under `kiln.jit`, it comes from the same pass as an `attention` with the same arguments.
    """
    return apply("attention_log_sum_exp", q, k, v, mask, _attention_options(causal, scale, window))


@operator
def attention_gradients(
    q: A,
    k: Array,
    v: Array,
    output: Array,
    log_sum_exp: Array,
    dy: Array,
    mask: Array = None,
    causal: bool = False,
    scale: float | None = None,
    window: KeyWindow = (None, None),
) -> tuple[A, A, A]:
    """The gradients of `attention` by q, k and v, in linear memory."""
    options = _attention_options(causal, scale, window)
    return tuple(apply("attention_gradients", q, k, v, output, log_sum_exp, dy, mask, options))
