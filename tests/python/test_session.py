"""The Python face of ONNX import. What is imported is tested in test_onnx*.py."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import kiln

TEXT = """
<ir_version: 8, opset_import: ["" : 17], metadata_props: ["author": "none"]>
pair (float[batch, 2] x, int64[?] picks) => (float[batch, 2] negated, float[?, 2] picked) {
    negated = Neg(x)
    picked = Gather(x, picks)
}
"""
FEED = {"x": np.float32([[1, 2], [3, 4]]), "picks": np.int64([1])}


@pytest.fixture(scope="module")
def model():
    return onnx.parser.parse_model(TEXT)


@pytest.fixture(scope="module")
def session(model):
    return kiln.onnx.InferenceSession(model.SerializeToString(), device="cpu", threads=2)


def test_it_answers_as_onnxruntime_does(model, session):
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    for ours, theirs in zip(
        session.get_inputs() + session.get_outputs(), peer.get_inputs() + peer.get_outputs(), strict=True
    ):
        assert (ours.name, ours.shape, ours.type) == (theirs.name, theirs.shape, theirs.type)
    assert session.get_modelmeta().custom_metadata_map == peer.get_modelmeta().custom_metadata_map
    for names in (None, [], ["picked"], ["picked", "negated"]):
        for feed in (FEED, {"picks": [0, 0], "x": [[5, 6]]}):
            for ours, theirs in zip(session.run(names, feed), peer.run(names, feed), strict=True):
                assert_array_equal(ours, theirs, strict=True)


def test_paths(model, tmp_path):
    path = tmp_path / "modèle.onnx"
    onnx.save(model, path)
    for name in (path, str(path)):
        assert_array_equal(kiln.onnx.InferenceSession(name).run(["picked"], FEED)[0], [[3, 4]])


def test_explain_and_profile(session):
    assert [step.operators for step in session.explain(FEED)] == [step.operators for step in session.profile(FEED)]
    assert "neg" in str(session.explain(FEED))


def test_errors(model, session, tmp_path):
    for call, message in [
        (lambda: session.run(None, {"x": FEED["x"]}), r"missing inputs \['picks'\]"),
        (lambda: session.run(None, FEED | {"z": 1}), r"unknown inputs \['z'\]"),
        (lambda: session.run(["z"], FEED), r"unknown outputs \['z'\]"),
        (lambda: session.run(None, FEED | {"x": np.zeros((2, 2))}), "f64"),
        (lambda: kiln.onnx.InferenceSession(tmp_path / "absent.onnx"), "absent.onnx"),
        (lambda: kiln.onnx.InferenceSession(model), "a path or bytes, not ModelProto"),
        (lambda: kiln.onnx.InferenceSession(model.SerializeToString().replace(b"Neg", b"N\xffg")), "N"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            call()


def test_backend(model):
    backend = kiln.onnx.backend
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA") == ("cuda" in kiln.devices())
    assert backend.is_compatible(model)
    assert not backend.is_compatible(onnx.parser.parse_model(TEXT.replace("Neg", "elsewhere.Neg")))
    outputs = backend.prepare(model, threads=1).run(list(FEED.values()))
    assert outputs["picked"] is outputs[1] is outputs.picked
    assert_array_equal(backend.run_model(model, FEED)[0], -FEED["x"])
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_array_equal(backend.run_node(node, [FEED["x"], np.float32(2)])[0], [[1, 2], [2, 2]])
    assert "Clip" in kiln.onnx.operators()


def test_importing_kiln_imports_neither_onnx_nor_torch(output_of):
    script = "import sys, kiln; kiln.neg(memoryview(b'1')); print({'onnx', 'torch'} & set(sys.modules))"
    assert output_of(sys.executable, "-c", script) == "set()\n"
