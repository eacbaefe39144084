"""How tensors are stored, external data, and files that are damaged or that ask for too much."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import TYPES, Array, floats, make_branch, make_function, make_model, node, port

import kiln
from kiln.onnx import InferenceSession

X = [port("x", [3])]


def error_from(source: onnx.ModelProto | bytes | Path, kind: str = "invalid") -> str:
    with pytest.raises(kiln.Error) as caught:
        InferenceSession(source.SerializeToString() if isinstance(source, onnx.ModelProto) else source)
    assert caught.value.kind == kind
    return str(caught.value)


def holding(tensor: TensorProto) -> onnx.ModelProto:
    return make_model([node("Identity", ["w"], ["y"])], [], [port("y", None, tensor.data_type)], {"w": tensor})


def only_output(source: bytes | Path) -> Array:
    return InferenceSession(source).run(None, {})[0]


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited field, for what protobuf's own writer won't produce."""
    encoded, length = bytearray([number << 3 | 2]), len(payload)
    while length >= 128:
        encoded.append(length & 127 | 128)
        length >>= 7
    return bytes([*encoded, length]) + payload


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("code", TYPES, ids=TensorProto.DataType.Name)
def test_storage(code: int, raw: bool, tmp_path: Path) -> None:
    array = np.array([[-3, 0, 1], [100, -128, 7], [2, 5, 6]]).astype(helper.tensor_dtype_to_np_dtype(code))
    tensor = helper.make_tensor(
        "w", code, array.shape, numpy_helper.from_array(array).raw_data if raw else array.flatten(), raw
    )
    onnx.save(holding(tensor), tmp_path / "model.onnx")
    np.testing.assert_array_equal(only_output(tmp_path / "model.onnx"), array, strict=True)


def test_lists_that_are_not_packed() -> None:
    one_by_one = b"".join(bytes([4 << 3 | 5]) + number.tobytes() for number in floats(3))
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3]).SerializeToString() + one_by_one
    model = make_model([node("Identity", ["w"], ["y"])])
    graph = model.graph.SerializeToString() + field(5, tensor)
    model.ClearField("graph")
    np.testing.assert_array_equal(only_output(model.SerializeToString() + field(7, graph)), floats(3))


def external(location: str, **entries: Any) -> onnx.ModelProto:
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return holding(tensor)


def write(path: Path, contents: onnx.ModelProto | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.SerializeToString())
    return path


@pytest.mark.parametrize("one_file", [False, True])
def test_external_data_as_onnx_saves_it(one_file: bool, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    constants = {"a": floats(1500, 1001), "b": floats(1001)}
    model = make_model([node("Add", ["a", "b"], ["y"])], constants=constants)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=one_file)
    monkeypatch.chdir(tmp_path)
    session = InferenceSession("model.onnx")
    for file in tmp_path.iterdir():
        file.write_bytes(b"")  # A model never reads its files again.
    np.testing.assert_array_equal(session.run(None, {})[0], constants["a"] + constants["b"])


def test_external_data_in_a_subfolder_at_an_odd_offset(tmp_path: Path) -> None:
    write(tmp_path / "data/w", b"x" + floats(3).tobytes() + b"more")
    np.testing.assert_array_equal(only_output(write(tmp_path / "m.onnx", external("./data/w", offset=1))), floats(3))


def test_external_data_in_a_download_cache(tmp_path: Path) -> None:
    write(tmp_path / "blobs/1", external("model.data"))
    write(tmp_path / "blobs/2", floats(3).tobytes())
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1")
    (snapshot / "model.data").symlink_to("../../blobs/2")
    np.testing.assert_array_equal(only_output(snapshot / "model.onnx"), floats(3))


@pytest.mark.parametrize("location", ["../model2/w", "a/../../model2/w", "{root}/model2/w", "link", "folder/w"])
def test_external_data_outside_the_folder(location: str, tmp_path: Path) -> None:
    outside = write(tmp_path / "model2/w", floats(3).tobytes())
    path = write(tmp_path / "model/m.onnx", external(location.format(root=tmp_path)))
    (tmp_path / "model/link").symlink_to(outside)
    (tmp_path / "model/folder").symlink_to(outside.parent)
    assert "outside the model's folder" in error_from(path)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (external("absent"), "No such file"),
        (external(""), "not a file name"),
        (external("pipe"), "not a regular file"),
        (external("w", offset=4), "truncated at 12 bytes"),
        (external("w", offset=2**64 - 1), "truncated at 12 bytes"),
        (external("w", offset=-1), "expected a number"),
        (external("w", length=8), "holds 8 bytes"),
    ],
)
def test_faulty_external_data(model: onnx.ModelProto, cause: str, tmp_path: Path) -> None:
    write(tmp_path / "w", floats(3).tobytes())
    os.mkfifo(tmp_path / "pipe")
    assert cause in error_from(write(tmp_path / "m.onnx", model))


def tensor_of(dims: list[int], **data: Any) -> onnx.ModelProto:
    return holding(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, **data))


def calling(*functions: onnx.FunctionProto) -> onnx.ModelProto:
    return make_model([node(functions[-1].name, ["x"], ["y"], domain="local")], X, functions=functions)


CYCLE = [node("Abs", ["a"], ["y"]), node("Neg", ["b"], ["a"], name="ring"), node("Neg", ["a"], ["b"], name="ring")]
INVALID = {
    "it is empty": b"",
    "not an ONNX model": b"<!DOCTYPE html><html>Not found</html>",
    "zip archive": b"PK\x03\x04" + bytes(100),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "holds no graph": numpy_helper.from_array(floats(3)).SerializeToString(),
    'cycle through "Neg" node "ring"': make_model(CYCLE),
    'uses "ghost", which is not defined': make_model([node("Add", ["x", "ghost"], ["y"])], X),
    'an output uses "y"': make_model([], X),
    '"y" is defined twice': make_model([node("Abs", ["x"], ["y"]), node("Neg", ["x"], ["y"])], X),
    'function "F" calls itself': calling(make_function("F", [node("F", ["a"], ["b"], domain="local")])),
    'tensor "w": it holds 8 bytes, but f32 [3] takes 12': tensor_of([3], raw_data=bytes(8)),
    "it holds 4 bytes, but f32 [1099511627776]": tensor_of([2**40], float_data=[1]),
    "[4294967296, 4294967296] has too many elements": tensor_of([2**32, 2**32]),
    "[4611686018427387904] has too many elements": tensor_of([2**62]),
    "negative": tensor_of([-2]),
    "load the model from a path": external("w"),
    '"Conv" node "stem": input 1 is required': make_model([node("Conv", ["x"], ["y"], name="stem")], X),
    "attribute axis has the wrong type": make_model([node("Softmax", ["x"], ["y"], axis="last")], X),
    "axis 4294967296 is out of range": make_model([node("Softmax", ["x"], ["y"], axis=2**32)], X),
    "split adds up to 2": make_model([node("Split", ["x"], ["y", "z"], split=[1, 1])], X, opset=11),
    '"Add" node "sum"': make_model([node("Add", ["x", "w"], ["y"], name="sum")], X, constants={"w": floats(2)}),
    "computed as boolean, but declared as f32": make_model([node("IsNaN", ["x"], ["y"])], X),
    r'"\x1b[2J{}"': make_model([node("Abs", ["\x1b[2J{}"], ["y"])]),
}


@pytest.mark.parametrize("cause", INVALID)
def test_invalid(cause: str) -> None:
    assert cause in error_from(INVALID[cause])


def chain_of_functions(length: int, calls: int) -> onnx.ModelProto:
    functions = [make_function("F0", [node("Abs", ["a"], ["b"])])]
    names = ["a", *(f"t{i}" for i in range(calls - 1)), "b"]
    for level in range(1, length):
        nodes = [node(f"F{level - 1}", [names[i]], [names[i + 1]], domain="local") for i in range(calls)]
        functions.append(make_function(f"F{level}", nodes))
    return calling(*functions)


def nested_graphs(depth: int) -> bytes:
    graph = b""
    for _ in range(depth):
        attribute = onnx.AttributeProto(name="then_branch", type=onnx.AttributeProto.GRAPH).SerializeToString()
        graph = field(1, field(4, b"If") + field(5, attribute + field(6, graph)))
    return field(7, graph)


UNSUPPORTED = {
    "subgraphs nest more than 64 deep": nested_graphs(3000),
    "functions nest more than 64 deep": chain_of_functions(3000, 1),
    "expand to more than 1000000 nodes": chain_of_functions(30, 10),
    "opset 6": make_model([node("Abs", ["x"], ["y"])], X, opset=6),
    "opset 99": make_model([node("Abs", ["x"], ["y"])], X, opset=99),
    'input "x": element type uint32': make_model([node("Abs", ["x"], ["y"])], [port("x", [3], TensorProto.UINT32)]),
    "more than 12 axes": make_model([node("Abs", ["x"], ["y"])], [port("x", [1] * 13)]),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_unsupported(cause: str) -> None:
    assert cause in error_from(UNSUPPORTED[cause], "unsupported")


def test_one_error_lists_every_missing_operator() -> None:
    branches = {name: make_branch(node("Det", ["x"], [name])) for name in ("then_branch", "else_branch")}
    nodes = [
        node("StringSplit", ["x"], ["a"]),
        node("Magic", ["a"], ["b"], domain="com.example"),
        node("F", ["b"], ["c"], domain="local"),
        node("If", ["c"], ["y"], **branches),
    ]
    model = make_model(nodes, X, functions=[make_function("F", [node("Optional", ["a"], ["b"])])])
    assert error_from(model, "unsupported").endswith('"Det", "Optional", "StringSplit", "com.example.Magic"')


def test_paths_that_are_no_model(tmp_path: Path) -> None:
    assert "No such file" in error_from(tmp_path / "absent.onnx")
    assert "not a regular file" in error_from(tmp_path)
    assert "it is empty" in error_from(write(tmp_path / "empty.onnx", b""))


def small_network() -> bytes:
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1, 1, 1, 1]),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2]),
        node("Reshape", ["b", "shape"], ["c"]),
        node("Softmax", ["c"], ["y"], axis=1),
    ]
    model = make_model(
        nodes, [port("x", [1, 1, 4, 4])], constants={"w": floats(2, 1, 3, 3), "shape": np.array([2, -1])}
    )
    del model.opset_import[1:]
    return model.SerializeToString()


def test_every_truncation() -> None:
    whole = small_network()
    for length in range(1, len(whole)):
        assert "truncated" in error_from(whole[:length])


def test_changed_bytes_load_or_raise() -> None:
    whole, random, refused = small_network(), np.random.default_rng(0), 0
    for _ in range(2000):
        changed = bytearray(whole)
        changed[random.integers(len(whole))] = random.integers(256)
        try:
            InferenceSession(bytes(changed))
        except kiln.Error:
            refused += 1
    assert 0 < refused < 2000
