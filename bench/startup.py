"""Run in a fresh process: prints the seconds to load a model and run it once, and the peak of resident bytes."""

import importlib
import re
import sys
import time
from pathlib import Path

from . import runtimes
from .architectures import random_inputs


def main(library: str, model: str, threads: int, tokens: int) -> None:
    importlib.import_module("kiln.onnx" if library == "kiln" else library)
    random_inputs({}, 1, 1)  # NumPy loads its generators on first use.
    start = time.perf_counter()
    session = (
        runtimes.open_kiln(model, threads) if library == "kiln" else runtimes.open_onnxruntime(model, threads, {}, {})
    )
    session.run(None, random_inputs({port.name: port.shape for port in session.get_inputs()}, 1, tokens))
    seconds = time.perf_counter() - start
    # Unlike getrusage, this does not remember the parent's memory.
    print(seconds, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
