"""The operators of <kiln/decoding.hpp>."""

from __future__ import annotations

from collections.abc import Sequence

from kiln._errors import Error
from kiln._graph import apply
from kiln._operators import A, Array, KeyWindow, _attention_options, operator
from kiln._values import Value

__all__ = ["cached_attention", "grouped_matmul", "rotary_embedding"]


@operator
def cached_attention(
    q: A,
    k: Array,
    v: Array,
    cache: Sequence[Array],
    length: Array,
    mask: Array = None,
    causal: bool = True,
    scale: float | None = None,
    window: KeyWindow = (None, None),
    *,
    out: A | None = None,
) -> A:
    """Writes k and v into the cache, in place, after the `length` positions that it holds, and attends to all of them.

    `cache` is (keys, values), each [..., heads, capacity, head size] in 16 or 32 bits. In 8 bits it is (keys, values,
    key scales, value scales), with f32 scales of [..., heads, capacity, 1]. Under `kiln.jit` these are arguments of
    the function, or views of them. `length` is an integer array: one number, or one for each entry of the first axis.
    With `causal`, query i sees keys 0 to length + i, and a `window` lies around that last key, as in `attention`.
    A mask broadcasts to [..., queries, capacity].
    """
    if not isinstance(length, Value):
        raise Error(f"cached_attention: length is {length!r}; pass an array, so that one program serves every length")
    if len(cache) not in (2, 4):
        raise Error(f"cached_attention: the cache has {len(cache)} arrays; expected 2, or 4 with scales")
    keys, values, *scales = cache
    parts = [keys, values, length, *(scales or (None, None))]
    return apply("cached_attention", q, k, v, parts, mask, _attention_options(causal, scale, window))


@operator
def rotary_embedding(x: A, cos: Array, sin: Array, interleaved: bool = False, *, out: A | None = None) -> A:
    """Turns pairs (a, b) on the last axis into (a cos - b sin, a sin + b cos).

    `cos` and `sin` have one entry for each of n pairs on their last axis, and broadcast on the others. Pair i is
    elements i and n + i or, if `interleaved`, 2i and 2i + 1. Elements from 2n on are kept.
    """
    return apply("rotary_embedding", x, cos, sin, interleaved)


@operator
def grouped_matmul(x: A, weights: Array, indices: Array, *, out: A | None = None) -> A:
    """Each row of x [rows, depth] times the matrices that its indices pick from weights [matrices, depth, columns].

    Indices [rows] give [rows, columns], and [rows, picks] give [rows, picks, columns].
    """
    return apply("grouped_matmul", x, weights, indices)
