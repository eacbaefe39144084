"""Models from ONNX Runtime's quantizers, and the com.microsoft operators, which ONNX's node tests leave out."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_models import Array, floats, make_model, node, port, port_like
from onnxruntime import quantization

import kiln
from kiln.onnx import InferenceSession


def as_defined(model: onnx.ModelProto, feed: dict[str, Array]) -> list[Array]:
    """ONNX Runtime, operator by operator."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def one_node(operator: str, x: Array, others: list[Array | None], dtype: Any, **attributes: Any) -> onnx.ModelProto:
    names = ["" if array is None else f"c{i}" for i, array in enumerate(others)]
    constants = {name: array for name, array in zip(names, others, strict=True) if array is not None}
    domain, _, name = operator.rpartition(".")
    only = node(name, ["x", *names], ["y"], domain=domain, **attributes)
    output = port("y", None, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    model = make_model([only], [port_like("x", x)], [output], constants)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def codes(*shape: int, dtype: Any = np.uint8, most: int = 256) -> Array:
    return np.random.default_rng(shape).integers(0, most, shape).astype(dtype)


def pair(scale: float, zero_point: int) -> list[Array]:
    return [np.array(scale, np.float32), np.array(zero_point, np.uint8)]


IMAGE, IN, OUT = codes(2, 6, 9, 7), pair(0.03, 120), pair(0.05, 100)
# Weights of 7 bits, on which ONNX Runtime's sums are exact on any CPU.
KERNELS, MATRIX = codes(10, 3, 3, 3, dtype=np.int8, most=128) - 64, codes(10, 7, dtype=np.int8, most=128) - 64
COLUMNS = [abs(floats(10)) / 200, np.zeros(10, np.int8)]
BIAS = codes(10, dtype=np.int32, most=2000) - 1000
QUANTIZED = {
    "Conv": ("QLinearConv", IMAGE, [*IN, KERNELS, *COLUMNS, *OUT, BIAS], {"group": 2, "pads": [1, 0, 2, 1]}),
    "MatMul": ("QLinearMatMul", IMAGE, [*IN, MATRIX.T, *COLUMNS, *OUT], {}),
    "Gemm": ("com.microsoft.QGemm", IMAGE[0, 0], [*IN, MATRIX, *COLUMNS, BIAS, *OUT], {"transB": 1, "alpha": 0.5}),
    "Add": ("com.microsoft.QLinearAdd", IMAGE, [*IN, codes(6, 1, 7), *pair(0.0213, 7), *OUT], {}),
    "Mul": ("com.microsoft.QLinearMul", IMAGE, [*IN, codes(7), *pair(0.0113, 7), *OUT], {}),
    "Sigmoid": ("com.microsoft.QLinearSigmoid", IMAGE, [*IN, *pair(1 / 256, 0)], {}),
    "LeakyRelu": ("com.microsoft.QLinearLeakyRelu", IMAGE, [*IN, *OUT], {"alpha": 0.23}),
    "Softmax": ("com.microsoft.QLinearSoftmax", IMAGE, [*IN, *pair(1 / 256, 0)], {"axis": 2, "opset": 13}),
    "OldSoftmax": ("com.microsoft.QLinearSoftmax", IMAGE, [*IN, *pair(1 / 256, 0)], {"axis": 2, "opset": 11}),
    "GlobalAveragePool": ("com.microsoft.QLinearGlobalAveragePool", IMAGE, [*IN, *pair(0.0071, 99)], {}),
    "AveragePool": (
        "com.microsoft.QLinearAveragePool",
        IMAGE,
        [*IN, *pair(0.0171, 99)],
        {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]},
    ),
    "Concat": ("com.microsoft.QLinearConcat", OUT[0], [OUT[1], IMAGE, *IN, IMAGE[:, :2], *OUT], {"axis": 1}),
    "Where": ("com.microsoft.QLinearWhere", IMAGE > 99, [IMAGE, *IN, IMAGE[::-1], *OUT, *OUT], {}),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_operator(name: str) -> None:
    operator, x, others, attributes = QUANTIZED[name]
    model = one_node(operator, x, others, np.uint8, **attributes)
    [actual], [expected] = InferenceSession(model.SerializeToString()).run(None, {"x": x}), as_defined(model, {"x": x})
    assert actual.shape == expected.shape
    assert len(np.unique(expected)) > 8
    differences = abs(actual.astype(int) - expected)
    assert differences.max() <= 1
    assert differences.mean() <= 0.01  # A value near a half may round either way.


@pytest.mark.parametrize("zero_points", [None, "packed", "float"])
@pytest.mark.parametrize(("rows", "depth", "group"), [(1, 128, 32), (5, 100, 32), (40, 96, 16), (3, 20, 64)])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits: int, rows: int, depth: int, group: int, zero_points: str | None) -> None:
    columns, groups = 37, -(-depth // group)

    def packed(values: Array) -> Array:
        count = 8 // bits
        whole = np.pad(values, [(0, 0), (0, -values.shape[1] % count)]).reshape(columns, -1, count)
        return (whole << bits * np.arange(count)).sum(-1).astype(np.uint8)

    weights, scales = codes(columns, groups * group, most=2**bits), floats(columns, groups) / 2**bits
    zeros = codes(columns, groups, most=2**bits) if zero_points else np.full((columns, groups), 2 ** (bits - 1))
    if zero_points == "float":
        zeros = zeros + np.float32(0.25)
    given = {None: None, "packed": zeros.dtype == np.uint8 and packed(zeros), "float": zeros}[zero_points]
    x, bias = floats(2, rows, depth), floats(columns)
    matrix = (weights - zeros.astype(np.float64).repeat(group, 1)) * scales.repeat(group, 1)
    expected = x @ matrix[:, :depth].T + bias

    others = [packed(weights).reshape(columns, groups, -1), scales, given, None, bias]
    for level, low, high in [(0, 0, 1e-6), (4, 1e-4, 1e-2)]:  # Only level 4 rounds x.
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": group, "accuracy_level": level}
        model = one_node("com.microsoft.MatMulNBits", x, others, np.float32, **sizes)
        session = InferenceSession(model.SerializeToString())
        assert low <= np.linalg.norm(session.run(None, {"x": x})[0] - expected) / np.linalg.norm(expected) < high
    if bits == 4:  # The layout above is the one that the operator's owner reads.
        assert np.linalg.norm(as_defined(model, {"x": x})[0] - expected) / np.linalg.norm(expected) < 2e-2


def test_matmul_n_bits_with_too_few_bytes() -> None:
    others = [codes(4, 1, 16), floats(4, 2)]
    model = one_node("com.microsoft.MatMulNBits", floats(1, 64), others, np.float32, K=64, N=4, block_size=32)
    with pytest.raises(kiln.Error, match="fewer than 4 rows of 64 codes"):
        InferenceSession(model.SerializeToString())


def residual_network() -> onnx.ModelProto:
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("MaxPool", ["r1"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["p", "w2", "b1"], ["c2"], pads=[1] * 4),
        node("Add", ["c2", "p"], ["sum"]),
        node("Relu", ["sum"], ["r2"]),
        node("GlobalAveragePool", ["r2"], ["mean"]),
        node("Flatten", ["mean"], ["flat"]),
        node("Gemm", ["flat", "w3", "b3"], ["h"], transB=1),
        node("MatMul", ["h", "w4"], ["y"]),
    ]
    weights = {"w1": floats(32, 3, 3, 3) / 5, "w2": floats(32, 32, 3, 3) / 17, "w3": floats(24, 32) / 6}
    weights |= {"w4": floats(24, 40) / 5, "b1": floats(32), "b3": floats(24)}
    return make_model(nodes, [port("x", ["batch", 3, 12, 12])], [port("y", ["batch", 40])], weights)


@pytest.mark.parametrize("form", ["QDQ QUInt8", "QDQ QInt8", "QOperator QUInt8", "dynamic"])
def test_models_from_the_quantizer_run_in_integers(tmp_path: Path, form: str) -> None:
    feed, path = {"x": floats(4, 3, 12, 12)}, tmp_path / "m.onnx"

    class Reader(quantization.CalibrationDataReader):
        batches = iter([feed])

        def get_next(self) -> dict[str, Array] | None:
            return next(self.batches, None)

    if form == "dynamic":
        quantization.quantize_dynamic(
            residual_network(), path, reduce_range=True, weight_type=quantization.QuantType.QUInt8
        )
    else:
        style, activations = quantization.QuantFormat[form.split()[0]], quantization.QuantType[form.split()[1]]
        options = {"per_channel": True, "reduce_range": True, "activation_type": activations}
        quantization.quantize_static(residual_network(), path, Reader(), style, **options)
    session = InferenceSession(path)
    [actual], [expected] = session.run(None, feed), as_defined(onnx.load(path), feed)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 5e-3
    # Integer sums show in their conversion to float, which is in the same step.
    assert sum("+cast+" in step.operators for step in session.explain(feed) if step.nest == "contract") == 4
