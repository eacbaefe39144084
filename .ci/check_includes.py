"""Checks that includes point one way. Run it from the repository's root."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder of src/ may include, besides itself and the public headers. The longest match counts.
_CORE = ["base", "expr", "ops", "graph"]
MAY_INCLUDE = {
    "base": [],
    "expr": ["base"],
    "ops": ["base", "expr"],
    "graph": ["base", "expr", "ops"],
    "cpu": _CORE,
    "cpu/vir": ["base", "expr", "cpu/machine.hpp"],  # Emitters know no operator.
    "cpu/x86": ["base", "expr", "cpu/machine.hpp", "cpu/vir"],
    "cpu/a64": ["base", "expr", "cpu/machine.hpp", "cpu/vir"],
    "gpu": _CORE,
    "api": [*_CORE, "cpu", "gpu"],
}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def allowed_paths(file: Path) -> list[Path]:
    if file.parts[0] == "include":
        return []
    if file.parts[0] == "frontends":
        return [Path(*file.parts[:2])]
    layer = max((name for name in MAY_INCLUDE if file.is_relative_to(Path("src", name))), key=len, default=None)
    if layer is None:
        sys.exit(f"{file}: not in any layer that {__file__} knows")
    return [Path("src", name) for name in (layer, *MAY_INCLUDE[layer])]


def faults(file: Path) -> Iterator[str]:
    allowed = [path.resolve() for path in (Path("include/kiln"), *allowed_paths(file))]
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        if match := INCLUDE.match(line):
            places = (folder / match[1] for folder in (file.parent, Path("include"), Path("src"), Path("frontends")))
            target = next((place.resolve() for place in places if place.is_file()), None)
            if target and not any(target.is_relative_to(path) for path in allowed):
                yield f"{file}:{number}: may not include {match[1]}"


def main() -> None:
    files = sorted(file for top in ("include", "src", "frontends") for file in Path(top).rglob("*.[ch]pp"))
    found = [fault for file in files for fault in faults(file)]
    if found:
        sys.exit("\n".join(found))
    print(f"Includes point one way in {len(files)} files.")


if __name__ == "__main__":
    main()
