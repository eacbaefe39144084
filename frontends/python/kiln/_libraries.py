"""The streams and allocators of libraries with arrays on CUDA devices. DLPack has no word for either."""

import math
import sys
from typing import Any

import numpy as np

from kiln._core import DType
from kiln._dtypes import NUMPY_NAMES

Dims = tuple[int, ...]


class PyTorch:
    def __init__(self, torch: Any) -> None:
        self.array_type = torch.Tensor
        self._empty = torch.empty_strided
        self._types = {dtype: getattr(torch, name, None) for dtype, name in NUMPY_NAMES.items()}
        # The private call, which torch.compile's own code makes, builds no Stream object.
        self.current_stream = getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
        )

    def empty(self, beside: Any, dtype: DType, shape: Dims, strides: Dims) -> tuple[Any, int]:
        tensor = self._empty(shape, strides, dtype=self._types[dtype], device=beside.device)
        return tensor, tensor.data_ptr()


class CuPy:
    def __init__(self, cupy: Any) -> None:
        self.array_type = cupy.ndarray
        self._cupy = cupy

    def current_stream(self, index: int) -> int:
        return self._cupy.cuda.get_current_stream(index).ptr

    def empty(self, beside: Any, dtype: DType, shape: Dims, strides: Dims) -> tuple[Any, int]:
        element = np.dtype(NUMPY_NAMES[dtype])
        with beside.device:
            memory = self._cupy.cuda.alloc(math.prod(shape) * element.itemsize)
            byte_strides = tuple(stride * element.itemsize for stride in strides)
            return self._cupy.ndarray(shape, element, memory, byte_strides), memory.ptr


_by_type: dict[type, PyTorch | CuPy | None] = {}


def library_of(array: object) -> PyTorch | CuPy | None:
    """None for any other library, whose arrays are used on the null stream."""
    kind = type(array)
    if kind not in _by_type:
        loaded = [make(sys.modules[name]) for name, make in (("torch", PyTorch), ("cupy", CuPy)) if name in sys.modules]
        _by_type[kind] = next((library for library in loaded if isinstance(array, library.array_type)), None)
    return _by_type[kind]
