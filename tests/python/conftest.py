import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from onednn import Library

REPOSITORY = Path(__file__).parents[2]
BUILD_FOLDER = Path(os.environ.get("KILN_BUILD_DIR", REPOSITORY / "build")).resolve()

# Compiled kernels and tuned strategies stay out of the user's own caches.
os.environ["KILN_CACHE_DIR"] = str(BUILD_FOLDER / "test-cache" / "kiln")
os.environ["POCL_CACHE_DIR"] = str(BUILD_FOLDER / "test-cache" / "pocl")
os.environ["CUDA_CACHE_PATH"] = str(BUILD_FOLDER / "test-cache" / "cuda")


@pytest.fixture(scope="session")
def repository() -> Path:
    return REPOSITORY


@pytest.fixture(scope="session")
def build_folder() -> Path:
    return BUILD_FOLDER


@pytest.fixture(scope="session")
def command(build_folder: Path) -> Path:
    return build_folder / "bin" / "kiln"


@pytest.fixture(scope="session")
def output_of() -> Callable[..., str]:
    """Runs a program, which must succeed, and returns what it printed."""

    def run(*arguments: object, **options: object) -> str:
        done = subprocess.run([str(word) for word in arguments], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def normal() -> Callable[..., np.ndarray]:
    """Makes seeded f32 arrays: normal(2, 3)."""
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32)


@pytest.fixture(scope="session", params=["opencl", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    """Each kind of GPU in turn."""
    import kiln

    if request.param not in kiln.devices():
        pytest.skip(kiln.system_info()[request.param])
    return request.param


@pytest.fixture(scope="session")
def onednn_paths(build_folder: Path) -> tuple[Path, Path]:
    """Of the stand-in and of the real library, which lies beside the headers that the build found."""
    ours = build_folder / "lib" / "kiln" / "libdnnl.so.3"
    if not ours.exists():
        pytest.skip("the build found no oneDNN")
    headers = re.search(r"^ONEDNN_INCLUDE_DIR:PATH=(.*)", (build_folder / "CMakeCache.txt").read_text(), re.MULTILINE)
    return ours, next(Path(headers[1]).parent.glob("lib*/**/libdnnl.so.3"))


@pytest.fixture(scope="session")
def ours(onednn_paths: tuple[Path, Path]) -> Library:
    return Library(onednn_paths[0])


@pytest.fixture(scope="session")
def real(onednn_paths: tuple[Path, Path]) -> Library:
    return Library(onednn_paths[1])
