"""Random problems for each of oneDNN's primitives."""

from collections.abc import Callable
from ctypes import c_int64
from dataclasses import dataclass, field, replace
from math import prod
from random import Random

import numpy as np
import onednn as api
from onednn import BIAS, DIFF, DST, SRC, WEIGHTS, Tensor

TAGS = {
    1: ["a"],
    2: ["ab", "ba", "AB16b16a"],
    3: ["abc", "acb", "aBc8b", "aBc16b", "bac"],
    4: ["abcd", "acdb", "aBcd8b", "aBcd16b", "ABcd16a16b", "bcda"],
    5: ["abcde", "acdeb", "aBcde16b"],
    6: ["abcdef", "aBCdef8b8c"],
}
FLOATS = ["f32", "f32", "f32", "bf16", "f16"]
NUMBERS = [*FLOATS, "s8", "u8"]
RANGES = {"s8": (-128, 127), "u8": (0, 255), "s4": (-8, 7), "u4": (0, 15), "s32": (-200, 200)}
ACTIVATIONS = "relu tanh elu square abs sqrt linear soft_relu hardsigmoid logistic exp gelu_tanh swish log clip clip_v2"
ACTIVATIONS = [*ACTIVATIONS.split(), "pow", "gelu_erf", "mish", "hardswish"]
ACTIVATIONS += [name + "_use_dst_for_bwd" for name in ("relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2")]
FORWARD = ...  # Stands for the descriptor of the pass before.


@dataclass
class Pass:
    name: str
    arguments: list[object]
    inputs: dict[int, Tensor]
    outputs: dict[int, Tensor]
    settings: list[tuple] = field(default_factory=list)
    post_ops: list[tuple] = field(default_factory=list)
    # A product's sums in float64, from its source and its weights.
    sums: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = field(default=None, repr=False)
    # The gradients that oneDNN 3.13 may get wrong. Differences of its forward pass then decide.
    doubtful: tuple[int, ...] = ()
    accumulates: bool = False


class Dice(Random):
    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.numbers = np.random.default_rng(self.getrandbits(64))

    def maybe(self, chance: float = 0.5) -> bool:
        return self.random() < chance

    def size(self) -> int:
        return self.choice([1, 2, 3, 7, 8, 16, 17, 32, 35])

    def shape(self, lowest: int = 1, highest: int = 5) -> list[int]:
        rank = self.randint(lowest, highest)
        return [self.randint(1, 3), self.size(), *(self.randint(1, 7) for _ in range(3))][:rank]

    def tensor(self, shape: list[int], type: str = "f32", tag: str | None = None, least: float | None = None) -> Tensor:
        """Its elements are exact in its type. Without a tag, it gets any layout, perhaps with gaps."""
        if type in RANGES:
            elements = self.numbers.integers(*RANGES[type], shape, endpoint=True).astype(float)
        else:
            fraction, exponent = np.frexp(self.numbers.standard_normal(shape))
            steps = {"f32": 2**24, "f16": 2**11, "bf16": 2**8}.get(type, 8)
            elements = np.ldexp(np.round(fraction * steps) / steps, np.maximum(exponent, -5))
        if tag is None:
            tag = self.choice(TAGS[len(shape)])
            if self.maybe(0.1):
                tag = [prod(size + 1 for size in shape[axis + 1 :]) for axis in range(len(shape))]
        return Tensor(shape, type, tag, elements if least is None else np.abs(elements) + least)

    def plain(self, shape: list[int], type: str = "f32", least: float | None = None) -> Tensor:
        return self.tensor(shape, type, TAGS[len(shape)][0], least)

    def like(self, model: Tensor, type: str | None = None, shape: list[int] | None = None) -> Tensor:
        keeps = isinstance(model.tag, str) or shape is None
        return self.tensor(shape or model.shape, type or model.type, model.tag if keeps and self.maybe(0.7) else "any")

    def broadcast(self, shape: list[int]) -> list[int]:
        return [self.choice([1, size]) for size in shape]

    def add_post_ops(self, step: Pass, kinds: str) -> Pass:
        result = step.outputs[DST]
        for kind in self.sample(kinds.split(), self.randint(0, min(2, len(kinds.split())))):
            operand = api.POST_OP * (len(step.post_ops) + 1)
            if kind == "sum":
                step.post_ops.append(("sum", self.choice([1.0, 0.5]), 0, 0))
                step.inputs[DST] = result
            elif kind == "eltwise":
                step.post_ops.append(("eltwise", self.choice(["eltwise_relu", "eltwise_linear"]), 0.25, 0.5))
            elif kind == "binary":
                other = step.inputs[operand | api.SRC_1] = self.plain(self.broadcast(result.shape))
                step.post_ops.append(("binary", self.choice(["binary_add", "binary_mul", "binary_max"]), other))
            else:
                step.inputs[operand | WEIGHTS] = self.plain([1, result.shape[1], *[1] * (len(result.shape) - 2)])
                step.post_ops.append(("prelu", 2))
        if self.maybe(0.3):
            step.settings.append(("scratchpad_mode", 1))
        return step

    def add_factors(
        self, step: Pass, family: int, argument: int, masks: list[int], groups: list[int] | None = None
    ) -> None:
        shape, mask = (step.inputs | step.outputs)[argument].shape, self.choice(masks)
        sizes = (
            [size // group for size, group in zip(shape, [1] * (len(shape) - 2) + groups, strict=True)]
            if groups
            else shape
        )
        factors = self.plain(
            [size if mask >> axis & 1 else 1 for axis, size in enumerate(sizes)],
            "f32" if family == api.SCALES else "s32",
        )
        if family == api.SCALES:
            small = (step.inputs | step.outputs)[argument].type in RANGES and argument != DST
            factors.elements = self.numbers.integers(4, 12, factors.shape) / (512 if small else 8)
        else:
            factors.elements %= 7
        step.inputs[family | argument] = factors
        step.settings.append(
            (
                "scales" if family == api.SCALES else "zero_points",
                argument,
                mask,
                2 if groups else 0,
                groups,
                factors.type,
            )
        )

    def product_types(self) -> list[str]:
        """Of the source, the weights and the result."""
        if self.maybe(0.35):
            return [self.choice(["u8", "s8"]), "s8", self.choice(["f32", "s32", "s8", "u8", "bf16"])]
        type = self.choice(FLOATS)
        return [type, type, self.choice([type, "f32"])]

    def quantize(self, step: Pass, weight_masks: list[int], zero_masks: list[int]) -> None:
        if step.inputs[SRC].type not in RANGES:
            return
        if step.outputs[DST].type != "s32" or self.maybe():
            self.add_factors(step, api.SCALES, SRC, [0])
            self.add_factors(step, api.SCALES, WEIGHTS, weight_masks)
        if self.maybe():
            self.add_factors(step, api.SCALES, DST, [0])
        for argument in (SRC, DST):
            if zero_masks and self.maybe(0.3):
                self.add_factors(step, api.ZERO_POINTS, argument, zero_masks)

    def window(self, sizes: list[int], most_padding: Callable[[int], int]) -> tuple[list[int], ...]:
        """The result's sizes, the kernel, the strides, the dilations and the two paddings."""
        axes = []
        for size in sizes:
            kernel, stride, gap = self.randint(1, 3), self.choice([1, 1, 2, 3]), self.choice([0, 0, 0, 1])
            before, after = self.randint(0, most_padding(kernel)), self.randint(0, most_padding(kernel))
            if size < (kernel - 1) * (gap + 1) + 1:
                kernel, before, after = 1, 0, 0
            result = (size + before + after - (kernel - 1) * (gap + 1) - 1) // stride + 1
            axes.append((result, kernel, stride, gap, before, after))
        return tuple(map(list, zip(*axes, strict=True)))


def product_passes(dice: Dice, name: str, start: list, tensors: list[Tensor], rest: list, forward: Pass) -> list[Pass]:
    x, w, _, y = tensors
    if x.type in RANGES or x.type != y.type or dice.maybe():
        return [dice.add_post_ops(forward, "sum eltwise binary prelu")]
    dx, dw, db, dy = (dice.like(tensor) if tensor else None for tensor in tensors)
    return [
        forward,
        Pass(
            name + "_backward_data", [*start, dx, w, dy, *rest, FORWARD], {WEIGHTS: w, DIFF + DST: dy}, {DIFF + SRC: dx}
        ),
        Pass(
            name + "_backward_weights",
            [*start, x, dw, db, dy, *rest, FORWARD],
            {SRC: x, DIFF + DST: dy},
            {DIFF + WEIGHTS: dw} | ({DIFF + BIAS: db} if db else {}),
        ),
    ]


def convolution(dice: Dice, name: str = "convolution") -> list[Pass]:
    groups = dice.choice([1, 1, 1, 2, 16])
    inputs, outputs = (1, 1) if groups == 16 else (dice.size(), dice.size())
    batch, large = dice.randint(1, 2), [dice.randint(1, 12) for _ in range(dice.choice([1, 2, 2, 3]))]
    small, kernel, strides, gaps, before, after = dice.window(large, lambda kernel: kernel - 1)
    is_plain = name == "convolution"
    types, tag = dice.product_types(), dice.choice(["any", "any", None])
    x = dice.tensor([batch, groups * inputs, *(large if is_plain else small)], types[0], tag)
    w = dice.tensor([groups] * (groups > 1) + [outputs, inputs, *kernel], types[1], tag)
    y = dice.tensor([batch, groups * outputs, *(small if is_plain else large)], types[2], tag)
    bias = dice.plain([groups * outputs]) if dice.maybe() else None

    def sums(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        w = w.reshape(groups, outputs, inputs, *kernel)
        padded = [size + 20 for size in large]
        x = x.reshape(batch, groups, inputs, *x.shape[2:])
        result = np.zeros([batch, groups, outputs, *(small if is_plain else padded)])
        if is_plain:
            x = np.pad(x, [(0, 0)] * 3 + [(first, 20) for first in before])
        for tap in np.ndindex(*kernel):
            starts = [index * (gap + 1) for index, gap in zip(tap, gaps, strict=True)]
            where = (..., *(slice(a, a + n * s, s) for a, n, s in zip(starts, small, strides, strict=True)))
            result[... if is_plain else where] += np.einsum(
                "goi,ngi...->ngo...", w[(..., *tap)], x[where if is_plain else ...]
            )
        if not is_plain:
            result = result[(..., *(slice(first, first + size) for first, size in zip(before, large, strict=True)))]
        return result.reshape(y.shape)

    algorithm = name + dice.choice(["_direct", "_auto" if is_plain else "_direct"])
    window = [strides, gaps, before, after]
    given = {SRC: x, WEIGHTS: w} | ({BIAS: bias} if bias else {})
    forward = Pass(name + "_forward", [api.TRAINING, algorithm, x, w, bias, y, *window], given, {DST: y}, sums=sums)
    dice.quantize(forward, [0, 3 if groups > 1 else 1], [0, 2])
    return product_passes(dice, name, [algorithm], [x, w, bias, y], window, forward)


def deconvolution(dice: Dice) -> list[Pass]:
    return convolution(dice, "deconvolution")


def inner_product(dice: Dice) -> list[Pass]:
    types, tag, shape, outputs = dice.product_types(), dice.choice(["any", None]), dice.shape(2), dice.size()
    x, w = dice.tensor(shape, types[0], tag), dice.tensor([outputs, *shape[1:]], types[1], dice.choice(["any", tag]))
    y, bias = dice.plain([shape[0], outputs], types[2]), dice.plain([outputs]) if dice.maybe() else None
    forward = Pass(
        "inner_product_forward",
        [api.TRAINING, x, w, bias, y],
        {SRC: x, WEIGHTS: w} | ({BIAS: bias} if bias else {}),
        {DST: y},
    )
    forward.sums = lambda x, w: x.reshape(len(x), -1) @ w.reshape(len(w), -1).T
    dice.quantize(forward, [0, 1], [])
    return product_passes(dice, "inner_product", [], [x, w, bias, y], [], forward)


def matmul(dice: Dice) -> list[Pass]:
    types, batch = dice.product_types(), [dice.randint(1, 3) for _ in range(dice.randint(0, 2))]
    rows, depth, columns = dice.choice([1, 4, 17, 50]), dice.size(), dice.size()
    is_coded = dice.maybe(0.25)
    if is_coded:
        types, batch, depth, columns = ["f32", dice.choice(["s8", "u8", "s4", "u4"]), "f32"], [], 128, 2 * columns
    rank = len(batch) + 2
    tags = ["any", *[["ab", "ba"], ["abc", "acb"], ["abcd", "abdc"]][len(batch)]]
    x = dice.tensor([*batch, rows, depth], types[0], dice.choice(tags))
    w = dice.tensor([*dice.broadcast(batch), depth, columns], types[1], dice.choice(tags))
    y = dice.tensor([*batch, rows, columns], types[2], dice.choice(tags[:2]))
    bias = dice.plain(dice.broadcast(y.shape)) if dice.maybe() else None
    step = Pass(
        "matmul", [x, w, bias, y], {SRC: x, WEIGHTS: w} | ({BIAS: bias} if bias else {}), {DST: y}, sums=np.matmul
    )
    dice.quantize(step, [0, 1 << rank - 1], [0])
    if is_coded:
        masks, groups = dice.choice([([2], None), ([3], [32, 1]), ([3], [64, 1])])
        step.settings.append(("fpmath_mode_v2", 0, 1))
        for family in [api.SCALES, api.ZERO_POINTS][: dice.randint(1, 2)]:
            dice.add_factors(step, family, WEIGHTS, masks, groups)
    return [dice.add_post_ops(step, "sum eltwise binary")]


def eltwise(dice: Dice) -> list[Pass]:
    name, (alpha, beta) = dice.choice(ACTIVATIONS), dice.choice([(0.25, 0.75), (1.0, 2.0)])
    type = dice.choice(NUMBERS if name in ("relu", "linear", "clip") else FLOATS)
    x = dice.tensor(dice.shape(), type, least=0 if name.startswith(("sqrt", "log", "pow")) else None)
    y, dy, dx = dice.like(x), dice.like(x), dice.like(x)
    forward = Pass("eltwise_forward", [api.TRAINING, "eltwise_" + name, x, y, alpha, beta], {SRC: x}, {DST: y})
    if type in RANGES or dice.maybe():
        return [dice.add_post_ops(forward, "binary")]
    saved = DST if name.endswith("bwd") else SRC
    return [
        forward,
        Pass(
            "eltwise_backward",
            ["eltwise_" + name, dx, dy, x, alpha, beta, FORWARD],
            {saved: x, DIFF + DST: dy},
            {DIFF + SRC: dx},
        ),
    ]


def prelu(dice: Dice) -> list[Pass]:
    x = dice.tensor(dice.shape(), dice.choice(FLOATS))
    w = dice.like(
        x,
        "f32",
        dice.choice([x.shape, [1] * len(x.shape), [size if axis == 1 else 1 for axis, size in enumerate(x.shape)]]),
    )
    y, dy, dx, dw = dice.like(x), dice.like(x), dice.like(x), dice.like(w)
    return [
        Pass("prelu_forward", [api.TRAINING, x, w, y], {SRC: x, WEIGHTS: w}, {DST: y}),
        Pass(
            "prelu_backward",
            [x, w, dx, dw, dy, FORWARD],
            {SRC: x, WEIGHTS: w, DIFF + DST: dy},
            {DIFF + SRC: dx, DIFF + WEIGHTS: dw},
        ),
    ]


def binary(dice: Dice) -> list[Pass]:
    name = dice.choice(["add", "mul", "max", "min", "div", "sub", "ge", "gt", "le", "lt", "eq", "ne", "select"])
    a = dice.tensor(dice.shape(), dice.choice(NUMBERS))
    b = dice.tensor(dice.choice([a.shape, dice.broadcast(a.shape)]), dice.choice(FLOATS if name == "div" else NUMBERS))
    y, condition = dice.like(a, dice.choice(NUMBERS)), dice.plain(a.shape, "s8") if name == "select" else None
    step = Pass("binary:_v2", ["binary_" + name, a, b, condition, y], {SRC: a, api.SRC_1: b}, {DST: y})
    if condition:
        condition.elements %= 2
        step.inputs[api.SRC_2] = condition
    for argument in dice.sample([SRC, api.SRC_1], dice.randint(0, 2)):
        dice.add_factors(step, api.SCALES, argument, [0])
    return [dice.add_post_ops(step, "sum eltwise binary")]


def reduction(dice: Dice) -> list[Pass]:
    name = dice.choice(
        [
            "max",
            "min",
            "sum",
            "mul",
            "mean",
            *(f"norm_lp_{kind}" for kind in ("max", "sum", "power_p_max", "power_p_sum")),
        ]
    )
    shape = [size + 1 for size in dice.shape(1, 2 if name == "mul" else 5)]
    x, kept = (
        dice.tensor(shape, dice.choice(NUMBERS if name in ("max", "min", "sum", "mean") else FLOATS)),
        dice.broadcast(shape),
    )
    kept[dice.randrange(len(kept))] = 1
    y = dice.tensor(kept, dice.choice([x.type, "f32"]), dice.choice(["any", TAGS[len(kept)][0]]))
    step = Pass("reduction", ["reduction_" + name, x, y, dice.choice([1.0, 2.0, 3.0]), 0.5], {SRC: x}, {DST: y})
    return [dice.add_post_ops(step, "sum eltwise binary")]


def reorder(dice: Dice) -> list[Pass]:
    shape, types = dice.shape(), [dice.choice([*NUMBERS, "s32"]) for _ in range(2)]
    if is_code := dice.maybe(0.15):
        shape, types = (
            [2 * size for size in shape],
            dice.sample(["f32", dice.choice(["f8_e4m3", "f8_e5m2", "s4", "u4"])], 2),
        )
    x, y = (dice.plain(shape, type) if is_code else dice.tensor(shape, type) for type in types)
    step = Pass("reorder", [x, y], {SRC: x}, {DST: y})
    if is_code:
        x.elements = np.float16(x.elements).astype(float)  # oneDNN rounds to 8 bits by way of f16.
        return [step]
    masks = [dice.choice([0, 1, 2 ** len(shape) - 1])]
    for argument in dice.sample([SRC, DST], dice.randint(0, 2)):
        dice.add_factors(step, api.SCALES, argument, masks)
    if api.SCALES | DST not in step.inputs:  # oneDNN's kernels differ on whether that divides the sum.
        dice.add_post_ops(step, "sum")
    for argument in (SRC, DST):
        if types[argument == DST] in RANGES and not step.post_ops and dice.maybe(0.3):
            dice.add_factors(step, api.ZERO_POINTS, argument, [0])
    return [step]


def concat(dice: Dice) -> list[Pass]:
    shape, type = dice.shape(), dice.choice(NUMBERS)
    axis = dice.randrange(len(shape))
    parts = [dice.tensor([*shape[:axis], dice.size(), *shape[axis + 1 :]], type) for _ in range(dice.randint(1, 4))]
    shape[axis] = sum(part.shape[axis] for part in parts)
    y = dice.tensor(shape, dice.choice([type, "f32"]), dice.choice(["any", None]))
    return [Pass("concat", [y, len(parts), axis, parts], dict(enumerate(parts, api.MULTIPLE_SRC)), {DST: y})]


def weighted_sum(dice: Dice) -> list[Pass]:
    shape, type = dice.shape(), dice.choice(NUMBERS)
    parts = [dice.tensor(shape, type) for _ in range(dice.choice([1, 2, 3, 20]))]
    y, scales = dice.tensor(shape, dice.choice([type, "f32"])), np.float32([dice.choice([1, 0.25, -2]) for _ in parts])
    return [Pass("sum", [y, len(parts), scales, parts], dict(enumerate(parts, api.MULTIPLE_SRC)), {DST: y})]


def shuffle(dice: Dice) -> list[Pass]:
    shape, group = dice.shape(), dice.randint(1, 4)
    axis = dice.randrange(len(shape))
    shape[axis] *= group
    x = dice.tensor(shape, dice.choice(NUMBERS))
    y, dy, dx = dice.like(x), dice.like(x), dice.like(x)
    return [
        Pass("shuffle_forward", [api.TRAINING, x, y, axis, c_int64(group)], {SRC: x}, {DST: y}),
        Pass("shuffle_backward", [dx, dy, axis, c_int64(group), FORWARD], {DIFF + DST: dy}, {DIFF + SRC: dx}),
    ]


def softmax(dice: Dice) -> list[Pass]:
    algorithm, x = dice.choice(["softmax_accurate", "softmax_log"]), dice.tensor(dice.shape(), dice.choice(FLOATS))
    axis, y, dy, dx = dice.randrange(len(x.shape)), dice.like(x), dice.like(x), dice.like(x)
    forward = Pass("softmax_forward", [api.TRAINING, algorithm, x, y, axis], {SRC: x}, {DST: y})
    if dice.maybe():
        y.type = dice.choice([y.type, "s8", "u8"])
        for argument in dice.sample([SRC, DST], dice.randint(0, 2) * (y.type in RANGES)):
            dice.add_factors(forward, api.SCALES, argument, [0])
        return [dice.add_post_ops(forward, "eltwise binary")]
    return [
        forward,
        Pass("softmax_backward", [algorithm, dx, dy, x, axis, FORWARD], {DST: x, DIFF + DST: dy}, {DIFF + SRC: dx}),
    ]


def windows(dice: Dice, name: str, start: list, x: Tensor, sizes: list[int], rest: list, kinds: str) -> list[Pass]:
    y = dice.like(x, shape=[*x.shape[:2], *sizes])
    if x.type in RANGES or dice.maybe():
        return [
            dice.add_post_ops(Pass(name + "_forward", [api.INFERENCE, *start, x, y, *rest], {SRC: x}, {DST: y}), kinds)
        ]
    dy, dx = dice.like(y), dice.like(x)
    return [
        Pass(name + "_forward", [api.TRAINING, *start, x, y, *rest], {SRC: x}, {DST: y}),
        Pass(name + "_backward", [*start, dx, dy, *rest, FORWARD], {DIFF + DST: dy}, {DIFF + SRC: dx}),
    ]


def pooling(dice: Dice) -> list[Pass]:
    algorithm = dice.choice(["pooling_max", "pooling_avg_include_padding", "pooling_avg_exclude_padding"])
    x = dice.tensor(dice.shape(3), dice.choice(NUMBERS))
    sizes, kernel, strides, *rest = dice.window(x.shape[2:], lambda kernel: kernel // 2)
    return windows(dice, "pooling", [algorithm], x, sizes, [strides, kernel, *rest], "eltwise binary")


def resampling(dice: Dice) -> list[Pass]:
    algorithm, x = (
        dice.choice(["resampling_nearest", "resampling_linear"]),
        dice.tensor(dice.shape(3), dice.choice(NUMBERS)),
    )
    return windows(
        dice, "resampling", [algorithm, None], x, [dice.randint(1, 9) for _ in x.shape[2:]], [], "sum eltwise binary"
    )


def lrn(dice: Dice) -> list[Pass]:
    algorithm, x = (
        dice.choice(["lrn_across_channels", "lrn_within_channel"]),
        dice.tensor(dice.shape(2), dice.choice(FLOATS)),
    )
    y, dy, dx, rest = (
        dice.like(x),
        dice.like(x),
        dice.like(x),
        [c_int64(dice.randint(1, 5)), 0.5, dice.choice([0.75, 0.5]), 2.0],
    )
    return [
        Pass("lrn_forward", [api.TRAINING, algorithm, x, y, *rest], {SRC: x}, {DST: y}),
        Pass("lrn_backward", [algorithm, dx, dy, x, *rest, FORWARD], {SRC: x, DIFF + DST: dy}, {DIFF + SRC: dx}),
    ]


def normalization(dice: Dice) -> list[Pass]:
    kind = dice.choice(["batch", "group", "layer"])
    shape, groups = dice.shape(3 if kind == "group" else 2), dice.randint(1, 3)
    shape[1] *= groups
    flags = dice.randrange(8) | dice.choice({"batch": [0, 8, 16], "group": [0], "layer": [0, 32]}[kind])
    x = dice.tensor(shape, dice.choice(FLOATS))
    y, dy, dx = dice.like(x), dice.like(x), dice.like(x)
    sizes = {"batch": shape[1:2], "group": [shape[0], groups], "layer": shape[:-1]}[kind]
    statistics = {api.VARIANCE: dice.plain(sizes, least=0.5)} | ({} if flags & 32 else {api.MEAN: dice.plain(sizes)})
    channels = [shape[-1 if kind == "layer" else 1]]
    affine = {argument: dice.plain(channels) for argument, bit in ((api.SCALE, 2), (api.SHIFT, 4)) if flags & bit}
    rest = [*{"batch": [], "group": [c_int64(groups)], "layer": [statistics[api.VARIANCE]]}[kind], 0.125, flags]
    forward = Pass(kind + "_normalization_forward", [api.TRAINING, x, y, *rest], {SRC: x} | affine, {DST: y})
    (forward.inputs if flags & 1 else forward.outputs).update(statistics)
    gradients = {DIFF + SRC: dx} | {api.DIFF_SCALE + key - api.SCALE: replace(tensor) for key, tensor in affine.items()}
    if flags & 16:
        forward.inputs[api.SRC_1], gradients[DIFF + api.SRC_1] = (
            dice.tensor(shape, x.type, x.tag),
            dice.tensor(shape, x.type, x.tag),
        )
    if kind != "batch" and dice.maybe():
        return [dice.add_post_ops(forward, "eltwise binary")]
    given = {SRC: x, DIFF + DST: dy} | statistics | affine
    backward = Pass(kind + "_normalization_backward", [api.BACKWARD, dx, dy, x, *rest, FORWARD], given, gradients)
    if flags & 33 == 32:
        # oneDNN's RMS norm takes off the term of a mean that it does not have.
        statistics[api.VARIANCE].elements, backward.doubtful = np.square(x.elements).mean(-1), (DIFF + SRC,)
    return [forward, backward]


def recurrent(dice: Dice) -> list[Pass]:
    cell = dice.choice(["vanilla_rnn", "lstm", "lstm", "gru", "lbr_gru", "augru", "lbr_augru"])
    attends, is_lstm = "augru" in cell, cell == "lstm"
    direction, layers = (1, 1) if attends else (dice.randint(1, 4), dice.randint(1, 2))
    steps, batch, width, sides = dice.randint(1, 4), dice.randint(1, 3), dice.size(), 1 + (direction > 2)
    gates, projects = 4 if is_lstm else 1 if cell == "vanilla_rnn" else 3, is_lstm and dice.maybe(0.3)
    state = dice.size() if projects else width
    features = state if layers > 1 or attends else dice.size()
    given = dice.choice([state, dice.size()]) if steps == 1 and gates != 3 else state
    starts, ends = dice.maybe(0.7), dice.maybe(0.7)
    shapes = {
        SRC: [steps, batch, features],
        api.SRC_1: starts and [layers, sides, batch, given],
        **({api.SRC_2: starts and [layers, sides, batch, width]} if is_lstm else {}),
        **({api.SRC_3: [steps, batch, 1]} if attends else {}),
        WEIGHTS: [layers, sides, features, gates, width],
        api.WEIGHTS_1: [layers, sides, given, gates, width],
        **(
            {
                api.WEIGHTS_2: dice.maybe() and [layers, sides, 3, width],
                api.WEIGHTS_3: projects and [layers, sides, width, state],
            }
            if is_lstm
            else {}
        ),
        BIAS: [layers, sides, gates + cell.startswith("lbr"), width],
        DST: [steps, batch, state * (2 if direction == 3 else 1)],
        api.DST_1: ends and [layers, sides, batch, state],
        **({api.DST_2: ends and [layers, sides, batch, width]} if is_lstm else {}),
    }
    is_weights = {WEIGHTS, api.WEIGHTS_1, api.WEIGHTS_3}.__contains__
    tensors, gradients = (
        {
            key + offset: shape and (dice.tensor(shape, tag="any") if is_weights(key) else dice.plain(shape))
            for key, shape in shapes.items()
        }
        for offset in (0, DIFF)
    )
    for key in filter(is_weights, tensors):
        if tensors[key]:
            tensors[key].elements /= 4
    start, rest = (
        ([dice.choice(["eltwise_tanh", "eltwise_logistic"])], [0.0, 0.0]) if cell == "vanilla_rnn" else ([], [])
    )

    def listed(tensors: dict) -> list[Tensor | None]:
        return [tensor or None for tensor in tensors.values()]

    def those(tensors: dict, results: bool) -> dict[int, Tensor]:
        return {
            key: tensor for key, tensor in tensors.items() if tensor and (DST <= key % DIFF <= api.DST_2) == results
        }

    forward = Pass(
        cell + "_forward",
        [api.TRAINING, *start, direction, *listed(tensors), 0, *rest],
        those(tensors, False),
        those(tensors, True),
    )
    overwrites = dice.randint(0, 1)
    arguments = [api.BACKWARD, *start, direction, *listed(tensors), *listed(gradients), overwrites, *rest, FORWARD]
    sums = {key: tensor for key, tensor in those(gradients, False).items() if key >= DIFF + WEIGHTS}
    saved, results = forward.inputs | forward.outputs | those(gradients, True) | sums, those(gradients, False)
    doubtful = tuple(results) if attends else () if starts else (DIFF + api.WEIGHTS_1,)
    return [forward, Pass(cell + "_backward", arguments, saved, results, doubtful=doubtful, accumulates=not overwrites)]


FAMILIES = [convolution, deconvolution, inner_product, matmul, eltwise, prelu, binary, reduction, reorder, concat]
FAMILIES += [weighted_sum, shuffle, softmax, pooling, resampling, lrn, normalization, recurrent]
