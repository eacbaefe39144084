"""Runs one case in every library, checks the results and times them."""

import re
from dataclasses import dataclass, field

import kiln_bench
import numpy as np

from .peers import CONTESTANTS
from .reference import relative_error
from .timing import Entry, apart, interleave, settle, warm_up
from .workload import Workload


@dataclass
class Timing:
    library: str
    layout: str
    strategy: str
    kernel: str
    seconds: float
    error: float


@dataclass
class Result:
    case: str
    threads: int
    floor: float = 0
    timings: list[Timing] = field(default_factory=list)  # Only those whose result is right.
    failures: dict[str, str] = field(default_factory=dict)  # By library.

    def best(self, library: str, layout: str | None = None) -> Timing | None:
        """Without a layout, a peer has its choice. Kiln has none: it is timed on channels-last images."""
        found = [timing for timing in self.timings if timing.library == library and layout in (None, timing.layout)]
        if library == "kiln" and layout is None and any(timing.layout == "channels-last" for timing in self.timings):
            return self.best(library, "channels-last")
        return min(found, key=lambda timing: timing.seconds, default=None)

    def best_peer(self, layout: str | None = None) -> Timing | None:
        found = [timing for timing in self.timings if timing.library != "kiln" and layout in (None, timing.layout)]
        return min(found, key=lambda timing: timing.seconds, default=None)

    def ratio(self, peer: Timing | None, layout: str | None = None) -> float | None:
        kiln = self.best("kiln", layout)
        return peer.seconds / kiln.seconds if kiln and peer else None

    def against_onednn(self, layout: str | None = None) -> float | None:
        onednn = self.best("onednn", layout)
        return None if onednn and is_reference(onednn.kernel) else self.ratio(onednn, layout)

    def against_best(self, layout: str | None = None) -> float | None:
        return self.ratio(self.best_peer(layout), layout)

    def share(self) -> float | None:
        kiln = self.best("kiln")
        return self.floor / kiln.seconds if kiln else None


def is_reference(kernel: str) -> bool:
    return bool(re.search(r"(?<![a-z])ref(?![a-z])", kernel))


def is_right(entry: Entry, workload: Workload, index: int, result: Result) -> bool:
    output = workload.copies(entry.layout)[index]["y"]
    output[...] = np.nan
    entry.runner.deliver(index)
    entry.error = max(entry.error, relative_error(output, workload.expected))
    right = entry.error < (1e-5 if entry.library == "kiln" else 1e-4)
    if not right:
        result.failures[entry.library] = (
            f"wrong result, {entry.layout} {entry.strategy}: relative error {entry.error:.1e}"
        )
    return right


def contenders(library: str, workload: Workload, result: Result, every_layout: bool) -> list[Entry]:
    """The library's entries that are right, less those that a first look shows to be far behind the others."""
    layouts = ["channels-last"] if workload.case.image else []
    if not layouts or every_layout or library != "kiln":
        layouts.append("row-major")
    entries = [entry for layout in layouts for entry in CONTESTANTS[library](workload, layout, result.threads)]
    if library == "onednn":  # Its reference kernels can take seconds.
        entries = [entry for entry in entries if not is_reference(entry.runner.kernel())] or entries[:1]
    entries = [entry for entry in entries if is_right(entry, workload, 0, result)]
    settle()
    with apart():
        for entry in entries:
            entry.estimate = entry.runner.time(0, 1)
            if entry.estimate < 0.01:
                entry.estimate = min(entry.runner.time(0, 1) for _ in range(3))

    def is_close(entry: Entry) -> bool:
        rivals = entries
        if every_layout and not entry.own_layout:
            rivals = [other for other in entries if other.layout == entry.layout and not other.own_layout]
        return entry.estimate < 1.5 * min(other.estimate for other in rivals) + 5e-5

    return list(filter(is_close, entries))


def contest(workload: Workload, libraries: list[str], threads: int, rounds: int, every_layout: bool = False) -> Result:
    """With `every_layout`, each library keeps its best entry in each layout, however slow."""
    result, entries = Result(str(workload.case), threads), []
    kiln_bench.set_threads(threads)
    for library in libraries:
        kiln_bench.release_memory()
        try:
            entries += contenders(library, workload, result, every_layout)
        except Exception as error:  # Each library refuses with its own type.
            result.failures[library] = " ".join(str(error).split())[:300]
    for entry in entries:
        warm_up(entry, workload.count)
    if entries:
        interleave(entries, rounds)
    for entry in entries:
        if is_right(entry, workload, workload.count - 1, result):
            layout = "own" if entry.own_layout else entry.layout
            result.timings.append(
                Timing(entry.library, layout, entry.strategy, entry.runner.kernel(), entry.seconds, entry.error)
            )
    if "kiln" in result.failures:
        result.timings = [timing for timing in result.timings if timing.library != "kiln"]
    return result
