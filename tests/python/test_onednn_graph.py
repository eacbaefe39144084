"""oneDNN's graph interface, on the stand-in and on the real library."""

import ctypes
import re
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path

import numpy as np
import pytest
from onednn import Library, StatusError

TYPES = {"float32": "f32", "int8": "s8", "uint8": "u8", "int32": "s32", "bool": "boolean"}
STRIDED, ANY, CONSTANT = 2, 1, 2
# An operation's kind, its inputs, its outputs and its attributes. Tensors are numbers.
Operation = tuple[str, list[int], list[int], dict[str, object]]


class Logical(ctypes.Structure):
    _fields_ = (
        ("id", c_size_t),
        ("rank", c_int),
        ("dims", c_int64 * 12),
        ("type", c_int),
        ("property", c_int),
        ("layout", c_int),
        ("strides", c_int64 * 12),
    )


@pytest.fixture(scope="module")
def numbers(onednn_paths: tuple[Path, Path]) -> dict[str, int]:
    """The values of the header's enumerators for operations and attributes."""
    header = (onednn_paths[1].parents[1] / "include/oneapi/dnnl/dnnl_graph_types.h").read_text()
    values, value = {}, -1
    for name, given in re.findall(r"^    dnnl_graph_op_(\w+)(?: = (\w+))?,", header, re.MULTILINE):
        value = values[name] = int(given, 0) if given else value + 1
    return values


class Graph:
    def __init__(
        self,
        library: Library,
        numbers: dict[str, int],
        operations: list[Operation],
        inputs: list[np.ndarray],
        types: dict[int, str],
        constants: tuple[int, ...] = (),
    ) -> None:
        self.library, self.types, self.constants = library, types, constants
        self.tensors = dict(enumerate(inputs))
        graph = library.make("graph_graph_create", 1)
        for index, (kind, sources, results, attributes) in enumerate(operations):
            op = library.make("graph_op_create", c_size_t(index), numbers[kind], kind.encode())
            for side, ids in (("input", sources), ("output", results)):
                for id in ids:
                    library.call("graph_op_add_" + side, op, byref(self.logical(id)))
            for name, value in attributes.items():
                start = op, numbers["attr_" + name]
                if isinstance(value, str):
                    library.call("graph_op_set_attr_str", *start, value.encode(), c_size_t(len(value)))
                else:
                    suffix, type = {"b": ("bool", np.uint8), "i": ("s64", np.int64), "f": ("f32", np.float32)}[
                        np.array(value).dtype.kind
                    ]
                    library.call(
                        "graph_op_set_attr_" + suffix,
                        *start,
                        np.array(value, type),
                        c_size_t(np.size(value) if np.ndim(value) or suffix == "bool" else 1),
                    )
            library.call("graph_add_op", graph, op)
        library.call("graph_graph_finalize", graph)
        library.call("graph_graph_filter", graph, 1)
        self.partitions = [
            c_void_p(handle)
            for handle in self.listed("graph_get_partition_num", "graph_get_partitions", graph, c_void_p)
        ]

    def listed(self, counter: str, getter: str, handle: c_void_p, type: type) -> list:
        count = c_size_t()
        self.library.call("graph_" + counter, handle, byref(count))
        self.library.call("graph_" + getter, handle, count, items := (type * count.value)())
        return list(items)

    def logical(self, id: int) -> Logical:
        tensor, array = Logical(), self.tensors.get(id)
        if array is None:
            self.library.call(
                "graph_logical_tensor_init",
                byref(tensor),
                c_size_t(id),
                TYPES[self.types.get(id, "float32")],
                -1,
                STRIDED,
                0,
            )
        else:
            strides = [stride // array.itemsize for stride in array.strides]
            self.library.call(
                "graph_logical_tensor_init_with_strides",
                byref(tensor),
                c_size_t(id),
                TYPES[array.dtype.name],
                array.ndim,
                list(array.shape),
                strides,
                CONSTANT * (id in self.constants),
            )
        return tensor

    def is_supported(self, partition: c_void_p) -> bool:
        self.library.call("graph_partition_is_supported", partition, byref(answer := c_uint8()))
        return bool(answer.value)

    def compile(self, partition: c_void_p) -> tuple[c_void_p, list[list[int]]]:
        ids = [
            [
                port.id
                for port in self.listed(
                    f"partition_get_{side}_ports_num", f"partition_get_{side}_ports", partition, Logical
                )
            ]
            for side in ("input", "output")
        ]
        compiled, lists = self.library.make("graph_compiled_partition_create", partition), []
        for side in ids:
            lists += [
                c_size_t(len(side)),
                (POINTER(Logical) * len(side))(*[ctypes.pointer(self.logical(id)) for id in side]),
            ]
        self.library.call("graph_partition_compile", partition, compiled, *lists, self.library.engine)
        for id in ids[1]:
            self.library.call(
                "graph_compiled_partition_query_logical_tensor", compiled, c_size_t(id), byref(found := Logical())
            )
            memory = np.zeros(max(np.prod(found.dims[: found.rank], dtype=int), 1), self.types.get(id, "float32"))
            self.tensors[id] = np.ndarray(
                found.dims[: found.rank],
                memory.dtype,
                memory,
                0,
                [stride * memory.itemsize for stride in found.strides[: found.rank]],
            )
        return compiled, ids

    def execute(self, compiled: c_void_p, ids: list[list[int]]) -> None:
        lists = []
        for side in ids:
            handles = [
                self.library.make("graph_tensor_create", byref(self.logical(id)), self.library.engine, self.tensors[id])
                for id in side
            ]
            lists += [c_size_t(len(side)), (c_void_p * len(side))(*handles)]
        self.library.call("graph_compiled_partition_execute", compiled, self.library.stream, *lists)

    def run(self) -> dict[int, np.ndarray]:
        for partition in self.partitions:
            self.execute(*self.compile(partition))
        return self.tensors


IMAGE, SMALL, CHANNELS = (2, 6, 7, 4), (2, 3, 4, 4), (4,)
WINDOW = {"strides": [2, 2], "pads_begin": [1, 1], "pads_end": [1, 1]}
FILTER, POOL = WINDOW | {"dilations": [1, 1]}, WINDOW | {"kernel": [3, 3]}
PLANAR = {"data_format": "NCX", "weights_format": "OIX"}
UNARY = {
    **{kind: {} for kind in ["abs", "gelu", "hard_swish", "mish", "relu", "sigmoid", "sqrt", "tanh"]},
    "clamp": {"min": 0.3, "max": 0.6},
    "elu": {"alpha": 0.5},
    "hard_sigmoid": {"alpha": 0.5, "beta": 0.25},
    "softplus": {"beta": 2.0},
}
# A kind, its inputs' shapes, its attributes, and the number of its outputs or their type.
CASES = [
    *((kind, [IMAGE], attributes, 1) for kind, attributes in UNARY.items()),
    *((kind + "_backward", [IMAGE, IMAGE], attributes, 1) for kind, attributes in UNARY.items()),
    *((kind, [IMAGE], {}, 1) for kind in ["exp", "log", "round", "square", "softmax", "log_softmax", "reorder"]),
    *(
        (kind, [IMAGE, CHANNELS], {}, 1)
        for kind in [
            "add",
            "subtract",
            "multiply",
            "divide",
            "maximum",
            "minimum",
            "squared_difference",
            "bias_add",
            "prelu",
        ]
    ),
    *(
        ("reduce_" + kind, [IMAGE], {"axes": [1, -1], "keep_dims": len(kind) == 3}, 1)
        for kind in ["l1", "l2", "max", "mean", "min", "prod", "sum"]
    ),
    ("gelu", [IMAGE], {"mode": "gelu_tanh"}, 1),
    ("leaky_relu", [IMAGE], {"alpha": 0.25}, 1),
    ("tanh_backward", [IMAGE, IMAGE], {"use_dst": False}, 1),
    ("softmax_backward", [IMAGE, IMAGE], {"axis": 2}, 1),
    ("log_softmax_backward", [IMAGE, IMAGE], {}, 1),
    ("prelu_backward", [IMAGE, (1, 1, 1, 4), IMAGE], {}, 2),
    ("greater_equal", [IMAGE, CHANNELS], {}, "bool"),
    ("gen_index", [IMAGE], {"axis": 2}, "int32"),
    ("concat", [IMAGE, (2, 1, 7, 4)], {"axis": 1}, 1),
    ("matmul", [(3, 5, 4), (6, 5), (6,)], {"transpose_a": True, "transpose_b": True}, 1),
    ("quantize", [IMAGE], {"qtype": "per_channel", "axis": 0, "scales": [0.01, 0.02], "zps": [0, 0]}, "int8"),
    ("dynamic_quantize", [IMAGE, (1,)], {}, "int8"),
    ("convolution", [IMAGE, (3, 3, 2, 6), (6,)], FILTER | {"groups": 2}, 1),
    ("convolution", [IMAGE, (5, 6, 3, 2)], FILTER | PLANAR | {"auto_pad": "SAME_UPPER"}, 1),
    ("conv_transpose", [IMAGE, (3, 3, 5, 4), (5,)], FILTER | {"output_padding": [1, 0]}, 1),
    ("conv_transpose", [IMAGE, (6, 2, 3, 3)], FILTER | PLANAR | {"weights_format": "IOX", "groups": 2}, 1),
    ("convolution_backward_data", [SMALL, (3, 3, 4, 4)], FILTER | {"dst_shape": IMAGE}, 1),
    ("convolution_backward_weights", [IMAGE, SMALL], FILTER | {"weights_shape": [3, 3, 4, 4]}, 1),
    ("conv_transpose_backward_data", [(2, 5, 7, 4), (3, 3, 4, 5)], FILTER, 1),
    ("conv_transpose_backward_weights", [SMALL, (2, 5, 7, 4)], FILTER | {"weights_shape": [3, 3, 4, 4]}, 1),
    ("max_pool", [IMAGE], POOL | {"rounding_type": "ceil"}, 1),
    ("max_pool_backward", [IMAGE, SMALL], POOL | {"dilations": [1, 1]}, 1),
    ("avg_pool", [IMAGE], POOL | {"exclude_pad": False}, 1),
    ("avg_pool_backward", [SMALL], POOL | {"exclude_pad": True, "src_shape": IMAGE}, 1),
    ("interpolate", [IMAGE], {"mode": "nearest", "scales": [2.0, 1.5]}, 1),
    ("interpolate_backward", [IMAGE, SMALL], {"mode": "linear", "sizes": [3, 4]}, 1),
    ("batch_norm_inference", [IMAGE, *[CHANNELS] * 4], {"epsilon": 1.0}, 1),
    ("batch_norm_forward_training", [IMAGE, *[CHANNELS] * 4], {"epsilon": 1.0, "momentum": 0.1}, 5),
    ("batch_norm_backward", [IMAGE, IMAGE, *[CHANNELS] * 3], {"epsilon": 1.0}, 3),
    ("layer_norm", [IMAGE, CHANNELS, CHANNELS], {}, 3),
    ("layer_norm_backward", [IMAGE, IMAGE, IMAGE[:3], IMAGE[:3], CHANNELS, CHANNELS], {"epsilon": 1.0}, 3),
    ("group_norm", [IMAGE, CHANNELS, CHANNELS], {"groups": 2}, 3),
    ("rms_norm", [IMAGE, CHANNELS], {}, 1),
]


@pytest.mark.parametrize(("kind", "shapes", "attributes", "results"), CASES, ids=[case[0] for case in CASES])
def test_operations_agree(
    ours: Library, real: Library, numbers: dict[str, int], kind: str, shapes: list, attributes: dict, results: int | str
) -> None:
    generator = np.random.default_rng(0)
    inputs = [
        np.float32(generator.uniform(0.1 if "sqrt" in kind or kind == "log" else -0.9, 2, shape)) for shape in shapes
    ]
    outputs = list(range(10, 10 + (results if isinstance(results, int) else 1)))
    arguments = (
        numbers,
        [(kind, list(range(len(inputs))), outputs, attributes)],
        inputs,
        {} if isinstance(results, int) else {10: results},
    )
    computed, expected = Graph(ours, *arguments).run(), Graph(real, *arguments).run()
    for id in outputs:
        np.testing.assert_allclose(computed[id], expected[id], 1e-4, 1e-5)


def test_quantized_attention_is_one_partition(ours: Library, numbers: dict[str, int]) -> None:
    generator = np.random.default_rng(0)
    q, k = np.float32(generator.normal(size=(2, 3, 5, 8))), generator.integers(-99, 99, (2, 7, 3, 8), np.int8)
    v, mask = np.float32(generator.normal(size=(2, 3, 7, 8))), generator.random((1, 1, 5, 7)) < 0.5
    mask[..., 0, :] = False
    operations = [
        ("matmul", [0, 11], [12], {"transpose_b": True}),
        ("dequantize", [1], [10], {"scales": [0.01], "zps": [3]}),
        ("static_transpose", [10], [11], {"order": [0, 2, 1, 3]}),
        ("select", [3, 12, 4], [13], {}),
        ("softmax", [13], [14], {"axis": -1, "mode": "inf_as_zero"}),
        ("matmul", [14, 2], [15], {}),
        ("static_reshape", [15], [16], {"shape": [0, -1], "special_zero": True}),
    ]
    graph = Graph(ours, numbers, operations, [q, k, v, mask, np.float32([-np.inf])], {})
    assert len(graph.partitions) == 1
    weights = np.exp(q @ ((k - 3.0) * 0.01).transpose(0, 2, 3, 1)) * mask
    np.testing.assert_allclose(
        graph.run()[16], (weights / weights.sum(-1, keepdims=True).clip(1e-30) @ v).reshape(2, -1), atol=1e-5
    )


def test_operations_that_onednn_has_only_in_patterns(ours: Library, numbers: dict[str, int]) -> None:
    x = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)
    graph = Graph(ours, numbers, [("reciprocal", [0], [1], {}), ("bias_add_backward", [1], [2], {})], [x], {})
    np.testing.assert_allclose(graph.run()[2], (1 / x).sum((0, 1)), 1e-6)


def test_a_wildcard_cuts_the_graph(ours: Library, numbers: dict[str, int]) -> None:
    operations = [("relu", [0], [1], {}), ("wildcard", [1], [2], {}), ("tanh", [1], [3], {}), ("add", [2, 3], [4], {})]
    graph = Graph(ours, numbers, operations, [np.float32([-1, 2])], {})
    assert [graph.is_supported(partition) for partition in graph.partitions] == [True, False, True]
    graph.execute(*graph.compile(graph.partitions[0]))
    graph.tensors[2] = graph.tensors[1] * 10
    graph.execute(*graph.compile(graph.partitions[2]))
    np.testing.assert_allclose(graph.tensors[4], [0, 20 + np.tanh(2)], 1e-6)
    with pytest.raises(StatusError):
        Graph(ours, numbers, [("relu", [1], [2], {}), ("relu", [2], [1], {})], [], {})


@pytest.mark.parametrize("caches", [0, 1])
def test_constants_are_kept_only_on_request(ours: Library, numbers: dict[str, int], caches: int) -> None:
    ours.call("graph_set_constant_tensor_cache", caches)
    weights = np.ones((8, 24), np.float32)
    graph = Graph(
        ours, numbers, [("matmul", [0, 1], [2], {})], [np.ones((3, 8), np.float32), weights], {}, constants=(1,)
    )
    compiled = graph.compile(graph.partitions[0])
    graph.execute(*compiled)
    weights *= 2
    graph.execute(*compiled)
    assert (graph.tensors[2] == (8 if caches else 16)).all()
