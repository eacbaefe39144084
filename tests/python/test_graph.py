import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kiln


@pytest.fixture
def weights(normal):
    return normal(4, 3)


@pytest.fixture
def program(weights):
    graph = kiln.Graph()
    x = graph.input("x", kiln.f32, [kiln.dynamic, 4])
    bias = graph.input("bias", np.float32, [3])
    graph.set_label("dense layer")
    graph.output(kiln.relu(x @ graph.constant(weights) + bias) * graph.scalar(2), "y")
    return kiln.compile(graph, threads=1)


def test_ports(program):
    assert program.inputs == (kiln.Port("x", kiln.f32, (kiln.dynamic, 4)), kiln.Port("bias", kiln.f32, (3,)))
    assert program.outputs == (kiln.Port("y", kiln.f32, (kiln.dynamic, 3)),)


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_run(program, weights, normal, rows):
    x, bias = normal(rows, 4), normal(3)
    [result] = program.run([x, bias])
    assert_allclose(result, np.maximum(x @ weights + bias, 0) * 2, atol=1e-5)
    out = np.full_like(result, np.nan)
    assert program.run({"bias": bias, "x": x}, out=[out])[0] is out
    assert_array_equal(out, result)


def test_explain_and_profile(program, normal):
    inputs = [normal(64, 4), normal(3)]
    [planned], [timed] = program.explain(inputs), program.profile(inputs)
    assert planned.label == timed.label == "dense layer"
    assert planned.flops >= 2 * 64 * 4 * 3
    assert planned.seconds == 0 < timed.seconds


def test_bad_inputs(program, normal):
    x, bias = normal(2, 4), normal(3)
    for inputs, message in [
        ([x], "2"),
        ([x.T, bias], r"\[4, 2\]"),
        ([x.astype(np.float64), bias], "f64"),
        ([x, None], "expected an array"),
        ({"x": x, "b": bias}, r"missing inputs \['bias'\] and unknown inputs \['b'\]"),
        (x, "a list, a tuple or a dict"),
    ]:
        with pytest.raises(kiln.Error, match=message) as caught:
            program.run(inputs)
        assert caught.value.kind == "invalid"


def test_devices():
    graph = kiln.Graph()
    graph.output(-graph.input("x", "float32", [None]))
    with pytest.raises(kiln.Error, match="abacus"):
        kiln.compile(graph, "abacus")
    assert_array_equal(kiln.compile(graph, "cpu:0").run([np.float32([1])])[0], [-1])


def test_version_and_system_info(command, output_of):
    printed = output_of(command, "info")
    assert kiln.__version__ in printed
    assert kiln.system_info()
    assert all(label in printed for label in kiln.system_info())
