"""PyTorch's and CuPy's arrays on a CUDA device: their streams, allocators and graphs."""

import numpy as np
import pytest

import kiln

torch = pytest.importorskip("torch")
if not torch.cuda.is_available() or "cuda" not in kiln.devices():
    pytest.skip("needs a CUDA device, and PyTorch built for it", allow_module_level=True)
functional = torch.nn.functional


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device="cuda").to(dtype)


def assert_close(actual, expected):
    assert isinstance(actual, torch.Tensor)
    assert actual.is_cuda
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=1e-4)


def keep_busy():
    """Holds the current stream for about a second. The event that it returns ends with that."""
    torch.cuda._sleep(2_000_000_000)
    event = torch.cuda.Event()
    event.record()
    return event


@pytest.fixture(scope="module")
def block():
    """Three steps with temporaries between them, and the same in PyTorch."""
    up, down = randn(64, 96) / 8, randn(96, 64) / 8
    ours = kiln.jit(lambda x: kiln.softmax(kiln.relu(x @ up) @ down + x))
    assert len(ours.explain(randn(33, 64))) >= 3
    return ours, lambda x: ((x.double() @ up.double()).relu() @ down.double() + x).softmax(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8])
def test_results_are_tensors_on_the_device(dtype):
    x = (10 * randn(5, 14)).to(dtype)[1:, 1::2]
    torch.testing.assert_close(kiln.neg(x), -x, rtol=0, atol=0)
    assert kiln.neg(x[:0]).shape == (0, 7)


def test_results_come_from_pytorchs_allocator():
    x = randn(1 << 20)
    before = torch.cuda.memory_allocated()
    result = kiln.neg(x)
    assert torch.cuda.memory_allocated() - before >= result.nbytes


def test_one_function_serves_both_devices():
    x = torch.randn(3, 9)
    assert not kiln.softmax(x).is_cuda
    assert_close(kiln.softmax(x.cuda()), x.softmax(-1).cuda())
    with pytest.raises(kiln.Error, match="is on cpu, expected cuda"):
        kiln.add(x.cuda(), x)


def test_channels_last_stays_so():
    x, weights = randn(2, 8, 9, 9).to(memory_format=torch.channels_last), randn(16, 8, 3, 3)
    result = kiln.conv(x, weights)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_close(result, functional.conv2d(x.double(), weights.double()))


def test_in_place():
    x = randn(40, 40)
    expected = x + x.T
    assert kiln.add(x, x.T, out=x) is x
    assert_close(x, expected)


@pytest.mark.parametrize("own_stream", [False, True])
def test_work_follows_the_current_stream_and_never_waits(block, own_stream):
    ours, theirs = block
    x, fresh = randn(33, 64), randn(33, 64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.default_stream()):
        for _ in range(3):
            results = [ours(x.copy_(x + 0)) for _ in range(3)], kiln.neg(x)
        del results
        torch.cuda.synchronize()
        event = keep_busy()
        x.copy_(fresh)
        results, negated = [ours(x) for _ in range(3)], kiln.neg(x)
        assert not event.query()
    torch.cuda.synchronize()
    for result in results:
        assert_close(result, theirs(fresh))
    assert_close(negated, -fresh)


def test_a_constant_is_read_after_the_current_stream():
    constant, x = torch.zeros(50, device="cuda"), randn(50)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        constant.fill_(3)
        assert_close(kiln.jit(lambda x: x + constant)(x), x + 3)


def test_two_streams_share_no_temporary(block):
    ours, theirs = block
    inputs, streams = [randn(4099, 64) for _ in range(8)], [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for i, x in enumerate(inputs):
        with torch.cuda.stream(streams[i % 2]):
            results.append(ours(x))
    torch.cuda.synchronize()
    for x, result in zip(inputs, results, strict=True):
        assert_close(result, theirs(x))


def test_kilns_own_graph_follows_changing_addresses(block):
    ours, theirs = block
    inputs = [randn(33, 64) for _ in range(6)]
    keep_busy()  # So that each update of the graph comes while earlier launches of it are still queued.
    for x, result in [(x, ours(x)) for x in inputs + inputs[::-1]]:
        assert_close(result, theirs(x))


@pytest.mark.parametrize("rows", [33, 57], ids=["planned_before", "planned_while_capturing"])
def test_capture_and_replay(block, rows):
    ours, theirs = block
    x, table, picks = randn(rows, 64), randn(9, 64), torch.zeros(rows, dtype=torch.int64, device="cuda")
    ours(randn(33, 64))
    ours(randn(34, 64))  # Leaves a program that takes any number of rows.
    kiln.gather(table, picks)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ours(ours(x) + kiln.gather(table, picks))
    for _ in range(3):
        x.copy_(randn(rows, 64))
        picks.random_(9)
        ours(randn(2000, 64))  # Runs between the replays leave the graph's memory alone.
        graph.replay()
        assert_close(result, theirs(theirs(x) + table[picks]))


def test_a_captured_program_stays_cached():
    scaled = kiln.jit(lambda x, factor: kiln.softmax(x @ x) * factor)
    x = randn(8, 8)
    scaled(x, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scaled(x, 0.5)
    for factor in range(200):
        scaled._program(x, float(factor))
    assert scaled._program(x, 0.5).is_captured()


def test_an_index_out_of_range_leaves_the_device_usable():
    table = randn(9, 4)
    with pytest.raises(kiln.Error, match="9"):
        kiln.gather(table, torch.tensor([1, 9], device="cuda"))
    assert_close(kiln.gather(table, torch.tensor([1, 8], device="cuda")), table[[1, 8]])


def test_running_out_of_memory_leaves_the_device_usable(block):
    side = torch.ones(1, device="cuda").expand(1 << 19, 1 << 19)
    with pytest.raises(torch.OutOfMemoryError):
        kiln.neg(side)
    with pytest.raises(kiln.Error) as caught:
        kiln.jit(lambda a: (a[:, :4] @ a[:4]) @ a[:, :1])(side)  # The first product is a temporary of 1 TiB.
    assert caught.value.kind == "out_of_memory"
    ours, theirs = block
    x = randn(33, 64)
    assert_close(ours(x), theirs(x))


def test_kilns_tensors_are_lent_without_a_copy():
    x = np.float32([1, -2, 3])
    tensor = kiln.neg(kiln.to_device(x, "cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        borrowed = torch.from_dlpack(tensor)
        assert_close(kiln.add(borrowed, tensor), torch.from_numpy(-2 * x).cuda())
        borrowed += 1
    torch.cuda.synchronize()
    assert tensor.numpy().tolist() == [0, 3, -2]
    assert kiln.to_device(borrowed, "cpu").numpy().tolist() == [0, 3, -2]


def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    x = np.random.default_rng(0).standard_normal((2, 5, 6, 3), np.float32)
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        source, given = cupy.asarray(x), cupy.zeros(x.shape, np.float32)
        kiln.relu(given.transpose(0, 3, 1, 2))
        event = keep_busy()
        given.data.copy_from_device_async(source.data, source.nbytes, stream)
        result = kiln.relu(given.transpose(0, 3, 1, 2))
        assert not event.query()
        assert isinstance(result, cupy.ndarray)
        assert result.strides == given.transpose(0, 3, 1, 2).strides
        np.testing.assert_array_equal(result.get(), np.maximum(x, 0).transpose(0, 3, 1, 2))


def test_an_array_of_another_library_is_waited_for():
    cupy = pytest.importorskip("cupy")
    first, second = cupy.asarray(np.ones(50, np.float32)), torch.zeros(50, device="cuda")
    kiln.add(first, second)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        second.fill_(2)
        assert kiln.add(first, second).get().tolist() == [3] * 50


@pytest.mark.parametrize("strategy", ["mma", "wgmma"])
def test_tf32_only_on_request(strategy):
    a, b = torch.randn(1000, 520, device="cuda"), torch.randn(520, 777, device="cuda")
    exact = a.double() @ b.double()

    def error(allow_tf32):
        result = kiln.jit(lambda x, y: x @ y, allow_tf32=allow_tf32, strategy=strategy)(a, b)
        return float((result - exact).norm() / exact.norm())

    assert error(False) < 1e-6
    if torch.cuda.get_device_capability() >= (8, 0):
        assert 1e-5 < error(True) < 2e-3
