"""Whole networks by name, as PyTorch modules and as ONNX files with a dynamic batch and length.

A name is a key of KNOWN, or timm:NAME, torchvision:NAME or transformers:MODEL_TYPE for seeded weights.
`python -m bench.architectures FOLDER NAME...` only exports.
"""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Architecture:
    title: str
    library: str
    name: str
    published: bool = False
    tokens: int = 128
    onnx_repository: str = ""  # Where the publisher has an ONNX file, that is used as it is.


KNOWN = {
    "resnet50": Architecture("ResNet-50", "timm", "resnet50.a1_in1k", True),
    "mobilenetv2": Architecture("MobileNetV2", "torchvision", "mobilenet_v2"),
    "bert": Architecture("BERT-base, 128 tokens", "transformers", "google-bert/bert-base-uncased", True),
    "vit": Architecture("ViT-B/16", "transformers", "google/vit-base-patch16-224", True),
    "minilm": Architecture(
        "MiniLM-L6, 32 tokens",
        "transformers",
        "sentence-transformers/all-MiniLM-L6-v2",
        True,
        tokens=32,
        onnx_repository="Xenova/all-MiniLM-L6-v2",
    ),
}


def find(name: str) -> Architecture:
    library, _, model = name.partition(":")
    if library in ("timm", "torchvision", "transformers") and model:
        return Architecture(model, library, model)
    if name not in KNOWN:
        sys.exit(f"unknown model {name!r}: use {', '.join(KNOWN)}, or timm:, torchvision: or transformers: and a name")
    return KNOWN[name]


def random_inputs(shapes: dict[str, list[Any]], batch: int, tokens: int) -> dict[str, np.ndarray]:
    """Images, or token rows of which all but the first end in padding."""
    random = np.random.default_rng(0)
    lengths = np.maximum(tokens - 3 * np.arange(batch), 1)
    text = {
        "input_ids": random.integers(1000, 20000, (batch, tokens)),
        "attention_mask": (np.arange(tokens) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, tokens), np.int64),
    }
    return {
        name: text[name] if name in text else random.standard_normal((batch, *shape[1:]), np.float32)
        for name, shape in shapes.items()
    }


def build(architecture: Architecture) -> tuple[Any, dict[str, list[Any]]]:
    """A module that takes its inputs by position and returns one tensor, and those inputs' shapes."""
    import torch

    torch.manual_seed(0)
    shapes: dict[str, list[Any]] = {"pixel_values": ["batch", 3, 224, 224]}
    if architecture.library == "timm":
        import timm

        model = timm.create_model(architecture.name, pretrained=architecture.published)
        shapes = {"pixel_values": ["batch", *model.pretrained_cfg["input_size"]]}
    elif architecture.library == "torchvision":
        import torchvision

        model = torchvision.models.get_model(architecture.name)
    else:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if architecture.published:
            inner = transformers.AutoModel.from_pretrained(architecture.name)
        else:
            inner = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture.name))
        inner.config.use_cache = False
        if inner.main_input_name == "input_ids":
            shapes = {"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"]}

        class FirstOutput(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.inner = inner

            def forward(self, x: Any, mask: Any = None) -> Any:
                return (self.inner(x) if mask is None else self.inner(x, attention_mask=mask))[0]

        model = FirstOutput()

    # With their initial statistics, batch norms let the signal die out, and any result would then agree with any other.
    norms = [module for module in model.eval().modules() if isinstance(module, torch.nn.BatchNorm2d)]
    if norms and not architecture.published:
        for norm in norms:
            norm.train().momentum = 1.0
            torch.nn.init.uniform_(norm.weight, 0.5, 1.0)
            torch.nn.init.normal_(norm.bias, 0.2, 0.2)
        with torch.no_grad():
            model(*map(torch.from_numpy, random_inputs(shapes, 4, architecture.tokens).values()))
    return model.eval(), shapes


def export(name: str, folder: Path) -> Path:
    """Writes the model's ONNX file, unless it is there already."""
    architecture = find(name)
    path = folder / (name.replace(":", "-").replace("/", "-") + ".onnx")
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if architecture.onnx_repository:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(architecture.onnx_repository, "onnx/model.onnx"), partial)
    else:
        import torch

        model, shapes = build(architecture)
        torch.onnx.export(
            model,
            tuple(map(torch.from_numpy, random_inputs(shapes, 2, 16).values())),
            partial,
            input_names=list(shapes),
            output_names=["output"],
            dynamic_shapes=[{i: s for i, s in enumerate(shape) if isinstance(s, str)} for shape in shapes.values()],
            external_data=False,
            verbose=False,
        )
    return partial.rename(path)


if __name__ == "__main__":
    for argument in sys.argv[2:] or KNOWN:
        print(export(argument, Path(sys.argv[1])), flush=True)
