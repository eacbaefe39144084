"""Runs PyTorch's own OpInfo samples through the back end, with fallback off. Dynamo is left out, as it is slow."""

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.aot_autograd import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import SampleInput as SampleInput
from torch.utils import _pytree as pytree

from kiln.torch._compiler import Compiler
from kiln.torch._region import Options

OPERATORS = {info.full_name: info for info in op_db}
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 4e-3}


def _call(function, tensors):
    """The results, and then the gradients for seeded gradients of those."""
    results = [each for each in pytree.tree_leaves(function(*tensors)) if torch.is_tensor(each)]
    outputs = [each for each in results if each.requires_grad]
    if not outputs:
        return results
    generator = torch.Generator().manual_seed(0)
    seeds = [(torch.randn(each.shape, generator=generator) * 16).round().div(16).to(each) for each in outputs]
    inputs = [each for each in tensors if each.requires_grad]
    return results + list(torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True))


def check(info, sample, dtype):
    """Compares with PyTorch in float64. Where rounding decides the result, as in a tie, its own type may be right."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return info.op(first, *args, **kwargs)

    def inputs(float_type):
        copies = [leaves[i].detach().to(float_type if leaves[i].dtype == dtype else None, copy=True) for i in places]
        return [copy.requires_grad_(leaves[i].requires_grad) for i, copy in zip(places, copies, strict=True)]

    eager, state = _call(function, inputs(dtype)), torch.get_rng_state()
    with Compiler(Options(fallback=False)).settings() as settings, enable_python_dispatcher():
        found = _call(aot_function(function, **settings), inputs(dtype))
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in eager]
    if not torch.equal(state, torch.get_rng_state()):  # Kiln's random numbers are not PyTorch's.
        return
    tolerance = TOLERANCES.get(dtype, 1e-6)

    def compare(expected):
        for ours, theirs in zip(found, expected, strict=True):
            ours, theirs = ours.detach().double(), theirs.detach().double()
            scale = max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1) if theirs.numel() else 1
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)

    try:
        compare(_call(function, inputs(torch.float64)) if dtype.is_floating_point else eager)
    except (AssertionError, RuntimeError):
        compare(eager)


def samples(info, device, dtype):
    torch.manual_seed(0)
    has_gradient = info.supports_autograd and info.supports_dtype(dtype, device) and dtype.is_floating_point
    has_gradient = has_gradient and dtype in info.supported_backward_dtypes(device)
    return list(info.sample_inputs(device, dtype, requires_grad=has_gradient))
