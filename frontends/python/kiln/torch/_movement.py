"""Rules for ATen's views, and for operators that move or pick elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import kiln
from kiln import Size, Value
from kiln.torch._lowering import Call, cast, example, expression, lowers, require, static_shape

_FAR = 2**62  # Past the end of any axis.


def with_an_axis(x: Value) -> Value:
    """PyTorch lets a tensor of rank 0 be used along axis 0."""
    return x if x.ndim else kiln.unsqueeze(x, 0)


def positions(call: Call, count: Any, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2 and so on along one axis of so many."""
    others = [other for other in range(rank) if other != axis % rank]
    return kiln.unsqueeze(kiln.arange(call.value(0, kiln.s64), count), others)


@lowers("view", "_unsafe_view", "squeeze.dim", "squeeze.dims", "alias", "detach")
def _view(call: Call, x: Value, *_sizes: Any) -> Value:
    return kiln.reshape(x, call.shape)


@lowers("unsqueeze")
def _unsqueeze(_: Call, x: Value, axis: int) -> Value:
    return kiln.unsqueeze(x, axis)


@lowers("expand")
def _expand(call: Call, x: Value, *_sizes: Any) -> Value:
    return kiln.expand(x, call.shape)


@lowers("permute")
def _permute(_: Call, x: Value, order: Sequence[int]) -> Value:
    return kiln.transpose(x, order)


@lowers("slice.Tensor")
def _slice(_: Call, x: Value, axis: int, start: Any, end: Any, step: Any) -> Value:
    return kiln.slice(x, axis, 0 if start is None else start, _FAR if end is None else end, step)


@lowers("select.int")
def _select(_: Call, x: Value, axis: int, index: Any) -> Value:
    return kiln.squeeze(kiln.slice(kiln.slice(x, axis, index, _FAR), axis, 0, 1), axis)


@lowers("split_with_sizes")
def _split(_: Call, x: Value, sizes: Sequence[Any], axis: int) -> list[Value]:
    parts, start = [], 0
    for size in sizes:
        parts.append(kiln.slice(x, axis, start, start + size))
        start = start + size
    return parts


def _memory_order(tensor: Any) -> list[int]:
    """The axes of a tensor without gaps, outermost first."""
    sizes, strides = list(map(expression, tensor.shape)), list(map(expression, tensor.stride()))
    order, step = [axis for axis, size in enumerate(sizes) if size == 1], 1
    while len(order) < tensor.ndim:
        inner = [axis for axis, stride in enumerate(strides) if stride == step and axis not in order]
        require(inner, "a tensor has gaps or overlaps")
        order.insert(0, inner[0])
        step *= sizes[inner[0]]
    return order


def _flat(x: Value, traced: Any) -> Value:
    return kiln.reshape(kiln.transpose(x, _memory_order(traced)), math.prod(x.shape))


def _unflat(call: Call, flat: Value) -> Value:
    order, shape = _memory_order(call.results[0]), call.shape
    return kiln.transpose(kiln.reshape(flat, [shape[axis] for axis in order]), _inverse(order))


def _cover_each_other(*tensors: Any) -> bool:
    return len({(expression(each.storage_offset()), expression(each.numel())) for each in tensors}) == 1


@lowers("as_strided")
def _as_strided(call: Call, x: Value, *_layout: Any) -> Value:
    """Channels-last pooling and its gradient see a whole tensor anew. Other such views are PyTorch's."""
    traced = example(call.node.args[0])
    require(_cover_each_other(traced, call.results[0]), "it sees other elements than its argument's")
    return _unflat(call, _flat(x, traced))


@lowers("as_strided_scatter")
def _as_strided_scatter(call: Call, x: Value, part: Value, shape: Any, strides: Any, offset: Any) -> Value:
    whole, _, *layout = torch.fx.node.map_arg(call.node.args, example)
    require(expression(whole.storage_offset()) == 0, "its target is part of a larger tensor")
    with whole.fake_mode:
        view = whole.as_strided(*layout)
    if _cover_each_other(whole, view):
        return _unflat(call, _flat(part, view))
    places = call.value(0 if offset is None else offset, kiln.s64)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        places = places + positions(call, size, axis, len(shape)) * call.value(stride, kiln.s64)
    return _unflat(call, kiln.scatter(_flat(x, whole), places, cast(part, x.dtype)))


@lowers("flip")
def _flip(_: Call, x: Value, axes: Sequence[int]) -> Value:
    return kiln.slice(x, axes, -1, -_FAR, -1) if axes and x.ndim else x


@lowers("cat")
def _concat(call: Call, parts: Sequence[Value], axis: int) -> Value | None:
    # PyTorch skips empty vectors, whatever the others' rank.
    kept = [cast(part, call.dtype) for part in parts if part._handle.shape != (0,)]
    return kiln.concat(kept, axis) if kept else None


@lowers("repeat")
def _repeat(_: Call, x: Value, counts: Sequence[Any]) -> Value:
    x = kiln.unsqueeze(x, range(len(counts) - x.ndim))
    for axis, count in enumerate(counts):
        if isinstance(count, Size) or count != 1:
            shape = list(x.shape)
            copies = kiln.expand(kiln.unsqueeze(x, axis), [*shape[:axis], count, *shape[axis:]])
            x = kiln.reshape(copies, [*shape[:axis], count * shape[axis], *shape[axis + 1 :]])
    return x


@lowers("constant_pad_nd")
def _pad(call: Call, x: Value, amounts: Sequence[Any], fill: Any) -> Value:
    """PyTorch lists the last axis first."""
    before, after = ([0] * (x.ndim - len(amounts) // 2) + list(amounts[side::2])[::-1] for side in (0, 1))
    return kiln.pad(x, before, after, "constant", call.value(fill, x.dtype)) if amounts else x


@lowers("slice_scatter")
def _slice_scatter(call: Call, x: Value, part: Value, axis: int, start: Any, end: Any, step: Any) -> Value:
    part = cast(part, x.dtype)
    start = 0 if start is None else start
    if isinstance(step, int) and step == 1:
        before = kiln.slice(x, axis, 0, start)
        return kiln.concat([before, part, kiln.slice(x, axis, before.shape[axis] + part.shape[axis], _FAR)], axis)
    if 0 in part._handle.shape:
        return x
    first = kiln.slice(x, axis, 0, start).shape[axis]
    offset = positions(call, x.shape[axis]) - call.value(first, kiln.s64)
    step, last = call.value(step, kiln.s64), call.value(part.shape[axis] - 1, kiln.s64)
    nearest = kiln.clip(kiln.div(offset, step), 0, last)
    inside = kiln.unsqueeze(nearest * step == offset, range(1, x.ndim - axis % x.ndim))
    return kiln.where(inside, kiln.gather(part, nearest, axis), x)


@lowers("select_scatter")
def _select_scatter(call: Call, x: Value, part: Value, axis: int, index: Any) -> Value:
    return _slice_scatter(call, x, kiln.unsqueeze(part, axis), axis, index, None, 1)


@lowers("embedding")
def _embedding(_: Call, table: Value, indices: Value, *_options: Any) -> Value:
    return kiln.gather(table, indices)


@lowers("index_select")
def _index_select(_: Call, x: Value, axis: int, indices: Value) -> Value:
    return kiln.gather(with_an_axis(x), indices, axis)


@lowers("gather")
def _gather(call: Call, x: Value, axis: int, indices: Value, *_options: Any) -> Value | None:
    if 0 in static_shape(call.results[0]):
        return None
    return kiln.gather_elements(with_an_axis(x), with_an_axis(indices), axis)


class Indexing:
    """Advanced indices, with x seen so that the axes that they pick from come first."""

    def __init__(self, call: Call, x: Value, indices: Sequence[Value | None]) -> None:
        self.indices = [index for index in indices if index is not None]
        require(all(index.dtype in (kiln.s64, kiln.s32) for index in self.indices), "an index is a mask")
        self.axes = [axis for axis, index in enumerate(indices) if index is not None]
        self.order = self.axes + [axis for axis in range(x.ndim) if axis not in self.axes]
        self.x = kiln.transpose(x, self.order)
        self.rank = max(index.ndim for index in self.indices)
        # The indices' axes stand where the picked ones stood if those are neighbours, and otherwise first.
        self.place = self.axes[0] if self.axes[-1] - self.axes[0] == len(self.axes) - 1 else 0
        picked, rank = list(range(self.rank)), self.rank + x.ndim - len(self.axes)
        self.result_order = [*range(self.rank, self.rank + self.place), *picked, *range(self.rank + self.place, rank)]

    def coordinates(self) -> Value:
        indices = [cast(index, kiln.s64) for index in self.indices]
        if len(indices) > 1:
            shape = kiln.shape_of(sum(indices[1:], indices[0]))
            indices = [kiln.expand(index, shape) for index in indices] if self.rank else indices
        return kiln.concat([kiln.unsqueeze(index, -1) for index in indices], -1)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    indexing = Indexing(call, x, indices)
    if len(indexing.axes) == 1:
        return kiln.gather(x, indexing.indices[0], indexing.axes[0])
    # Resampling picks along each axis on its own, and so keeps x's layout.
    shapes = [static_shape(example(index)) for index in call.node.args[1] if index is not None]
    shapes = [(1,) * (indexing.rank - len(shape)) + shape for shape in shapes]
    if (
        indexing.place == indexing.axes[0]
        and indexing.rank == len(shapes)
        and all(
            math.prod(map(abs, shape[:i] + shape[i + 1 :])) == 1 and kiln.dynamic not in shape[:i] + shape[i + 1 :]
            for i, shape in enumerate(shapes)
        )
    ):
        for axis, index in zip(indexing.axes, indexing.indices, strict=True):
            x = kiln.gather(x, kiln.reshape(index, -1), axis)
        return x
    return kiln.transpose(kiln.gather_nd(indexing.x, indexing.coordinates()), indexing.result_order)


@lowers("index_put", "_unsafe_index_put")
def _index_put(call: Call, x: Value, indices: Sequence[Value | None], updates: Value, adds: bool) -> Value:
    updates, mask = cast(updates, x.dtype), indices[-1]
    if mask is not None and mask.dtype == kiln.boolean and all(index is None for index in indices[:-1]):
        require(set(updates._handle.shape) <= {1}, "a mask places several values")
        mask = kiln.unsqueeze(mask, range(mask.ndim, x.ndim - len(indices) + 1))
        updates = kiln.reshape(updates, [])
        return kiln.where(mask, x + updates if adds else updates, x)
    indexing = Indexing(call, x, indices)
    mode: Any = "add" if adds else "set"
    rank = len(indexing.result_order)
    updates = kiln.squeeze(updates, range(updates.ndim - rank))
    if len(indexing.axes) == 1:
        return kiln.scatter(x, indexing.indices[0], updates, indexing.axes[0], mode)
    updates = kiln.transpose(kiln.unsqueeze(updates, range(rank - updates.ndim)), _inverse(indexing.result_order))
    return kiln.transpose(kiln.scatter_nd(indexing.x, indexing.coordinates(), updates, mode), _inverse(indexing.order))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@lowers("scatter.src", "scatter.value")
def _scatter(call: Call, x: Value, axis: int, indices: Value, updates: Any, mode: Any = "set") -> Value:
    if 0 in indices._handle.shape:
        return x
    x, indices, updates = with_an_axis(x), with_an_axis(indices), call.value(updates, x.dtype)
    if updates.ndim:  # They may be larger than the indices.
        updates = kiln.slice(updates, range(x.ndim), 0, indices.shape)
    return kiln.scatter_elements(x, indices, updates, axis, mode)


lowers("scatter_add")(lambda call, x, axis, indices, updates: _scatter(call, x, axis, indices, updates, "add"))


@lowers("scatter_reduce.two")
def _scatter_reduce(call: Call, x: Value, axis: int, indices: Value, updates: Value, how: str, keeps: bool) -> Value:
    modes = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
    require(keeps and how in modes, "it takes a mean, or leaves the old elements out")
    return _scatter(call, x, axis, indices, updates, modes[how])
