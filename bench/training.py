"""Times a training step through torch.compile's Kiln back end, beside eager PyTorch and the default back end.

A step is the forward pass, the loss, the backward pass and SGD with momentum. This needs only PyTorch.
"""

import argparse
import copy
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import kiln.torch


def conv_and_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        first, second = conv_and_norm(inputs, width, 1), conv_and_norm(width, width, 3, stride)
        self.branch = nn.Sequential(*first, nn.ReLU(True), *second, nn.ReLU(True), *conv_and_norm(width, 4 * width, 1))
        self.shortcut = nn.Sequential(*conv_and_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else [])
        nn.init.constant_(self.branch[-1].weight, 0.1)  # Or rounding alone would change every gradient.

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


def resnet50() -> nn.Module:
    layers, channels = [*conv_and_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class EncoderLayer(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.q, self.k, self.v, self.mix = (nn.Linear(768, 768) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
        self.first, self.second, self.drop = nn.LayerNorm(768), nn.LayerNorm(768), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(2, (12, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p * self.training)
        x = self.first(self.drop(self.mix(heads.transpose(1, 2).flatten(2))) + x)
        return self.second(self.drop(self.feed(x)) + x)


class Bert(nn.Module):
    """BERT-base, classifying sequences."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(30522, 768), nn.Embedding(512, 768)
        layers = (EncoderLayer(dropout) for _ in range(12))
        self.encoder = nn.Sequential(nn.LayerNorm(768), nn.Dropout(dropout), *layers)
        self.head = nn.Sequential(nn.Linear(768, 768), nn.Tanh(), nn.Dropout(dropout), nn.Linear(768, 2))

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.encoder(self.words(tokens) + self.places(places))[:, 0])


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Tensor]]] = {
    "ResNet-50": (resnet50, lambda batch: torch.randn(batch, 3, 224, 224)),
    "BERT-base": (lambda: Bert(0.1), lambda batch: torch.randint(30522, (batch, 128))),
    "BERT-base without dropout": (lambda: Bert(0), lambda batch: torch.randint(30522, (batch, 128))),
}


class Trainer:
    """One library's copy of the model. Each gets the same optimizer, PyTorch's quickest, and images channels-last."""

    def __init__(self, model: nn.Module, backend: str, x: Tensor, labels: Tensor, narrow: bool) -> None:
        self.model, self.x, self.labels, self.narrow = copy.deepcopy(model), x, labels, narrow
        self.forward = self.model if backend == "eager" else torch.compile(self.model, backend=backend, dynamic=False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, 0.9, fused=True)

    def backward(self) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.x.device.type, torch.bfloat16, self.narrow, cache_enabled=False):
            loss = functional.cross_entropy(self.forward(self.x), self.labels)
        loss.backward()
        return loss.detach()

    def step(self) -> None:
        self.backward()
        self.optimizer.step()

    def gradients(self) -> Tensor:
        self.backward()
        return torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()]).double()


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def seconds(step: Callable[[], object], on_gpu: bool) -> float:
    count, wait = (5, torch.cuda.synchronize) if on_gpu else (1, lambda: None)
    wait()
    began = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - began) / count


def medians(steps: dict[str, Callable[[], None]], rounds: int, on_gpu: bool) -> dict[str, float]:
    samples = [{name: seconds(step, on_gpu) for name, step in steps.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in steps}


def print_profile(trainer: Trainer, lines: int) -> None:
    with kiln.torch.profile() as steps:
        trainer.step()
    times, counts, flops = Counter[Any](), Counter[Any](), Counter[Any]()
    for step in steps:
        for key in (step.nest, "", ""), (step.operators, step.problem, step.plan):
            times[key] += step.seconds
            flops[key] += step.flops
            counts[key] += 1
    print(f"{len(steps)} steps, {sum(step.seconds for step in steps) * 1e3:.2f} ms")
    for key, total in times.most_common(lines):
        print(f"{total * 1e3:8.2f} ms {counts[key]:4} times {flops[key] / total / 1e9:7.0f} GFLOP/s ", *key)


def measure(name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()
    on_gpu, (make, make_input) = options.device == "cuda", MODELS[name]
    batch = options.batch or ((64 if make is resnet50 else 32) if on_gpu else 8)
    model, x = make().to(options.device), make_input(batch).to(options.device)
    if x.ndim == 4 and not options.nchw:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    labels, narrow = torch.randint(2, (batch,), device=options.device), on_gpu or options.autocast
    trainers = {backend: Trainer(model, backend, x, labels, narrow) for backend in options.backends.split(",")}

    # Dropout's random numbers differ, so that model's gradients can't be compared.
    is_random = any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
    expected = None if is_random else Trainer(model, "eager", x, labels, False).gradients()
    for backend, trainer in trainers.items():
        began, found = time.perf_counter(), trainer.gradients()
        error = "" if expected is None else f", gradients within {(found - expected).norm() / expected.norm():.1e}"
        print(f"{name}, {backend}: first step in {time.perf_counter() - began:.1f} s{error}", flush=True)
        if not found.isfinite().all():
            raise SystemExit(f"Some of {backend}'s gradients are not finite.")
        trainer.step()

    def report(kind: str, steps: dict[str, Callable[[], None]]) -> None:
        times = medians(steps, options.rounds, on_gpu)
        cells = [
            f"{each} {value * 1e3:.1f} ms ({value / times.get('kiln', value):.2f}x)" for each, value in times.items()
        ]
        print(f"{name}, batch {batch}{kind}: {', '.join(cells)}", flush=True)

    if options.rounds:
        report("", {backend: trainer.step for backend, trainer in trainers.items()})
    if options.profile:
        print_profile(trainers["kiln"], options.profile)
    if options.rounds and on_gpu:
        report(", in CUDA graphs", {backend: captured(trainer.step) for backend, trainer in trainers.items()})


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    made.add_argument("filter", nargs="?", default="", help="a regular expression over the models' names")
    made.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    made.add_argument("--batch", type=int, help="by default 8 on the CPU, and 64 images or 32 sequences on a GPU")
    made.add_argument("--backends", default="kiln,eager,inductor")
    made.add_argument("--rounds", type=int, default=7, help="0 only compiles and checks")
    made.add_argument("--autocast", action="store_true", help="bf16 on the CPU; a GPU always uses it")
    made.add_argument("--nchw", action="store_true", help="leave images and weights in PyTorch's default layout")
    made.add_argument("--profile", type=int, default=0, metavar="LINES", help="list Kiln's slowest steps")
    return made


if __name__ == "__main__":
    arguments = parser().parse_args()
    torch.backends.cudnn.benchmark = True
    for model_name in MODELS:
        if re.search(arguments.filter, model_name):
            measure(model_name, arguments)
