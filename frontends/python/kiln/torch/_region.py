"""A stretch of an ATen graph that runs as one Kiln program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

import kiln
from kiln import Error
from kiln.torch._lowering import SIZE_BIAS, SYMBOLIC, Builder, example, expression
from kiln.torch._memory import pooled

log = logging.getLogger("kiln.torch")
_profiles: list[list[kiln.Step]] = []


@contextlib.contextmanager
def profile() -> Iterator[list[kiln.Step]]:
    """Collects the steps that Kiln runs for PyTorch meanwhile, on any thread, with their times."""
    _profiles.append([])
    try:
        yield _profiles[-1]
    finally:
        _profiles.pop()


@dataclasses.dataclass(frozen=True)
class Options:
    fallback: bool = True
    freeze: bool = False
    direct_arithmetic: bool = False
    flush_denormals: bool = False
    tune: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        names = [field.name for field in dataclasses.fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise Error(f"the kiln back end has no option {name!r}; expected one of {names}")
            if not isinstance(value, bool):
                raise Error(f"the option {name!r} is {value!r}; expected True or False")
        return cls(**given)


def evaluator(numbers: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    """A function of the symbols' values that gives these symbolic numbers, which may be in nested sequences."""

    def text(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"({''.join(f'{text(each)}, ' for each in item)})"
        return PythonPrinter().doprint(expression(item)) if isinstance(item, SYMBOLIC) else repr(item)

    scope: dict[str, Any] = {"__name__": __name__, "math": math, "torch": torch}
    exec(f"def evaluate({', '.join(map(str, symbols))}): return {text(numbers)}", scope)
    return scope["evaluate"]


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


class Region:
    """Takes the symbols' values and then the tensors of `arguments`. Returns new tensors for `outputs`.

    Each of `updates` is a `copy_`, whose target is among the arguments. Kiln lays out the outputs that are `free`; the
    others get the strides that PyTorch traced.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        updates: Sequence[Node],
        *,
        device: torch.device,
        symbols: Sequence[Any],
        free: Collection[Node],
        frozen: Collection[Node],
        is_inlined: Callable[[Node], bool],
        trains: bool,
        options: Options,
    ) -> None:
        self.__name__ = "kiln_region"
        self._nodes, self._results, self._is_inlined = nodes, [*outputs, *updates], is_inlined
        self._device, self._options = device, options
        self._empty = pooled if trains and device.type == "cpu" else torch.empty_strided
        self._free = [i for i, node in enumerate(outputs) if node in free]
        self._orders: dict[int, Sequence[int]] | None = None if self._free else {}
        self._programs: dict[tuple[int, ...], kiln.Program] = {}

        builder = self._build({})
        read = [source for source in builder.inputs if isinstance(source, Node)]
        self._constants = [node for node in read if node in frozen]
        self._graph = None if self._constants else builder.graph
        self.arguments = [node for node in read if node not in frozen]
        # The program's other inputs are made for each call, and then put in their places.
        sources = [source for source in builder.inputs if not (isinstance(source, Node) and source in frozen)]
        self._numbers = [(i, type(source)) for i, source in enumerate(sources) if isinstance(source, SYMBOLIC)]
        self._seeds = [i for i, source in enumerate(sources) if source is Builder.seed]
        self._elsewhere = [i for i, node in enumerate(self.arguments) if example(node).device != device]
        self._read, self._written = len(self.arguments), len(self.arguments) + len(updates)
        self.arguments += [update.args[0] for update in updates] + self._constants

        traced = [example(node) for node in outputs]
        self._dtypes = [tensor.dtype for tensor in traced]
        numbers = [source for source in sources if isinstance(source, SYMBOLIC)]
        self._evaluate = evaluator([numbers, [(tensor.shape, tensor.stride()) for tensor in traced]], symbols)
        self._prepare = functools.lru_cache(256)(self._prepared)

    def _build(self, constants: Mapping[Node, torch.Tensor]) -> Builder:
        builder = Builder(self._is_inlined)
        builder.values.update({node: builder.graph.constant(tensor) for node, tensor in constants.items()})
        for node in self._nodes:
            builder.lower(node)
        for node in self._results:
            builder.graph.output(builder.read(node), node.name)
        return builder

    def _compile(self, constants: Sequence[torch.Tensor]) -> kiln.Program:
        """Modules of one class share their compiled code, so each set of frozen tensors has its own program."""
        key = tuple(map(id, constants))
        graph = self._graph or self._build(dict(zip(self._constants, constants, strict=True))).graph
        products, convolutions = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
        convolves = any("convolution" in str(node.target) for node in self._nodes)
        self._programs[key] = kiln.compile(
            graph,
            str(self._device) if self._device.type == "cuda" else "cpu",
            direct_arithmetic=self._options.direct_arithmetic,
            flush_denormals=self._options.flush_denormals,
            allow_tf32=products == "tf32" and (convolutions == "tf32" or not convolves),
            tune=self._options.tune,
        )
        self._graph = None
        for tensor in constants:
            weakref.finalize(tensor, _forget, weakref.ref(self), key)
        return self._programs[key]

    def _prepared(self, symbols: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        """The numbers that the program reads, and the outputs' shapes, strides and types."""
        numbers, layouts = self._evaluate(*symbols)
        layouts = [[*layout, dtype] for layout, dtype in zip(layouts, self._dtypes, strict=True)]
        for i, order in (self._orders or {}).items():
            layouts[i][1] = _dense_strides(layouts[i][0], order)
        return numbers, layouts

    def _made_inputs(self, numbers: Sequence[Any]) -> list[tuple[int, torch.Tensor]]:
        made = []
        for (i, kind), number in zip(self._numbers, numbers, strict=True):
            if kind is torch.SymInt:
                tensor = torch.empty_strided((number + SIZE_BIAS,), (0,), dtype=torch.uint8, device=self._device)
            else:
                dtype = torch.float64 if kind is torch.SymFloat else torch.bool
                tensor = torch.full((), number, dtype=dtype, device=self._device)
            made.append((i, tensor))
        if self._seeds:
            made += zip(self._seeds, torch.randint(2**62, (len(self._seeds),), device=self._device), strict=True)
        return sorted(made, key=lambda pair: pair[0])

    def __call__(self, symbols: tuple[Any, ...], *tensors: torch.Tensor) -> list[torch.Tensor]:
        constants, device = tensors[self._written :], self._device
        program = self._programs.get(tuple(map(id, constants))) or self._compile(constants)
        numbers, layouts = self._prepare(symbols)
        inputs = list(tensors[: self._read])
        for i in self._elsewhere:
            inputs[i] = inputs[i].to(device)
        if numbers or self._seeds:
            for i, tensor in self._made_inputs(numbers):
                inputs.insert(i, tensor)
        if self._orders is None:
            orders = program._handle.output_orders(inputs)
            self._orders = {i: orders[i] for i in self._free}
            self._prepare.cache_clear()
            _, layouts = self._prepare(symbols)
        outputs = [self._empty(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
        targets = [*outputs, *tensors[self._read : self._written]]
        if _profiles:
            _profiles[-1].extend(kiln.Step(*step) for step in program._handle.profile(inputs, targets))
        else:
            program._handle.run(inputs, targets)
        return outputs


def _forget(region: weakref.ref[Region], key: tuple[int, ...]) -> None:
    if alive := region():
        alive._programs.pop(key, None)
