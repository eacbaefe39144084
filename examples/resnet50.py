"""Builds ResNet-50 with seeded random weights, runs it in Kiln, and checks and times it against ONNX Runtime."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

import kiln

TOLERANCE = 1e-4


class Builder:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []

    def weight(self, shape: tuple[int, ...], low: float, high: float) -> str:
        name = f"weight{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(self.random.uniform(low, high, shape).astype(np.float32), name))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv_norm(self, x: str, inputs: int, outputs: int, kernel: int, stride: int = 1, gain: float = 1) -> str:
        bound = gain * (6 / (inputs * kernel**2)) ** 0.5  # Keeps the activations' size from layer to layer.
        weights = self.weight((outputs, inputs, kernel, kernel), -bound, bound)
        y = self.node("Conv", x, weights, strides=[stride] * 2, pads=[kernel // 2] * 4)
        scale, shift, mean, variance = (self.weight((outputs,), mid - 0.2, mid + 0.2) for mid in (1, 0, 0, 1))
        return self.node("BatchNormalization", y, scale, shift, mean, variance)

    def bottleneck(self, x: str, inputs: int, width: int, stride: int) -> str:
        y = self.node("Relu", self.conv_norm(x, inputs, width, 1))
        y = self.node("Relu", self.conv_norm(y, width, width, 3, stride))
        y = self.conv_norm(y, width, 4 * width, 1, gain=0.3)
        shortcut = x if inputs == 4 * width else self.conv_norm(x, inputs, 4 * width, 1, stride)
        return self.node("Relu", self.node("Add", y, shortcut))


def resnet50() -> bytes:
    builder = Builder()
    x = builder.node("Relu", builder.conv_norm("images", 3, 64, 7, stride=2))
    x = builder.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width, blocks, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for block in range(blocks):
            x = builder.bottleneck(x, channels, width, stride if block == 0 else 1)
            channels = 4 * width
    x = builder.node("Flatten", builder.node("GlobalAveragePool", x))
    x = builder.node("Gemm", x, builder.weight((1000, 2048), -0.02, 0.02), builder.weight((1000,), -1, 1), transB=1)

    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(builder.nodes, "resnet50", [images], [logits], builder.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def median_milliseconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The calls take turns, so that a busy spell slows them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, samples in zip(calls, times, strict=True):
            time.sleep(0.1)  # Lets the other runtime's threads stop spinning.
            call()
            for _ in range(3):
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
    return [1000 * statistics.median(samples) for samples in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7, help="of timing")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.threads, arguments.rounds) < 1:
        parser.error("each number must be at least 1")

    for label, text in kiln.system_info().items():
        print(f"{label}: {text}")
    model = resnet50()
    session = kiln.onnx.InferenceSession(model, threads=arguments.threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    peer = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    feed = {"images": np.random.default_rng(1).standard_normal((arguments.batch, 3, 224, 224), np.float32)}
    [result], [expected] = session.run(None, feed), peer.run(None, feed)
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    print(f"\nResNet-50, f32, batch {arguments.batch}, {arguments.threads} thread(s)")
    print(f"Difference from ONNX Runtime: {error:.1e} in relative L2")
    if not error <= TOLERANCE:
        sys.exit(f"That is over the tolerance of {TOLERANCE}.")

    ours, theirs = median_milliseconds(
        [lambda: session.run(None, feed), lambda: peer.run(None, feed)], arguments.rounds
    )
    print(f"Kiln          {ours:7.1f} ms  ({theirs / ours:.2f}x ONNX Runtime's speed)")
    print(f"ONNX Runtime  {theirs:7.1f} ms")


if __name__ == "__main__":
    main()
