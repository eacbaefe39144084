"""Runs ONNX models. `InferenceSession` needs no other package; `backend` needs `onnx`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kiln import _core
from kiln.onnx._session import InferenceSession, ModelMetadata, NodeArg

__all__ = ["InferenceSession", "ModelMetadata", "NodeArg", "operators"]


def operators() -> list[str]:
    """The names of the ONNX operators that Kiln imports, sorted."""
    return _core.onnx_operators()


if TYPE_CHECKING:
    from kiln.onnx import backend as backend
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "backend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("kiln.onnx.backend")
