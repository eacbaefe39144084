"""Models that ask for too much, run under caps on memory and processor time, and hosts that grant too little."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import floats, make_model, node, port
from test_onnx_files import INVALID, UNSUPPORTED, field

Run = Callable[..., str]
X = [port("x", [3])]


@pytest.fixture
def capped(command: Path, tmp_path: Path) -> Run:
    """Runs a model. A process that passes a cap dies of a signal, which is no status that a test expects."""

    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    def run(model: onnx.ModelProto | bytes, *options: str, status: int = 1, **environment: str) -> str:
        (tmp_path / "m.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        words = [command, "run", "m.onnx", "--runs", "1", "--threads", "1", *options]
        done = subprocess.run(words, capture_output=True, cwd=tmp_path, env=os.environ | environment, preexec_fn=cap)
        assert done.returncode == status, done.stderr
        return (done.stdout + done.stderr).decode()

    return run


@pytest.mark.parametrize("cause", [cause for cause in INVALID | UNSUPPORTED if "from a path" not in cause])
def test_bad_files(capped: Run, cause: str) -> None:
    assert cause in capped((INVALID | UNSUPPORTED)[cause])


def one_node(operator: str, *lists: list[int], **attributes: object) -> onnx.ModelProto:
    constants = {f"c{i}": np.array(entries) for i, entries in enumerate(lists)}
    return make_model([node(operator, ["x", *constants], ["y"], **attributes)], X, constants=constants)


def from_ones(shape: list[int], *nodes: onnx.NodeProto) -> onnx.ModelProto:
    ones = node("ConstantOfShape", ["shape"], ["ones"], value=numpy_helper.from_array(np.ones(1, np.float32)))
    return make_model([ones, *nodes], X, constants={"shape": np.array(shape)})


SUM = node("ReduceSum", ["ones"], ["sum"], keepdims=0)
GREEDY = {
    "an output": (one_node("Expand", [2**40, 3]), "out of memory"),
    "an input": (make_model([node("Abs", ["x"], ["y"])], [port("x", [2**40])]), "out of memory"),
    "padding": (one_node("Pad", [2**40, 0], mode="reflect"), "out of memory"),
    "padding that overflows": (one_node("Pad", [2**62, 2**62]), "overflows"),
    "tiles that overflow": (one_node("Tile", [2**62]), "too many elements"),
    "an index": (one_node("Gather", [0, 3]), "index 3 is out of range"),
    "a folded sum": (from_ones([2**25, 2**25], SUM, node("Add", ["x", "sum"], ["y"])), "out of memory"),
    "a folded product": (from_ones([2**20, 2**20], node("MatMul", ["ones", "ones"], ["y"])), "out of memory"),
    "nodes": (field(7, field(1, b"") * 1_000_001), "more than 1000000 nodes"),
}


@pytest.mark.parametrize("name", GREEDY)
def test_greedy_models(capped: Run, name: str) -> None:
    model, cause = GREEDY[name]
    assert cause in capped(model)


def test_the_memory_limit_covers_all_tensors_together(capped: Run) -> None:
    names = [f"y{i}" for i in range(8)]
    nodes = [node("Expand", ["x", "shape"], [name]) for name in names]
    model = make_model(nodes, X, [port(name) for name in names], {"shape": np.array([2**18, 3])})
    assert "of the 16777216 that Kiln may use" in capped(model, KILN_MEMORY_MB="16")
    assert "latency" in capped(model, status=0, KILN_MEMORY_MB="64")


def chain(count: int, operator: str, *others: str) -> list[onnx.NodeProto]:
    names = ["x", *map(str, range(count - 1)), "y"]
    return [node(operator, [names[i], *others], [names[i + 1]]) for i in range(count)]


def branches(count: int, joined_by: str, **attributes: object) -> list[onnx.NodeProto]:
    parts = [node("Softmax", ["x"], [str(i)]) for i in range(count)]
    return [*parts, node(joined_by, [str(i) for i in range(count)], ["y"], **attributes)]


# Each takes about a second, and would pass the cap if any pass were quadratic.
LONG = {
    "views": lambda: chain(100_000, "Transpose"),
    "fused": lambda: chain(100_000, "Add", "x"),
    "products": lambda: chain(30_000, "MatMul", "w"),
    "concat": lambda: branches(30_000, "Concat", axis=0),
    "sum": lambda: branches(30_000, "Sum"),
}


@pytest.mark.parametrize("name", LONG)
def test_long_graphs(capped: Run, name: str) -> None:
    model = make_model(LONG[name](), [port("x", [3, 3])], constants={"w": floats(3, 3)})
    assert "latency" in capped(model, status=0)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_names_stay_out_of_source_and_file_names(device: str, command: Path, tmp_path: Path, output_of: Run) -> None:
    name = '../marker */ "\n#error marker\\'
    nodes = [node("MatMul", [name + "x", name + "w"], [name], name=name)]
    model = make_model(nodes, [port(name + "x", [3, 3])], [port(name)], {name + "w": floats(3, 3)})
    onnx.save(model, tmp_path / "m.onnx")
    if device not in output_of(command, "info").split("devices")[-1]:
        pytest.skip(f"no {device} device")
    environment = os.environ | {"KILN_DUMP": "dump", "KILN_CACHE_DIR": "dump/cache"}
    output_of(command, "run", "m.onnx", "-d", device, "-n", 1, "--trace", "trace", cwd=tmp_path, env=environment)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dump", "m.onnx", "trace"]
    dumps = [path for path in (tmp_path / "dump").rglob("*") if path.is_file()]
    assert dumps
    assert not any("marker" in path.name or b"marker" in path.read_bytes() for path in dumps)
    assert json.loads((tmp_path / "trace").read_text())["traceEvents"][0]["args"]["label"] == name


def test_the_default_thread_count_follows_affinity(command: Path, output_of: Run) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), command, "info"]
    assert "threads 1 " in " ".join(output_of(*one_core, env=environment).split())
    assert "threads 5 " in " ".join(output_of(*one_core, env=environment | {"OMP_NUM_THREADS": "5"}).split())


@pytest.mark.parametrize("granted", [1, 2])
def test_openmp_grants_fewer_threads_than_asked(command: Path, tmp_path: Path, output_of: Run, granted: int) -> None:
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Softmax", ["a"], ["b"]), node("MatMul", ["b", "w"], ["y"])]
    onnx.save(make_model(nodes, [port("x", [300, 300])], constants={"w": floats(300, 300)}), tmp_path / "m.onnx")
    run = [command, "run", "m.onnx", "--runs", 3]
    output_of(*run, "--threads", 1, "--output", ".", cwd=tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"OMP_THREAD_LIMIT": str(granted)}, "timeout": 600}
    assert "agrees" in output_of(*run, "--threads", 7, "--expect", "y.npy", "--tolerance", 0, **options)


PLUGIN = """
#include <kiln/ops.hpp>
#include <kiln/program.hpp>
extern "C" int sum_of_ones() {
  const std::vector<int> ones(1 << 20, 1);
  kiln::Graph graph;
  graph.output(kiln::reduce_sum(graph.input("x", kiln::s32, {1 << 20})));
  const kiln::Program sum = kiln::compile(graph, kiln::Device::cpu(), {.threads = 3});
  return *sum.run({kiln::view(ones.data(), {1 << 20})})[0].data<int>();
}
"""
HOST = """
import _ctypes, ctypes, time
for _ in range(5):
    plugin = ctypes.CDLL("./plugin.so")
    print(plugin.sum_of_ones())
    _ctypes.dlclose(plugin._handle)
    time.sleep(0.02)
"""


def test_unloading_while_threads_spin(repository: Path, build_folder: Path, tmp_path: Path, output_of: Run) -> None:
    (tmp_path / "plugin.cpp").write_text(PLUGIN)
    library = [f"-I{repository}/include", f"-L{build_folder}/lib", "-lkiln", f"-Wl,-rpath,{build_folder}/lib"]
    flags = ["-std=c++20", "-shared", "-fPIC", "-fno-gnu-unique"]
    output_of("g++", *flags, "plugin.cpp", *library, "-o", "plugin.so", cwd=tmp_path)
    environment = os.environ | {"OMP_WAIT_POLICY": "active"}
    assert output_of(sys.executable, "-c", HOST, cwd=tmp_path, env=environment).split() == [str(2**20)] * 5
