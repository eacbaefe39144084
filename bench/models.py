"""Whole networks, called from Python."""

import copy
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import kiln_bench
import numpy as np

from . import architectures, runtimes
from .contest import Result, Timing
from .reference import relative_error
from .timing import Entry, interleave, progress, settle
from .workload import Operands

TOLERANCE = 1e-4
OTHER_SIZES = ((2, 17), (3, 77), (1, 300))  # Batch and tokens.


@dataclass
class ModelResult:
    title: str
    speeds: list[Result] = field(default_factory=list)
    error: float = 0  # Kiln's largest, against ONNX Runtime, over the sizes.
    startup_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, float] = field(default_factory=dict)
    new_length_seconds: dict[str, float] = field(default_factory=dict)


def timed(result: Result, calls: list[tuple[str, Callable[[], Any], float]], rounds: int) -> Result:
    """Adds the times of the calls, each given with its library and its error."""
    progress(f"{result.case}: timing on {result.threads} threads")
    entries = [Entry(library, kiln_bench.Runner([call]), error=error) for library, call, error in calls]
    for entry in entries:
        entry.estimate = min(entry.runner.time(0, 1) for _ in range(2))
    if entries:
        interleave(entries, rounds, least_rounds=rounds // 2 + 1)
    result.timings = [Timing(entry.library, entry.layout, "", "", entry.seconds, entry.error) for entry in entries]
    return result


class Model:
    def __init__(self, name: str, folder: Path, libraries: list[str]) -> None:
        self.architecture = architectures.find(name)
        progress(f"{name}: exporting")
        self.path = str(architectures.export(name, folder))
        self.libraries = libraries
        self.reference = runtimes.open_onnxruntime(self.path, 1, {}, {})
        self.shapes = {port.name: port.shape for port in self.reference.get_inputs()}
        self.module: Any = architectures.build(self.architecture) if {"torch", "torch.compile"} & {*libraries} else None

    def inputs(self, batch: int, tokens: int) -> Operands:
        return architectures.random_inputs(self.shapes, batch, tokens)

    def torch_calls(self, library: str, inputs: Operands, threads: int) -> Iterator[Callable[[], Any]]:
        import torch
        import torch._inductor.config

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        module, shapes = self.module
        tensors = [torch.from_numpy(inputs[name]) for name in shapes]
        variants = [(module, tensors)]
        if tensors[0].ndim == 4:
            last: Any = {"memory_format": torch.channels_last}
            variants.append((copy.deepcopy(module).to(**last), [tensors[0].contiguous(**last)]))
        if library == "torch.compile":
            torch.compiler.reset()
            torch._inductor.config.freezing = True  # Folds batch norms and packs weights.
            variants = [(torch.compile(variants[-1][0], dynamic=False), variants[-1][1])]
        for network, arguments in variants:
            yield partial(network, *arguments)

    def calls(self, library: str, inputs: Operands, threads: int) -> Iterator[Callable[[], Any]]:
        """Each gives the first output. The peers are told the sizes beforehand, which lets them fold more."""
        if library in ("kiln", "onnxruntime"):
            sizes = runtimes.named_sizes(self.shapes, inputs)
            session = (
                runtimes.open_kiln(self.path, threads)
                if library == "kiln"
                else runtimes.open_onnxruntime(self.path, threads, {}, sizes)
            )
            yield lambda: session.run(None, inputs)[0]
        elif library == "openvino":
            shapes = {name: list(array.shape) for name, array in inputs.items()}
            request = runtimes.open_openvino(self.path, threads, shapes).create_infer_request()
            yield lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
        elif library.startswith("torch"):
            yield from self.torch_calls(library, inputs, threads)

    def speed(self, threads: int, rounds: int) -> Result:
        inputs = self.inputs(1, self.architecture.tokens)
        expected = self.reference.run(None, inputs)[0]
        result, right = Result(self.architecture.title, threads), []
        for library in self.libraries:
            progress(f"{result.case}: loading in {library}")
            kiln_bench.release_memory()
            for call in self.calls(library, inputs, threads):
                error = relative_error(np.asarray(call()), expected)
                if error < TOLERANCE:
                    right.append((library, call, error))
                else:
                    result.failures[library] = f"wrong result: relative error {error:.1e}"
        return timed(result, right, rounds)

    def new_length_seconds(self, session: Any) -> float:
        """How much longer the first run at a length takes than the next ones."""
        extras = []
        for tokens in range(5, 50, 4):
            runner = kiln_bench.Runner([partial(session.run, None, self.inputs(1, tokens))])
            extras.append(runner.time(0, 1) - median(runner.time(0, 1) for _ in range(3)))
        return float(median(extras[1:]))

    def measure_startup(self, result: ModelResult, threads: int) -> None:
        progress(f"{result.title}: other sizes and fresh processes")
        sessions = {"kiln": runtimes.open_kiln(self.path, threads)}
        sessions["onnxruntime"] = runtimes.open_onnxruntime(self.path, threads, {}, {})
        for library, session in sessions.items():
            settle()
            if "input_ids" in self.shapes:
                result.new_length_seconds[library] = self.new_length_seconds(session)
        for batch, tokens in OTHER_SIZES:
            outputs = [session.run(None, self.inputs(batch, tokens))[0] for session in sessions.values()]
            result.error = max(result.error, relative_error(*outputs))
        trials: dict[str, list[list[float]]] = {library: [] for library in sessions}
        for library in [*sessions] * 3:
            command = [sys.executable, "-m", "bench.startup", library, self.path, threads, self.architecture.tokens]
            trials[library].append(list(map(float, subprocess.check_output(list(map(str, command))).split())))
        for library, rows in trials.items():
            result.startup_seconds[library], result.peak_bytes[library] = map(median, zip(*rows, strict=True))
