"""Installs Kiln as a user would, and runs the examples: those in examples/, the README and the docs."""

import os
import re
import shutil
import sys
import tempfile

import pytest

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


def test_the_command_finds_its_own_library(prefix, output_of):
    assert kiln.__version__ in output_of(prefix / "bin/kiln", "info")
    assert re.search(rf"libkiln\S* => {re.escape(str(prefix))}/", output_of("ldd", prefix / "bin/kiln"))


def test_find_package(prefix, repository, tmp_path, output_of):
    output_of("cmake", "-G", "Ninja", "-S", repository / "examples/cpp", "-B", tmp_path, f"-Dkiln_ROOT={prefix}")
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "edges") == EDGES
    assert float(output_of(tmp_path / "train").split()[-1]) > 0.95  # Its accuracy; chance is a third.


def test_the_readmes_cpp_with_pkg_config(prefix, repository, tmp_path, output_of):
    source = tmp_path / "readme.cpp"
    source.write_text(code_blocks(repository / "README.md", "cpp"))
    environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = output_of("pkg-config", "--cflags", "--libs", "kiln", env=environment).split()
    warnings = ["-Wall", "-Wextra", "-Werror"]
    output_of("c++", "-std=c++20", *warnings, source, *flags, f"-Wl,-rpath,{prefix}/lib", "-o", tmp_path / "readme")
    assert f"// {output_of(tmp_path / 'readme')}" in source.read_text()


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


def test_pip_install(repository, build_folder, tmp_path, output_of):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--target", site]
    # Beside the main build and with its compiler, ccache has the library's objects.
    [compiler] = re.findall(r"^CMAKE_CXX_COMPILER:\w+=(.*)", (build_folder / "CMakeCache.txt").read_text(), re.M)
    with tempfile.TemporaryDirectory(prefix="build-wheel-", dir=repository) as folder:
        output_of(*pip, f"--config-settings=build-dir={folder}", repository, env=os.environ | {"CXX": compiler})
    options = {"env": os.environ | {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    assert kiln.__version__ in output_of(site / "bin/kiln", "info", **options)
    assert (site / f"kiln_kernels-{kiln.__version__}.dist-info").is_dir()

    script = tmp_path / "user.py"
    script.write_text(
        "import numpy as np\nimport kiln\n"
        "x = np.ones(2, np.float32)\n"
        "print(kiln.softmax(kiln.relu(x)).tolist(), open('/proc/self/maps').read())\n"
    )
    printed = output_of(sys.executable, script, **options)
    assert printed.startswith("[0.5, 0.5]")
    assert f"{site}/kiln/lib/libkiln.so" in printed
    assert "Success" in output_of(sys.executable, "-m", "mypy", "--strict", script, **options)
