"""The cache from Python, and the language model of examples/generate_text.py on small seeded weights."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import kiln

Normal = Callable[..., np.ndarray]
Llama = runpy.run_path(str(Path(__file__).parents[2] / "examples/generate_text.py"))["Llama"]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_theta": 1000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def length(*counts: int) -> np.ndarray:
    return np.array(counts if len(counts) > 1 else counts[0])


def test_one_program_serves_every_length(normal: Normal) -> None:
    @kiln.jit
    def step(x: Any, cache: Any, past: Any) -> Any:
        return kiln.cached_attention(x, x * 2, x + 1, cache[1], past)

    x, cache = normal(3, 20, 8), np.full((2, 2, 3, 24, 8), np.nan, np.float32)
    found = [step(x[:, i : i + 1], cache, length(i)) for i in range(20)]
    np.testing.assert_allclose(np.concatenate(found, 1), kiln.attention(x, x * 2, x + 1, causal=True), atol=1e-5)
    assert step.cache_size() == 1
    np.testing.assert_array_equal(cache[1, :, :, :20], [x * 2, x + 1])
    assert np.isnan(cache[0]).all()
    assert np.isnan(cache[1, :, :, 20:]).all()
    moved = [step for step in step.explain(x[:, :1], cache, length(0)) if step.nest != "attention"]
    assert all(step.bytes < cache[1, 0].nbytes for step in moved)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_each_sequence_has_its_own_length(normal: Normal, dtype: Any) -> None:
    q, k, v = normal(3, 4, 2, 8), normal(3, 2, 2, 8), normal(3, 2, 2, 8)
    cache, lengths = [normal(3, 2, 600, 8).astype(dtype), normal(3, 2, 600, 8).astype(dtype)], length(598, 0, 300)
    for count in (1, 2):
        y = kiln.cached_attention(q[:, :, :count], k[:, :, :count], v[:, :, :count], cache, lengths, causal=False)
        for i, end in enumerate(lengths + count):
            keys, values = (array[i, :, :end].astype(np.float32) for array in cache)
            np.testing.assert_array_equal(keys[:, -count:], k[i, :, :count].astype(dtype))
            np.testing.assert_allclose(y[i], kiln.attention(q[i, :, :count], keys, values), atol=1e-5)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("dtype", "step"), [(np.int8, 1 / 254), (ml_dtypes.float8_e4m3fn, 1 / 16)])
def test_eight_bit_caches(normal: Normal, dtype: Any, step: float, queries: int) -> None:
    q, k, v = normal(2, queries, 24), normal(2, 30, 24) * 3, normal(2, 30, 24) * 1000
    cache = [*np.empty((2, 2, 40, 24), dtype), *np.empty((2, 2, 40, 1), np.float32)]
    past = 30 - queries
    kiln.cached_attention(k[:, :past], k[:, :past], v[:, :past], cache, length(0))
    y = kiln.cached_attention(q, k[:, past:], v[:, past:], cache, length(past), causal=False)
    keys, values = (cache[i][:, :30].astype(np.float32) * cache[i + 2][:, :30] for i in (0, 1))
    assert (abs(values - v) <= 1.001 * step * abs(v).max(-1, keepdims=True)).all()
    np.testing.assert_allclose(y, kiln.attention(q, keys, values), atol=1e-2)


def test_misuse(normal: Normal) -> None:
    x, cache = normal(2, 3, 8), [normal(2, 5, 8), normal(2, 5, 8)]
    before, frozen = np.copy(cache), normal(2, 5, 8)
    frozen.flags.writeable = False
    cases = {
        "3 new positions do not fit a cache of length 3 and capacity 5": (cache, length(3)),
        "length -1": (cache, length(-1)),
        "pass an array": (cache, 1),
        "given 3 lengths": (cache, length(0, 0, 0)),
        "so they need scales": ([array.astype(np.int8) for array in cache], length(0)),
        "its new positions are": ([normal(2, 5, 7), cache[1]], length(0)),
        "read-only": ([frozen, cache[1]], length(0)),
        "differ in length": ([cache[0], normal(2, 4, 8)], length(0)),
    }
    for cause, arguments in cases.items():
        with pytest.raises(kiln.Error, match=cause):
            kiln.cached_attention(x, x, x, *arguments)
    with pytest.raises(kiln.Error, match="must be an input of the graph"):
        kiln.jit(lambda x, past: kiln.cached_attention(x, x, x, cache, past))(x, length(0))
    np.testing.assert_array_equal(cache, before)


@pytest.mark.parametrize("form", ["f32", "bf16", "s4", "s4 by s8", "s8 by s8"])
@pytest.mark.parametrize("rows", [1, 50])
def test_experts_keep_their_weights_narrow(normal: Normal, form: str, rows: int) -> None:
    x, weights = normal(rows, 64), normal(5, 40, 64)
    picks = np.random.default_rng(0).integers(0, 5, (rows, 2))

    def rounded(x: Any, dtype: Any) -> Any:
        fit = kiln.fit_quantization(x, dtype, -1, 0 if form == "s8 by s8" else 32)
        return kiln.dequantize(kiln.quantize(x, dtype, *fit), *fit)

    def operands(x: Any, w: Any) -> tuple[Any, Any]:
        w = rounded(w, form[:2]) if form[0] == "s" else kiln.cast(kiln.cast(w, form), kiln.f32)
        return rounded(x, kiln.s8) if "by" in form else x, kiln.transpose(w, (0, 2, 1))

    layer = kiln.jit(lambda x, picks: kiln.grouped_matmul(*operands(x, x.graph.constant(weights)), picks))
    a, b = operands(x, weights)
    np.testing.assert_allclose(layer(x, picks), np.einsum("rk,rpkn->rpn", a, b[picks]), atol=3e-5)
    assert [step.flops for step in layer.explain(x, picks) if step.nest == "contract"] == [2 * rows * 2 * 64 * 40]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["f32", "bf16", "s4"])
def test_a_gate_from_one_matrix_is_an_epilogue(normal: Normal, form: str, interleaved: bool) -> None:
    x, weights, bias = normal(2, 5, 64), normal(76, 64) / 8, normal(76)
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(38), slice(38, None))
    fit = kiln.fit_quantization(weights, kiln.s4, -1, 32)
    stored = kiln.quantize(weights, kiln.s4, *fit) if form == "s4" else kiln.cast(weights, form)

    def gated(x: Any, w: Any) -> Any:
        h = x @ (kiln.dequantize(w, *fit) if form == "s4" else kiln.cast(w, kiln.f32)).T + bias
        return kiln.silu(h[..., first]) * h[..., second]

    layer = kiln.jit(lambda x: gated(x, x.graph.constant(stored)))
    np.testing.assert_allclose(layer(x), gated(x, stored), atol=1e-5)
    steps = layer.explain(x)
    assert [step.nest for step in steps] == ["contract"] * 2
    assert all(("s4" in step.plan) == (form == "s4") for step in steps)


def seeded_weights(normal: Normal) -> dict[str, np.ndarray]:
    shapes = {"self_attn.q_proj": (96, 96), "self_attn.k_proj": (32, 96), "self_attn.v_proj": (32, 96)}
    shapes |= {"self_attn.o_proj": (96, 96), "mlp.gate_proj": (160, 96), "mlp.up_proj": (160, 96)}
    shapes |= {"mlp.down_proj": (96, 160), "input_layernorm": (96,), "post_attention_layernorm": (96,)}
    named = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}
    named |= {"model.embed_tokens": (200, 96), "model.norm": (96,)}
    return {
        f"{name}.weight": (normal(*shape) / 10 + (len(shape) == 1)).astype(ml_dtypes.bfloat16)
        for name, shape in named.items()
    }


def reference_logits(weights: dict[str, np.ndarray], tokens: np.ndarray, matrix: Callable[[Any], Any]) -> np.ndarray:
    """For every position, in float64 and with no cache."""

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"].astype(float)

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ matrix(weights[f"{name}.weight"]).astype(float).T

    def turned(x: np.ndarray) -> np.ndarray:
        pairs = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * np.outer(range(len(tokens)), 1000 ** -(np.arange(8) / 8)))
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weights["model.embed_tokens.weight"][tokens].astype(float)
    for name in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{name}.input_layernorm")
        q, k, v = (linear(h, f"{name}.self_attn.{c}_proj").reshape(len(x), -1, 16).swapaxes(0, 1) for c in "qkv")
        shares = np.tril(np.exp(turned(q) @ turned(k).repeat(3, 0).swapaxes(1, 2) / 4))
        mixed = shares / shares.sum(-1, keepdims=True) @ v.repeat(3, 0)
        x = x + linear(mixed.swapaxes(0, 1).reshape(x.shape), f"{name}.self_attn.o_proj")
        gate, up = (linear(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp.{p}_proj") for p in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{name}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 2e-6),
        ({"weight_type": "bf16"}, 2e-6),
        ({"weight_type": "s8"}, 2e-6),
        ({"weight_type": "s4"}, 2e-6),
        ({"weight_type": "s4", "int8_activations": True}, 3e-2),
        ({"cache_type": "float16"}, 1e-3),
        ({"cache_type": "int8"}, 2e-2),
    ],
    ids=str,
)
def test_example_model(normal: Normal, options: dict[str, Any], tolerance: float) -> None:
    weights, tokens = seeded_weights(normal), np.random.default_rng(0).integers(0, 200, 30)
    model = Llama(CONFIG, weights, capacity=32, **options)

    def matrix(w: np.ndarray) -> np.ndarray:
        if model.weight_type[0] != "s":
            return w
        codes, scales = model.quantized(w)
        return codes.astype(np.float32) * scales.repeat(32, 1)

    expected = reference_logits(weights, tokens, matrix)[19:]
    found = [model(tokens[:20]), *(model([token]) for token in tokens[20:])]
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < tolerance

    steps = model.program.explain([tokens[:1], length(0), *model.cache])
    assert [step.nest for step in steps if "silu" in step.operators] == ["contract"] * 2
    assert [step.nest for step in steps if "rotary" in step.operators] == ["map"] * 2


def test_example_generates_greedily(normal: Normal) -> None:
    weights, prompt = seeded_weights(normal), [3, 1, 4]
    tokens = list(Llama(CONFIG, weights, capacity=16).generate(prompt, 12))
    assert tokens == list(reference_logits(weights, np.array(prompt + tokens), lambda w: w).argmax(-1)[2:-1])
