"""Quantization's Python arguments and array types. The numerics are tested in C++."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kiln

random = np.random.default_rng(0)
X = random.standard_normal((5, 96), np.float32)
W = random.standard_normal((96, 40), np.float32)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"])
def test_codes_are_those_of_ml_dtypes(name):
    numbers = np.abs(X) if name == "uint4" else X
    expected = numbers.astype(getattr(ml_dtypes, name))
    codes = kiln.cast(numbers, name)
    assert codes.dtype == expected.dtype
    assert_array_equal(codes.astype(np.float32), expected.astype(np.float32))
    assert_array_equal(kiln.cast(expected, kiln.f32), expected.astype(np.float32))
    assert_array_equal(kiln.unpack(kiln.pack(expected), name).astype(np.float32), expected.astype(np.float32))


def test_torch_lends_and_takes_fp8():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        assert torch.equal(kiln.cast(x, dtype).float(), x.to(dtype).float())
        assert torch.equal(kiln.cast(x.to(dtype), kiln.f32), x.to(dtype).float())
    with pytest.raises(kiln.Error, match=r"kiln\.pack"):
        kiln.cast(x, kiln.s4)


def test_numbers_serve_as_scale_and_zero_point():
    codes = kiln.quantize(np.float32([-9, 0.25, 0.75, 1000]), np.uint8, 0.5, 10)
    assert_array_equal(codes, np.uint8([0, 10, 12, 255]))
    assert_array_equal(kiln.dequantize(codes, 0.5, 10), np.float32([-5, 0, 1, 122.5]))


@pytest.mark.parametrize(("dtype", "symmetric"), [(kiln.s4, True), (kiln.u4, False), (kiln.f8e4m3, True)])
def test_quantized_weights_stay_quantized(dtype, symmetric):
    fit = kiln.fit_quantization(W, dtype, axes=0, group=32, symmetric=symmetric)
    codes = kiln.quantize(W, dtype, *fit)
    rounded = kiln.dequantize(codes, *fit)
    assert np.abs(rounded - W).max() < np.abs(W).max() / 13

    @kiln.jit
    def linear(x):
        return x @ kiln.dequantize(x.graph.constant(codes), *fit)

    assert_allclose(linear(X), X @ rounded, atol=1e-4)
    [step] = linear.explain(X)
    assert f"by {dtype.name}" in step.plan


def test_integer_products():
    a, b = random.integers(0, 256, (1, 7, 9), np.uint8), random.integers(-128, 128, (9, 7), np.int8)
    assert_array_equal(kiln.matmul_integer(a, b, 3, -5), (a.astype(np.int32) - 3) @ (b.astype(np.int32) + 5))
    sums = kiln.conv_integer(a, b[:, :, None], 3, stride=2, padding=2)
    assert_array_equal(sums, b.astype(np.int32) @ np.pad(a.astype(np.int32) - 3, [(0, 0), (0, 0), (2, 2)])[..., ::2])


def test_codes_take_no_arithmetic():
    with pytest.raises(kiln.Error, match="cast or dequantize"):
        kiln.relu(kiln.cast(X, kiln.f8e4m3))
