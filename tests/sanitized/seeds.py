"""Writes valid inputs for the fuzzers to start from, in a fresh folder for each fuzzer."""

import io
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx


def models() -> Iterator[bytes]:
    """The first and the last of ONNX's node tests for each operator, with their integers as constants."""
    cases: dict[str, list[onnx.ModelProto]] = {}
    for case in sorted((Path(onnx.__file__).parent / "backend/test/data/node").glob("test_*")):
        model = onnx.load(case / "model.onnx")
        for number, port in enumerate(model.graph.input):
            if port.type.tensor_type.elem_type == onnx.TensorProto.INT64:
                model.graph.initializer.append(onnx.load_tensor(case / f"test_data_set_0/input_{number}.pb"))
        if len(model.graph.node) == 1 and model.ByteSize() < 2000:
            cases.setdefault(model.graph.node[0].op_type, []).append(model)
    return (model.SerializeToString() for found in cases.values() for model in (found[0], found[-1]))


def arrays() -> Iterator[bytes]:
    for array in (np.ones((2, 3, 2), ">f4", order="F"), np.array(7), np.zeros((0, 2), "?"), np.ones(3, "<f2")):
        for version in (1, 2, 3):
            np.lib.format.write_array(file := io.BytesIO(), array, (version, 0))
            yield file.getvalue()


SEEDS = {
    "onnx": models(),
    "npy": arrays(),
    "descriptor": [b'g4_mb1_ic8oc12_ih9iw7_kh3kw1_dh1sw2ph1_n"a:b*2"', b"ic2oc3id5od5kd3", b"1x5x7:3x7x9:3x5x9"],
}

for name, seeds in SEEDS.items():
    folder = Path(sys.argv[1], name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, seed in enumerate(seeds):
        (folder / str(number)).write_bytes(seed)
