"""oneDNN's C API through ctypes, so that the real library and Kiln's stand-in can be loaded side by side."""

import ctypes
import functools
import os
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

SRC, SRC_1, SRC_2, SRC_3, DST, DST_1, DST_2 = 1, 2, 3, 4, 17, 18, 19
WEIGHTS, WEIGHTS_1, WEIGHTS_2, WEIGHTS_3, BIAS = 33, 34, 35, 36, 41
MEAN, VARIANCE, SCALE, SHIFT, WORKSPACE, SCRATCHPAD, DIFF_SCALE, DIFF_SHIFT = 49, 50, 51, 52, 64, 80, 255, 256
DIFF, MULTIPLE_SRC, SCALES, ZERO_POINTS, DEPTHWISE, POST_OP = 128, 1024, 4096, 8192, 16384, 32768
TRAINING, INFERENCE, BACKWARD, BACKWARD_DATA = 64, 96, 128, 160
INVALID, UNIMPLEMENTED = 2, 3
RUN_TIME = -(2**63)


class StatusError(Exception):
    pass


@dataclass
class Tensor:
    """A tag may also be a list of strides. An output's `elements` are what it holds beforehand."""

    shape: list[int]
    type: str = "f32"
    tag: str | list[int] | None = None
    elements: np.ndarray | None = field(default=None, repr=False)


class Argument(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


def dims(values: list[int]) -> ctypes.Array:
    return (c_int64 * 12)(*values)


def names_of(function: ctypes._CFuncPtr, values: list[int]) -> dict[str, int]:
    function.restype = c_char_p
    return {function(value).decode(): value for value in values}


@functools.cache
def open_library(path: Path) -> ctypes.CDLL:
    """conda's oneDNN may need its own libstdc++, newer than the one that this process has. It then gets a namespace."""
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        dlmopen, new_namespace = ctypes.CDLL(None).dlmopen, c_int64(-1)
        dlmopen.restype = c_void_p
        if handle := dlmopen(new_namespace, os.fsencode(path), os.RTLD_NOW):
            return ctypes.CDLL(str(path), handle=handle)
        raise


class Library:
    """It frees no descriptors: tests are short."""

    def __init__(self, path: Path) -> None:
        self.c = open_library(path)
        self.c.dnnl_primitive_desc_query_md.restype = c_void_p
        self.c.dnnl_memory_desc_get_size.restype = c_size_t
        self.types = names_of(self.c.dnnl_dt2str, [*range(15)])
        self.tags = names_of(self.c.dnnl_fmt_tag2str, [*range(1, 875)])
        algorithms = [1, 2, 3, 10, *range(0x20, 0x35), *range(0x100, 0x107), 0x1FF, 0x2FF, 0x3FF, 0xAFF, 0xBFF]
        algorithms += [*range(0x1FFF0, 0x1FFFD), *range(0x2FFF0, 0x2FFFB), 0x30000, 0x30001]
        self.algorithms = names_of(self.c.dnnl_alg_kind2str, algorithms)
        self.engine = self.make("engine_create", 1, c_size_t(0))
        self.stream = self.make("stream_create", self.engine, 1)

    def converted(self, argument: object) -> object:
        if isinstance(argument, Tensor):
            return self.describe(argument)
        if isinstance(argument, str):
            return self.algorithms.get(argument) or self.types[argument]
        if isinstance(argument, list) and argument and isinstance(argument[0], Tensor):
            return (c_void_p * len(argument))(*[self.describe(tensor) for tensor in argument])
        if isinstance(argument, np.ndarray):
            return c_void_p(argument.ctypes.data)
        return (
            c_float(argument)
            if isinstance(argument, float)
            else dims(argument)
            if isinstance(argument, list)
            else argument
        )

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.c, "dnnl_" + name)(*map(self.converted, arguments)):
            raise StatusError(status, name)

    def make(self, name: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made

    def describe(self, tensor: Tensor) -> c_void_p:
        start = len(tensor.shape), tensor.shape, tensor.type
        if isinstance(tensor.tag, str):
            return self.make("memory_desc_create_with_tag", *start, self.tags[tensor.tag])
        return self.make("memory_desc_create_with_strides", *start, tensor.tag)

    def size(self, layout: c_void_p) -> int:
        return self.c.dnnl_memory_desc_get_size(layout)

    def layout(self, descriptor: c_void_p, argument: int) -> c_void_p:
        return c_void_p(self.c.dnnl_primitive_desc_query_md(descriptor, 255, argument))

    def query(self, layout: c_void_p) -> dict[str, object]:
        def ask(what: int, answer: object) -> object:
            self.call("memory_desc_query", layout, what, byref(answer))
            return answer

        def listed(what: int, count: int) -> list[int]:
            return ask(what, ctypes.POINTER(c_int64)())[:count]

        rank, blocks = ask(256, c_int()).value, ask(263, c_int()).value
        padded = listed(260, rank)
        strides = [stride if size > 1 else 0 for stride, size in zip(listed(14, rank), padded, strict=True)]
        return {
            "dims": listed(257, rank),
            "padded": padded,
            "strides": strides,
            "blocks": listed(264, blocks),
            "axes": listed(265, blocks),
            "offset": ask(259, c_int64()).value,
            "size": self.size(layout),
        }

    def execute(self, descriptor: c_void_p, memories: dict[int, tuple[c_void_p, np.ndarray]]) -> None:
        handles = {
            key: self.make("memory_create", layout, self.engine, data) for key, (layout, data) in memories.items()
        }
        arguments = (Argument * len(handles))(*handles.items())
        self.call("primitive_execute", self.make("primitive_create", descriptor), self.stream, len(handles), arguments)

    def reorder(
        self, source: c_void_p, data: np.ndarray, layout: c_void_p, attributes: c_void_p | None = None
    ) -> np.ndarray:
        result = np.zeros(self.size(layout), np.uint8)
        descriptor = self.make("reorder_primitive_desc_create", source, self.engine, layout, self.engine, attributes)
        self.execute(descriptor, {SRC: (source, data), DST: (layout, result)})
        return result

    def store(self, elements: np.ndarray, layout: c_void_p) -> np.ndarray:
        plain = self.describe(Tensor(list(elements.shape)))
        return self.reorder(plain, np.ascontiguousarray(elements, np.float32), layout)

    def load(self, data: np.ndarray, layout: c_void_p, shape: list[int]) -> np.ndarray:
        return self.reorder(layout, data, self.describe(Tensor(shape))).view(np.float32).reshape(shape)

    def attributes(self, settings: list[tuple], post_ops: list[tuple]) -> c_void_p:
        attributes, chain = self.make("primitive_attr_create"), self.make("post_ops_create")
        for name, *arguments in settings:
            self.call("primitive_attr_set_" + name, attributes, *arguments)
        for name, *arguments in post_ops:
            self.call("post_ops_append_" + name, chain, *arguments)
        self.call("primitive_attr_set_post_ops", attributes, chain)
        return attributes
