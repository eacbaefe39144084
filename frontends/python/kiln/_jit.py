from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from kiln import _core
from kiln._errors import Error
from kiln._graph import Graph, graph_of
from kiln._program import Program, Step
from kiln._trees import leaves, map_leaves
from kiln._values import Size, Traced, Value

CACHED_PROGRAMS = 128

Shapes = list[tuple[int, ...]]
Compiled = tuple[_core.Program, Callable[[list[Any]], Any] | None]

_OUTPUT = object()  # Marks the place of a program's output in a function's result.


def _generalized(shapes: Shapes, earlier: _core.Program) -> Shapes:
    """The shapes, dynamic wherever the earlier program's differ."""
    return [
        tuple(size if size == old else _core.dynamic for size, old in zip(shape, old_shape, strict=True))
        for shape, (_, _, old_shape) in zip(shapes, earlier.inputs(), strict=True)
    ]


def _rebuild(outline: Any, outputs: list[Any]) -> Any:
    remaining = iter(outputs)
    return map_leaves(lambda leaf: next(remaining) if leaf is _OUTPUT else leaf, outline)


class Function(_core.Dispatcher):
    """A function that runs as one fused program on arrays, and joins the graph of traced values. See `kiln.jit`."""

    def __init__(
        self, function: Callable[..., Any], options: _core.CompileOptions, takes_out: bool, device: str | None = None
    ) -> None:
        super().__init__(Traced, CACHED_PROGRAMS, takes_out, device is not None)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._device = device

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self._function.__qualname__  # Pickled and copied as a function is: by name.

    def __repr__(self) -> str:
        return f"<kiln.Function {getattr(self, '__name__', self._function)}>"

    def explain(self, /, *args: Any, **kwargs: Any) -> list[Step]:
        """The fused steps that a call with these arguments runs."""
        arrays = [leaf for leaf in leaves((args, kwargs)) if _core.is_array(leaf)]
        return Program(self._program(*args, **kwargs)).explain(arrays)

    def profile(self, /, *args: Any, **kwargs: Any) -> list[Step]:
        """Runs once, and returns the steps with their times."""
        arrays = [leaf for leaf in leaves((args, kwargs)) if _core.is_array(leaf)]
        return Program(self._program(*args, **kwargs)).profile(arrays)

    def _apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Called by the dispatcher when an argument is traced."""
        graph = graph_of((args, kwargs))
        if graph is not None:
            args, kwargs = map_leaves(graph._lift, (args, kwargs))
        return self._function(*args, **kwargs)

    def _compile(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[tuple[_core.DType, tuple[int, ...]]],
        siblings: list[_core.Program],
        device: str,
    ) -> Compiled:
        """Called by the dispatcher when no program fits. The siblings differ from this call in sizes alone."""
        dtypes = [dtype for dtype, _ in inputs]
        shapes = [shape for _, shape in inputs]
        if siblings:
            # A size that has changed once will change again. If the function needs it as a number, this fails.
            choices = [_generalized(shapes, sibling) for sibling in siblings]
            closest = min(choices, key=lambda choice: sum(shape.count(_core.dynamic) for shape in choice))
            with contextlib.suppress(Exception):
                return self._trace(args, kwargs, dtypes, closest, device)
        return self._trace(args, kwargs, dtypes, shapes, device)

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], dtypes: Sequence[_core.DType], shapes: Shapes, device: str
    ) -> Compiled:
        graph = Graph()
        inputs = (graph.input(f"array {i}", *port) for i, port in enumerate(zip(dtypes, shapes, strict=True)))

        def declare_output(leaf: Any) -> Any:
            leaf = graph._lift(leaf)
            if isinstance(leaf, Size):
                leaf.refuse()
            if not isinstance(leaf, Value):
                if not isinstance(leaf, int | float | str | np.generic | None):
                    raise Error(f"a result is an array, a number, a string, or a container of those; not {leaf!r}")
                return leaf
            graph.output(leaf)
            return _OUTPUT

        handle = graph._handle
        try:
            traced = map_leaves(lambda leaf: next(inputs) if _core.is_array(leaf) else leaf, (args, kwargs))
            outline = map_leaves(declare_output, self._apply(*traced))
        finally:
            graph._open = None
        program = handle.compile_and_empty(self._device or device, self._options)
        return program, None if outline is _OUTPUT else functools.partial(_rebuild, outline)


@overload
def jit(
    function: Callable[..., Any],
    /,
    *,
    device: str | None = None,
    threads: int = 0,
    direct_arithmetic: bool = False,
    allow_tf32: bool = False,
    tune: bool = False,
    strategy: str = "",
) -> Function: ...
@overload
def jit(
    *,
    device: str | None = None,
    threads: int = 0,
    direct_arithmetic: bool = False,
    allow_tf32: bool = False,
    tune: bool = False,
    strategy: str = "",
) -> Callable[[Callable[..., Any]], Function]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    device: str | None = None,
    threads: int = 0,
    direct_arithmetic: bool = False,
    allow_tf32: bool = False,
    tune: bool = False,
    strategy: str = "",
) -> Any:
    """Traces a function of arrays into one fused program.

    Arrays among the arguments are read at each call. Other arguments are fixed in the program, so a new value
    traces the function again. Arrays that the function gets any other way, as from its closure, become constants:
    they are copied and packed when it is traced, and later changes to them are not seen.

    It runs on its arguments' device. With `device` it runs there, and arrays on the CPU are copied in and back.
    On a GPU, `tune` times each step's strategies and remembers the quickest, and `strategy` forces one.

    `threads` is the most that one call uses (0: the default). `direct_arithmetic` rules out Winograd convolution.
    """
    if function is None:
        return functools.partial(
            jit,
            device=device,
            threads=threads,
            direct_arithmetic=direct_arithmetic,
            allow_tf32=allow_tf32,
            tune=tune,
            strategy=strategy,
        )
    options = _core.CompileOptions(
        threads, direct_arithmetic, keep_channels_last=True, allow_tf32=allow_tf32, tune=tune, strategy=strategy
    )
    called = function.func if isinstance(function, functools.partial) else function
    has_own_out = not isinstance(called, Function) and "out" in inspect.signature(function).parameters
    return Function(function, options, takes_out=not has_own_out, device=device)
