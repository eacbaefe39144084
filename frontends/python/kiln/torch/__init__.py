"""The back end of `torch.compile(model, backend="kiln")`. See docs/pytorch.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._inductor.inductor_prims  # Dynamo writes these operators into optimizers.
from torch._dynamo.backends.common import aot_autograd

from kiln._errors import Error
from kiln.torch import _attention, _elementwise, _gradients, _layers, _movement, _reductions  # noqa: F401
from kiln.torch._compiler import Compiler
from kiln.torch._lowering import RULES
from kiln.torch._memory import empty_cache
from kiln.torch._region import Options, profile

__all__ = ["backend", "empty_cache", "operators", "profile"]


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of the graphs that `torch.compile` captures."""
    if mode is not None:
        raise Error(f"the kiln back end has no mode {mode!r}; it takes options={{...}}")
    with Compiler(Options.parse(options or {})).settings() as settings:
        return aot_autograd(**settings)(module, example_inputs)


def operators() -> list[str]:
    """The ATen operators that Kiln runs as they are. Many more are first decomposed into these."""
    return sorted({str(overload.overloadpacket) for overload in RULES})


# An installed package is found through its entry point, and PyTorch refuses a name twice.
if "kiln" not in torch._dynamo.list_backends(exclude_tags=()):
    torch._dynamo.register_backend(backend, name="kiln")
