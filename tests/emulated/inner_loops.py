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
MULTIPLY = re.compile(r"(\{vex\} )?(fmla|s?u?s?dot|bfdot|smlal|v?mulps|vfmadd|v?pmadd|vpdp|vdpbf)")
# Without a dot product of bytes they are widened, which takes the multipliers' pipes too. Such loops are only reported.
WIDENED = re.compile(r"smlal|v?pmaddwd")
BRANCH = re.compile(r"(b\.ne|jne)\s+0x(\w+)")
# Without fused instructions, a peak is that of the multiplications and the additions together.
ADD = re.compile(r"v?addps|v?paddd")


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
    return max(loops, key=lambda loop: sum(bool(MULTIPLY.match(line)) for line in loop))


def analyse(lines: list[str], architecture: str, core: str, figure: str) -> float:
    command = ["llvm-mca-19", f"-mtriple={architecture}", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = output_of([*command, "-all-views=false", "-summary-view"], "\n".join(lines))
    return float(report.split(f"{figure}:")[1].split()[0])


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
                least = analyse(arithmetic, arguments.architecture, core, "Block RThroughput")
                share = least * ITERATIONS / analyse(loop, arguments.architecture, core, "Total Cycles")
                if not any(WIDENED.match(line) for line in loop):
                    shares.append(share)
                name = kernel.stem.split("-")[-1]
                counts = f"{len(arithmetic)} of {len(loop)} instructions are arithmetic ({arithmetic[0].split()[0]})"
                print(f"{name} on {core}: {share:.0%} of the peak; {counts}")
    if not shares or min(shares) < LEAST_SHARE:
        sys.exit(f"expected kernels that all reach {LEAST_SHARE:.0%}")


if __name__ == "__main__":
    main()
