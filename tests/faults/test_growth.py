"""Memory stays flat, and the work of compiling grows with the graph and no faster."""

import gc
import sys
import tracemalloc
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from support import assert_same, normal, sampled

import tcompile as tc
from benchmarks import growth as graphs
from tcompile.nn import functional as F
from tcompile.report.dry import DryRun, Options
from tcompile.report.explain import report_on
from tcompile.schedule import steps as scheduling


def growth(action, warm, count):
    """Of the bytes that Python and NumPy hold, and of the mappings of kernels and large buffers."""

    def held():
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 names that NumPy has looked up
        maps = Path("/proc/self/maps")
        return tracemalloc.get_traced_memory()[0], maps.exists() and maps.read_text().count("\n")

    for number in range(warm):
        action(number)
    tracemalloc.start()
    try:
        action(warm)
        before = held()
        for number in range(count):
            action(warm + 1 + number)
        return [now - then for now, then in zip(held(), before)]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("whole_step", sampled([False, True], every=2))
def test_memory_is_flat_over_3000_steps(whole_step):
    weight, x = normal(tc, 4, 4, grad=True), normal(tc, 3, 4)
    optimizer = tc.optim.SGD([weight], lr=1e-3, momentum=0.9)
    forward = tc.compile(lambda x: (x @ weight).tanh().sum())

    def train(number=None):
        optimizer.zero_grad()
        forward(x).backward()
        optimizer.step()

    compiled = tc.compile(train)
    nbytes, mappings = growth((lambda _: compiled()) if whole_step else train, 10, 3000)
    assert nbytes < 3000 * 8 and mappings < 10  # less than a pointer a step


@pytest.mark.parametrize("call", sampled(["a schedule", "a break", "an error"], every=3))
def test_memory_is_flat_where_the_python_runs_each_time(call):
    weight, x = normal(tc, 4, 4, grad=True), normal(tc, 3, 4)
    optimizer = tc.optim.SGD([weight], lr=1e-3)

    @tc.compile
    def train(rows):
        loss = (x[rows] @ weight).tanh().sum()
        (loss * (loss.item() < 99) if call == "a break" else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.999

    def step(number):
        with pytest.raises(IndexError) if call == "an error" else nullcontext():
            train(tc.tensor([9 if call == "an error" else 0]))

    nbytes, mappings = growth(step, 40, 300)
    assert nbytes < 300 * 32 and mappings < 10


@pytest.mark.takes_turns(0)
def test_discarded_functions_leave_nothing():
    """Each has a kernel of its own, and holds a large tensor."""

    def use_once(number):
        table = tc.ones(100_000, requires_grad=True)
        compiled = tc.compile(lambda x: x * table[number + 2] + (number + 0.5))
        assert compiled(tc.ones(2)).tolist() == [number + 1.5] * 2

    # A leak shows in every round. One of the process's large tables may grow in one of them.
    nbytes, mappings = min(growth(lambda n, at=at: use_once(at + n), 2, 12) for at in (0, 20))
    assert nbytes < 12 * 5000 and mappings < 10


def calls_made(action):
    """A measure of work that does not depend on the machine."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


LINKS = {
    "pointwise": lambda x, w: (x * w).sin() + x,
    "layers": lambda x, w: (x @ w).softmax(1) + x,
    "views": lambda x, w: x.t().flip(0),
    "copies": lambda x, w: x.t().reshape(4, 9).t().reshape(6, 6),
    "copies and sums": lambda x, w: (x.t().reshape(4, 9) + 1).t().reshape(6, 6),
    "writes": lambda x, w: x.clone().mul_(w).index_fill_(0, tc.arange(1), 1),
    "cats": lambda x, w: tc.cat([x[1:], x[:1] * w[0]]),
}


def chain(name, length):
    def function(x, w):
        for _ in range(length):
            x = LINKS[name](x, w)
        return (x * w).sum()

    return function


def gradients(function):
    inputs = [normal(tc, 6, 6, seed=seed, dtype="float64", grad=True) for seed in (0, 1)]
    return tc.autograd.grad(function(*inputs), inputs)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", LINKS)
def test_compiling_is_near_linear(name, tmp_path, monkeypatch):
    """Explaining does all but build, and an empty cache has no plans."""
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path))
    x = normal(tc, 6, 6, grad=True)
    tc.explain(chain(name, 2), x, x * 1, target="cpu")
    short, long = (
        calls_made(lambda n=n: tc.explain(chain(name, n), x, x * 1, target="cpu")) for n in (15, 60)
    )
    assert long < 5 * short


@pytest.mark.parametrize(
    "graph, size, target",
    [
        (graphs.gru, 6, "cpu"),
        *[
            pytest.param(graph, size // 2, target, marks=pytest.mark.long)
            for graph, size in graphs.GRAPHS.items()
            for target in ("cpu", "gfx942")
        ],
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_ten_times_the_graph_takes_at_most_twelve_times_the_work(
    graph, size, target, tmp_path, monkeypatch
):
    def plan(function, args):
        run = DryRun(function)
        run.call(args)
        report_on(run, {}, Options(target), track=None)

    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path))
    plan(*graph(2))
    small, large = (calls_made(partial(plan, *graph(n))) for n in (size, 10 * size))
    assert large <= 12 * small


def test_equal_attentions_are_lowered_once_and_others_apart():
    def function(x, layers):
        for layer in range(layers):
            x = F.scaled_dot_product_attention(x, x, x, is_causal=layer % 2 == 0).tanh()
        return x

    def lowerings(layers):
        with mock.patch.object(
            scheduling, "lower_attention", wraps=scheduling.lower_attention
        ) as lower:
            tc.explain(function, x, layers, target="cpu")
        return lower.call_count

    x = normal(tc, 1, 2, 32, 8, grad=True)
    assert 0 < lowerings(8) == lowerings(4)
    got, wanted = (tc.autograd.grad(f(x, 4).sum(), x) for f in (tc.compile(function), function))
    assert_same(got, wanted, 1e-4, floor=1e-2)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("graph, steps", [(graphs.stacked_loops, 35), (graphs.indexed_loop, 67)])
def test_long_cats_equal_eager(graph, steps):
    """They have more pieces than `MANY_PIECES` and `LONG_CAT`."""
    function, args = graph(steps)
    got, wanted = (tc.autograd.grad(f(*args), args) for f in (tc.compile(function), function))
    assert_same(got, wanted, 1e-4, floor=1e-2)


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("dtype", sampled(["float32", "bfloat16", "float64"], 3))
def test_steps_that_differ_only_in_numbers_share_their_kernels(backend, dtype):
    def loop(steps, x, w):
        for step in range(steps):
            x = (x @ w * (0.3 + step / 70)).tanh() - (step + 1) / 300
        return x

    def sources(steps):
        report = tc.explain(loop, steps, x, w, target="cpu").to_dict()
        return {kernel["source"] for kernel in report["graphs"][0]["forward"]}

    x, w = (normal(tc, 16, 16, seed=seed, dtype=dtype) for seed in (0, 1))
    assert len(sources(20)) == len(sources(10)) < 5
    tolerance = {"float32": 1e-4, "bfloat16": 3e-2, "float64": 1e-12}[dtype]
    got = tc.compile(loop, backend=backend)(10, x, w / 4)
    assert_same(got, loop(10, x, w / 4), tolerance, floor=1.0)


@pytest.mark.long
@pytest.mark.parametrize("name", LINKS)
def test_long_chains_equal_eager(name):
    assert_same(gradients(tc.compile(chain(name, 40))), gradients(chain(name, 40)), 1e-6, floor=1.0)


@pytest.mark.long
def test_a_graph_of_50_000_operators():
    def function(x):
        for _ in range(25_000):
            x = (x + 1).clamp(max=1e9)
        return x

    assert tc.compile(function, fullgraph=True)(tc.arange(3.0)).tolist() == [25_000, 25_001, 25_002]
