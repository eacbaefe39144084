"""The operators of <kiln/selection.hpp>."""

from __future__ import annotations

from typing import Any

from kiln._core import DType
from kiln._graph import apply
from kiln._operators import A, Array, Operand, operator
from kiln._values import Size, Value

__all__ = ["non_max_suppression", "nonzero", "sort", "top_k", "unique"]


def _scalar(operand: Operand, beside: Any, dtype: DType) -> Any:
    if isinstance(operand, Size):
        return operand.value
    return operand if isinstance(operand, Value | None) else beside.graph.scalar(operand, dtype)


@operator
def sort(x: A, axis: int = -1, descending: bool = False) -> tuple[A, A]:
    """The sorted values and their s64 indices. Equal elements keep their order, and NaN counts as the largest."""
    return apply("sort", x, axis, descending)


@operator
def top_k(x: A, k: Operand, axis: int = -1, largest: bool = True) -> tuple[A, A]:
    """The k largest or smallest along an axis, the most extreme first, and their s64 indices."""
    return apply("top_k", x, _scalar(k, x, DType.s64), axis, largest)


@operator
def nonzero(x: A) -> A:
    """The coordinates of the elements that are not zero, in row-major order: s64 [count, rank]."""
    return apply("nonzero", x)


@operator
def unique(x: A, axis: int = 0, sorted: bool = True) -> tuple[A, A, A, A]:
    """The different slices along an axis, the index of the first of each, the inverse indices and the counts."""
    return tuple(apply("unique", x, axis, sorted))


@operator
def non_max_suppression(
    boxes: A, scores: Array, most_per_class: Operand, most_overlap: Operand, score_threshold: Operand = None
) -> A:
    """Takes boxes by falling score, and skips those whose intersection over union with a taken one is too large.

    Boxes are [batch, boxes, 4], as opposite corners, and scores [batch, classes, boxes]. Gives s64 [count, 3], with
    the entry of the batch, the class and the box.
    """
    limits = [_scalar(limit, boxes, DType.f32) for limit in (most_overlap, score_threshold)]
    return apply("non_max_suppression", boxes, scores, _scalar(most_per_class, boxes, DType.s64), *limits)
