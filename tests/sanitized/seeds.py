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


BATCH_FILES = [
    "--reset --conv --mb=1 --dt=bf16,u8:s8:u8 --attr-post-ops=sum+\\\r\nrelu:0.5 # note\r\nic4ih6oc8kh3 --batch=input",
    "--deconv --dir=BWD_WB --stag=abx --match=.*one g2mb1ic4ih3oc2kh2sh2n_one",
    "--matmul --dt=f16:s4:f16 --wtag=ba --attr-scales=wei:per_ocic:f16:32x1 --attr-zero-points=wei:common:1 2x32:32x3",
    "--ip --bia-dt=f32 --attr-post-ops=add:f32:per_oc+linear:1:2 mb2ic3ih2oc4 --pool --alg=avg_p mb1ic2ih4kh2",
    "--resampling --alg=linear mb1ic2ih3oh5 --lrn mb1ic5ih2ls3 --shuffle --group=2 --axis=1 1x4",
    "--bnorm --dir=BWD_DW --flags=CHR mb2ic3ih2 --gnorm g2mb1ic4iw3 --lnorm --flags=CH 2x5",
    "--softmax --axis=0 3x2 --eltwise --alg=clip --alpha=-1 --beta=2 --tag=aBx8b 2x7 --prelu 2x3:1x3",
    "--binary --alg=mul --sdt=s8:f32 2x3:2x1 --reduction --alg=max 2x3:1x3 --reorder --ddt=s8 --dtag=ba 2x3",
    "--concat --axis=1 2x1:2x3 --sum --sdt=f32:f32 4x2 --rnn --alg=VANILLA_LSTM --direction=concat l1t2mb1sic3",
]
LOGS = [
    "onednn_verbose,v1,info,cpu,runtime:OpenMP,nthr:4\nonednn_verbose,v1,primitive,exec,cpu,matmul,brg,undef,"
    "src:f32::blocked:ab::f0 wei:f32::blocked:ba::f0 dst:f32::blocked:ab::f0,attr-post-ops:eltwise_relu,,4x8:8x2,2",
    "dnnl_verbose,exec,cpu,pooling,jit,backward_data,diff_src_f32::blocked:acdb:f0,,alg:pooling_max,mb1ic2_ih4kh2,0.1",
]
SEEDS = {
    "bench": [text.encode() for text in [*BATCH_FILES, *LOGS]] + [BATCH_FILES[0].encode("utf-16")],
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
