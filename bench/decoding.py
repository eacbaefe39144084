"""The language model of examples/generate_text.py, one token at a time, beside ONNX Runtime on the same weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from examples import generate_text

from . import runtimes
from .contest import Result
from .models import TOLERANCE, timed
from .reference import relative_error
from .timing import progress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
CAPACITY, GREEDY_TOKENS, TIMED_TOKENS = 2048, 128, 16
LENGTHS = (128, 1024)  # Of the cache, when the timed tokens start.
# By title: the weights' type, and whether activations are rounded to int8.
FORMS = {"f32": ("f32", False), "int4": ("s4", False), "int4-int8": ("s4", True)}


class Exporter:
    """Writes the model with ONNX Runtime's fused operators, in the arrangement that its own model builder uses."""

    def __init__(self, model: generate_text.Llama) -> None:
        self.model = model
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, array: np.ndarray) -> str:
        from onnx import numpy_helper

        self.constants.append(numpy_helper.from_array(array, f"constant {len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, name: str) -> str:
        return self.constant(self.model.weights[f"{name}.weight"].astype(np.float32))

    def add(self, operator: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """`outputs` are those after the first."""
        from onnx import helper

        domain, _, name = operator.rpartition(".")
        output = f"value {len(self.nodes)}"
        self.nodes.append(helper.make_node(name, inputs, [output, *outputs], domain=domain, **attributes))
        return output

    def linear(self, x: str, *names: str) -> str:
        w = self.model.matrix(*names)
        if self.model.weight_type == "f32":
            return self.add("MatMul", x, self.constant(w.astype(np.float32).T))
        codes, scales = self.model.quantized(w)
        codes = (codes.astype(np.int8) + 8).astype(np.uint8).reshape(*scales.shape, -1)
        packed = self.constant(codes[..., ::2] | codes[..., 1::2] << 4)
        level = 4 if self.model.int8_activations else 0
        sizes = {"N": w.shape[0], "K": w.shape[1], "bits": 4, "block_size": generate_text.GROUP}
        return self.add("com.microsoft.MatMulNBits", x, packed, self.constant(scales), accuracy_level=level, **sizes)

    def add_and_norm(self, x: str, y: str, name: str) -> tuple[str, str]:
        operator, epsilon = "com.microsoft.SkipSimplifiedLayerNormalization", self.model.config["rms_norm_eps"]
        return name, self.add(operator, x, y, self.weight(name), outputs=["", "", name], epsilon=epsilon)

    def export(self) -> bytes:
        from onnx import TensorProto, helper

        model, config, port = self.model, self.model.config, helper.make_tensor_value_info
        angles = np.arange(model.capacity, dtype=np.float32)[:, None] * model.frequencies
        turns = self.constant(np.cos(angles)), self.constant(np.sin(angles))
        inputs = [port("tokens", TensorProto.INT64, [1, "count"]), port("last", TensorProto.INT32, [1])]
        inputs.append(port("total", TensorProto.INT32, []))
        outputs = []

        x = self.add("Gather", self.weight("model.embed_tokens"), "tokens")
        first = self.weight("model.layers.0.input_layernorm")
        h = self.add("SimplifiedLayerNormalization", x, first, epsilon=config["rms_norm_eps"])
        layers = config["num_hidden_layers"]
        for layer in range(layers):
            name, shape = f"model.layers.{layer}", [1, model.key_heads, model.capacity, model.head_size]
            past, present = ([f"{word} {2 * layer + side}" for side in (0, 1)] for word in ("past", "present"))
            inputs += [port(text, TensorProto.FLOAT, shape) for text in past]
            outputs += [port(text, TensorProto.FLOAT, shape) for text in present]
            qkv = self.linear(h, *(f"{name}.self_attn.{letter}_proj" for letter in "qkv"))
            heads = {"num_heads": model.heads, "kv_num_heads": model.key_heads, "do_rotary": 1}
            operands = qkv, "", "", *past, "last", "total", *turns
            h = self.add("com.microsoft.GroupQueryAttention", *operands, outputs=present, **heads)
            x, h = self.add_and_norm(x, self.linear(h, f"{name}.self_attn.o_proj"), f"{name}.post_attention_layernorm")
            gate = self.add("com.microsoft.QuickGelu", self.linear(h, f"{name}.mlp.gate_proj"), alpha=1.0)
            h = self.linear(self.add("Mul", gate, self.linear(h, f"{name}.mlp.up_proj")), f"{name}.mlp.down_proj")
            x, h = self.add_and_norm(
                x, h, f"model.layers.{layer + 1}.input_layernorm" if layer + 1 < layers else "model.norm"
            )
        logits = self.linear(self.add("Gather", h, self.constant(np.array(-1)), axis=1), model.head)
        outputs.insert(0, port(logits, TensorProto.FLOAT, [1, config["vocab_size"]]))
        graph = helper.make_graph(self.nodes, "llama", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


class Peer:
    """Called as the example's model is. Its past and present caches are bound to one memory, so it copies neither."""

    def __init__(self, file: bytes, threads: int) -> None:
        from onnxruntime import OrtValue

        self.session, self.length = runtimes.open_onnxruntime(file, threads, {}, {}), 0
        self.binding, self.wrap = self.session.io_binding(), OrtValue.ortvalue_from_numpy
        self.outputs = [np.zeros(port.shape, np.float32) for port in self.session.get_outputs()]
        for port, array in zip(self.session.get_outputs(), self.outputs, strict=True):
            value = self.wrap(array)
            self.binding.bind_ortvalue_output(port.name, value)
            if port.name.startswith("present"):
                self.binding.bind_ortvalue_input(port.name.replace("present", "past"), value)

    def __call__(self, tokens: Sequence[int]) -> np.ndarray:
        self.length += len(tokens)
        inputs = np.array([tokens], np.int64), np.array([self.length - 1], np.int32), np.array(self.length, np.int32)
        for name, array in zip(("tokens", "last", "total"), inputs, strict=True):
            self.binding.bind_ortvalue_input(name, self.wrap(array))
        self.session.run_with_iobinding(self.binding)
        return self.outputs[0][0]


class Decoding:
    def __init__(self) -> None:
        from transformers import AutoTokenizer

        self.folder, self.config, self.weights = generate_text.load(MODEL)
        self.prompt = AutoTokenizer.from_pretrained(self.folder).encode(PROMPT)

    def matches_pytorch(self) -> bool:
        import torch
        from transformers import AutoModelForCausalLM

        progress("decoding: greedy tokens")
        module = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        options = {"max_new_tokens": GREEDY_TOKENS, "do_sample": False, "eos_token_id": None}
        prompt = torch.tensor([self.prompt])  # It holds the padding token, which would be masked by default.
        expected = module.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[
            0, len(self.prompt) :
        ].tolist()
        return list(generate_text.Llama(self.config, self.weights).generate(self.prompt, GREEDY_TOKENS)) == expected

    def speeds(self, form: str, threads: int, rounds: int) -> list[Result]:
        """The time of a prompt, and of one token at each length."""
        progress(f"decoding, {form}: loading")
        weight_type, int8_activations = FORMS[form]
        options = {"weight_type": weight_type, "int8_activations": int8_activations, "threads": threads}
        own = generate_text.Llama(self.config, self.weights, capacity=CAPACITY, **options)
        models = {"kiln": own, "onnxruntime": Peer(Exporter(own).export(), threads)}
        text = np.resize(self.prompt, CAPACITY).tolist()

        def run(model: Any, start: int, count: int, step: int) -> np.ndarray:
            model.length = start
            return [model(text[at : at + step]) for at in range(start, start + count, step)][-1]

        def measure(title: str, start: int, count: int, step: int) -> Result:
            result = Result(f"{form}, {title}", threads)
            # The two round activations differently, and each rounding changes all that follows it.
            error = relative_error(*(run(model, start, count, step) for model in models.values()))
            if not error < (0.1 if int8_activations else TOLERANCE):
                result.failures["kiln"] = f"differs from ONNX Runtime by {error:.1e}"
            calls = [
                (name, lambda model=model: run(model, start, count, step), error) for name, model in models.items()
            ]
            timings = timed(result, calls, rounds).timings
            return replace(result, timings=[replace(one, seconds=one.seconds * step / count) for one in timings])

        results = [measure(f"a prompt of {LENGTHS[0]}", 0, LENGTHS[0], LENGTHS[0])]
        for length in LENGTHS:
            for model in models.values():
                run(model, 0, length, length)
            results.append(measure(f"a token after {length}", length, TIMED_TOKENS, 1))
        return results
