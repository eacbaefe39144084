"""Times frozen inference through torch.compile's Kiln back end, beside Kiln's ONNX path, at batch 1."""

import argparse
from pathlib import Path

import torch

import kiln.torch

from . import architectures
from .training import medians


@torch.no_grad()
def measure(name: str, folder: Path, rounds: int) -> None:
    architecture = architectures.find(name)
    session = kiln.onnx.InferenceSession(str(architectures.export(name, folder)))
    module, shapes = architectures.build(architecture)
    feed = architectures.random_inputs({port.name: port.shape for port in session.get_inputs()}, 1, architecture.tokens)
    tensors = [torch.from_numpy(feed[port]) for port in shapes]
    torch.compiler.reset()
    frozen = torch.compile(module, backend="kiln", options={"freeze": True, "fallback": False})
    expected = torch.from_numpy(session.run(None, feed)[0])
    error = (frozen(*tensors) - expected).norm() / expected.norm()
    calls = {"frozen": lambda: frozen(*tensors), "onnx": lambda: session.run(None, feed)}
    # At every call, PyTorch checks that no module or parameter has changed.
    for guards in ("with", "without"):
        with torch.compiler.set_stance("default", skip_guard_eval_unsafe=guards == "without"):
            ours, onnx = medians(calls, rounds, False).values()
        cells = f"frozen {ours * 1e3:.2f} ms, ONNX {onnx * 1e3:.2f} ms ({ours / onnx:.3f}x)"
        print(f"{architecture.title}, {guards} guards: {cells}, results within {error:.1e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.frozen", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(architectures.KNOWN))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--folder", type=Path, default=Path(".cache/bench/models"), help="for the ONNX files")
    options = parser.parse_args()
    for model in options.models:
        measure(model, options.folder, options.rounds)
