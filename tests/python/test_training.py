"""`grad` itself, scatters, random numbers, and the backward passes that frameworks call."""

import numpy as np
import pytest
import torch
from gradients import assert_near, on_each_device, randoms, second_axis_last
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import kiln


def test_grad_keeps_structure_and_takes_any_value(normal):
    @kiln.jit
    def gradients(x, unused):
        hidden = x * x
        return kiln.grad(hidden * 3 + kiln.stop_gradient(hidden), {"x": x, "others": (hidden, unused)})

    x = normal(4)
    result = gradients(x, normal(2, 3))
    assert_allclose(result["x"], 6 * x, rtol=1e-6)
    assert_array_equal(result["others"][0], np.full(4, 3))
    assert_array_equal(result["others"][1], np.zeros((2, 3)))


def test_grad_of_a_constant_that_was_folded(normal):
    x, w = normal(3), normal(3)

    def gradient(x):
        weights = x.graph.constant(w)
        return kiln.grad(x * kiln.exp(weights), weights)

    assert_allclose(kiln.jit(gradient)(x), x * np.exp(w), rtol=1e-6)


def test_dynamic_size_that_turns_out_to_broadcast(normal):
    graph = kiln.Graph()
    a, b = (graph.input(name, kiln.f32, [None, 3]) for name in "ab")
    graph.output(kiln.grad(a * b, b))
    program, x = kiln.compile(graph), normal(5, 3)
    assert_allclose(program.run([x, normal(5, 3)])[0], x)
    assert_allclose(program.run([x, normal(1, 3)])[0], x.sum(0, keepdims=True), atol=1e-6)


def test_split_gradient_is_written_once(normal):
    @kiln.jit
    def gradient(x):
        return kiln.grad(kiln.exp(x[:, :40]) + kiln.exp(x[:, 40:]), x)

    x = normal(100, 80)
    assert_allclose(gradient(x), np.exp(x), rtol=1e-6)
    assert sum(step.bytes for step in gradient.explain(x)) < 2.1 * x.nbytes


def test_running_statistics_are_updated_in_place(normal):
    x, mean, variance = normal(8, 5, 40), np.zeros(5, np.float32), np.ones(5, np.float32)
    update = kiln.jit(lambda x, *running: kiln.fused_batch_norm(x, None, None, *running, momentum=0.5)[3:])
    update(x, mean, variance, out=(mean, variance))
    assert_allclose(mean, x.mean((0, 2)) / 2, atol=1e-6)
    assert_allclose(variance, (1 + x.var((0, 2), ddof=1)) / 2, rtol=1e-5)


@pytest.mark.parametrize(("layout", "steps"), [(torch.clone, 1), (second_axis_last, 3)])
def test_batch_norm_has_no_steps_for_its_small_results(layout, steps):
    x, each = map(layout, randoms([8, 64, 16, 16], [64]))
    forward = kiln.jit(lambda x, each: kiln.fused_batch_norm(x, each, each, each, each, relu=True)[:5])
    assert len(forward.explain(x, each)) == steps
    assert len(kiln.batch_norm_backward.explain(x, x, each, each, each)) == steps


def test_an_empty_batch_changes_nothing(normal):
    @kiln.jit
    def step(x, each):
        y, mean, variance, *running, mask = kiln.fused_batch_norm(x, each, each, each, each, relu=True)
        y = kiln.layer_norm(kiln.group_norm(kiln.max_pool(y, 2), 2, each, each), each[:3])
        _, *saved = kiln.batch_norm_backward(x, x, mean, kiln.rsqrt(variance), each, mask=mask)
        return running, [kiln.grad(y, each), *saved]

    each = normal(4)
    running, gradients = step(normal(0, 4, 6), each)
    assert_array_equal(running, [each, each])
    assert_array_equal(gradients, np.zeros((3, 4)))


def test_bits_do_not_depend_on_the_threads(normal):
    def gradients(table, scale, indices):
        return kiln.grad(kiln.sin(kiln.layer_norm(kiln.gather(table, indices), scale, scale)), [table, scale])

    arrays = normal(500, 200), normal(200), np.random.default_rng(0).integers(500, size=3001)
    for one, several in zip(*(kiln.jit(gradients, threads=count)(*arrays) for count in (1, 5)), strict=True):
        assert_array_equal(one, several)


def test_errors():
    graph = kiln.Graph()
    x, n = graph.input("x", kiln.f32, [2, 3]), graph.input("n", kiln.s8, [3])
    seed = graph.input("seed", kiln.s64, [])
    for message, call in {
        "input 0 is s8, expected a float": lambda: kiln.grad(x, n),
        r"seed 0 is f32 \[2, 3\], but its output is f32 \[\]": lambda: kiln.grad(x.sum(), x, x),
        "given 2 seeds for 1 outputs": lambda: kiln.grad(x, x, [x, x]),
        "dequantize has no gradient": lambda: kiln.grad(kiln.dequantize(n, x.sum()), x),
        "traced values": lambda: kiln.grad(np.ones(2), x),
        "probability is 1.5": lambda: kiln.dropout(x, 1.5, seed),
        "the seed is s8": lambda: kiln.random_uniform(n, [2]),
        r"updates are \[2, 3\], expected them to broadcast to \[3\]": lambda: kiln.scatter(x, seed, x),
        "layer_norm_backward: the mean": lambda: kiln.layer_norm_backward(x, x, x, x[:, 0]),
        "both the running mean and": lambda: kiln.fused_batch_norm(x, use_running_statistics=True),
    }.items():
        with pytest.raises(kiln.Error, match=message):
            call()


UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scattered(x, index, updates, mode):
    result = x.copy()
    if mode == "set":
        result[index] = updates
    else:
        UFUNCS[mode].at(result, index, updates)
    return result


def check_scatters(where, mode, dtype, rows):
    random = np.random.default_rng(0)

    def numbers(*shape):
        return (3 * random.standard_normal(shape)).astype(np.int64 if dtype[0] != "f" else dtype).astype(dtype)

    def run(function, *arrays, **options):
        return kiln.jit(lambda *values: function(*values, mode=mode, **options), device=where)(*arrays)

    x, indices, updates = numbers(rows, 37), random.integers(-rows, rows, (2, 9)), numbers(2, 9, 37)
    assert_array_equal(run(kiln.scatter, x, indices, updates), scattered(x, indices, updates, mode))
    turned = run(kiln.scatter, x.T, indices.astype(np.int32), updates.transpose(2, 0, 1), axis=1)
    assert_array_equal(turned.T, scattered(x, indices, updates, mode))
    indices, updates = random.integers(37, size=(rows - 2, 50)), numbers(rows - 2, 50)
    expected = scattered(x, (np.arange(rows - 2)[:, None], indices), updates, mode)
    assert_array_equal(run(kiln.scatter_elements, x, indices, updates, axis=1), expected)
    x, indices, updates = numbers(3, 4, 5, 6), random.integers(-4, 4, (3, 7, 2)), numbers(3, 7, 6)
    expected = scattered(x, (np.arange(3)[:, None], indices[..., 0], indices[..., 1]), updates, mode)
    assert_array_equal(run(kiln.scatter_nd, x, indices, updates, batch_axes=1), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("mode", ["set", *UFUNCS])
def test_scatters_apply_updates_in_order(mode, dtype):
    check_scatters("cpu", mode, dtype, 5)
    check_scatters("cpu", mode, dtype, 2000)


@pytest.mark.parametrize(("mode", "dtype"), [("set", "float16"), ("add", "float32"), ("max", "int64")])
def test_scatters_on_a_gpu(device, mode, dtype):
    check_scatters(device, mode, dtype, 2000)


@on_each_device
def test_many_updates_to_few_places(where, normal):
    add = kiln.jit(lambda *arrays, axis: kiln.scatter(*arrays, axis, "add"), device=where)
    x, indices, updates = normal(5, 3, 7), np.random.default_rng(0).integers(3, size=1001), normal(5, 1001, 7)
    expected = scattered(x.astype(float), (slice(None), indices), updates, "add")
    assert_allclose(add(x, indices, updates, axis=1), expected, atol=2e-5)
    tenths = add(np.zeros(2, np.float32), np.zeros(1 << 20, np.int32), np.float32([0.1]), axis=0)
    assert_allclose(tenths, [0.1 * 2**20, 0], rtol=4e-6)  # One after the other, they would be off by 1%.


def test_layer_norm_backward_on_a_gpu(device, normal):
    arrays = normal(37, 19), normal(37, 19), normal(37), normal(37), normal(19)
    there = kiln.jit(kiln.layer_norm_backward, device=device)(*arrays)
    for actual, expected in zip(there, kiln.layer_norm_backward(*arrays), strict=True):
        assert_allclose(actual, expected, atol=1e-4)


def test_scatter_corners(normal):
    x = normal(4, 3)
    assert_array_equal(kiln.scatter(x, np.zeros(0, np.int64), normal(0, 3)), x)
    assert_array_equal(kiln.scatter(x, np.array([1, 3]), 7.0)[1::2], np.full((2, 3), 7))
    assert np.isnan(kiln.scatter(x, np.array([1, 1]), np.float32([[np.nan], [9]]), mode="max")[1]).all()
    many = kiln.scatter(np.zeros(1, np.float16), np.zeros(4096, np.int32), 1.0, mode="add")
    assert many[0] == 4096  # In f16 the sum would stop at 2048.
    with pytest.raises(kiln.Error, match="index 4 is out of range"):
        kiln.scatter(x, np.array([0, 4]), 1.0)


@on_each_device
def test_random_numbers(where):
    uniform = kiln.jit(kiln.random_uniform, device=where)
    # The published result of Threefry-2x32-20 for a key and a counter of 0.
    assert uniform(np.array(0), [1])[0] == (0x6B200159 >> 8) / 2**24
    assert uniform(np.array(0), [1], kiln.f64)[0] == (0x6B200159 >> 6) / 2**26 + (0x99BA4EFE >> 5) / 2**53
    first, second, third = (uniform(np.array(seed), [300, 1001]).ravel() for seed in (1, 2, 2**32 + 1))
    assert_array_equal(first[:77], kiln.random_uniform(np.array(1), 77))
    assert np.abs(np.histogram(first, 10, (0, 1))[0] / first.size - 0.1).max() < 0.003
    assert np.abs(np.corrcoef([first, second, third, np.roll(first, 1)]) - np.eye(4)).max() < 0.01
    assert uniform(np.array(1), 50_000, kiln.f16).max() == 1 - 2**-11


@on_each_device
@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_dropout(where, probability, normal):
    @kiln.jit(device=where)
    def step(x, dy, seed):
        y, mask = kiln.dropout(x, probability, seed)
        return y, mask, kiln.grad(y, x, dy)

    x, dy = normal(2, 200, 301)
    y, mask, dx = step(x, dy, np.array(5))
    assert abs(mask.mean() - (1 - probability)) < 0.01
    assert_allclose(np.stack([y, dx]) * (1 - probability), np.stack([x, dy]) * mask, rtol=1e-6)
    assert_array_equal(step(np.asfortranarray(x), dy, np.array(5))[1], mask)


def autograd(function, arrays, dy):
    wide = [array.double().requires_grad_() for array in arrays]
    return torch.autograd.grad(function(*wide), wide, dy.double())


def assert_all_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)


@on_each_device
@pytest.mark.parametrize("shape", [(1, 5), (37, 19), (3, 700, 64), (523, 771), (9, 20001)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layer_and_rms_norm_backward(where, shape, dtype):
    x, dy, scale, shift = randoms(shape, shape, shape[-1:], shape[-1:], dtype=dtype)
    inverse = (x.float().var(-1, correction=0) + 1e-5).rsqrt()
    expected = autograd(lambda x, *rest: functional.layer_norm(x, shape[-1:], *rest), [x, scale, shift], dy)
    backward = kiln.jit(kiln.layer_norm_backward, device=where)
    assert_all_near(backward(dy, x, x.float().mean(-1, keepdim=True), inverse, scale), expected)
    expected = autograd(lambda x, scale: functional.rms_norm(x, shape[-1:], scale, 0), [x, scale], dy)
    backward = kiln.jit(kiln.rms_norm_backward, device=where)
    assert_all_near(backward(dy, x, x.float().square().mean(-1).rsqrt(), scale), expected)


@on_each_device
@pytest.mark.parametrize("layout", [torch.clone, second_axis_last])
def test_group_norm_and_max_pool_backward(where, layout):
    x, dy, scale, shift = map(layout, randoms([3, 20, 9, 7], [3, 20, 9, 7], [20], [20]))
    _, mean, variance = kiln.group_norm_training(x, 4)
    actual = kiln.jit(kiln.group_norm_backward, device=where)(dy, x, 4, mean, (variance + 1e-5).rsqrt(), scale)
    assert_all_near(actual, autograd(lambda x, *rest: functional.group_norm(x, 4, *rest), [x, scale, shift], dy))

    indices = kiln.jit(kiln.max_pool_indices, device=where)(x, 3, 1, 1)
    assert torch.equal(indices, functional.max_pool2d(x, 3, 1, 1, return_indices=True)[1])
    actual = kiln.jit(kiln.max_pool_backward, device=where)(dy, x, indices, 3, 1, 1)
    assert_all_near([actual], autograd(lambda x: functional.max_pool2d(x, 3, 1, 1), [x], dy))


@on_each_device
@pytest.mark.parametrize("shape", [(3, 5), (6, 19, 33), (16, 40, 9, 7)])
@pytest.mark.parametrize("layout", [torch.clone, second_axis_last])
@pytest.mark.parametrize("frozen", [False, True])
def test_fused_batch_norm(where, shape, layout, frozen):
    x, residual, dy, scale, shift, mean, variance = map(layout, randoms(*[shape] * 3, *[shape[1:2]] * 4))
    running = [mean.double(), variance.square_().add_(0.1).double()]
    outputs = []

    def reference(x, scale, shift, residual):
        outputs.append(torch.relu(functional.batch_norm(x, *running, scale, shift, not frozen, 0.3) + residual))
        return outputs[0]

    expected = autograd(reference, [x, scale, shift, residual], dy)
    forward = kiln.jit(kiln.fused_batch_norm, device=where)
    y, mean, variance, *updated, mask = forward(x, scale, shift, mean, variance, frozen, 0.3, 1e-5, residual, True)
    assert_all_near([y, *updated], outputs + running)
    bits = np.gcd(shape[0], 8)
    assert_array_equal(mask, np.packbits((y > 0).reshape(-1, bits, *shape[1:]), 1, "little")[:, 0])
    backward = kiln.jit(kiln.batch_norm_backward, device=where)
    assert_all_near(backward(dy, x, mean, (variance + 1e-5).rsqrt(), scale, frozen, mask, True), expected)
