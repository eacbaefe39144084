"""Each operator's Python arguments reach the library, on arrays and on traced values alike.

The operators that NumPy lacks are in test_torch.py, and the numerics are tested in C++.
"""

import ast
import inspect
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kiln

random = np.random.default_rng(0)
X = random.standard_normal((2, 4, 5), np.float32)
ROW, CHANNEL = random.standard_normal((2, 5), np.float32), random.uniform(1, 2, (4, 4)).astype(np.float32)
INDICES = np.array([[1, -1], [0, 3]])


def normalized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def per_channel(x, scale, shift):
    return x * scale[:, None] + shift[:, None]


CASES = [
    (lambda x: kiln.sub(1, x), 1 - X),
    (lambda x: kiln.maximum(x, ROW[0]), np.maximum(X, ROW[0])),
    (lambda x: kiln.mul(x, np.float64(2)), X * 2),
    (lambda x: kiln.where(kiln.greater(x, 0), x, -1), np.where(X > 0, X, -1)),
    (lambda x: kiln.cast(x, np.int32), X.astype(np.int32)),
    (lambda x: kiln.leaky_relu(x), np.where(X > 0, X, X / 100)),
    (lambda x: kiln.elu(x, alpha=2), np.where(X > 0, X, 2 * np.expm1(X))),
    (lambda x: kiln.hard_sigmoid(x, offset=0.4), np.clip(X / 6 + 0.4, 0, 1)),
    (lambda x: kiln.clip(x, -0.5, 1), np.clip(X, -0.5, 1)),
    (lambda x: kiln.clip(x, low=0), np.maximum(X, 0)),
    (lambda x: kiln.clip(x, high=0), np.minimum(X, 0)),
    (lambda x: kiln.shape_of(x), np.array(X.shape)),
    (lambda x: kiln.reshape(x, (-1, np.int64(10))), X.reshape(-1, 10)),
    (lambda x: kiln.reshape(x, np.array([8, 5])), X.reshape(8, 5)),
    (lambda x: kiln.transpose(x, (1, 0, 2)), X.transpose(1, 0, 2)),
    (lambda x: kiln.expand(x, (3, 1, 1, 1)), np.stack([X] * 3)),
    (lambda x: kiln.squeeze(kiln.unsqueeze(x, (0, -1)), 0), X[..., None]),
    (lambda x: kiln.slice(x, [1, 2], [1, 4], [3, 0], [1, -2]), X[:, 1:3, 4:0:-2]),
    (lambda x: kiln.concat([x, X[:, :1]], axis=1), np.concatenate([X, X[:, :1]], 1)),
    (lambda x: kiln.pad(x, [0, 1, 2], 1, fill=7), np.pad(X, [(0, 1), (1, 1), (2, 1)], constant_values=7)),
    (lambda x: kiln.pad(x, 1, 1, "reflect"), np.pad(X, 1, "reflect")),
    (lambda x: kiln.arange(1, x.shape[2], 2), np.arange(1, 5, 2)),
    (lambda x: kiln.gather(x, INDICES, axis=1), X.take(INDICES, 1)),
    (lambda x: kiln.gather_elements(x, X.argsort(2), 2), np.sort(X, 2)),
    (lambda x: kiln.gather_nd(x, INDICES), X[INDICES[:, 0], INDICES[:, 1]]),
    (lambda x: kiln.reduce_sum(x), X.sum()),
    (lambda x: kiln.reduce_sum(x, ()), X),
    (lambda x: kiln.reduce_mean(x, (0, 2), keep_axes=True), X.mean((0, 2), keepdims=True)),
    (lambda x: kiln.reduce_prod(x, 0), X.prod(0)),
    (lambda x: kiln.reduce_max(x, -1), X.max(-1)),
    (lambda x: kiln.reduce_min(x, 1), X.min(1)),
    (lambda x: kiln.reduce_variance(x, 1), X.var(1)),
    (lambda x: kiln.argmax(x, 1, keep_axis=True), X.argmax(1, keepdims=True)),
    (lambda x: kiln.argmin(kiln.mul(x, 0), 2, last=True), np.full((2, 4), 4)),
    (lambda x: kiln.cumsum(x, 1), X.cumsum(1)),
    (lambda x: kiln.softmax(x), softmax(X, -1)),
    (lambda x: kiln.log_softmax(x, axis=1), np.log(softmax(X, 1))),
    (lambda x: kiln.layer_norm(x, *ROW), normalized(X, -1) * ROW[0] + ROW[1]),
    (lambda x: kiln.layer_norm(x, shift=ROW[1], epsilon=1, first_axis=1), normalized(X, (1, 2), 1) + ROW[1]),
    (lambda x: kiln.rms_norm(x, ROW[0], 0.5), X / np.sqrt((X**2).mean(-1, keepdims=True) + 0.5) * ROW[0]),
    (lambda x: kiln.group_norm(x, 2), normalized(X.reshape(2, 2, 10), 2).reshape(X.shape)),
    (lambda x: kiln.instance_norm(x, *CHANNEL[:2]), per_channel(normalized(X, 2), *CHANNEL[:2])),
    (
        lambda x: kiln.batch_norm(x, *CHANNEL, epsilon=0),
        per_channel((X - CHANNEL[0, :, None]) / np.sqrt(CHANNEL[1, :, None]), *CHANNEL[2:]),
    ),
    (lambda x: kiln.layer_norm_training(x, *ROW)[1], X.mean(-1)),
    (lambda x: kiln.rms_norm_training(x, first_axis=1)[1], (X**2).mean((1, 2))),
    (lambda x: kiln.group_norm_training(x, 2)[2], X.reshape(2, 2, 10).var(2)),
    (lambda x: kiln.batch_norm_training(x)[0], normalized(X, (0, 2))),
    (lambda x: kiln.batch_norm_training(x)[2], X.var((0, 2))),
    (lambda x: kiln.lrn(x, 1, alpha=2, beta=0.5, bias=3), X / np.sqrt(3 + 2 * X**2)),
    (lambda x: kiln.matmul(x, ROW.T), X @ ROW.T),
    (lambda x: kiln.conv(x, CHANNEL[..., None], stride=2), CHANNEL @ X[..., ::2]),
    (lambda x: kiln.conv(x, CHANNEL[..., None], padding=[(1, 2)]), CHANNEL @ np.pad(X, [(0, 0), (0, 0), (1, 2)])),
    (lambda x: kiln.conv_transpose(x, CHANNEL[..., None]), CHANNEL.T @ X),
    (lambda x: kiln.max_pool(x, 2), X[..., :4].reshape(2, 4, 2, 2).max(3)),
    (lambda x: kiln.max_pool(x, 2, 1, "same"), np.maximum(X, X[..., [1, 2, 3, 4, 4]])),
    (lambda x: kiln.average_pool(x, 2, 1, "same_lower"), (X + X[..., [0, 0, 1, 2, 3]]) / 2),
    (lambda x: kiln.resize(x, (2, 4, 10)), X.repeat(2, 2)),
    (lambda x: kiln.rescale(x, (1, 1, 2)), X.repeat(2, 2)),
    (lambda x: kiln.attention(x, x, x, scale=0.3), softmax(X @ X.swapaxes(1, 2) * 0.3, -1) @ X),
]


@pytest.mark.parametrize("wrap", [lambda function: function, kiln.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("function", "expected"), CASES)
def test_against_numpy(wrap, function, expected):
    assert_allclose(wrap(function)(X), expected, rtol=1e-5, atol=1e-5, strict=True)


def test_every_cpp_operator_is_here(repository):
    header = (repository / "include/kiln/ops.hpp").read_text()
    names = set(re.findall(r"^(?:KILN_API|inline) (?:Value|NormResult) (\w+)\(", header, re.MULTILINE))
    assert "conv" in names
    for name in names - {"elementwise"} | set(kiln._core.elementwise_arities):
        assert isinstance(getattr(kiln, name), kiln.Function), name
        assert getattr(kiln, name).__doc__
        assert "out" in inspect.signature(getattr(kiln, name)).parameters


def test_the_stub_lists_the_elementwise_table(repository):
    stub = ast.parse((repository / "frontends/python/kiln/_elementwise.pyi").read_text())
    names = {node.target.id for node in stub.body if isinstance(node, ast.AnnAssign)}
    assert names == set(kiln._elementwise.__all__)


def test_arrays_are_read_at_each_call(normal):
    x, weights = normal(3, 4), normal(4, 4)
    kiln.matmul(x, weights)
    weights[:] = np.eye(4)
    assert_array_equal(kiln.matmul(x, weights), x)


def test_new_sizes_share_a_program(normal):
    kiln.conv.cache_clear()
    for channels in (3, 5):
        weights = normal(2, channels, 1)
        for length in range(1, 9):
            x = normal(1, channels, length)
            assert_allclose(kiln.conv(x, weights), weights[..., 0] @ x, atol=1e-5)
    assert kiln.conv.cache_size() <= 4


def test_an_open_size_still_broadcasts(normal):
    kiln.add.cache_clear()
    for a, b in [(3, 3), (4, 4), (1, 5), (5, 1), (0, 1)]:
        x, y = normal(a), normal(b)
        assert_array_equal(kiln.add(x, y), x + y)
    with pytest.raises(kiln.Error, match="broadcast"):
        kiln.add(normal(2), normal(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kiln.add(X, X.astype(np.float64)), "f64"),
        (lambda: kiln.add(X, None), "b=None"),
        (lambda: kiln.add(1, 2), r"add can't take"),
        (lambda: kiln.relu([1.0, 2.0]), r"relu can't take"),
        (lambda: kiln.matmul(X, X), "matmul"),
        (lambda: kiln.matmul(X, None), "matmul"),
        (lambda: kiln.softmax(X, axis=3), "axis"),
        (lambda: kiln.softmax(X, axis="last"), "axis='last'"),
        (lambda: kiln.softmax(X, axis={1}), "hashable"),
        (lambda: kiln.conv(X, CHANNEL[..., None], padding="full"), "padding is 'full'; expected one of"),
        (lambda: kiln.conv(X, CHANNEL[..., None], padding=[(1, 2, 3)]), "pair"),
        (lambda: kiln.cast(X, "complex64"), "complex64"),
        (lambda: kiln.gather(X, np.array([2])), "ind"),
        (lambda: kiln.arange(0, 1, 0), "step"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(kiln.Error, match=message):
        call()


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="dim"):
        kiln.softmax(X, dim=0)
