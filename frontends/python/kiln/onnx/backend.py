"""ONNX's standard Backend interface. Both this module and its `Backend` class have it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from kiln import _core
from kiln._errors import Error
from kiln._program import in_order
from kiln.onnx._session import InferenceSession


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._outputs = base.namedtupledict("Outputs", [port.name for port in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list of arrays, a dict of them, or the only one. The outputs are found by position or by name."""
        feed: Any = inputs if isinstance(inputs, list | tuple | Mapping) else [inputs]
        return self._outputs(*self.session.run(None, feed))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.lower().removesuffix(":0") in _core.devices()

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """False if Kiln lacks something that the model needs. A faulty model raises."""
        try:
            cls.prepare(model, device, **kwargs)
        except Error as error:
            if error.kind != "unsupported":
                raise
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Keywords are those of `InferenceSession`. ONNX's test runner adds its tolerances, which are ignored."""
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(InferenceSession(model.SerializeToString(), device.lower(), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at `opset_version` or else at the newest opset."""
        names = [name for name in node.input if name]
        given = in_order(inputs, names)
        if len(given) != len(names):
            raise Error(f"got {len(given)} inputs; expected {names}")
        feed = {name: np.asarray(array) for name, array in zip(names, given, strict=True)}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, ports, outputs), opset_imports=[opset])
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(feed)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
