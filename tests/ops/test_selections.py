"""`topk`, `kthvalue` and `median` give the places of a stable sort, and sort no long row."""

import numpy as np
import pytest
import torch
from support import assert_same, counted, sampled

import tcompile
from tcompile.ir import orders


def awkward(length, dtype):
    """Rows with ties, a few NaNs, little but NaNs, zeros of both signs, and an order."""
    rng = np.random.default_rng(length)
    values = rng.integers(-9, 9, (6, length)).astype(np.float64)
    values[0], values[5] = rng.standard_normal(length) * 30, np.arange(length) % 120
    if "float" in dtype:
        values[1, rng.integers(length, size=3)] = np.nan
        values[2], values[3] = np.nan, rng.choice([0.0, -0.0], length)
        values[2, -2:] = np.inf, -np.inf
    values = np.abs(values) if dtype == "uint8" else values
    return lambda xp: xp.tensor(values).to(getattr(xp, dtype))


def selections(x, k):
    middles = x.median(1).indices, x.t().nanmedian(0).indices
    return x.topk(k).indices, x.t().topk(k, 0, False).indices.t(), x.kthvalue(k).indices, *middles


def by_sorting(x, k):
    rising, falling = (x.argsort(dim=1, descending=d, stable=True) for d in (False, True))
    numbers = (x == x).sum(1, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    ranks = middle.where(numbers == x.shape[1], numbers), middle
    middles = (rising.gather(1, rank)[:, 0] for rank in ranks)
    return falling[:, :k], rising[:, :k], rising[:, k - 1], *middles


CASES = [
    (128, 8, "float32"),
    (37, 1, "int64"),
    (300, 70, "float64"),
    (9, 9, "bfloat16"),
    (8200, 5, "float32"),
    (50, 30, "int16"),
    (1100, 100, "float32"),
    (8192, 3, "uint8"),
    (9001, 2, "float16"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager(case):
    length, k, dtype = case
    make = awkward(length, dtype)
    assert_same(selections(make(tcompile), k), by_sorting(make(torch), k))


def check_compiled(case, backend):
    length, k, dtype = case
    make = awkward(length, dtype)
    with counted() as rise:
        got = tcompile.compile(selections, backend=backend, fullgraph=True)(make(tcompile), k)
    assert_same(got, by_sorting(make(torch), k))
    assert rise["fallbacks"] == 0


@pytest.mark.parametrize("case", sampled(CASES, 4))
def test_c(case):
    check_compiled(case, "c")


@pytest.mark.parametrize("case", sampled(CASES, 9))
def test_triton(case):
    check_compiled(case, "triton")


@pytest.mark.long
@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_eager_on_cuda(case, cuda):
    length, k, dtype = case
    make = awkward(length, dtype)
    assert_same(selections(make(tcompile).cuda(), k), by_sorting(make(torch), k))


def test_under_vmap():
    make = awkward(70, "float32")
    got = tcompile.func.vmap(lambda x: selections(x, 3))(make(tcompile).view(2, 3, 70))
    assert_same([x.flatten(0, 1) for x in got], by_sorting(make(torch), 3))


def test_one_graph_serves_all_long_rows():
    compiled = tcompile.compile(lambda x, k: x.topk(k, largest=False).indices, backend="c")
    with counted() as rise:
        for length, k in (9000, 3), (9500, 4), (8192, 5), (8193, 2), (8194, 7), (20_000, 40):
            make = awkward(length, "float32")
            assert_same(compiled(make(tcompile), k), by_sorting(make(torch), k)[1])
    assert rise["graphs_compiled"] == 2


def test_eager_sorts_only_what_it_has_picked(monkeypatch):
    lengths, argsort = [], orders.argsort
    monkeypatch.setattr(
        orders, "argsort", lambda x, d: lengths.append(x.shape[-1]) or argsort(x, d)
    )
    monkeypatch.setattr(tcompile.ir.primitives.Argsort, "numpy", None)
    selections(tcompile.randn(3, 5000), 8)
    assert lengths == [8, 8]


@pytest.mark.parametrize("target", sampled(["cpu", "sm_90"], 2))
def test_a_sampler_reads_its_logits_once(target):
    x = tcompile.empty(4, 128_000, device="meta")
    (graph,) = tcompile.explain(lambda x: x.topk(50), x, target=target).to_dict()["graphs"]
    moved = sum(k["bytes_read"] + k["bytes_written"] for k in graph["forward"])
    assert moved < 1.3 * x.numel() * 4 and not any(k["spill_bytes"] for k in graph["forward"])
    assert [k["bytes_read"] for k in graph["forward"] if k["name"] == "argsort"] == [4 * 50 * 8]
