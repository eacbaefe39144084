from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kiln import _core
from kiln._dtypes import to_dtype
from kiln._errors import Error
from kiln._program import Program
from kiln._trees import leaves, map_leaves
from kiln._values import Size, Traced, Value


class Graph:
    """The math to run. Declare inputs, apply Kiln's operators to them, declare outputs, and call `kiln.compile`."""

    def __init__(self) -> None:
        self._open: _core.Graph | None = _core.Graph()

    @property
    def _handle(self) -> _core.Graph:
        if self._open is None:
            raise Error("a traced value was used after its kiln.jit function had returned")
        return self._open

    def input(self, name: str, dtype: object, shape: Sequence[int | None]) -> Value:
        """Declares the next input. A size may be `kiln.dynamic` or None."""
        sizes = [_core.dynamic if size is None else size for size in shape]
        return Value(self, self._handle.input(name, to_dtype(dtype), sizes))

    def constant(self, array: object) -> Value:
        """Copies the array's elements now. Operators do this to each array that they get beside a value."""
        return Value(self, self._handle.constant(array))

    def scalar(self, number: float, dtype: object = _core.DType.f32) -> Value:
        """A constant of rank 0."""
        return Value(self, self._handle.scalar(number, to_dtype(dtype)))

    def output(self, value: Value, name: str = "") -> None:
        """Declares the next output."""
        if not isinstance(value, Value):
            raise Error(f"an output is a kiln.Value, not {type(value).__name__}")
        self._handle.output(self._lower(value), name)

    def set_label(self, label: str) -> None:
        """Names the operators added from now on, in errors, `explain` and profiles."""
        self._handle.set_label(label)

    def _lift(self, leaf: Any) -> Any:
        return self.constant(leaf) if _core.is_array(leaf) else leaf

    def _lower(self, leaf: Any) -> Any:
        """An argument in the form that `_core.ops` takes."""
        if isinstance(leaf, Value):
            if leaf.graph._handle is not self._handle:
                raise Error("these values belong to different graphs")
            return leaf._handle
        if isinstance(leaf, Size):
            leaf.refuse()
        if isinstance(leaf, np.generic):
            return leaf.item()
        return _core.Value() if leaf is None else leaf


def graph_of(arguments: Any) -> Graph | None:
    return next((leaf.graph for leaf in leaves(arguments) if isinstance(leaf, Traced)), None)


def apply(name: str, *args: Any, **keywords: Any) -> Any:
    """Calls a function of <kiln/ops.hpp>. None stands for a value that is left out."""
    graph = graph_of(args)
    if graph is None:
        raise TypeError("an operator needs an array")
    results = getattr(_core.ops, name)(*map_leaves(graph._lower, args), **keywords)
    return map_leaves(lambda handle: Value(graph, handle), results)


def compile(
    graph: Graph,
    device: str = "cpu",
    *,
    threads: int = 0,
    direct_arithmetic: bool = False,
    keep_channels_last: bool = False,
    flush_denormals: bool = False,
    allow_tf32: bool = False,
    tune: bool = False,
    strategy: str = "",
) -> Program:
    """Folds constants and packs weights. Steps are planned, and their code generated, when a shape is first run."""
    options = _core.CompileOptions(
        threads, direct_arithmetic, keep_channels_last, flush_denormals, allow_tf32, tune, strategy
    )
    return Program(graph._handle.compile(device, options))
