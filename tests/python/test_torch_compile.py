"""torch.compile(backend="kiln"), on the CPU and on CUDA: what surrounds the operators."""

import copy
import logging

import pytest

import kiln

torch = pytest.importorskip("torch", reason="PyTorch is not installed; with micromamba on PATH, ./dev test installs it")
pytest.importorskip("kiln.torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not (torch.cuda.is_available() and "cuda" in kiln.devices()):
        pytest.skip("needs a CUDA device, and PyTorch built for it")
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.set_default_device(None if request.param == "cpu" else request.param)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param
    torch.set_default_device(None)


def compiled(function, dynamic=False, **options):
    return torch.compile(
        function, backend="kiln", fullgraph=True, dynamic=dynamic, options={"fallback": False} | options
    )


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def gradients(function, tensors, *arguments):
    """The output, and the gradients for a seeded gradient of it."""
    y = function(*arguments)
    seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(y)
    return y, *torch.autograd.grad(y, list(tensors), seed)


def assert_learns_as_float64(model, forward, *inputs, tolerance=2e-4):
    exact = copy.deepcopy(model).double()
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    found, expected = gradients(forward, model.parameters(), *inputs), gradients(exact, exact.parameters(), *wide)
    largest = max(each.norm() for each in expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * (theirs.norm() + largest / 100)
    assert_close(dict(model.named_buffers()), dict(exact.named_buffers()), tolerance)


def small_cnn():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    layers += [nn.Conv2d(16, 16, 3, 2, groups=16), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 8, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, 96), nn.GELU(), nn.Linear(96, width))

    def forward(self, x):
        q, k, v = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)


@torch.no_grad()
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_inference(layout):
    model, x = small_cnn().eval(), torch.randn(2, 3, 20, 17).contiguous(memory_format=layout)
    assert_close(compiled(model)(x), model(x))


@torch.no_grad()
def test_outputs_have_eager_strides_and_aliases():
    def function(x, image, weights):
        y = x.t() * 2
        return y, y[1:], x.view(-1), x.clone(), x + 0, x.t().contiguous(), functional.conv2d(image, weights)

    inputs = torch.randn(4, 6), torch.randn(2, 8, 6, 6), torch.randn(8, 8, 3, 3)
    found, expected = compiled(function)(*inputs), function(*inputs)
    assert_close(found, expected)
    assert [each.stride() for each in found] == [each.stride() for each in expected]

    def sharing(outputs):
        memories = [each.untyped_storage().data_ptr() for each in (*inputs, *outputs)]
        return [memories.index(memory) for memory in memories]

    assert sharing(found) == sharing(expected)


def test_mutation():
    def function(a, b, cache):
        old = a.clone()
        a.copy_(b.flip(0))
        b.add_(old.t())
        cache[:, 2:3] = a.sum(1, keepdim=True)
        return a * 2

    ours = [torch.randn(5, 5), torch.randn(5, 5).t(), torch.zeros(5, 9)[:, 1:]]
    theirs = [each.clone() for each in ours]
    assert_close(compiled(function)(*ours), function(*theirs))
    assert_close(ours, theirs)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_optimizers(kind, foreach):
    ours = [nn.Parameter(torch.randn(7, 5)), nn.Parameter(torch.randn(3))]
    theirs = copy.deepcopy(ours)
    settings = {"lr": 0.1, "foreach": foreach} | ({"momentum": 0.9} if kind == "SGD" else {})
    optimizers = [getattr(torch.optim, kind)(parameters, **settings) for parameters in (ours, theirs)]
    step = torch.compile(optimizers[0].step, backend="kiln", options={"fallback": False})
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        with kiln.torch.profile() as steps:
            step()
        optimizers[1].step()
        assert steps
    assert_close(ours, theirs)


@torch.no_grad()
def test_dynamic_shapes_compile_once():
    block = Block()

    def function(x, shift):
        places = torch.arange(x.shape[1])[:, None] + shift
        return block(x + places / x.shape[1])[:, 1:].flatten(0, 1) * x.shape[0] ** -0.5

    ours = compiled(function, dynamic=True)
    ours(torch.randn(3, 9, 64), 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, length, shift in (2, 5, 7), (5, 33, -3):
            x = torch.randn(batch, length, 64)
            assert_close(ours(x, shift), function(x, shift))


@torch.no_grad()
def test_weights_are_read_afresh_unless_frozen():
    model, other, x = small_cnn().eval(), small_cnn().eval(), torch.randn(2, 3, 16, 16)
    fresh, frozen, before = compiled(model), compiled(model, freeze=True), model(x)
    assert_close([fresh(x), frozen(x)], [before, before])
    model[0].weight.data.mul_(-2)  # PyTorch's version counter misses this.
    assert_close([fresh(x), frozen(x)], [model(x), before])
    assert_close(compiled(other, freeze=True)(x), other(x))


@torch.no_grad()
def test_a_buffer_that_the_graph_changes_is_not_frozen():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    model = compiled(Total(), freeze=True)
    assert [model(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 6]


def test_what_kiln_lacks_stays_with_pytorch(caplog):
    def function(x):
        y = (x * 2).t()
        return (y.lgamma() + y).sum(0).digamma()[1:] * 3

    x = torch.rand(4, 6) + 1
    with caplog.at_level(logging.WARNING, "kiln.torch"):
        assert_close(compiled(function, fallback=True)(x), function(x))
    assert "aten.lgamma.default (no rule); aten.digamma.default" in caplog.text
    with pytest.raises(Exception, match=r"fallback is off, and Kiln can't run aten\.lgamma"):
        compiled(function)(x)


def test_sizes_that_depend_on_data():
    def function(x):
        picked = x[x > 0]
        return picked.exp() * picked.shape[0]

    ours = compiled(function, fallback=True)
    for _ in range(2):
        x = torch.randn(40)
        assert_close(ours(x), function(x))


def test_bad_options():
    with pytest.raises(Exception, match="no option 'frozen'; expected one of"):
        compiled(lambda x: x + 1, frozen=True)(torch.ones(2))
    with pytest.raises(Exception, match="no mode 'max-autotune'"):
        torch.compile(lambda x: x + 1, backend="kiln", mode="max-autotune")(torch.ones(2))
