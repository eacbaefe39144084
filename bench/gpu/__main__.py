"""Times Kiln on an NVIDIA GPU beside PyTorch, eager and compiled, and checks every result."""

import argparse
import json
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import kiln

from . import cases
from .dialects import KILN, TORCH

ROTATED_BYTES = 200e6  # Several times the last cache.


def bound(case: cases.Case, dialect: Any, constants: list[torch.Tensor]) -> Callable[..., Any]:
    if not constants:
        return lambda *inputs: case.function(dialect, *inputs)
    return lambda *inputs: case.function(dialect, *inputs, constants)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def captured(function: Callable[..., Any], sets: list[list[torch.Tensor]]) -> Callable[[], float]:
    """Gives a function that replays one call on each set of inputs, and returns the microseconds a call."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [function(*inputs) for inputs in sets]

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 500 / len(outputs)

    replay.function = function  # The graph refers to its program's memory.
    return replay


def flattened(results: Any) -> torch.Tensor:
    return torch.cat([x.flatten() for x in results]) if isinstance(results, (tuple, list)) else results.flatten()


def measure(case: cases.Case, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    constants, first = [case.tensor(shape, True) for shape in case.constants], case.make_inputs()
    wide = torch.float64 if case.dtype == torch.float32 else torch.float32
    widened = [x.to(wide) if x.is_floating_point() else x for x in first]
    reference = flattened(bound(case, TORCH, [x.to(wide) for x in constants])(*widened))
    input_bytes = sum(x.nbytes for x in first)
    moved = input_bytes + reference.numel() * case.dtype.itemsize
    count = 2 if constants else min(max(round(ROTATED_BYTES / input_bytes) + 1, 4), 16)
    sets = [first] + [[x.clone() for x in first] for _ in range(count - 1)]

    entries = {
        "kiln": kiln.jit(bound(case, KILN, constants), strategy=options.strategy),
        "eager": bound(case, TORCH, constants),
    }
    if options.tune:
        entries["tuned"] = kiln.jit(bound(case, KILN, constants), tune=True)
    if not options.no_compile:
        entries["compiled"] = compiled(entries["eager"])
    if case.kind == "attention":
        entries["flash"] = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(entries["eager"])
    row = {"kind": case.kind, "name": case.name, "bytes": moved, "flops": case.flops, "errors": {}, "ready": {}}
    replays = {}
    for name, function in entries.items():
        began = time.perf_counter()
        result = function(*first)
        row["errors"][name] = float((flattened(result) - reference).norm() / reference.norm())
        row["ready"][name] = time.perf_counter() - began
        replays[name] = captured(function, sets)
    samples = [{name: replay() for name, replay in replays.items()} for _ in range(7)]
    row["us"] = {name: statistics.median(sample[name] for sample in samples) for name in replays}
    row["steps"] = {
        name: [
            f"{s.seconds * 1e6:7.1f} us  {s.operators}  {s.problem}  [{s.plan}]" for s in entries[name].profile(*first)
        ]
        for name in ("kiln", "tuned")
        if name in entries
    }
    row["is_right"] = row["errors"]["kiln"] <= max(1.5 * row["errors"]["eager"], 2e-6)
    return row


def copy_rate() -> float:
    """Bytes read and written in a microsecond."""
    source = torch.randn(1 << 28, device="cuda")
    return 2 * source.nbytes / min(captured(torch.neg, [[source]])() for _ in range(3))


def selected(options: argparse.Namespace) -> list[cases.Case]:
    every = cases.held_out() if options.held_out else cases.main()
    return [case for case in every if re.search(options.filter, f"{case.kind} {case.name}")]


def set_up() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False


def warm_compiler(options: argparse.Namespace, index: int) -> None:
    """Leaves a case's compiled peer in PyTorch's disk cache."""
    set_up()
    case = selected(options)[index]
    compiled(bound(case, TORCH, [case.tensor(shape, True) for shape in case.constants]))(*case.make_inputs())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression over each case's class and name")
    parser.add_argument("--held-out", action="store_true", help="the second set of shapes")
    parser.add_argument(
        "--tune", action="store_true", help="also time Kiln's tuned strategies, which it then remembers"
    )
    parser.add_argument("--strategy", default="", help="force a strategy where a step has it")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--jobs", type=int, default=1, help="first run torch.compile in this many processes")
    parser.add_argument("--json", type=Path, help="write every figure and each step's plan here")
    options = parser.parse_args()
    set_up()
    chosen = selected(options)
    if options.jobs > 1:
        with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
            list(pool.map(warm_compiler, [options] * len(chosen), reversed(range(len(chosen)))))

    rate, rows = copy_rate(), []
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, copy at {rate / 1e6:.2f} TB/s\n")
    print(
        "| Class | Case | Kiln, µs | Eager | torch.compile | Over the best | Of a copy's rate | TFLOP/s |"
        + " Tuned |" * options.tune
    )
    print("|---" * (8 + options.tune) + "|")
    for case in chosen:
        rows.append(row := measure(case, options))
        us = row["us"]
        best = min(us["eager"], us.get("compiled", us["eager"]))
        cells = [case.kind, case.name + ("" if row["is_right"] else f" WRONG by {row['errors']['kiln']:.1e}")]
        cells[1] += f" (Flash-2: {us['flash']:.1f})" if "flash" in us else ""
        cells += [f"{us[name]:.1f}" if name in us else "" for name in ("kiln", "eager", "compiled")]
        cells += [f"{best / us['kiln']:.2f}", f"{row['bytes'] / us['kiln'] / rate:.0%}"]
        cells += [f"{case.flops / us['kiln'] / 1e6:.0f}" if case.flops else ""] + (
            [f"{us['tuned']:.1f}"] if options.tune else []
        )
        print("| " + " | ".join(cells) + " |", flush=True)
        if options.json:
            options.json.write_text(
                json.dumps({"device": torch.cuda.get_device_name(), "copy": rate, "rows": rows}, indent=1)
            )
    if not all(row["is_right"] for row in rows):
        raise SystemExit("Some of Kiln's results are wrong.")


if __name__ == "__main__":
    main()
