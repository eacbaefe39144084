"""Recurrent layers in f32, beside oneDNN, ONNX Runtime, OpenVINO and PyTorch."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import kiln_bench
import numpy as np

from . import runtimes
from .contest import Result, Timing
from .machine import Limits
from .reference import relative_error
from .timing import Entry, interleave

# Where each of ONNX's gates is among PyTorch's. oneDNN's order is ONNX's for a GRU, and PyTorch's for an LSTM.
ONNX_GATES = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}


@dataclass(frozen=True)
class Case:
    kind: str
    steps: int
    batch: int
    features: int
    width: int
    layers: int = 1
    both: bool = False
    training: bool = False  # The gradients of x and of all weights too, with the weights as inputs.

    def __str__(self) -> str:
        words = [f"layers={self.layers}"] * (self.layers > 1) + ["both"] * self.both + ["training"] * self.training
        return " ".join([f"{self.kind} x={self.steps}x{self.batch}x{self.features} width={self.width}", *words])


LAYERS = [
    ("gru", 100, 256, 256),
    ("gru", 200, 96, 96, 2),  # Noise suppression.
    ("gru", 64, 300, 150, 1, True),  # Tagging words.
    ("lstm", 100, 128, 128),  # Voice activity.
    ("lstm", 26, 512, 256, 1, True),  # Reading text.
    ("lstm", 35, 650, 650, 2),  # A language model.
    ("lstm", 25, 1024, 1024),  # Translation.
    ("rnn", 50, 161, 800, 1, True),  # Speech.
]


def cases(seed: int | None) -> list[Case]:
    layers: list[Any] = LAYERS
    if seed is not None:
        draw = random.Random(seed).randint
        layers = [(kind, draw(16, 100), draw(40, 600), draw(48, 768), 1, not draw(0, 2)) for kind, *_ in LAYERS]
    chosen = [Case(kind, steps, batch, *rest) for batch in (1, 32) for kind, steps, *rest in layers]
    return chosen + [Case(kind, steps, 32, *rest[:2], training=True) for kind, steps, *rest in layers[::4]]


class Workload:
    def __init__(self, case: Case) -> None:
        import torch

        torch.manual_seed(0)
        self.case, self.directions = case, 1 + case.both
        self.module = getattr(torch.nn, case.kind.upper())(
            case.features, case.width, case.layers, bidirectional=case.both
        )
        self.weights = [[array.detach().numpy() for array in layer] for layer in self.module.all_weights]
        self.x = torch.randn(case.steps, case.batch, case.features).numpy()
        self.seed = torch.randn(case.steps, case.batch, self.directions * case.width).numpy()
        self.expected = self.in_torch(copy.deepcopy(self.module).double())()
        matrices = sum(layer[0].size + layer[1].size for layer in self.weights)
        self.flops = 2 * case.steps * case.batch * matrices * (3 if case.training else 1)

    def in_torch(self, module: Any) -> Callable[[], Any]:
        """Like the other calls it gives the output or, in training, the gradient of the first recurrent weights."""
        import torch

        x, seed = (torch.from_numpy(array).to(module.weight_ih_l0.dtype) for array in (self.x, self.seed))
        if not self.case.training:
            return torch.inference_mode()(lambda: module(x)[0].numpy())
        leaves = [x.requires_grad_(), *module.parameters()]
        return torch.enable_grad()(lambda: torch.autograd.grad(module(x)[0], leaves, seed)[2].numpy())

    def in_kiln(self, threads: int) -> Callable[[], Any]:
        import kiln

        def layers(x: Any, weights: Any = self.weights) -> Any:
            return getattr(kiln, self.case.kind)(x, weights, direction="both" if self.case.both else "forward")[0]

        def step(x: Any, weights: Any, seed: Any) -> Any:
            y = layers(x, weights)
            return y, kiln.grad([y], [x, *(array for layer in weights for array in layer)], [seed])

        function = kiln.jit(step if self.case.training else layers, threads=threads)
        return lambda: function(self.x, self.weights, self.seed)[1][2] if self.case.training else function(self.x)

    def stacked(self, layer: int, which: int, order: list[int]) -> np.ndarray:
        """One of a layer's arrays as [directions, gates, width, ...]."""
        array = np.stack([arrays[which] for arrays in self.weights[layer * self.directions :][: self.directions]])
        return array.reshape(self.directions, len(order), self.case.width, *array.shape[2:])[:, order]

    def in_onednn(self, threads: int) -> tuple[Any, Callable[[], Any]]:
        kind = self.case.kind
        order = [0, 1, 2, 3] if kind == "lstm" else ONNX_GATES[kind]
        w, r, w_bias, r_bias = (
            np.stack([self.stacked(i, j, order) for i in range(self.case.layers)]) for j in range(4)
        )
        bias = w_bias + r_bias
        if kind == "gru":
            bias = np.concatenate([bias[:, :, :2], w_bias[:, :, 2:], r_bias[:, :, 2:]], 2)
        w, r = (np.ascontiguousarray(array.transpose(0, 1, 4, 2, 3)) for array in (w, r))
        operands = {"x": self.x, "w": w, "r": r, "bias": np.ascontiguousarray(bias), "y": np.empty_like(self.seed)}
        problem = kiln_bench.Problem(kind, [], {}, {"both"} if self.case.both else set(), set(), [operands], threads)
        return kiln_bench.onednn_recurrent(problem), lambda: operands["y"]

    def as_onnx(self) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        case, nodes, constants = self.case, [], {"shape": np.array(self.seed.shape)}
        attributes = {"hidden_size": case.width, "direction": "bidirectional" if case.both else "forward"}
        attributes |= {"linear_before_reset": 1} if case.kind == "gru" else {}
        for i in range(case.layers):
            arrays = (self.stacked(i, j, ONNX_GATES[case.kind]) for j in range(4))
            w, r, *biases = (array.reshape(self.directions, -1, *array.shape[3:]) for array in arrays)
            constants |= {f"w{i}": w, f"r{i}": r, f"b{i}": np.concatenate(biases, 1)}
            nodes.append(
                helper.make_node(case.kind.upper(), [f"{name}{i}" for name in "xwrb"], [f"y{i}"], **attributes)
            )
            if case.both:
                nodes.append(helper.make_node("Transpose", [f"y{i}"], [f"t{i}"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "shape"], [f"x{i + 1}"]))
        ports = [
            [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, array.shape)]
            for i, array in ((0, self.x), (case.layers, self.seed))
        ]
        graph = helper.make_graph(
            nodes, "layers", *ports, [numpy_helper.from_array(a, n) for n, a in constants.items()]
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString()

    def runners(self, library: str, threads: int) -> Iterator[tuple[Any, Callable[[], Any]]]:
        """What is timed, and what then gives its result. That also keeps its operands alive."""
        import torch

        call: Callable[[], Any] | None = None
        if library == "kiln":
            call = self.in_kiln(threads)
        elif library == "torch":
            torch.set_num_threads(threads)
            call = self.in_torch(self.module)
        elif self.case.training:
            return
        elif library == "onednn":
            yield self.in_onednn(threads)
        elif library == "onnxruntime":
            session = runtimes.open_onnxruntime(self.as_onnx(), threads, {}, {})
            call = lambda: session.run(None, {"x0": self.x})[0]  # noqa: E731
        elif library == "openvino":
            request = runtimes.open_openvino(self.as_onnx(), threads, {}).create_infer_request()
            call = lambda: request.infer([self.x], share_inputs=True, share_outputs=True)[0]  # noqa: E731
        if call:
            yield kiln_bench.Runner([call]), call


def contest(work: Workload, libraries: list[str], limits: Limits, rounds: int) -> Result:
    """The floor is that of the products alone, at the peak rate."""
    result = Result(str(work.case), limits.threads, work.flops / limits.flops)
    kiln_bench.set_threads(limits.threads)
    entries = [
        (Entry(library, runner, estimate=min(runner.time(0, 1) for _ in range(2))), outcome)
        for library in libraries
        for runner, outcome in work.runners(library, limits.threads)
    ]
    interleave([entry for entry, _ in entries], rounds)
    for entry, outcome in entries:
        error = relative_error(outcome(), work.expected)
        if error < (1e-5 if entry.library == "kiln" else 1e-4):
            result.timings.append(Timing(entry.library, entry.layout, "", entry.runner.kernel(), entry.seconds, error))
        else:
            result.failures[entry.library] = f"wrong result: relative error {error:.1e}"
    return result
