"""The loops and branches of <kiln/control.hpp>. They work on traced values: under `kiln.jit`, or in a `kiln.Graph`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kiln import _core
from kiln._errors import Error
from kiln._graph import Graph, graph_of
from kiln._trees import map_leaves
from kiln._values import Value

__all__ = ["branch", "loop", "scan"]

Values = Sequence[Any]


def _graph(name: str, *arguments: Any) -> Graph:
    graph = graph_of(arguments)
    if graph is None:
        raise Error(f"{name} needs a traced value; call it from a function under kiln.jit")
    return graph


def _handles(graph: Graph, tree: Any) -> Any:
    return map_leaves(lambda leaf: graph._lower(graph._lift(leaf)), tree)


def _values(graph: Graph, tree: Any) -> Any:
    return map_leaves(lambda handle: Value(graph, handle), tree)


def _turn(graph: Graph, body: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*handles: Any) -> Any:
        states, outputs, *goes_on = body(*_values(graph, handles))
        return _handles(graph, [states, outputs, goes_on or [None]])

    return traced


def scan(
    body: Callable[[list[Value], list[Value]], tuple[Values, Values]],
    states: Values,
    sequences: Values,
    reverse: bool = False,
) -> tuple[list[Value], list[Value]]:
    """Runs `states, outputs = body(states, slices)` for each position on the sequences' first axis.

    Returns the last states, and the outputs stacked by position. States keep their shapes.
    """
    graph = _graph("scan", states, sequences)
    last, outputs = _values(graph, _core.ops.scan(*_handles(graph, [states, sequences]), _turn(graph, body), reverse))
    return last, outputs


def loop(
    body: Callable[[Value, list[Value]], tuple[Any, ...]], states: Values, most_turns: Any = None, condition: Any = None
) -> tuple[list[Value], list[Value]]:
    """Runs `states, outputs, goes_on = body(turn, states)` while `condition`, and then `goes_on`, is true.

    The body may leave `goes_on` out. Returns the last states, which may change their shapes, and the stacked outputs.
    """
    graph = _graph("loop", states, most_turns, condition)
    if isinstance(most_turns, int):
        most_turns = graph.scalar(most_turns, _core.DType.s64)
    if isinstance(condition, bool):
        condition = graph.scalar(condition, _core.DType.boolean)
    last, outputs = _values(
        graph, _core.ops.loop(*_handles(graph, [most_turns, condition, states]), _turn(graph, body))
    )
    return last, outputs


def branch(condition: Value, if_true: Callable[[], Values], if_false: Callable[[], Values]) -> list[Value]:
    """The list that one of two functions gives. Only the side that a boolean of one element picks is run."""
    graph = _graph("branch", condition)
    results = _core.ops.branch(
        graph._lower(condition), lambda: _handles(graph, if_true()), lambda: _handles(graph, if_false())
    )
    return [Value(graph, handle) for handle in results]
