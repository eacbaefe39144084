"""How each ONNX runtime is opened, for cases and whole models alike. Imports are slow, so they wait until needed."""

from functools import cache
from typing import Any


def named_sizes(shapes: dict[str, list[Any]], inputs: dict[str, Any]) -> dict[str, int]:
    """What the names in a model's shapes stand for, with these inputs."""
    axes = (zip(shapes[name], array.shape, strict=True) for name, array in inputs.items())
    return {symbol: size for pairs in axes for symbol, size in pairs if isinstance(symbol, str)}


def open_kiln(model: str, threads: int) -> Any:
    import kiln.onnx

    return kiln.onnx.InferenceSession(model, threads=threads)


def open_onnxruntime(model: str | bytes, threads: int, settings: dict[str, str], sizes: dict[str, int]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


@cache
def openvino_core() -> Any:
    import openvino

    return openvino.Core()


def open_openvino(model: str | bytes, threads: int, shapes: dict[str, Any]) -> Any:
    network = openvino_core().read_model(model)
    if shapes:
        network.reshape(shapes)
    # By default it computes in bf16 where it can, and pins threads, which timing.py does for all.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return openvino_core().compile_model(network, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings})
