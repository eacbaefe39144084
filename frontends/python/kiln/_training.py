"""The functions of <kiln/training.hpp>."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kiln._core import DType
from kiln._dtypes import to_dtype
from kiln._errors import Error
from kiln._graph import apply
from kiln._operators import A, Array, Padding, PerAxis, Sizes, _listed, _sizes, _window, operator
from kiln._trees import leaves, map_leaves
from kiln._values import Value

# fmt: off
__all__ = [
    "batch_norm_backward", "dropout", "fused_batch_norm", "grad", "group_norm_backward", "layer_norm_backward",
    "log_softmax_backward", "max_pool_backward", "max_pool_indices", "random_uniform", "rms_norm_backward",
    "softmax_backward", "stop_gradient", "sum_to",
]
# fmt: on


def grad(outputs: Any, inputs: Any, seeds: Any = None) -> Any:
    """The gradient of sum(outputs * seeds) for each of the inputs, inside `kiln.jit` or a `kiln.Graph`.

    Each argument is a traced value, or a list, tuple or dict of them. The result has the structure of `inputs`, which
    may be any float values. Seeds broadcast to their outputs; by default they are 1.
    """
    ends, starts = list(leaves(outputs)), list(leaves(inputs))
    for value in ends + starts:
        if not isinstance(value, Value):
            raise Error(f"grad takes traced values, inside kiln.jit or a kiln.Graph; not {type(value).__name__}")
    if not ends:
        raise Error("grad: given no outputs")
    weights = [] if seeds is None else [ends[0].graph._lift(seed) for seed in leaves(seeds)]
    if not all(isinstance(seed, Value | None) for seed in weights):
        raise Error(f"grad: the seeds are {seeds!r:.60}; expected arrays, traced values or None")
    gradients = iter(apply("grad", ends, starts, weights))
    return map_leaves(lambda _: next(gradients), inputs)


@operator
def stop_gradient(x: A, *, out: A | None = None) -> A:
    """x, which `grad` takes for a constant."""
    return apply("stop_gradient", x)


@operator
def sum_to(x: A, like: Array, *, out: A | None = None) -> A:
    """Undoes a broadcast: sums x to the shape of `like`."""
    return apply("sum_to", x, like)


def _seed(seed: Any) -> Value:
    if not isinstance(seed, Value):
        raise Error(f"the seed is {seed!r}; pass an int64 array of rank 0, so that one program serves every seed")
    return seed


@operator
def random_uniform(seed: A, shape: Sizes, dtype: object = DType.f32, *, out: A | None = None) -> A:
    """Numbers from 0 up to 1, which depend on the seed, an int64 array of rank 0, and on their positions alone."""
    return apply("random_uniform", _seed(seed), _sizes(shape), to_dtype(dtype))


@operator
def dropout(x: A, probability: float, seed: Array, *, out: Sequence[A] | None = None) -> tuple[A, A]:
    """Returns x * mask / (1 - probability), and the boolean mask. The seed is as `random_uniform`'s."""
    return tuple(apply("dropout", x, probability, _seed(seed)))


@operator
def fused_batch_norm(
    x: A,
    scale: Array = None,
    shift: Array = None,
    running_mean: Array = None,
    running_variance: Array = None,
    use_running_statistics: bool = False,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
    residual: Array = None,
    relu: bool = False,
    *,
    out: Sequence[A] | None = None,
) -> tuple[A, ...]:
    """Batch norm, then any residual and ReLU.

    Returns the output, the mean and the variance; then, if it was given any, the new running mean and variance; and
    with `relu` the bit mask that `batch_norm_backward` takes.
    """
    values = [x, scale, shift, running_mean, running_variance, residual]
    return tuple(apply("fused_batch_norm", values, use_running_statistics, momentum, epsilon, relu))


@operator
def layer_norm_backward(
    dy: A,
    x: Array,
    mean: Array,
    inverse_deviation: Array,
    scale: Array = None,
    first_axis: int = -1,
    *,
    out: Sequence[A] | None = None,
) -> tuple[A, A, A]:
    """The gradients of x, the scale and the shift. An inverse deviation is rsqrt(variance + epsilon)."""
    return tuple(apply("layer_norm_backward", dy, x, mean, inverse_deviation, scale, first_axis))


@operator
def rms_norm_backward(
    dy: A,
    x: Array,
    inverse_deviation: Array,
    scale: Array = None,
    first_axis: int = -1,
    *,
    out: Sequence[A] | None = None,
) -> tuple[A, A]:
    """The gradients of x and the scale."""
    return tuple(apply("rms_norm_backward", dy, x, inverse_deviation, scale, first_axis)[:2])


@operator
def group_norm_backward(
    dy: A,
    x: Array,
    groups: int,
    mean: Array,
    inverse_deviation: Array,
    scale: Array = None,
    *,
    out: Sequence[A] | None = None,
) -> tuple[A, A, A]:
    """The gradients of x, the scale and the shift."""
    return tuple(apply("group_norm_backward", dy, x, groups, mean, inverse_deviation, scale))


@operator
def batch_norm_backward(
    dy: A,
    x: Array,
    mean: Array,
    inverse_deviation: Array,
    scale: Array = None,
    use_running_statistics: bool = False,
    mask: Array = None,
    residual: bool = False,
    *,
    out: Sequence[A] | None = None,
) -> tuple[A, ...]:
    """The gradients of x, the scale, the shift and, if asked, the residual. The mask is `fused_batch_norm`'s."""
    gradients = apply("batch_norm_backward", dy, x, mean, inverse_deviation, scale, use_running_statistics, mask)
    return tuple(gradients[: 4 if residual else 3])


@operator
def softmax_backward(dy: A, y: Array, axis: int = -1, *, out: A | None = None) -> A:
    """The gradient of x, from y = softmax(x)."""
    return apply("softmax_backward", dy, y, axis)


@operator
def log_softmax_backward(dy: A, y: Array, axis: int = -1, *, out: A | None = None) -> A:
    """The gradient of x, from y = log_softmax(x)."""
    return apply("log_softmax_backward", dy, y, axis)


def _pool(x: Any, kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis) -> tuple[Any, object]:
    return _listed(kernel, x.ndim - 2), _window(x, kernel if stride is None else stride, padding, dilation)


@operator
def max_pool_indices(
    x: A,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    out: A | None = None,
) -> A:
    """Where `max_pool` finds each result: the row-major position among the spatial axes, as in PyTorch."""
    return apply("max_pool_indices", x, *_pool(x, kernel, stride, padding, dilation), ceil_mode)


@operator
def max_pool_backward(
    dy: A,
    x: Array,
    indices: Array,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    out: A | None = None,
) -> A:
    """The gradient of x, of which only the shape is read, from `max_pool_indices`."""
    return apply("max_pool_backward", dy, x, indices, *_pool(x, kernel, stride, padding, dilation), ceil_mode)
