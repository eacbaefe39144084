"""Arguments and results that are nested in tuples, lists and dicts."""

import copy
from collections.abc import Callable
from typing import Any


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of the containers, with `change` applied in order to all else."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = map_leaves(change, item)
        return result
    if isinstance(tree, tuple | list):
        make = getattr(tree, "_make", type(tree))  # A named tuple's constructor takes no list.
        return make([map_leaves(change, item) for item in tree])
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    if isinstance(tree, dict | tuple | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            found += leaves(item)
        return found
    return [tree]
