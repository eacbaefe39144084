"""What is spelled out in simpler ATen operators while a graph is traced."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from kiln.torch._lowering import RULES, aten

# Beyond PyTorch's core table.
_MORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional addmv
    adaptive_max_pool2d adaptive_max_pool3d batch_norm_backward dist linalg_vector_norm narrow_copy native_batch_norm
    permute_copy unbind_copy view_copy
"""

# PyTorch's spelling of its CPU attention returns the weights in place of the log-sum-exp that the gradient reads, which
# silently spoils that. The others would become indexing, which is slower than PyTorch's own kernels.
_KEPT = "_scaled_dot_product_flash_attention_for_cpu col2im max_unpool2d max_unpool3d unfold_backward"

_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf exp expm1 floor frac lerp log
    log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""


def _for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator on lists of tensors, as optimizers use, from the one on single tensors."""

    def spelled_out(*arguments: Any, **keywords: Any) -> Any:
        count = max(len(each) for each in arguments if isinstance(each, list | tuple))
        columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
        return [function(*row, **keywords) for row in zip(*columns, strict=True)]

    return spelled_out


def _foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    functions = {name: getattr(aten, name) for name in _FOREACH.split()} | {
        "addcdiv": lambda x, a, b, value=1: aten.addcdiv(x, a, b, value=value),
        "addcmul": lambda x, a, b, value=1: aten.addcmul(x, a, b, value=value),
        "maximum": aten.clamp_min,
        "minimum": aten.clamp_max,
        "norm": lambda x, order=2, dtype=None: aten.linalg_vector_norm(x, order, dtype=dtype),
    }
    table = {}
    for name, function in functions.items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            if not overload.endswith("out") and not (name.startswith("addc") and overload == "Tensor"):
                table[getattr(packet, overload)] = _for_each(function)
    return table


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(core_aten_decompositions()) | get_decompositions([getattr(aten, name) for name in _MORE.split()])
    kept = [getattr(aten, name) for name in _KEPT.split()]
    return _foreach_decompositions() | {
        overload: function
        for overload, function in table.items()
        if overload not in RULES and isinstance(overload, torch._ops.OpOverload) and overload.overloadpacket not in kept
    }
