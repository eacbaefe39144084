"""Compares Kiln's results and gradients with those of PyTorch in float64."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch

import kiln

# OpenCL on a CPU compiles too slowly to take every case unasked.
DEVICES = sorted({"cpu", os.environ.get("KILN_TEST_DEVICE", "cpu"), *{"cuda"} & set(kiln.devices())})
on_each_device = pytest.mark.parametrize("where", DEVICES)
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def randoms(*shapes: Sequence[int], dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_near(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Within the type's tolerance of each element, or of the typical one."""
    tolerance = TOLERANCES.get(actual.dtype, 0)
    finite = expected[expected.isfinite()].abs().double()
    typical = max(finite.median().item(), 1) if finite.numel() else 0
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=tolerance, atol=tolerance * typical, equal_nan=True
    )


def second_axis_last(x: torch.Tensor) -> torch.Tensor:
    """The same elements in another layout."""
    return x.t().contiguous().t() if x.ndim == 2 else x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def check(
    ours: Callable[..., Any],
    theirs: Callable[..., Any],
    arrays: Sequence[torch.Tensor],
    where: str,
    order: int = 1,
    static: Sequence[int] = (),
) -> None:
    """With static sizes, and again with dynamic ones in another layout. Arrays in `static` keep their sizes."""
    varied = [i for i, array in enumerate(arrays) if array.is_floating_point()]
    wide = [array.detach().double().requires_grad_() if i in varied else array for i, array in enumerate(arrays)]
    sources = [wide[i] for i in varied]
    expected = [theirs(*wide)]
    last, seeds = expected[:], []
    for _ in range(order):
        seeds.append(randoms(*(value.shape for value in last), dtype=arrays[0].dtype))
        # The last term keeps a gradient that is constant differentiable.
        total = (
            sum((value * seed).sum() for value, seed in zip(last, seeds[-1], strict=True)) + sources[0][None][:0].sum()
        )
        last = list(torch.autograd.grad(total, sources, create_graph=True, materialize_grads=True))
        expected += last

    for is_dynamic in (False, True):
        graph = kiln.Graph()
        given = [*arrays, *(seed for group in seeds for seed in group)]
        inputs = [
            graph.input(
                f"array {i}", array.dtype, [None] * array.ndim if is_dynamic and i not in static else array.shape
            )
            for i, array in enumerate(given)
        ]
        values = [ours(*inputs[: len(arrays)])]
        last, weights = values[:], iter(inputs[len(arrays) :])
        for _ in range(order):
            last = kiln.grad(last, [inputs[i] for i in varied], [next(weights) for _ in last])
            values += last
        for value in values:
            graph.output(value)
        given = [kiln.to_device(second_axis_last(array) if is_dynamic else array, where) for array in given]
        for actual, right in zip(kiln.compile(graph, where).run(given), expected, strict=True):
            assert_near(torch.from_dlpack(kiln.to_device(actual, "cpu")), right.detach())
