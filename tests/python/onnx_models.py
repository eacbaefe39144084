"""Builds small ONNX models for the importer's and the command's tests."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Array = np.ndarray[Any, Any]
Shape = Sequence[int | str | None] | None
node = helper.make_node

TYPE_NAMES = "FLOAT DOUBLE FLOAT16 BFLOAT16 INT8 UINT8 INT16 UINT16 INT32 INT64 BOOL"
CODE_NAMES = "FLOAT8E4M3FN FLOAT8E5M2 FLOAT4E2M1 INT4 UINT4"
TYPES = [TensorProto.DataType.Value(name) for name in f"{TYPE_NAMES} {CODE_NAMES}".split()]


def port(name: str, shape: Shape = None, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def port_like(name: str, array: Array) -> onnx.ValueInfoProto:
    return port(name, array.shape, helper.np_dtype_to_tensor_dtype(array.dtype))


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto] = (),
    outputs: Sequence[onnx.ValueInfoProto] = (port("y"),),
    constants: Mapping[str, Array | TensorProto] | None = None,
    opset: int = 21,
    functions: Sequence[onnx.FunctionProto] = (),
) -> onnx.ModelProto:
    initializers = [
        value if isinstance(value, TensorProto) else numpy_helper.from_array(value, name)
        for name, value in (constants or {}).items()
    ]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def make_function(name: str, nodes: Sequence[onnx.NodeProto], **more: Any) -> onnx.FunctionProto:
    """A function from "a" to "b", in the domain "local"."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, opsets, **more)


def make_branch(only_node: onnx.NodeProto) -> onnx.GraphProto:
    return helper.make_graph([only_node], "branch", [], [port(only_node.output[0])])


def floats(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)
