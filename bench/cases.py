"""A case is one line of text, such as "conv x=1x64x56x56 k=3 bias +relu". This module gives it its meaning."""

import random
import re
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import tomllib

Shape = tuple[int, ...]

SUITE = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
WINDOWS = ("conv", "conv_transpose", "max_pool", "average_pool")
IMAGES = (*WINDOWS, "batch_norm", "group_norm", "resize")
ACTIVATIONS = ("relu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "mish", "hard_swish")
BINARY = ("add", "mul")
# These flags ask for a gradient, whose first result is then the output y. See `Case.shapes`.
GRADIENTS = {"by_x", "by_w"}
# Each operator's sizes besides x, and its flags. A size with "?" has a default.
GRAMMAR = {
    "conv": "k o? s? d? p? group? bias variable by_x by_w",
    "conv_transpose": "k o? s? p? bias",
    "matmul": "n bias variable transposed_x transposed_w",
    "attention": "keys? kv? mask causal by_x",
    "softmax": "axis? image",
    "layer_norm": "by_x",
    "rms_norm": "",
    "group_norm": "groups",
    "batch_norm": "by_x",
    "map": "image transposed_x",
    "transpose": "order",
    "max_pool": "k s? p?",
    "average_pool": "k s? p?",
    "sum": "axes image",
    "mean": "axes image",
    "resize": "scale linear",
}
FLAGS = {"bias", "variable", "transposed_x", "transposed_w", "mask", "causal", "image", "linear", "memory", *GRADIENTS}


@dataclass(frozen=True)
class Case:
    op: str
    sizes: dict[str, Shape]
    flags: frozenset[str]
    epilogue: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "Case":
        op, *words = text.split() or [""]
        if op not in GRAMMAR:
            raise ValueError(f"{text!r}: the operator must be one of {', '.join(GRAMMAR)}")
        grammar = ["x", *GRAMMAR[op].split(), "memory"]
        sizes, flags, epilogue = {}, set(), []
        for word in words:
            name, _, value = word.partition("=")
            if word in FLAGS and word in grammar:
                flags.add(word)
            elif word[0] == "+" and word[1:] in ACTIVATIONS + BINARY and op != "attention":
                epilogue.append(word[1:])
            elif name not in FLAGS and {name, name + "?"} & set(grammar) and re.fullmatch(r"\d+(x\d+)*", value):
                sizes[name] = tuple(map(int, value.split("x")))
            else:
                raise ValueError(f"{text!r}: {op} does not take {word!r}; it takes {' '.join(grammar)}")
        if missing := [name for name in grammar if name not in FLAGS and name[-1] != "?" and name not in sizes]:
            raise ValueError(f"{text!r}: {op} needs {missing[0]}=")
        case = Case(op, sizes, frozenset(flags), tuple(epilogue))
        if not case.valid:
            raise ValueError(f"{text!r}: these sizes and options do not fit together")
        return case

    def __str__(self) -> str:
        sizes = [f"{name}={'x'.join(map(str, value))}" for name, value in self.sizes.items()]
        epilogue = ["+" + name for name in self.epilogue]
        return " ".join([self.op, *sizes, *sorted(self.flags - {"memory"}), *epilogue, *(self.flags & {"memory"})])

    def size(self, name: str, default: int = 0) -> int:
        return self.sizes.get(name, (default,))[0]

    def toggled(self, flag: str) -> "Case":
        return replace(self, flags=self.flags ^ {flag})

    @property
    def image(self) -> bool:
        return self.op in IMAGES or "image" in self.flags

    @property
    def is_gradient(self) -> bool:
        return bool(self.flags & GRADIENTS)

    @cached_property
    def forward(self) -> "Case":
        return replace(self, flags=self.flags - GRADIENTS)

    @property
    def valid(self) -> bool:
        if self.is_gradient:
            return self.forward.valid and not self.epilogue and len(self.flags & {"bias", *GRADIENTS}) == 1
        x = self.sizes["x"]
        ranks = (3, 4, 5) if self.image else {"attention": (4,), "matmul": range(2, 7)}.get(self.op, range(1, 7))
        positive = [value for name, value in self.sizes.items() if name not in ("p", "axis", "axes", "order")]
        if len(x) not in ranks or min(map(min, positive)) < 1 or (self.op == "map" and not self.epilogue):
            return False
        axes, order = list(range(len(x))), self.sizes.get("order")
        if (order and sorted(order) != axes) or not {*self.sizes.get("axes", ()), self.size("axis")} <= {*axes}:
            return False
        if any(x[1] % self.size(name) for name in ("group", "groups", "kv") if name in self.sizes):
            return False
        groups = self.parameters.get("groups", (1,))[0]
        return min(self.shapes["y"]) > 0 and self.size("o", 0) % groups == 0 and not {"mask", "causal"} <= self.flags

    @cached_property
    def parameters(self) -> dict[str, Shape]:
        """The sizes, with defaults filled in and one entry for each spatial axis."""
        x = self.sizes["x"]
        if self.op == "softmax":
            return {"axis": (len(x) - 1,), **self.sizes}
        if self.op not in WINDOWS:
            return self.sizes
        k, s, d = (self.sizes.get(name, (1,)) * (len(x) - 2) for name in "ksd")
        k, s, d = k[: len(x) - 2], s[: len(x) - 2], d[: len(x) - 2]
        p = self.sizes.get("p", ()) * len(k) or tuple((size - 1) * gap // 2 for size, gap in zip(k, d, strict=True))
        groups = x[1] // self.size("group", x[1])
        return {**self.sizes, "k": k, "s": s, "d": d, "p": p[: len(k)], "groups": (groups,)}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Every operand, in the order that ONNX takes them, and the output y."""
        if self.is_gradient:
            return self.gradient_shapes()
        op, get = self.op, self.parameters
        y = x = get["x"]
        shapes = {"x": x}
        if op in WINDOWS:
            outputs = self.size("o", x[1])
            axes = list(zip(x[2:], get["k"], get["s"], get["d"], get["p"], strict=True))
            y = (x[0], outputs, *((size + 2 * p - (k - 1) * d - 1) // s + 1 for size, k, s, d, p in axes))
            if op == "conv":
                shapes["w"] = (outputs, x[1] // get["groups"][0], *get["k"])
            elif op == "conv_transpose":
                shapes["w"] = (x[1], outputs, *get["k"])
                y = (x[0], outputs, *((size - 1) * s + k - 2 * p for size, k, s, _, p in axes))
        elif op == "matmul":
            shapes["w"] = (*(x[:-2] if "variable" in self.flags else (1,) * (len(x) - 2)), x[-1], self.size("n"))
            y = (*x[:-1], self.size("n"))
        elif op == "attention":
            shapes["k"] = shapes["v"] = (x[0], self.size("kv", x[1]), self.size("keys", x[2]), x[3])
            if "mask" in self.flags:
                shapes["mask"] = (x[0], 1, 1, shapes["k"][2])
        elif op.endswith("_norm"):
            shapes["scale"] = (x[1 if self.image else -1],)
            if op != "rms_norm":
                shapes["shift"] = shapes["scale"]
        elif op == "transpose":
            y = tuple(x[axis] for axis in get["order"])
        elif op in ("sum", "mean"):
            y = tuple(1 if axis in get["axes"] else size for axis, size in enumerate(x))
        elif op == "resize":
            y = (*x[:2], *(size * self.size("scale") for size in x[2:]))
        if "bias" in self.flags:
            shapes["bias"] = (y[1 if self.image else -1],)
        if set(BINARY) & set(self.epilogue):
            shapes["other"] = y
        return {**shapes, "y": y}

    def gradient_shapes(self) -> dict[str, Shape]:
        """The forward operands that it reads, what the forward pass saved, and dy."""
        shapes = dict(self.forward.shapes)
        by = "w" if "by_w" in self.flags else "x"
        shapes["dy"], shapes["y"] = shapes["y"], shapes[by]
        if self.op == "conv":
            del shapes[by]
        elif self.op == "attention":
            shapes |= {"output": shapes["dy"], "log_sum_exp": shapes["dy"][:-1]}
        else:
            del shapes["shift"]
            shapes["mean"] = shapes["variance"] = shapes["scale"] if self.image else shapes["x"][:-1]
        return shapes

    @property
    def constants(self) -> set[str]:
        if self.is_gradient:  # Weights change with each step of training.
            return set()
        return {"bias", "scale", "shift", *(() if "variable" in self.flags else ("w",))} & set(self.shapes)

    @property
    def bytes(self) -> int:
        return 4 * sum(map(prod, self.shapes.values()))

    @property
    def flops(self) -> float:
        """The multiplies and adds of the best known algorithm. Other arithmetic counts as free."""
        if self.is_gradient:
            return self.forward.flops * (2.5 if self.op == "attention" else 1)
        shapes, get = self.shapes, self.parameters
        if self.op == "conv":
            plain = get["s"] == get["d"] == (1, 1) and get["groups"] == (1,)
            winograd = plain and get["k"] == (3, 3) and min(shapes["w"][:2]) >= 16  # F(4x4, 3x3): 36 products for 144.
            return 2 * prod(shapes["y"]) * prod(shapes["w"][1:]) / (4 if winograd else 1)
        if self.op == "conv_transpose":
            return 2 * prod(shapes["x"]) * prod(shapes["w"][1:])
        if self.op == "matmul":
            return 2 * prod(shapes["y"]) * shapes["x"][-1]
        if self.op == "attention":
            queries, keys = shapes["x"][2], shapes["k"][2]
            seen = sum(min(i + 1, keys) for i in range(queries)) / queries if "causal" in self.flags else keys
            return 4 * prod(shapes["x"]) * seen
        return 0


def draw(templates: list[str], seed: str) -> list[Case]:
    """Four cases that fit in a cache and four that stream, none so small or so slow that it can't be timed."""
    dice = random.Random(seed)

    def choose(match: re.Match[str]) -> str:
        if bounds := re.fullmatch(r"(\d+)-(\d+)", match[1]):
            return str(dice.randint(int(bounds[1]), int(bounds[2])))
        return dice.choice(match[1].split(","))

    cases: list[Case] = []
    while len(cases) < 8:
        streams = len(cases) >= 4
        case = Case.parse(re.sub(r"\{(.*?)\}", choose, templates[len(cases) % len(templates)]))
        if (5e6 < case.bytes < 8e7 if streams else 4e5 < case.bytes < 8e6) and case.flops < 4e9:
            cases.append(case.toggled("memory") if streams else case)
    return cases


def cases_of(family: dict[str, Any], held_out_seed: int | None) -> list[Case]:
    if held_out_seed is None:
        return [Case.parse(text) for text in family["cases"]]
    return draw(family["draws"], f"{family['name']} {held_out_seed}")
