"""Which nodes of an ATen graph Kiln can run, and why not the others."""

import operator
from typing import Any

import torch
from torch.fx import Node

from kiln import Error
from kiln.torch._lowering import RULES, Builder, aten, example, expression, read_arguments, require


def tensors_in(traced: Any) -> list[torch.Tensor]:
    return [each for each in (traced if isinstance(traced, list | tuple) else [traced]) if torch.is_tensor(each)]


def device_of(node: Node) -> torch.device:
    return tensors_in(example(node))[0].device


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def sources_of(node: Node) -> list[Node]:
    """The nodes that Kiln reads to compute this one."""
    found: list[Node] = []
    torch.fx.node.map_arg(node.args if node.target is operator.getitem else read_arguments(node), found.append)
    return found


def _signature(argument: Any) -> Any:
    """What a rule's verdict can depend on."""
    traced = example(argument)
    if isinstance(traced, list | tuple):
        return tuple(map(_signature, traced))
    if torch.is_tensor(traced) and traced.layout == torch.strided:
        layout = *traced.shape, *traced.stride(), traced.storage_offset()
        return traced.dtype, traced.device, traced.is_neg(), *map(expression, layout)
    return type(traced), expression(traced)


def _try_to_lower(node: Node) -> None:
    device, sources = device_of(node), sources_of(node)
    require(device.type in ("cpu", "cuda"), f"the device is {device}")
    for tensor in tensors_in([example(source) for source in sources]):
        is_number = tensor.device.type == "cpu" and tensor.ndim == 0 and len(sources) > 1
        require(tensor.device == device or is_number, "it copies between devices")
    Builder().lower(node)
    for tensor in [] if is_view(node) else tensors_in(example(node)):
        axes = zip(map(expression, tensor.shape), map(expression, tensor.stride()), strict=True)
        overlaps = any(stride == 0 and size != 1 for size, stride in axes)
        require(not overlaps or expression(tensor.numel()) == 0, "its result's elements overlap")


def refusals(graph: torch.fx.Graph) -> dict[Node, str | None]:
    """For each call, why Kiln can't run it, or None. Networks repeat their layers, so few need a trial."""
    verdicts: dict[Any, str | None] = {}

    def refusal(node: Node) -> str | None:
        if node.target is operator.getitem:
            return found.get(node.args[0], "no rule")
        if node.target not in RULES or not tensors_in(example(node)):
            return "no rule"
        if node.target is aten.copy_.default and node.args[0].op != "placeholder":
            return "its target is no input"
        is_offset = any(expression(each.storage_offset()) != 0 for each in tensors_in(example(node)))
        if is_offset and not is_view(node) and any("as_strided" in str(user.target) for user in node.users):
            return "its result's place in memory is read"
        key = node.target, _signature([*node.args, *node.kwargs.items()]), _signature(node)
        if key not in verdicts:
            verdicts[key] = None
            try:
                _try_to_lower(node)
            except (Error, TypeError) as error:  # A dynamic size where a rule needs a number is a TypeError.
                verdicts[key] = str(error)
        return verdicts[key]

    found: dict[Node, str | None] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            found[node] = refusal(node)
    return found
