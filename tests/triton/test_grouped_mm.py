"""`grouped_mm` against a loop of PyTorch's float64 matmuls, and its launches, bytes and errors."""

import itertools

import pytest
import torch
from support import TOLERANCE, assert_same, counted, normal, sampled

import tcompile
import tcompile.nn.functional as F


def looped(a, b, *, offs):
    ends = [0, *offs.tolist()]
    parts = [slice(*pair) for pair in itertools.pairwise(ends)]
    if a.ndim == 3:
        return looped(b.mT, a.mT, offs=offs).mT
    if b.ndim == 2:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    rest = a.new_zeros(len(a) - ends[-1], b.shape[-1])
    return torch.cat([*(a[part] @ matrix for part, matrix in zip(parts, b)), rest])


@pytest.fixture(params=["eager", "c", "triton", "gpu", "eager on a gpu"])
def way(request):
    """What compiles a function, and the device."""
    if "gpu" in request.param:
        request.getfixturevalue("cuda")
    backend = request.param.replace("gpu", "auto")

    def compile(fn):
        return fn if "eager" in backend else tcompile.compile(fn, backend=backend, fullgraph=True)

    return compile, "cuda" if "gpu" in request.param else "cpu"


def check(fn, run, shapes, ends, device="cpu", dtype="float32", order=1):
    """`fn` takes the product to use, the offsets and the operands. `run` is ours."""
    results = []
    for xp in (tcompile, torch):
        leaves = [normal(xp, *shape, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]
        leaves = [(x.double() if xp is torch else x.to(device)).requires_grad_() for x in leaves]
        offs = xp.tensor(ends, dtype=xp.int32)
        with counted() as rise:
            out = fn(looped, offs, *leaves) if xp is torch else run(offs.to(device), *leaves)
            seed = normal(xp, *out.shape, seed=9, dtype=dtype).to(out)
            found = [out, *xp.autograd.grad(out, leaves, seed, create_graph=order > 1)]
            if order > 1:
                found += xp.autograd.grad(sum(x.square().sum() for x in found[1:]), leaves)
        assert rise["fallbacks"] == rise["graph_breaks"] == 0
        results.append([x.detach().cpu().double() for x in found])
    assert_same(*results, TOLERANCE[dtype])


def ours(fn):
    return lambda *args: fn(F.grouped_mm, *args)


def plain(product, offs, a, b):
    return product(a, b, offs=offs)


def swiglu(product, offs, x, gate, up, down, shares):
    hidden = product(x, gate.mT, offs=offs).sigmoid() * product(x, up.mT, offs=offs) / 4
    return product(hidden, down.mT, offs=offs) * shares + x


UNEVEN = [0, 70, 70, 71, 140]  # empty groups, one row, more than a tile, and rows left over
CASES = {
    "rows": (plain, [(150, 20), (5, 20, 37)], UNEVEN),
    "inner": (plain, [(20, 150), (150, 37)], UNEVEN),
    "columns": (plain, [(5, 20, 9), (9, 150)], UNEVEN),
    "whole tiles": (plain, [(128, 16), (2, 16, 64)], [64, 128]),
    "one group": (plain, [(7, 3), (1, 3, 2)], [7]),
    "one row and column": (plain, [(1, 1), (2, 1, 1)], [0, 1]),
    "no rows in use": (plain, [(5, 3), (2, 3, 4)], [0, 0]),
    "no rows": (plain, [(0, 3), (2, 3, 4)], [0, 0]),
    "epilogues": (swiglu, [(150, 32), (5, 40, 32), (5, 40, 32), (5, 32, 40), (150, 1)], UNEVEN),
    "a sum down the rows": (
        lambda product, offs, a, b, c: (product(a, b, offs=offs) + c).tanh().sum(0),
        [(150, 4), (5, 4, 37), (37,)],
        UNEVEN,
    ),
    "an epilogue for each group": (
        lambda product, offs, a, b, c: product(a.flip(0), b, offs=offs) * c,
        [(70, 30), (30, 33), (3, 1, 33)],
        [4, 4, 29],
    ),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", sampled(CASES, every=18))
def test_values_and_gradients(way, name):
    (compile, device), (fn, shapes, ends) = way, CASES[name]
    check(fn, compile(ours(fn)), shapes, ends, device)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("case", sampled([("epilogues", "bfloat16"), ("inner", "float16")], 15))
def test_half_types(way, case):
    (compile, device), (fn, shapes, ends) = way, CASES[case[0]]
    check(fn, compile(ours(fn)), shapes, ends, device, case[1])


def test_groups_of_many_blocks_on_the_cpu():
    fn, shapes = (
        CASES["epilogues"][0],
        [(1900, 260), *[(3, 300, 260)] * 2, (3, 260, 300), (1900, 1)],
    )
    check(fn, tcompile.compile(ours(fn)), shapes, [1, 1700, 1890])


@pytest.mark.parametrize("name", ["rows", "inner", "columns"])
@pytest.mark.parametrize("compile", [lambda fn: fn, tcompile.compile], ids=["eager", "compiled"])
def test_second_derivatives(compile, name):
    fn, shapes, ends = CASES[name]
    check(fn, compile(ours(fn)), shapes, ends, order=2)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("backend", ["c", "triton"])
def test_one_graph_serves_all_sizes_and_offsets(backend):
    run = tcompile.compile(ours(swiglu), backend=backend, dynamic=True, fullgraph=True)
    with counted() as rise:
        for rows, width, hidden, ends in ((70, 33, 40, [9, 9, 60]), (99, 35, 50, [0, 7, 80, 99])):
            weights = [(len(ends), hidden, width)] * 2 + [(len(ends), width, hidden)]
            check(swiglu, run, [(rows, width), *weights, (rows, 1)], ends)
    assert rise["graphs_compiled"] == 2


def test_bias_and_an_unrounded_result(way):
    compile, device = way

    def operands(xp):
        given = (normal(xp, *shape, dtype="bfloat16") for shape in ((9, 16), (2, 16, 8), (8,)))
        return *given, xp.tensor([4, 9], dtype=xp.int32)

    def fn(a, b, bias, offs):
        return F.grouped_mm(a, b, offs=offs, bias=bias, out_dtype=tcompile.float32)

    a, b, bias, offs = operands(torch)
    expected = looped(a.float(), b.float(), offs=offs) + bias
    assert_same(compile(fn)(*[x.to(device) for x in operands(tcompile)]), expected)


@pytest.mark.parametrize("name", sampled(["rows", "inner"], every=4))
def test_bad_offsets_raise_as_a_bad_index_does(way, name):
    """The simulated GPU would also object to any access outside a tensor."""
    (compile, device), (fn, shapes, _) = way, CASES[name]
    run = compile(ours(fn))
    operands = [normal(tcompile, *shape).to(device) for shape in shapes]
    for ends in ([0, 9, 4, 9, 9], [0, 1, 2, 3, 151], [-1, 1, 2, 3, 4], [2**31 - 1, 1, 2, 3, 4]):
        with pytest.raises(IndexError, match="out of range"):
            run(tcompile.tensor(ends, dtype=tcompile.int32, device=device), *operands).cpu()
    check(fn, run, shapes, UNEVEN, device)


@pytest.mark.parametrize("name", ["grouped_mm", "_grouped_mm"])
def test_under_torch_compile(name):
    def fn(x, weight, offs):
        product = getattr(torch.nn.functional if name == "grouped_mm" else torch, name)
        return product(x, weight.mT, offs=offs).relu()

    results = []
    for run in (torch.compile(fn, backend="tcompile", fullgraph=True), fn):
        leaves = [normal(torch, *s, dtype="bfloat16", grad=True) for s in ((24, 8), (3, 16, 8))]
        with counted() as rise:
            out = run(*leaves, torch.tensor([5, 5, 24], dtype=torch.int32))
            results.append((out, torch.autograd.grad(out, leaves, out.detach() + 1)))
        assert rise["fallbacks"] == 0 and (rise["c"] > 0) == (run is not fn)
    assert_same(*results)


@pytest.mark.takes_turns(1)
def test_an_expert_layer_on_sm_90():
    def meta(*shape):
        return tcompile.empty(shape, dtype=tcompile.bfloat16, device="meta", requires_grad=True)

    rows, width, hidden, groups = 32768, 2048, 1024, 64
    weights = [meta(groups, hidden, width) for _ in range(2)] + [meta(groups, width, hidden)]
    offs = tcompile.empty(groups, dtype=tcompile.int32, device="meta")
    report = tcompile.explain(ours(swiglu), offs, meta(rows, width), *weights, meta(rows, 1))
    (graph,) = report.to_dict()["graphs"]
    check_offsets, gate_and_up, down = graph["forward"]
    assert check_offsets["bytes_read"] == offs.nbytes and graph["host_waits"] == 0
    assert gate_and_up["bytes_read"] == 2 * width * (rows + 2 * groups * hidden) + offs.nbytes
    products = [k for k in graph["forward"] + graph["backward"] if "grouped" in k["name"]]
    assert len(products) == 8 and not any(k["spill_bytes"] for k in products)
    # Nine products' FLOPs, whatever the number of groups, and a little for the epilogues.
    assert sum(k["flops"] for k in products) == pytest.approx(18 * rows * width * hidden, rel=0.01)
    assert down["programs"] <= (rows // 128 + groups + 1) * width // 128
