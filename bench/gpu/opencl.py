"""Times f32 matmul through OpenCL beside CLBlast, and beside cuBLAS on the same card. See docs/gpu-performance.md."""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

import kiln

CL_DEVICE_TYPE_GPU, CL_MEM_COPY_HOST_PTR, ROW_MAJOR, NOT_TRANSPOSED = 4, 32, 101, 111
Handle, Size = ctypes.c_void_p, ctypes.c_size_t


class ClBlast:
    """On the first GPU of the first platform, in a context of its own."""

    def __init__(self) -> None:
        self.cl, self.blas = ctypes.CDLL("libOpenCL.so.1"), ctypes.CDLL("libclblast.so.1")
        for maker in (self.cl.clCreateContext, self.cl.clCreateCommandQueue, self.cl.clCreateBuffer):
            maker.restype = Handle
        platform, device = Handle(), Handle()
        self.cl.clGetPlatformIDs(1, ctypes.byref(platform), None)
        self.cl.clGetDeviceIDs(platform, Size(CL_DEVICE_TYPE_GPU), 1, ctypes.byref(device), None)
        self.context = Handle(self.cl.clCreateContext(None, 1, ctypes.byref(device), None, None, None))
        self.queue = Handle(self.cl.clCreateCommandQueue(self.context, device, Size(0), None))

    def product(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Callable[[], None]:
        matrices = []
        for x in (a, b, c):
            buffer = self.cl.clCreateBuffer(
                self.context, Size(CL_MEM_COPY_HOST_PTR), Size(x.nbytes), Handle(x.ctypes.data), None
            )
            matrices.append((Handle(buffer), Size(0), Size(x.shape[1])))
        arguments = (ROW_MAJOR, NOT_TRANSPOSED, NOT_TRANSPOSED, *map(Size, (*c.shape, len(b))), ctypes.c_float(1))
        arguments += (*matrices[0], *matrices[1], ctypes.c_float(0), *matrices[2], ctypes.byref(self.queue), None)

        def call() -> None:
            if status := self.blas.CLBlastSgemm(*arguments):
                sys.exit(f"CLBlast failed with status {status}")

        return call

    def finish(self) -> None:
        self.cl.clFinish(self.queue)


def microseconds(call: Callable[[], object], finish: Callable[[], None], calls: int = 10) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        call()
    finish()
    return (time.perf_counter() - began) * 1e6 / calls


def measure(peer: ClBlast, m: int, n: int, k: int, tune: bool) -> str:
    random = np.random.default_rng(0)
    a, b, c = (random.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
    on_opencl, on_cuda = [kiln.to_device(x, "opencl") for x in (a, b, c)], [torch.from_numpy(x).cuda() for x in (a, b)]
    product = kiln.jit(lambda x, y: x @ y, tune=tune)
    entries = [
        (lambda: product(*on_opencl[:2], out=on_opencl[2]), lambda: kiln.synchronize("opencl")),
        (peer.product(a, b, c), peer.finish),
        (lambda: on_cuda[0] @ on_cuda[1], torch.cuda.synchronize),
    ]
    rounds = [[microseconds(*entry) for entry in entries] for _ in range(6)]
    ours, clblast, cublas = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
    reference = (on_cuda[0].double() @ on_cuda[1].double()).cpu().numpy()
    if not np.linalg.norm(on_opencl[2].numpy() - reference) < 2e-6 * np.linalg.norm(reference):
        sys.exit(f"Kiln's product of {m}x{n}x{k} is wrong")
    return f"| {m}x{n}x{k} | {ours:.0f} | {clblast:.0f} | {cublas:.0f} | {clblast / ours:.2f} | {cublas / ours:.2f} |"


def main() -> None:
    peer = ClBlast()
    print(f"{torch.cuda.get_device_name()}\n")
    print("| f32 matmul | Kiln, µs | CLBlast | cuBLAS | Over CLBlast | Over cuBLAS |\n" + "|---" * 6 + "|")
    for sizes in ((4096, 4096, 4096), (3000, 5000, 2000), (1024, 3072, 768)):
        print(measure(peer, *sizes, "--tune" in sys.argv), flush=True)


if __name__ == "__main__":
    main()
