"""A case's random data, laid out for the contestants."""

from functools import cached_property
from math import ceil, prod

import kiln_bench
import numpy as np
from numpy import ndarray

from . import machine, reference
from .cases import Case

Operands = dict[str, ndarray]


def aligned(shape: tuple[int, ...], order: list[int]) -> ndarray:
    """An array on a cache line, whose axes lie in memory in the given order."""
    raw = np.empty(prod(shape) + 16, np.float32)
    dense = raw[-raw.ctypes.data % 64 // 4 :][: prod(shape)].reshape([shape[axis] for axis in order])
    return dense.transpose(np.argsort(order))


class Workload:
    def __init__(self, case: Case) -> None:
        self.case = case
        dice = np.random.default_rng(0)
        self.inputs = {k: dice.standard_normal(shape, np.float32) for k, shape in case.shapes.items() if k != "y"}
        if "w" in self.inputs:  # Keeps the results near 1, where activations do their usual work.
            self.inputs["w"] /= np.sqrt(
                self.inputs["w"].size / case.forward.shapes["y"][1] if case.image else case.shapes["x"][-1]
            )
        if "mask" in self.inputs:
            self.inputs["mask"][...] = 0
            self.inputs["mask"][..., case.shapes["k"][2] * 7 // 8 + 1 :] = -1e9
        if case.is_gradient:
            self.inputs |= reference.saved_results(case, self.inputs)
        self.count = ceil(machine.streaming_bytes() / case.bytes) if "memory" in case.flags else 1
        # Every copy of the weights needs its own compiled program, so those that hardly matter are shared.
        self.shared = {k for k in case.constants if k != "w" or self.inputs[k].nbytes < case.bytes / 10}
        self.rotates_weights = self.count > 1 and bool(case.constants - self.shared)
        self._copies: dict[str, list[Operands]] = {}

    @cached_property
    def expected(self) -> ndarray:
        return reference.evaluate(self.case, self.inputs)

    def order(self, name: str, layout: str) -> list[int]:
        axes = list(range(len(self.case.shapes[name])))
        if layout == "channels-last" and name in ("x", "other", "dy", *(() if "by_w" in self.case.flags else ("y",))):
            return [0, *axes[2:], 1]
        return [*axes[:-2], *axes[:-3:-1]] if f"transposed_{name}" in self.case.flags else axes

    def copies(self, layout: str) -> list[Operands]:
        """The same numbers at enough addresses that a streaming case never finds them in a cache."""
        if layout not in self._copies:
            copies = self._copies[layout] = [{} for _ in range(self.count)]
            for name, shape in self.case.shapes.items():
                for copy in copies:
                    if name in self.shared:
                        copy[name] = self.inputs[name]
                    else:
                        copy[name] = aligned(shape, self.order(name, layout))
                        copy[name][...] = self.inputs.get(name, 0) if copy is copies[0] else copies[0][name]
        return self._copies[layout]

    def problem(self, layout: str, threads: int) -> object:
        case = self.case
        flags = {*case.flags, *(["image"] if case.image else [])}
        return kiln_bench.Problem(
            case.op, case.epilogue, case.parameters, flags, case.constants, self.copies(layout), threads
        )
