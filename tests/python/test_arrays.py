"""Arrays on their way in and out."""

import array
import enum
import gc
import pickle
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kiln

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(2, 0, 1),
    "stepped": lambda x: x[1:, ::2, 1::3],
    "reversed": lambda x: x[::-1, :, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "empty": lambda x: x[:, :0],
    "rank 0": lambda x: x[1, 2, 3, ...],
}
TYPES = ["float32", "float64", "float16", ml_dtypes.bfloat16, "int8", "uint8", "int16", "uint16", "int32", "int64"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(normal, layout):
    x = LAYOUTS[layout](normal(4, 5, 19))
    result = kiln.mul(x, 2)
    assert type(result) is np.ndarray
    assert result.flags.writeable
    assert_array_equal(result, x * 2, strict=True)


@pytest.mark.parametrize("dtype", [*TYPES, "bool"])
def test_each_type_goes_in_and_out(dtype):
    x = np.arange(21).reshape(3, 7).astype(dtype)
    assert_array_equal(kiln.transpose(x), x.T, strict=True)
    assert_array_equal(kiln.cast(x.astype(np.float32), dtype), x, strict=True)


@pytest.mark.parametrize("size", range(15, 35))
def test_transposed_squares(normal, size):
    x = normal(size, size)
    assert_array_equal(kiln.neg(x.T), -x.T)


def test_inputs_are_not_copied():
    huge = np.broadcast_to(np.float32(3), (2**20, 2**20))
    assert_array_equal(kiln.slice(huge, [0, 1], 0, 2), np.full((2, 2), 3))


def test_buffers_give_numpy():
    assert_array_equal(kiln.neg(array.array("f", [1, 2])), np.float32([-1, -2]), strict=True)
    assert_array_equal(kiln.add(memoryview(b"\1\2"), 1), np.uint8([2, 3]), strict=True)


def test_other_libraries_get_their_own_kind():
    class Foreign:
        def __init__(self, elements):
            self.elements = elements

        def __dlpack__(self, **options):
            return self.elements.__dlpack__(**options)

        def __dlpack_device__(self):
            return enum.IntEnum("DeviceType", ["cpu"]).cpu, 0

        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(source):
            return Foreign(np.from_dlpack(source))

    result = kiln.neg(Foreign(np.float32([1, 2])))
    assert isinstance(result, Foreign)
    assert_array_equal(result.elements, [-1, -2])


def test_results_own_their_memory(normal):
    x = normal(6)
    constant = normal(3)
    function = kiln.jit(lambda x: (x, x.reshape(2, 3), constant))
    for result in function(x):
        assert not np.shares_memory(result, x)
        result[...] = 0
    results = function(x)
    del function
    gc.collect()
    assert_array_equal(results[0], x)
    assert_array_equal(results[2], constant)


def test_channels_last_stays_so(normal):
    x = normal(2, 6, 7, 5).transpose(0, 3, 1, 2)
    assert kiln.relu(x).strides == x.strides
    assert kiln.conv(x, normal(4, 5, 3, 3)).transpose(0, 2, 3, 1).flags.c_contiguous
    assert kiln.relu(np.ascontiguousarray(x)).flags.c_contiguous


def test_out(normal):
    x = normal(3, 4)
    whole = np.zeros((4, 6), np.float32)
    out = whole[:, ::2].T
    assert kiln.neg(x, out=out) is out
    assert_array_equal(out, -x)
    assert not whole[:, 1::2].any()


def test_out_may_overlap_the_input(normal):
    x = normal(33, 33)
    expected = x + x.T
    kiln.add(x, x.T, out=x)
    assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros(4, np.float32), r"\[4\]"),
        (np.zeros(3, np.float64), "f64"),
        (np.frombuffer(bytes(12), np.float32), "read-only"),
        ((np.zeros(3, np.float32),) * 2, "2"),
        ("text", "expected an array"),
    ],
)
def test_bad_out(normal, out, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.neg(normal(3), out=out)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros(3, np.complex64), "complex64"),
        (np.zeros(3, np.uint64), "uint64"),
        (np.zeros(3, object), "object"),
        (np.zeros(3, ">f4"), "byte order"),
        (np.zeros(3, "f4,u1")["f0"], "whole elements"),
        (np.zeros((1,) * 13, np.float32), "12 axes"),
    ],
)
def test_unsupported_arrays(x, message):
    with pytest.raises(kiln.Error, match=message) as caught:
        kiln.neg(x)
    assert caught.value.kind == "unsupported"


def test_misaligned_array():
    with pytest.raises(kiln.Error, match="align"):
        kiln.neg(np.frombuffer(bytearray(13), np.float32, offset=1))


def test_out_of_memory_is_an_error():
    with pytest.raises(kiln.Error) as caught:
        kiln.neg(np.broadcast_to(np.float32(1), (2**27, 2**27)))
    assert caught.value.kind == "out_of_memory"


def test_errors_cross_processes():
    error = pickle.loads(pickle.dumps(kiln.Error("no", "unsupported")))
    assert (type(error), str(error), error.kind) == (kiln.Error, "no", "unsupported")


def test_calls_leak_nothing(normal):
    x = normal(3)
    function = kiln.jit(lambda x, name: {name: [x + 1]})
    function(x, name="y")
    references = sys.getrefcount(x)
    tracemalloc.start()
    for _ in range(5000):
        function(x, name="y")
        kiln.abs(x, out=x)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sys.getrefcount(x) == references
    assert grown < 40_000  # One object for each call would be several times this.


def test_the_gil_is_released(normal):
    x = normal(256, 256)
    kiln.matmul(x, x)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), ran.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Python itself never switches threads now.
    try:
        other.start()
        go.set()
        assert any(kiln.matmul(x, x) is not None and ran.is_set() for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
