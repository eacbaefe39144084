"""Generates text from a Llama-style model on the Hugging Face Hub, or in a folder.

It needs: pip install ml_dtypes safetensors transformers jinja2
"""

import argparse
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np

import kiln

Array = Any
GROUP = 32  # Weights that share a scale.


class Llama:
    """Holds the weights and one sequence's cache. Each call is one Kiln program, whatever the length so far."""

    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, Array],
        *,
        weight_type: str = "f32",
        int8_activations: bool = False,
        cache_type: str = "float32",
        capacity: int = 1024,
        threads: int = 0,
    ) -> None:
        if config["model_type"] != "llama" or any(map(config.get, ("rope_scaling", "attention_bias", "mlp_bias"))):
            raise ValueError("expected a Llama model with plain rotary embeddings and no biases")
        self.config, self.weights = config, weights
        self.weight_type, self.int8_activations = weight_type, int8_activations
        self.heads, self.key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.frequencies = 1 / config["rope_theta"] ** (np.arange(0, self.head_size, 2, np.float32) / self.head_size)
        self.head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"

        shape = (config["num_hidden_layers"], 2, self.key_heads, capacity)
        self.cache = [np.empty((*shape, self.head_size), cache_type)]
        if cache_type == "int8":
            self.cache.append(np.empty((*shape, 1), np.float32))
        self.capacity, self.length = capacity, 0

        # One graph with a dynamic count of tokens serves the prompt and each later token, from one copy of the weights.
        graph = kiln.Graph()
        tokens, length = graph.input("tokens", kiln.s64, [None]), graph.input("length", kiln.s64, [])
        cache = [graph.input(f"cache {i}", array.dtype, array.shape) for i, array in enumerate(self.cache)]
        graph.output(self.forward(tokens, length, cache))
        self.program = kiln.compile(graph, threads=threads)

    def matrix(self, *names: str) -> Array:
        """Several matrices with one input make one product."""
        return np.concatenate([self.weights[f"{name}.weight"] for name in names])

    def quantized(self, w: Array) -> tuple[Array, Array]:
        """A matrix's codes and scales."""
        w = kiln.cast(w, kiln.f32)
        fit = kiln.fit_quantization(w, self.weight_type, -1, GROUP)
        return kiln.quantize(w, self.weight_type, *fit), fit[0]

    def operand(self, x: Array) -> Array:
        """What a product reads. Kiln keeps the codes, and never computes their dequantized form."""
        if not self.int8_activations:
            return x
        fit = kiln.fit_quantization(x, kiln.s8, -1, GROUP)
        return kiln.dequantize(kiln.quantize(x, kiln.s8, *fit), *fit)

    def linear(self, x: Array, *names: str) -> Array:
        w, constant = self.matrix(*names), x.graph.constant
        if self.weight_type in ("f32", "bf16"):
            return x @ constant(kiln.cast(w, self.weight_type)).astype(kiln.f32).T
        return x @ kiln.dequantize(*map(constant, self.quantized(w)), group=GROUP).T

    def norm(self, x: Array, name: str) -> Array:
        scale = self.weights[f"{name}.weight"].astype(np.float32)
        return self.operand(kiln.rms_norm(x, scale, self.config["rms_norm_eps"]))

    def attend(self, x: Array, name: str, turns: Sequence[Array], cache: Sequence[Array], length: Array) -> Array:
        qkv = self.linear(x, f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        qkv = qkv.reshape(-1, self.heads + 2 * self.key_heads, self.head_size).swapaxes(0, 1)
        qk, v = kiln.rotary_embedding(qkv[: -self.key_heads], *turns), qkv[-self.key_heads :]
        y = kiln.cached_attention(qk[: self.heads], qk[self.heads :], v, cache, length)
        return self.linear(self.operand(y.swapaxes(0, 1).reshape(-1, self.heads * self.head_size)), f"{name}.o_proj")

    def forward(self, tokens: Array, length: Array, cache: Sequence[Array]) -> Array:
        """The logits of the token that follows the last."""
        positions = kiln.arange(0, kiln.shape_of(tokens)[0]) + length
        angles = positions.astype(kiln.f32)[:, None] * self.frequencies
        turns = kiln.cos(angles), kiln.sin(angles)

        x = kiln.gather(self.weights["model.embed_tokens.weight"], tokens).astype(kiln.f32)
        for layer in range(self.config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            own = [array[layer, side] for array in cache for side in (0, 1)]
            x = x + self.attend(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", turns, own, length)
            h = self.norm(x, f"{name}.post_attention_layernorm")
            h = kiln.silu(self.linear(h, f"{name}.mlp.gate_proj")) * self.linear(h, f"{name}.mlp.up_proj")
            x = x + self.linear(self.operand(h), f"{name}.mlp.down_proj")
        return self.linear(self.norm(x[-1:], "model.norm"), self.head)[0]

    def __call__(self, tokens: Sequence[int]) -> Array:
        """Adds tokens to the sequence, and gives the logits of the next."""
        [logits] = self.program.run([np.array(tokens, np.int64), np.array(self.length, np.int64), *self.cache])
        self.length += len(tokens)
        return logits

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Starts a new sequence, and takes the likeliest token each time."""
        self.length, tokens = 0, prompt
        for _ in range(count):
            tokens = [int(self(tokens).argmax())]
            yield tokens[0]


def load(model: str) -> tuple[Path, dict[str, Any], dict[str, Array]]:
    """A model's folder, its configuration and its weights."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    patterns = ["*.json", "*.jinja", "*.safetensors"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns))
    weights = {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}
    return folder, json.loads((folder / "config.json").read_text()), weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--weights", choices=("f32", "bf16", "s8", "s4"), default="f32")
    parser.add_argument("--int8-activations", action="store_true", help="with s8 or s4 weights")
    parser.add_argument("--cache", choices=("float32", "float16", "bfloat16", "int8"), default="float32")
    parser.add_argument("--threads", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    from transformers import AutoTokenizer

    folder, config, weights = load(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
    model = Llama(
        config,
        weights,
        weight_type=arguments.weights,
        int8_activations=arguments.int8_activations,
        cache_type=arguments.cache,
        capacity=len(prompt) + arguments.tokens,
        threads=arguments.threads,
    )

    tokens: list[int] = []
    times, printed = [time.perf_counter()], ""
    for token in model.generate(prompt, arguments.tokens):
        times.append(time.perf_counter())
        if token == tokenizer.eos_token_id:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # A character may span several tokens.
        print(text[len(printed) :], end="", flush=True)
        printed = text
    first, *rest = np.diff(times)
    speed = f", then {1 / np.median(rest):.0f} tokens a second" if rest else ""
    print(f"\n\n{len(prompt)} tokens of prompt in {first * 1000:.0f} ms{speed}")


if __name__ == "__main__":
    main()
