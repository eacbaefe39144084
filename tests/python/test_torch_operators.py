"""PyTorch's OpInfo samples, for the functions in torch_operators.txt. KILN_TEST_SAMPLES=all runs every one."""

import os
import random
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest", reason="PyTorch's samples need expecttest")
import torch_samples  # noqa: E402

NAMES = Path(__file__).with_name("torch_operators.txt").read_text().split()
RUNS_ALL = os.environ.get("KILN_TEST_SAMPLES") == "all"


def cases():
    for dtype, count in (torch.float32, 90), (torch.bfloat16, 20), (torch.int64, 15), (torch.bool, 5):
        known = [torch_samples.OPERATORS[name] for name in NAMES if name in torch_samples.OPERATORS]
        infos = [info for info in known if info.supports_dtype(dtype, "cpu")]
        if not dtype.is_floating_point:  # Kiln has no pools or convolutions of integers.
            infos = [info for info in infos if not info.name.startswith("nn.")]
        is_whole = RUNS_ALL and dtype == torch.float32
        for info in infos if is_whole else random.Random(0).sample(infos, count):
            yield pytest.param(info, dtype, is_whole, id=f"{info.full_name}-{dtype}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("info", "dtype", "is_whole"), list(cases()))
def test_samples(info, dtype, is_whole):
    samples = torch_samples.samples(info, "cpu", dtype)
    for sample in samples if is_whole else [random.Random(1).choice(samples)]:
        torch_samples.check(info, sample, dtype)


def test_the_trap_is_left_out():
    """PyTorch's own decomposition of its CPU attention gives wrong gradients."""
    q, k, v = (torch.randn(2, 2, 9, 16, requires_grad=True) for _ in range(3))
    info = torch_samples.OPERATORS["nn.functional.scaled_dot_product_attention"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        torch_samples.check(info, torch_samples.SampleInput(q, k, v), torch.float32)
