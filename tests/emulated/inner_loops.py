"""Checks with llvm-mca that the inner loops of contractions keep a core's multipliers busy.

The command must generate the kernels of large products. llvm-mca models a core's pipelines, but not its caches.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LEAST_SHARE = 0.9
ITERATIONS = 200
OBJDUMP = {
    "aarch64": ["aarch64-linux-gnu-objdump", "-m", "aarch64"],
    "x86_64": ["objdump", "-m", "i386:x86-64"],
}
MULTIPLY = re.compile(r"(\{vex\} )?(fmla|s?u?s?dot|bfdot|smlal|v?mulps|vfmadd|v?pmadd|vpdp|vdpbf|tdp)")
BRANCH = re.compile(r"(b\.ne|jne)\s+0x(\w+)")
# Without fused instructions, a peak is that of the multiplications and the additions together.
ADD = re.compile(r"v?addps|v?paddd")
# These models give each broadcast from memory, or each load of 64 bytes, a turn on a vector pipe. That shows only where
# the arithmetic can use all the pipes, as that of s16 does. A tile needs its loads, so the peak then includes them.
LOADS_TAKE_PIPES = ("znver3", "skylake-avx512")
LOAD = re.compile(r"(vmovups|vbroadcastss) +\S*\(")
# LLVM has no model of AMX: it gives every such instruction 100 cycles. These are the cycles from one to the next, and
# to its result, in table 20-2 of Intel's Optimization Reference Manual.
MATRIX_CYCLES = {"tileloadd": (8, 45), "tdp": (16, 52)}


def output_of(command: list[str], text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def inner_loop(kernel: Path, architecture: str) -> list[str]:
    """Of the loops that hold no other, the one that multiplies most."""
    listing = output_of([*OBJDUMP[architecture], "-D", "-b", "binary", "--no-show-raw-insn", str(kernel)])
    lines = [(int(address, 16), line) for address, line in re.findall(r"^ *(\w+):\t(.*)", listing, re.MULTILINE)]
    loops, previous_end = [], -1
    for end, line in lines:
        if (branch := BRANCH.match(line)) and (start := int(branch[2], 16)) < end:
            if start > previous_end:
                loops.append([line for address, line in lines if start <= address < end] + [f"{branch[1]} ."])
            previous_end = end
    loops = [loop for loop in loops if any(line.startswith("tdp") for line in loop)] or loops
    return max(loops, key=lambda loop: sum(bool(MULTIPLY.match(line)) for line in loop))


def analyse(lines: list[str], architecture: str, core: str) -> tuple[float, float]:
    """The cycles of one iteration, and those of its busiest pipe."""
    command = ["llvm-mca-19", f"-mtriple={architecture}", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = output_of([*command, "-all-views=false", "-summary-view", "-resource-pressure"], "\n".join(lines))
    pressures = report.split("per iteration:\n")[1].splitlines()[1]
    cycles = float(report.split("Total Cycles:")[1].split()[0])
    return cycles / ITERATIONS, max(map(float, re.findall(r"[\d.]+", pressures)))


def matrix_cycles(loop: list[str]) -> float:
    """Each unit takes its instructions in order, and a product waits for its three tiles."""
    unit_free = dict.fromkeys(MATRIX_CYCLES, 0)
    ready: dict[str, int] = {}
    for line in loop * ITERATIONS:
        if unit := next(filter(line.startswith, MATRIX_CYCLES), None):
            (busy, latency), tiles = MATRIX_CYCLES[unit], re.findall(r"tmm\d", line)
            start = max(unit_free[unit], *(ready.get(tile, 0) if unit == "tdp" else 0 for tile in tiles))
            unit_free[unit], ready[tiles[-1]] = start + busy, start + latency
    return max(ready.values()) / ITERATIONS


def share_of_peak(loop: list[str], arithmetic: list[str], architecture: str, core: str) -> float:
    if arithmetic[0].startswith("tdp"):
        return len(arithmetic) * MATRIX_CYCLES["tdp"][0] / matrix_cycles(loop)
    if core in LOADS_TAKE_PIPES and arithmetic[0].startswith("vpmaddwd"):
        arithmetic = [line for line in loop if line in arithmetic or LOAD.match(line)]
    return analyse(arithmetic, architecture, core)[1] / analyse(loop, architecture, core)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=OBJDUMP)
    parser.add_argument("cores", help="as llvm-mca names them, with commas between")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    shares = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(arguments.command, env={**os.environ, "KILN_DUMP": folder}, check=True)
        for kernel in sorted(Path(folder).glob("*-tile_*.bin")):
            loop = inner_loop(kernel, arguments.architecture)
            arithmetic = [line for line in loop if MULTIPLY.match(line) or ADD.match(line)]
            for core in arguments.cores.split(","):
                share = share_of_peak(loop, arithmetic, arguments.architecture, core)
                shares.append(share)
                name = kernel.stem.split("-")[-1]
                counts = f"{len(arithmetic)} of {len(loop)} instructions are arithmetic ({arithmetic[0].split()[0]})"
                print(f"{name} on {core}: {share:.0%} of the peak; {counts}")
    if not shares or min(shares) < LEAST_SHARE:
        sys.exit(f"expected kernels that all reach {LEAST_SHARE:.0%}")


if __name__ == "__main__":
    main()
