"""The layers of <kiln/recurrent.hpp>, on [steps, batch, features]. See docs/recurrent.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from kiln import _core
from kiln._errors import Error
from kiln._graph import apply
from kiln._operators import A, Array, _choose, operator
from kiln._values import Value

__all__ = ["gru", "lstm", "rnn"]

Weights = Sequence[Sequence[Array]]
"""For each layer and direction: (input, hidden, input bias, hidden bias, peephole, projection), of which the last four
may be None or left off."""
Direction = Literal["forward", "reverse", "both"]
GateOrder = Literal["pytorch", "onnx"]
Activations = Sequence[str | Callable[[Value], Value]]
"""Functions, or the names of elementwise operators."""


def _layers(
    name: str,
    x: Any,
    weights: Weights,
    given: list[Array],
    direction: Direction,
    clip: float | None,
    activations: Activations,
    gate_order: GateOrder = "pytorch",
    reset_after_product: bool = True,
    couples_gates: bool = False,
) -> Any:
    def on_handles(activation: str | Callable[[Value], Value]) -> Callable[[Any], Any]:
        if isinstance(activation, str):
            return lambda handle: _core.ops.elementwise(activation, [handle])
        return lambda handle: x.graph._lower(activation(Value(x.graph, handle)))

    if not all(isinstance(layer, tuple | list) and 2 <= len(layer) <= 6 for layer in weights):
        raise Error(f"{name}: weights is a list with a tuple of 2 to 6 arrays for each layer and direction")
    padded = [[*layer, *[None] * (6 - len(layer))] for layer in weights]
    modes = _choose(_core.ops.Direction, "direction", direction), _choose(_core.ops.GateOrder, "gate_order", gate_order)
    bounds = [] if clip is None else [clip]
    functions = [on_handles(activation) for activation in activations]
    return tuple(apply(name, x, padded, given, *modes, reset_after_product, couples_gates, bounds, functions))


@operator
def rnn(
    x: A,
    weights: Weights,
    hidden: Array = None,
    *,
    lengths: Array = None,
    direction: Direction = "forward",
    clip: float | None = None,
    activations: Activations = (),
) -> tuple[A, A]:
    """Stacked layers of h = tanh(W x + R h + biases). Returns the output and the last states."""
    return _layers("rnn", x, weights, [hidden, None, lengths, None], direction, clip, activations)


@operator
def lstm(
    x: A,
    weights: Weights,
    hidden: Array = None,
    cell: Array = None,
    *,
    lengths: Array = None,
    direction: Direction = "forward",
    gate_order: GateOrder = "pytorch",
    couples_gates: bool = False,
    clip: float | None = None,
    activations: Activations = (),
) -> tuple[A, A, A]:
    """Stacked LSTM layers. Returns the output, and the last hidden and cell states."""
    given = [hidden, cell, lengths, None]
    return _layers("lstm", x, weights, given, direction, clip, activations, gate_order, couples_gates=couples_gates)


@operator
def gru(
    x: A,
    weights: Weights,
    hidden: Array = None,
    *,
    lengths: Array = None,
    attention: Array = None,
    direction: Direction = "forward",
    gate_order: GateOrder = "pytorch",
    reset_after_product: bool = True,
    clip: float | None = None,
    activations: Activations = (),
) -> tuple[A, A]:
    """Stacked GRU layers or, with `attention` [steps, batch], AUGRU. Returns the output and the last states."""
    given = [hidden, None, lengths, attention]
    return _layers("gru", x, weights, given, direction, clip, activations, gate_order, reset_after_product)
