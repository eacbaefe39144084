"""A case as an ONNX model, for ONNX Runtime and OpenVINO."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from .workload import Workload

OPERATORS = {
    "conv": "Conv",
    "conv_transpose": "ConvTranspose",
    "max_pool": "MaxPool",
    "average_pool": "AveragePool",
    "layer_norm": "LayerNormalization",
    "rms_norm": "RMSNormalization",
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "gelu": "Gelu",
    "mish": "Mish",
    "hard_swish": "HardSwish",
    "add": "Add",
    "mul": "Mul",
}


def to_onnx(workload: Workload, layout: str, spelled_out: bool) -> bytes:
    """Its inputs and output have their axes in memory order, since ONNX has no strides."""
    case, get = workload.case, workload.case.parameters
    nodes: list[Any] = []
    constants = [numpy_helper.from_array(workload.inputs[name], name) for name in case.constants]

    def node(op: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        names = [f"{len(nodes)}.{i}" for i in range(outputs)]
        nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0]

    def constant(value: Any, dtype: Any = np.float32) -> str:
        constants.append(numpy_helper.from_array(np.array(value, dtype), f"constant{len(constants)}"))
        return str(constants[-1].name)

    def reshape(value: str, *shape: int) -> str:
        return node("Reshape", value, constant(shape, np.int64))

    def permute(value: str, order: list[int]) -> str:
        return value if order == sorted(order) else node("Transpose", value, perm=order)

    def port(name: str, value: str) -> Any:
        shape = [case.shapes[name][axis] for axis in workload.order(name, layout)]
        return helper.make_tensor_value_info(value, TensorProto.FLOAT, shape)

    given = {name: permute(name, np.argsort(workload.order(name, layout)).tolist()) for name in workload.inputs}
    operands = [value for name, value in given.items() if name != "other"]
    op, shape, y = case.op, case.shapes["x"], given["x"]
    if "k" in get:
        window: dict[str, Any] = {"kernel_shape": get["k"], "strides": get["s"], "pads": get["p"] * 2}
        extras: dict[str, Any] = {
            "conv": {"dilations": get["d"], "group": get["groups"][0]},
            "average_pool": {"count_include_pad": 1},
        }
        y = node(OPERATORS[op], *operands, **window, **extras.get(op, {}))
    elif op == "matmul":
        y = node("MatMul", *operands[:2])
        y = node("Add", y, "bias") if "bias" in given else y
    elif op == "attention" and spelled_out:
        batch, heads, keys, width = case.shapes["k"]
        y = node("MatMul", reshape(y, batch, heads, -1, width), permute("k", [0, 1, 3, 2]))
        y = node("Mul", y, constant(width**-0.5))
        if "causal" in case.flags:
            y = node("Add", y, constant(np.tile(np.triu(np.full((shape[2], keys), -1e9), 1), (shape[1] // heads, 1))))
        y = node("Softmax", node("Add", y, "mask") if "mask" in given else y)
        y = reshape(node("MatMul", y, "v"), *shape)
    elif op == "attention":
        if "mask" in given:  # ONNX Runtime does not broadcast it over the queries.
            operands[3] = node("Expand", "mask", constant((shape[2], 1), np.int64))
        y = node("Attention", *operands, is_causal=int("causal" in case.flags))
    elif op == "softmax":
        y = node("Softmax", y, axis=get["axis"][0])
    elif op in ("layer_norm", "rms_norm"):
        y = node(OPERATORS[op], *operands)
    elif op == "group_norm":
        y = node("GroupNormalization", *operands, num_groups=get["groups"][0])
    elif op == "batch_norm":
        running = constant(np.zeros(shape[1])), constant(np.ones(shape[1]))
        y = node("BatchNormalization", *operands, *running, outputs=3, training_mode=1)
    elif op == "transpose":
        y = permute(y, list(get["order"]))
    elif op == "mean" and case.image and get["axes"] == tuple(range(2, len(shape))):
        y = node("GlobalAveragePool", y)
    elif op in ("sum", "mean"):
        y = node(OPERATORS[op], y, constant(get["axes"], np.int64))
    elif op == "resize":
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}  # The same, and faster.
        options: dict[str, Any] = {"mode": "linear"} if "linear" in case.flags else nearest
        y = node("Resize", y, "", constant([1, 1, *get["scale"] * (len(shape) - 2)]), **options)
    for name in case.epilogue:
        if name == "silu":
            y = node("Mul", y, node("Sigmoid", y))
        elif name == "gelu_tanh":
            y = node("Gelu", y, approximate="tanh")
        else:
            y = node(OPERATORS[name], y, *([given["other"]] if name in ("add", "mul") else []))
    inputs = [port(name, name) for name in given if name not in case.constants]
    output = port("y", permute(y, workload.order("y", layout)))
    graph = helper.make_graph(nodes, "case", inputs, [output], constants)
    # Fusions in ONNX Runtime name the versions that they know, so take the oldest that has the operator.
    opset = 23 if op == "rms_norm" or (op == "attention" and not spelled_out) else 21
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10).SerializeToString()
    )
