"""Every way in which each library can run a case. The fastest right one stands for the library."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import kiln_bench
import numpy as np

from . import runtimes
from .cases import BINARY, Case
from .timing import Entry
from .workload import Operands, Workload

TITLES = {
    "kiln": "Kiln",
    "onednn": "oneDNN",
    "onnxruntime": "ORT",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "torch.compile": "torch.compile",
    "libxsmm": "libxsmm",
}


def kiln(workload: Workload, layout: str, threads: int) -> Iterator[Entry]:
    yield Entry("kiln", kiln_bench.kiln(workload.problem(layout, threads)), layout)


def onednn(workload: Workload, layout: str, threads: int) -> Iterator[Entry]:
    """Strategies that leave the tensors in oneDNN's own layout, outside the timing, are marked "own".

    plain: on the tensors as they are. blocked: in the layouts that oneDNN prefers. reorder: the same, with the reorders
    timed. sum: blocked, adding to the residual in place. split: plain, with a primitive for each post-op.
    inner_product, pool, graph: other primitives for the same job.
    """
    case = workload.case
    if case.op == "attention" and case.is_gradient:  # It has no primitive for this.
        return
    strategies = ["plain"]
    if case.image:
        strategies += ["reorder"] if "memory" not in case.flags else []
        strategies += ["blocked"] if layout == "channels-last" else []
    if case.op in ("conv", "matmul") and "add" in case.epilogue and (layout == "channels-last" or not case.image):
        strategies.append("sum")
    if len(case.epilogue) > (case.op == "map") and case.op != "conv":
        strategies.append("split")
    if case.op == "matmul" and "variable" not in case.flags and len(case.shapes["x"]) == 2:
        strategies.append("inner_product")
    if case.op == "mean" and case.image and case.sizes["axes"] == tuple(range(2, len(case.shapes["x"]))):
        strategies.append("pool")
    if case.op == "attention":
        strategies.append("graph")
    for strategy in strategies:
        if runner := kiln_bench.onednn(workload.problem(layout, threads), strategy):
            yield Entry("onednn", runner, layout, strategy, own_layout=strategy in ("blocked", "sum"))


def libxsmm(workload: Workload, layout: str, threads: int) -> Iterator[Entry]:
    case = workload.case
    small = len(case.shapes["x"]) == 3 and max(*case.shapes["x"][1:], case.size("n")) <= 64
    if case.op == "matmul" and small and case.flags - {"memory"} == {"variable"} and not case.epilogue:
        yield Entry("libxsmm", kiln_bench.libxsmm(workload.problem(layout, threads)), layout)


def onnx_entries(
    library: str, workload: Workload, layout: str, load: Callable[[bytes], Any], bind: Any
) -> Iterator[Entry]:
    from .onnx_case import to_onnx

    if workload.case.is_gradient:
        return
    for strategy in ("", "spelled out") if workload.case.op == "attention" else ("",):
        model, loaded, calls = to_onnx(workload, layout, bool(strategy)), None, []
        for copy in workload.copies(layout):
            loaded = load(model) if loaded is None or workload.rotates_weights else loaded
            dense = {
                k: v.transpose(workload.order(k, layout)) for k, v in copy.items() if k not in workload.case.constants
            }
            calls.append(bind(loaded, dense.pop("y"), dense))
        yield Entry(library, kiln_bench.Runner(calls), layout, strategy)


def onnxruntime(workload: Workload, layout: str, threads: int) -> Iterator[Entry]:
    def bind(session: Any, output: np.ndarray, inputs: Operands) -> Callable[[], Any]:
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        binding.bind_output(session.get_outputs()[0].name, "cpu", 0, np.float32, output.shape, output.ctypes.data)
        return partial(session.run_with_iobinding, binding)

    # Each session has its own threads, so where sessions take turns they must not spin at all between runs.
    spin = {"force_spinning_stop": "1"} if workload.rotates_weights else {"intra_op.spin_duration_us": "1000"}
    settings = {f"session.{key}": value for key, value in spin.items()}
    load = partial(runtimes.open_onnxruntime, threads=threads, settings=settings, sizes={})
    return onnx_entries("onnxruntime", workload, layout, load, bind)


def openvino(workload: Workload, layout: str, threads: int) -> Iterator[Entry]:
    from openvino import InferRequest, Tensor

    def bind(compiled: Any, output: np.ndarray, inputs: Operands) -> Callable[[], Any]:
        request = compiled.create_infer_request()
        for name, array in inputs.items():
            request.set_tensor(name, Tensor(array, shared_memory=True))
        request.set_output_tensor(Tensor(output, shared_memory=True))
        # The Python subclass would add tens of microseconds.
        return partial(super(InferRequest, request).infer, {}, share_outputs=True, decode_strings=False)

    return onnx_entries("openvino", workload, layout, partial(runtimes.open_openvino, threads=threads, shapes={}), bind)


def torch_gradient(case: Case, given: dict[str, Any]) -> Callable[[], Any]:
    """The operator that autograd calls."""
    import torch

    aten, get, dy, by_w = torch.ops.aten, case.parameters, given["dy"], "by_w" in case.flags
    x, w = (given.get(name, given["y"]) for name in "xw")
    if case.op == "conv":
        w = w.contiguous(memory_format=torch.channels_last) if dy.ndim == 4 and not dy.is_contiguous() else w
        window = get["s"], get["p"], get["d"], False, [0] * (dy.ndim - 2), get["groups"][0]
        operator = partial(aten.convolution_backward, dy, x, w, None, *window, [not by_w, by_w, False])
    elif case.op == "attention":
        operands = (given[name] for name in ("dy", "x", "k", "v", "output", "log_sum_exp"))
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        operator = partial(backward, *operands, 0.0, "causal" in case.flags, attn_mask=given.get("mask"))
    else:
        scale, statistics, every = given["scale"], (given["mean"], (given["variance"] + 1e-5).rsqrt()), [True] * 3
        if case.image:
            operator = partial(aten.native_batch_norm_backward, dy, x, scale, None, None, *statistics, True, 0, every)
        else:
            operator = partial(aten.native_layer_norm_backward, dy, x, x.shape[-1:], *statistics, scale, scale, every)

    def run() -> None:
        given["result"] = None
        given["result"] = operator()[by_w]

    return run


def torch_function(case: Case, given: dict[str, Any]) -> Callable[[], Any]:
    import torch
    from torch.nn import functional

    get, x, w, bias = case.parameters, given["x"], given.get("w"), given.get("bias")
    affine = given.get("scale"), given.get("shift")
    spatial: Any = getattr(functional, f"{case.op.replace('average', 'avg')}{x.ndim - 2}d", None)
    if case.op == "matmul" and "variable" not in case.flags and x.ndim == 2:
        w = given["w"].T.contiguous().T  # As torch.nn.Linear keeps it.
    elif case.op == "conv" and x.ndim == 4 and not x.is_contiguous():
        w = given["w"].contiguous(memory_format=torch.channels_last)
    linear = ("linear", "bilinear", "trilinear")[x.ndim - 3] if "linear" in case.flags else "nearest"
    operators: dict[str, Any] = {
        "map": lambda: x,
        "conv": lambda: spatial(x, w, bias, get["s"], get["p"], get["d"], get["groups"][0]),
        "conv_transpose": lambda: spatial(x, w, bias, get["s"], get["p"]),
        "matmul": lambda: x @ w if bias is None else torch.addmm(bias, x, w) if x.ndim == 2 else (x @ w).add_(bias),
        "attention": lambda: functional.scaled_dot_product_attention(
            x, given["k"], given["v"], given.get("mask"), is_causal="causal" in case.flags, enable_gqa="kv" in get
        ),
        "softmax": lambda: x.softmax(get["axis"][0]),
        "layer_norm": lambda: functional.layer_norm(x, x.shape[-1:], *affine),
        "rms_norm": lambda: functional.rms_norm(x, x.shape[-1:], affine[0], 1e-5),
        "group_norm": lambda: functional.group_norm(x, get["groups"][0], *affine),
        "batch_norm": lambda: functional.batch_norm(x, None, None, *affine, training=True),
        "transpose": lambda: given["y"].copy_(x.permute(get["order"])),
        "max_pool": lambda: spatial(x, get["k"], get["s"], get["p"]),
        "average_pool": lambda: spatial(x, get["k"], get["s"], get["p"]),
        "sum": lambda: x.sum(get["axes"], keepdim=True),
        "mean": lambda: x.mean(get["axes"], keepdim=True),
        "resize": lambda: functional.interpolate(x, scale_factor=case.size("scale"), mode=linear),
    }
    operator, steps = operators[case.op], []
    for i, name in enumerate(case.epilogue):
        # In place, but for the first step of a map, which would overwrite the input.
        suffix = "_" if i or case.op != "map" else ""
        function = getattr(torch.ops.aten, {"gelu_tanh": "gelu", "hard_swish": "hardswish"}.get(name, name) + suffix)
        options = (
            {"other": given["other"]} if name in BINARY else {"approximate": "tanh"} if name == "gelu_tanh" else {}
        )
        steps.append(partial(function, **options))

    def run() -> None:
        given["result"] = None  # Freed first, so that the allocator can hand this copy the same memory again.
        result = operator()
        for step in steps:
            result = step(result)
        given["result"] = result

    return run


def torch(workload: Workload, layout: str, threads: int) -> Iterator[Entry]:
    import torch

    torch.set_num_threads(threads)
    copies = [{k: torch.from_numpy(v) for k, v in copy.items()} for copy in workload.copies(layout)]
    calls = [(torch_gradient if workload.case.is_gradient else torch_function)(workload.case, copy) for copy in copies]

    def deliver(index: int) -> None:
        calls[index]()
        copies[index]["y"].copy_(copies[index]["result"])

    yield Entry("torch", kiln_bench.Runner(calls, deliver), layout)


CONTESTANTS = {function.__name__: function for function in (kiln, onednn, onnxruntime, openvino, torch, libxsmm)}
