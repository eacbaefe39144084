"""Looks for one small change to a problem that more than halves Kiln's share of its floor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .cases import GRAMMAR, Case
from .contest import contest
from .machine import Limits
from .timing import progress
from .workload import Workload


@dataclass
class Change:
    before: str
    after: str
    threads: int
    share_before: float
    share_after: float  # 0 if Kiln failed.
    plan_after: str

    @property
    def is_cliff(self) -> bool:
        """In either direction: undoing a change is also a change."""
        low, high = sorted((self.share_before, self.share_after))
        return low <= high / 2


def neighbours(case: Case) -> Iterator[Case]:
    for name in ("x", "o", "n", "keys", "k"):
        for axis, size in enumerate(sizes := case.sizes.get(name, ())):
            for step in (-1, 1):
                yield replace(case, sizes={**case.sizes, name: (*sizes[:axis], size + step, *sizes[axis + 1 :])})
    for flag in ("bias", "transposed_x", "transposed_w", "variable", "mask", "causal", "linear"):
        if flag in GRAMMAR[case.op].split():
            yield case.toggled(flag)
    if case.op != "attention":
        # The floor counts no epilogue, so a costly one is tried only after much arithmetic.
        for name in ("hard_swish", "add", *(["gelu"] if case.flops > 20 * case.bytes else [])):
            yield replace(case, epilogue=(*case.epilogue, name))


def reads_everything(case: Case) -> bool:
    """The floor takes this for granted."""
    if "causal" in case.flags:
        return case.shapes["k"][2] <= case.shapes["x"][2]
    return case.size("k", 1) >= case.size("s", 1)


def shares(case: Case, limits: Limits, rounds: int, every_layout: bool) -> list[tuple[float, str]]:
    """The share of the floor and the plan: channels-last first, then NCHW if that is asked for."""
    progress(f"cliffs: {case}")
    result = contest(Workload(case), ["kiln"], limits.threads, rounds, every_layout)
    return [(limits.floor(case) / t.seconds, t.kernel) for t in result.timings] or [(0, result.failures["kiln"])]


def sweep(base: Case, limits: Limits, rounds: int) -> list[Change]:
    (share, _), *row_major = shares(base, limits, rounds, True)
    changes = [Change(str(base), f"{base}, NCHW", limits.threads, share, *other) for other in row_major]
    for case in neighbours(base):
        if case.valid and reads_everything(case):
            change = Change(str(base), str(case), limits.threads, share, *shares(case, limits, 3, False)[0])
            if change.is_cliff:  # Look again, more closely, before blaming Kiln for noise.
                change.share_before = shares(base, limits, rounds, False)[0][0]
                change.share_after = shares(case, limits, rounds, False)[0][0]
            changes.append(change)
    return changes
