import collections
import functools
import gc
import os
import pickle
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kiln

W = np.random.default_rng(1).standard_normal((6, 6), np.float32)

# Each runs as it is on NumPy's arrays too.
FLOAT_FORMULAS = [
    lambda x: (x + 1) * (2 - x) / 3 + 1 / (abs(x) + 1) - x**2 + 2**-x,
    lambda x: x % 0.75,
    lambda x: x @ W + W[0],
    lambda x: W[0] * (W @ x.swapaxes(1, 2)).mT,
    lambda x: np.float32(2) * x,
    lambda x: ((x > 0) & (x <= 1)) | ~(x >= -1) ^ (W[0] < x),
    lambda x: (x == x[:1]) != (x < 0),
    lambda x: x.T,
    lambda x: x.transpose(1, 0, 2).reshape(-1, 3).transpose((1, 0)),
    lambda x: x.reshape(x.shape[0] * x.shape[1], x.shape[2] // 2, 2),
    lambda x: x.reshape(-1),
    lambda x: x.sum(axis=1) + x.mean() + x.max(axis=(0, 1)) + x.min(-1, keepdims=True)[:, 0] + x[:, :2].prod(1),
    lambda x: x / x.shape[1] ** 0.5,
    lambda x: sum(row for row in x) / len(x),
    lambda x: x[1],
    lambda x: x[-1, 2, -3],
    lambda x: x[:, 1:-1, ::2],
    lambda x: x[::-1, 100:1:-2, -100:100],
    lambda x: x[..., None, 1],
    lambda x: x[None, 0, ..., 3:3],
    lambda x: x[:, : x.shape[1] - 1] + x[:, x.shape[1] - 1, None],
    lambda x: x[:, x.shape[1] // 2 :],
    lambda x: x[np.array([[1, 0], [-1, 1]])],
    lambda x: x * 2 if x.shape[1] == 5 else x,
]


@pytest.mark.parametrize("formula", FLOAT_FORMULAS)
def test_syntax_means_what_it_does_in_numpy(normal, formula):
    function = kiln.jit(formula)
    for shape in [(2, 4, 6), (3, 5, 6), (4, 7, 6)]:  # Exact sizes first, then open ones.
        x = normal(*shape)
        assert_allclose(function(x), formula(x), rtol=1e-5, atol=1e-5, strict=True)


def test_integer_syntax():
    def formula(a, b):
        return a // b, a % b, 7 // b, a & b, a | 1, ~a, a * 2**40

    a, b = np.arange(-7, 8)[:, None], np.array([-3, -1, 2, 5])
    for result, expected in zip(kiln.jit(formula)(a, b), formula(a, b), strict=True):
        assert_array_equal(result, expected, strict=True)


def test_it_fuses(normal):
    function = kiln.jit(lambda x, w, b: kiln.gelu(x @ w + b))
    [step] = function.explain(normal(16, 32), normal(32, 48), b=normal(48))
    assert step.nest == "contract"
    assert "gelu" in step.operators
    assert step.operators in str(step)


def test_arguments_and_results_nest(normal):
    Pair = collections.namedtuple("Pair", "low high")

    @kiln.jit
    def function(pair, *rest, table):
        return {"pair": Pair(pair.low + rest[0], pair.high), "list": [table["a"] - table["b"], None, 3, "text"]}

    a, b, c = normal(3, 4)
    for table in ({"a": a, "b": b}, {"b": b, "a": a}):
        result = function(Pair(a, b), c, table=table)
        assert_array_equal(result["pair"].low, a + c)
        assert_array_equal(result["pair"].high, b)
        assert_array_equal(result["list"][0], a - b)
        assert result["list"][1:] == [None, 3, "text"]


def test_out_follows_the_results_order(normal):
    x, first, second = normal(3, 4)
    result = kiln.jit(lambda x: {"twice": x * 2, "minus": -x})(x, out=(first, second))
    assert result["twice"] is first
    assert_array_equal(first, x * 2)
    assert_array_equal(second, -x)


def test_a_functions_own_out_is_its_argument(normal):
    x = normal(3)
    assert_array_equal(kiln.jit(lambda x, out: x * out)(x, out=2), x * 2)
    assert kiln.jit(functools.partial(kiln.softmax, axis=0))(x, out=x) is x


def test_captured_arrays_are_constants(normal):
    x, captured = normal(2, 5)
    expected = x + captured
    function = kiln.jit(lambda x: x + captured)
    function(x)
    captured[:] = 0
    assert_array_equal(function(x), expected)
    function.cache_clear()
    assert_array_equal(function(x), x)


def test_a_buffer_reused_while_tracing_gives_each_of_its_contents():
    @kiln.jit
    def function(x):
        buffer = np.empty(2, np.float32)
        for number in (1, 10, 1):
            buffer[:] = number
            x = x + buffer
        return x

    assert_array_equal(function(np.zeros(2, np.float32)), [12, 12])


def test_what_traces_again():
    traces = []

    @kiln.jit
    def function(x, factor):
        traces.append(factor)
        return x * factor

    x = np.ones(3, np.float32)
    for factor in (1, 1.0, 0.0, -0.0, np.float32(0), np.float32(-0.0), float("nan")) * 2:
        assert function(x, factor).tobytes() == (x * factor).tobytes()
    assert len(traces) == 7
    for number in range(5):
        assert_array_equal(function(x[::-1], np.array(number, np.float32)), x * number)
    assert len(traces) == 8
    assert function(x.astype(np.float64), 1).dtype == np.float64


def test_one_more_program_serves_all_lengths(normal):
    @kiln.jit
    def positions(x):
        return kiln.cast(kiln.arange(0, x.shape[0]), "float32")[:, None] + (x @ W).reshape(x.shape[0], 2, 3)[:, 1]

    for length in range(1, 20):
        x = normal(length, 6)
        assert_allclose(positions(x), np.arange(length)[:, None] + (x @ W)[:, 3:], atol=1e-5)
    assert positions.cache_size() == 2


def test_the_cache_is_bounded_and_keeps_what_is_used():
    traces = []
    function = kiln.jit(lambda x, tag: (traces.append(tag), -x)[1])
    x = np.ones(1, np.float32)
    for tag in range(200):
        function(x, tag)
        function(x, "favourite")
    assert function.cache_size() == 128
    assert traces.count("favourite") == 1


def test_functions_nest(normal):
    inner = kiln.jit(lambda x, y: x * y)
    outer = kiln.jit(lambda x: inner(x, W) + inner(W, W))
    x = normal(6, 6)
    assert_allclose(outer(x), x * W + W * W, atol=1e-6)
    assert len(outer.explain(x)) == 1


def test_methods_work_and_their_objects_are_freed(normal):
    class Layer:
        def __init__(self, factor):
            self.factor = factor
            self.cycle = kiln.jit(lambda layer, x: x * layer.factor)

        @kiln.jit
        def forward(self, x):
            return x * self.factor

    x = normal(3)
    assert_array_equal(Layer(2).forward(x), x * 2)
    assert_array_equal(Layer(3).forward(x), x * 3)
    layer = Layer(4)
    layer.cycle(layer, x)
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None


def test_operators_pickle_by_name():
    assert pickle.loads(pickle.dumps([kiln.conv, kiln.relu])) == [kiln.conv, kiln.relu]


def test_options(normal):
    x, weights = normal(1, 64, 28, 28), normal(64, 64, 3, 3)
    one, two = (kiln.jit(kiln.conv, threads=threads, direct_arithmetic=True) for threads in (1, 2))
    assert_array_equal(one(x, weights, padding=1), two(x, weights, padding=1, out=np.empty_like(x)))
    steps = kiln.jit(direct_arithmetic=True)(lambda x: kiln.conv(x, weights, padding=1)).explain(x)
    assert "winograd" not in str(steps).lower()
    with pytest.raises(kiln.Error, match="threads"):
        kiln.jit(kiln.relu, threads=-1)(x)


def test_threads_share_a_function():
    function = kiln.jit(lambda x, offset: x * 2 + offset)

    def work(number):
        x = np.arange(1 + number % 7, dtype=np.float32)
        return np.array_equal(function(x, number % 150), x * 2 + number % 150)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(600)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs(normal):
    x = normal(300, 300)
    function = kiln.jit(lambda x: x @ x, threads=2)
    expected = function(x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(120)  # A hang must not outlive the tests.
            status = int(not np.array_equal(function(x), expected))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_an_escaped_value_is_an_error(normal):
    escaped = []
    kiln.jit(lambda x: (escaped.append(x), x)[1])(normal(2))
    for use in (lambda value: value + 1, lambda value: value.shape):
        with pytest.raises(kiln.Error, match="had returned"):
            use(escaped[0])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x > 0 else -x, "kiln.where"),
        (lambda x: np.asarray(x), "no elements"),
        (lambda x: x[2], "index 2 is outside an axis of size 2"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[0.5], "an index is"),
        (lambda x: x[:, np.arange(2)], "an index is"),
        (lambda x: x[::0], "step"),
        (lambda x: x.astype("int32") / 2, "/ takes floats"),
        (lambda x: x // 2, "// takes integers"),
        (lambda x: x.swapaxes(0, 2), "swapaxes"),
        (lambda x: kiln.relu(x, out=W), "out="),
        (lambda x: {x.ndim}, "a result is"),
        (lambda x: kiln.Graph().scalar(1) + x, "different graphs"),
    ],
)
def test_errors_name_the_cause(normal, formula, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.jit(formula)(normal(2, 3))


def test_an_open_size_still_checks_an_index(normal):
    function = kiln.jit(lambda x: x[2])
    for length in (3, 4):
        function(normal(length))
    with pytest.raises(kiln.Error):
        function(normal(2))


def test_an_argument_that_contains_itself():
    endless = []
    endless.append(endless)
    with pytest.raises(kiln.Error, match="contains itself"):
        kiln.concat(endless)
