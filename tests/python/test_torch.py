"""PyTorch's tensors, and the operators whose arguments follow PyTorch's."""

import sys

import numpy as np
import pytest

import kiln

torch = pytest.importorskip("torch", reason="PyTorch is not installed; with micromamba on PATH, ./dev test installs it")
functional = torch.nn.functional
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
)
def test_tensors_go_in_and_out(dtype):
    x = torch.randint(0, 100, (5, 6)).to(dtype)[1:, ::2]
    assert_close(kiln.transpose(x), x.T, rtol=0, atol=0)
    assert_close(kiln.cast(x.float(), dtype), x, rtol=0, atol=0)


@pytest.mark.parametrize("x", [torch.ones(()), torch.ones(0, 3), torch.ones(1).expand(2, 3)])
def test_odd_shapes(x):
    assert_close(kiln.neg(x), -x)


def test_kiln_may_be_imported_first(output_of):
    script = "import kiln; kiln.neg(memoryview(b'1')); import torch; print(kiln.neg(torch.ones(1)))"
    assert output_of(sys.executable, "-c", script) == "tensor([-1.])\n"


def test_the_first_array_chooses_the_kind():
    tensor, array = torch.ones(2), np.ones(2, np.float32)
    assert type(kiln.add(tensor, array)) is torch.Tensor
    assert type(kiln.add(array, tensor)) is np.ndarray


def test_channels_last_stays_so():
    x = torch.randn(2, 5, 6, 7).contiguous(memory_format=torch.channels_last)
    assert kiln.conv(x, torch.randn(4, 5, 3, 3)).is_contiguous(memory_format=torch.channels_last)


def test_gradients_are_never_cut_silently():
    layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    captured = kiln.jit(lambda x: x @ layer.weight.T + layer.bias)
    for call in (lambda: kiln.relu(layer.weight), lambda: captured(x), lambda: kiln.neg(x[0, :3], out=layer.bias)):
        with pytest.raises(kiln.Error, match="requires grad"):
            call()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(kiln.relu(layer.weight), layer.weight.relu())
            assert_close(captured(x), layer(x))
            out = torch.empty(2, 4)
            assert_close(kiln.neg(x, out=out), -x)


def test_autograd_notices_out():
    weights, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weights * x).sum()
    assert kiln.neg(x, out=x) is x
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_tensor_on_the_left_of_a_value():
    weights, x = torch.randn(3, 3), torch.randn(3, 3)
    assert_close(kiln.jit(lambda x: weights + weights @ x)(x), weights + weights @ x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, dtype=torch.complex64),
        lambda: torch.ones(2, dtype=torch.complex64).conj().imag,
    ],
)
def test_unsupported_tensors(make):
    with pytest.raises(kiln.Error) as caught:
        kiln.neg(make())
    assert caught.value.kind == "unsupported"


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes", "options"),
    [
        (kiln.conv, functional.conv2d, [(6, 2, 3, 2), (6,)], {"stride": (2, 1), "padding": (1, 2), "groups": 2}),
        (kiln.conv, functional.conv2d, [(6, 4, 3, 3)], {"padding": "same", "dilation": 2}),
        (
            kiln.conv_transpose,
            functional.conv_transpose2d,
            [(4, 3, 3, 3), (6,)],
            {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2, "dilation": 2},
        ),
    ],
)
def test_convolutions(ours, theirs, shapes, options):
    tensors = [torch.randn(shape) for shape in [(2, 4, 9, 10), *shapes]]
    assert_close(ours(*tensors, **options), theirs(*tensors, **options), rtol=1e-4, atol=1e-4)


def test_pooling_and_resizing():
    x = torch.randn(2, 4, 9, 10)
    assert_close(kiln.max_pool(x, 3, 2, 1, ceil_mode=True), functional.max_pool2d(x, 3, 2, 1, ceil_mode=True))
    assert_close(kiln.average_pool(x, (3, 2), padding=1, count_padding=True), functional.avg_pool2d(x, (3, 2), None, 1))
    assert_close(kiln.resize(x, (2, 4, 5, 13), "nearest", "asymmetric", "floor"), functional.interpolate(x, (5, 13)))
    assert_close(
        kiln.rescale(x, (1, 1, 2, 1.5), "linear", "align_corners"),
        functional.interpolate(x, scale_factor=(2, 1.5), mode="bilinear", align_corners=True),
    )


@pytest.mark.parametrize("shape", [(5, 13), (23, 40), (31, 3)])
@pytest.mark.parametrize(("mode", "antialias"), [("cubic", False), ("cubic", True), ("linear", True)])
def test_wide_filters(shape, mode, antialias):
    x = torch.randn(2, 4, 31, 29)
    wide = x.double().requires_grad_()
    expected = functional.interpolate(wide, shape, mode="bi" + mode, antialias=antialias)
    for image in (x, x.contiguous(memory_format=torch.channels_last), x.double()):
        actual = kiln.resize(image, (2, 4, *shape), mode, antialias=antialias)
        assert_close(actual.double(), expected, rtol=0, atol=1e-6 * x.abs().max())
    assert_close(kiln.resize(x.half(), (2, 4, *shape), mode, antialias=antialias), expected.half(), rtol=0, atol=4e-3)
    gradient = kiln.jit(lambda x: kiln.grad([kiln.resize(x, (2, 4, *shape), mode, antialias=antialias)], [x])[0])
    assert_close(gradient(x), torch.autograd.grad(expected.sum(), wide)[0].float())


@pytest.mark.parametrize("units", ["edges", "centres"])
@pytest.mark.parametrize(("border", "padding"), [("zeros", "zeros"), ("edge", "border"), ("reflect", "reflection")])
@pytest.mark.parametrize(("mode", "theirs"), [("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic")])
def test_grid_sample(mode, theirs, border, padding, units):
    torch.manual_seed(0)
    for spatial in [(7, 9), (1, 4)] if mode == "cubic" else [(7, 9), (3, 1, 5)]:
        x, grid = torch.randn(2, 5, *spatial), 2 * torch.randn(2, *[6] * len(spatial), len(spatial))
        expected = functional.grid_sample(x.double(), grid.double(), theirs, padding, units == "centres")
        assert_close(kiln.grid_sample(x, grid, mode, border, units), expected.float(), rtol=0, atol=2e-5)
    if mode != "nearest":
        x, grid = x.double().requires_grad_(), grid.double().requires_grad_()
        total = functional.grid_sample(x, grid, theirs, padding, units == "centres").sum()
        gradients = kiln.jit(lambda x, grid: kiln.grad([kiln.grid_sample(x, grid, mode, border, units)], [x, grid]))
        assert_close(gradients(x.detach(), grid.detach()), torch.autograd.grad(total, [x, grid]))


def test_activations_have_the_same_defaults():
    x = torch.randn(50)
    for name in ("leaky_relu", "elu", "celu", "selu", "hard_sigmoid"):
        assert_close(getattr(kiln, name)(x), getattr(functional, name.replace("hard_", "hard"))(x))


def test_attention():
    q, k, v = torch.randn(3, 2, 4, 9, 16)
    mask = torch.rand(9, 9) > 0.3
    assert_close(kiln.attention(q, k, v, mask), functional.scaled_dot_product_attention(q, k, v, mask))
    assert_close(kiln.attention(q, k, v, causal=True), functional.scaled_dot_product_attention(q, k, v, is_causal=True))
