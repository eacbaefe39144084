"""Each operator's gradient, and the gradient of that, against PyTorch's autograd."""

import math
import random
from functools import partial

import pytest
import torch
from gradients import check, on_each_device, randoms
from torch.nn import functional

import kiln

pytestmark = on_each_device

SPECIAL = [0.0, 1.0, -1.0, 3.0, -3.0, 0.5, 75.0, -75.0, math.inf, -math.inf, math.nan]
UNARY = {
    **{
        name: getattr(torch, name)
        for name in [
            "neg",
            "abs",
            "sign",
            "square",
            "reciprocal",
            "floor",
            "ceil",
            "round",
            "trunc",
            "sqrt",
            "rsqrt",
            "exp",
            "expm1",
            "log",
            "log1p",
            "erf",
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "atan",
            "sinh",
            "cosh",
            "tanh",
            "asinh",
            "acosh",
            "atanh",
            "relu",
            "sigmoid",
        ]
    },
    **{
        name: getattr(functional, name)
        for name in ["leaky_relu", "elu", "celu", "selu", "silu", "gelu", "softplus", "softsign", "mish"]
    },
    "log_sigmoid": functional.logsigmoid,
    "normal_cdf": torch.special.ndtr,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "hard_sigmoid": functional.hardsigmoid,
    "hard_swish": functional.hardswish,
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in ["add", "sub", "mul", "div", "fmod", "remainder", "pow", "minimum", "maximum"]
    },
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: torch.where(x > 0, x, alpha * x.expm1()),
    "celu": lambda x, alpha: torch.where(x > 0, x, alpha * (x / alpha).expm1()),
}


def test_every_elementwise_operator_is_listed(where):
    flat = {name for name in kiln._core.elementwise_arities if name.startswith(("is_", "bitwise", "less", "greater"))}
    assert {*UNARY, *BINARY, *flat, "equal", "not_equal", "clip", "where"} == set(kiln._core.elementwise_arities)


@pytest.mark.parametrize("name", UNARY)
def test_unary(where, name):
    x = torch.cat([torch.linspace(-4.1, 4.3, 41), torch.tensor(SPECIAL)])
    # PyTorch's own vector and scalar code disagree on NaN in some, and its GELU of infinity is NaN.
    x = x[:-3] if name.startswith("gelu") else x[:-1] if name.endswith(("elu", "swish")) and name != "relu" else x
    check(getattr(kiln, name), UNARY[name], [x], where)


@pytest.mark.parametrize("name", ["tanh", "gelu", "gelu_tanh", "silu", "mish", "erf", "softplus", "elu", "atan"])
def test_second_derivatives_in_f64(where, name):
    check(getattr(kiln, name), UNARY[name], randoms([19], dtype=torch.float64), where, order=2)


@pytest.mark.parametrize("name", BINARY)
def test_binary(where, name):
    a, b = randoms([3, 1, 7], [5, 1])
    check(getattr(kiln, name), BINARY[name], [a.abs() if name == "pow" else a, b], where)


@pytest.mark.parametrize("name", ["mul", "div", "pow", "minimum", "maximum"])
def test_binary_kinks(where, name):
    values = torch.tensor([0.0, 1.0, -1.0, 2.0, math.inf, math.nan])
    check(getattr(kiln, name), BINARY[name], torch.cartesian_prod(values, values).unbind(1), where)


def test_clip_and_where(where):
    check(kiln.clip, torch.clamp, torch.cartesian_prod(*[torch.tensor([0.0, 1.0, 2.0])] * 3).unbind(1), where)
    a, b = randoms([4, 5], [5])
    check(lambda a, b: kiln.where(a > 0, a, b), lambda a, b: torch.where(a > 0, a, b), [a, b], where)


IMAGE = [2, 6, 7, 9]
WIDE = [2, 19, 6, 5]


def padded(mode):
    return lambda x: functional.pad(x, [3, 2, 1, 4], mode)


def rotated(x, cos, sin):
    a, b, rest = x[..., :3], x[..., 3:6], x[..., 6:]
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def both(function):
    return function, function


CASES = {
    "reshape": (*both(lambda x: x.reshape(4, -1)[None]), [IMAGE]),
    "transpose": (lambda x: x.transpose(2, 0, 3, 1), lambda x: x.permute(2, 0, 3, 1), [IMAGE]),
    "expand": (lambda x: kiln.expand(x, [2, 3, 4]), lambda x: x.expand(2, 3, 4), [[3, 1]]),
    "slice": (*both(lambda x: x[1:, 2:5, 1::3, -4:]), [IMAGE]),
    "empty slice": (*both(lambda x: x[:, 3:3]), [IMAGE]),
    "reversed slice": (lambda x: x[:, 4::-1, ::-2], lambda x: x[:, :5].flip(1, 2)[:, :, ::2], [IMAGE]),
    "split": (*both(lambda x: x[:, :2] * x[:, 4:] + x[:, 2:4]), [IMAGE]),
    "overlapping slices": (*both(lambda x: x[:, :3] * x[:, 3:] * x[:, :3] + x[:, 1:4]), [IMAGE]),
    "one index": (*both(lambda x: x[:, -2]), [IMAGE]),
    "concat": (lambda *x: kiln.concat([*x, x[0]], -1), lambda *x: torch.cat([*x, x[0]], -1), [[3, 2], [3, 0], [3, 5]]),
    "pad": (
        lambda x, fill: kiln.pad(x, [1, -2], [0, 3], fill=fill),
        lambda x, fill: functional.pad(x - fill, [-2, 3, 1, 0]) + fill,
        [[4, 5], []],
    ),
    "pad reflect": (lambda x: kiln.pad(x, [0, 0, 1, 3], [0, 0, 4, 2], "reflect"), padded("reflect"), [IMAGE]),
    "pad edge": (lambda x: kiln.pad(x, [0, 0, 1, 3], [0, 0, 4, 2], "edge"), padded("replicate"), [WIDE]),
    "pad wrap": (lambda x: kiln.pad(x, [0, 0, 1, 3], [0, 0, 4, 2], "wrap"), padded("circular"), [IMAGE]),
    "sum": (*both(lambda x: x.sum((0, 2))), [IMAGE]),
    "sum of all": (*both(lambda x: x.sum()), [IMAGE]),
    "sum of nothing": (*both(lambda x, y: (x * y).sum(0)), [[0, 3], [3]]),
    "mean": (*both(lambda x: x.mean((1, 3), keepdims=True)), [IMAGE]),
    "product": (*both(lambda x: x.prod(1)), [IMAGE]),
    "variance": (lambda x: kiln.reduce_variance(x, [1, 2]), lambda x: x.var((1, 2), correction=0), [IMAGE]),
    "extremes": (lambda x: x.max(1) * x.min(1), lambda x: x.amax(1) * x.amin(1), [IMAGE]),
    "cumsum": (lambda x: kiln.cumsum(x, 2), lambda x: x.cumsum(2), [IMAGE]),
    "matmul": (*both(lambda a, b: a @ b), [[17, 9], [9, 21]]),
    "linear": (*both(lambda x, w, b: x @ w.T + b), [[3, 17, 9], [21, 9], [21]]),
    "batched matmul": (*both(lambda a, b: a @ b), [[2, 1, 5, 4], [3, 4, 6]]),
    "matrix and vectors": (*both(lambda u, m, v: u @ m @ v), [[5], [3, 5, 4], [4]]),
    "softmax": (kiln.softmax, lambda x: x.softmax(-1), [[5, 37]]),
    "log_softmax": (lambda x: kiln.log_softmax(x, 1), lambda x: x.log_softmax(1), [IMAGE]),
    "layer_norm": (kiln.layer_norm, lambda x, w, b: functional.layer_norm(x, [37], w, b), [[3, 11, 37], [37], [37]]),
    "plain layer_norm": (
        lambda x: kiln.layer_norm(x, first_axis=2),
        lambda x: functional.layer_norm(x, [7, 9]),
        [IMAGE],
    ),
    "rms_norm": (kiln.rms_norm, lambda x, w: functional.rms_norm(x, [37], w, 1e-5), [[11, 37], [37]]),
    "group_norm": (
        lambda x, w, b: kiln.group_norm(x, 3, w, b),
        lambda x, w, b: functional.group_norm(x, 3, w, b),
        [IMAGE, [6], [6]],
    ),
    "instance_norm": (
        kiln.instance_norm,
        lambda x, w, b: functional.instance_norm(x, weight=w, bias=b),
        [IMAGE, [6], [6]],
    ),
    "batch_norm": (
        lambda x, m, v, w: kiln.batch_norm(x, m, v * v + 1, w, epsilon=0),
        lambda x, m, v, w: (x - m) * (v * v + 1).rsqrt() * w,
        [[5, 6], [6], [6], [6]],
    ),
    "batch_norm_training": (
        lambda x, w, b: kiln.batch_norm_training(x, w, b)[0],
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True),
        [WIDE, [19], [19]],
    ),
    "lrn": (lambda x: kiln.lrn(x, 3, 0.5), lambda x: functional.local_response_norm(x, 3, 0.5), [IMAGE]),
    "max_pool": (lambda x: kiln.max_pool(x, 3, 2, 1), lambda x: functional.max_pool2d(x, 3, 2, 1), [WIDE]),
    "dilated max_pool": (
        lambda x: kiln.max_pool(x, [2, 3], [3, 1], 1, 2, True),
        lambda x: functional.max_pool2d(x, [2, 3], [3, 1], 1, 2, True),
        [IMAGE],
    ),
    "3-D max_pool": (lambda x: kiln.max_pool(x, 2), lambda x: functional.max_pool3d(x, 2), [[1, 3, 4, 5, 6]]),
    "long max_pool": (lambda x: kiln.max_pool(x, 700, 1), lambda x: functional.max_pool1d(x, 700, 1), [[1, 2, 1500]]),
    "average_pool": (
        lambda x: kiln.average_pool(x, 3, 2, 1, 1, True),
        lambda x: functional.avg_pool2d(x, 3, 2, 1, True, False),
        [WIDE],
    ),
    "wide average_pool": (
        lambda x: kiln.average_pool(x, 5, 1, 2, count_padding=True),
        lambda x: functional.avg_pool2d(x, 5, 1, 2),
        [IMAGE],
    ),
    "nearest": (
        lambda x: kiln.resize(x, [2, 19, 12, 3], "nearest", "asymmetric", "floor"),
        lambda x: functional.interpolate(x, [12, 3]),
        [WIDE],
    ),
    "linear resize": (
        lambda x: kiln.resize(x, [2, 6, 30, 4], "linear"),
        lambda x: functional.interpolate(x, [30, 4], mode="bilinear"),
        [IMAGE],
    ),
    "aligned resize": (
        lambda x: kiln.resize(x, [2, 19, 11, 10], "linear", "align_corners"),
        lambda x: functional.interpolate(x, [11, 10], align_corners=True, mode="bilinear"),
        [WIDE],
    ),
    "rotary_embedding": (kiln.rotary_embedding, rotated, [[2, 5, 8], [5, 3], [5, 3]]),
}


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(where, name):
    ours, theirs, shapes = CASES[name]
    check(ours, theirs, randoms(*shapes), where, order=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["linear", "softmax", "layer_norm", "batch_norm_training", "max_pool", "average_pool"])
def test_16_bit_floats(where, name, dtype):
    ours, theirs, shapes = CASES[name]
    check(ours, theirs, randoms(*shapes, dtype=dtype), where)


def test_ties_and_zeros(where):
    x = torch.tensor([[0.0, 2, 2, -1], [0, 3, 0, 1], [1, 2, 3, 4]])
    check(lambda x: x.prod(1) + x.max(1), lambda x: x.prod(1) + x.amax(1), [x], where)
    image = torch.tensor([[[1, 1, math.nan, 0, math.nan, -math.inf, -math.inf, -math.inf, 2, 2]]])
    check(lambda x: kiln.max_pool(x, 3, 1, 1), lambda x: functional.max_pool1d(x, 3, 1, 1), [image], where)


def test_gathers(where):
    table, weights, x = randoms([11, 37], [4, 6, 7], [5, 6])
    indices = torch.randint(-11, 11, [5, 6], generator=torch.Generator().manual_seed(0))
    check(kiln.gather, lambda x, i: x[i], [table, indices], where, order=2)
    check(lambda x, i: kiln.gather(x, i, 1), lambda x, i: x[:, i], [table, indices], where)
    for some in (indices % 11, indices[:, :1] % 11):
        check(lambda x, i: kiln.gather_elements(x, i, 1), lambda x, i: x.gather(1, i), [table, some], where)
    check(kiln.gather_nd, lambda x, i: x[i[:, 0], i[:, 1]], [weights, indices[:, :2] % 4], where, static=[1])
    check(kiln.grouped_matmul, lambda x, w, i: (x[:, None, None] @ w[i])[:, :, 0], [x, weights, indices % 4], where)


@pytest.mark.parametrize(("mode", "name"), [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")])
def test_scatters(where, mode, name):
    x, updates = ((2 * array).round() for array in randoms([5, 7], [5, 9]))
    indices = torch.randint(7, [5, 9], generator=torch.Generator().manual_seed(0))

    def ours(x, updates, indices):
        return kiln.scatter_elements(x, indices, updates, 1, mode)

    # PyTorch refuses to keep the graph of a product with several zeros.
    updates = updates + (mode == "mul") * (updates == 0) * (torch.arange(9) > 0)
    check(ours, lambda x, updates, i: x.scatter_reduce(1, i, updates, name), [x, updates, indices], where)


def test_replacing_scatter(where):
    arrays = [*randoms([5, 7], [3, 7]), torch.tensor([4, 0, 2])]
    check(lambda x, new, i: kiln.scatter(x, i, new), lambda x, new, i: x.index_copy(0, i, new), arrays, where)


def random_network(seed, library, x, weights):
    """A few layers whose results are used again and again, so that terms meet in every order."""
    is_ours = library is kiln
    layers = [
        lambda a, b: a * b,
        lambda a, b: a + library.tanh(b),
        lambda a, b: a * weights[0] + weights[1],
        lambda a, b: a @ weights.T @ weights / 20 + b,
        lambda a, b: a - b.mean(0),
        lambda a, b: a * b.mean(2, keepdims=True),
        lambda a, b: a + library.sin(b.mean((0, 1))),
        lambda a, b: library.concat([a[..., 7:], b[..., :7]], 2),
        lambda a, b: library.softmax(a, 2) + b,
        lambda a, b: library.softmax(a, 1) + b,
        lambda a, b: (
            kiln.layer_norm(a, weights[0], weights[1]) if is_ours else functional.layer_norm(a, [260], *weights[:2])
        ),
        lambda a, b: kiln.batch_norm_training(a)[0] if is_ours else functional.batch_norm(a, None, None, training=True),
    ]
    choices, values = random.Random(seed), [x]
    for _ in range(7):
        values.append(choices.choice(layers)(values[-1], choices.choice(values)))
    return values[-1]


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(where, seed):
    arrays = randoms([3, 5, 260], [4, 260], dtype=torch.float64)
    check(partial(random_network, seed, kiln), partial(random_network, seed, torch), arrays, where)
