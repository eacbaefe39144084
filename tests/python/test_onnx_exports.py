"""Small transformers with random weights, from both of PyTorch's exporters, at sizes that they were not traced at."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest

from kiln.onnx import InferenceSession

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")


def build(name: str) -> Any:
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=48))
    if name == "vit":
        return transformers.ViTModel(transformers.ViTConfig(**sizes, intermediate_size=48, image_size=32))
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "pad_token_id": 0, "use_cache": False}
    return transformers.WhisperModel(transformers.WhisperConfig(**sizes, **decoder, max_source_positions=20))


def feed_for(name: str, batch: int, length: int) -> dict[str, Any]:
    ids = torch.randint(50, (batch, length))
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    if name == "vit":
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    if name == "whisper":
        return {"input_features": torch.randn(batch, 80, 40), "decoder_input_ids": ids, "decoder_attention_mask": mask}
    return {"input_ids": ids, "attention_mask": mask}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, first: Any, second: Any = None, third: Any = None) -> Any:
        return self.model(**dict(zip(self.names, (first, second, third), strict=False)))[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["bert", "gpt2", "vit", "whisper"])
def test_export(name: str, dynamo: bool, tmp_path: Path) -> None:
    torch.manual_seed(0)
    example = feed_for(name, 2, 7)
    module = FirstOutput(build(name), list(example)).eval()
    axes = {key: [0, 1] if value.ndim == 2 else [0] for key, value in example.items()}
    shapes = tuple(dict.fromkeys(varying, torch.export.Dim.DYNAMIC) for varying in axes.values())
    options = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}
    path = tmp_path / "model.onnx"
    torch.onnx.export(module, tuple(example.values()), path, input_names=list(example), dynamo=dynamo, **options)
    session = InferenceSession(path)
    for batch, length in [(1, 4), (3, 19)]:
        feed = feed_for(name, batch, length)
        actual = session.run(None, {key: value.numpy() for key, value in feed.items()})[0]
        np.testing.assert_allclose(actual, module(*feed.values()).detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)
