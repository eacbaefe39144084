"""Published models that Kiln was not tuned on, from both of PyTorch's exporters: checked and timed beside ONNX Runtime.

`python -m bench.published FOLDER [NAME...]` exports what FOLDER lacks. Kiln must be importable.
"""

import argparse
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np

from . import runtimes

Feed = dict[str, np.ndarray]
TOLERANCE = 1e-4
WHISPER_LAYERS = 4


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@cache
def pretrained(kind: str, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(transformers, kind).from_pretrained(name).eval()


def whisper() -> Any:
    return pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny")


def decode(model: Any, ids: Any, *caches: Any) -> tuple[Any, ...]:
    """One token. Each layer has its own keys and values, which grow, and then the encoder's."""
    from transformers import DynamicCache, EncoderDecoderCache

    own, encoders = DynamicCache(), DynamicCache()
    for layer in range(WHISPER_LAYERS):
        own.update(*caches[4 * layer : 4 * layer + 2], layer)
        encoders.update(*caches[4 * layer + 2 : 4 * layer + 4], layer)
    unused = caches[2].transpose(1, 2).flatten(2)  # Given, so that the layers attend to the encoder's cache.
    hidden = model.model.decoder(ids, encoder_hidden_states=unused, past_key_values=EncoderDecoderCache(own, encoders))
    return model.proj_out(hidden[0]), *(grown for layer in own.layers for grown in (layer.keys, layer.values))


def decoder_feed(batch: int, past: int) -> Feed:
    lengths = {"key": past, "value": past, "encoder_key": 1500, "encoder_value": 1500}
    caches = {
        f"{role}_{layer}": np.roll(normal(batch, 6, length, 64), 4 * layer + shift)
        for layer in range(WHISPER_LAYERS)
        for shift, (role, length) in enumerate(lengths.items())
    }
    return {"input_ids": np.arange(400, 400 + batch).reshape(batch, 1), **caches}


def voice_feed(length: int) -> Feed:
    """With the noise scales at zero, the voice is repeatable."""
    phonemes = np.random.default_rng(0).integers(14, 60, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


@dataclass(frozen=True)
class Published:
    feeds: Callable[[], list[Feed]]  # The first is timed, and the last is traced. Axes that differ are dynamic.
    load: Callable[[], Any] | None = None
    call: Callable[..., Any] | None = None
    onnx_file: tuple[str, str] | None = None  # A repository and a path, where the publisher has an ONNX file.


MODELS = {
    "vit": Published(
        lambda: [{"pixel_values": normal(batch, 3, 224, 224)} for batch in (1, 2)],
        lambda: pretrained("ViTForImageClassification", "google/vit-base-patch16-224"),
        lambda model, x: model(x).logits,
    ),
    "whisper-encoder": Published(
        lambda: [{"input_features": normal(batch, 80, 3000)} for batch in (1, 2)],
        lambda: whisper().model.encoder,
        lambda model, x: model(x)[0],
    ),
    "whisper-decoder": Published(
        lambda: [decoder_feed(1, 40), decoder_feed(3, 7), decoder_feed(2, 5)], whisper, decode
    ),
    "detr": Published(
        lambda: [{"pixel_values": normal(*shape)} for shape in [(1, 3, 480, 640), (1, 3, 333, 250), (2, 3, 160, 192)]],
        lambda: pretrained("DetrForObjectDetection", "facebook/detr-resnet-50"),
        lambda model, x: model(x)[:2],
    ),
    "piper": Published(
        lambda: [voice_feed(61), voice_feed(17)],
        onnx_file=("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    ),
}


def export(model: Published, exporter: str, path: Path) -> None:
    if model.onnx_file:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(*model.onnx_file), path)
        return
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.load()

        def forward(self, *inputs: Any) -> Any:
            return model.call(self.model, *inputs)

    first, *_, traced = model.feeds()
    axes = {name: np.flatnonzero(np.not_equal(first[name].shape, traced[name].shape)).tolist() for name in first}
    shapes = tuple(dict.fromkeys(varying, torch.export.Dim.DYNAMIC) for varying in axes.values())
    options = {"dynamic_shapes": (shapes,), "verbose": False} if exporter == "dynamo" else {"dynamic_axes": axes}
    inputs = tuple(map(torch.from_numpy, traced.values()))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(Wrapper().eval(), inputs, path, input_names=[*first], dynamo=exporter == "dynamo", **options)


def largest_error(sessions: list[Any], feeds: list[Feed]) -> float:
    pairs = (pair for feed in feeds for pair in zip(*(session.run(None, feed) for session in sessions), strict=True))
    return max(np.linalg.norm(ours - peers) / np.linalg.norm(peers) for ours, peers in pairs)


def seconds_of(session: Any, feed: Feed) -> float:
    start = perf_counter()
    session.run(None, feed)
    return perf_counter() - start


def repeated_seconds(session: Any, feed: Feed) -> float:
    times = [seconds_of(session, feed)]
    while sum(times) < 0.1:
        times.append(seconds_of(session, feed))
    return median(times)


def in_turns(sessions: list[Any], feeds: list[Feed], measure: Callable[[Any, Feed], float]) -> np.ndarray:
    """A time for each feed and session. The pause lets the other library's threads stop spinning."""
    return np.array([[sleep(0.05) or measure(session, feed) for session in sessions] for feed in feeds])


def print_row(name: str, file: str, ours: float, peers: float, error: float) -> None:
    print(f"| {name} | {file} | {peers * 1e3:.1f} | {ours * 1e3:.1f} | {peers / ours:.2f} | {error:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS], help=f"of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="0 only exports")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | File | ONNX Runtime, ms | Kiln, ms | Ratio | Error |\n|---|---|---|---|---|---|")
    for name in arguments.names:
        model = MODELS[name]
        for exporter in ["published"] if model.onnx_file else ["torchscript", "dynamo"]:
            path = arguments.folder / f"{name}-{exporter}.onnx"
            if not path.exists():
                export(model, exporter, path)
            if arguments.rounds == 0:
                continue
            threads, feeds = arguments.threads, model.feeds()
            sessions = [runtimes.open_kiln(str(path), threads), runtimes.open_onnxruntime(str(path), threads, {}, {})]
            error = largest_error(sessions, feeds)
            if not error < TOLERANCE:
                raise SystemExit(f"{path}: Kiln is {error:.1e} from ONNX Runtime, in relative L2")
            times = in_turns(sessions, feeds[:1] * arguments.rounds, repeated_seconds)
            print_row(name, exporter, *np.median(times, 0), error)
            if name == "piper":  # Each sentence has its own length, which Kiln has to plan.
                sentences = [voice_feed(length) for length in np.random.default_rng(0).permutation(range(20, 140, 4))]
                print_row(
                    "piper, a new length at each call",
                    exporter,
                    *in_turns(sessions, sentences, seconds_of).mean(0),
                    error,
                )


if __name__ == "__main__":
    main()
