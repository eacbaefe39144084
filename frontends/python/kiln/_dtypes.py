import numpy as np

from kiln._core import DType
from kiln._errors import Error

NUMPY_NAMES = {
    DType.f32: "float32",
    DType.f64: "float64",
    DType.f16: "float16",
    DType.bf16: "bfloat16",
    DType.s8: "int8",
    DType.u8: "uint8",
    DType.s16: "int16",
    DType.u16: "uint16",
    DType.s32: "int32",
    DType.s64: "int64",
    DType.boolean: "bool",
    DType.f8e4m3: "float8_e4m3fn",
    DType.f8e5m2: "float8_e5m2",
    DType.f4e2m1: "float4_e2m1fn",
    DType.s4: "int4",
    DType.u4: "uint4",
}
FLOATS = (DType.f32, DType.f64, DType.f16, DType.bf16)
_BY_NAME = {name: dtype for dtype, name in NUMPY_NAMES.items()} | dict(DType.__members__)


def to_dtype(dtype: object) -> DType:
    """Reads Kiln's, NumPy's or PyTorch's element type, or its name."""
    if isinstance(dtype, DType):
        return dtype
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise Error(f"no element type {dtype!r}; expected one of {', '.join(NUMPY_NAMES.values())}", "unsupported")
    return _BY_NAME[name]
