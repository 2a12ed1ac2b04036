"""What Dynamo's graphs hold: sizes, writes, views, modes, draws, and operators that we lack."""

import copy
import json
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, counted, normal, run_python
from torch import nn
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from twins import check, compiled, leaf, trained

from tcompile.cli.trace import Trace
from tcompile.runtime import events
from tcompile.torch_backend import backend, graph, interpreter


def test_the_name_is_enough(installed):
    script = """
        import sys, torch
        model = torch.nn.Linear(3, 2)
        fast = torch.compile(model, backend="tcompile")
        x = torch.ones(4, 3)
        fast(x).sum().backward()
        assert torch.equal(model.weight.grad, torch.full((2, 3), 4.0))
        stats = sys.modules["tcompile"].stats()
        assert stats["launches"]["c"] > 0 and stats["fallbacks"] == 0
    """
    run_python(script, env=installed)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"speed": 1}, "no option 'speed'"),
        ({"backend": "gcc"}, "gcc"),
        ({"memory_budget": -1}, "negative"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(torch.sin, backend=backend, options=options)(torch.ones(2))


@pytest.mark.parametrize("target", ["c", "triton"])
def test_generated_kernels(target):
    check(lambda x, w: F.gelu(x @ w).softmax(-1), trained((3, 4), (4, 5)), target)


def test_strides_are_kept_both_ways():
    def scenario(f):
        base = leaf(4, 6, 5, 3)
        results = f(base[1:, ::2].permute(0, 3, 1, 2), base[0, 0, 0].expand(2, 3))
        results[0].sum().backward()
        return results, [y.stride() for y in results], base.grad

    check(lambda x, y: (x.sin(), torch.cat([x, x], 1), y + 1, x.mT.exp()[1:]), scenario, "c")


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_sizes_need_no_more_graphs(dynamic):
    def function(x, w):
        rows, length, width = x.shape
        halves = (x @ w).view(rows * length, 2, width // 2) / length**0.5
        return halves.flatten(1)[1:].cumsum(0) + torch.arange(rows * length - 1)[:, None], rows + 1

    f, w = compiled(function, dynamic=dynamic), nn.Parameter(leaf(4, 4))
    for number, (rows, length) in enumerate([(2, 5), (3, 7), (6, 3), (5, 11), (7, 7)]):
        x = leaf(rows, length, 4)
        with counted() as rise:
            got = f(x, w)
            grads = torch.autograd.grad(got[0].square().sum(), (x, w))
        expected = function(x, w)
        assert_same(
            (got, grads), (expected, torch.autograd.grad(expected[0].square().sum(), (x, w)))
        )
        assert rise["graphs_compiled"] == (2 if number <= (dynamic is None) else 0)
        assert rise["fallbacks"] == rise["graph_breaks"] == 0


def test_a_changing_float_is_an_argument():
    rise = check(
        lambda x, scale: x * scale + 1, lambda f: [f(leaf(3), n / 7) for n in range(1, 12)]
    )
    assert rise["graphs_compiled"] <= 3


def test_buffers_and_optimizer_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    states = []
    for wrap in (lambda f: f, compiled):
        own = copy.deepcopy(model)
        optimizer = torch.optim.SGD(own.parameters(), 0.1, momentum=0.9, foreach=True)
        forward, update = wrap(own), wrap(optimizer.step)
        with counted() as rise:
            for seed in range(3):
                optimizer.zero_grad()
                forward(normal(torch, 2, 2, 5, 5, seed=seed)).square().mean().backward()
                update()
        states.append((own.state_dict(), own.eval() and forward(normal(torch, 1, 2, 5, 5))))
    assert_same(states[1], states[0], floor=1e-2)
    assert rise["fallbacks"] == 0 and rise["numpy"] > 0


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:, ::2]], ids=["whole", "view"])
def test_a_write_to_an_input_gives_it_a_history(part):
    def function(x, w):
        x[0] += 1
        x.mul_(w).relu_()
        return x, x.sum()

    def scenario(f):
        x, w = leaf(3, 4), leaf(1, seed=1)
        base = x * 2
        given, version = part(base), base._version
        same, total = f(given, w)
        (base.sin().sum() + total).backward()
        return same is given, base._version > version, base, x.grad, w.grad

    check(function, scenario, "c")


def test_outputs_that_share_memory_follow_writes():
    def function(x):
        y = x.exp() + 1
        return y, y.t()[1:], y.detach(), x[0], x.detach().t(), y.sum()

    def scenario(f):
        x = leaf(3, 3)
        hidden = x * 1
        y, part, constant, row, _, _ = results = f(hidden)
        part.mul_(2)
        (y.square().sum() + row.sum()).backward()
        shared = constant.data_ptr() == y.data_ptr(), row.data_ptr() == hidden.data_ptr()
        return results, [each.requires_grad for each in results], shared, x.grad

    check(function, scenario)


def test_inputs_that_share_memory_and_are_written_run_in_pytorch():
    def function(a, b):
        a.add_(1)
        return a * b

    f, x, y = compiled(function), torch.arange(6.0), torch.arange(6.0)
    with counted() as rise:
        assert_same(f(x[:3], x[3:]), function(y[:3], y[3:]))
    assert rise["fallbacks"] == 0
    with counted() as rise, pytest.warns(UserWarning, match="share memory"):
        assert_same(f(x[:3], x[1:4]), function(y[:3], y[1:4]))
    assert rise["fallbacks"] == 2


def test_shapes_changed_in_place():
    def function(x):
        y = x.sin()
        y.unsqueeze_(0)
        return y.transpose_(1, 2) + y

    check(function, trained((3, 4)))


def test_grad_modes():
    def function(x):
        with torch.no_grad():
            scale = x.abs().max()
            with torch.enable_grad():
                y = x.sin()
        return y / scale, scale

    check(function, trained((5,)))
    for mode in (torch.no_grad, torch.inference_mode):
        check(lambda x: x.cos() * 2, mode()(lambda f: (f(leaf(3)), f(leaf(3)).requires_grad)))


def mixed(x, w):
    hidden = F.layer_norm(F.linear(x, w), (4,))
    with torch.autocast("cpu", enabled=False):
        exact = hidden.float() @ w
    return hidden, exact, F.cross_entropy(hidden, torch.tensor([0, 1, 2]))


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_autocast(where):
    cast = torch.autocast("cpu", torch.bfloat16)
    if where == "inside":
        check(cast(mixed), trained((3, 4), (4, 4)), tolerance=5e-2)
    else:
        check(mixed, lambda f: trained((3, 4), (4, 4))(cast(f)), tolerance=5e-2)


def test_the_default_dtype():
    def scenario(f):
        torch.set_default_dtype(torch.float64)
        try:
            return f(torch.arange(3))
        finally:
            torch.set_default_dtype(torch.float32)

    check(lambda n: (n / 3, torch.ones(2), torch.tensor([0.1])), scenario)


def test_draws_follow_the_seed():
    f, x = (
        compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25), torch.rand(9)), "c"),
        leaf(4000),
    )
    torch.manual_seed(1)
    with counted() as rise:
        first, second = f(x), f(x)
    assert rise["fallbacks"] == rise["graph_breaks"] == 0
    torch.manual_seed(1)
    assert_same(f(x), first, 1e-30)
    assert not any(map(torch.equal, (*first, first[0]), (*second, first[1])))
    assert (first[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert_same(torch.autograd.grad(first[0].sum(), x)[0], (first[0] != 0) / 0.75)


def spectral(x):
    with torch.no_grad():
        scale = torch.special.i0(x.cos()) + 1
    y = torch.fft.rfft(x.sin()).abs()
    return y.tanh() * scale[:, :3]


def test_what_we_lack_runs_in_pytorch_and_is_named_once():
    def scenario(f):
        return [trained((3, 4))(f) for _ in range(2)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(spectral, scenario, fallbacks=6)
    ours = [each for each in caught if str(each.message).startswith("tcompile: ")]
    assert [str(each.message).split()[1] for each in ours] == [
        "torch.special.i0",
        "torch.fft.rfft",
        "Tensor.abs",
    ]
    assert {each.filename for each in ours} == {__file__}


class Bessel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.special.i1(ctx.saved_tensors[0])


def under_autocast(x):
    with torch.autocast("cpu"):
        return torch.special.i0((x @ x).float() / 9) @ x


def several_results(x):
    values, vectors = torch.linalg.eigh(x @ x.t() + torch.eye(3))
    return (vectors * values) @ vectors.t()


@torch.library.custom_op("tests::add_one_", mutates_args=["x"])
def add_one_(x: torch.Tensor) -> None:
    x.add_(1)


def custom_write(x):
    y = x.detach() * 2
    add_one_(y)
    return y * x


@pytest.mark.filterwarnings("ignore:tcompile")
@pytest.mark.parametrize(
    "function, fallbacks",
    [
        (lambda x: Bessel.apply(x.sin()) + 1, 1),
        (
            lambda x: checkpoint(lambda h: torch.special.i0(h.sin()).log(), x, use_reentrant=False),
            2,
        ),
        (lambda x: torch.linalg.norm(x.sin(), "nuc") * 2, 1),
        (under_autocast, 1),
        (several_results, 1),
        (custom_write, 0),
    ],
)
def test_fallbacks_in_every_setting(function, fallbacks):
    check(
        function,
        trained((3, 3)),
        fallbacks=fallbacks,
        tolerance=2e-2 if function is under_autocast else None,
    )


def test_a_shape_that_depends_on_values_is_a_break():
    def function(x):
        return x.exp()[x > 0].sin() * x.max().item()

    def scenario(f):
        return [f(leaf(9, seed=seed)) for seed in range(4)]

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        check(function, scenario, breaks=8, fullgraph=True)


def test_a_bad_index_is_pytorchs_error_after_the_writes_before_it():
    def function(table, index, before, after):
        before += 1
        rows = table[index]
        after += 1
        return rows

    def scenario(f):
        counts = torch.zeros(2), torch.zeros(2)
        with pytest.raises(IndexError, match="index 5 is out of bounds"):
            f(torch.ones(3, 2), torch.tensor([0, 5]), *counts)
        return counts, [x._version for x in counts]

    check(function, scenario, "c")


def test_a_checkpoint_moves_running_statistics_as_in_eager():
    def function(x, mean, variance):
        def block(h):
            return F.batch_norm(h.sin(), mean, variance, training=True).sin()

        return checkpoint(block, x, use_reentrant=False)

    def scenario(f):
        x, statistics = leaf(5, 3), (torch.zeros(3), torch.ones(3))
        f(x, *statistics).sum().backward()
        return x.grad, statistics

    check(function, scenario)


@pytest.mark.long
def test_trace_reports_on_a_script(installed, tmp_path):
    script, report = tmp_path / "train.py", tmp_path / "report.json"
    script.write_text(
        "import torch\n"
        "def step(x):\n"
        "    return torch.special.i0(x.sin()).sum()\n"
        "torch.compile(step, backend='tcompile')(torch.ones(3, requires_grad=True)).backward()\n"
    )
    command = "import sys; from tcompile.cli.main import main; sys.exit(main())"
    run_python(command, "trace", "--json", report, script, env=installed)
    found = json.loads(report.read_text())
    assert [(each["file"], each["line"]) for each in found["breaks"]] == [(str(script), 3)]
    assert [each["function"] for each in found["graphs"]] == ["step", "step"]
    assert "cos" in found["graphs"][0]["backward"][0]["name"]


def test_trace_gives_dynamos_reason_for_each_segment_of_a_module_compiled_again():
    class Net(nn.Module):
        def forward(self, x):
            return x.sin().masked_select(x > 0).cos()

    fast, trace = compiled(Net(), fullgraph=True), Trace("train.py")
    with events.listening(trace):
        for size in (2, 3):
            fast(torch.ones(size))
    compiles = trace.content(None, with_kernels=False)["compiles"]
    assert [each["kind"] for each in compiles] == ["compile"] * 2 + ["recompile"] * 2
    assert all("size mismatch" in each["cause"] for each in compiles[2:])


def test_a_tensor_from_inference_mode_may_be_used_where_eager_saves_none():
    with torch.inference_mode():
        target = torch.arange(4.0)
    check(lambda x: (x - target).sin(), trained((4,)))


@pytest.mark.filterwarnings("ignore:tcompile")
def test_under_transforms():
    f, x = compiled(lambda x: x.sin() * 2), leaf(3).detach()
    f(x)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones(3)))).tangent
    assert_same(slope, x.cos() * 2)
    mapped = compiled(lambda x: torch.vmap(torch.func.grad(torch.sin))(x * 2) + 1)
    assert_same(mapped(x), (x * 2).cos() + 1)


def test_a_view_that_needs_no_gradient_yet_passes_one_to_its_base():
    def scenario(f):
        w = leaf(3)
        whole, row = f(torch.ones(2, 3))
        row.mul_(w)
        whole.square().sum().backward()
        return whole, w.grad

    check(lambda x: (y := x + 1, y[1]), scenario)


def test_a_stream_block_is_entered_for_its_nodes(monkeypatch):
    stream, entered = torch.Stream(device="cpu"), []

    @contextmanager
    def noting(number):
        assert get_external_object_by_index(number) == stream
        with counted() as rise:
            yield
        entered.append(rise["c"])

    def function(x):
        y = x.sin()
        with stream:
            z = y.exp()
        return z * 2

    monkeypatch.setattr(graph, "get_external_object_by_index", noting)
    assert check(function, lambda f: f(torch.ones(3)), "c")["c"] == 3
    assert entered == [1]


def test_each_of_pytorchs_switches_is_in_a_calls_key(monkeypatch):
    # Importing PyTorch's op_db, as other tests do, freezes the switches.
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", True)
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    changes = [
        (matmul, "fp32_precision", "tf32"),
        (cudnn.conv, "fp32_precision", "ieee"),
        (matmul, "allow_fp16_reduced_precision_reduction", False),
        (matmul, "allow_bf16_reduced_precision_reduction", False),
        (cudnn, "deterministic", True),
        (cudnn, "enabled", False),
    ]
    settings, key = interpreter.settings_of_pytorch(), interpreter.switches_of_pytorch()
    change_no_kernel = {"flash_attention", "efficient_attention", "math_attention"}
    assert len(key) == len(set(settings._fields) - change_no_kernel)
    for owner, name, value in changes:
        before = getattr(owner, name)
        setattr(owner, name, value)
        try:
            assert interpreter.settings_of_pytorch() != settings
            assert interpreter.switches_of_pytorch() != key
        finally:
            setattr(owner, name, before)


def test_symbols_that_must_be_equal_need_no_second_program():
    """Dynamo knows only that the products of two pairs of symbols are equal."""

    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    function = compiled(loss)
    with counted() as rise:
        for shape in ((3, 9), (3, 14), (4, 23)):
            logits, labels = normal(torch, *shape, 7), torch.ones(shape, dtype=torch.long)
            for each in (logits, labels):
                torch._dynamo.maybe_mark_dynamic(each, [0, 1])
            assert_same(function(logits, labels), loss(logits, labels))
    assert rise["graphs_compiled"] == 1
