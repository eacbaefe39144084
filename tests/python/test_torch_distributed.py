"""examples/distributed_training.py, on two ranks that talk over loopback."""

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
