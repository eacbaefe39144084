"""Turns the nodes of an ATen graph into Kiln's operators, by one rule for each ATen operator."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx import Node

import kiln
from kiln import DType, Error, Size, Value
from kiln._dtypes import to_dtype

aten = torch.ops.aten
prims = torch.ops.prims

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SIZE_BIAS = 1 << 40
"""An integer that varies travels as the length of an array of stride 0, which plans see on any device. The bias lets it
be negative."""

_TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool]
_TYPES += [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """A function of a `Call` and of the operator's arguments, all of them, in its schema's order."""

    function: Callable[..., Any]
    unread: frozenset[int]
    """The arguments that need not be computed: those whose names begin with _, and any others that were listed."""


RULES: dict[Any, Rule] = {}


def lowers(*names: str, unread: Sequence[int] = ()) -> Callable[[_F], _F]:
    """Makes a function the rule of some overloads, such as "add.Tensor". A lone name is the default overload."""

    def register(function: _F) -> _F:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        skipped = {i for i, parameter in enumerate(parameters) if parameter.name.startswith("_")}
        if len(parameters) - 1 in skipped and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            skipped.update(range(len(parameters), 32))
        for name in names:
            packet, _, overload = name.removeprefix("prims.").partition(".")
            library = prims if name.startswith("prims.") else aten
            # Versions of PyTorch differ in a few operators.
            if target := getattr(getattr(library, packet, None), overload or "default", None):
                RULES[target] = Rule(function, frozenset({*skipped, *unread}))
        return function

    return register


def require(condition: object, otherwise: str) -> None:
    """Leaves the node to PyTorch unless the condition holds."""
    if not condition:
        raise Error(otherwise, "unsupported")


def example(node: Any) -> Any:
    """The fake tensor or the number that a node gave while it was traced."""
    return node.meta.get("val") if isinstance(node, Node) else node


def expression(number: Any) -> Any:
    """A Python number, or a SymPy expression if it varies."""
    if not isinstance(number, SYMBOLIC):
        return number
    kind = int if isinstance(number, torch.SymInt) else float if isinstance(number, torch.SymFloat) else bool
    return number.node.expr if number.node.expr.free_symbols else kind(number.node.expr)


def static_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else kiln.dynamic for size in map(expression, tensor.shape))


@functools.cache
def kiln_type(dtype: torch.dtype) -> DType:
    require(dtype in _TYPES, f"the element type is {dtype}")
    return to_dtype(dtype)


def read_arguments(node: Node) -> list[Any]:
    """The arguments in the schema's order, with their defaults, and None for those that the rule does not read."""
    rest = node.target._schema.arguments[len(node.args) :]
    given = [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]
    unread = RULES[node.target].unread
    return [None if i in unread else argument for i, argument in enumerate(given)]


class Call:
    """What a rule may ask about its node."""

    def __init__(self, builder: Builder, node: Node) -> None:
        self.node = node
        self.graph = builder.graph
        self._builder = builder
        result = example(node)
        self.results = list(result) if isinstance(result, list | tuple) else [result]

    @property
    def dtype(self) -> DType:
        return kiln_type(self.results[0].dtype)

    @property
    def shape(self) -> list[Any]:
        return self.shape_of(self.results[0])

    def shape_of(self, tensor: torch.Tensor) -> list[Any]:
        return [self._builder.number(size) for size in tensor.shape]

    def value(self, operand: Any, dtype: DType) -> Value:
        """A value, a size or a number, as a value of this type."""
        if isinstance(operand, Size):
            operand = operand.value
        if not isinstance(operand, Value):
            require(not isinstance(operand, complex), "a number is complex")
            if isinstance(operand, float) or abs(operand) < 2**7:
                operand = self.graph.scalar(operand, kiln.f64 if isinstance(operand, float) else kiln.s8)
            else:
                operand = self.graph.constant(np.array(operand, np.int64))
        return cast(operand, dtype)

    def full(self, shape: Sequence[Any], number: Any, dtype: DType) -> Value:
        return kiln.expand(self.value(number, dtype), shape)

    def seed(self) -> Value:
        """An s64 that is drawn from PyTorch's generator on every run."""
        return self._builder.seed()


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else kiln.cast(x, dtype)


def wide_type(dtype: DType) -> DType:
    return kiln.f32 if dtype in (kiln.f16, kiln.bf16) else dtype


def widened(x: Value) -> Value:
    return cast(x, wide_type(x.dtype))


class Builder:
    """One Kiln graph. A node that is read before it has been lowered becomes an input."""

    def __init__(self, is_inlined: Callable[[Node], bool] = lambda _: False) -> None:
        self.graph = kiln.Graph()
        self.values: dict[Node, Any] = {}
        self.inputs: list[Any] = []
        """For each of the graph's inputs: a node, a symbolic number, or `Builder.seed`."""
        self._is_inlined = is_inlined
        self._numbers: dict[Any, Any] = {}

    def read(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        traced = example(node)
        if isinstance(traced, (*SYMBOLIC, int, float)):
            return self.number(traced)
        if self._is_inlined(node):
            return self.lower(node)
        require(isinstance(traced, torch.Tensor), "an argument is no tensor")
        require(traced.layout == torch.strided, f"the layout is {traced.layout}")
        require(not traced.is_neg(), "an argument is a negated view")
        self.values[node] = self._input(node, node.name, kiln_type(traced.dtype), static_shape(traced))
        return self.values[node]

    def number(self, number: Any) -> Any:
        """A Python number if it is static; otherwise a size, or a value of rank 0."""
        key = expression(number)
        if isinstance(key, int | float):
            return key
        if key not in self._numbers:
            if isinstance(number, torch.SymInt):
                self._numbers[key] = self._input(number, str(key), kiln.u8, [kiln.dynamic]).shape[0] - SIZE_BIAS
            else:
                dtype = kiln.f64 if isinstance(number, torch.SymFloat) else kiln.boolean
                self._numbers[key] = self._input(number, str(key), dtype, [])
        return self._numbers[key]

    def seed(self) -> Value:
        return self._input(Builder.seed, "seed", kiln.s64, [])

    def _input(self, source: Any, name: str, dtype: DType, shape: Sequence[int]) -> Value:
        self.inputs.append(source)
        return self.graph.input(f"{name}#{len(self.inputs)}", dtype, shape)

    def lower(self, node: Node) -> Any:
        if node.target is operator.getitem:
            self.values[node] = self.read(node.args[0])[node.args[1]]
            return self.values[node]
        arguments = torch.fx.node.map_arg(read_arguments(node), self.read)
        self.graph.set_label(node.name)
        call = Call(self, node)
        results = RULES[node.target].function(call, *arguments)
        if isinstance(example(node), list | tuple):
            self.values[node] = [self._fitted(call, *pair) for pair in zip(results, call.results, strict=True)]
        else:
            self.values[node] = self._fitted(call, results, call.results[0])
        return self.values[node]

    def _fitted(self, call: Call, value: Value | None, traced: Any) -> Value | None:
        """Gives a rule's result PyTorch's type and shape. None stands for a tensor whose elements mean nothing."""
        if not isinstance(traced, torch.Tensor):
            return None
        if value is None:
            dtype = kiln.s64 if traced.dtype == torch.uint64 else kiln_type(traced.dtype)
            return call.full(call.shape_of(traced), 0, dtype)
        require(traced.layout == torch.strided, f"the layout is {traced.layout}")
        value = cast(value, kiln_type(traced.dtype))
        found, wanted = value._handle.shape, static_shape(traced)
        if len(found) == len(wanted) and all(b in (a, kiln.dynamic) for a, b in zip(found, wanted, strict=True)):
            return value
        return kiln.reshape(value, call.shape_of(traced))
