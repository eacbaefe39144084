"""Times Kiln beside its peers and checks every result. docs/performance.md gives the method."""

import argparse
import json
import os
import sys
import time
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import kiln_bench

from . import architectures, cliffs, decoding, machine, overheads, precision, quantized, recurrent, report
from .cases import SUITE, Case, cases_of
from .contest import Result, contest
from .models import TOLERANCE, Model, ModelResult
from .peers import CONTESTANTS, TITLES
from .timing import progress
from .workload import Workload

ROOT = Path(__file__).parent.parent
MODELS = Path(os.environ.get("KILN_BENCH_MODELS", ROOT / ".cache/bench/models"))
PARTS = (
    "classes",
    "layouts",
    "overheads",
    "models",
    "startup",
    "precision",
    "quantized",
    "decoding",
    "recurrent",
    "cliffs",
    "gradients",
)
FORMS = [*quantized.VARIANTS, *decoding.FORMS]
PEERS = [library for library in TITLES if library != "kiln"]


def parse_arguments() -> argparse.Namespace:
    def listed(text: str) -> list[str]:
        return [word for word in text.split(",") if word]

    def positive(text: str) -> int:
        if not text.isdigit() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
        return int(text)

    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__, epilog="Lists are separated by commas.")
    add = parser.add_argument
    add("--filter", type=listed, default=[], help=f"classes ({', '.join(report.FAMILIES)}), or parts of a case's text")
    add("--case", action="append", default=[], help='a case of your own, such as "matmul x=64x512 n=512 bias +gelu"')
    add(
        "--models",
        type=listed,
        help=f"{', '.join(architectures.KNOWN)}, timm:NAME, torchvision:NAME, transformers:TYPE",
    )
    add("--forms", type=listed, help=f"for the parts quantized and decoding: {', '.join(FORMS)}")
    add("--parts", type=listed, help=f"{', '.join(PARTS)}; by default all, or what the options above select")
    add("--peers", type=listed, help=f"{', '.join(PEERS)}, or none; by default all but torch.compile")
    add("--threads", type=lambda text: list(map(positive, listed(text))), help="by default 1 and all")
    add("--set", choices=("main", "holdout"), default="main", help="the listed layers, or shapes drawn at random")
    add("--seed", type=int, default=1, help="draws another held-out set")
    add("--rounds", type=positive, default=11, help="turns for each library")
    add("--json", type=Path, default=ROOT / ".cache/bench/results.json", help="where the results go")
    add("--publish", action="store_true", help="write the tables into docs/; a run with no options does")
    options = parser.parse_args()

    narrow = [text for text in options.case if text.partition(" ")[0] in precision.FORMS]
    options.case = [text for text in options.case if text not in narrow]
    selected = ["classes"] * bool(options.filter or options.case or options.set == "holdout")
    if options.filter and set(options.filter) <= set(report.GRADIENTS):
        selected = ["gradients"]
    selected += ["precision"] * bool(narrow)
    selected += ["quantized", "decoding"] * bool(options.forms)
    options.parts = options.parts or selected + ["models"] * bool(options.models) or list(PARTS)
    peers = options.peers or [peer for peer in PEERS if peer != "torch.compile"]
    for word in sorted({*options.parts} - {*PARTS} | {*peers} - {*PEERS, "none"} | {*(options.forms or ())} - {*FORMS}):
        parser.error(f"unknown part, peer or form {word!r}")
    if options.publish and (options.filter or options.case or narrow or options.models or options.forms):
        parser.error("--publish needs whole tables, so it can't go with --filter, --case, --models or --forms")
    options.forms = options.forms or FORMS
    options.publish |= len(sys.argv) == 1
    options.libraries = ["kiln", *(peer for peer in peers if peer != "none")]
    options.threads = sorted({*(options.threads or (1, len(os.sched_getaffinity(0))))})
    if options.threads[-1] > len(os.sched_getaffinity(0)):
        parser.error(f"{options.threads[-1]} threads are more than the {len(os.sched_getaffinity(0))} CPUs here")
    options.models = options.models or list(architectures.KNOWN)
    for name in options.models:
        architectures.find(name)
    try:
        options.case = [Case.parse(text) for text in options.case]
        options.narrow = [precision.Case.parse(text) for text in narrow]
    except ValueError as error:
        parser.error(str(error))
    return options


@dataclass
class Results:
    description: str
    limits: dict[int, machine.Limits]
    classes: report.ByClass = field(default_factory=dict)
    gradients: report.ByClass = field(default_factory=dict)
    overheads: list[Result] = field(default_factory=list)
    models: list[ModelResult] = field(default_factory=list)
    precision: list[Result] = field(default_factory=list)
    agreements: list[quantized.Agreement] = field(default_factory=list)
    quantized_models: list[Result] = field(default_factory=list)
    decoding: list[Result] = field(default_factory=list)
    recurrent: list[Result] = field(default_factory=list)
    changes: list[cliffs.Change] = field(default_factory=list)


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.libraries = [library for library in options.libraries if library in CONTESTANTS]
        self.sections: dict[str, str] = {}
        self.failed = False
        progress("measuring the machine")
        self.results = Results(
            self.describe(), {threads: machine.Limits.measure(threads) for threads in options.threads}
        )
        self.show("limits", report.limits_table(self.results.limits.values()), self.results.description)

    def describe(self) -> str:
        versions = {"kiln": kiln_bench.kiln_version(), "onednn": ".".join(map(str, kiln_bench.onednn_version()))}
        names = (
            f"{TITLES[name]} {versions.get(name) or version(name)}" for name in self.libraries if name != "libxsmm"
        )
        caches = ", ".join(f"L{level} {size >> 10} KB" for level, size in sorted(machine.cache_bytes().items())[1:])
        return f"{machine.cpu_name()}, {len(os.sched_getaffinity(0))} CPUs, {caches}. {', '.join(names)}."

    def show(self, section: str, table: report.Table, preface: str = "", results: list[Result] | None = None) -> None:
        progress()
        print(f"{preface}\n{table.text()}".lstrip("\n"), flush=True)
        self.sections[section] = f"{preface}\n\n{table.markdown()}".lstrip("\n")
        for result in results or []:
            self.failed |= "kiln" in result.failures
            for library, reason in result.failures.items():
                print(
                    f"{TITLES.get(library, library)} failed on {result.case}, {result.threads} threads: {reason}\n",
                    flush=True,
                )

    def select(self, name: str, cases: list[Case]) -> list[Case]:
        # A class's name selects only that class, though it may also occur in other cases' text.
        words = self.options.filter
        texts = [word for word in words if word not in report.FAMILIES]
        return [case for case in cases if not words or name in words or any(text in str(case) for text in texts)]

    def gradients(self) -> None:
        self.classes(gradients=True)

    def classes(self, gradients: bool = False) -> None:
        options, prefix = self.options, "gradient " * gradients
        done = self.results.gradients if gradients else self.results.classes
        families = report.GRADIENTS if gradients else report.CLASSES
        seed = options.seed if options.set == "holdout" else None
        chosen = {name: self.select(name, cases_of(family, seed)) for name, family in families.items()}
        chosen = {name: cases for name, cases in ({"own": options.case} if options.case else chosen).items() if cases}
        if not chosen:
            sys.exit(f"no class or case matches {','.join(options.filter)!r}")
        for position, (name, cases) in enumerate(chosen.items(), 1):
            done[name] = []
            for case in cases:
                progress(f"{name} ({position} of {len(chosen)}): {case}")
                workload, every_layout = Workload(case), "layouts" in options.parts and "memory" not in case.flags
                for threads, limits in self.results.limits.items():
                    done[name].append(contest(workload, self.libraries, threads, options.rounds, every_layout))
                    done[name][-1].floor = limits.floor(case)
            self.show(f"{prefix}cases", report.cases_table(done[name], plans=True), results=done[name])
        results = [result for group in done.values() for result in group]
        self.sections[f"{prefix}cases"] = report.cases_table(results, plans=False).markdown()
        if "layouts" in options.parts:
            self.show(f"{prefix}layouts", report.layouts_table(results))
        self.show(f"{prefix}classes", report.summary_table(done, options.threads))
        if seed is not None:
            kept = {name: text for name, text in self.sections.items() if name == "holdout"}
            self.sections = {**kept, f"{prefix}holdout": f"Seed {seed}.\n\n{self.sections[prefix + 'classes']}"}

    def overheads(self) -> None:
        results = self.results.overheads = overheads.measure(self.libraries, self.options.rounds)
        self.show("overheads", report.times_table("µs", 1e-6, results), results=results)

    def models(self) -> None:
        options, done = self.options, self.results.models
        for name in options.models:
            model = Model(name, MODELS, options.libraries if "models" in options.parts else [])
            done.append(ModelResult(model.architecture.title))
            if "models" in options.parts:
                done[-1].speeds = [model.speed(threads, options.rounds) for threads in options.threads]
            if "startup" in options.parts:
                model.measure_startup(done[-1], options.threads[-1])
                self.failed |= done[-1].error >= TOLERANCE
        if speeds := [speed for model in done for speed in model.speeds]:
            self.show("models", report.times_table("Model, ms", 1e-3, speeds), results=speeds)
        if "startup" in options.parts:
            self.show("startup", report.startup_table(done))

    def precision(self) -> None:
        options, results = self.options, self.results.precision
        seed = options.seed if options.set == "holdout" else None
        for case in options.narrow or precision.cases(seed):
            if not options.filter or any(word in str(case) for word in options.filter):
                progress(str(case))
                work = precision.Workload(case)
                for limits in self.results.limits.values():
                    results.append(precision.contest(work, self.libraries, limits, options.rounds))
        section = "precision" if seed is None else "precision holdout"
        self.show(section, report.precision_table(results, plans=True), results=results)
        preface = self.results.description if seed is None else f"Seed {seed}."
        self.sections[section] = f"{preface}\n\n{report.precision_table(results, plans=False).markdown()}"

    def quantized(self) -> None:
        options, agreements, speeds = self.options, self.results.agreements, self.results.quantized_models
        for name in filter(quantized.VARIANTS.get, options.forms):
            model = quantized.QuantizedModel(name, MODELS)
            agreements.append(model.agreement())
            speeds += [model.speed(threads, options.rounds) for threads in options.threads]
            self.failed |= not agreements[-1].holds
        if speeds:
            self.show("quantized", report.times_table("Model, ms", 1e-3, speeds))
            self.show("agreement", report.agreement_table(agreements))

    def decoding(self) -> None:
        options, speeds = self.options, self.results.decoding
        if not (forms := list(filter(decoding.FORMS.get, options.forms))):
            return
        model = decoding.Decoding()
        for form in forms:
            for threads in options.threads:
                speeds += model.speeds(form, threads, options.rounds)
        preface = ""
        if "f32" in forms:
            matches = model.matches_pytorch()
            self.failed |= not matches
            preface = (
                f"In f32, {decoding.GREEDY_TOKENS} greedy tokens {'equal' if matches else 'DIFFER FROM'} PyTorch's."
            )
        self.show("decoding", report.times_table("SmolLM2-135M, ms", 1e-3, speeds), preface, speeds)

    def recurrent(self) -> None:
        options, results = self.options, self.results.recurrent
        for case in recurrent.cases(options.seed if options.set == "holdout" else None):
            if not options.filter or any(word in str(case) for word in options.filter):
                progress(str(case))
                work = recurrent.Workload(case)
                for limits in self.results.limits.values():
                    results.append(recurrent.contest(work, options.libraries, limits, options.rounds))
        section = "recurrent" if options.set == "main" else "recurrent holdout"
        self.show(section, report.cases_table(results, plans=False), self.results.description, results)

    def cliffs(self) -> None:
        changes = self.results.changes
        for base in self.options.case or self.select("", [Case.parse(text) for text in SUITE["cliffs"]["cases"]]):
            for limits in self.results.limits.values():
                changes += cliffs.sweep(base, limits, self.options.rounds)
        self.failed |= any(change.share_after == 0 for change in changes)
        self.show("cliffs", report.cliffs_table(changes, plans=True))
        self.sections["cliffs"] = report.cliffs_table(changes, plans=False).markdown()


def main() -> None:
    options = parse_arguments()
    start, foreign_start = time.perf_counter(), machine.foreign_seconds()
    run = Run(options)
    stages = {"classes": run.classes, "layouts": run.classes, "overheads": run.overheads}
    stages |= {"models": run.models, "startup": run.models, "precision": run.precision, "quantized": run.quantized}
    stages |= {"decoding": run.decoding, "recurrent": run.recurrent, "cliffs": run.cliffs, "gradients": run.gradients}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for stage in dict.fromkeys(stage for part, stage in stages.items() if part in options.parts):
        stage()
        options.json.write_text(json.dumps(asdict(run.results), indent=1) + "\n")
    seconds, foreign = time.perf_counter() - start, machine.foreign_seconds() - foreign_start
    print(f"Wrote {options.json} after {seconds:.0f} s")
    if foreign > 0.1 * seconds:
        print(f"Other programs took {foreign / seconds:.0%} of a CPU meanwhile, so these timings are not reliable.")
    if run.failed:
        sys.exit("Kiln failed or gave a wrong result, so nothing is published.")
    if options.publish:
        for page in ("performance", "precision", "decoding", "recurrent"):
            report.publish(ROOT / f"docs/{page}.md", run.sections)
        if {"classes", "models"} <= set(run.sections):
            chart = report.chart(run.results.classes, run.results.models, options.threads[-1])
            (ROOT / "docs/performance.svg").write_text(chart)
        print("Updated docs/")


if __name__ == "__main__":
    main()
