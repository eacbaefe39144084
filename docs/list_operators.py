"""Rewrites the table of operators in onnx.md from those that the importer has. `./dev docs` runs it."""

import itertools
import re
from pathlib import Path

import kiln.onnx

MANUAL = Path(__file__).with_name("onnx.md")


def group_of(name: str) -> str:
    return name.rpartition(".")[0] or name[0]


def updated_manual() -> str:
    rows = [
        f"| {group} | {', '.join(name.rpartition('.')[2] for name in names)} |\n"
        for group, names in itertools.groupby(kiln.onnx.operators(), group_of)
    ]
    table = "".join(["| | Operators |\n|---|---|\n", *rows])
    return re.sub(r"(?<=## Operators\n\n)(.+\n)+", table, MANUAL.read_text())


if __name__ == "__main__":
    MANUAL.write_text(updated_manual())
