"""What a call costs apart from its arithmetic."""

from itertools import permutations
from statistics import median

import kiln_bench

from .cases import ACTIVATIONS, Case
from .contest import Result, Timing, contest, is_right
from .peers import CONTESTANTS
from .timing import progress
from .workload import Workload

FIRST_CALLS = ("matmul x=8x16 n={} variable", "conv x=1x16x6x6 o={} k=3", "map x={} +add")
TINY_CALLS = ("map x=16 +relu", "matmul x=1x4x8 n=8 variable", "layer_norm x=1x32")


def first_call(template: str, libraries: list[str]) -> Result:
    """From describing a small problem to its first result. Each time the size and the epilogue are new."""
    result = Result("First call: " + template.format("N"), 1)
    seconds: dict[str, list[float]] = {}
    kiln_bench.set_threads(1)
    for size, epilogue in enumerate(list(permutations(ACTIVATIONS[:5], 2)), 17):
        case = Case.parse(f"{template.format(size)} +{' +'.join(epilogue)}")
        workload = Workload(case)
        for library in (name for name in ("kiln", "onednn") if name in libraries):
            entry = next(CONTESTANTS[library](workload, "channels-last" if case.image else "row-major", 1))
            seconds.setdefault(library, []).append(entry.runner.setup_seconds + entry.runner.time(0, 1))
            is_right(entry, workload, 0, result)
    right = {library: times for library, times in seconds.items() if library not in result.failures}
    result.timings = [Timing(library, "row-major", "", "", median(times), 0) for library, times in right.items()]
    return result


def measure(libraries: list[str], rounds: int) -> list[Result]:
    progress("overheads")
    results = [first_call(template, libraries) for template in FIRST_CALLS]
    for text in TINY_CALLS:
        results.append(contest(Workload(Case.parse(text)), libraries, 1, rounds))
        results[-1].case = "Cached call: " + text
    return results
