"""Loops, branches, sorting and shapes that depend on data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kiln


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def jit(request):
    if request.param not in kiln.devices():
        pytest.skip(kiln.system_info()[request.param])
    return kiln.jit(device=request.param)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_stacks_by_position(jit, normal, reverse):
    @jit
    def running(x, start):
        def body(states, slices):
            total, other = states
            return [total + slices[0], total], [total + slices[0], total, slices[0], other * 2]

        return kiln.scan(body, [start, start], [x], reverse)

    for steps in (5, 4, 0):
        x, start = normal(steps, 3), normal(3)
        order = slice(None, None, -1 if reverse else 1)
        sums = np.cumsum([start, 0 * start, *x[order]], axis=0, dtype=np.float32)
        last, outputs = running(x, start)
        expected = sums[-1], sums[-2], sums[2:][order], sums[1:-1][order], x, 2 * sums[:-2][order]
        for actual, wanted in zip([*last, *outputs], expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-6, strict=True)


def test_scan_checks_indices_at_every_turn(jit, normal):
    table = normal(4, 3)
    total = jit(lambda ids: kiln.scan(lambda s, i: ([s[0] + kiln.gather(table, i[0])], []), [table[:2]], [ids])[0][0])
    ids = np.array([[0, 1], [3, 3], [2, 0]])
    assert_allclose(total(ids), table[:2] + table[ids].sum(0), rtol=1e-6)
    ids[1, 1] = 9
    with pytest.raises(kiln.Error, match="index 9 is out of range"):
        total(ids)


def test_a_scan_reads_sizes_from_outside(normal):
    graph = kiln.Graph()
    x, count = graph.input("x", kiln.f32, [None, None]), graph.input("count", kiln.s64, [1])
    half = x.shape[1] // 2
    _, outputs = kiln.scan(lambda _, row: ([], [row[0][:half], kiln.expand(row[0][:1], count)]), [], [x])
    for output in outputs:
        graph.output(output)
    program = kiln.compile(graph)
    for given, times in [(normal(3, 8), 2), (normal(5, 3), 2), (normal(5, 3), 4)]:
        halves, firsts = program.run([given, np.array([times])])
        assert_array_equal(halves, given[:, : given.shape[1] // 2], strict=True)
        assert_array_equal(firsts, given[:, :1].repeat(times, 1), strict=True)


def test_nested_scans_have_a_gradient(normal):
    def decayed(x, rate):
        def row(states, slices):
            return kiln.scan(lambda s, element: ([s[0] * rate + element[0]], []), states, slices)[0], []

        return kiln.scan(row, [0 * rate], [x])[0]

    x, rate = normal(3, 4, 2), normal(2)
    dx, drate = kiln.jit(lambda x, rate: kiln.grad(decayed(x, rate), [x, rate]))(x, rate)
    powers = np.arange(11, -1, -1).reshape(3, 4, 1)
    assert_allclose(dx, rate**powers, rtol=1e-5)
    assert_allclose(drate, (x * powers * rate ** (powers - 1.0)).sum((0, 1)), rtol=1e-5)


def test_loop_ends_on_data_and_its_state_grows(jit):
    @jit
    def collatz(start):
        def body(turn, states):
            number, seen = states
            following = kiln.where(kiln.equal(kiln.remainder(number, 2), 0), number // 2, 3 * number + 1)
            return [following, kiln.concat([seen, number], 0)], [turn], kiln.greater(following, 1)

        return kiln.loop(body, [start, start[:0]], most_turns=6, condition=kiln.greater(start, 1))

    for start, last, path in [(5, 1, [5, 16, 8, 4, 2]), (1, 1, []), (7, 26, [7, 22, 11, 34, 17, 52])]:
        (number, seen), (turns,) = collatz(np.array([start]))
        assert (number.tolist(), seen.tolist(), turns.tolist()) == ([last], path, list(range(len(path))))


def test_only_the_chosen_side_runs(jit, normal):
    weights = normal(3, 20)

    @jit
    def choose(x, index):
        is_inside = kiln.less(kiln.reduce_max(index), 2)
        return kiln.branch(is_inside, lambda: [kiln.gather(x, index)], lambda: [x @ weights])[0] + 1

    x = normal(2, 3)
    assert_allclose(choose(x, np.array([1])), x[1:] + 1, rtol=1e-6)
    assert_allclose(choose(x, np.array([7])), x @ weights + 1, atol=1e-5)


def test_a_size_from_heavy_work(jit, normal):
    weights = normal(400, 8)

    @jit
    def counted(x):
        y = x @ weights
        return kiln.arange(0, kiln.reduce_sum(kiln.cast(kiln.greater(y, 0), kiln.s64))), y

    for x in normal(3, 2, 400):
        numbers, y = counted(x)
        assert_allclose(y, x @ weights, atol=1e-4)
        assert_array_equal(numbers, np.arange((y > 0).sum()))


def test_segments_write_into_the_callers_array_and_explain(normal):
    largest = kiln.jit(lambda x: kiln.top_k(kiln.abs(x), 2)[0] * 2)
    x, out = normal(3, 9), np.empty((2, 3), np.float32).T
    assert largest(x, out=out) is out
    assert_array_equal(out, -np.sort(-2 * abs(x))[:, :2])
    assert [step.operators for step in largest.explain(x) if step.nest == "host"] == ["top_k"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8"])
@pytest.mark.parametrize("axis", [0, -1])
def test_sort_is_stable(normal, dtype, axis):
    x = (normal(7, 300) * 9).round().astype(np.int64).astype(dtype)[:, ::-1]
    values, indices = kiln.sort(x, axis)
    assert_array_equal(indices, np.argsort(x, axis, kind="stable"))
    assert_array_equal(values, np.sort(x, axis), strict=True)
    falling = np.argsort(-x.astype(np.float64), axis, kind="stable")
    assert_array_equal(kiln.sort(x, axis, descending=True)[1], falling)
    assert_array_equal(kiln.top_k(x, 5, axis)[1], falling.take(range(5), axis))
    assert_array_equal(kiln.top_k(x, np.array(1), axis, largest=False)[1], indices.take([0], axis))


def test_nan_is_the_largest_and_zeros_are_equal(jit):
    x = np.array([np.nan, 0.0, np.inf, -0.0, -np.inf, -np.nan, -1e-45], np.float32)
    assert jit(lambda x: kiln.sort(x))(x)[1].tolist() == [4, 6, 1, 3, 2, 0, 5]


@pytest.mark.parametrize("shape", [(), (5,), (0, 2), (4, 3, 6)])
def test_nonzero(normal, shape):
    x = np.asarray(np.maximum(normal(*shape), 0)).T
    assert_array_equal(kiln.nonzero(x), np.argwhere(x), strict=True)


@pytest.mark.parametrize(("shape", "axis"), [((50,), 0), ((2, 30, 2), 1), ((0,), 0)])
def test_unique(normal, shape, axis):
    x = normal(*shape).round()
    for actual, expected in zip(kiln.unique(x, axis), np.unique(x, True, True, True, axis), strict=True):
        assert_array_equal(actual, expected)


def test_non_max_suppression():
    boxes = np.array([[[0, 0, 1, 1], [1, 1.1, 0, 0.1], [0, 5, 1, 6], [0, 9, 1, 10]]], np.float32)
    scores = np.array([[[0.8, 0.9, 0.7, 0.1], [0.9, 0.1, 0.1, 0.6]]], np.float32)
    assert kiln.non_max_suppression(boxes, scores, 9, 0.5, 0.2).tolist() == [[0, 0, 1], [0, 0, 2], [0, 1, 0], [0, 1, 3]]
    assert kiln.non_max_suppression(boxes, scores, 2, 0.9).tolist() == [[0, 0, 1], [0, 0, 0], [0, 1, 0], [0, 1, 3]]


def leak(x):
    inside = []
    kiln.scan(lambda _, slices: (inside.extend(slices) or [], slices), [], [x])
    return inside[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: kiln.top_k(x, 4), "top_k: k is 4, but the axis has 3 elements"),
        (lambda x: kiln.sort(x, 2), "sort: axis 2"),
        (lambda x: kiln.scan(lambda s, _: ([s[0][0]], []), [x], [x]), r"state 0 is f32 \[2, 3\], but the body makes"),
        (lambda x: kiln.scan(lambda _, s: ([], s), [], [x, x[0]]), "the sequences have 2 and 3 positions"),
        (lambda x: kiln.scan(lambda _, s: ([], kiln.sort(s[0])), [], [x]), "the body holds 'sort'; use `loop`"),
        (lambda x: kiln.branch(x, list, list), r"the condition is f32 \[2, 3\], expected one boolean"),
        (lambda x: kiln.branch(kiln.is_nan(x[0, 0]), lambda: [x], lambda: [x[0]]), "ranks are static"),
        (
            lambda x: kiln.loop(lambda turn, _: ([], [kiln.arange(0, turn)]), [], x.shape[0], kiln.less(x[0, 0], 9)),
            "at one turn",
        ),
        (
            lambda x: kiln.grad(kiln.branch(kiln.is_nan(x[0, 0]), lambda: [x], lambda: [-x]), [x]),
            "branch has no gradient",
        ),
        (leak, "a value from inside a loop's body is used outside it"),
    ],
)
def test_errors(normal, function, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.jit(function)(normal(2, 3))
