"""What AOTAutograd calls for one captured graph: once for inference, or to cut it in two and then for each half."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition

from kiln.torch._decompositions import decompositions
from kiln.torch._lowering import RULES, aten, example
from kiln.torch._region import Options, log
from kiln.torch._splitter import Splitter
from kiln.torch._support import refusals


def _boxed(module: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
    forward = module.forward

    def run(arguments: list[Any]) -> Any:
        return forward(*arguments)

    vars(run)["_boxed_call"] = True
    return run


def _skip_aliases(joint: torch.fx.Graph) -> None:
    """Autograd saves results through these, and a saved view would tie its base to the traced layout."""
    for node in joint.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")


def _drop_unread_tensors(joint: torch.fx.Graph) -> None:
    """What a backward operator takes but does not read should not be saved for it."""
    for node, refusal in refusals(joint).items():
        if refusal is not None or "backward" not in str(node.target):
            continue
        unread = set(RULES[node.target].unread)
        if node.target is aten.native_batch_norm_backward.default and node.args[7]:
            unread |= {3, 4}  # The running statistics, in training.
        for i, argument in enumerate(node.args):
            if i in unread and torch.is_tensor(example(argument)):
                node.update_arg(i, argument.name)


class Compiler:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._saved: set[str] = set()
        """The nodes that only the backward half sees, by the name that they have in both."""

    @contextlib.contextmanager
    def settings(self) -> Iterator[dict[str, Any]]:
        """AOTAutograd's arguments, for as long as it traces."""
        # Without views among the saved tensors, Kiln is free to lay those out.
        with torch._functorch.config.patch(recompute_views=True):
            yield {
                "inference_compiler": self.inference,
                "partition_fn": self.partition,
                "fw_compiler": self.forward,
                "bw_compiler": self.backward,
                "decompositions": decompositions(),
                "keep_inference_input_mutations": True,
            }

    def inference(self, module: torch.fx.GraphModule, _inputs: Any) -> Callable[..., Any]:
        frozen = set()
        if self._options.freeze:
            inputs = module.graph.find_nodes(op="placeholder")
            frozen = {inputs[i] for i in torch._guards.TracingContext.get().fw_metadata.static_input_indices}
            frozen -= {node.args[0] for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)}
        return _boxed(Splitter(module, self._options, frozen=frozen).run())

    def partition(self, joint: torch.fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        if self._options.freeze:
            log.warning("Kiln freezes nothing in a graph that records gradients; run it under torch.no_grad()")
        _skip_aliases(joint.graph)
        _drop_unread_tensors(joint.graph)
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
        outputs = forward.graph.output_node().args[0]
        visible = set(outputs[:num_fwd_outputs])
        self._saved = {
            node.name for node in outputs[num_fwd_outputs:] if node not in visible and node.op == "call_function"
        }
        return forward, backward

    def forward(self, module: torch.fx.GraphModule, _inputs: Any) -> Callable[..., Any]:
        return _boxed(Splitter(module, self._options, free=self._saved).run())

    def backward(self, module: torch.fx.GraphModule, _inputs: Any) -> Callable[..., Any]:
        return _boxed(Splitter(module, self._options, free=self._saved).run())
