"""Shares an ATen graph between Kiln and PyTorch."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from kiln import Error
from kiln.torch._lowering import SYMBOLIC, aten, example, expression
from kiln.torch._region import Options, Region, evaluator, log
from kiln.torch._support import device_of, is_view, refusals, sources_of, tensors_in


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides or any(
        size > 1 and not step for size, step in zip(tensor.shape, strides, strict=True)
    ):
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class Splitter:
    """Builds a graph in which regions stand for the nodes that Kiln runs.

    Kiln's nodes wait until PyTorch needs one of their results, and then become a region. Views and arithmetic on sizes
    belong to neither side: they are repeated wherever they are read, so that a view is never copied.
    In training, `free` names the tensors that pass from the forward graph to the backward one, in any layout.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        options: Options,
        *,
        free: Collection[str] | None = None,
        frozen: Collection[Node] = (),
    ) -> None:
        self._module, self._options, self._frozen = module, options, frozen
        self._trains = free is not None
        self._graph = torch.fx.Graph()
        self._placed: dict[Node, Node] = {}
        self._restrided: dict[Node, Node] = {}
        self._symbols: dict[Any, Node] = {}
        self._waiting: dict[Node, torch.device] = {}
        self._refusals = refusals(module.graph)
        self._free = {
            node for node in module.graph.nodes if node.name in (free or ()) and torch.is_tensor(example(node))
        }
        self._left: collections.Counter[str] = collections.Counter()

    def run(self) -> torch.fx.GraphModule:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        self._placed.update({node: self._graph.placeholder(node.name) for node in placeholders})
        for node in placeholders:
            self._bind_symbols(node)
        for node in self._module.graph.nodes:
            if node.op == "output":
                self._flush_all()
                self._graph.output(torch.fx.node.map_arg(node.args[0], self._as_it_lies))
            elif node.op != "placeholder" and not self._is_repeated(node):
                self._assign(node)
        if self._left:
            listed = "; ".join(
                f"{reason}, {count} times" if count > 1 else reason for reason, count in self._left.items()
            )
            if not self._options.fallback:
                raise Error(f"fallback is off, and Kiln can't run {listed}", "unsupported")
            log.warning("Kiln leaves to PyTorch: %s", listed)
        return torch.fx.GraphModule(self._module, self._graph)

    def _is_inlined(self, node: Node) -> bool:
        return self._refusals.get(node, "no call") is None and is_view(node)

    def _is_repeated(self, node: Node) -> bool:
        traced = example(node)
        if isinstance(traced, SYMBOLIC):
            return traced.node.expr.free_symbols <= self._symbols.keys()
        return self._is_inlined(node)

    def _readers(self, node: Node) -> list[Node]:
        """The nodes that need its elements, seen through views."""
        readers = []
        for user in node.users:
            if self._is_inlined(user):
                readers += self._readers(user)
            elif not self._is_repeated(user) and (self._refusals.get(user, "") is not None or node in sources_of(user)):
                readers.append(user)
        return readers

    def _assign(self, node: Node) -> None:
        if self._refusals.get(node, "") is None:
            if node.target is not operator.getitem:
                self._give_to_kiln(node)
            return
        if node.is_impure(impure_random=False):
            self._flush_all()
        self._placed[node] = self._graph.node_copy(node, self._for_pytorch)
        self._bind_symbols(node)
        computes = node.op == "call_function" and node.target is not operator.getitem and not is_view(node)
        if computes and tensors_in(example(node)):
            self._left[f"{node.target} ({self._refusals[node]})"] += 1

    def _give_to_kiln(self, node: Node) -> None:
        device = device_of(node)
        if node.target is aten.copy_.default:
            self._flush_all(but=device)
        for source in sources_of(node):
            while self._is_inlined(source):
                source = source.args[0]
            if self._waiting.get(source, device) != device:
                self._flush(self._waiting[source])
        items = [user for user in node.users if user.target is operator.getitem]
        self._waiting.update(dict.fromkeys([node, *items], device))

    def _bind_symbols(self, node: Node) -> None:
        def bind(number: Any, make: Callable[..., Node], *arguments: Any) -> None:
            symbol = expression(number)
            if getattr(symbol, "is_Symbol", False) and symbol not in self._symbols:
                self._symbols[symbol] = make(*arguments)

        traced, placed = example(node), self._placed[node]
        if not torch.is_tensor(traced):
            bind(traced, lambda: placed)
        elif traced.layout == torch.strided:
            for method, numbers in (("size", traced.shape), ("stride", traced.stride())):
                for axis, number in enumerate(numbers):
                    bind(number, self._graph.call_method, method, (placed, axis))

    def _evaluated(self, numbers: Any) -> Node:
        return self._graph.call_function(evaluator(numbers, list(self._symbols)), tuple(self._symbols.values()))

    def _as_it_lies(self, node: Node) -> Node:
        if node in self._waiting:
            self._flush(self._waiting[node])
        if node not in self._placed:
            is_number = isinstance(example(node), SYMBOLIC)
            made = self._evaluated(example(node)) if is_number else self._graph.node_copy(node, self._for_pytorch)
            self._placed[node] = made
        return self._placed[node]

    def _for_pytorch(self, node: Node) -> Node:
        """PyTorch's views hold only for the strides that were traced."""
        placed = self._as_it_lies(node)
        if node not in self._free:
            return placed
        if node not in self._restrided:
            strides = self._evaluated(example(node).stride())
            self._restrided[node] = self._graph.call_function(_with_strides, (placed, strides))
        return self._restrided[node]

    def _flush_all(self, but: torch.device | None = None) -> None:
        for device in dict.fromkeys(self._waiting.values()):
            if device != but:
                self._flush(device)

    def _flush(self, device: torch.device) -> None:
        nodes = dict.fromkeys(node for node, place in self._waiting.items() if place == device)
        self._waiting = {node: place for node, place in self._waiting.items() if place != device}
        updates = [node for node in nodes if node.target is aten.copy_.default]
        outputs = [
            node
            for node in nodes
            if torch.is_tensor(example(node))
            and node.target is not aten.copy_.default
            and any(reader not in nodes for reader in self._readers(node))
        ]
        self._placed.update({update: self._placed[update.args[0]] for update in updates})
        if not outputs and not updates:
            return
        region = Region(
            list(nodes),
            outputs,
            updates,
            device=device,
            symbols=list(self._symbols),
            free=self._free,
            frozen=self._frozen,
            is_inlined=self._is_inlined,
            trains=self._trains,
            options=self._options,
        )
        arguments = (tuple(self._symbols.values()), *map(self._as_it_lies, region.arguments))
        results = self._graph.call_function(region, arguments)
        for i, node in enumerate(outputs):
            self._placed[node] = self._graph.call_function(operator.getitem, (results, i))
