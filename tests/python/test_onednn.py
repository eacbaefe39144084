"""The stand-in for oneDNN beside the real library. KILN_TEST_EFFORT scales the number of random problems."""

import contextlib
import copy
import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char, c_int8, c_int64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import onednn as api
import pytest
from onednn import BIAS, DST, SRC, WEIGHTS, Library, StatusError, Tensor
from onednn_problems import FAMILIES, FORWARD, RANGES, Dice, Pass

PROBLEMS = round(40 * float(os.environ.get("KILN_TEST_EFFORT", 1)))
PRECISION = {"bf16": 2**-6, "f16": 2**-9, "f8_e4m3": 0, "f8_e5m2": 0}


def create(library: Library, step: Pass, forward: c_void_p | None = None) -> c_void_p:
    name, _, version = step.name.partition(":")
    arguments = [forward if argument is FORWARD else argument for argument in step.arguments]
    arguments.insert(name == "reorder", library.engine)
    arguments += [library.engine] * (name == "reorder") + [library.attributes(step.settings, step.post_ops)]
    return library.make(f"{name}_primitive_desc_create{version}", *arguments)


def run(library: Library, real: Library, passes: list[Pass]) -> list[dict[int, np.ndarray]]:
    """Only the real library reads and writes the layouts that a problem names, so the two must agree on each byte."""
    results, forward, saved = [], None, {}
    for step in passes:
        descriptor = create(library, step, forward)
        memories, readers = {}, {}
        for argument, tensor in (step.outputs | step.inputs).items():
            layout = library.layout(descriptor, argument) if tensor.tag == "any" else library.describe(tensor)
            reader, its_layout = readers[argument] = (
                (library, layout) if tensor.tag == "any" else (real, real.describe(tensor))
            )
            data = (
                reader.store(tensor.elements, its_layout)
                if argument in step.inputs
                else np.full(library.size(layout), 0x7F, np.uint8)
            )
            memories[argument] = layout, data
        for argument in (api.WORKSPACE, api.SCRATCHPAD):
            if size := library.size(layout := library.layout(descriptor, argument)):
                memories[argument] = layout, np.full(size, 0xFF, np.uint8)
        if "rnn" in step.name or "lstm" in step.name or "gru" in step.name:
            memories |= {argument: saved[argument] for argument in passes[0].outputs if saved}
        if api.WORKSPACE in saved:
            memories[api.WORKSPACE] = saved[api.WORKSPACE]
        library.execute(descriptor, memories)
        results.append({})
        for argument, tensor in step.outputs.items():
            (reader, layout), data = readers[argument], memories[argument][1]
            results[-1][argument] = reader.load(data, layout, tensor.shape)
            if library is not real and isinstance(tensor.tag, str) and tensor.tag[-2:-1].isdigit():
                in_use = real.store(np.ones(tensor.shape), layout).reshape(
                    -1, real.c.dnnl_data_type_size(real.types[tensor.type])
                )
                assert not data.reshape(in_use.shape)[~in_use.any(1)].any(), f"padding is not zero in {step}"
        forward, saved = forward or descriptor, saved or memories
    return results


def in_float64(step: Pass) -> np.ndarray:
    """A product, with all its attributes."""
    given = {argument: tensor.elements for argument, tensor in step.inputs.items()}

    def factors(argument: int, usual: float, shape: tuple[int, ...]) -> np.ndarray:
        values = given.get(argument, np.full([1] * len(shape), usual))
        for axis, size in enumerate(shape):
            values = values.repeat(size // values.shape[axis], axis)
        return values

    y = step.sums(
        *(
            (given[key] - factors(api.ZERO_POINTS | key, 0, given[key].shape))
            * factors(api.SCALES | key, 1, given[key].shape)
            for key in (SRC, WEIGHTS)
        )
    )
    if BIAS in given:
        y = y + (given[BIAS] if given[BIAS].ndim > 1 else given[BIAS].reshape(-1, *[1] * (y.ndim - 2)))
    for index, (kind, first, *rest) in enumerate(step.post_ops, 1):
        if kind == "sum":
            y = y + first * given[DST]
        elif kind == "binary":
            y = {"binary_add": np.add, "binary_mul": np.multiply, "binary_max": np.maximum}[first](y, rest[0].elements)
        elif first == "eltwise_linear":
            y = y * rest[0] + rest[1]
        else:
            y = np.where(y > 0, y, y * (rest[0] if rest else given[api.POST_OP * index | WEIGHTS]))
    y = y / factors(api.SCALES | DST, 1, y.shape) + factors(api.ZERO_POINTS | DST, 0, y.shape)
    type = step.outputs[DST].type
    return np.round(y).clip(*RANGES[type]) if type in ("s8", "u8") else np.round(y) if type == "s32" else y


def agree(result: np.ndarray, expected: np.ndarray, type: str) -> bool:
    """Integers may round a near tie the other way, but seldom."""
    finite = np.abs(expected[np.isfinite(expected)], dtype=np.float64)
    slack = 3e-5 * max(finite.max(initial=0), 1)
    if type in RANGES:
        return np.abs(result - expected).max() <= max(1, slack) and (
            slack > 0.01 or (result != expected).sum() <= 1 + result.size / 20
        )
    precision = PRECISION.get(type, 0)
    return np.allclose(
        result,
        expected,
        precision,
        slack + (precision * np.median(finite) if precision and finite.size else 0),
        equal_nan=True,
    )


def opinion(real: Library, passes: list[Pass], simplifies: bool) -> list[dict[int, np.ndarray]]:
    """The real library's results for as many passes as it has. Several of its kernels mistake tensors with gaps, so it
    gets none. Simplified, a problem has plain layouts and f32 for all floats."""
    passes = copy.deepcopy(passes)
    for step in passes:
        for tensor in (step.inputs | step.outputs).values():
            if isinstance(tensor.tag, list) or (simplifies and tensor.tag != "any"):
                tensor.tag = "abcdef"[: len(tensor.shape)]
            if simplifies and tensor.type in ("bf16", "f16"):
                tensor.type = "f32"
    for count in range(len(passes), 0, -1):
        with contextlib.suppress(StatusError):
            return run(real, real, passes[:count])
    return []


def is_gradient(real: Library, passes: list[Pass], argument: int, result: np.ndarray) -> bool:
    """Whether a result of a backward pass is the slope of the real library's forward pass, along one direction."""
    backward, direction = passes[1], np.random.default_rng(0).choice([-0.004, 0.004], result.shape)
    totals = []
    for sign in (1, -1):
        forward = copy.deepcopy(passes[0])
        forward.inputs[argument - api.DIFF].elements += sign * direction
        results = opinion(real, [forward], True)[0]
        totals.append(
            sum(
                (y * backward.inputs[key + api.DIFF].elements).sum()
                for key, y in results.items()
                if key + api.DIFF in backward.inputs
            )
        )
    terms = direction * (
        result - backward.inputs[argument].elements if backward.accumulates and argument in backward.inputs else result
    )
    return abs((totals[0] - totals[1]) / 2 - terms.sum()) < 0.02 * np.linalg.norm(terms) + 1e-5


def check(ours: Library, real: Library, family: Callable[[Dice], list[Pass]], seed: int) -> bool:
    """Returns whether the real library had all the passes."""
    passes = family(Dice(f"{family.__name__} {seed}"))
    results, opinions = run(ours, real, passes), [opinion(real, passes, simplifies) for simplifies in (False, True)]
    for index, step in enumerate(passes):
        for argument, result in results[index].items():
            type, place = step.outputs[argument].type, f"seed {seed}, argument {argument} of {step}"
            votes = [agree(result, theirs[index][argument], type) for theirs in opinions if index < len(theirs)]
            if step.sums:
                # On some CPUs oneDNN saturates sums of bytes.
                assert agree(result, in_float64(step), type), place
                assert any(votes) or not votes or step.inputs[SRC].type in RANGES, place
            elif votes and not any(votes):
                assert argument in step.doubtful, place
                assert is_gradient(real, passes, argument, result), place
    return any(len(theirs) == len(passes) for theirs in opinions)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_problems_agree(ours: Library, real: Library, family: Callable[[Dice], list[Pass]]) -> None:
    assert sum(check(ours, real, family, seed) for seed in range(PROBLEMS)) >= PROBLEMS // 2


def test_exports_all_of_the_c_interface(
    ours: Library, onednn_paths: tuple[Path, Path], output_of: Callable[..., str]
) -> None:
    exported = set(re.findall(r" T (dnnl_\w+)", output_of("nm", "-D", onednn_paths[1])))
    declared = re.findall(
        r"DNNL_API (dnnl_\w+)\(", (onednn_paths[1].parents[1] / "include/oneapi/dnnl/dnnl_threadpool.h").read_text()
    )
    assert len(exported) > 260
    assert [name for name in [*exported, *declared] if not hasattr(ours.c, name)] == []


def test_names_agree(ours: Library, real: Library) -> None:
    assert (ours.types, ours.tags, ours.algorithms) == (real.types, real.tags, real.algorithms)


def test_descriptors_of_all_tags_agree(ours: Library, real: Library) -> None:
    dice = Dice("tags")

    def answers(library: Library, name: str, *arguments: object) -> object:
        try:
            return library.query(library.make(name, *arguments))
        except StatusError:
            return None

    for tag in real.tags.keys() - {"any"}:
        rank = len(re.match("[a-zA-Z]*", tag)[0])
        tensor = Tensor(
            [dice.choice([2, 3, 16, 65][: 4 if rank < 7 else 2]) for _ in range(rank)], dice.choice(["f32", "s8"]), tag
        )
        place = dice.randrange(rank)
        split = [
            *tensor.shape[:place],
            *dice.choice([[1, tensor.shape[place]], [2, tensor.shape[place] // 2]]),
            *tensor.shape[place + 1 :],
        ]
        changes = [
            ("memory_desc_clone",),
            ("memory_desc_reshape", len(split), split[:12]),
            ("memory_desc_permute_axes", np.int32(dice.sample(range(rank), rank))),
        ]
        changes.append(
            (
                "memory_desc_create_submemory",
                [size - (axis == place) for axis, size in enumerate(tensor.shape)],
                [int(axis == place) for axis in range(rank)],
            )
        )
        for name, *arguments in changes:
            if expected := answers(real, name, tensor, *arguments):
                assert answers(ours, name, tensor, *arguments) == expected, (name, tensor, arguments)


@pytest.mark.parametrize("name", ["sgemm", "gemm_u8s8s32", "gemm_s8s8s32"])
def test_blas(ours: Library, name: str) -> None:
    dice = Dice(name)
    for _ in range(PROBLEMS):
        rows, columns, depth, turns = dice.size(), dice.size(), dice.size(), dice.choices("NT", k=2)
        alpha, beta, kind = dice.choice([1.0, 1.0, 0.5, 0.0]), dice.choice([0.0, 1.0, -2.0]), dice.choice("FCR")
        types = {"sgemm": "fff", "gemm_u8s8s32": "Bbi", "gemm_s8s8s32": "bbi"}[name]
        a, b, c = (dice.numbers.integers(0, 256, (40, 41)).astype(type) for type in types)
        zeros = [0, 0] if name == "sgemm" else dice.choices([0, 3], k=2)
        offsets = np.int32(dice.numbers.integers(0, 9, {"F": (1, 1), "C": (rows, 1), "R": (1, columns)}[kind])) * (
            name != "sgemm"
        )
        left, right = (
            (matrix.T if turn == "T" else matrix) - np.float64(zero)
            for matrix, turn, zero in zip((a, b), turns, zeros, strict=True)
        )
        expected = c.astype(float)
        expected[:rows, :columns] = (
            alpha * left[:rows, :depth] @ right[:depth, :columns] + beta * c[:rows, :columns] + offsets
        )
        letters, sizes, pitch = (
            [c_char(letter.encode()) for letter in [*turns, kind]],
            map(c_int64, (rows, columns, depth)),
            c_int64(41),
        )
        if name == "sgemm":
            ours.call(name, *letters[:2], *sizes, alpha, a, pitch, b, pitch, beta, c, pitch)
        else:
            ours.call(
                name,
                *letters,
                *sizes,
                alpha,
                a,
                pitch,
                c_int8(zeros[0]),
                b,
                pitch,
                c_int8(zeros[1]),
                beta,
                c,
                pitch,
                offsets,
            )
        np.testing.assert_array_equal(c, expected if name == "sgemm" else np.round(expected))


def matmul_with_packed_weights(library: Library, rows: int) -> tuple[c_void_p, np.ndarray, c_void_p, np.ndarray]:
    weights = Dice("weights").tensor([48, 40], tag="any")
    descriptor = create(
        library, Pass("matmul", [Tensor([rows, 48], tag="ab"), weights, None, Tensor([rows, 40], tag="ab")], {}, {})
    )
    layout = library.layout(descriptor, WEIGHTS)
    return descriptor, weights.elements, layout, library.store(weights.elements, layout)


def multiply(library: Library, descriptor: c_void_p, x: np.ndarray, layout: c_void_p, packed: np.ndarray) -> np.ndarray:
    y = np.empty((len(x), 40), np.float32)
    plain = {argument: (library.describe(Tensor(list(data.shape))), data) for argument, data in ((SRC, x), (DST, y))}
    library.execute(descriptor, plain | {WEIGHTS: (layout, packed)})
    return y


def test_weights_are_packed_once(ours: Library, normal: Callable[..., np.ndarray]) -> None:
    descriptor, weights, layout, packed = matmul_with_packed_weights(ours, 5)
    assert ours.c.dnnl_memory_desc_equal(layout, matmul_with_packed_weights(ours, 70)[2])
    np.testing.assert_array_equal(ours.load(packed, layout, [48, 40]), weights)
    x = normal(5, 48)
    # A copy on other cache lines has lost its packed form, and still works.
    moved = np.empty(packed.size + 64, np.uint8)
    start = (packed.ctypes.data + 4 - moved.ctypes.data) % 64
    moved[start : start + packed.size] = packed
    np.testing.assert_allclose(multiply(ours, descriptor, x, layout, moved[start:]), x @ weights, atol=1e-4)
    packed[: weights.size * 4] = 0xFF  # The plain elements are not read again.
    np.testing.assert_allclose(multiply(ours, descriptor, x, layout, packed), x @ weights, atol=1e-4)


def test_run_time_sizes_from_any_thread(ours: Library, normal: Callable[..., np.ndarray]) -> None:
    descriptor, weights, layout, packed = matmul_with_packed_weights(ours, api.RUN_TIME)
    inputs = [normal(rows, 48) for rows in [1, 7, 64, 0, 300] * 8]
    with ThreadPoolExecutor(4) as threads:
        for x, y in zip(
            inputs, threads.map(lambda x: multiply(ours, descriptor, x, layout, packed), inputs), strict=True
        ):
            np.testing.assert_allclose(y, x @ weights, atol=1e-4)


@pytest.mark.parametrize("type", ["f32", "u8"])
def test_depthwise_post_op(ours: Library, real: Library, type: str) -> None:
    dice, filters = Dice(type), "s8" if type == "u8" else type
    x, w, y = (
        dice.tensor([1, 16, 9, 9], type, "acdb"),
        dice.tensor([32, 16, 1, 1], filters, "any"),
        dice.tensor([1, 32, 9, 9], type, "acdb"),
    )
    window, depthwise = [[1, 1], [0, 0], [0, 0], [0, 0]], dice.tensor([32, 1, 1, 3, 3], filters, "any")
    first = Pass(
        "convolution_forward",
        [api.INFERENCE, "convolution_direct", x, w, None, y, *window],
        {SRC: x, WEIGHTS: w},
        {DST: y},
    )
    middle, last = replace(y, elements=run(ours, real, [first])[0][DST]), Tensor([1, 32, 5, 5], "f32", "any")
    arguments = [api.INFERENCE, "convolution_direct", middle, depthwise, None, last, [2, 2], [0, 0], [1, 1], [1, 1]]
    second = Pass("convolution_forward", arguments, {SRC: middle, WEIGHTS: depthwise}, {DST: last})
    post_op = ("dw", filters, 0, "f32", c_int64(3), c_int64(2), c_int64(1))
    fused = replace(
        first, inputs=first.inputs | {api.DEPTHWISE | WEIGHTS: depthwise}, outputs={DST: last}, post_ops=[post_op]
    )
    assert agree(run(ours, real, [fused])[0][DST], run(ours, real, [second])[0][DST], "f32")


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_quantized_rnn(ours: Library, real: Library, cell: str) -> None:
    dice, gates = Dice(cell), 4 if cell == "lstm" else 3
    x, y, bias = dice.plain([3, 2, 16], "u8"), dice.plain([3, 2, 16], "u8"), dice.plain([1, 1, gates, 16])
    weights, scales = (
        Tensor([1, 1, 16, gates, 16], "s8", "any"),
        np.float32(dice.numbers.integers(300, 600, gates * 16)),
    )
    settings = [("rnn_data_qparams", 100.0, 128.0), ("rnn_weights_qparams", c_int64(scales.size), 24, scales)]
    tensors = (
        [x, None, weights, weights, bias, y, None]
        if cell == "gru"
        else [x, None, None, weights, weights, None, None, bias, y, None, None]
    )
    floats, results = np.float32(dice.numbers.uniform(-0.1, 0.1, (2, *weights.shape))), []
    for library in (ours, real):
        descriptor = create(library, Pass(cell + "_forward", [api.INFERENCE, 1, *tensors, 0], {}, {}, settings))
        memories = {
            key: (layout := library.describe(tensor), library.store(tensor.elements, layout))
            for key, tensor in ((SRC, x), (BIAS, bias), (DST, y))
        }
        for key, elements in zip((WEIGHTS, api.WEIGHTS_1), floats, strict=True):
            plain, layout = library.describe(Tensor(weights.shape)), library.layout(descriptor, key)
            memories[key] = layout, library.reorder(plain, elements, layout, library.attributes(settings, []))
        library.execute(descriptor, memories)
        results.append(memories[DST][1].astype(int))
    # oneDNN also rounds the state between steps.
    assert np.abs(results[0] - results[1]).max() <= 3
    assert results[0].std() > 10


@pytest.mark.parametrize(
    ("mode", "type", "group", "scale_type"), [(2, "f8_e4m3", 32, "e8m0"), (3, "f4_e2m1", 16, "f8_e4m3")]
)
def test_computed_scales(ours: Library, real: Library, mode: int, type: str, group: int, scale_type: str) -> None:
    dice = Dice(type)
    x, w, y = dice.plain([4, 64], "f8_e4m3"), dice.plain([64, 64], "f8_e4m3"), dice.plain([4, 64], type)
    powers, scales = dice.plain([2, 64], "e8m0"), dice.plain([4, 64 // group], scale_type)
    powers.elements = 2.0 ** dice.numbers.integers(-3, 3, powers.shape)
    settings = [("scales", WEIGHTS, 3, 2, [32, 1], "e8m0"), ("scales_v3", DST, 3, 2, [1, group], scale_type, 0, mode)]
    step = Pass(
        "matmul",
        [x, w, None, y],
        {SRC: x, WEIGHTS: w, api.SCALES | WEIGHTS: powers},
        {DST: y, api.SCALES | DST: scales},
        settings,
    )
    computed = run(ours, real, [step])[0]
    groups = (x.elements @ (w.elements * powers.elements.repeat(32, 0))).reshape(4, -1, group)
    largest = np.abs(groups).max(-1)
    np.testing.assert_allclose(
        computed[api.SCALES | DST],
        2 ** (np.floor(np.log2(largest)) - 8) if mode == 2 else largest / 6,
        (mode == 3) / 16,
    )
    restored = computed[DST].reshape(groups.shape) * computed[api.SCALES | DST][..., None]
    assert (np.abs(restored - groups).max(-1) <= largest / (8 if mode == 2 else 5)).all()


def test_blobs_restore_descriptors(ours: Library, normal: Callable[..., np.ndarray]) -> None:
    descriptor, weights, packed, _ = matmul_with_packed_weights(ours, 5)
    for layout in (ours.describe(Tensor([3, 5, 2], "s8", "aBc8b")), packed):
        ours.call("memory_desc_get_blob", None, size := np.zeros(1, np.uint64), layout)
        ours.call("memory_desc_get_blob", blob := np.zeros(size[0], np.uint8), size, layout)
        restored = ours.make("memory_desc_create_with_blob", blob)
        assert ours.c.dnnl_memory_desc_equal(restored, layout)
    x = normal(5, 48)
    np.testing.assert_allclose(
        multiply(ours, descriptor, x, restored, ours.store(weights, restored)), x @ weights, atol=1e-4
    )


@pytest.mark.parametrize("type", ["f32", "bf16", "s8"])
def test_maximum_of_nothing_but_padding(ours: Library, real: Library, type: str) -> None:
    x, y = Dice(type).tensor([1, 3, 1], type, "acb"), Tensor([1, 3, 2], type, "acb")
    window = [[1], [2], [1], [2], [1]]  # The second window's two taps lie on each side of the one pixel.
    step = Pass("pooling_forward", [api.INFERENCE, "pooling_max", x, y, *window], {SRC: x}, {DST: y})
    lowest = {"f32": np.finfo(np.float32).min, "bf16": -float.fromhex("0x1.fep127"), "s8": -128}[type]
    assert (run(ours, real, [step])[0][DST][..., 1] == lowest).all()


def test_refusals(ours: Library) -> None:
    x, relu = Tensor([2, 3]), [api.INFERENCE, "eltwise_relu"]
    empty = [Tensor([1, 0, 4]), Tensor([2, 0, 1]), None, Tensor([1, 2, 4]), [1], [0], [0], [0]]
    refused = [
        (api.UNIMPLEMENTED, lambda: ours.make("engine_create", 2, c_int64(0))),
        (api.UNIMPLEMENTED, lambda: ours.make("memory_desc_create_with_packed_encoding", 2, [4, 4], "f32", c_int64(3))),
        (
            api.UNIMPLEMENTED,
            lambda: create(ours, Pass("eltwise_forward", [*relu, x, x, 0.0, 0.0], {}, {}, [("rounding", DST, 1)])),
        ),
        (api.INVALID, lambda: create(ours, Pass("eltwise_forward", [*relu, x, Tensor([3, 2]), 0.0, 0.0], {}, {}))),
        (api.INVALID, lambda: create(ours, Pass("eltwise_forward", [*relu, None, x, 0.0, 0.0], {}, {}))),
        (api.INVALID, lambda: ours.execute(create(ours, Pass("eltwise_forward", [*relu, x, x, 0.0, 0.0], {}, {})), {})),
        (
            api.INVALID,
            lambda: create(ours, Pass("convolution_forward", [api.INFERENCE, "convolution_auto", *empty], {}, {})),
        ),
        (api.INVALID, lambda: ours.describe(Tensor([2**62, 4]))),
        (api.INVALID, lambda: ours.describe(Tensor([4, 4], tag=[2, 1]))),
    ]
    for status, attempt in refused:
        with pytest.raises(StatusError) as error:
            attempt()
        assert error.value.args[0] == status


def log_of(path: Path, real: Path, **variables: str) -> str:
    """What a library prints as it runs some problems of each kind, of those that the real one has."""
    script = f"""if True:
        import test_onednn as test
        library, real = test.Library({str(path)!r}), test.Library({str(real)!r})
        for family in test.FAMILIES:
            for passes in (family(test.Dice(f"log {{seed}}")) for seed in range(4)):
                if real.call("set_verbose", 0) or len(test.opinion(real, passes, True)) == len(passes):
                    library.call("set_verbose", 1)
                    test.opinion(library, passes, True)"""
    options = {"env": os.environ | variables, "cwd": Path(__file__).parent, "text": True}
    return subprocess.check_output([sys.executable, "-c", script], **options)


def test_logs_agree_and_replay(
    onednn_paths: tuple[Path, Path], command: Path, tmp_path: Path, output_of: Callable[..., str]
) -> None:
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive", "KILN_ISA": ""}
    logs = [log_of(path, onednn_paths[1], **variables) for path in onednn_paths]
    assert "info,cpu,runtime:OpenMP,nthr:3" in logs[0]
    ours, theirs = (
        [line.split(",") for line in log.splitlines() if ",exec," in line and ",reorder," not in line] for log in logs
    )
    assert {line[6] for line in ours} == {"kiln:avx2"}
    # The primitive, its propagation and its problem.
    assert [(line[5], line[7], line[-2]) for line in ours] == [(line[5], line[7], line[-2]) for line in theirs]
    assert len({line[5] for line in ours}) >= 17
    for log in logs:
        (tmp_path / "log").write_text(log)
        printed = output_of(command, "bench", "--replay", tmp_path / "log", "--runs", 1, "--threads", 1)
        missed = printed.partition("were not replayed:")[2]
        assert [line for line in missed.splitlines() if line and "can't be timed" not in line] == []


def test_verbose_names_the_cause_of_a_refusal(onednn_paths: tuple[Path, Path], output_of: Callable[..., str]) -> None:
    script = f"import ctypes; ctypes.CDLL({str(onednn_paths[0])!r}).dnnl_engine_create(None, 2, 0)"
    for setting, is_named in [("all", True), ("1", False), ("", False)]:
        printed = output_of(sys.executable, "-c", script, env=os.environ | {"ONEDNN_VERBOSE": setting})
        assert ("unimplemented: there is no GPU engine" in printed) == is_named
