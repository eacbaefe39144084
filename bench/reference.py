"""Each operator's definition in float64, sharing no code with any contestant."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import kiln_bench
import numpy as np
from numpy import ndarray

from .cases import BINARY, Case, Shape


def gelu(x: ndarray) -> ndarray:
    scaled = np.ascontiguousarray(x / np.sqrt(2))
    kiln_bench.erf_in_place(scaled)
    return x * (1 + scaled) / 2


ACTIVATIONS: dict[str, Callable[[ndarray], ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": gelu,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x))) / 2,
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def softmax(x: ndarray, axis: int) -> ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def standardize(x: ndarray, axes: Shape) -> ndarray:
    return np.asarray((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5))


def taps(case: Case, positions: Shape) -> Iterator[tuple[Any, Any]]:
    """For each element of the window: its index in the weights, and what it meets in the padded image."""
    get = case.parameters
    for tap in np.ndindex(get["k"]):
        axes = zip(tap, get["s"], get["d"], positions, strict=True)
        yield (..., *tap), (..., *(slice(t * d, t * d + (count - 1) * s + 1, s) for t, s, d, count in axes))


def slide(case: Case, x: ndarray, w: Any) -> ndarray:
    shape, pads = case.shapes["y"], [(0, 0), (0, 0), *((p, p) for p in case.parameters["p"])]
    if case.op == "conv_transpose":
        y = np.pad(np.zeros(shape), pads)
        for tap, window in taps(case, x.shape[2:]):
            y[window] += (w[tap].T.copy() @ x.reshape(*x.shape[:2], -1)).reshape(y[window].shape)
        return y[tuple(slice(p, p + size) for (p, _), size in zip(pads, shape, strict=True))]
    fill = -np.inf if case.op == "max_pool" else 0.0
    x, y, groups = np.pad(x, pads, constant_values=fill), np.full(shape, fill), case.parameters["groups"][0]
    for tap, window in taps(case, shape[2:]):
        if case.op == "max_pool":
            np.maximum(y, x[window], out=y)
        elif case.op == "average_pool":
            y += x[window] / prod(case.parameters["k"])
        else:
            weights = w[tap].copy().reshape(groups, -1, w.shape[1])
            patch = x[window].reshape(shape[0], groups, w.shape[1], -1)
            y += (weights * patch if w.shape[1] == 1 else weights @ patch).reshape(shape)
    return y


def slide_back(case: Case, given: dict[str, ndarray]) -> ndarray:
    """A convolution's gradient by x or by the weights."""
    shapes, pads = case.forward.shapes, [(0, 0), (0, 0), *((p, p) for p in case.parameters["p"])]
    x, w = np.pad(given.get("x", np.zeros(shapes["x"])), pads), given.get("w", np.zeros(shapes["w"]))
    groups = case.parameters["groups"][0]
    dy = given["dy"].reshape(len(x), groups, len(w) // groups, -1)
    for tap, window in taps(case, shapes["y"][2:]):
        if "by_w" in case.flags:
            patch = x[window].reshape(len(x), groups, w.shape[1], -1)
            w[tap] = (dy @ patch.swapaxes(2, 3)).sum(0).reshape(w.shape[:2])
        else:
            x[window] += (w[tap].reshape(groups, -1, w.shape[1]).swapaxes(1, 2).copy() @ dy).reshape(x[window].shape)
    if "by_w" in case.flags:
        return w
    return x[tuple(slice(p, p + size) for (p, _), size in zip(pads, shapes["x"], strict=True))]


def each_head(case: Case, given: dict[str, ndarray]) -> Iterator[tuple[Any, ndarray, ndarray, ndarray]]:
    """Its index, scores, keys and values."""
    q, k, v, mask = given["x"], given["k"], given["v"], given.get("mask")
    hidden = np.triu(np.full((q.shape[2], k.shape[2]), -np.inf), 1) if "causal" in case.flags else 0
    for batch, head in np.ndindex(q.shape[:2]):
        shared = batch, head * k.shape[1] // q.shape[1]
        scores = q[batch, head] @ k[shared].T / np.sqrt(q.shape[3]) + (hidden if mask is None else mask[batch, 0])
        yield (batch, head), scores, k[shared], v[shared]


def attend(case: Case, given: dict[str, ndarray]) -> ndarray:
    """The output, or its gradient by the queries."""
    y = np.empty_like(given["x"])
    for head, scores, k, v in each_head(case, given):
        weights = softmax(scores, 1)
        if case.is_gradient:
            slopes = given["dy"][head] @ v.T
            y[head] = weights * (slopes - (weights * slopes).sum(1, keepdims=True)) @ k / np.sqrt(k.shape[1])
        else:
            y[head] = weights @ v
    return y


def norm_axes(case: Case) -> Shape:
    return (0, *range(2, len(case.shapes["x"]))) if case.image else (-1,)


def norm_gradient(case: Case, given: dict[str, ndarray]) -> ndarray:
    x, axes = given["x"], norm_axes(case)
    dy, normal = given["dy"] * given["scale"].reshape(-1, *[1] * (x.ndim - 2) * case.image), standardize(x, axes)
    centred = dy - dy.mean(axes, keepdims=True) - normal * (dy * normal).mean(axes, keepdims=True)
    return np.asarray(centred / np.sqrt(x.var(axes, keepdims=True) + 1e-5))


def saved_results(case: Case, inputs: dict[str, ndarray]) -> dict[str, ndarray]:
    """What a gradient takes from the forward pass."""
    given, saved = {name: array.astype(np.float64) for name, array in inputs.items()}, {}
    if case.op == "attention":
        sums = [np.logaddexp.reduce(scores, 1) for _, scores, _, _ in each_head(case, given)]
        saved = {"output": attend(case.forward, given), "log_sum_exp": np.reshape(sums, case.shapes["log_sum_exp"])}
    elif case.op != "conv":
        saved = {"mean": given["x"].mean(norm_axes(case)), "variance": given["x"].var(norm_axes(case))}
    return {name: array.astype(np.float32) for name, array in saved.items()}


def resize(case: Case, x: ndarray) -> ndarray:
    for axis in range(2, x.ndim):
        source = np.clip((np.arange(case.shapes["y"][axis]) + 0.5) / case.size("scale") - 0.5, 0, x.shape[axis] - 1)
        source = source if "linear" in case.flags else np.round(source)
        share = (source % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.take(np.floor(source).astype(int), axis) * (1 - share) + x.take(np.ceil(source).astype(int), axis) * share
    return x


def evaluate(case: Case, inputs: dict[str, ndarray]) -> ndarray:
    given = {name: array.astype(np.float64) for name, array in inputs.items()}
    if case.is_gradient:
        return {"conv": slide_back, "attention": attend}.get(case.op, norm_gradient)(case, given)
    x, get = given["x"], case.parameters
    formulas: dict[str, Callable[[], Any]] = {
        "map": lambda: x,
        "matmul": lambda: x @ given["w"],
        "attention": lambda: attend(case, given),
        "softmax": lambda: softmax(x, get["axis"][0]),
        "layer_norm": lambda: standardize(x, norm_axes(case)),
        "rms_norm": lambda: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
        "group_norm": lambda: standardize(x.reshape(len(x), get["groups"][0], -1), (2,)).reshape(x.shape),
        "batch_norm": lambda: standardize(x, norm_axes(case)),
        "transpose": lambda: x.transpose(get["order"]),
        "sum": lambda: x.sum(get["axes"], keepdims=True),
        "mean": lambda: x.mean(get["axes"], keepdims=True),
        "resize": lambda: resize(case, x),
    }
    y = formulas[case.op]() if case.op in formulas else slide(case, x, given.get("w"))
    for name, combine in (("scale", np.multiply), ("shift", np.add), ("bias", np.add)):
        if name in given:
            y = combine(y, given[name].reshape(-1, *[1] * (y.ndim - 2 if case.image else 0)))
    for name in case.epilogue:
        y = (y + given["other"] if name == "add" else y * given["other"]) if name in BINARY else ACTIVATIONS[name](y)
    return np.asarray(y)


def relative_error(actual: ndarray, expected: ndarray) -> float:
    """In the L2 norm; infinite if an element is not finite."""
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return error if np.isfinite(error) else np.inf
