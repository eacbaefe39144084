import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def repository() -> Path:
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def build_folder(repository: Path) -> Path:
    return Path(os.environ.get("KILN_BUILD_DIR", repository / "build")).resolve()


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
