"""The PyTorch back end in processes of its own: found as if installed, and on two ranks that talk over loopback."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="PyTorch was built without torch.distributed")
def test_two_ranks_match_one_process(repository, output_of, tmp_path):
    def losses(rank, ranks):
        settings = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        example = repository / "examples" / "distributed_training.py"
        arguments = "--steps", 12, "--rendezvous", (tmp_path / "store").as_uri()
        lines = output_of(sys.executable, example, *arguments, env=os.environ | settings, timeout=600).splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith("step")]

    with ThreadPoolExecutor(3) as pool:
        alone, together, _ = pool.map(losses, [0, 0, 1], [1, 2, 2])
    assert alone[-1] < 0.7 * alone[0]
    assert together == pytest.approx(alone, abs=1e-4)


def test_the_entry_point_finds_the_back_end(repository, output_of, tmp_path):
    declared = (repository / "pyproject.toml").read_text().partition("[project.entry-points.")[2].partition("\n\n")[0]
    (folder := tmp_path / "installed-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[" + declared.replace('"', ""))
    script = "import torch; print(torch.compile(lambda x: x + 1, backend='kiln')(torch.ones(1)).item())"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert output_of(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": path}).strip() == "2.0"
