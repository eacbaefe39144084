"""The command on a GPU, and what its processes leave for each other in the disk cache."""

import os
import re

import numpy as np
import onnx
import pytest
from onnx_models import floats, make_model, node, port

POOL = "mb1ic4ih5kh3sh2"


@pytest.fixture
def kiln_with(command, device, output_of, tmp_path):
    """Runs a subcommand on the device, with a cache that starts empty."""

    def run(subcommand, *arguments, **variables):
        environment = os.environ | {"KILN_CACHE_DIR": str(tmp_path / "cache")} | variables
        return output_of(command, subcommand, "--device", device, *arguments, env=environment, cwd=tmp_path)

    return run


def plan_in(printed):
    return printed.splitlines()[-1].partition(": ")[2]


def test_run_and_explain(kiln_with, tmp_path):
    x, weights = floats(3, 6), floats(6, 4)
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Relu", ["h"], ["y"])]
    onnx.save(make_model(nodes, [port("x", [3, 6])], constants={"w": weights}), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "expected.npy", np.maximum(x @ weights, 0))
    printed = kiln_with("run", "model.onnx", "-i", "x.npy", "-e", "expected.npy", "-o", "out", "-n", 3, "--profile")
    assert "y: agrees" in printed
    assert "matmul+relu" in printed
    np.testing.assert_allclose(np.load(tmp_path / "out" / "y.npy"), np.maximum(x @ weights, 0), atol=1e-5)
    assert "tile=" in kiln_with("explain", "model.onnx")


def test_bench_in_16_bits_with_a_strategy(kiln_with):
    printed = kiln_with("bench", "64x256:256x64", "--type", "bf16", "--strategy", "split=2", "--seconds", 0.01)
    assert "GFLOP/s" in printed
    assert "split=2" in plan_in(printed)


def test_a_tuned_strategy_is_remembered(kiln_with):
    untuned = plan_in(kiln_with("bench", POOL, "-n", 1))
    assert plan_in(kiln_with("bench", POOL, "-n", 1, "--strategy", "no such words")) == untuned
    tuned = plan_in(kiln_with("bench", POOL, "-n", 1, "--tune"))
    assert plan_in(kiln_with("bench", POOL, "-n", 1)) == tuned
    assert plan_in(kiln_with("bench", POOL, "-n", 1, KILN_CACHE_DIR="")) == untuned


def test_kernels_are_kept_and_rebuilt_when_damaged(kiln_with, tmp_path):
    def entries():
        return {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir()}

    kiln_with("bench", POOL, "-n", 1)
    written = entries()
    assert written
    kiln_with("bench", POOL, "-n", 1)
    assert entries() == written
    for path in written:
        path.write_bytes(path.read_bytes()[:-100])
    damaged = {path: path.read_bytes() for path in written}
    assert re.search(r"\d GB/s", kiln_with("bench", POOL, "-n", 1))
    assert all(path.read_bytes() != contents for path, contents in damaged.items())


def test_the_caches_limit_is_a_variable(kiln_with, tmp_path):
    kiln_with("bench", POOL, "-n", 1, KILN_CACHE_MB="0.0001")
    assert not list((tmp_path / "cache").iterdir())
