"""Rules for the forms that `scaled_dot_product_attention` takes on the CPU and on CUDA, and for their gradients."""

from collections.abc import Sequence
from typing import Any

import kiln
from kiln import Value
from kiln.torch._lowering import Call, example, expression, lowers, require


def _forward(call: Call, qkv: Sequence[Value], mask: Any, dropout: float, causal: bool, scale: Any) -> list[Any]:
    """The results after the second describe ragged batches and dropout's generator."""
    require(dropout == 0, "it has dropout")
    (q, k, v), saved = qkv, call.results[1]
    y = kiln.attention(q, k, v, mask, causal, scale)
    sums = kiln.attention_log_sum_exp(q, k, v, mask, causal, scale)  # After that, it shares its step.
    # One form pads its rows, or leaves them empty.
    if saved is not None and saved.ndim >= 3 and expression(saved.shape[2]) != expression(call.results[0].shape[2]):
        sums = kiln.pad(sums, 0, [0, 0, call.shape_of(saved)[2] - call.shape[2]])
    return [y, sums, *[None] * (len(call.results) - 2)]


def _backward(tensors: Sequence[Value], mask: Any, dropout: float, causal: bool, scale: Any) -> Sequence[Value]:
    require(dropout == 0, "it has dropout")
    dy, q, k, v, y, sums = tensors
    sums = kiln.slice(sums if sums.ndim == 3 else kiln.squeeze(sums, 3), 2, 0, q.shape[2])
    return kiln.attention_gradients(q, k, v, y, sums, dy, mask, causal, scale)


def _require_square(q_and_k: Sequence[Any], causal: bool) -> None:
    queries, keys = (expression(example(node).shape[2]) for node in q_and_k)
    require(not causal or queries == keys, "its causal mask starts from the last key")


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _cpu(call: Call, q: Value, k: Value, v: Value, dropout: float, causal: bool, mask: Any, scale: Any) -> Any:
    return _forward(call, (q, k, v), mask, dropout, causal, scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _cpu_backward(_: Call, *arguments: Any) -> Any:
    *tensors, dropout, causal, mask, scale = arguments
    return _backward(tensors, mask, dropout, causal, scale)


@lowers("_scaled_dot_product_flash_attention")
def _flash(call: Call, q: Value, k: Value, v: Value, dropout: float, causal: bool, debugs: bool, scale: Any) -> Any:
    require(not debugs, "it returns its weights")
    _require_square(call.node.args[:2], causal)
    return _forward(call, (q, k, v), None, dropout, causal, scale)


@lowers("_scaled_dot_product_flash_attention_backward", unread=[6, 7, 8, 9, 12, 13])
def _flash_backward(call: Call, *arguments: Any) -> Any:
    dropout, causal, _, _, scale = arguments[10:]
    _require_square(call.node.args[1:3], causal)
    return _backward(arguments[:6], None, dropout, causal, scale)


@lowers("_scaled_dot_product_efficient_attention")
def _efficient(call: Call, *arguments: Any) -> Any:
    *qkv, mask, _, dropout, causal, scale = arguments
    return _forward(call, qkv, mask, dropout, causal, scale)


@lowers("_scaled_dot_product_efficient_attention_backward", unread=[7, 8])
def _efficient_backward(_: Call, *arguments: Any) -> Any:
    dy, q, k, v, mask, y, sums, _, _, dropout, wanted, causal, scale = arguments
    require(mask is None or not wanted[3], "its mask needs a gradient")
    return *_backward((dy, q, k, v, y, sums), mask, dropout, causal, scale), None


@lowers("_scaled_dot_product_cudnn_attention")
def _cudnn(call: Call, *arguments: Any) -> Any:
    *qkv, mask, _, dropout, causal, debugs, scale = arguments
    require(not debugs, "it returns its weights")
    return _forward(call, qkv, mask, dropout, causal, scale)


@lowers("_scaled_dot_product_cudnn_attention_backward", unread=[6, 7, 9, 10, 11, 12])
def _cudnn_backward(_: Call, *arguments: Any) -> Any:
    return _backward(arguments[:6], arguments[8], *arguments[13:])
