"""RNN, LSTM and GRU, forward and backward, against PyTorch's float64 modules and a plain loop under autograd."""

import numpy as np
import pytest

import kiln

torch = pytest.importorskip("torch", reason="PyTorch is not installed; with micromamba on PATH, ./dev test installs it")
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_near(actual, expected, bound=2e-6):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs).norm() <= bound * theirs.norm()


def weights_of(module):
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "peephole", "weight_hr"
    ends = [f"_l{i}{side}" for i in range(module.num_layers) for side in ("", "_reverse")[: 1 + module.bidirectional]]
    return [[getattr(module, name + end, None) for name in names] for end in ends]


def tensors_in(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def narrowed(tree, dtype=torch.float32):
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().to(dtype) if x.is_floating_point() else x, tree
    )


def check_with_gradients(kind, expected, arguments, options, device="cpu", dtype=torch.float32, bound=3e-6):
    """`arguments` hold the float64 leaves that `expected` was computed from."""
    seeds = [torch.randn_like(result) for result in expected]
    leaves = [leaf for leaf in tensors_in(arguments) if leaf.requires_grad]
    expected = [*expected, *torch.autograd.grad(expected, leaves, seeds)]

    @kiln.jit(device=device)
    def both_ways(arguments, seeds):
        results = getattr(kiln, kind)(**arguments, **options)
        values = [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if leaf is not None]
        return [*results, *kiln.grad(results, [value for value in values if value.dtype != kiln.s64], seeds)]

    assert_near(both_ways(*narrowed((arguments, seeds), dtype)), expected, bound)


def module_case(kind, steps, batch, lengths=None, **settings):
    module = getattr(torch.nn, kind.upper())(7, 19, **settings).double()
    count = module.num_layers * (1 + module.bidirectional)
    shapes = {"x": (steps, batch, 7), "hidden": (count, batch, module.proj_size or 19), "cell": (count, batch, 19)}
    given = {name: torch.randn(shapes[name]).double().requires_grad_() for name in [*shapes][: 2 + (kind == "lstm")]}
    x, *states = given.values()
    if lengths:
        x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        given["lengths"] = torch.tensor(lengths)
    y, last = module(x, tuple(states) if kind == "lstm" else states[0])
    if lengths:
        y = torch.nn.utils.rnn.pad_packed_sequence(y, total_length=steps)[0]
    options = {"direction": "both" if module.bidirectional else "forward"}
    if "nonlinearity" in settings:
        options["activations"] = [settings["nonlinearity"]]
    return kind, tensors_in([y, last]), {**given, "weights": weights_of(module)}, options


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (2, 3), (9, 1), (40, 1), (6, 45)])
def test_one_layer(kind, steps, batch):
    check_with_gradients(*module_case(kind, steps, batch))


@pytest.mark.parametrize("lengths", [None, [5, 1, 3]])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("rnn", {"nonlinearity": "relu"}), ("gru", {"bias": False}), ("lstm", {}), ("lstm", {"proj_size": 5})],
)
def test_stacked_and_bidirectional(kind, settings, lengths):
    check_with_gradients(*module_case(kind, 6, 3, lengths, num_layers=2, bidirectional=True, **settings))


@pytest.mark.parametrize(("kind", "lengths"), [("lstm", None), ("gru", [4, 2, 5])])
def test_on_a_gpu(device, kind, lengths):
    case = module_case(kind, 5, 3 if lengths else 8, lengths, bidirectional=kind == "gru")
    check_with_gradients(*case, device=device)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-13), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_other_types(kind, dtype, bound):
    check_with_gradients(*module_case(kind, 6, 4), dtype=dtype, bound=bound)


def plain_lstm(x, weights, clip, couples_gates):
    w, r, bias, _, peephole = weights[0]
    h = c = torch.zeros(x.shape[1], r.shape[1]).double()
    outputs, (pi, pf, po) = [], peephole.chunk(3)
    for step in x.flip(0):
        i, f, g, o = (step @ w.T + h @ r.T + bias).chunk(4, 1)
        i = (i + pi * c).clamp(-clip, clip).sigmoid()
        f = 1 - i if couples_gates else (f + pf * c).clamp(-clip, clip).sigmoid()
        c = f * c + i * g.clamp(-clip, clip).tanh()
        h = (o + po * c).clamp(-clip, clip).sigmoid() * c.tanh()
        outputs.insert(0, h)
    return torch.stack(outputs), h[None], c[None]


def random_leaves(*shapes):
    return [None if shape is None else (torch.randn(shape).double() / 2).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("couples_gates", [False, True])
def test_peephole_and_clip_in_reverse(couples_gates):
    x, *weights = random_leaves((5, 3, 4), (24, 4), (24, 6), (24,), None, (18,))
    arguments, options = {"x": x, "weights": [weights]}, {"clip": 0.9, "couples_gates": couples_gates}
    check_with_gradients("lstm", plain_lstm(**arguments, **options), arguments, {**options, "direction": "reverse"})


@pytest.mark.parametrize("reset_after_product", [False, True])
def test_attention_gated_gru(reset_after_product):
    x, attention, w, r, wb, rb = random_leaves((5, 3, 4), (5, 3), (18, 4), (18, 6), (18,), (18,))
    h, outputs = torch.zeros(3, 6).double(), []
    for step, share in zip(x, attention, strict=True):
        (xz, xr, xn), (hz, hr, hn) = (step @ w.T + wb).chunk(3, 1), (h @ r.T + rb).chunk(3, 1)
        reset, update = (xr + hr).sigmoid(), (xz + hz).sigmoid() * (1 - share[:, None])
        candidate = (xn + (reset * hn if reset_after_product else (reset * h) @ r[12:].T + rb[12:])).tanh()
        h = update * h + (1 - update) * candidate
        outputs.append(h)
    arguments = {"x": x, "weights": [[w, r, wb, rb]], "attention": attention}
    options = {"gate_order": "onnx", "reset_after_product": reset_after_product}
    check_with_gradients("gru", [torch.stack(outputs), h[None]], arguments, options)


def test_padding_reaches_nothing():
    case = module_case("lstm", 4, 2, [2, 4], bidirectional=True)
    case[2]["x"].data[2:, 0] = torch.nan
    check_with_gradients(*case)


def compiled_lstm(module, with_gradient=False, **options):
    graph = kiln.Graph()
    x = graph.input("x", kiln.f32, [None, None, module.input_size])
    direction = "both" if module.bidirectional else "forward"
    results = kiln.lstm(kiln.transpose(x, [1, 0, 2]), narrowed(weights_of(module)), direction=direction)
    for result in [*results, *(kiln.grad(results[:1], [x]) if with_gradient else [])]:
        graph.output(result)
    return kiln.compile(graph, **options)


def test_one_program_serves_every_size():
    module = torch.nn.LSTM(5, 16, 2, batch_first=True).double()
    program = compiled_lstm(module, with_gradient=True)
    for shape in [(3, 4, 5), (1, 300, 5), (50, 1, 5)]:
        x = torch.randn(shape).double().requires_grad_()
        y, last = module(x)
        assert_near(program.run([narrowed(x)]), [y.transpose(0, 1), *last, *torch.autograd.grad(y.sum(), x)])
    y, hidden, cell, _ = program.run([torch.ones(3, 0, 5)])
    assert y.shape == (0, 3, 16)
    assert hidden.tolist() == cell.tolist() == torch.zeros(2, 3, 16).tolist()
    assert program.run([torch.ones(0, 4, 5)])[0].shape == (4, 0, 16)


def test_a_turn_takes_few_steps_at_any_length():
    program = compiled_lstm(torch.nn.LSTM(8, 32), with_gradient=True, threads=1)
    short, long = (program.explain([torch.ones(4, steps, 8)]) for steps in (10, 10000))
    assert [step.nest for step in short] == [step.nest for step in long]
    assert [step.problem for step in long if step.nest == "repeat"] == ["10000 turns of 2 steps"] * 2


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize(("batch", "width"), [(1, 50), (1, 600), (7, 50), (40, 320)])
def test_threads_change_no_bit(batch, width, both):
    module, x = torch.nn.LSTM(32, width, batch_first=True, bidirectional=both), torch.randn(batch, 7, 32)
    one, *others = (compiled_lstm(module, with_gradient=True, threads=count).run([x]) for count in (1, 2, 3))
    assert_near(one[:1], [module.double()(x.double())[0].transpose(0, 1)])
    assert all(all(map(torch.equal, one, other)) for other in others)


@pytest.mark.parametrize(("batch", "both"), [(8, False), (1, True)])
def test_threads_take_rows_or_directions(batch, both):
    steps = compiled_lstm(torch.nn.LSTM(8, 32, bidirectional=both), threads=2).explain([torch.ones(batch, 9, 8)])
    assert [step.plan.split(",")[0] for step in steps if step.nest == "repeat"] == ["2 lanes"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((2, 3), np.float32)}, r"gru: x is \[2, 3\], expected \[steps, batch, features\]"),
        ({"x": np.ones((2, 3, 5), np.float32)}, r"input weights' shape is \[18, 4\], expected \[18, 5\]"),
        ({"hidden": np.ones((2, 3, 6), np.float32)}, r"initial state is \[2, 3, 6\], expected \[1, 3, 6\]"),
        ({"lengths": np.ones(3, np.float32)}, "lengths is f32, expected integers"),
        ({"direction": "both"}, "given 1 sets of weights, expected 2 for each layer"),
        ({"activations": ["relu"]}, "given 1 activations, expected 2"),
        ({"clip": -1.0}, "clip is -1, expected a positive number"),
    ],
)
def test_errors(normal, change, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.gru(**{"x": normal(2, 3, 4), "weights": [(normal(18, 4), normal(18, 6))], **change})
