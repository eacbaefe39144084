"""Devices in Python, on each kind of GPU that is present. What needs PyTorch or CuPy is in test_cuda.py."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto
from onnx_models import make_model, node, port

import kiln


def test_tensors_stay_on_their_device(device, normal):
    x, y = normal(5, 7), normal(7)
    there = kiln.to_device(x, device)
    assert (there.device, there.dtype, there.shape) == (device, kiln.f32, (5, 7))
    total = kiln.add(there, kiln.to_device(y, device))
    assert isinstance(total, kiln.Tensor)
    assert total.device == device
    kiln.synchronize(device)
    assert_array_equal(total.numpy(), x + y)
    assert kiln.add(total, kiln.to_device(y, device), out=there) is there
    assert_array_equal(there.numpy(), x + y + y)
    assert_array_equal(kiln.add(x, y), x + y)


@pytest.mark.parametrize("dtype", ["float64", "float16", "uint8", "int64", "bool"])
def test_any_layout_and_type_goes_there_and_back(device, dtype):
    x = (np.arange(120) % 7).astype(dtype).reshape(2, 3, 4, 5)
    for view in (
        x,
        x.transpose(0, 3, 1, 2),
        x[:, ::-1, 1::2],
        np.broadcast_to(x[:1], x.shape),
        x[:0],
        x[0, 0, 0, 1, ...],
    ):
        assert_array_equal(kiln.to_device(view, device).numpy(), view, strict=True)
    assert_array_equal(np.from_dlpack(kiln.to_device(kiln.to_device(x, device), "cpu")), x)


def test_arguments_on_two_devices_are_refused(device, normal):
    with pytest.raises(kiln.Error, match=f"is on cpu, expected {device}"):
        kiln.add(normal(3), kiln.to_device(normal(3), device))


def test_a_named_device_copies_host_arrays(device, normal):
    weights = normal(6, 4)
    resident = kiln.to_device(weights, device)
    layer = kiln.jit(lambda x: kiln.relu(x @ resident), device=device)
    x = normal(3, 6)
    expected = np.maximum(x @ weights, 0)
    assert_allclose(layer(x), expected, atol=1e-5, strict=True)
    assert_allclose(layer(kiln.to_device(x, device)).numpy(), expected, atol=1e-5)
    out = np.zeros((3, 8), np.float32)
    layer(x, out=out[:, ::2])
    assert_allclose(out[:, ::2], expected, atol=1e-5)
    assert not out[:, 1::2].any()
    assert [step.operators for step in layer.explain(x)] == ["matmul+relu"]
    assert layer.profile(x)[0].seconds > 0


def test_channels_last_stays_so(device, normal):
    x = normal(2, 6, 7, 5).transpose(0, 3, 1, 2)
    result = kiln.jit(kiln.relu, device=device)(x)
    assert result.strides == x.strides
    assert_array_equal(result, np.maximum(x, 0))


def test_a_size_may_come_from_either_side(device, normal):
    x, shape = normal(12), np.int64([3, 4])
    for size in shape, kiln.to_device(shape, device):
        assert_array_equal(kiln.reshape(kiln.to_device(x, device), size).numpy(), x.reshape(3, 4))


def test_a_compiled_graph(device, normal):
    graph = kiln.Graph()
    graph.output(-graph.input("x", "float32", [None]))
    program = kiln.compile(graph, device)
    assert program.device == device
    for x in normal(4), normal(0):
        assert_array_equal(program.run([x])[0], -x)


def test_a_strategy_is_forced(device, normal):
    a, b = normal(64, 256), normal(256, 64)
    product = kiln.jit(kiln.matmul, device=device, strategy="split=2")
    assert "split=2" in product.explain(a, b)[0].plan
    assert_allclose(product(a, b), a @ b, atol=1e-4)


def test_an_onnx_model_whose_inputs_choose_its_graph(device, normal):
    model = make_model(
        [node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)], [port("x", [3, 4]), port("axes", [1], TensorProto.INT64)]
    )
    session = kiln.onnx.InferenceSession(model.SerializeToString(), device)
    x = normal(3, 4)
    for axis in 0, 1:
        feed = {"x": x, "axes": np.int64([axis])}
        assert_allclose(session.run(None, feed)[0], x.sum(axis), atol=1e-6, strict=True)
        assert session.explain(feed)[0].nest == "reduce"
        resident = {name: kiln.to_device(array, device) for name, array in feed.items()}
        assert_allclose(session.run(None, resident)[0].numpy(), x.sum(axis), atol=1e-6)


def test_a_missing_device_says_why(normal):
    with pytest.raises(kiln.Error, match="'cuda:77' is not available: ") as caught:
        kiln.to_device(normal(2), "cuda:77")
    assert caught.value.kind == "unsupported"
    assert kiln.devices()[0] == "cpu"


def test_a_cache_on_the_host_is_copied_back(device, normal):
    q, k, v = normal(1, 2, 3, 8), normal(1, 2, 3, 8), normal(1, 2, 3, 8)
    caches = [[np.zeros((1, 2, 6, 8), np.float32) for _ in range(2)] for _ in range(2)]
    expected = kiln.cached_attention(q, k, v, caches[0], np.int64([1]))
    assert_allclose(
        kiln.jit(kiln.cached_attention, device=device)(q, k, v, caches[1], np.int64([1])), expected, atol=1e-5
    )
    assert caches[1][0].any()
    assert_array_equal(caches[1], caches[0])
