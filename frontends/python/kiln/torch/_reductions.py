"""Rules for ATen's reductions and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import kiln
from kiln import Value
from kiln.torch._lowering import Call, cast, lowers, wide_type, widened
from kiln.torch._movement import with_an_axis

Axes = int | Sequence[int] | None


def _axes(x: Value, axes: Axes) -> list[int]:
    """In PyTorch, no axes are all axes."""
    if isinstance(axes, int):
        axes = [axes]
    return list(axes) if axes and x.ndim else list(range(x.ndim))


def _count_along(call: Call, x: Value, axes: Sequence[int]) -> Value:
    shape = x.shape
    return call.value(math.prod(shape[axis] for axis in axes), wide_type(x.dtype))


def _reduction(reduce: Callable[..., Value], along_axes: str, of_all: str) -> None:
    def rule(call: Call, x: Value, axes: Axes, keep: bool, *_options: Any) -> Value:
        # Narrow integers and booleans would wrap in their own type, and so does PyTorch's result.
        x = cast(x, call.dtype)
        is_arithmetic = x.dtype == kiln.boolean and reduce in (kiln.reduce_sum, kiln.reduce_prod)
        return reduce(cast(x, kiln.s64) if is_arithmetic else x, _axes(x, axes), keep)

    lowers(*along_axes.split())(rule)
    lowers(*of_all.split())(lambda call, x, *_options: rule(call, x, None, False))


_reduction(kiln.reduce_sum, "sum.dim_IntList", "sum")
_reduction(kiln.reduce_mean, "mean.dim", "mean")
_reduction(kiln.reduce_prod, "prod.dim_int", "prod")
_reduction(kiln.reduce_max, "amax", "max")
_reduction(kiln.reduce_min, "amin", "min")


@lowers("any", "any.dim", "any.dims")
def _any(_: Call, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return kiln.reduce_max(cast(x, kiln.boolean), [] if axes == [] else _axes(x, axes), keep)


def _extreme(name: str, reduce: Callable[..., Value], find: Callable[..., Value]) -> None:
    def place(_: Call, x: Value, axis: int | None, keep: bool) -> Value:
        return find(kiln.reshape(x, -1), 0) if axis is None else find(with_an_axis(x), axis, keep)

    lowers(f"arg{name}")(place)
    lowers(f"{name}.dim")(lambda call, x, axis, keep: (reduce(x, _axes(x, axis), keep), place(call, x, axis, keep)))


_extreme("max", kiln.reduce_max, kiln.argmax)
_extreme("min", kiln.reduce_min, kiln.argmin)


@lowers("var.correction")
def _variance(call: Call, x: Value, axes: Axes, correction: Any, keep: bool) -> Value:
    x, axes = widened(x), _axes(x, axes)
    count = _count_along(call, x, axes)
    freedom = kiln.relu(count - call.value(1 if correction is None else correction, x.dtype))
    return kiln.reduce_variance(x, axes, keep) * (count / freedom)


@lowers("var_mean.correction")
def _variance_and_mean(call: Call, x: Value, axes: Axes, correction: Any, keep: bool) -> tuple[Value, Value]:
    return _variance(call, x, axes, correction, keep), kiln.reduce_mean(x, _axes(x, axes), keep)


@lowers("cumsum")
def _cumsum(call: Call, x: Value, axis: int, *_options: Any) -> Value:
    return kiln.cumsum(with_an_axis(cast(x, call.dtype)), axis)


lowers("_softmax")(lambda call, x, axis, _widens: kiln.softmax(with_an_axis(cast(x, call.dtype)), axis))
lowers("_log_softmax")(lambda call, x, axis, _widens: kiln.log_softmax(with_an_axis(cast(x, call.dtype)), axis))


@lowers("_safe_softmax")
def _safe_softmax(call: Call, x: Value, axis: int, *_options: Any) -> Value:
    x = with_an_axis(cast(x, call.dtype))
    return kiln.where(kiln.reduce_max(x, axis, True) == -math.inf, 0, kiln.softmax(x, axis))
