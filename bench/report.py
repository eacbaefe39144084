"""Results as tables, for the terminal and for docs/performance.md, and as a chart."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import geometric_mean

from .cases import SUITE, Case
from .cliffs import Change
from .contest import Result, Timing, is_reference
from .machine import Limits
from .models import ModelResult
from .peers import TITLES
from .precision import IN_F32
from .quantized import Agreement

CAP = 8
CLASSES = {family["name"]: family for family in SUITE["classes"]}
GRADIENTS = {family["name"]: family for family in SUITE["gradients"]}
FAMILIES = CLASSES | GRADIENTS
ByClass = dict[str, list[Result]]


@dataclass
class Table:
    rows: list[list[str]]  # The first is the heading.

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        numeric = [any(cell[:1].isdigit() for cell in column) for column in zip(*self.rows, strict=True)]
        formats = [
            f"{'>' if right and i else '<'}{width}"
            for i, (right, width) in enumerate(zip(numeric, widths, strict=True))
        ]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in self.rows) + "\n"

    def markdown(self) -> str:
        rows = [self.rows[0], ["---"] * len(self.rows[0]), *self.rows[1:]]
        return "".join("| " + " | ".join(re.sub(r"([|*_<`])", r"\\\1", cell) for cell in row) + " |\n" for row in rows)


def number(value: float | None, unit: float = 1) -> str:
    if value is None:
        return ""
    size = abs(value / unit)
    return f"{value / unit:.{0 if size >= 100 else 1 if size >= 10 else 2}f}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def duration(timing: Timing | None, unit: float = 1e-6) -> str:
    return number(timing.seconds, unit) if timing else ""


def mean(ratios: Iterable[float | None]) -> float | None:
    capped = [min(ratio, CAP) for ratio in ratios if ratio is not None]
    return geometric_mean(capped) if capped else None


def present(results: list[Result]) -> list[str]:
    return [library for library in TITLES if any(result.best(library) for result in results)]


def limits_table(limits: Iterable[Limits]) -> Table:
    levels = ("L2", "L3", "memory")
    rows = [["Threads", "GFLOP/s", *(f"{level} read, copy GB/s" for level in levels)]]
    for one in limits:
        rates = (f"{one.read[level] / 1e9:.0f}, {one.copy[level] / 1e9:.0f}" for level in levels)
        rows.append([str(one.threads), number(one.flops, 1e9), *rates])
    return Table(rows)


def cases_table(results: list[Result], plans: bool) -> Table:
    libraries = present(results)
    heading = ["Case, µs", "Threads", *(TITLES[library] for library in libraries), "Floor", "Share", "/oneDNN", "/best"]
    rows = [[*heading, "oneDNN's kernel", "Kiln's plan"]]
    for result in sorted(results, key=lambda result: result.threads):
        kiln, onednn = result.best("kiln"), result.best("onednn")
        row = [result.case, str(result.threads), *(duration(result.best(library)) for library in libraries)]
        row += [number(result.floor, 1e-6), percent(result.share())]
        row += ["ref" if onednn and is_reference(onednn.kernel) else times(result.against_onednn())]
        row += [times(result.against_best()), "; ".join(dict.fromkeys(onednn.kernel.split("; "))) if onednn else ""]
        rows.append([*row, kiln.kernel if kiln else "FAILED"])
    return Table([row if plans else row[:-1] for row in rows])


def precision_table(results: list[Result], plans: bool) -> Table:
    libraries = present(results)
    heading = ["Case, µs", "Threads", *(TITLES[library] for library in libraries), "Floor", "Share", "/best", "/f32"]
    rows = [[*heading, "Kiln's plan"]]
    for result in sorted(results, key=lambda result: result.threads):
        kiln, peers = result.best("kiln"), filter(None, map(result.best, libraries[1:]))
        row = [result.case, str(result.threads), *(duration(result.best(library)) for library in libraries)]
        row += [number(result.floor, 1e-6), percent(result.share())]
        row += [times(result.ratio(min(peers, key=lambda timing: timing.seconds, default=None)))]
        rows.append([*row, times(result.ratio(result.best(IN_F32))), kiln.kernel if kiln else "FAILED"])
    return Table([row if plans else row[:-1] for row in rows])


def class_ratios(classes: ByClass, threads: int) -> dict[str, float | None]:
    return {
        name: mean(r.against_onednn() for r in results if r.threads == threads) for name, results in classes.items()
    }


def summary_table(classes: ByClass, thread_counts: list[int]) -> Table:
    rows = [["Class", "Threads", "Against oneDNN", "Target", "Against the best", "Worst case", "Share of floor"]]
    for threads in thread_counts:
        ratios = class_ratios(classes, threads)
        groups = {name: [r for r in results if r.threads == threads] for name, results in classes.items()}
        labels = {name: (FAMILIES[name]["title"], FAMILIES[name]["target"]) for name in classes if name in FAMILIES}
        if len(classes) > 1 and not GRADIENTS.keys() & classes:
            ratios["all"], groups["all"] = mean(ratios.values()), [r for group in groups.values() for r in group]
            labels["all"] = "Geometric mean", "2x"
        for name, results in groups.items():
            title, target = labels.get(name, (name, ""))
            best = [result.against_best() for result in results]
            worst, share = min(filter(None, best), default=None), mean(result.share() for result in results)
            rows.append(
                [title, str(threads), times(ratios[name]), target, times(mean(best)), times(worst), percent(share)]
            )
    return Table(rows)


def layouts_table(results: list[Result]) -> Table:
    rows = [["Case, µs", "Threads"]]
    for layout in ("NCHW", "Channels-last"):
        rows[0] += [f"{layout}: Kiln", "/oneDNN", "/best"]
    for result in sorted(results, key=lambda result: result.threads):
        case = Case.parse(result.case)
        if case.image and "memory" not in case.flags:
            rows.append([result.case, str(result.threads)])
            for layout in ("row-major", "channels-last"):
                ratios = result.against_onednn(layout), result.against_best(layout)
                rows[-1] += [duration(result.best("kiln", layout)), *map(times, ratios)]
    return Table(rows)


def times_table(title: str, unit: float, results: list[Result]) -> Table:
    libraries = present(results)
    rows = [[title, "Threads", *(TITLES[library] for library in libraries), "/best"]]
    for result in sorted(results, key=lambda result: result.threads):
        durations = (duration(result.best(library), unit) for library in libraries)
        rows.append([result.case, str(result.threads), *durations, times(result.against_best())])
    return Table(rows)


def startup_table(models: list[ModelResult]) -> Table:
    rows = [
        ["Model: Kiln, ORT", "Load and first run, ms", "Peak memory, MB", "A new length, ms", "Relative difference"]
    ]
    for model in models:
        columns = (model.startup_seconds, 1e-3), (model.peak_bytes, 1e6), (model.new_length_seconds, 1e-3)
        pairs = (", ".join(number(value, unit) for value in values.values()) for values, unit in columns)
        rows.append([model.title, *pairs, f"{model.error:.1e}"])
    return Table(rows)


def agreement_table(agreements: list[Agreement]) -> Table:
    rows = [["Model", "Reference", "Codes", "That differ", "By at most", "Output's relative difference"]]
    for one in agreements:
        counts = (str(count) if one.codes else "" for count in (one.codes, one.flipped, one.largest_difference))
        rows.append([one.title, one.reference, *counts, f"{one.error:.1e}{'' if one.holds else ' FAILED'}"])
    return Table(rows)


def cliffs_table(changes: list[Change], plans: bool) -> Table:
    cliffs = [change for change in changes if change.is_cliff]
    rows = [[f"{len(cliffs)} cliffs in {len(changes)} changes: from", "Share", "To", "Share", "Threads", "Kiln's plan"]]
    for one in cliffs:
        rows.append(
            [
                one.before,
                percent(one.share_before),
                one.after,
                percent(one.share_after),
                str(one.threads),
                one.plan_after,
            ]
        )
    return Table([row if plans else row[:-1] for row in rows])


def chart(classes: ByClass, models: list[ModelResult], threads: int) -> str:
    ratios = class_ratios(classes, threads)
    groups = {"Layers: speed against oneDNN": {CLASSES[name]["title"]: ratio for name, ratio in ratios.items()}}
    groups["Layers: speed against oneDNN"]["Geometric mean"] = mean(ratios.values())
    speeds = [speed for model in models for speed in model.speeds if speed.threads == threads]
    groups["Models: speed against the fastest peer"] = {speed.case: speed.against_best() for speed in speeds}
    left, y, shapes = 250, 10, []
    scale = 400 / max(1, *(ratio or 0 for bars in groups.values() for ratio in bars.values()))
    for heading, bars in groups.items():
        top = y = y + 30
        shapes.append(
            f'<text x="12" y="{y - 10}" font-weight="bold">{heading}, {threads} thread{"s" * (threads > 1)}</text>'
        )
        for label, ratio in bars.items():
            width = (ratio or 0) * scale
            shapes.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>')
            shapes.append(f'<rect x="{left}" y="{y + 2}" width="{width:.0f}" height="16" fill="#d9622b"/>')
            shapes.append(f'<text x="{left + max(width, scale) + 6:.0f}" y="{y + 14}">{times(ratio)}</text>')
            y += 22
        shapes.append(f'<path d="M{left + scale:.0f} {top}V{y}" stroke="#222" stroke-dasharray="3"/>')
    frame = f'width="720" height="{y + 12}" font-family="sans-serif" font-size="13" fill="#222"'
    shapes.insert(0, '<rect width="100%" height="100%" fill="#fff"/>')
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def publish(page: Path, sections: dict[str, str]) -> None:
    """Replaces what stands between <!-- NAME --> and <!-- end -->."""
    text = page.read_text()
    for name, body in sections.items():
        before, marker, rest = text.partition(f"<!-- {name} -->\n")
        if marker:
            text = before + marker + body + rest[rest.index("<!-- end -->") :]
    page.write_text(text)
