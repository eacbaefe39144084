"""Installs Kiln as a user would, and runs the examples: those in examples/, the README and the docs."""

import os
import re
import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx_models import make_model, node, port

import kiln

EDGES = "..........\n..######..\n..#....#..\n..#....#..\n..######..\n..........\n"


def code_blocks(path, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory, build_folder, output_of):
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", build_folder, "--prefix", folder / "first")
    return shutil.move(folder / "first", folder / "moved")


@pytest.fixture
def model(tmp_path):
    """It makes 6 and 0 of ones."""
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Relu", ["h"], ["y"])]
    weights = np.float32([[1, -1], [2, -2], [3, -3]])
    onnx.save(make_model(nodes, [port("x", ["batch", 3])], constants={"w": weights}), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_only_the_public_api_is_exported(prefix, output_of):
    declared = set(re.findall(r"\w+", "".join(path.read_text() for path in (prefix / "include/kiln").glob("*"))))
    symbols = output_of("nm", "--dynamic", "--defined-only", "--demangle", "-j", prefix / "lib/libkiln.so").splitlines()
    assert len(symbols) > 50
    for symbol in symbols:
        name = re.match(r"(?:(?:typeinfo|typeinfo name|vtable) for )?kiln::([\w:~]+)", symbol)
        assert name, symbol
        assert set(re.findall(r"\w+", name[1])) <= declared - {"Impl", "ops"}, symbol


def test_the_command_finds_its_own_library(prefix, output_of):
    assert kiln.__version__ in output_of(prefix / "bin/kiln", "info")
    assert re.search(rf"libkiln\S* => {re.escape(str(prefix))}/", output_of("ldd", prefix / "bin/kiln"))


def test_the_stand_in_finds_its_own_library(prefix, onednn_paths, output_of):
    assert re.search(rf"libkiln\S* => {re.escape(str(prefix))}/", output_of("ldd", prefix / "lib/kiln/libdnnl.so.3"))


def test_find_package(prefix, model, repository, tmp_path, output_of):
    output_of("cmake", "-G", "Ninja", "-S", repository / "examples/cpp", "-B", tmp_path, f"-Dkiln_ROOT={prefix}")
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "edges") == EDGES
    assert float(output_of(tmp_path / "train").split()[-1]) > 0.95  # Its accuracy; chance is a third.
    assert output_of(tmp_path / "run_model", model, cwd=tmp_path).split() == ["6", "0"]


def test_pkg_config(prefix, model, repository, tmp_path, output_of):
    readme = tmp_path / "readme.cpp"
    readme.write_text(code_blocks(repository / "README.md", "cpp"))
    environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = output_of("pkg-config", "--cflags", "--libs", "kiln", env=environment).split()
    warnings = ["-Wall", "-Wextra", "-Werror"]
    for source in (readme, repository / "examples/cpp/run_model.cpp"):
        output_of(
            "c++", "-std=c++20", *warnings, source, *flags, f"-Wl,-rpath,{prefix}/lib", "-o", tmp_path / source.stem
        )
    assert f"// {output_of(tmp_path / 'readme')}" in readme.read_text()
    assert output_of(tmp_path / "run_model", model, cwd=tmp_path).split() == ["6", "0"]


def test_the_readmes_python(repository, output_of):
    script = code_blocks(repository / "README.md", "python")
    assert f"# {output_of(sys.executable, '-c', script)}" in script


def test_the_manuals_python(repository, output_of):
    assert "conv" in output_of(sys.executable, "-c", code_blocks(repository / "docs/python.md", "python"))


def test_the_training_manuals_python(repository, output_of):
    assert output_of(sys.executable, "-c", code_blocks(repository / "docs/training.md", "python")) == "True\n"


def test_the_decoding_manuals_python(repository, output_of):
    code = code_blocks(repository / "docs/decoding.md", "python") + "print(y.min(), cache[:, :, :10].min())"
    assert output_of(sys.executable, "-c", code).split() == ["1.0", "1.0"]


def test_resnet50_example(repository, output_of):
    assert "ONNX Runtime's speed" in output_of(sys.executable, repository / "examples/resnet50.py", "--rounds", 1)


def test_transformer_example(repository, output_of):
    printed = output_of(sys.executable, repository / "examples/transformer_block.py")
    assert printed.startswith("2 programs")
    assert "attention" in printed


def test_a_wheel_from_git(model, repository, build_folder, tmp_path, output_of):
    # A repository of the files as they are now, committed or not.
    git = ["git", f"--git-dir={tmp_path}/kiln.git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    output_of(*git, "init", "--bare")
    output_of(*git, f"--work-tree={repository}", "add", "--all", cwd=repository)
    output_of(*git, f"--work-tree={repository}", "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot")

    # With the main build's compiler and relative paths, ccache has the library's objects.
    [compiler] = re.findall(r"^CMAKE_CXX_COMPILER:\w+=(.*)", (build_folder / "CMakeCache.txt").read_text(), re.M)
    environment = os.environ | {"CXX": compiler, "TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path)}
    pip, site = [sys.executable, "-m", "pip"], tmp_path / "site"
    build = ["--no-build-isolation", "--no-deps", "--no-cache-dir", "--config-settings=build-dir=build"]
    output_of(*pip, "wheel", *build, f"git+file://{tmp_path}/kiln.git", cwd=tmp_path, env=environment)
    output_of(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    options = {"env": os.environ | {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    assert kiln.__version__ in output_of(site / "bin/kiln", "info", **options)
    assert (site / f"kiln_kernels-{kiln.__version__}.dist-info/licenses/LICENSE").is_file()
    assert "latency" in output_of(site / "bin/kiln", "run", model, "--runs", 1, **options)

    script = tmp_path / "user.py"
    script.write_text(
        "import numpy as np\nimport kiln\n"
        "x = np.ones(2, np.float32)\n"
        "print(kiln.onnx.InferenceSession('model.onnx').run(None, {'x': np.ones((1, 3), np.float32)})[0].tolist())\n"
        "print(kiln.softmax(kiln.relu(x)).tolist(), open('/proc/self/maps').read())\n"
    )
    printed = output_of(sys.executable, script, **options)
    assert printed.startswith("[[6.0, 0.0]]\n[0.5, 0.5]")
    assert f"{site}/kiln/lib/libkiln.so" in printed
    assert "Success" in output_of(sys.executable, "-m", "mypy", "--strict", script, **options)
