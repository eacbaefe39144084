"""This machine's limits, and the floor that they put under a case."""

import os
import re
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path

import kiln_bench

from .cases import Case
from .timing import apart


def cpu_name() -> str:
    return "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])


def foreign_seconds() -> float:
    """A clock that runs while any other program, or the hypervisor, uses a CPU."""
    user, nice, system, _, _, _, _, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


@cache
def cache_bytes() -> dict[int, int]:
    folders = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
    return {int((f / "level").read_text()): int((f / "size").read_text().rstrip("K\n")) << 10 for f in folders}


def streaming_bytes() -> int:
    """A working set of which no cache keeps a useful part."""
    return 4 * max(cache_bytes().values())


@dataclass
class Limits:
    threads: int
    flops: float
    read: dict[str, float]  # Bytes a second, by level.
    copy: dict[str, float]  # Bytes read plus bytes written.
    dots: dict[str, float]  # Operations a second, by the kind of dot product.

    @staticmethod
    def measure(threads: int) -> "Limits":
        l2 = cache_bytes()[2] * threads
        sizes = {"L2": l2 // 2, "L3": min(4 * l2, max(cache_bytes().values()) // 2), "memory": streaming_bytes()}
        kiln_bench.peak_flops(threads)  # Starts the threads.
        with apart():
            read, copy = (
                {k: kiln_bench.bandwidth(size, both, threads) for k, size in sizes.items()} for both in (False, True)
            )
            return Limits(threads, kiln_bench.peak_flops(threads), read, copy, kiln_bench.peak_dots(threads))

    def floor(self, case: Case) -> float:
        """Seconds for the arithmetic or for moving each operand once, whichever is longer."""
        level = "memory" if "memory" in case.flags else "L2" if case.bytes <= cache_bytes()[2] * self.threads else "L3"
        copied = min(case.bytes, 2 * 4 * prod(case.shapes["y"]))
        return max(case.flops / self.flops, copied / self.copy[level] + (case.bytes - copied) / self.read[level])
