"""Corners where fusion, layouts or integer widths meet."""

import numpy as np
import pytest

import kiln

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("length", [1, 80])
def test_long_kernel_in_small_groups_on_a_broadcast_line(length):
    x, w = np.broadcast_to(floats(1, 8, 1), (1, 8, length)), floats(8, 2, 65)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (0, 0), (32, 32))), 65, axis=2)
    expected = np.einsum("gilk,goik->gol", windows.reshape(4, 2, length, 65), w.reshape(4, 2, 2, 65))
    np.testing.assert_allclose(kiln.conv(x, w, padding=32, groups=4), expected.reshape(1, 8, length), atol=1e-4)


def test_reduction_of_a_scalar_after_a_nest():
    x = np.arange(1, 5, dtype=np.float32).reshape(1, 1, 2, 2)
    assert kiln.jit(lambda x: kiln.reduce_max(kiln.max_pool(x, 2).reshape(())))(x) == 4


def test_gather_across_a_stride_of_two_gigabytes():
    x = np.empty((2, 2**29), np.float32)[:, :8]
    x[:] = np.arange(16).reshape(2, 8)
    assert kiln.gather_elements(x, np.array([[1], [2]]), 1).tolist() == [[1], [10]]


def test_readers_of_a_half_see_one_value():
    def has_maximum(a, b):
        product = a * b
        largest = kiln.reduce_max(kiln.reduce_max(product, 1, True), 0, True)
        return kiln.equal(product, largest)

    assert kiln.jit(has_maximum)(floats(20, 30).astype(np.float16), floats(20, 30).astype(np.float16)).any()


@pytest.mark.parametrize(("size", "kernel"), [(512, 512), (113, 112), (57, 56)])
def test_large_windows_do_not_drift(size, kernel):
    np.testing.assert_allclose(kiln.average_pool(np.full((1, 2, size, size), 0.1, np.float32), kernel), 0.1, rtol=4e-6)


def test_batch_norm_with_one_statistic_for_all_channels():
    x, w, one = floats(1, 3, 5, 5), floats(4, 3, 1, 1), np.ones(1, np.float32)
    fused = kiln.jit(lambda x: kiln.batch_norm(kiln.conv(x, w), one, 4 * one, epsilon=0))(x)
    np.testing.assert_allclose(fused, (kiln.conv(x, w) - 1) / 2, atol=1e-6)


@pytest.mark.parametrize(("keys", "depth"), [(1, 4), (5, 0)])
def test_spelled_out_attention_keeps_its_broadcasts(keys, depth):
    q, k, v, mask = floats(2, depth), floats(depth, keys), floats(5, 3), floats(2, 5)
    result = kiln.jit(lambda q, k, v, mask: kiln.softmax(q @ k + mask) @ v)(q, k, v, mask)
    np.testing.assert_allclose(result, softmax(q @ k + mask) @ v, atol=1e-6)


def test_safe_softmax_keeps_its_rank():
    def attend(q, k, v):
        weights = kiln.softmax(q @ k)
        return kiln.where(kiln.is_nan(weights), np.zeros((1, 1, 1, 1), np.float32), weights) @ v

    assert kiln.jit(attend)(floats(2, 4, 3), floats(2, 3, 5), floats(2, 5, 8)).shape == (1, 2, 4, 8)


@pytest.mark.parametrize("width", [16, 17, 45])
@pytest.mark.parametrize("factor", [2, 3])
def test_upsampling_along_the_contiguous_axis(width, factor):
    x = floats(2, 3, 4, width)
    np.testing.assert_array_equal(kiln.resize(x, (2, 3, 4, width * factor)), x.repeat(factor, axis=3))
    centres = (np.arange(width * factor) + 0.5) / factor - 0.5
    expected = np.apply_along_axis(lambda row: np.interp(centres, np.arange(width), row), 3, x)
    np.testing.assert_allclose(kiln.resize(x, (2, 3, 4, width * factor), mode="linear"), expected, atol=1e-6)


def test_integer_mean_does_not_wrap():
    assert kiln.reduce_mean(np.broadcast_to(np.full(5000, 200, np.uint8), (5000, 5000))) == 200


def test_arange_of_large_integers():
    assert kiln.arange(np.array(2**60), 2**60 + 3).tolist() == [2**60, 2**60 + 1, 2**60 + 2]


@pytest.mark.parametrize("channels_last", [False, True])
def test_growing_concats_share_memory_and_keep_their_values(channels_last):
    weights = [floats(8, 8 * (layer + 1), 3, 3) / 20 for layer in range(4)]

    def dense_block(x):
        features = [kiln.relu(x)]
        for w in weights:
            features.append(kiln.conv(kiln.relu(kiln.concat(features, 1)), w, padding=1))
        return kiln.concat(features, 1), kiln.max_pool(features[1], 2), features[2][:, ::-1, 1:]

    x = floats(2, 9, 11, 8).transpose(0, 3, 1, 2) if channels_last else floats(2, 8, 9, 11)
    for fused, alone in zip(kiln.jit(dense_block)(x), dense_block(x), strict=True):
        np.testing.assert_allclose(fused, alone, atol=1e-5)
