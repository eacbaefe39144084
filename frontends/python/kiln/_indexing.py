"""NumPy's basic indexing, on traced values."""

import operator
from typing import Any

import kiln
from kiln import _core
from kiln._errors import Error
from kiln._values import Size, Value

_FAR = 2**62  # Past the end of any axis.


def _bounds(item: slice) -> tuple[Any, Any, Any]:
    step = 1 if item.step is None else operator.index(item.step)
    start, stop = (0, _FAR) if step > 0 else (-1, -_FAR)
    return start if item.start is None else item.start, stop if item.stop is None else item.stop, step


def _position(item: Any, size: int) -> Any:
    if isinstance(item, bool) or _core.is_array(item) or not hasattr(item, "__index__"):
        raise Error(f"an index is an integer, a slice, None, ... or a lone array of integers; not {item!r}")
    position = item if isinstance(item, Size) else operator.index(item)
    if isinstance(position, int) and size != _core.dynamic and not -size <= position < size:
        raise Error(f"index {position} is outside an axis of size {size}")
    return position


def index(x: Value, items: tuple[Any, ...]) -> Value:
    if len(items) == 1 and (isinstance(items[0], Value) or _core.is_array(items[0])):
        return kiln.gather(x, items[0])

    ellipses = [i for i, item in enumerate(items) if item is ...]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise Error(f"too many indices, or more than one ..., for a value of rank {x.ndim}")
    if ellipses:
        items = items[: ellipses[0]] + (slice(None),) * spare + items[ellipses[0] + 1 :]

    axis = 0
    for item in items:
        if item is None:
            x = kiln.unsqueeze(x, axis)
        elif not isinstance(item, slice):
            size = x._handle.shape[axis]
            position = _position(item, size)
            if isinstance(position, Size) or size == _core.dynamic:  # gather checks the range as the program runs.
                where = position.value if isinstance(position, Size) else x.graph.scalar(position, kiln.s64)
                x = kiln.gather(x, where, axis)
            else:
                x = kiln.squeeze(kiln.slice(x, axis, position % size, position % size + 1), axis)
            continue
        elif any(bound is not None for bound in (item.start, item.stop, item.step)):
            x = kiln.slice(x, axis, *_bounds(item))
        axis += 1
    return x
