"""Matrix products in 16, 8 and 4 bits. A case is text such as "int4 x=1x4096 n=4096 memory"."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import kiln_bench
import numpy as np

from . import machine, runtimes
from .cases import SUITE
from .contest import Result, Timing, is_reference
from .reference import relative_error
from .timing import Entry, interleave, warm_up


@dataclass(frozen=True)
class Form:
    x: str
    w: str
    y: str
    tolerance: float  # In relative L2, against float64 on the same stored values.
    has_groups: bool = False
    quantizes_x: bool = False


FORMS = {
    "bf16": Form("bf16", "bf16", "bf16", 3e-3),
    "f16": Form("f16", "f16", "f16", 4e-4),
    "int8": Form("u8", "s8", "s32", 0),
    "w8": Form("f32", "s8", "f32", 1e-5, True),
    "fp8": Form("f32", "f8e4m3", "f32", 1e-5, True),
    "int4": Form("f32", "s4", "f32", 1e-5, True),
    "int4-int8": Form("f32", "s4", "f32", 1e-2, True, True),
}
BITS = {"f32": 32, "s32": 32, "bf16": 16, "f16": 16, "s8": 8, "u8": 8, "f8e4m3": 8, "s4": 4}
IN_F32 = "kiln in f32"


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    depth: int
    columns: int
    group: int
    streams: bool

    @staticmethod
    def parse(text: str) -> "Case":
        size = r"([1-9]\d*)"
        found = re.fullmatch(rf"(\S+) x={size}x{size} n={size}(?: group={size})?( memory)?", " ".join(text.split()))
        if not found or found[1] not in FORMS:
            raise ValueError(f"{text!r}: expected one of {', '.join(FORMS)}, then x=ROWSxDEPTH n=N [group=N] [memory]")
        group = int(found[5] or 32) if FORMS[found[1]].has_groups else 0
        if group and int(found[3]) % group:
            raise ValueError(f"{text!r}: the peers need a depth of whole groups")
        return Case(found[1], int(found[2]), int(found[3]), int(found[4]), group, bool(found[6]))

    def __str__(self) -> str:
        group = f" group={self.group}" if self.group not in (0, 32) else ""
        return f"{self.name} x={self.rows}x{self.depth} n={self.columns}{group}{' memory' * self.streams}"

    @property
    def form(self) -> Form:
        return FORMS[self.name]

    @property
    def bytes(self) -> float:
        form, weight = self.form, BITS[self.form.w] + (32 / self.group if self.group else 0)
        return (
            self.depth * (self.columns * weight + self.rows * BITS[form.x]) + self.rows * self.columns * BITS[form.y]
        ) / 8

    def floor(self, limits: machine.Limits) -> float:
        kind = "bytes" if self.name in ("int8", "int4-int8") else self.name
        level = "memory" if self.streams else "L2" if self.bytes <= machine.cache_bytes()[2] * limits.threads else "L3"
        operations = 2 * self.rows * self.depth * self.columns
        return max(operations / max(limits.dots.get(kind, 0), limits.flops), self.bytes / limits.read[level])


def cases(held_out_seed: int | None) -> list[Case]:
    suite = SUITE["precision"]
    if held_out_seed is None:
        return list(map(Case.parse, suite["cases"]))
    dice = random.Random(held_out_seed)
    choose = partial(re.sub, r"\{(.*?)\}", lambda match: dice.choice(match[1].split(",")))
    return [Case.parse(f"{name} {choose(template)}") for name in FORMS for template in suite["draws"]]


def numpy_type(name: str) -> Any:
    import ml_dtypes

    narrow = {"bf16": ml_dtypes.bfloat16, "f8e4m3": ml_dtypes.float8_e4m3fn, "s4": ml_dtypes.int4}
    return narrow.get(name) or np.dtype(name[0].replace("s", "i") + str(BITS[name] // 8))


def aligned_copy(array: np.ndarray) -> np.ndarray:
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Workload:
    """Weights are [columns, depth], as models keep them. Integers cover their whole range."""

    def __init__(self, case: Case) -> None:
        self.case, form, dice = case, case.form, np.random.default_rng(0)

        def draw(name: str, *shape: int) -> np.ndarray:
            if name[0] in "bf":
                return dice.standard_normal(shape, np.float32).astype(numpy_type(name))
            low = 0 if name[0] == "u" else -(1 << BITS[name] - 1)
            return dice.integers(low, low + (1 << BITS[name]), shape, np.int16).astype(numpy_type(name))

        self.x, self.w = aligned_copy(draw(form.x, case.rows, case.depth)), draw(form.w, case.columns, case.depth)
        weights = self.w.astype(np.float64)
        if case.group:
            self.scales = dice.uniform(0.005, 0.01, (case.columns, case.depth // case.group)).astype(np.float32)
            weights *= self.scales.repeat(case.group, 1)
        self.expected = self.x.astype(np.float64) @ weights.T
        self.count = ceil(machine.streaming_bytes() / case.bytes) if case.streams else 1

    def output(self) -> np.ndarray:
        return aligned_copy(np.zeros(self.expected.shape, numpy_type(self.case.form.y)))


def nibbles(weights: np.ndarray, offset: int) -> np.ndarray:
    codes = (weights.astype(np.int8).ravel() + offset).view(np.uint8) & 15
    return codes[::2] | codes[1::2] << 4


Way = tuple[Any, Callable[[], np.ndarray], str]
"""A runner with a call for each copy of the weights, the latest call's result, and the kernel's name."""


def tensor_of(array: np.ndarray) -> Any:
    import torch

    if array.dtype == numpy_type("bf16"):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def kiln(work: Workload, threads: int, in_f32: bool = False) -> Iterator[Way]:
    import kiln

    case, x, w, y = work.case, work.x, work.w, work.output()
    if in_f32:
        x, w, y = (aligned_copy(array.astype(np.float32)) for array in (x, w, y))
    calls = []
    for _ in range(work.count if not in_f32 else ceil(work.count / 2)):
        graph = kiln.Graph()
        a, b = graph.input("x", x.dtype, x.shape), graph.constant(w)
        if case.group:
            b = kiln.dequantize(b, work.scales, group=case.group)
        if case.form.quantizes_x:
            fit = kiln.fit_quantization(a, kiln.s8, -1, case.group)
            a = kiln.dequantize(kiln.quantize(a, kiln.s8, *fit), *fit)
        graph.output(kiln.matmul_integer(a, b.T) if case.name == "int8" else a @ b.T)
        program = kiln.compile(graph, threads=threads)
        # NumPy lends bf16 by a slower way than PyTorch.
        lent = [tensor_of(array) if case.name == "bf16" else array for array in (x, y)]
        calls.append(partial(program.run, lent[:1], lent[1:]))
    yield (
        kiln_bench.Runner(calls),
        lambda: y,
        "; ".join(step.plan for step in program.explain([x]) if step.nest == "contract"),
    )


def onednn(work: Workload, threads: int) -> Iterator[Way]:
    case, form, y = work.case, work.case.form, work.output()
    w = nibbles(work.w.T, 0) if form.w == "s4" else np.ascontiguousarray(work.w.T)
    scales = [np.ascontiguousarray(work.scales.T) if case.group else y for _ in range(work.count)]
    copies = [[array.ctypes.data for array in (work.x, w, y, one)] for one in scales]
    sizes = case.rows, case.depth, case.columns
    if runner := kiln_bench.onednn_narrow((form.x, form.w, form.y), sizes, case.group, copies, threads):
        yield runner, lambda kept=scales: y, runner.kernel()  # type: ignore[misc]


def onnxruntime(work: Workload, threads: int) -> Iterator[Way]:
    from onnx import helper, numpy_helper

    case, y = work.case, work.output()
    if case.name in ("bf16", "fp8"):
        return
    variants: list[tuple[str, dict[str, np.ndarray], dict[str, Any]]] = [("MatMul", {"w": work.w.T}, {})]
    if case.name == "int8":
        # Without VNNI only unsigned weights are summed exactly.
        unsigned = {"w": work.w.T.view(np.uint8) ^ 128, "a": np.array(0, np.uint8), "b": np.array(128, np.uint8)}
        variants = [("MatMulInteger", {"w": work.w.T}, {}), ("MatMulInteger", unsigned, {})]
    elif case.group:
        bits = BITS[case.form.w]
        codes = nibbles(work.w, 8) if bits == 4 else work.w.view(np.uint8) ^ 128
        constants = {"w": codes.reshape(case.columns, case.depth // case.group, -1), "scales": work.scales}
        sizes = {"K": case.depth, "N": case.columns, "bits": bits, "block_size": case.group}
        level = 4 if case.form.quantizes_x else 1
        variants = [("MatMulNBits", constants, {**sizes, "accuracy_level": level, "domain": "com.microsoft"})]
    spin = {"session.force_spinning_stop": "1"} if case.streams else {"session.intra_op.spin_duration_us": "1000"}
    for op, constants, attributes in variants:
        ports = [
            [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)]
            for name, array in (("x", work.x), ("y", y))
        ]
        nodes = [helper.make_node(op, ["x", *constants], ["y"], **attributes)]
        graph = helper.make_graph(nodes, "case", *ports, [numpy_helper.from_array(v, k) for k, v in constants.items()])
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model, calls = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), []
        for _ in range(work.count):
            session = runtimes.open_onnxruntime(model, threads, spin, {})
            binding = session.io_binding()
            binding.bind_input("x", "cpu", 0, work.x.dtype, work.x.shape, work.x.ctypes.data)
            binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
            calls.append(partial(session.run_with_iobinding, binding))
        yield kiln_bench.Runner(calls), lambda: y, op


def torch(work: Workload, threads: int) -> Iterator[Way]:
    import torch

    torch.set_num_threads(threads)
    case, x, results = work.case, tensor_of(work.x), []

    def prepared() -> Callable[[], Any] | None:
        if case.name in ("bf16", "f16"):
            return partial(torch.nn.functional.linear, x, tensor_of(work.w.copy()))
        if case.name == "int8":
            return partial(torch._int_mm, x, tensor_of(work.w.copy()).T)
        # With f32 inputs its int4 product is a plain loop, a hundred times slower.
        if not case.form.quantizes_x or case.columns % 16:
            return None
        packed = torch._convert_weight_to_int4pack_for_cpu(tensor_of(work.w.astype(np.int32) + 8), 1)
        scales = tensor_of(np.stack([work.scales.T, np.zeros_like(work.scales.T)], -1).copy())
        # Its quick kernel is for bf16, which is as coarse as bytes are.
        return partial(torch._weight_int4pack_mm_for_cpu, x.bfloat16(), packed, case.group, scales.bfloat16())

    def run(function: Callable[[], Any]) -> None:
        results[:] = [function()]

    if calls := [partial(run, function) for _ in range(work.count) if (function := prepared())]:
        yield kiln_bench.Runner(calls), lambda: results[0].double().numpy(), ""


CONTESTANTS: dict[str, Callable[[Workload, int], Iterator[Way]]] = {
    "kiln": kiln,
    IN_F32: partial(kiln, in_f32=True),
    "onednn": onednn,
    "onnxruntime": onnxruntime,
    "torch": torch,
}


def contest(work: Workload, libraries: list[str], limits: machine.Limits, rounds: int) -> Result:
    case, entries = work.case, []
    result = Result(str(case), limits.threads, case.floor(limits))
    kiln_bench.set_threads(limits.threads)
    for library in filter(CONTESTANTS.get, libraries + [IN_F32] * (case.name in ("bf16", "f16"))):
        kiln_bench.release_memory()
        try:
            for runner, latest, kernel in CONTESTANTS[library](work, limits.threads):
                if is_reference(kernel):  # It would take seconds.
                    result.failures[library] = "only a reference kernel"
                    continue
                entry = Entry(library, runner, strategy=kernel, estimate=runner.time(0, 1))
                entry.error = relative_error(latest().astype(np.float64), work.expected)
                if entry.error <= case.form.tolerance:
                    entries.append((entry, latest))
                else:
                    result.failures[library] = f"wrong result: relative error {entry.error:.1e}"
        except Exception as error:  # Each library refuses with its own type.
            result.failures[library] = " ".join(str(error).split())[:300]
    for entry, _ in entries:
        warm_up(entry, work.count)
        entry.estimate = min(entry.estimate, entry.runner.time(0, 1))
    if entries:
        interleave([entry for entry, _ in entries], rounds)
    result.timings = [Timing(e.library, e.layout, "", e.strategy, e.seconds, e.error) for e, _ in entries]
    return result
