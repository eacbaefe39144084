"""ONNX's own node tests: each passes, or is refused for a reason that is listed here."""

import re
import runpy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import TYPES, Array

import kiln
import kiln.onnx.backend

CASES = sorted((Path(onnx.__file__).parent / "backend/test/data/node").glob("test_*"))
REFUSED_FORMS = re.compile(
    r"training_dropout"
    r"|resize_.*(tf_crop|not_larger|not_smaller)|roialign_mode_max"
)


def operators_in(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g)


def is_claimed(case: Path, model: onnx.ModelProto) -> bool:
    operators = set(operators_in(model.graph))
    types = {port.type.tensor_type.elem_type for port in [*model.graph.input, *model.graph.output]}
    is_covered = operators <= set(kiln.onnx.operators()) and types <= set(TYPES)
    return is_covered and not REFUSED_FORMS.search(case.name)


def read_arrays(folder: Path, role: str) -> list[Array]:
    count = len(list(folder.glob(f"{role}_*.pb")))
    return [numpy_helper.to_array(onnx.load_tensor(folder / f"{role}_{i}.pb")) for i in range(count)]


def assert_agrees(actual: Array, expected: Array, absolute: float) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        # ONNX's own tolerances.
        relative = 2**-6 if expected.dtype.name == "bfloat16" else 1e-3
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=relative, atol=absolute)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_node(case: Path) -> None:
    model = onnx.load(case / "model.onnx")
    try:
        prepared = kiln.onnx.backend.prepare(model)
        for data in case.glob("test_data_set_*"):
            outputs = prepared.run(read_arrays(data, "input"))
            if "bernoulli" in case.name:  # Its expected output is one draw of NumPy's generator.
                assert set(outputs[0]) <= {0, 1}
                continue
            for actual, expected in zip(outputs, read_arrays(data, "output"), strict=True):
                # Where an inverse DFT is exactly 0, the expected output holds 2e-7 of rounding.
                assert_agrees(actual, expected, 3e-7 if "dft_inverse" in case.name else 1e-7)
    except kiln.Error as error:
        if error.kind != "unsupported" or is_claimed(case, model):
            raise


def test_enough_cases_must_pass() -> None:
    assert sum(is_claimed(case, onnx.load(case / "model.onnx")) for case in CASES) >= 1490


def test_manual_lists_every_operator(repository: Path) -> None:
    script = runpy.run_path(str(repository / "docs/list_operators.py"))
    assert script["MANUAL"].read_text() == script["updated_manual"](), "run ./dev docs"
