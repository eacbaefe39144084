"""The gradients of convolution and attention through `kiln.grad`, against PyTorch's in float64."""

from functools import partial
from typing import Any

import pytest
import torch
from gradients import check, on_each_device, randoms
from torch.nn import functional

import kiln


@on_each_device
@pytest.mark.parametrize(("stride", "groups", "outputs"), [(1, 1, 20), (2, 1, 5), (3, 2, 8), (2, 6, 6), (1, 6, 12)])
def test_conv(stride: int, groups: int, outputs: int, where: str) -> None:
    options: dict[str, Any] = {"stride": stride, "padding": 1, "groups": groups}
    arrays = randoms((2, 6, 10, 9), (outputs, 6 // groups, 3, 3), (outputs,))
    check(partial(kiln.conv, **options), partial(functional.conv2d, **options), arrays, where, order=2, static=[1])


@on_each_device
@pytest.mark.parametrize(("stride", "extra", "groups"), [(1, 0, 1), (2, 1, 1), (3, 2, 2)])
def test_conv_transpose(stride: int, extra: int, groups: int, where: str) -> None:
    options: dict[str, Any] = {"stride": stride, "padding": 1, "output_padding": extra, "groups": groups}
    arrays = randoms((2, 6, 5, 7), (6, 4, 3, 4), (4 * groups,))
    check(
        partial(kiln.conv_transpose, **options),
        partial(functional.conv_transpose2d, **options),
        arrays,
        where,
        static=[1],
    )


@on_each_device
@pytest.mark.parametrize(("causal", "window"), [(False, (None, None)), (True, (None, None)), (False, (5, 2))])
def test_attention_and_its_mask(causal: bool, window: tuple[int | None, int | None], where: str) -> None:
    ahead = torch.arange(30) - torch.arange(21)[:, None]
    hidden = (ahead > (0 if causal else window[1] or 99)) | (-ahead > (window[0] or 99))

    def spelled_out(q: Any, k: Any, v: Any, mask: Any) -> Any:
        scores = q @ k.repeat_interleave(2, 1).mT / 4 + mask
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)

    arrays = randoms((2, 4, 21, 16), (2, 2, 30, 16), (2, 2, 30, 9), (4, 21, 30))
    check(partial(kiln.attention, causal=causal, window=window), spelled_out, arrays, where)


def test_attention_gradients_from_saved_results() -> None:
    q, k, v, dy = randoms(*[(2, 3, 50, 16)] * 4)
    output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)
    expected = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        dy, q, k, v, output, log_sum_exp, 0.0, True
    )
    torch.testing.assert_close(kiln.attention_log_sum_exp(q, k, v, causal=True), log_sum_exp)
    torch.testing.assert_close(kiln.attention_gradients(q, k, v, output, log_sum_exp, dy, causal=True), expected)
