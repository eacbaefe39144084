"""ResNet-50 and BERT-base with seeded weights agree with the CPU. An OpenCL device that is a CPU gets small ones."""

import numpy as np
import pytest

import kiln


class Weights:
    """Gives each trace of a model the same arrays, in the type that it computes in."""

    def __init__(self, dtype):
        self.random, self.dtype = np.random.default_rng(0), dtype

    def normal(self, *shape, scale, mean=0):
        return kiln.cast(mean + np.float32(scale) * self.random.standard_normal(shape, np.float32), self.dtype)


def resnet(image, dtype, blocks, width):
    weights = Weights(dtype)

    def layer(x, outputs, size, stride=1, gain=1.0):
        inputs = x.shape[1]
        filters = weights.normal(outputs, inputs, size, size, scale=(2 / (inputs * size * size)) ** 0.5)
        mean, shift = (weights.normal(outputs, scale=0.1) for _ in range(2))
        variance, scale = (weights.normal(outputs, scale=0.05 * centre, mean=centre) for centre in (1, gain))
        return kiln.batch_norm(kiln.conv(x, filters, stride=stride, padding=size // 2), mean, variance, scale, shift)

    x = kiln.max_pool(kiln.relu(layer(image.astype(dtype), width, 7, 2)), 3, stride=2, padding=1)
    for stage, count in enumerate(blocks):
        channels = width << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            y = kiln.relu(layer(kiln.relu(layer(x, channels, 1)), channels, 3, stride))
            x = kiln.relu(layer(y, 4 * channels, 1, gain=0.3) + (x if block else layer(x, 4 * channels, 1, stride)))
    return (x.mean((2, 3)) @ weights.normal(x.shape[1], 1000, scale=x.shape[1] ** -0.5)).astype(kiln.f32)


def bert(ids, mask, dtype, layers, heads, words):
    weights, (batch, length), width = Weights(dtype), ids.shape, 64 * heads

    def dense(x, outputs):
        return x @ weights.normal(x.shape[-1], outputs, scale=x.shape[-1] ** -0.5) + weights.normal(outputs, scale=0.1)

    def norm(x):
        return kiln.layer_norm(x, weights.normal(width, scale=0.1, mean=1), weights.normal(width, scale=0.1), 1e-12)

    x = norm(kiln.gather(weights.normal(words, width, scale=1), ids) + weights.normal(length, width, scale=1))
    for _ in range(layers):
        q, k, v = (dense(x, width).reshape(batch, length, heads, 64).transpose(0, 2, 1, 3) for _ in range(3))
        seen = kiln.attention(q, k, v, mask[:, None, None, :]).transpose(0, 2, 1, 3).reshape(batch, length, width)
        x = norm(x + dense(seen, width))
        x = norm(x + dense(kiln.gelu(dense(x, 4 * width)), width))
    return x.astype(kiln.f32)


def is_small(device):
    return kiln.system_info()[device].endswith("on the CPU")


def assert_agrees(model, device, dtype, inputs, sizes):
    if dtype != kiln.f32 and is_small(device):
        pytest.skip("16-bit models are left to real GPUs")
    expected = kiln.jit(model)(*inputs, kiln.f32, *sizes)
    on_device = kiln.jit(model, device=device)
    first, *later = (on_device(*inputs, dtype, *sizes) for _ in range(3))  # The later ones replay a CUDA graph.
    assert np.linalg.norm(first - expected) < (2e-5 if dtype == kiln.f32 else 1e-2) * np.linalg.norm(expected)
    assert all(np.array_equal(first, again) for again in later)


@pytest.mark.parametrize("dtype", [kiln.f32, kiln.f16])
def test_resnet(device, dtype, normal):
    side, *sizes = (32, (2, 1), 8) if is_small(device) else (224, (3, 4, 6, 3), 64)
    assert_agrees(resnet, device, dtype, [normal(2, 3, side, side)], sizes)


@pytest.mark.parametrize("dtype", [kiln.f32, kiln.f16])
def test_bert(device, dtype):
    length, *sizes = (19, 2, 2, 100) if is_small(device) else (128, 12, 12, 30522)
    ids = np.random.default_rng(1).integers(sizes[-1], size=(2, length))
    assert_agrees(bert, device, dtype, [ids, np.arange(length) < np.array([[length], [length - 7]])], sizes)
