"""ONNX's subgraphs and recurrent layers beside ONNX Runtime, in the forms that the node tests lack."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_models import floats, make_model, node, port, port_like

import kiln


def assert_agrees(nodes, outputs, feeds, constants):
    """Every size of every input is dynamic, and the feeds go through one session."""
    inputs = [
        port(name, [None] * x.ndim, port_like(name, x).type.tensor_type.elem_type) for name, x in feeds[0].items()
    ]
    model = make_model(nodes, inputs, [port(name) for name in outputs], constants).SerializeToString()
    own, peer = kiln.onnx.InferenceSession(model), onnxruntime.InferenceSession(model)
    for feed in feeds:
        for actual, expected in zip(own.run(None, feed), peer.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("RNN", {"activations": ["LeakyRelu", "ScaledTanh"], "activation_alpha": [0.1, 0.7], "activation_beta": [2.0]}),
        ("GRU", {"clip": 0.8}),
        ("GRU", {"linear_before_reset": 1, "activations": ["HardSigmoid", "Softsign", "Sigmoid", "Tanh"]}),
        ("LSTM", {"clip": 0.8}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_bidirectional_layers_with_lengths(operator, attributes):
    rows, is_lstm = 6 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator], operator == "LSTM"
    constants = {"w": floats(2, rows, 4) / 2, "r": floats(2, rows, 6) / 2, "b": floats(2, 2 * rows), "p": floats(2, 18)}
    inputs, outputs = ["x", "w", "r", "b", "lengths", "h", *["h", "p"] * is_lstm], ["y", "last", *["cell"] * is_lstm]
    layer = node(operator, inputs, outputs, hidden_size=6, direction="bidirectional", **attributes)
    feeds = [
        {"x": floats(steps, len(lengths), 4), "lengths": np.array(lengths, np.int32), "h": floats(2, len(lengths), 6)}
        for steps, lengths in [(5, [2, 5, 1]), (3, [3])]
    ]
    assert_agrees([layer], outputs, feeds, constants)


def graph_of(nodes, inputs, outputs):
    types = {"turn": TensorProto.INT64, "go": TensorProto.BOOL, "more": TensorProto.BOOL}
    ports = (
        [port(name, [] if name in types else None, types.get(name, 1)) for name in names] for names in (inputs, outputs)
    )
    return helper.make_graph(nodes, "body", *ports)


def test_a_branch_on_data_inside_a_loop_on_data():
    sides = {
        "then_branch": graph_of([node("MatMul", ["state", "w"], ["turned"])], [], ["turned"]),
        "else_branch": graph_of([node("Add", ["state", "x"], ["moved"])], [], ["moved"]),
    }
    body = [
        node("ReduceSum", ["state"], ["sum"], keepdims=0),
        node("Greater", ["sum", "zero"], ["is_positive"]),
        node("If", ["is_positive"], ["next"], **sides),
        node("ReduceL2", ["next"], ["norm"], keepdims=0),
        node("Less", ["norm", "limit"], ["more"]),
    ]
    body = graph_of(body, ["turn", "go", "state"], ["more", "next", "norm"])
    constants = {"w": floats(20, 20) / 3, "zero": np.float32(0), "limit": np.float32(40), "most": np.array(30)}
    loop = node("Loop", ["most", "yes", "x"], ["y", "norms"], body=body)
    feeds = [{"x": floats(rows, 20)} for rows in (1, 3, 200)]
    assert_agrees([loop], ["y", "norms"], feeds, {**constants, "yes": np.array(True)})


def test_scan_along_other_axes_and_backwards():
    body = [node("MatMul", ["state", "w"], ["turned"]), node("Sum", ["turned", "a", "b"], ["next"])]
    body = graph_of([*body, node("Neg", ["next"], ["out"])], ["state", "a", "b"], ["next", "out"])
    axes = {"scan_input_axes": [1, -2], "scan_input_directions": [1, 0], "scan_output_axes": [-1]}
    scan = node(
        "Scan", ["h", "x", "x"], ["last", "y"], body=body, num_scan_inputs=2, scan_output_directions=[1], **axes
    )
    feeds = [{"h": floats(rows, 20), "x": floats(rows, steps, 20)} for rows, steps in [(2, 5), (3, 1)]]
    assert_agrees([scan], ["last", "y"], feeds, {"w": floats(20, 20) / 4})


def test_sizes_follow_a_mask_through_several_segments():
    nodes = [
        node("Greater", ["x", "limit"], ["mask"]),
        node("NonZero", ["mask"], ["columns"]),
        node("Transpose", ["columns"], ["places"]),
        node("GatherND", ["x", "places"], ["picked"]),
        node("Shape", ["picked"], ["count"]),
        node("Div", ["count", "two"], ["half"]),
        node("TopK", ["picked", "half"], ["y", "order"]),
        node("ConstantOfShape", ["count"], ["zeros"]),
    ]
    feeds = [{"x": floats(4, 9)}, {"x": floats(4, 9) + 1}, {"x": floats(2, 2) - 9}]
    assert_agrees(nodes, ["y", "zeros"], feeds, {"limit": np.float32(0.5), "two": np.array(2)})
