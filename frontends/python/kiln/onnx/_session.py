import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kiln import _core
from kiln._dtypes import NUMPY_NAMES
from kiln._errors import Error
from kiln._program import Program, Step, in_order

_TYPE_NAMES = NUMPY_NAMES | {_core.DType.f32: "float", _core.DType.f64: "double"}


@dataclass(frozen=True)
class NodeArg:
    """A model's input or output. A size that varies is its name, or None; the type is such as "tensor(float)"."""

    name: str
    shape: list[int | str | None]
    type: str


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]


def _node_arg(name: str, dtype: _core.DType, shape: Sequence[int], size_names: Sequence[str]) -> NodeArg:
    sizes = [(text or None) if size == _core.dynamic else size for size, text in zip(shape, size_names, strict=True)]
    return NodeArg(name, sizes, f"tensor({_TYPE_NAMES[dtype]})")


class InferenceSession:
    """A compiled ONNX model, with the methods of onnxruntime's class. Any number of threads may run it at once.

    `threads` is the most that one run uses (0: the default). `direct_arithmetic` rules out Winograd convolution.
    On a GPU, arrays on the CPU are copied in and the results back; arrays on the device are used in place.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        device: str = "cpu",
        *,
        threads: int = 0,
        direct_arithmetic: bool = False,
        flush_denormals: bool = False,
        allow_tf32: bool = False,
        tune: bool = False,
        strategy: str = "",
    ) -> None:
        options = _core.CompileOptions(
            threads,
            direct_arithmetic,
            flush_denormals=flush_denormals,
            allow_tf32=allow_tf32,
            tune=tune,
            strategy=strategy,
        )
        if isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self._model = _core.Model.parse(bytes(path_or_bytes), device, options)
        elif isinstance(path_or_bytes, str | os.PathLike):
            self._model = _core.Model.load(path_or_bytes, device, options)
        else:
            raise Error(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        self._input_names = [name for name, *_ in self._model.inputs()]
        self._input_types = [NUMPY_NAMES[dtype] for _, dtype, *_ in self._model.inputs()]
        self._output_positions = {name: position for position, (name, *_) in enumerate(self._model.outputs())}

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer."""
        return [_node_arg(*port) for port in self._model.inputs()]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(*port) for port in self._model.outputs()]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(self._model.metadata())

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Returns the named outputs, or all of them, as arrays of the first input's library."""
        if not output_names:
            return self._model.run(self._arrays(input_feed))
        if unknown := [name for name in output_names if name not in self._output_positions]:
            raise Error(f"unknown outputs {unknown}; expected some of {list(self._output_positions)}")
        outputs = self._model.run(self._arrays(input_feed))
        return [outputs[self._output_positions[name]] for name in output_names]

    def explain(self, input_feed: Mapping[str, Any]) -> list[Step]:
        """The fused steps that these inputs would run."""
        arrays = self._arrays(input_feed)
        return Program(self._model.program(arrays)).explain(arrays)

    def profile(self, input_feed: Mapping[str, Any]) -> list[Step]:
        """Runs once, and returns the steps with their times."""
        arrays = self._arrays(input_feed)
        return Program(self._model.program(arrays)).profile(arrays)

    def _arrays(self, input_feed: Mapping[str, Any]) -> list[Any]:
        """Lists and numbers take their input's type."""
        given = in_order(input_feed, self._input_names)
        if len(given) != len(self._input_names):
            raise Error(f"got {len(given)} inputs; expected {self._input_names}")
        return [
            np.asarray(item, dtype) if isinstance(item, list | int | float) else item
            for item, dtype in zip(given, self._input_types, strict=True)
        ]
