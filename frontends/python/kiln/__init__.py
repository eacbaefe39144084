"""Deep-learning kernels, generated at run time.

The operators take NumPy, PyTorch or any DLPack arrays, and return the same kind. `jit` fuses a function of them into
one program. `kiln.onnx` runs ONNX models.
"""

from typing import Any

from kiln import _core, _indexing  # noqa: F401
from kiln import onnx as onnx
from kiln._backward import *  # noqa: F403
from kiln._control import *  # noqa: F403
from kiln._core import DType as DType
from kiln._core import Tensor as Tensor
from kiln._decoding import *  # noqa: F403
from kiln._elementwise import *  # noqa: F403
from kiln._errors import Error as Error
from kiln._graph import Graph as Graph
from kiln._graph import compile as compile
from kiln._jit import Function as Function
from kiln._jit import jit as jit
from kiln._operators import *  # noqa: F403
from kiln._program import Port as Port
from kiln._program import Program as Program
from kiln._program import Step as Step
from kiln._quantization import *  # noqa: F403
from kiln._recurrent import *  # noqa: F403
from kiln._selection import *  # noqa: F403
from kiln._training import *  # noqa: F403
from kiln._values import Size as Size
from kiln._values import Value as Value

__version__ = _core.version

dynamic = _core.dynamic
"""In a graph's shapes, a size that is known only when the program runs."""

f32, f64, f16, bf16 = DType.f32, DType.f64, DType.f16, DType.bf16
s8, u8, s16, u16, s32, s64, boolean = DType.s8, DType.u8, DType.s16, DType.u16, DType.s32, DType.s64, DType.boolean
f8e4m3, f8e5m2, f4e2m1, s4, u4 = DType.f8e4m3, DType.f8e5m2, DType.f4e2m1, DType.s4, DType.u4


def system_info() -> dict[str, str]:
    """What Kiln found on this machine: what `kiln info` prints."""
    return dict(_core.system_info())


def devices() -> list[str]:
    """The CPU, and then each GPU or other OpenCL device that works here: ["cpu", "cuda", "opencl"]."""
    return _core.devices()


def to_device(array: Any, device: str) -> Tensor:
    """Copies any array to a device. Operators take the result, and return tensors that stay there too."""
    return _core.to_device(array, device)


def synchronize(device: str) -> None:
    """Waits for the work on the device's own queue, which is where work on a `kiln.Tensor` goes."""
    _core.synchronize(device)
