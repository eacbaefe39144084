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
        q, k, v = (part.view(*x.shape[:2], 2, -1).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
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
        places = torch.arange(x.shape[1], device=x.device)[:, None] + shift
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


@pytest.mark.parametrize(("dynamic", "layout"), [(False, torch.contiguous_format), (True, torch.channels_last)])
def test_gradients_of_a_convolutional_network(dynamic, layout):
    model = small_cnn().to(memory_format=layout)
    forward = compiled(model, dynamic)
    for batch, height in [(4, 20), (5, 27)][: 1 + dynamic]:
        assert_learns_as_float64(model, forward, torch.randn(batch, 3, height, 17).contiguous(memory_format=layout))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_attention(dynamic):
    model = Block()
    forward = compiled(model, dynamic)
    for batch, length in [(3, 19), (4, 40)][: 1 + dynamic]:
        assert_learns_as_float64(model, forward, torch.randn(batch, length, 64))


@pytest.mark.parametrize("form", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
@pytest.mark.parametrize("masked", [False, True])
def test_each_form_of_attention(place, form, masked):
    if form not in ("FLASH_ATTENTION", "MATH") if place == "cpu" else masked and form == "FLASH_ATTENTION":
        pytest.skip("PyTorch has no such kernel")
    qkv = [torch.randn(2, 3, 40, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    wide, mask = [each.detach().double().requires_grad_() for each in qkv], torch.rand(2, 1, 40, 40) > 0.3

    def function(*qkv):
        return functional.scaled_dot_product_attention(*qkv, mask if masked else None, is_causal=not masked)

    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, form)):
        found = gradients(compiled(function), qkv, *qkv)
        with torch.no_grad():
            assert_close(compiled(function)(*qkv), found[0], 2e-2)
    assert_close(found, gradients(function, wide, *wide), 5e-2)


@pytest.mark.parametrize("form", ["flash", "efficient", "cudnn"])
def test_cudas_forms_of_attention_trace_and_run_anywhere(form):
    """Kiln runs all of them, so only their shape functions are needed."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{form}_attention")
    qkv = [torch.randn(2, 3, 40, 64, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    wide, extra = [each.detach().double().requires_grad_() for each in qkv], () if form == "flash" else (None, True)
    found = gradients(compiled(lambda *qkv: operator(*qkv, *extra, is_causal=True, scale=0.2)[0]), qkv, *qkv)
    exact = gradients(lambda: functional.scaled_dot_product_attention(*wide, is_causal=True, scale=0.2), wide)
    assert_close(found, exact, 1e-2)


def test_cudnns_batch_norm():
    x, scale, shift = (torch.randn(shape, requires_grad=True) for shape in [(4, 3, 5, 5), 3, 3])
    ours, theirs = ([torch.zeros(3), torch.ones(3)] for _ in range(2))
    function = compiled(lambda: torch.cudnn_batch_norm(x, scale, shift, *ours, True, 0.1, 1e-5)[0])
    expected = gradients(lambda: functional.batch_norm(x, *theirs, scale, shift, True), (x, scale, shift))
    assert_close(gradients(function, (x, scale, shift)), expected)
    assert_close(ours, theirs)


def test_cpu_memory_is_reused_once_it_is_free(place):
    if place != "cpu":
        pytest.skip("PyTorch does this itself on CUDA")
    x, function = torch.randn(300, 300, requires_grad=True), compiled(lambda x, factor: x * factor)
    first, second = function(x, torch.tensor(2.0)), function(x, torch.tensor(3.0))
    kept, address = first.detach()[1], second.data_ptr()
    del first, second
    assert function(x, torch.tensor(4.0)).data_ptr() == address
    kiln.torch.empty_cache()
    assert_close(kept, x[1] * 2)


@pytest.mark.parametrize(("make", "shape"), [(small_cnn, (8, 3, 20, 17)), (Block, (3, 24, 64))])
def test_autocast(place, make, shape):
    model = make()
    forward = torch.autocast(place, torch.bfloat16)(compiled(model))
    assert_learns_as_float64(model, forward, torch.randn(shape), tolerance=0.25 if make is small_cnn else 0.03)
    assert forward(torch.randn(shape)).dtype == torch.autocast(place, torch.bfloat16)(model)(torch.randn(shape)).dtype


def test_saved_tensors_keep_kilns_layout():
    model, saved = small_cnn(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        compiled(model)(torch.randn(4, 3, 20, 17))
    images = [each for each in saved if each.ndim == 4 and each.shape[:2] == (4, 16) and each.is_floating_point()]
    assert images
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in images)


def test_no_step_is_wasted():
    """Running statistics are updated in place, and attention gives its log-sum-exp in the same pass."""
    norm, block = compiled(nn.BatchNorm2d(5)), compiled(Block())
    with kiln.torch.profile() as steps:
        norm(torch.randn(4, 5, 6, 6))
    assert "copy" not in [step.operators for step in steps]
    with kiln.torch.profile() as steps:
        block(torch.randn(2, 10, 64))
    assert [step.nest for step in steps].count("attention") == 1


def test_pytorch_may_read_what_kiln_saved():
    class Mixed(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x).exp()
            return (y.flatten(1) + 1).lgamma() + y.flatten(1).sin()

    model = Mixed(8, 16, 3)
    assert_learns_as_float64(model, compiled(model, fallback=True), torch.randn(2, 8, 7, 7))


def test_dropout():
    x = torch.ones(200, 100, requires_grad=True)
    function = compiled(lambda x: (functional.dropout(x, 0.25), functional.dropout(x, 0.25)))
    torch.manual_seed(5)
    first, second = function(x)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert abs(((first == 0) & (second == 0)).float().mean() - 0.0625) < 0.01
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(function(x)[0], first)
    torch.manual_seed(5)
    assert torch.equal(function(x)[0], first)


def test_checkpointing():
    model = Block()
    forward = compiled(lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False))
    assert_learns_as_float64(model, forward, torch.randn(2, 10, 64))


def test_streams_and_graphs(place):
    if place == "cpu":
        pytest.skip("only CUDA has them")
    model, x, stream = small_cnn(), torch.randn(4, 3, 20, 17), torch.cuda.Stream()
    forward, graph = compiled(model), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward(x).square().sum().backward()
        torch.cuda._sleep(200_000_000)
        late = forward(x.normal_()).detach()
        assert_close(late, model(x))
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        forward(x).square().sum().backward()
    x.normal_()
    graph.replay()
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    assert_close([parameter.grad for parameter in model.parameters()], expected, 1e-3)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()

        def layer(inputs, kernel, stride):
            return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)

        self.branch = nn.Sequential(*layer(inputs, 3, outputs // inputs), nn.ReLU(True), *layer(outputs, 3, 1))
        self.shortcut = nn.Sequential(*layer(inputs, 1, 2) if inputs != outputs else ())

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu_()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head), torch.randn(8, 3, 40, 40), torch.arange(8)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 64), nn.Embedding(24, 64)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(64))

    def forward(self, tokens):
        x = self.blocks(self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device)))
        return (x @ self.words.weight.t() / 8).flatten(0, 1)


def gpt():
    text = torch.randint(50, (4, 25))
    return Gpt(), text[:, :-1], text[:, 1:].flatten()


@pytest.mark.parametrize(("make", "rate"), [(resnet18, 1e-4), (gpt, 0.15)])
def test_fifty_steps_follow_eager(make, rate):
    model, x, labels = make()

    def losses(model, wrap):
        loss_of = wrap(lambda: functional.cross_entropy(model(x), labels))
        optimizer = torch.optim.SGD(model.parameters(), rate, 0.9, fused=True)
        for _ in range(50):
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            optimizer.step()
            yield loss.item()

    ours, theirs = list(losses(copy.deepcopy(model), compiled)), list(losses(model, lambda function: function))
    assert theirs[-1] < theirs[0] / 4
    assert ours == pytest.approx(theirs, rel=0.03 if make is resnet18 else 1e-3)
