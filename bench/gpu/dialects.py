"""One spelling of each operator for Kiln and for PyTorch, so that a case is written once."""

from types import SimpleNamespace

import torch
from torch.nn import functional

import kiln

INT4_STEP = 2**-7


def int4_linear(x: kiln.Value, weights: torch.Tensor) -> kiln.Value:
    """In groups of 128, each with a scale of its own."""
    scales = x.graph.constant(torch.full((len(weights), weights.shape[1] // 128), INT4_STEP, dtype=weights.dtype))
    codes = kiln.quantize(x.graph.constant(weights), kiln.s4, scales, axis=1, group=128)
    return x @ kiln.dequantize(codes, scales, axis=1, group=128).T


KILN = SimpleNamespace(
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
