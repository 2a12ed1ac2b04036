"""Users' Triton kernels on tcompile's tensors, against the same program in eager PyTorch."""

import os
from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
from support import ROOT, assert_same, counted, normal, run_python
from triton.language.extra import libdevice
from user_kernels import PROGRAMS, axpy, scale_, softmax_function, square_function, total, train

import tcompile

pytestmark = pytest.mark.usefixtures("pytorch_launches")


def check(make, sizes=((6, 20),), calls=3, **options):
    """Eager, then compiled: traced, and with its Python skipped."""
    compiled = tcompile.compile(make(tcompile), fullgraph=True, **options)
    with counted() as rise:
        for shape in sizes:
            expected = train(torch, make(torch), shape)
            assert_same(train(tcompile, make(tcompile), shape), expected)
            for _ in range(calls):
                assert_same(train(tcompile, compiled, shape), expected)
    assert rise["graph_breaks"] == rise["fallbacks"] == 0
    return rise


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("backend", ["c", "numpy", pytest.param("triton", marks=pytest.mark.long)])
def test_programs_equal_pytorch(name, backend):
    check(PROGRAMS[name], backend=backend, calls=2)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "name",
    [
        x if x in ("function", "tuned") else pytest.param(x, marks=pytest.mark.long)
        for x in PROGRAMS
    ],
)
def test_programs_on_a_gpu(name, on_cuda):
    check(PROGRAMS[name], mode="reduce-overhead")


def test_sizes_become_symbols():
    rise = check(PROGRAMS["function"], [(6, 20), (9, 24), (14, 28), (11, 18)], calls=1)
    assert rise["graphs_compiled"] == 4  # a forward and a backward, fixed and then symbolic


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_with_symbolic_sizes(name):
    check(PROGRAMS[name], [(6, 20), (10, 28), (14, 24)], calls=1, dynamic=True)


@pytest.mark.parametrize("budget", [None, 0])
def test_a_kernel_is_run_again_for_a_checkpoint_or_a_budget(budget):
    def make(lib):
        softmax = softmax_function(lib)
        inner = lambda x: softmax.apply(x * 2).sin()  # noqa: E731
        if budget is None:
            return lambda x, y: lib.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)
        return lambda x, y: inner(x)

    check(make, memory_budget=budget, calls=1)
    x = normal(tcompile, 6, 20, grad=True)
    assert steps(make(tcompile), x, x, memory_budget=budget)[1].count("softmax_kernel") == 1


def steps(function, *args, **options):
    (graph,) = tcompile.explain(function, *args, target="cpu", **options).to_dict()["graphs"]
    return [
        [x["name"] if x["user"] else "generated" for x in graph[h]] for h in ("forward", "backward")
    ]


def test_memory_that_nothing_else_needs_is_written_where_it_lies():
    x = tcompile.ones(4, 8, 8)
    assert steps(lambda x: scale_(scale_(x, 2.0), 3.0), x)[0] == ["scale_kernel"] * 2
    assert steps(lambda x: scale_(x @ x, 2.0), x)[0] == ["generated", "scale_kernel"]
    assert steps(lambda x: scale_(x.clone(), 2.0), x)[0] == ["generated", "scale_kernel"]


def test_a_backward_writes_to_the_saved_tensors_that_the_caller_can_see():
    def scenario(lib, wrap):
        square = square_function(lib)
        function = wrap(lambda x, calls: square.apply(x, calls) + square.apply(x.sin(), calls))
        x, calls = normal(lib, 5, grad=True), lib.zeros(2)
        given = x * 1
        function(given, calls).sum().backward()
        return given, calls

    with counted() as rise:
        got = scenario(tcompile, lambda f: tcompile.compile(f, fullgraph=True))
    assert_same(got, scenario(torch, lambda f: f))
    assert got[1].tolist() == [211, 211] and not rise["fallbacks"]


@pytest.mark.parametrize("create_graph", [False, True])
def test_both_directions_write_to_one_input(create_graph):
    """With `create_graph` the Function's real backward runs, after the forward ran again on a copy."""

    def scenario(lib, wrap):
        square, calls = square_function(lib), lib.zeros(2)
        function = wrap(lambda x, calls: square.apply(x.sin(), calls).sum())
        x = normal(lib, 5, grad=True)
        results = [function(x, calls) for _ in range(2)]
        grads = [lib.autograd.grad(y, x, create_graph=create_graph)[0].detach() for y in results]
        return grads, calls

    got = scenario(tcompile, tcompile.compile)
    assert_same(got, scenario(torch, lambda f: f))
    assert got[1].tolist() == [211, 211]


def test_a_split_backward_that_writes_runs_in_its_first_part():
    def forward(lib, wrap):
        square, calls = square_function(lib), lib.zeros(2)
        x, w = normal(lib, 5, grad=True), normal(lib, 5, 5, grad=True)
        return wrap(lambda x, w, calls: square.apply(x @ w, calls).sum())(x, w, calls), x, w, calls

    y, x, w, calls = forward(torch, lambda f: f)
    expected = *torch.autograd.grad(y, [x, w]), calls
    for wrap in (lambda f: f, tcompile.compile):
        y, x, w, calls = forward(tcompile, wrap)
        first, finish = tcompile.autograd.split_backward(y, None, x, w)
        written = calls.clone()
        assert_same((*first, *finish(), written), expected)


def test_a_gradient_that_a_kernel_writes_over_stays_whole_for_others():
    """In eager, the kernel would spoil the one that goes straight to `x`."""
    softmax = softmax_function(tcompile)
    got = train(tcompile, tcompile.compile(lambda x, y: x.sin() + softmax.apply(x)), (3, 5))
    assert_same(got, train(torch, lambda x, y: x.sin() + x.softmax(1), (3, 5)))


def test_a_whole_step_holds_the_kernels_of_its_backward():
    def scenario(lib, wrap):
        softmax, square = softmax_function(lib), square_function(lib)
        x, calls = normal(lib, 3, 5, grad=True), lib.zeros(2)
        step = wrap(lambda: square.apply(softmax.apply(x) * 3, calls).sum().backward())
        for _ in range(3):
            step()
        return x.grad, calls

    got = scenario(tcompile, lambda f: tcompile.compile(f, fullgraph=True))
    assert_same(got, scenario(torch, lambda f: f))


def test_explain_lists_the_steps_with_their_binaries():
    x = tcompile.empty(64, 100, device="meta", requires_grad=True)
    report = tcompile.explain(lambda x: softmax_function(tcompile).apply(x * 2), x, target="sm_80")
    (graph,) = report.to_dict()["graphs"]
    (forward,), (backward,) = ([x for x in graph[h] if x["user"]] for h in ("forward", "backward"))
    assert (forward["name"], forward["kind"], forward["programs"]) == (
        "softmax_kernel",
        "triton",
        64,
    )
    assert forward["bytes_read"] == forward["bytes_written"] == 64 * 100 * 4
    assert "def softmax_backward_kernel" in backward["source"] and backward["registers"] > 0
    assert "softmax_backward_kernel" in str(report)


def test_a_stored_plan_runs_the_kernel_that_is_called():
    def make(step):
        @triton.jit
        def kernel(x):
            tl.store(x, tl.load(x) + step)

        return tcompile.compile(lambda x: kernel[(1,)](x), fullgraph=True)

    x = tcompile.zeros(3)
    for step in (1, 10):
        make(tl.constexpr(step))(x)
    assert x.tolist() == [11, 0, 0]


@triton.jit
def doubled(x):
    return 2 * x


@triton.jit(do_not_specialize=["by"])
def apply_kernel(x, out, by, FUNCTION: tl.constexpr, TYPE: tl.constexpr = tl.int64):
    value = tl.load(x) + by
    tl.store(out, (value if FUNCTION is None else FUNCTION(value)).to(TYPE))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.long)])
def test_arguments_of_every_kind(device, request):
    if device == "cuda":
        request.getfixturevalue("cuda")

    def function(x, by, inner):
        out, kind = x.new_zeros(1).sum(0), {tcompile.int64: tl.int64}[x.dtype]
        apply_kernel[[triton.cdiv(1, 4)]](x, out, by, inner, TYPE=tl.constexpr(kind))
        return out

    compiled = tcompile.compile(function, fullgraph=True, backend="auto")
    x = tcompile.ones(1, dtype=tcompile.int64, device=device)
    for by, inner in [(1, None), (5, None), (-99, None), (2**40, None), (True, None), (5, doubled)]:
        expected = (1 + by) * (2 if inner else 1)
        assert function(x, by, inner).item() == compiled(x, by, inner).item() == expected


def test_what_a_heuristic_or_a_hook_reads_is_guarded():
    settings = {"factor": 2}

    def clear(arguments):
        arguments["out"].fill_(settings["factor"])

    @triton.autotune([triton.Config({}, pre_hook=clear), triton.Config({}, num_warps=1)], key=[])
    @triton.heuristics({"FACTOR": lambda args: settings["factor"]})
    @triton.jit
    def kernel(x, out, FACTOR: tl.constexpr):
        tl.atomic_add(out, tl.load(x) * FACTOR)

    compiled = tcompile.compile(lambda x, out: kernel[(1,)](x, out), fullgraph=True)
    x, out = tcompile.ones(1), tcompile.ones(1)
    for settings["factor"] in (2, 2, 2, 5):
        compiled(x, out)
        assert out.item() == 2 * settings["factor"]


@triton.jit
def half_kernel(x, out, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    wide = (values * values).to(tl.float32)
    tl.store(out + tl.arange(0, N), libdevice.tanh(wide) / wide.sum(0))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_libdevice_and_methods(device, request):
    """Triton's own interpreter has none of these right."""
    if device == "cuda":
        request.getfixturevalue("cuda")
    x, theirs = (normal(lib, 32, dtype="bfloat16") for lib in (tcompile, torch))
    out, wide = tcompile.empty(32, device=device), (theirs * theirs).float()
    half_kernel[(1,)](x.to(device), out, 32, num_warps=1)
    assert_same(out, wide.tanh() / wide.sum())


def test_the_configuration_that_was_timed_serves_eager_and_compiled(on_cuda, monkeypatch):
    from tcompile.runtime.cuda import user_kernels

    timed = []
    monkeypatch.setattr(user_kernels, "_chosen", {})
    monkeypatch.setattr(
        user_kernels, "fastest", lambda _, ways, *rest: timed.append(ways) or ways[1]
    )
    x = normal(tcompile, 150)
    assert (
        total(x).item() == tcompile.compile(total)(x).item() == pytest.approx(x.sum().item(), 1e-5)
    )
    assert [[way.programs for way in ways] for ways in timed] == [[(10, 1, 1), (3, 1, 1)]]


@triton.jit
def indirect_kernel(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 7.0)


def test_a_kernel_that_follows_a_table_of_addresses_is_a_break():
    def function(x, table):
        x.add_(1)
        indirect_kernel[(1,)](table)
        return x * 2

    x = tcompile.zeros(2)
    table = tcompile.tensor([x.data_ptr()])
    assert tcompile.compile(function)(x, table).tolist() == [14, 2]
    with pytest.raises(tcompile.CaptureError, match="memory that it is not given"):
        tcompile.compile(function, fullgraph=True)(x, table)


@pytest.mark.parametrize("wrap", [lambda f: f, tcompile.compile])
@pytest.mark.parametrize(
    "launch, error, message",
    [
        (lambda x: half_kernel[(1,)](x, x), TypeError, "needs the argument N"),
        (lambda x: half_kernel[(1,)](x, x, 4, warps=2), TypeError, "no parameter or option warps"),
        (lambda x: half_kernel[1](x, x, 4), TypeError, "a grid is a tuple"),
        (lambda x: half_kernel[(-1,)](x, x, 4), ValueError, "no negative size"),
        (lambda x: half_kernel[(1,)](x, x, x), TypeError, "is given a tensor"),
        (lambda x: half_kernel[(1,)](x, x, 4, num_ctas=2), NotImplementedError, "num_ctas=2"),
        (lambda x: half_kernel[(1,)](x, torch.ones(4), 4), NotImplementedError, "torch.Tensor"),
        (lambda x: half_kernel[(1,)](x, x.to("meta"), 4), ValueError, "on cpu and meta"),
        (lambda x: tcompile.func.vmap(total)(x), NotImplementedError, "vmap"),
        (lambda x: axpy(tcompile, x[:0], x[:0]), None, None),
    ],
)
def test_bad_launches_are_named(wrap, launch, error, message):
    with pytest.raises(error, match=message) if error else nullcontext():
        wrap(launch)(tcompile.ones(4))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "first, second, interpret", [("triton", "tcompile", "1"), ("tcompile", "triton", "0")]
)
def test_in_a_new_process_without_pytorch(first, second, interpret):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "kernels")])
    script = f"""
        import sys
        sys.modules["torch"] = None
        import {first}, {second}
        from user_kernels import softmax_function, square_function

        softmax, square, calls = softmax_function(tcompile), square_function(tcompile), tcompile.ones(1)
        function = lambda x: square.apply(softmax.apply(x) * 1, calls)[:, 0].sum()
        x = tcompile.zeros(3, 2, requires_grad=True)
        tcompile.compile(function, fullgraph=True)(x).backward()
        assert x.grad.tolist() == [[0.25, -0.25]] * 3 and not tcompile.stats()["fallbacks"]
    """
    run_python(script, env=os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": paths})
