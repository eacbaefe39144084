"""The problems. `main` holds those that the cost models were tuned on, and `held_out` others of the same classes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .dialects import INT4_STEP

Shape = tuple[int, ...]


@dataclass
class Case:
    kind: str
    name: str
    function: Callable[..., Any]  # Takes a dialect, the inputs, and then the list of constants if there are any.
    inputs: list[Shape]
    flops: float = 0
    constants: list[Shape] = field(default_factory=list)
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = True
    adjust: Callable[..., list[torch.Tensor]] = lambda *inputs: list(inputs)  # For inputs of other kinds.

    def tensor(self, shape: Shape, is_weight: bool) -> torch.Tensor:
        """Weights are scaled so that sums stay near 1, and a scale or a bias lies around 1/2."""
        x = torch.randn(shape, device="cuda")
        if is_weight:
            x = x / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.5 + x / 4
        if is_weight and self.kind == "int4":
            x = (x / INT4_STEP).round().clamp(-7, 7) * INT4_STEP
        x = x.to(self.dtype)
        return x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 and self.channels_last else x

    def make_inputs(self) -> list[torch.Tensor]:
        has_weights = not self.kind.startswith("attention")
        return self.adjust(*(self.tensor(shape, has_weights and shape != self.inputs[0]) for shape in self.inputs))


def rows(rows: int, length: int) -> list[Case]:
    x, each, size = (rows, length), (length,), f"{rows}x{length}"
    return [
        Case("rows", f"softmax {size}", lambda f, x: f.softmax(x), [x]),
        Case("rows", f"layer norm {size}", lambda f, *x: f.layer_norm(*x), [x, each, each]),
        Case("rows", f"RMS norm {size}", lambda f, *x: f.rms_norm(*x), [x, each]),
    ]


def image_name(n: int, c: int, side: int, channels_last: bool = True) -> str:
    return f"{n}x{c}x{side}x{side}" + ("" if channels_last else " NCHW")


def batch_norm(n: int, c: int, side: int, channels_last: bool = True) -> Case:
    name, shapes = image_name(n, c, side, channels_last), [(n, c, side, side), (c,), (c,)]
    return Case("batch_norm", name, lambda f, *x: f.relu(f.batch_norm(*x)), shapes, channels_last=channels_last)


def group_norm(n: int, c: int, side: int, channels_last: bool = True) -> Case:
    name, shapes = image_name(n, c, side, channels_last), [(n, c, side, side), (c,), (c,)]
    return Case(
        "group_norm", name, lambda f, x, *p: f.silu(f.group_norm(x, 32, *p)), shapes, channels_last=channels_last
    )


def conv(n: int, c: int, side: int, outputs: int, k: int, stride: int = 1, groups: int = 1, last: bool = True) -> Case:
    return Case(
        "depthwise" if groups > 1 else "conv",
        f"{k}x{k}/{stride} {image_name(n, c, side, last)} to {outputs}",
        lambda f, *x: f.relu(f.conv(*x, stride, k // 2, groups)),
        [(n, c, side, side), (outputs, c // groups, k, k), (outputs,)],
        2 * n * math.ceil(side / stride) ** 2 * outputs * c // groups * k * k,
        channels_last=last,
    )


def depthwise(n: int, c: int, side: int, k: int, stride: int = 1, channels_last: bool = True) -> Case:
    return conv(n, c, side, c, k, stride, c, channels_last)


def matmul(kind: str, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16, turned: bool = True) -> Case:
    if turned:
        return Case(kind, f"{m}x{n}x{k}", lambda f, *x: f.linear(*x), [(m, k), (n, k)], 2 * m * n * k, dtype=dtype)
    return Case(kind, f"{m}x{n}x{k}, B by rows", lambda f, a, b: a @ b, [(m, k), (k, n)], 2 * m * n * k, dtype=dtype)


def int4(m: int, size: int, layers: int = 20) -> Case:
    """A chain of layers, so that the weights come from memory. The peers get the same weights in bf16."""

    def network(f: Any, x: Any, constants: list[Any]) -> Any:
        for weights in constants:
            x = f.int4_linear(x, weights)
        return x

    name = f"{layers} layers of {m}x{size}x{size}"
    return Case("int4", name, network, [(m, size)], 2 * layers * m * size**2, [(size, size)] * layers)


def fused(m: int, n: int, k: int) -> Case:
    shapes = [(m, k), (n, k), (n,), (m, n)]
    return Case("fused", f"{m}x{n}x{k}", lambda f, x, w, b, r: f.gelu(f.linear(x, w, b)) + r, shapes, 2 * m * n * k)


def attention(n: int, heads: int, queries: int, keys: int, size: int, causal: bool = False, group: int = 1) -> Case:
    return Case(
        "attention",
        f"{n}x{heads}x{queries}x{size}" + f", {keys} keys" * (keys != queries) + ", causal" * causal,
        lambda f, *x: f.attention(*x, causal),
        [(n, heads, queries, size), *[(n, heads // group, keys, size)] * 2],
        4 * n * heads * queries * keys * size / (1 + causal),
        channels_last=False,
    )


def window(n: int, heads: int, tokens: int, size: int, before: int) -> Case:
    name, flops = f"{n}x{heads}x{tokens}x{size}, window of {before + 1}", 4 * n * heads * tokens * before * size
    shapes = [(n, heads, tokens, size)] * 3
    return Case("attention_window", name, lambda f, *x: f.window(*x, before), shapes, flops, channels_last=False)


def attention_step(n: int, heads: int, tokens: int, size: int, causal: bool = False) -> Case:
    """The forward and the backward pass."""
    name, flops = f"{n}x{heads}x{tokens}x{size}" + ", causal" * causal, 14 * n * heads * tokens**2 * size / (1 + causal)
    shapes = [(n, heads, tokens, size)] * 4
    return Case("attention_step", name, lambda f, *x: f.attention_step(*x, causal), shapes, flops, channels_last=False)


def conv_gradients(n: int, c: int, side: int, outputs: int, k: int, stride: int = 1, groups: int = 1) -> list[Case]:
    forward, out = conv(n, c, side, outputs, k, stride, groups), math.ceil(side / stride)
    shapes = [(n, outputs, out, out), *forward.inputs[:2]]
    return [
        Case(kind, forward.name, lambda f, *x, i=i: f.conv_gradient(*x, stride, groups, i), shapes, forward.flops)
        for i, kind in enumerate(("data_gradient", "weights_gradient"))
        if i == 1 or c > 3
    ]


def row_gradients(rows: int, length: int) -> list[Case]:
    def statistics(dy: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> list[torch.Tensor]:
        variance, mean = torch.var_mean(x.float(), -1, keepdim=True, correction=0)
        return [dy, x, mean, variance.rsqrt(), scale]

    x, size = (rows, length), f"{rows}x{length}"
    return [
        Case(
            "row_gradient",
            f"layer norm {size}",
            lambda f, *x: f.layer_norm_backward(*x),
            [x, x, x[1:]],
            adjust=statistics,
        ),
        Case("row_gradient", f"softmax {size}", lambda f, *x: f.softmax_backward(*x), [x, x]),
    ]


def fp8(m: int, n: int, k: int) -> Case:
    """With a scale for each row of both."""

    def quantized(*inputs: torch.Tensor) -> list[torch.Tensor]:
        scales = [x.float().abs().amax(1, keepdim=True) / 400 for x in inputs]
        return [(x / scale).to(torch.float8_e4m3fn) for x, scale in zip(inputs, scales, strict=True)] + scales

    return Case(
        "fp8", f"{m}x{n}x{k}", lambda f, *x: f.fp8_linear(*x), [(m, k), (n, k)], 2 * m * n * k, adjust=quantized
    )


def grouped(m: int, picks: int, matrices: int, n: int, k: int) -> Case:
    def with_indices(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return [*inputs, torch.rand(m, matrices, device="cuda").topk(picks).indices]

    name, shapes = f"{m} rows by {picks} of {matrices} of {n}x{k}", [(m, k), (matrices, n, k)]
    return Case("grouped", name, lambda f, *x: f.grouped(*x), shapes, 2 * m * picks * n * k, adjust=with_indices)


def resnet50(batch: int) -> Case:
    """With its batch norms folded into the weights, for the peers too."""
    blocks, shapes, channels = [], [(64, 3, 7, 7), (64,)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            blocks.append((block == 0, 2 if block == 0 and width > 64 else 1))
            for kernel in [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)] + [
                (4 * width, channels, 1, 1)
            ] * (block == 0):
                shapes += [kernel, kernel[:1]]
            channels = 4 * width

    def network(f: Any, x: Any, constants: list[Any]) -> Any:
        weights = iter(constants)

        def layer(x: Any, stride: int = 1, padding: int = 0) -> Any:
            return f.conv(x, next(weights), next(weights), stride, padding)

        x = f.max_pool(f.relu(layer(x, 2, 3)), 3, 2, 1)
        for projects, stride in blocks:
            y = layer(f.relu(layer(f.relu(layer(x)), stride, 1)))
            x = f.relu(y + (layer(x, stride) if projects else x))
        return f.linear(f.mean(x, (2, 3)), next(weights), next(weights))

    return Case(
        "model",
        f"ResNet-50, batch {batch}",
        network,
        [(batch, 3, 224, 224)],
        batch * 8.2e9,
        [*shapes, (1000, 2048), (1000,)],
    )


def bert(batch: int, tokens: int) -> Case:
    """The encoder's twelve layers, each with one product for its queries, keys and values."""
    width, each = 768, (768,)
    layer = [
        (2304, width),
        (2304,),
        (width, width),
        each,
        each,
        each,
        (3072, width),
        (3072,),
        (width, 3072),
        each,
        each,
        each,
    ]

    def network(f: Any, x: Any, constants: list[Any]) -> Any:
        for first in range(0, len(constants), len(layer)):
            w = constants[first : first + len(layer)]
            heads = f.permute(f.linear(x, *w[0:2]).reshape(batch, tokens, 3, 12, 64), (2, 0, 3, 1, 4))
            mixed = f.permute(f.attention(heads[0], heads[1], heads[2]), (0, 2, 1, 3)).reshape(batch, tokens, width)
            x = f.layer_norm(f.linear(mixed, *w[2:4]) + x, *w[4:6])
            x = f.layer_norm(f.linear(f.gelu(f.linear(x, *w[6:8])), *w[8:10]) + x, *w[10:12])
        return x

    flops = 12 * batch * tokens * (24 * width**2 + 4 * tokens * width)
    return Case("model", f"BERT-base, {batch}x{tokens} tokens", network, [(batch, tokens, width)], flops, layer * 12)


def main() -> list[Case]:
    return [
        *rows(8192, 4096), *rows(131072, 256), *rows(32768, 768), *rows(2048, 32768), *rows(1024, 131072),
        batch_norm(64, 256, 56), batch_norm(64, 256, 56, False),
        group_norm(8, 320, 128), group_norm(8, 320, 128, False),
        depthwise(64, 96, 56, 7), depthwise(64, 144, 56, 3), depthwise(64, 96, 56, 7, 1, False),
        matmul("matmul", 4096, 4096, 4096), matmul("matmul", 4096, 4096, 4096, turned=False),
        matmul("matmul", 4096, 768, 3072),
        fused(4096, 3072, 768),
        matmul("unaligned", 2048, 50257, 768), matmul("unaligned", 2048, 50257, 768, turned=False),
        matmul("matmul", 2048, 50264, 768),
        matmul("few_rows", 1, 4096, 4096), matmul("few_rows", 16, 4096, 4096), matmul("few_rows", 128, 4096, 4096),
        int4(1, 4096), int4(16, 4096),
        matmul("f32", 4096, 4096, 4096, torch.float32, turned=False),
        conv(64, 64, 56, 64, 3), conv(64, 256, 14, 256, 3), conv(64, 64, 56, 256, 1), conv(64, 3, 224, 64, 7, 2),
        attention(4, 16, 4096, 4096, 128), attention(4, 16, 4096, 4096, 128, True), attention(32, 12, 128, 128, 64),
        attention(8, 32, 1, 8192, 128, group=4),
        window(2, 16, 8192, 128, 1023),
        fp8(4096, 4096, 4096), fp8(64, 4096, 4096), grouped(4096, 4, 32, 2048, 2048), grouped(4, 8, 64, 1024, 2048),
        *row_gradients(32768, 768), *row_gradients(8192, 4096),
        *conv_gradients(64, 64, 56, 64, 3), *conv_gradients(64, 256, 14, 256, 3),
        *conv_gradients(64, 128, 56, 128, 3, 2), *conv_gradients(64, 64, 56, 256, 1),
        *conv_gradients(64, 3, 224, 64, 7, 2), *conv_gradients(64, 144, 56, 144, 3, 1, 144),
        attention_step(32, 12, 128, 64), attention_step(4, 16, 2048, 128, True),
        resnet50(64), resnet50(1), bert(32, 128), bert(1, 128),
    ]  # fmt: skip


def held_out() -> list[Case]:
    return [
        *rows(49152, 1280), *rows(10000, 5120), *rows(1536, 50257),
        batch_norm(128, 96, 40), batch_norm(256, 512, 14), group_norm(4, 640, 96), group_norm(2, 256, 256),
        depthwise(32, 384, 28, 5), depthwise(48, 128, 60, 7), depthwise(64, 96, 112, 3, 2),
        matmul("matmul", 8192, 5120, 2560), matmul("matmul", 3072, 3072, 6144, torch.float16, False),
        fused(6000, 4096, 1024), matmul("unaligned", 3001, 30522, 1024), matmul("unaligned", 4096, 4096, 4095),
        matmul("few_rows", 4, 11008, 4096), matmul("few_rows", 48, 5120, 13824),
        int4(8, 5120, 12),
        conv(32, 128, 40, 128, 3), conv(48, 96, 56, 192, 3, 2), conv(16, 320, 32, 320, 3),
        conv(96, 192, 24, 192, 3), conv(40, 512, 20, 256, 3), conv(24, 256, 48, 512, 1), fused(2500, 5120, 1280),
        matmul("matmul", 5000, 7168, 3584), matmul("unaligned", 1500, 32001, 2048), matmul("few_rows", 24, 6144, 3072),
        fp8(3000, 7168, 5120), grouped(2048, 2, 8, 3584, 1024),
        *row_gradients(20000, 1024), *row_gradients(12288, 2560),
        *conv_gradients(32, 128, 40, 256, 3), attention_step(8, 20, 1024, 64, True), window(4, 8, 6000, 64, 511),
        attention(2, 24, 6000, 6000, 64), attention(8, 32, 2048, 2048, 128, True, 4), attention(2, 8, 4096, 4096, 256),
    ]  # fmt: skip
