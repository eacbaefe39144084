"""What the node tests leave out: dynamic sizes, older opsets, functions, branches and specialization."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import AttributeProto, TensorProto, helper
from onnx_models import Array, floats, make_branch, make_function, make_model, node, port, port_like

import kiln
from kiln.onnx import InferenceSession


def open_model(model: onnx.ModelProto) -> InferenceSession:
    return InferenceSession(model.SerializeToString())


def run(model: onnx.ModelProto, **feed: Array) -> Array:
    return open_model(model).run(None, feed)[0]


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


BOXES = np.float32([[0, 1, 5.5, 7], [-3, 2, 4, 12], [6.2, 3, 6.7, 3.1]])
# Operator, opset, the first input's shape, the other inputs (constants), attributes.
FORMS: list[tuple[str, int, tuple[int, ...], list[Array | None], dict[str, Any]]] = [
    ("Softmax", 11, (2, 3, 4), [], {}),
    ("LogSoftmax", 9, (2, 3, 4), [], {"axis": 0}),
    ("Hardmax", 11, (2, 3, 4), [], {"axis": 1}),
    ("Clip", 9, (3, 4), [], {"min": -0.5, "max": 0.25}),
    ("Slice", 9, (5, 6), [], {"starts": [1, -4], "ends": [100, -1]}),
    ("Slice", 13, (5, 6), [ints(-1), ints(-100), ints(1), ints(-2)], {}),
    ("Pad", 9, (2, 3), [], {"pads": [1, 0, 0, 2], "value": 1.5}),
    ("Pad", 19, (2, 5, 4), [ints(-1, 2), None, ints(-2)], {}),
    ("Squeeze", 11, (2, 1, 3), [], {"axes": [-2]}),
    ("Squeeze", 13, (1, 3, 1), [], {}),
    ("Unsqueeze", 11, (2, 3), [], {"axes": [3, 0]}),
    ("Split", 11, (2, 6), [], {"axis": 1, "split": [6]}),
    ("ReduceMean", 13, (2, 3, 4), [], {"axes": [0, -1], "keepdims": 0}),
    ("ReduceLogSumExp", 18, (2, 3, 4), [ints(1)], {"keepdims": 0}),
    ("Upsample", 9, (1, 2, 3, 4), [np.float32([1, 1, 2, 3])], {}),
    ("Resize", 10, (1, 2, 3, 4), [np.float32([1, 1, 2, 2])], {"mode": "linear"}),
    ("Resize", 11, (1, 2, 3, 4), [np.float32([]), np.float32([]), ints(1, 2, 5, 7)], {"mode": "linear"}),
    ("Resize", 19, (1, 2, 9, 7), [None, None, ints(1, 2, 5, 17)], {"mode": "cubic"}),
    ("GridSample", 16, (2, 3, 5, 4), [floats(2, 6, 7, 2)], {"mode": "bilinear", "padding_mode": "reflection"}),
    (
        "RoiAlign",
        10,
        (2, 3, 9, 8),
        [BOXES, ints(1, 0, 1)],
        {"output_height": 2, "output_width": 3, "sampling_ratio": 2},
    ),
    ("RoiAlign", 16, (2, 3, 9, 8), [BOXES, ints(1, 0, 1)], {"output_height": 3, "spatial_scale": 0.9}),
    ("DFT", 20, (2, 12, 3, 2), [np.array(15), np.array(1)], {"inverse": 1}),
    ("STFT", 17, (2, 50, 1), [np.array(4), floats(16)], {}),
    ("Flatten", 21, (2, 3, 4), [], {"axis": 3}),
    ("Tile", 13, (2, 3, 4), [ints(2, 1, 3)], {}),
    ("Trilu", 14, (2, 4, 5), [np.array(-1)], {}),
    ("DepthToSpace", 13, (2, 8, 3, 5), [], {"blocksize": 2, "mode": "CRD"}),
    ("SpaceToDepth", 13, (2, 3, 4, 6), [], {"blocksize": 2}),
    ("CumSum", 14, (3, 5), [np.array(1)], {"exclusive": 1, "reverse": 1}),
    ("GlobalLpPool", 21, (2, 3, 4, 5), [], {"p": 3}),
    ("Gemm", 11, (4, 3), [floats(5, 4), floats(5)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Conv", 11, (2, 4, 7, 6), [floats(6, 2, 3, 2)], {"group": 2, "auto_pad": "SAME_UPPER", "strides": [2, 1]}),
    ("ConvTranspose", 11, (1, 2, 4, 5), [floats(2, 3, 3, 4)], {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
    ("ConvTranspose", 11, (1, 2, 4, 5), [floats(2, 3, 3, 3)], {"output_shape": [8, 10], "strides": [2, 2]}),
    ("Attention", 23, (2, 5, 16), [floats(2, 7, 8), floats(2, 7, 8)], {"q_num_heads": 4, "kv_num_heads": 2}),
]


@pytest.mark.parametrize("sizes", ["static", "dynamic", "undeclared"])
@pytest.mark.parametrize(("operator", "opset", "shape", "others", "attributes"), FORMS, ids=[f[0] for f in FORMS])
def test_form_agrees_with_onnxruntime(
    operator: str, opset: int, shape: tuple[int, ...], others: list[Array | None], attributes: Any, sizes: str
) -> None:
    names = ["" if array is None else f"c{i}" for i, array in enumerate(others)]
    constants = {name: array for name, array in zip(names, others, strict=True) if array is not None}
    declared = {"static": shape, "dynamic": [None] * len(shape), "undeclared": None}[sizes]
    nodes = [node(operator, ["x", *names], ["y"], **attributes)]
    model = make_model(nodes, [port("x", declared)], constants=constants, opset=opset)
    x = floats(*shape)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(run(model, x=x), expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqnc, bnchw -> bqnhw", [(2, 3, 4, 5), (2, 4, 5, 2, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("ijk,jl->i", [(2, 3, 4), (3, 5)]),
        ("i,i", [(7,), (7,)]),
        ("i,j", [(3,), (4,)]),
        ("iji->j", [(3, 4, 3)]),
        ("bA", [(2, 3)]),
    ],
)
def test_einsum(equation: str, shapes: list[tuple[int, ...]]) -> None:
    feed = {f"x{i}": floats(*shape) for i, shape in enumerate(shapes)}
    inputs = [port(name, [None] * array.ndim) for name, array in feed.items()]
    actual = run(make_model([node("Einsum", list(feed), ["y"], equation=equation)], inputs), **feed)
    np.testing.assert_allclose(actual, np.einsum(equation, *feed.values()), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("equation", ["", "i", "ijk", "ij,j", "ij->k", "ij->ii", "i1", "i.j", "......", "ij->i->j"])
def test_malformed_einsum(equation: str) -> None:
    with pytest.raises(kiln.Error, match="equation"):
        open_model(make_model([node("Einsum", ["x"], ["y"], equation=equation)], [port("x", [2, 3])]))


def test_group_norm_had_a_scale_for_each_group() -> None:
    x, scale, shift = floats(2, 6, 5), np.float32([2, 3]), np.float32([-1, 1])
    nodes = [node("GroupNormalization", ["x", "scale", "shift"], ["y"], num_groups=2)]
    model = make_model(nodes, [port_like("x", x)], constants={"scale": scale, "shift": shift}, opset=18)
    groups = x.reshape(2, 2, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(run(model, x=x), (normal * scale[:, None] + shift[:, None]).reshape(x.shape), atol=1e-5)


def test_initializer_that_is_also_an_input() -> None:
    model = make_model([node("Add", ["x", "w"], ["y"])], [port("w", [3]), port("x", [3])], constants={"w": floats(3)})
    assert [item.name for item in open_model(model).get_inputs()] == ["x"]
    np.testing.assert_array_equal(run(model, x=floats(3)), 2 * floats(3))


def test_outputs_that_are_inputs_constants_or_repeated() -> None:
    model = make_model([], [port("x", [3])], [port("x"), port("w"), port("x")], {"w": floats(2)})
    outputs = open_model(model).run(None, {"x": floats(3)})
    for actual, expected in zip(outputs, [floats(3), floats(2), floats(3)], strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_nodes_out_of_order() -> None:
    model = make_model([node("Neg", ["h"], ["y"]), node("Abs", ["x"], ["h"])], [port("x", [5])])
    np.testing.assert_array_equal(run(model, x=floats(5)), -abs(floats(5)))


def test_functions_pass_attributes_and_have_defaults() -> None:
    def referring(inner: onnx.NodeProto, name: str, outer: str) -> onnx.NodeProto:
        inner.attribute.append(AttributeProto(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT))
        return inner

    default = helper.make_attribute("slope", 0.5)
    leak = make_function(
        "Leak", [referring(node("LeakyRelu", ["a"], ["b"]), "alpha", "slope")], attribute_protos=[default]
    )
    wrap = make_function(
        "Wrap", [referring(node("Leak", ["a"], ["b"], domain="local"), "slope", "k")], attributes=["k"]
    )
    nodes = [node("Wrap", ["x"], ["a"], domain="local", k=0.25), node("Wrap", ["a"], ["y"], domain="local")]
    model = make_model(nodes, [port("x", [2])], functions=[wrap, leak])
    np.testing.assert_array_equal(run(model, x=np.float32([-8, 3])), [-1, 3])


def choose(condition: str) -> onnx.NodeProto:
    then, otherwise = make_branch(node("Neg", ["x"], ["t"])), make_branch(node("Add", ["x", "x"], ["e"]))
    return node("If", [condition], ["y"], then_branch=then, else_branch=otherwise)


def test_branch_on_an_input() -> None:
    session = open_model(make_model([choose("c")], [port("x", ["n"]), port("c", [1], TensorProto.BOOL)]))
    for condition, size in [(True, 3), (False, 3), (True, 5), (False, 1)]:
        (y,) = session.run(None, {"x": floats(size), "c": np.array([condition])})
        np.testing.assert_array_equal(y, floats(size) * (-1 if condition else 2))


def test_branch_on_a_size() -> None:
    nodes = [node("Size", ["x"], ["size"]), node("Equal", ["size", "three"], ["c"]), choose("c")]
    session = open_model(make_model(nodes, [port("x", ["n"])], constants={"three": np.array(3)}))
    for size in [3, 4, 3, 100]:
        np.testing.assert_array_equal(
            session.run(None, {"x": floats(size)})[0], floats(size) * (-1 if size == 3 else 2)
        )


def test_branch_on_data() -> None:
    nodes = [node("ReduceSum", ["x"], ["sum"]), node("IsNaN", ["sum"], ["c"]), choose("c")]
    session = open_model(make_model(nodes, [port("x", [2, 3])]))
    x = floats(2, 3)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x)
    x[1, 1] = np.nan
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)


def test_more_specializations_than_are_kept_from_several_threads() -> None:
    x = floats(2, 3, 4, 5)
    inputs = [port_like("x", x), port("axes", ["count"], TensorProto.INT64)]
    session = open_model(make_model([node("ReduceMax", ["x", "axes"], ["y"])], inputs))
    choices = [(a, b) for a in range(-4, 4) for b in range(-4, 4) if (a - b) % 4] * 2
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda axes: session.run(None, {"x": x, "axes": ints(*axes)})[0], choices)
    for axes, actual in zip(choices, results, strict=True):
        np.testing.assert_array_equal(actual, x.max(axes, keepdims=True))
    with pytest.raises(kiln.Error, match=r'"axes" is s64 \[1, 1\]; expected s64 \[\?\]'):
        session.run(None, {"x": x, "axes": ints(0)[None]})


def test_random_operators_have_their_distributions() -> None:
    nodes = [
        node("RandomNormalLike", ["x"], ["normal"], mean=2.0, scale=3.0),
        node("RandomNormal", [], ["other"], shape=[200, 500]),
        node("RandomUniformLike", ["x"], ["uniform"], low=-1.0, high=5.0, seed=4.0),
        node("RandomUniform", [], ["same"], shape=[200, 500], low=-1.0, high=5.0, seed=4.0),
        node("Bernoulli", ["x"], ["coin"]),
        node("Multinomial", ["logits"], ["classes"], sample_size=100_000),
    ]
    outputs = [port(each.output[0], dtype=TensorProto.UNDEFINED) for each in nodes]
    model = make_model(nodes, [port("x", [None, None])], outputs, {"logits": np.log(np.float32([[1, 6, 3]]))})
    normal, other, uniform, same, coin, classes = open_model(model).run(None, {"x": np.full((200, 500), 0.3, "f4")})
    np.testing.assert_allclose(np.quantile(normal, [0.02275, 0.15866, 0.5, 0.84134]), [-4, -1, 2, 5], atol=0.1)
    assert abs(np.corrcoef(normal.flat, other.flat)[0, 1]) < 0.02
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [-1, 0.5, 5], atol=0.05)
    np.testing.assert_array_equal(uniform, same)
    np.testing.assert_allclose([coin.mean(), *np.bincount(classes[0]) / 100_000], [0.3, 0.1, 0.6, 0.3], atol=0.01)
