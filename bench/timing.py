"""Interleaved timing."""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

TURN_SECONDS = 0.004
WARM_SECONDS = 0.001


@dataclass
class Entry:
    """One way in which one library runs a problem."""

    library: str
    runner: Any  # A kiln_bench.Runner.
    layout: str = "row-major"
    strategy: str = ""
    own_layout: bool = False  # Its tensors are converted outside the timing.
    estimate: float = 0  # Seconds a call, to size its turns.
    error: float = 0
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(self.samples)


def progress(text: str = "") -> None:
    """One line that overwrites itself on a terminal. Elsewhere the tables are the progress."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text[:100]}", end="", file=sys.stderr, flush=True)


def running_threads() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # It may just have ended.
            count += (task / "stat").read_text().rpartition(") ")[2][0] == "R"
    return count


def settle() -> None:
    """Waits until the last contestant's threads have stopped spinning, so that they take no core from the next."""
    deadline = time.perf_counter() + 0.5
    while running_threads() > 1 and time.perf_counter() < deadline:
        pass


def warm_up(entry: Entry, copies: int) -> None:
    """Runs every copy, and again while page faults (a microsecond each) matter: PyTorch's heap grows for a while."""
    for _ in range(8):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds = entry.runner.time(0, copies)
        if (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * 1e-6 < seconds / 20:
            return


@contextmanager
def apart() -> Iterator[None]:
    """Keeps all other threads off this one's CPU. Linux can leave a worker on its waker's CPU for a whole turn."""

    def place(mine: set[int], others: set[int]) -> None:
        for task in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(task), mine if int(task) == os.getpid() else others)

    cpus = os.sched_getaffinity(0)
    place({min(cpus)}, cpus - {min(cpus)} or cpus)
    try:
        yield
    finally:
        place(cpus, cpus)


@apart()
def interleave(entries: list[Entry], rounds: int, least_rounds: int = 3) -> None:
    """Gives each entry one turn a round. All share one position among the copies, so none finds another's in cache."""
    position = 0
    for number in range(rounds):
        shift = number % len(entries)
        for entry in entries[shift:] + entries[:shift]:
            if number >= max(least_rounds, rounds * 0.04 / entry.estimate):  # Long calls average their own noise.
                continue
            settle()
            warm = 0 if entry.estimate > 2 * TURN_SECONDS else int(WARM_SECONDS / entry.estimate) + 1
            count = int(TURN_SECONDS / entry.estimate) + 1
            entry.runner.time(position, warm)
            entry.samples.append(entry.runner.time(position + warm, count) / count)
            entry.estimate = min(entry.samples)
            position += warm + count
