"""One spelling of each operator for Kiln and for PyTorch, so that a case is written once."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kiln

INT4_STEP = 2**-7


def int4_linear(x: kiln.Value, weights: torch.Tensor) -> kiln.Value:
    """In groups of 128, each with a scale of its own."""
    scales = x.graph.constant(torch.full((len(weights), weights.shape[1] // 128), INT4_STEP, dtype=weights.dtype))
    codes = kiln.quantize(x.graph.constant(weights), kiln.s4, scales, axis=1, group=128)
    return x @ kiln.dequantize(codes, scales, axis=1, group=128).T


def fp8_linear(x: kiln.Value, weights: kiln.Value, x_scales: kiln.Value, weight_scales: kiln.Value) -> kiln.Value:
    return kiln.cast(kiln.dequantize(x, x_scales) @ kiln.dequantize(weights, weight_scales).T, kiln.bf16)


def kiln_attention_step(q: kiln.Value, k: kiln.Value, v: kiln.Value, dy: kiln.Value, causal: bool) -> Any:
    y, log_sum_exp = (f(q, k, v, causal=causal) for f in (kiln.attention, kiln.attention_log_sum_exp))
    return y, *kiln.attention_gradients(q, k, v, y, log_sum_exp, dy, causal=causal)


def torch_attention_step(q: Tensor, k: Tensor, v: Tensor, dy: Tensor, causal: bool) -> Any:
    y, backward = torch.func.vjp(partial(functional.scaled_dot_product_attention, is_causal=causal), q, k, v)
    return y, *backward(dy)


def torch_window(q: Tensor, k: Tensor, v: Tensor, before: int) -> Tensor:
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril().triu(-before)
    return functional.scaled_dot_product_attention(q, k, v, seen)


def torch_fp8_linear(x: Tensor, weights: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    if x.dtype == torch.float32:  # The reference.
        return (x * x_scales) @ (weights * weight_scales).T
    return torch._scaled_mm(x, weights.T, x_scales, weight_scales.T, out_dtype=torch.bfloat16)


def torch_grouped(x: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    chosen, order = indices.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(weights), device=x.device), right=True, out_int32=True)
    rows = x[order // indices.shape[1]]
    if x.dtype == torch.float32:  # The reference.
        sums = torch.cat([part @ w.T for part, w in zip(rows.tensor_split(ends[:-1].tolist()), weights, strict=True)])
    else:
        sums = torch._grouped_mm(rows, weights.mT, ends)
    return torch.empty_like(sums).index_copy_(0, order, sums).unflatten(0, indices.shape)


def torch_conv_gradient(dy: Tensor, x: Tensor, w: Tensor, stride: int, groups: int, which: int) -> Tensor:
    window = [stride] * 2, [w.shape[2] // 2] * 2, [1, 1], False, [0, 0]
    return torch.ops.aten.convolution_backward(dy, x, w, None, *window, groups, [which == 0, which == 1, False])[which]


def kiln_conv_gradient(dy: kiln.Value, x: kiln.Value, w: kiln.Value, stride: int, groups: int, which: int) -> Any:
    return kiln.grad([kiln.conv(x, w, None, stride, w.shape[2] // 2, groups=groups)], [x, w], [dy])[which]


KILN = SimpleNamespace(
    fp8_linear=fp8_linear,
    grouped=lambda x, w, indices: kiln.grouped_matmul(x, kiln.transpose(w, (0, 2, 1)), indices),
    window=lambda q, k, v, before: kiln.attention(q, k, v, causal=True, window=(before, None)),
    attention_step=kiln_attention_step,
    conv_gradient=kiln_conv_gradient,
    layer_norm_backward=lambda *x: tuple(kiln.layer_norm_backward(*x))[:3],
    softmax_backward=lambda dy, y: kiln.softmax_backward(dy, y),
    softmax=kiln.softmax,
    layer_norm=kiln.layer_norm,
    rms_norm=kiln.rms_norm,
    group_norm=kiln.group_norm,
    batch_norm=lambda x, scale, shift: kiln.batch_norm_training(x, scale, shift)[0],
    relu=kiln.relu,
    silu=kiln.silu,
    gelu=kiln.gelu,
    linear=lambda x, w, b=None: x @ w.T if b is None else x @ w.T + b,
    int4_linear=int4_linear,
    conv=lambda x, w, b, stride, padding, groups=1: kiln.conv(x, w, b, stride, padding, groups=groups),
    max_pool=kiln.max_pool,
    mean=kiln.reduce_mean,
    permute=kiln.transpose,
    attention=lambda q, k, v, causal=False: kiln.attention(q, k, v, causal=causal),
)

TORCH = SimpleNamespace(
    fp8_linear=torch_fp8_linear,
    grouped=torch_grouped,
    window=torch_window,
    attention_step=torch_attention_step,
    conv_gradient=torch_conv_gradient,
    layer_norm_backward=lambda dy, x, mean, inverse, scale: torch.ops.aten.native_layer_norm_backward(
        dy, x, x.shape[-1:], mean, inverse, scale, scale, [True] * 3
    ),
    softmax_backward=lambda dy, y: torch._softmax_backward_data(dy, y, -1, y.dtype),
    softmax=lambda x: torch.softmax(x, -1),
    layer_norm=lambda x, scale, shift: functional.layer_norm(x, x.shape[-1:], scale, shift),
    rms_norm=lambda x, scale: functional.rms_norm(x, x.shape[-1:], scale, 1e-5),
    group_norm=functional.group_norm,
    batch_norm=lambda x, scale, shift: functional.batch_norm(x, None, None, scale, shift, training=True),
    relu=functional.relu,
    silu=functional.silu,
    gelu=functional.gelu,
    linear=functional.linear,
    int4_linear=functional.linear,
    conv=lambda x, w, b, stride, padding, groups=1: functional.conv2d(x, w, b, stride, padding, groups=groups),
    max_pool=functional.max_pool2d,
    mean=torch.mean,
    permute=torch.permute,
    attention=lambda q, k, v, causal=False: functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
    ),
)
