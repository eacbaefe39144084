"""The operators of <kiln/ops.hpp>.

Each body here runs on traced values. `operator` makes it work on arrays too, and handles `out`.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from kiln import _core
from kiln._dtypes import to_dtype
from kiln._errors import Error
from kiln._graph import apply, graph_of
from kiln._jit import Function
from kiln._values import Axes, Size, Value

# fmt: off
__all__ = [
    "arange", "argmax", "argmin", "attention", "average_pool", "batch_norm", "batch_norm_training", "cast", "celu",
    "clip", "concat", "conv", "conv_transpose", "cumsum", "elu", "expand", "gather", "gather_elements", "gather_nd",
    "grid_sample", "group_norm", "group_norm_training", "hard_sigmoid", "instance_norm", "layer_norm",
    "layer_norm_training", "leaky_relu", "log_softmax", "lrn", "matmul", "max_pool", "pad", "reduce_max", "reduce_mean",
    "reduce_min", "reduce_prod", "reduce_sum", "reduce_variance", "rescale", "reshape", "resize", "rms_norm",
    "rms_norm_training", "scatter", "scatter_elements", "scatter_nd", "selu", "shape_of", "slice", "softmax", "squeeze",
    "transpose", "unsqueeze", "where",
]
# fmt: on

A = TypeVar("A")
"""An array or a traced value. The result is of the same kind."""
Array = Any
Operand = Any
"""An array, or a number that takes the element type of the arrays beside it."""
Sizes = int | Size | Sequence[int | Size] | Array
PerAxis = int | Sequence[int]
Padding = int | Sequence[int | tuple[int, int]] | Literal["valid", "same", "same_lower"]
ScatterMode = Literal["set", "add", "mul", "max", "min"]
KeyWindow = tuple[int | None, int | None]
ResizeMode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["half_down", "half_up", "floor", "ceil"]

_F = TypeVar("_F", bound=Callable[..., Any])
_OPTIONS = _core.CompileOptions(keep_channels_last=True)


def operator(body: _F) -> _F:
    signature = inspect.signature(body)
    required = {name for name, parameter in signature.parameters.items() if parameter.default is parameter.empty}

    @functools.wraps(body)
    def checked(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if not any(value is None and name in required for name, value in arguments.items()):
            with contextlib.suppress(TypeError, AttributeError):  # These would speak of the private bindings.
                return body(*args, **kwargs)
        given = ", ".join(f"{name}={value!r:.60}" for name, value in arguments.items())
        raise Error(f"{body.__name__} can't take ({given}); expected {signature}")

    checked.__module__ = "kiln"
    return typing.cast(_F, Function(checked, _OPTIONS, takes_out=True))


def _listed(items: Any, count: int = 1) -> Any:
    """A lone number stands for a list of it."""
    if items is None:
        return []
    return [items] * count if isinstance(items, int | np.integer | Size) else items


def _sizes(sizes: Sizes, count: int = 1) -> Any:
    """A list of numbers, or one value if any of them is dynamic."""
    items: Any = _listed(sizes, count)
    graph = None if isinstance(items, Value) else graph_of(items)
    if graph is None:
        return items
    parts = [item.value if isinstance(item, Size) else item for item in items]
    return concat([part[None] if isinstance(part, Value) else np.array([part.__index__()]) for part in parts])


def _choose(choices: type[enum.Enum], argument: str, name: str) -> enum.Enum:
    if name not in choices.__members__:
        raise Error(f"{argument} is {name!r}; expected one of {list(choices.__members__)}")
    return choices[name]


def _window(x: Any, stride: PerAxis, padding: Padding, dilation: PerAxis) -> object:
    axes = x.ndim - 2
    mode, amounts = (padding, []) if isinstance(padding, str) else ("valid", _listed(padding, axes))
    pairs = [_listed(amount, 2) for amount in amounts]
    if any(len(pair) != 2 for pair in pairs):
        raise Error(f"padding is {padding!r}; expected a number or a (before, after) pair for each spatial axis")
    before, after = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    rule = _choose(_core.ops.Padding, "padding", mode)
    return _core.ops.Window(_listed(stride, axes), _listed(dilation, axes), before, after, rule)


def _attention_options(causal: bool, scale: float | None, window: KeyWindow) -> object:
    return _core.ops.AttentionOptions(causal, scale, *window)


def _resampling(mode: str, coordinates: str, rounding: str, antialias: bool) -> object:
    return _core.ops.Resampling(
        _choose(_core.ops.Mode, "mode", mode),
        _choose(_core.ops.Coordinates, "coordinates", coordinates),
        _choose(_core.ops.Rounding, "rounding", rounding),
        antialias,
        antialias,
        -0.5 if antialias else -0.75,
    )


def _reduce(name: str, x: Any, axes: Axes, keep_axes: bool) -> Any:
    if axes is not None and len(_listed(axes)) == 0:  # As in NumPy, no axes are not all axes.
        return apply(name, unsqueeze(x, 0), [0], False)
    return apply(name, x, _listed(axes), keep_axes)


# Elementwise operators that have defaults or named arguments. The others are in _elementwise.py.


@operator
def cast(x: A, dtype: object, *, out: A | None = None) -> A:
    """Floats become integers by truncation, integers narrow by wrapping, and all but zero is true."""
    return apply("cast", x, to_dtype(dtype))


@operator
def leaky_relu(x: A, slope: Operand = 0.01, *, out: A | None = None) -> A:
    """x where it is positive, and slope * x elsewhere. With an array as the slope, this is PReLU."""
    return apply("elementwise", "leaky_relu", [x, slope])


@operator
def elu(x: A, alpha: Operand = 1.0, *, out: A | None = None) -> A:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return apply("elementwise", "elu", [x, alpha])


@operator
def celu(x: A, alpha: Operand = 1.0, *, out: A | None = None) -> A:
    """x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""
    return apply("elementwise", "celu", [x, alpha])


@operator
def selu(x: A, alpha: Operand = 1.6732632423543772, scale: Operand = 1.0507009873554805, *, out: A | None = None) -> A:
    """scale * elu(x, alpha)."""
    return apply("elementwise", "selu", [x, alpha, scale])


@operator
def hard_sigmoid(x: A, slope: Operand = 1 / 6, offset: Operand = 0.5, *, out: A | None = None) -> A:
    """slope * x + offset, clipped to 0 and 1."""
    return apply("elementwise", "hard_sigmoid", [x, slope, offset])


@operator
def clip(x: A, low: Operand = None, high: Operand = None, *, out: A | None = None) -> A:
    """x, raised to `low` and then lowered to `high`. Either may be left out."""
    if low is not None and high is not None:
        return apply("elementwise", "clip", [x, low, high])
    if low is not None:
        return apply("elementwise", "maximum", [x, low])
    return x if high is None else apply("elementwise", "minimum", [x, high])


@operator
def where(condition: A, if_true: Operand, if_false: Operand, *, out: A | None = None) -> A:
    """Chooses by a boolean array. If both choices are numbers, the result is f32."""
    return apply("elementwise", "where", [condition, if_true, if_false])


# Shapes and movement


@operator
def shape_of(x: A, *, out: A | None = None) -> A:
    """The sizes of x, as an s64 array."""
    return apply("shape_of", x)


@operator
def reshape(x: A, shape: Sizes, *, out: A | None = None) -> A:
    """One size may be -1."""
    return apply("reshape", x, _sizes(shape), False)


@operator
def transpose(x: A, order: Sequence[int] | None = None, *, out: A | None = None) -> A:
    """Axis i of the result is axis order[i] of x. By default the axes are reversed."""
    return apply("transpose", x, _listed(order))


@operator
def expand(x: A, shape: Sizes, *, out: A | None = None) -> A:
    """Broadcasts x and the shape against each other."""
    return apply("expand", x, _sizes(shape))


@operator
def squeeze(x: A, axes: PerAxis, *, out: A | None = None) -> A:
    """Removes axes of size 1."""
    return apply("squeeze", x, _listed(axes))


@operator
def unsqueeze(x: A, axes: PerAxis, *, out: A | None = None) -> A:
    """Adds axes of size 1. The axes are those of the result."""
    return apply("unsqueeze", x, _listed(axes))


@operator
def slice(x: A, axes: PerAxis, starts: Sizes, ends: Sizes, steps: Sizes = 1, *, out: A | None = None) -> A:
    """As Python's start:end:step on each of the axes."""
    count = len(_listed(axes))
    return apply("slice", x, _listed(axes), _sizes(starts, count), _sizes(ends, count), _sizes(steps, count))


@operator
def concat(parts: Sequence[A], axis: int = 0, *, out: A | None = None) -> A:
    """Joins arrays along an axis that they have."""
    return apply("concat", parts, axis)


@operator
def pad(
    x: A,
    before: Sizes,
    after: Sizes,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    fill: Operand = 0,
    *,
    out: A | None = None,
) -> A:
    """One amount for each axis, on each side. A negative amount crops."""
    rank = typing.cast(Value, x).ndim
    return apply("pad", x, _sizes(before, rank), _sizes(after, rank), _choose(_core.ops.PadMode, "mode", mode), fill)


@operator
def arange(start: Operand, limit: Operand, step: Operand = 1, *, out: Array = None) -> Array:
    """start, start + step and so on, short of the limit. Numbers alone give s64, or f32 if one is a float."""
    bounds = [bound.value if isinstance(bound, Size) else bound for bound in (start, limit, step)]
    if graph_of(bounds) is not None:
        return apply("arange", *bounds)
    if step == 0:
        raise Error("arange: the step is 0")
    numbers = np.arange(start, limit, step)
    return numbers.astype(np.float32 if numbers.dtype.kind == "f" else np.int64)


@operator
def gather(x: A, indices: Array, axis: int = 0, *, out: A | None = None) -> A:
    """As NumPy's take: the indices' axes replace x's axis. Negative indices count from the end."""
    return apply("gather", x, indices, axis)


@operator
def gather_elements(x: A, indices: Array, axis: int, *, out: A | None = None) -> A:
    """As PyTorch's gather: the result has the indices' shape."""
    return apply("gather_elements", x, indices, axis)


@operator
def gather_nd(x: A, indices: Array, batch_axes: int = 0, *, out: A | None = None) -> A:
    """As ONNX's GatherND: the indices' last axis holds coordinates."""
    return apply("gather_nd", x, indices, batch_axes)


def _scatter(name: str, x: Any, indices: Array, updates: Operand, mode: ScatterMode, axis: int) -> Any:
    if not isinstance(updates, Value):
        updates = x.graph.scalar(updates, x.dtype)
    rule = _choose(_core.ops.ScatterMode, "mode", mode)
    return apply(name, x, indices, updates, *((rule, axis) if name == "scatter_nd" else (axis, rule)))


@operator
def scatter(
    x: A, indices: Array, updates: Operand, axis: int = 0, mode: ScatterMode = "set", *, out: A | None = None
) -> A:
    """A copy of x with updates at the places that `gather` would read. With "add", this is PyTorch's index_add."""
    return _scatter("scatter", x, indices, updates, mode, axis)


@operator
def scatter_elements(
    x: A, indices: Array, updates: Operand, axis: int, mode: ScatterMode = "set", *, out: A | None = None
) -> A:
    """As PyTorch's scatter. Updates to one place are applied in order."""
    return _scatter("scatter_elements", x, indices, updates, mode, axis)


@operator
def scatter_nd(
    x: A, indices: Array, updates: Operand, mode: ScatterMode = "set", batch_axes: int = 0, *, out: A | None = None
) -> A:
    """As ONNX's ScatterND: the indices' last axis holds coordinates."""
    return _scatter("scatter_nd", x, indices, updates, mode, batch_axes)


# Reductions


@operator
def reduce_sum(x: A, axes: Axes = None, keep_axes: bool = False, *, out: A | None = None) -> A:
    """The sum over the axes; by default, over all."""
    return _reduce("reduce_sum", x, axes, keep_axes)


@operator
def reduce_mean(x: A, axes: Axes = None, keep_axes: bool = False, *, out: A | None = None) -> A:
    """The mean over the axes; by default, over all."""
    return _reduce("reduce_mean", x, axes, keep_axes)


@operator
def reduce_prod(x: A, axes: Axes = None, keep_axes: bool = False, *, out: A | None = None) -> A:
    """The product over the axes; by default, over all."""
    return _reduce("reduce_prod", x, axes, keep_axes)


@operator
def reduce_max(x: A, axes: Axes = None, keep_axes: bool = False, *, out: A | None = None) -> A:
    """The maximum (on booleans, "any") over the axes; by default, over all."""
    return _reduce("reduce_max", x, axes, keep_axes)


@operator
def reduce_min(x: A, axes: Axes = None, keep_axes: bool = False, *, out: A | None = None) -> A:
    """The minimum (on booleans, "all") over the axes; by default, over all."""
    return _reduce("reduce_min", x, axes, keep_axes)


@operator
def reduce_variance(x: A, axes: Axes = None, keep_axes: bool = False, *, out: A | None = None) -> A:
    """The mean of squared distances from the mean over the axes; by default, over all."""
    return _reduce("reduce_variance", x, axes, keep_axes)


@operator
def argmax(x: A, axis: int, keep_axis: bool = False, last: bool = False, *, out: A | None = None) -> A:
    """The s64 index of the first (or last) maximum. NaN counts as the maximum."""
    return apply("argmax", x, axis, keep_axis, last)


@operator
def argmin(x: A, axis: int, keep_axis: bool = False, last: bool = False, *, out: A | None = None) -> A:
    """The s64 index of the first (or last) minimum. NaN counts as the minimum."""
    return apply("argmin", x, axis, keep_axis, last)


@operator
def cumsum(x: A, axis: int, *, out: A | None = None) -> A:
    """The running sums along an axis."""
    return apply("cumsum", x, axis)


# Normalization


@operator
def softmax(x: A, axis: int = -1, *, out: A | None = None) -> A:
    """exp(x), divided by its sum along the axis."""
    return apply("softmax", x, axis)


@operator
def log_softmax(x: A, axis: int = -1, *, out: A | None = None) -> A:
    """The logarithm of softmax, without its underflow."""
    return apply("log_softmax", x, axis)


@operator
def layer_norm(
    x: A, scale: Array = None, shift: Array = None, epsilon: float = 1e-5, first_axis: int = -1, *, out: A | None = None
) -> A:
    """Normalizes over the axes from `first_axis` on. Scale and shift broadcast against x."""
    return apply("layer_norm", x, scale, shift, epsilon, first_axis)


@operator
def rms_norm(x: A, scale: Array = None, epsilon: float = 1e-5, first_axis: int = -1, *, out: A | None = None) -> A:
    """Divides by the root mean square over the axes from `first_axis` on."""
    return apply("rms_norm", x, scale, epsilon, first_axis)


@operator
def group_norm(
    x: A, groups: int, scale: Array = None, shift: Array = None, epsilon: float = 1e-5, *, out: A | None = None
) -> A:
    """Normalizes each group of channels of each image. Scale and shift have one element for each channel."""
    return apply("group_norm", x, groups, scale, shift, epsilon)


@operator
def instance_norm(x: A, scale: Array = None, shift: Array = None, epsilon: float = 1e-5, *, out: A | None = None) -> A:
    """Normalizes each channel of each image."""
    return apply("instance_norm", x, scale, shift, epsilon)


@operator
def batch_norm(
    x: A,
    mean: Array,
    variance: Array,
    scale: Array = None,
    shift: Array = None,
    epsilon: float = 1e-5,
    *,
    out: A | None = None,
) -> A:
    """Normalizes each channel with the given statistics."""
    return apply("batch_norm", x, mean, variance, scale, shift, epsilon)


@operator
def layer_norm_training(
    x: A,
    scale: Array = None,
    shift: Array = None,
    epsilon: float = 1e-5,
    first_axis: int = -1,
    *,
    out: Sequence[A] | None = None,
) -> tuple[A, A, A]:
    """`layer_norm`, and from the same pass each row's mean and biased variance, in f32 unless x is f64."""
    return tuple(apply("layer_norm_training", x, scale, shift, epsilon, first_axis))


@operator
def rms_norm_training(
    x: A, scale: Array = None, epsilon: float = 1e-5, first_axis: int = -1, *, out: Sequence[A] | None = None
) -> tuple[A, A]:
    """`rms_norm`, and from the same pass each row's mean square."""
    return tuple(apply("rms_norm_training", x, scale, epsilon, first_axis))


@operator
def group_norm_training(
    x: A,
    groups: int,
    scale: Array = None,
    shift: Array = None,
    epsilon: float = 1e-5,
    *,
    out: Sequence[A] | None = None,
) -> tuple[A, A, A]:
    """`group_norm`, and from the same pass the mean and the biased variance, as [batch, groups]."""
    return tuple(apply("group_norm_training", x, groups, scale, shift, epsilon))


@operator
def batch_norm_training(
    x: A, scale: Array = None, shift: Array = None, epsilon: float = 1e-5, *, out: Sequence[A] | None = None
) -> tuple[A, A, A]:
    """Normalizes with the batch's own statistics. Returns the output, the mean and the biased variance."""
    return tuple(apply("batch_norm_training", x, scale, shift, epsilon))


@operator
def lrn(x: A, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, *, out: A | None = None) -> A:
    """x / (bias + alpha * (the sum of squares over `size` channels) / size) ** beta, with ONNX's window."""
    return apply("lrn", x, size, alpha, beta, bias)


# Products and windows. Images are N, C, then 1 to 3 spatial axes, whatever their order in memory.


@operator
def matmul(a: A, b: Array, *, out: A | None = None) -> A:
    """As NumPy's matmul."""
    return apply("matmul", a, b)


@operator
def conv(
    x: A,
    weights: Array,
    bias: Array = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: A | None = None,
) -> A:
    """Convolution in 1 to 3 dimensions. Weights are [outputs, inputs / groups, kernel...]."""
    return apply("conv", x, weights, bias, _window(x, stride, padding, dilation), groups)


@operator
def conv_transpose(
    x: A,
    weights: Array,
    bias: Array = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    out: A | None = None,
) -> A:
    """Transposed convolution. Weights are [inputs, outputs / groups, kernel...]. Padding crops the output."""
    extra = _listed(output_padding, typing.cast(Value, x).ndim - 2)
    return apply("conv_transpose", x, weights, bias, _window(x, stride, padding, dilation), groups, extra)


@operator
def max_pool(
    x: A,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    out: A | None = None,
) -> A:
    """The maximum of each window. By default the stride is the kernel's size."""
    window = _window(x, kernel if stride is None else stride, padding, dilation)
    return apply("max_pool", x, _listed(kernel, typing.cast(Value, x).ndim - 2), window, ceil_mode)


@operator
def average_pool(
    x: A,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
    *,
    out: A | None = None,
) -> A:
    """The mean of each window. By default the stride is the kernel's size, and padding is not counted."""
    window = _window(x, kernel if stride is None else stride, padding, dilation)
    return apply("average_pool", x, _listed(kernel, typing.cast(Value, x).ndim - 2), window, ceil_mode, count_padding)


@operator
def resize(
    x: A,
    shape: Sizes,
    mode: ResizeMode = "nearest",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "half_down",
    *,
    antialias: bool = False,
    out: A | None = None,
) -> A:
    """As ONNX's Resize, to one size for each axis of x. PyTorch's "nearest" is "asymmetric" with "floor".

    `antialias` widens the filter when shrinking, as in PyTorch and Pillow.
    """
    return apply("resize", x, _sizes(shape), _resampling(mode, coordinates, rounding, antialias))


@operator
def rescale(
    x: A,
    scales: Sequence[float] | Array,
    mode: ResizeMode = "nearest",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "half_down",
    *,
    antialias: bool = False,
    out: A | None = None,
) -> A:
    """As `resize`, by one factor for each axis of x. Sizes round down."""
    if isinstance(scales, Sequence):
        scales = typing.cast(Value, x).graph.constant(np.array(scales, np.float64))
    return apply("rescale", x, scales, _resampling(mode, coordinates, rounding, antialias))


@operator
def grid_sample(
    x: A,
    grid: Array,
    mode: ResizeMode = "linear",
    border: Literal["zeros", "edge", "reflect"] = "zeros",
    units: Literal["edges", "centres", "pixels"] = "edges",
    *,
    out: A | None = None,
) -> A:
    """As PyTorch's: x is [N, C, spatial...] and the grid [N, places..., coordinates], the last axis's first.

    The grid's -1 and 1 are the image's "edges" or its corner pixels' "centres"; or it counts "pixels" from 0.
    """
    ops = _core.ops
    choices = _choose(ops.Mode, "mode", mode), _choose(ops.Border, "border", border), _choose(ops.Units, "units", units)
    return apply("grid_sample", x, grid, ops.GridSampling(*choices))


@operator
def attention(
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
    """softmax(q @ k.mT * scale + mask) @ v, in linear memory, on [..., heads, positions, head size].

    A float mask is added to the scores; a boolean one keeps where true. With `causal`, query i sees keys 0 to i.
    With a `window` of (before, after), it sees none but i - before to i + after; None is no bound.
    The default scale is 1 / sqrt(head size). Keys and values may have fewer heads than the queries.
    """
    return apply("attention", q, k, v, mask, _attention_options(causal, scale, window))
