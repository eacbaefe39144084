"""The kiln command."""

import json
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx_models import Array, floats, make_model, node, port, port_like

Kiln = Callable[..., str]


@pytest.fixture
def kiln(command: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Kiln:
    """Runs the command in an empty folder, checks its status and returns all that it printed."""
    executable = command.resolve()
    monkeypatch.chdir(tmp_path)

    def call(*arguments: str, status: int = 0) -> str:
        once = ["--runs", "1"] if arguments[:1] in [("run",), ("bench",)] else []
        result = subprocess.run([executable, *arguments, *once], capture_output=True, text=True, timeout=120)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return call


def save_echo(*inputs: onnx.ValueInfoProto) -> None:
    """A model whose outputs are its inputs."""
    onnx.save(make_model([], inputs, inputs), "m.onnx")


def save_layer(name: str = "layer") -> Array:
    nodes = [node("MatMul", ["x", "w"], ["h"], name=name), node("Relu", ["h"], ["y"])]
    onnx.save(make_model(nodes, [port("x", ["batch", 8])], constants={"w": floats(8, 5)}), "m.onnx")
    np.save("x.npy", floats(3, 8))
    return np.maximum(floats(3, 8) @ floats(8, 5), 0)


ARRAYS = {
    **{code: (floats(2, 3) * 50).astype(code) for code in ["<f2", ">f4", ">f8", "i1", ">i2", "<i4", ">i8", "?"]},
    **{code: abs(floats(2, 3) * 50).astype(code) for code in ["u1", ">u2"]},
    "fortran": np.asfortranarray(floats(2, 3, 4)),
    "scalar": np.array(2.5, np.float32),
    "list": floats(5),
    "empty": floats(0, 3),
}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("name", ARRAYS)
def test_npy_round_trip(kiln: Kiln, name: str, version: tuple[int, int]) -> None:
    native = ARRAYS[name].astype(ARRAYS[name].dtype.newbyteorder("="))
    save_echo(port_like("x", native))
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, ARRAYS[name], version)
    kiln("run", "-i", "x.npy", "m.onnx", "-o", "out")
    np.testing.assert_array_equal(np.load("out/x.npy"), native, strict=True)


def test_bfloat16_is_read_as_saved_and_written_as_f32(kiln: Kiln) -> None:
    x = floats(4).astype(onnx.helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    save_echo(port_like("x", x))
    np.save("x.npy", x)
    kiln("run", "m.onnx", "-i", "x.npy", "-o", "out")
    np.testing.assert_array_equal(np.load("out/x.npy"), x.astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"])
def test_codes_are_read_as_saved_and_written_as_bytes(kiln: Kiln, name: str) -> None:
    x = abs(floats(3, 5) * 3).astype(getattr(ml_dtypes, name))
    save_echo(port_like("x", x))
    np.save("x.npy", x)
    onnx.save_tensor(numpy_helper.from_array(x), "x.pb")
    kiln("run", "m.onnx", "-i", "x.npy", "-e", "x.pb")
    kiln("run", "m.onnx", "-i", "x.pb", "-e", "x.npy", "-o", "out")
    np.testing.assert_array_equal(np.load("out/x.npy").view(x.dtype).astype(float), x.astype(float))
    assert "relative L2 error" in kiln("run", "m.onnx", "-e", "x.npy", status=1)


def test_named_and_unnamed_inputs_and_pb_files(kiln: Kiln) -> None:
    save_echo(port("a", [2]), port("b", [3]))
    onnx.save_tensor(numpy_helper.from_array(floats(2)), "a.pb")
    np.save("b.npy", floats(3))
    kiln("run", "m.onnx", "-i", "b.npy", "-i", "a=a.pb", "-o", "out")
    np.testing.assert_array_equal(np.load("out/a.npy"), floats(2))
    np.testing.assert_array_equal(np.load("out/b.npy"), floats(3))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-i double.npy", 'input "x" is given as f64 [3, 8]; expected f32 [?, 8]'),
        ("-s 3x9", 'input "x" is given as f32 [3, 9]; expected f32 [?, 8]'),
        ("-s 3xx", '"" is not a size'),
        ("-i z=x.npy", 'no input "z"; it has "x"'),
        ("-i x.npy -i x.npy", "no input is left"),
        ("-i x.npy -s 3x8", "both a file and a shape"),
        ("--size length=3", 'size named "length"'),
        ("-i absent.npy", "No such file"),
        ("-i .", "Is a directory"),
        ("-i short.npy", "truncated"),
        ("-i shorter.npy", "truncated inside its header"),
        ("-i text.npy", "element type"),
        ("-i records.npy", "records"),
        ("-i both.npz", ".npz archive"),
        ("-i m.onnx", "not a .npy file"),
        ("-o x.npy", "x.npy"),
        ("--device tpu", "tpu"),
    ],
)
def test_bad_arguments(kiln: Kiln, arguments: str, cause: str) -> None:
    save_layer()
    np.save("double.npy", np.ones((3, 8)))
    np.save("text.npy", ["a"])
    np.save("records.npy", np.zeros(2, [("a", "f4")]))
    np.savez("both.npz", x=floats(3, 8))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("shorter.npy").write_bytes(Path("x.npy").read_bytes()[:20])
    assert cause in kiln("run", "m.onnx", *arguments.split(), status=1)


def test_generated_inputs(kiln: Kiln) -> None:
    names = ["input_ids", "token_type_ids", "position_ids"]
    save_echo(
        *(port(name, ["batch", "length"], TensorProto.INT64) for name in names),
        port("mask", ["s0", None], TensorProto.INT64),
        port("attention_mask", ["batch", "length + 1"], TensorProto.INT64),
        port("image", [None, 3, "height", "width"]),
    )
    kiln("run", "m.onnx", "--shape", "input_ids=2x9", "--size", "width=10", "-o", "out")
    ids = np.load("out/input_ids.npy")
    assert 0 <= ids.min() < ids.max() < 32
    np.testing.assert_array_equal(np.load("out/token_type_ids.npy"), np.zeros((2, 9)))
    np.testing.assert_array_equal(np.load("out/position_ids.npy"), [range(9)] * 2)
    np.testing.assert_array_equal(np.load("out/attention_mask.npy"), np.ones((2, 10)))
    np.testing.assert_array_equal(np.load("out/mask.npy"), np.ones((2, 9)))
    assert np.load("out/image.npy").shape == (1, 3, 224, 10)


def test_output_names_stay_in_their_folder_and_apart(kiln: Kiln) -> None:
    names = ["../up", "a/b", "a:b", "A_b", "-rf", "\x1b[2J", "n" * 1000]
    save_echo(*(port(name, [size]) for size, name in enumerate(names)))
    assert "\x1b" not in kiln("run", "m.onnx", "-o", "out")
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "out"]
    assert sorted(np.load(path).size for path in Path("out").iterdir()) == list(range(len(names)))
    assert all(re.fullmatch(r"\w[\w.-]*", path.name) for path in Path("out").iterdir())


def test_errors_while_running_escape_the_node_name(kiln: Kiln) -> None:
    nodes = [node("Add", ["x", "w"], ["y"], name="\x1b[2J")]
    onnx.save(make_model(nodes, [port("x", ["n"])], constants={"w": floats(2)}), "m.onnx")
    assert r'add "\x1b[2J": shapes [3] and [2]' in kiln("run", "m.onnx", "-s", "3", status=1)


def test_expected_outputs(kiln: Kiln) -> None:
    y = save_layer()
    for name, array in {"right": y, "near": y * 1.01, "nan": y * np.nan, "flat": y.flatten()}.items():
        np.save(name, array)
    assert "agrees" in kiln("run", "m.onnx", "-i", "x.npy", "-e", "y=right.npy")
    assert "agrees" in kiln("run", "m.onnx", "-i", "x.npy", "-e", "near.npy", "--tolerance", "0.02")
    for name in ["near", "nan", "flat"]:
        assert "DIFFERS" in kiln("run", "m.onnx", "-i", "x.npy", "-e", f"{name}.npy", status=1)


def test_profile_and_trace(kiln: Kiln) -> None:
    name = 'a "quoted\\" \n name'
    save_layer(name)
    assert re.search(r"100\.0%.*contract +matmul\+relu", kiln("run", "m.onnx", "--profile", "--threads", "1"))
    (event,) = json.loads(Path("kiln-trace.json").read_text())["traceEvents"]
    assert (event["ph"], event["name"], event["args"]["label"]) == ("X", "matmul+relu", name)


def test_explain(kiln: Kiln) -> None:
    save_layer()
    assert re.search(r"contract +matmul\+relu +layer\n +problem .*\n +plan ", kiln("explain", "m.onnx"))


def test_info_and_usage(kiln: Kiln) -> None:
    assert kiln("--version").split()[1] in kiln("info")
    assert "explain" in kiln(status=2)
    assert "required" in kiln("explain", status=2)


@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [
        ("mb1ic8ih10oc4oh10kh3ph1", "[1, 8, 10, 10] -> [1, 4, 10, 10]"),
        ("ic8iw11oc4kw3sw2", "[2, 8, 11] -> [2, 4, 5]"),
        ('g4_mb1_ic8oc12_ih9iw7_kh3kw1_dh1_n"a:b*2"', "[1, 8, 9, 7] -> [1, 12, 5, 7]"),
        ("ic2oc3id5od5kd3 --layout nchw --mb 3", "[3, 2, 5, 5, 5] -> [3, 3, 5, 5, 5]"),
        ("mb1ic4ih8oc4oh4kh1sh2", "[1, 4, 8, 8] -> [1, 4, 4, 4]"),
        ("mb1ic4ih12oc4oh4kh3", "[1, 4, 12, 12] -> [1, 4, 4, 4]"),
        ("g2mb1ic4ih5oc6kh4sh2ph1 --deconv", "[1, 4, 5, 5] -> [1, 6, 10, 10]"),
        ("mb1ic4ih5oc6oh10kh3sh2ph1 --deconv", "[1, 4, 5, 5] -> [1, 6, 10, 10]"),
        ("mb1ic8ih8oh4kh3sh2", "[1, 8, 8, 8] -> [1, 8, 4, 4]"),
        ("mb1ic8ih8kh2sh2 --pool avg_np", "[1, 8, 8, 8] -> [1, 8, 4, 4]"),
        ("mb1ic8ih8kh3dh2dw2", "[1, 8, 8, 8] -> [1, 8, 2, 2]"),
        ("5x7:7x9", "[5, 7] -> [5, 9]"),
        ('1x5x7:3x7x9:3x5x9_n"a:b"', "[1, 5, 7] -> [3, 5, 9]"),
    ],
)
def test_bench_descriptors(kiln: Kiln, arguments: str, shapes: str) -> None:
    assert re.search(re.escape(shapes) + r": .* GFLOP/s.*\n  \w+", kiln("bench", *arguments.split()))


@pytest.mark.parametrize(
    ("descriptor", "cause"),
    [
        ("ic8oc8ih5", "kh is missing"),
        ("ic8oc8ih5kh3zz1", '"zz" is not an entry'),
        ("ic8oc8ih5kh", "kh has no value"),
        ("g3ic8oc8ih5kh3", "multiples of g"),
        ("ic8oc8ih2kh5", "oh comes to"),
        ("ic8oc8id5kd3ih5kh3", "both a height and a width"),
        ("ic8oc8ih99999999999kh3", "at most"),
        ("5x7", "expected a matmul"),
        ("5x7:8x9", "matmul"),
        ("5x7:7x9:5x8", "expected [5, 9]"),
        ("absent.txt", "No such file"),
    ],
)
def test_bad_descriptors(kiln: Kiln, descriptor: str, cause: str) -> None:
    assert cause in kiln("bench", descriptor, status=1)


def test_bench_file(kiln: Kiln) -> None:
    Path("shapes").write_bytes(b"\xef\xbb\xbf2x3:3x4\r\n\r\n# 9x9:9x9\r\nbad\r\n\tmb1ic2iw5oc2kw3  # last")
    printed = kiln("bench", "shapes", status=1)
    assert re.findall(r"-> (\[.*?\])", printed) == ["[2, 4]", "[1, 2, 3]"]
    assert 'shapes:4: "bad"' in printed


def test_batch_files(kiln: Kiln) -> None:
    Path("conv").mkdir()
    Path("conv/shapes").write_text('mb9ic4ih6oc8kh3n"one"\nmb9ic4ih6oc2kh3n"two"\n')
    batch = """--reset --mb=1 --skip-impl=ref
        --dir=FWD_B --dt=bf16,u8:s8:u8 --attr-post-ops=sum+\\
            relu:0.5 --match=.*one.* --batch=shapes
        --reset --dir=BWD_D,BWD_WB --stag=abx --match=two --batch=shapes
        --batch=absent --batch=all
        --eltwise --alg=gelu_erf 5x7"""
    Path("conv/all").write_text(batch, encoding="utf-16")
    printed = kiln("bench", "conv/all", status=1)
    assert re.findall(r"-> (\[.*?\])", printed) == ["[1, 8, 4, 4]"] * 2 + ["[9, 2, 4, 4]"] * 2 + ["[5, 7]"]
    for expected in [
        "--dt=u8:s8:u8",
        "leaky_relu",
        "gelu",
        "--skip-impl is ignored",
        'no file "absent"',
        "includes itself",
    ]:
        assert expected in printed


LOG = """\
onednn_verbose,v1,info,cpu,runtime:OpenMP,nthr:4
epoch 1: onednn_verbose,v1,primitive,exec,cpu,matmul,brg,undef,src:f32::blocked:ab::f0 wei:f32::blocked:ba::f0 \
dst:f32::blocked:ab::f0,attr-post-ops:eltwise_relu,,4x8:8x2,2
loss, accuracy
onednn_verbose,v1,1693533460229.4,primitive,exec,cpu,matmul,brg,undef,src:f32::blocked:ab::f0 wei:f32::blocked:ba::f0 \
dst:f32::blocked:ab::f0,attr-post-ops:eltwise_relu,,4x8:8x2,4
onednn_verbose,primitive,create:cache_miss,cpu,reorder,jit,undef,src_f32::blocked:ab:f0 dst_s8::blocked:ba:f0,,,4x8,9
dnnl_verbose,exec,cpu,reorder,jit,undef,src_f32::blocked:ab:f0 dst_s8::blocked:ba:f0,,,4x8,1
onednn_verbose,v1,primitive,exec,gpu:0,reorder,jit,undef,src:f32::blocked:ab::f0 dst:f32::blocked:ba::f0,,,4x8,1
onednn_verbose,v1,primitive,exec,cpu,sdpa,ref,undef,src:f32::blocked:ab::f0,,,4x8,1
onednn_verbose,v1,primitive,exec,cpu,convolu"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_replay(kiln: Kiln, encoding: str, newline: str) -> None:
    Path("log").write_text(LOG, encoding=encoding, newline=newline)
    printed = kiln("bench", "--replay", "log")
    rows = re.findall(r"(\d+) +([\d.]+ ms) .*x  (\w+)", printed)
    assert rows == [("2", "3.00 ms", "matmul"), ("1", "1.00 ms", "reorder"), ("3", "7.00 ms", "in")]
    for expected in ["4 thread", "3 line(s) were not", "ran on the gpu:0", "sdpa 4x8", "cut short"]:
        assert expected in printed
    Path("log").write_text("nothing")
    assert "ONEDNN_VERBOSE=1" in kiln("bench", "--replay", "log", status=1)
