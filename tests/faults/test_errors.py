"""Bad indices, divisors, sizes and arrays give Python errors, and leave everything usable."""

import functools
import math
import tracemalloc
import types

import numpy as np
import pytest
import torch
from support import assert_same, counted, normal

import tcompile as tc
from tcompile.capture import tape
from tcompile.capture.guards import snapshot

BACKENDS = ("c", "triton", "numpy")
INDEXING = {
    "read": lambda xp, x, i: x[i],
    "never used": lambda xp, x, i: (x[i], x + 1)[1],
    "used for its shape": lambda xp, x, i: xp.ones_like(x[i]),
    "sliced away": lambda xp, x, i: x[i][:1] + 1,
    "from a constant": lambda xp, x, i: xp.ones(4)[i],
    "from a broadcast": lambda xp, x, i: (x[:1].expand(4) * 2)[i],
    "from one element": lambda xp, x, i: x[:1][i],
    "into nothing": lambda xp, x, i: x[i] * x[:0, None],
    "written": lambda xp, x, i: x.index_put((i,), x[:2]),
    "added and summed": lambda xp, x, i: xp.zeros(4).scatter_add(0, i, x[:2]).sum(),
    "embedded": lambda xp, x, i: xp.nn.functional.embedding(i, x.view(2, 2)),
    "in a row's neighbour": lambda xp, x, i: x.view(2, 2)[i * 0, i],
    "reduced into": lambda xp, x, i: x.scatter_reduce(0, i, x[:2], "amax"),
    "a label": lambda xp, x, i: xp.nn.functional.cross_entropy(x.view(2, 2), i),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range(name, backend):
    function = INDEXING[name]
    compiled = tc.compile(functools.partial(function, tc), backend=backend)
    for bad in (4, -5, 2**32, -(2**63)):
        with pytest.raises((IndexError, RuntimeError)):
            compiled(tc.arange(4.0), tc.tensor([0, bad]))
        expected = function(torch, torch.arange(4.0), torch.tensor([0, 0]))
        if name != "written":  # which of two writes stays is not defined
            assert_same(compiled(tc.arange(4.0), tc.tensor([0, 0])), expected)


def test_an_index_that_is_used_needs_no_kernel_of_its_own():
    with counted() as rise:
        tc.compile(lambda x, i: (x[i] // 2).sin())(tc.arange(4), tc.tensor([1, 2]))
    assert rise["c"] == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", ["a // b", "a % b", "(a.fmod(b), a + 1)[1]", "(a // b)[:1] + 1"])
def test_integer_division(use, backend):
    compiled = tc.compile(eval(f"lambda a, b: {use}"), backend=backend)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(tc.tensor([7, 7]), tc.tensor([2, 0]))
    a, b = tc.tensor([-(2**63), -7]), tc.tensor([-1, 2])  # the first traps in plain C
    assert_same(compiled(a, b), eval(use))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_impossible_allocation(backend):
    grow = tc.compile(lambda x, *shape: x.expand(shape) + 1, backend=backend)
    with pytest.raises(MemoryError, match="allocate"):
        grow(tc.ones(1), 2**58)
    with pytest.raises(RuntimeError, match=r"2\^63 elements or more"):
        grow(tc.ones(1), 2**40, 2**40)
    assert grow(tc.ones(1), 2).tolist() == [2, 2]


def awkward_arrays():
    plain = np.arange(24, dtype=np.float32)
    unaligned = np.frombuffer(bytearray(97), np.float32, 24, offset=1)
    records = np.zeros(24, [("flag", "u1"), ("value", "f4")])
    unaligned[:] = records["value"] = plain
    return {
        "read-only": (np.frombuffer(plain.tobytes(), np.float32), None),
        "unaligned": (unaligned, "not aligned"),
        "a record's field": (records["value"], "not aligned"),
        "byte-swapped": (plain.astype(plain.dtype.newbyteorder()), "order"),
        "reversed": (plain[::-1].copy()[::-1], "negative stride"),
    }


@pytest.mark.parametrize("name", awkward_arrays())
def test_awkward_numpy_arrays(name):
    array, why_not_shared = awkward_arrays()[name]
    compiled = tc.compile(lambda x: (x * tc.arange(24)).sum())
    assert compiled(tc.tensor(array)).item() == sum(n * n for n in range(24))
    if why_not_shared:
        with pytest.raises(ValueError, match=why_not_shared):
            tc.from_numpy(array)
    else:
        assert compiled(tc.from_numpy(array)).item() == sum(n * n for n in range(24))
        with pytest.raises(RuntimeError, match="read-only"):
            tc.compile(lambda x: x.add_(1))(tc.from_numpy(array))
        assert array.tolist() == list(range(24))


@pytest.mark.parametrize("name", awkward_arrays())
def test_awkward_arrays_as_operands_and_by_every_way_in(name):
    array, why_not_shared = awkward_arrays()[name]

    def copied(x):
        y = x.clone()
        y[:] = array
        return x + array, y, x.new_tensor(array), tc.as_tensor(array, dtype=tc.float64)

    for function in (copied, tc.compile(copied)):
        assert [x.tolist() for x in function(tc.zeros(24))] == [list(range(24))] * 4
    for share in (tc.as_tensor, tc.asarray) if why_not_shared else ():
        with pytest.raises(ValueError, match=why_not_shared):
            share(array)


HOLDERS = {
    "itself": lambda y: y,
    "a view": lambda y: y[1:],
    "an array": lambda y: y.detach().numpy()[1:],
    "a buffer": lambda y: memoryview(y.detach().numpy()),
    "PyTorch's tensor": lambda y: torch.from_dlpack(y.detach()),
}


@pytest.mark.parametrize("size", [5, 70_000])  # from the pools, and from an arena
def test_a_result_is_never_overwritten_by_a_later_call(size):
    """Not even if only another library holds it, or it is a constant that the user changes."""
    compiled = tc.compile(
        lambda x: (x.square() + 1, tc.tensor([1.0, 2.0]), tc.ones(2)), dynamic=True
    )

    def results(value):
        x = tc.full((size,), float(value), requires_grad=True)
        y, *constants = compiled(x)
        assert [c.tolist() for c in constants] == [[1, 2], [1, 1]]
        for constant in constants:
            constant.zero_()
        return y, *tc.autograd.grad(y, x, tc.ones(size))

    kept = [[hold(y) for y in results(n)] for n, hold in enumerate(HOLDERS.values())]
    for n in range(4):
        results(100 + n)
        tc.empty_cache()
    for n, pair in enumerate(kept):
        assert [set(held.tolist()) for held in pair] == [{n * n + 1}, {2 * n}]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("backend", BACKENDS)
def test_numbers_that_compare_equal_are_not_confused(backend):
    def function(xp, x, n):
        return x * n, 1 / (x.float() * 0 * n), xp.full((1,), n), 1 / xp.full((1,), n), x[:1] + n

    compiled = tc.compile(functools.partial(function, tc), backend=backend)
    for n in (1, 1.0, True, 0.0, -0.0, 0, False, 2, 2.0, -2.0, math.nan) * 2:
        assert_same(compiled(tc.tensor([True]), n), function(torch, torch.tensor([True]), n))


PACKINGS = {
    "a keyword": (lambda n: {"n": n}, lambda n: n),
    "a long list": (lambda n: {"n": [*range(20), n]}, lambda n: n[-1]),
    "a key": (lambda n: {"n": {n: None}}, lambda n: next(iter(n))),
    "a set": (lambda n: {"n": frozenset([n])}, lambda n: next(iter(n))),
    "NumPy's scalar": (lambda n: {"n": np.array(n)[()]}, lambda n: n.item()),
    "NumPy's array": (lambda n: {"n": np.array([n])}, lambda n: n.item()),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_nor_are_they_confused_inside_other_values(name):
    pack, unpack = PACKINGS[name]

    def function(n):
        return tc.full((1,), unpack(n)), 1 / tc.tensor([unpack(n)])

    compiled = tc.compile(function, backend="numpy")
    for n in (1, 1.0, True, 0.0, -0.0, 0, False) * 2:
        assert_same(compiled(**pack(n)), function(**pack(n)))


def test_places_past_32_bits():
    """Pages that are never touched take no memory."""
    array = np.zeros(2**32 + 64, np.uint8)
    array[[2**31 + 1, 2**32 + 2]] = 3, 5

    def read(x, i):
        return x[i], x[1 :: 2**31] + 1, x.view(2, -1)[1, -64:].sum(), x[2 :: 2**30].cumsum(0)

    for backend in ("c", "triton"):
        got = tc.compile(read, backend=backend)(tc.from_numpy(array), tc.tensor([2**32 + 2, -1]))
        assert [x.tolist() for x in got] == [[5, 0], [1, 4, 1], 5, [0, 0, 0, 0, 5]]


@pytest.mark.long
def test_a_tensor_past_2_to_the_31_elements():
    x = tc.zeros(2**31 + 77, dtype=tc.uint8)
    x[-3] = 7
    y, total, place = tc.compile(lambda x: (x + 1, (x + 1).sum(), x.argmax()))(x)
    assert (y[-4:].tolist(), total.item(), place.item()) == ([1, 8, 1, 1], len(x) + 7, len(x) - 3)


def nested(depth, value):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


def test_the_limit_of_rank():
    assert tc.compile(lambda x: (x + 1).sum(0))(tc.ones([2] + [1] * 31)).flatten().tolist() == [4]
    for wrap in (tc.compile, lambda function: function):
        with pytest.raises(RuntimeError, match="at most 32 dimensions, not 33"):
            wrap(lambda x: x.view([1] * 33))(tc.ones(1))
    with pytest.raises(ValueError, match="nest deeper"):
        tc.tensor(nested(100_000, 1.0))


def test_the_limit_of_nesting():
    compiled = tc.compile(lambda x: nested(5000, x + 1))
    for n in range(3):
        result = functools.reduce(lambda outer, _: outer[0], range(5000), compiled(tc.tensor(n)))
        assert result.item() == n + 1
    assert tc.compile(lambda x: nested(100, x + 1), fullgraph=True)(tc.tensor(1)) is not None
    with pytest.raises(tc.CaptureError, match="nested more than 100 deep"):
        tc.compile(lambda x: nested(101, x + 1), fullgraph=True)(tc.tensor(1))


def test_the_limit_of_nesting_holds_for_objects_too():
    def linked(x):
        chain = None
        for _ in range(2000):
            chain = types.SimpleNamespace(value=x, rest=chain)
        return chain

    compiled = tc.compile(linked)
    assert [compiled(tc.tensor(n)).rest.value.item() for n in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("shape", ["wide", "deep"])
def test_the_limit_of_guarded_values_is_met_in_little_memory(shape, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_VALUES", 10_000)
    table = [0.5] * 200_000 if shape == "wide" else nested(20_000, 0.5)
    strict = tc.compile(lambda x: x * len(table), fullgraph=True, backend="numpy")
    tracemalloc.start()
    try:
        with pytest.raises(tc.CaptureError, match="more than 10,000 values"):
            strict(tc.ones(1))
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_of_graph_size(monkeypatch):
    def count(x):
        for _ in range(25):
            x = x + 1
        return x

    monkeypatch.setattr(tape, "MAX_OPERATORS", 10)
    with counted() as rise:
        assert tc.compile(count)(tc.zeros(1)).item() == 25
    assert rise["graph_breaks"] == 2
    with counted() as rise, pytest.raises(tc.CaptureError, match="at most 10 operators"):
        tc.compile(count, fullgraph=True)(tc.zeros(1))
    assert rise["graphs_compiled"] == 0


@pytest.mark.parametrize("watch", ["grad at view", "grad at base", "hook", "retain"])
def test_a_gradient_that_one_graph_cannot_give_is_refused(watch):
    def run(xp, wrap):
        leaf = normal(xp, 2, 3, grad=True)
        base = leaf * 1
        view = base[0]
        loss = wrap(lambda x: x.mul_(2).sin().sum())(view) + base.sum()
        return leaf, base, view, loss

    leaf, base, view, loss = run(tc, tc.compile(fullgraph=True))
    with pytest.raises(RuntimeError, match="drop fullgraph=True"):
        if watch.startswith("grad"):
            tc.autograd.grad(loss, view if "view" in watch else base, allow_unused=True)
        else:
            base.register_hook(print) if watch == "hook" else view.retain_grad()
    expected = run(torch, lambda function: function)
    assert_same(tc.autograd.grad(loss, leaf), torch.autograd.grad(expected[3], expected[0]))


@pytest.mark.parametrize("backend", ["eager", "c", "triton"])
def test_half_types_are_rounded_by_way_of_float32(backend):
    """Each number is just past a tie, by less than float32 can hold."""

    def function(xp, floats, ints):
        made = [xp.full((1,), 1 + 2**-11 + 2**-30, dtype=xp.float16)]
        made += [xp.tensor([1 + 2**-8 + 2**-30], dtype=xp.bfloat16)]
        return [x.double() for x in (*made, floats.half(), floats.bfloat16(), ints.bfloat16())]

    def results(xp, wrap):
        floats = xp.tensor([1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30], dtype=xp.float64)
        return [x.tolist() for x in wrap(function)(xp, floats, xp.tensor([2**30 + 2**22 + 1]))]

    wrap = tc.compile(backend=backend, disable=backend == "eager")
    assert results(tc, wrap) == results(torch, lambda function: function)
