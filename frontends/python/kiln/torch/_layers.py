"""Rules for ATen's products, windows and norms."""

import math
from collections.abc import Sequence
from typing import Any

import kiln
from kiln import Value
from kiln.torch._lowering import Call, cast, lowers, wide_type, widened
from kiln.torch._movement import positions


def per_axis(x: Value, numbers: Sequence[int]) -> list[int]:
    """One number stands for every spatial axis."""
    return list(numbers) * (x.ndim - 2) if len(numbers) == 1 else list(numbers)


lowers("mm", "bmm")(lambda _, a, b: kiln.matmul(a, b))


@lowers("addmm", "baddbmm")
def _product_and_sum(call: Call, term: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = kiln.matmul(a, b)
    if alpha == 1 and beta == 1:
        return product + term
    product = widened(product) * call.value(alpha, wide_type(product.dtype))
    return product if beta == 0 else product + widened(term) * call.value(beta, product.dtype)


@lowers("convolution")
def convolution(
    _: Call,
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    stride, padding, dilation = per_axis(x, stride), per_axis(x, padding), per_axis(x, dilation)
    if transposed:
        return kiln.conv_transpose(x, weights, bias, stride, padding, per_axis(x, output_padding), groups, dilation)
    return kiln.conv(x, weights, bias, stride, padding, dilation, groups)


def batched(call: Call, x: Value) -> Value:
    """A pool's input may lack the batch axis. The operator's name tells how many spatial ones it has."""
    rank = 5 if "3d" in call.node.target.name() else 4
    return x if x.ndim == rank else kiln.unsqueeze(x, 0)


@lowers("avg_pool2d", "avg_pool3d")
def average_pool(
    call: Call,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    x = batched(call, x)
    kernel, stride, padding = per_axis(x, kernel), per_axis(x, stride or kernel), per_axis(x, padding)
    y = kiln.average_pool(x, kernel, stride, padding, 1, ceil_mode, count_padding)
    if divisor is None:
        return y
    # With enough padding after it, every window is whole.
    axes = zip(x.shape[2:], y.shape[2:], kernel, stride, padding, strict=True)
    pairs = [(pad, max((count - 1) * step + width - size - pad, 0)) for size, count, width, step, pad in axes]
    return kiln.average_pool(widened(x), kernel, stride, pairs, count_padding=True) * (math.prod(kernel) / divisor)


def max_pool_window(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[Any]:
    return [*(per_axis(x, numbers) for numbers in (kernel, stride or kernel, padding, dilation)), ceil_mode]


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(call: Call, x: Value, *geometry: Any) -> tuple[Value, Value]:
    x = batched(call, x)
    window = max_pool_window(x, *geometry)
    return kiln.max_pool(x, *window), kiln.max_pool_indices(x, *window)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Value, sizes: Sequence[int]) -> Value:
    x = batched(call, x)
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if all(isinstance(size, int) and isinstance(count, int) and count and size % count == 0 for size, count in pairs):
        return kiln.average_pool(x, [size // count for size, count in pairs])
    dtype, x = x.dtype, widened(x)
    for axis, (size, count) in enumerate(pairs, 2):
        outputs, length, parts = positions(call, count, 0, 2), call.value(size, kiln.s64), call.value(count, kiln.s64)
        first, end = kiln.div(outputs * length, parts), kiln.div((outputs + 1) * length + parts - 1, parts)
        taps, later = first + positions(call, kiln.div(length, parts) + 2, 1, 2), range(2, x.ndim + 1 - axis)
        terms = kiln.gather(x, kiln.minimum(taps, end - 1), axis) / kiln.unsqueeze(cast(end - first, x.dtype), later)
        x = kiln.reduce_sum(kiln.where(kiln.unsqueeze(taps < end, later), terms, 0), axis + 1)
    return cast(x, dtype)


def _inverse_deviation(variance: Value, epsilon: float) -> Value:
    return kiln.rsqrt(variance + epsilon)


@lowers("native_layer_norm")
def _layer_norm(
    _: Call, x: Value, shape: Sequence[Any], scale: Value | None, shift: Value | None, epsilon: float
) -> tuple[Value, ...]:
    y, mean, variance = kiln.layer_norm_training(x, scale, shift, epsilon, -len(shape))
    return y, mean, _inverse_deviation(variance, epsilon)


@lowers("native_group_norm")
def _group_norm(
    _: Call, x: Value, scale: Any, shift: Any, _batch: None, _channels: None, _pixels: None, groups: int, epsilon: float
) -> tuple[Value, ...]:
    y, mean, variance = kiln.group_norm_training(x, groups, scale, shift, epsilon)
    return y, mean, _inverse_deviation(variance, epsilon)


@lowers("_native_batch_norm_legit_no_training")
def _stored_batch_norm(
    _: Call, x: Value, scale: Any, shift: Any, mean: Value, variance: Value, _momentum: None, epsilon: float
) -> tuple[Value | None, ...]:
    return kiln.batch_norm(x, mean, variance, scale, shift, epsilon), None, None


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm(
    _: Call, x: Value, scale: Any, shift: Any, _training: None, _momentum: None, epsilon: float
) -> tuple[Value, ...]:
    y, mean, variance = kiln.batch_norm_training(x, scale, shift, epsilon)
    return y, mean, _inverse_deviation(variance, epsilon)


@lowers("_native_batch_norm_legit_functional")
def _running_batch_norm(
    call: Call,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Value | None, ...]:
    if not training:
        stored = _stored_batch_norm(call, x, scale, shift, running_mean, running_variance, None, epsilon)
        return *stored, running_mean, running_variance
    y, mean, variance, *new = kiln.fused_batch_norm(
        x, scale, shift, running_mean, running_variance, False, momentum, epsilon
    )
    return y, mean, _inverse_deviation(variance, epsilon), *new
