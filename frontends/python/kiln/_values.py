"""What stands for arrays and their sizes while a graph is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import kiln
from kiln import _core
from kiln._dtypes import FLOATS
from kiln._errors import Error

if TYPE_CHECKING:
    from kiln._graph import Graph

Axes = int | Sequence[int] | None


class Traced:
    graph: Graph
    __array_ufunc__ = None  # Makes NumPy leave `array + traced` to the reflected method.


def _forward(name: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: getattr(kiln, name)(self, other)


def _both_ways(function: str | Callable[[Any, Any], Value]) -> tuple[Callable[[Value, Any], Value], ...]:
    forward = _forward(function) if isinstance(function, str) else function
    return lambda self, other: forward(self, other), lambda self, other: forward(other, self)


def _reduction(name: str) -> Callable[..., Value]:
    def method(self: Value, axis: Axes = None, keepdims: bool = False) -> Value:
        return getattr(kiln, name)(self, axis, keepdims)

    return method


def _dtype(a: Any, b: Any) -> _core.DType:
    return a.dtype if isinstance(a, Value) else b.dtype


def _divide(a: Any, b: Any) -> Value:
    if _dtype(a, b) not in FLOATS:
        raise Error(f"/ takes floats, not {_dtype(a, b).name}; use astype first, or //")
    return kiln.div(a, b)


def _floor_divide(a: Any, b: Any) -> Value:
    if _dtype(a, b) in FLOATS:
        raise Error(f"// takes integers, not {_dtype(a, b).name}; use kiln.floor(a / b)")
    # div truncates, which is one too high just where the two remainders differ.
    return kiln.div(a, b) - (kiln.fmod(a, b) != kiln.remainder(a, b)).astype(_dtype(a, b))


def _spread(items: tuple[Any, ...]) -> Any:
    """Reads both f(2, 3) and f((2, 3))."""
    return items[0] if len(items) == 1 and not isinstance(items[0], int | Size) else items


class Value(Traced):
    """An array inside a graph. It has a type and a shape, but no elements until the program runs."""

    def __init__(self, graph: Graph, handle: _core.Value) -> None:
        self.graph = graph
        self._node = handle

    @property
    def _handle(self) -> _core.Value:
        _ = self.graph._handle  # Raises if the graph is gone.
        return self._node

    @property
    def dtype(self) -> _core.DType:
        return self._handle.dtype

    @property
    def ndim(self) -> int:
        return len(self._handle.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each axis, or a `Size` where it varies from run to run."""
        return tuple(
            Size(kiln.shape_of(self)[axis]) if size == _core.dynamic else size
            for axis, size in enumerate(self._handle.shape)
        )

    @property
    def T(self) -> Value:  # noqa: N802
        return kiln.transpose(self)

    @property
    def mT(self) -> Value:  # noqa: N802
        return self.swapaxes(-1, -2)

    def transpose(self, *order: Any) -> Value:
        """As in NumPy: the new order of all the axes."""
        return kiln.transpose(self, _spread(order))

    def swapaxes(self, first: int, second: int) -> Value:
        order = list(range(self.ndim))
        if not (-self.ndim <= first < self.ndim and -self.ndim <= second < self.ndim):
            raise Error(f"swapaxes: axes {first} and {second} must be within a rank of {self.ndim}")
        order[first], order[second] = order[second], order[first]
        return kiln.transpose(self, order)

    def reshape(self, *shape: Any) -> Value:
        return kiln.reshape(self, _spread(shape))

    def astype(self, dtype: object) -> Value:
        return kiln.cast(self, dtype)

    sum = _reduction("reduce_sum")
    mean = _reduction("reduce_mean")
    prod = _reduction("reduce_prod")
    max = _reduction("reduce_max")
    min = _reduction("reduce_min")

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways(_divide)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_divide)
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lt__, __gt__ = _forward("less"), _forward("greater")
    __le__, __ge__ = _forward("less_equal"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return kiln.neg(self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return kiln.abs(self)

    def __invert__(self) -> Value:
        return kiln.bitwise_not(self)

    def __getitem__(self, index: Any) -> Value:
        return kiln._indexing.index(self, index if isinstance(index, tuple) else (index,))

    def __len__(self) -> int:
        if self.ndim == 0:
            raise Error("a value of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def _refuse(self, *_args: object, **_keywords: object) -> NoReturn:
        raise Error("a traced value has no elements yet; use Kiln's operators on it, and kiln.where for `if`")

    __bool__ = __float__ = __int__ = __array__ = _refuse

    def __repr__(self) -> str:
        sizes = ", ".join("?" if size == _core.dynamic else str(size) for size in self._handle.shape)
        return f"kiln.Value({self.dtype.name}[{sizes}])"


def _size_arithmetic(method: str) -> Callable[[Size, Any], Size]:
    def compute(self: Size, other: Any) -> Size:
        if not isinstance(other, int | Size):
            self.refuse()
        return Size(getattr(self.value, method)(other.value if isinstance(other, Size) else other))

    return compute


class Size(Traced):
    """A size that varies from run to run. It takes +, -, * and // with integers, and serves in shapes and slices."""

    def __init__(self, value: Value) -> None:
        self.graph = value.graph
        self.value = value

    __add__, __radd__ = _size_arithmetic("__add__"), _size_arithmetic("__radd__")
    __sub__, __rsub__ = _size_arithmetic("__sub__"), _size_arithmetic("__rsub__")
    __mul__, __rmul__ = _size_arithmetic("__mul__"), _size_arithmetic("__rmul__")
    __floordiv__ = _size_arithmetic("__floordiv__")

    def refuse(self, *_args: object, **_keywords: object) -> NoReturn:
        raise Error("this size is dynamic, so it is not a number until the program runs")

    # All that Python would otherwise answer from the object's identity.
    __bool__ = __index__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = __array__ = refuse

    def __repr__(self) -> str:
        return "?"
