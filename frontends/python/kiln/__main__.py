"""Starts the `kiln` command, a native program that is installed inside this package."""

import os
import sys
from pathlib import Path

from kiln import _core


def main() -> None:
    command = Path(_core.__file__).parent / "bin" / "kiln"
    os.execv(command, ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
