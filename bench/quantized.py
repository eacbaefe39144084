"""Quantized ONNX models, beside ONNX Runtime."""

import logging
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import architectures, runtimes
from .contest import Result
from .models import TOLERANCE, timed
from .reference import relative_error
from .timing import progress
from .workload import Operands

# By name: the network, and how it is quantized.
VARIANTS = {
    "minilm-int8": ("minilm", "int8 as published"),
    "minilm-int4": ("minilm", "int4"),
    "minilm-int4-int8": ("minilm", "int4 by int8"),
    "resnet50-qdq": ("resnet50", "int8 QDQ"),
    "resnet50-qlinear": ("resnet50", "int8 QLinear"),
}
MOST_FLIPPED = 1e-3  # Of the codes: those whose exact value lies so near a half that f32 may round it either way.


@dataclass
class Agreement:
    """Kiln against the reference, where each stretch between two quantized tensors starts from Kiln's own codes."""

    title: str
    reference: str
    codes: int
    flipped: int
    largest_difference: int
    error: float  # Of the output.
    tolerance: float

    @property
    def holds(self) -> bool:
        near = self.largest_difference <= 1 and self.flipped <= MOST_FLIPPED * self.codes
        return near and self.error < self.tolerance


def quantize_statically(source: Path, path: Path, qdq: bool, shapes: dict[str, list[Any]]) -> None:
    """u8 activations and s8 weights are what ONNX Runtime runs fastest on x86."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([architectures.random_inputs(shapes, 4, 0)])

        def get_next(self) -> Operands | None:
            return next(self.batches, None)

    # The exporter's ReduceMean has no quantized form, and would cost ONNX Runtime a detour through floats.
    import onnx

    model = onnx.load(source)
    for node in model.graph.node:
        if node.op_type == "ReduceMean":
            node.CopyFrom(onnx.helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name))
    form = quantization.QuantFormat.QDQ if qdq else quantization.QuantFormat.QOperator
    activations = quantization.QuantType.QUInt8
    quantization.quantize_static(model, path, Reader(), form, per_channel=True, activation_type=activations)


def export(name: str, folder: Path, shapes: dict[str, list[Any]]) -> Path:
    """Writes the variant's file, unless it is there already."""
    import onnx

    path, network = folder / f"{name}.onnx", VARIANTS[name][0]
    if path.exists():
        return path
    logging.disable(logging.WARNING)  # The quantizers report on each weight.
    source, unfinished = architectures.export(network, folder), path.with_suffix(".partial")
    if name == "minilm-int8":
        from huggingface_hub import hf_hub_download

        repository = architectures.find(network).onnx_repository
        shutil.copyfile(hf_hub_download(repository, "onnx/model_quantized.onnx"), unfinished)
    elif "int4" in name:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        level = 4 if name.endswith("int8") else None
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=level)
        quantizer.process()
        onnx.save(quantizer.model.model, unfinished)
    else:
        quantize_statically(source, unfinished, name.endswith("qdq"), shapes)
    return unfinished.rename(path)


def open_reference(model: Any) -> tuple[str, Any]:
    """ONNX's own evaluator, or else ONNX Runtime, which defines the com.microsoft operators, in f32 throughout."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    if all(node.domain == "" for node in model.graph.node):
        opset = max(21, *(entry.version for entry in model.opset_import if entry.domain == ""))
        return "ONNX", ReferenceEvaluator(onnx.version_converter.convert_version(model, opset))
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return "ORT", runtimes.open_onnxruntime(model.SerializeToString(), 1, {"session.x64quantprecision": "1"}, {})


class QuantizedModel:
    def __init__(self, name: str, folder: Path) -> None:
        network, form = VARIANTS[name]
        architecture = architectures.find(network)
        self.name, self.title = name, f"{architecture.title}, {form}"
        progress(f"{self.title}: exporting")
        ports = runtimes.open_kiln(str(architectures.export(network, folder)), 1).get_inputs()
        self.shapes = {port.name: port.shape for port in ports}
        self.path = str(export(name, folder, self.shapes))
        self.inputs = architectures.random_inputs(self.shapes, 1, architecture.tokens)

    def agreement(self) -> Agreement:
        """One code rounded the other way changes all that follows it, so whole runs can't be compared closely."""
        import onnx
        from onnx import helper

        import kiln.onnx

        progress(f"{self.title}: checking")
        model = onnx.load(self.path)
        makers = [node for node in model.graph.node if node.op_type.startswith(("Q", "DynamicQ"))]
        names, outputs = [node.output[0] for node in makers], len(model.graph.output)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        found = kiln.onnx.InferenceSession(model.SerializeToString()).run(None, self.inputs)
        codes = dict(zip(names, found[outputs:], strict=True))

        del model.graph.value_info[:]
        for node, port, (name, array) in zip(makers, model.graph.output[outputs:], codes.items(), strict=True):
            port.CopyFrom(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
            model.graph.input.append(port)
            node.output[0] = port.name = f"{name} of the reference"
        title, reference = open_reference(model)
        expected = reference.run(None, self.inputs | codes)
        pairs = zip(found[outputs:], expected[outputs:], strict=True)
        differences = np.concatenate([np.zeros(0), *(np.abs(a.astype(np.int16) - b).ravel() for a, b in pairs)])

        # The output is that of the file as it is, so the run that gets timed is the one that is checked.
        error = relative_error(runtimes.open_kiln(self.path, 1).run(None, self.inputs)[0], expected[0])
        counts = differences.size, int(np.count_nonzero(differences)), int(differences.max(initial=0))
        return Agreement(self.title, title, *counts, error, 5e-2 if self.name.endswith("int4-int8") else TOLERANCE)

    def speed(self, threads: int, rounds: int) -> Result:
        sizes = runtimes.named_sizes(self.shapes, self.inputs)
        sessions = {"kiln": runtimes.open_kiln(self.path, threads)}
        sessions["onnxruntime"] = runtimes.open_onnxruntime(self.path, threads, {}, sizes)
        calls = [(library, partial(session.run, None, self.inputs), 0.0) for library, session in sessions.items()]
        return timed(Result(self.title, threads), calls, rounds)
