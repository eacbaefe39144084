"""Rules for ATen's backward operators, but for attention's, and for its random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import kiln
from kiln import Value
from kiln.torch import _layers
from kiln.torch._lowering import Call, cast, lowers, require, widened
from kiln.torch._movement import positions, with_an_axis


def _gradient(function: Callable[[Value], Value], x: Value, dy: Value) -> Value:
    """The forward operator is only built, and never runs."""
    y = function(x)
    return kiln.grad([y], [x], [kiln.reshape(cast(dy, y.dtype), y.shape)])[0]


def _stand_in(call: Call, dy: Value) -> Value:
    """For a forward input of which only the shape matters, so that it need not be saved."""
    return kiln.expand(kiln.reduce_sum(dy), call.shape)


lowers("silu_backward")(lambda _, dy, x: _gradient(kiln.silu, x, dy))
lowers("_softmax_backward_data")(lambda _, dy, y, axis, _dtype: _rows(kiln.softmax_backward, dy, y, axis))
lowers("_log_softmax_backward_data")(lambda _, dy, y, axis, _dtype: _rows(kiln.log_softmax_backward, dy, y, axis))


def _rows(function: Callable[..., Value], dy: Value, y: Value, axis: int) -> Value:
    return function(with_an_axis(dy), with_an_axis(y), axis)


@lowers("gelu_backward")
def _gelu(_: Call, dy: Value, x: Value, approximate: str) -> Value:
    return _gradient(kiln.gelu_tanh if approximate == "tanh" else kiln.gelu, x, dy)


@lowers("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def _replication_pad(call: Call, dy: Value, _x: None, amounts: Sequence[Any]) -> Value:
    def padded(x: Value) -> Value:
        for axis, before in zip(range(-1, -x.ndim, -1), amounts[::2], strict=False):
            places = positions(call, dy.shape[axis]) - call.value(before, kiln.s64)
            x = kiln.gather(x, kiln.clip(places, 0, call.value(x.shape[axis] - 1, kiln.s64)), axis)
        return x

    return _gradient(padded, _stand_in(call, dy), dy)


@lowers("convolution_backward")
def _convolution(call: Call, dy: Value, x: Value, weights: Value, _bias: None, *geometry: Any) -> list[Value]:
    y = _layers.convolution(call, x, weights, None, *geometry[:-1])
    return [*kiln.grad([y], [x, weights], [dy]), kiln.reduce_sum(dy, [0, *range(2, dy.ndim)])]


@lowers("avg_pool2d_backward", "avg_pool3d_backward")
def _average_pool(call: Call, dy: Value, _x: None, *geometry: Any) -> Value:
    return _gradient(lambda x: _layers.average_pool(call, x, *geometry), _stand_in(call, dy), dy)


@lowers("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_average_pool(call: Call, dy: Value, _x: None) -> Value:
    sizes = _layers.batched(call, dy).shape[2:]
    return _gradient(lambda x: _layers.adaptive_average_pool(call, x, sizes), _stand_in(call, dy), dy)


@lowers("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def _max_pool(call: Call, dy: Value, _x: None, *arguments: Any) -> Value:
    *geometry, indices = arguments
    x, dy, indices = (_layers.batched(call, each) for each in (_stand_in(call, dy), dy, indices))
    return kiln.max_pool_backward(dy, x, indices, *_layers.max_pool_window(x, *geometry))


@lowers("native_layer_norm_backward")
def _layer_norm(
    _: Call, dy: Value, x: Value, shape: Sequence[Any], mean: Value, inverse_deviation: Value, scale: Any, *_rest: Any
) -> Sequence[Value]:
    return kiln.layer_norm_backward(dy, x, mean, inverse_deviation, scale, -len(shape))[:3]


@lowers("native_group_norm_backward")
def _group_norm(
    _: Call, dy: Value, x: Value, mean: Value, inverse_deviation: Value, scale: Any, *_rest: Any
) -> Sequence[Value]:
    return kiln.group_norm_backward(dy, x, mean.shape[1], mean, inverse_deviation, scale)[:3]


@lowers("native_batch_norm_backward")
def _batch_norm(
    _: Call,
    dy: Value,
    x: Value,
    scale: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    inverse_deviation: Value,
    training: bool,
    epsilon: float,
    _wanted: None,
) -> Sequence[Value]:
    if not training:
        mean, inverse_deviation = running_mean, kiln.rsqrt(widened(running_variance) + epsilon)
    return kiln.batch_norm_backward(dy, x, mean, inverse_deviation, scale, not training)[:3]


def _uniform(call: Call, generator: object = None) -> Value:
    require(generator is None, "it has a generator of its own")
    return kiln.random_uniform(call.seed(), call.shape, kiln.f64 if call.dtype == kiln.f64 else kiln.f32)


@lowers("rand", "rand_like")
def _random(call: Call, *_options: Any) -> Value:
    return kiln.random_uniform(call.seed(), call.shape, call.dtype)


@lowers("bernoulli.p")
def _bernoulli(call: Call, _like: None, probability: float, generator: object) -> Value:
    return _uniform(call, generator) < probability


@lowers("native_dropout")
def _dropout(call: Call, x: Value, probability: float, training: bool | None) -> Sequence[Value]:
    if training is False:
        return x, call.full(call.shape, True, kiln.boolean)
    return kiln.dropout(x, probability, call.seed())
