import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("src/graph/a.cpp", '#include "ops/b.hpp"', True),
        ("src/expr/a.cpp", '#include "ops/b.hpp"', False),
        ("src/expr/a.cpp", '#include "../ops/b.hpp"', False),
        ("src/cpu/x86/a.cpp", '#include "ops/b.hpp"', False),
        ("include/kiln/a.hpp", "#include <ops/b.hpp>", False),
        ("frontends/cli/a.cpp", '#include "ops/b.hpp"', False),
        ("frontends/cli/a.cpp", '#include "../onnx/b.hpp"', False),
        ("frontends/onnx/a.cpp", '#include "b.hpp"', True),
    ],
)
def test_the_linter_of_includes(repository, tmp_path, file, line, allowed):
    for name, text in {"src/ops/b.hpp": "", "frontends/onnx/b.hpp": "", file: line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = repository / ".ci/check_includes.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0) == allowed
    assert (f"{file}:1: may not include" in done.stderr) != allowed
