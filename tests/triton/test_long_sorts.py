"""A GPU sorts a long row in many programs, to the places of PyTorch's stable sort."""

import numpy as np
import pytest
import torch
from support import assert_same, sampled

import tcompile as tc
from tcompile.passes import merges


def both_ways(x):
    return x.argsort(dim=-1, stable=True), x.argsort(dim=-1, descending=True, stable=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("dtype", sampled(["float32", "int64", "bfloat16", "bool"], 4))
def test_ties_nans_and_padding(dtype, dynamic, monkeypatch):
    monkeypatch.setattr(merges, "RUN", 4)
    monkeypatch.setattr(merges, "MERGED", 2)
    monkeypatch.setattr("tcompile.codegen.backends.remembered", lambda *given: given[3]())
    compiled = tc.compile(both_ways, backend="triton", dynamic=dynamic)
    for length in (19, 13, 16, 37)[: 4 if dynamic else 1]:
        choices = [0.0, -0.0, 1, 2, -3, *[np.nan, np.inf, -np.inf] * ("float" in dtype)]
        values = np.random.default_rng(length).choice(choices, (2, length))
        ours, theirs = (xp.tensor(values).to(getattr(xp, dtype)) for xp in (tc, torch))
        assert_same(compiled(ours), both_ways(theirs))


def test_a_routers_choices_are_sorted_by_many_programs():
    experts = tc.empty(65536, dtype=tc.int64, device="meta")
    (graph,) = tc.explain(lambda x: x.argsort(), experts, target="sm_90").to_dict()["graphs"]
    assert len(graph["forward"]) <= 6 and min(k["programs"] for k in graph["forward"]) >= 32
    assert sum(k["bytes_written"] for k in graph["forward"]) < 8 * 65536 * 8


@pytest.mark.long
def test_selections_from_one_very_long_row(monkeypatch):
    monkeypatch.setattr(merges, "RUN", 2)
    monkeypatch.setattr("tcompile.codegen.backends.remembered", lambda *given: given[3]())
    function = lambda x: (x.median(0), x.topk(5))  # noqa: E731
    values = np.random.default_rng(0).standard_normal(37)
    compiled = tc.compile(function, backend="triton")
    assert_same(compiled(tc.tensor(values)), function(torch.tensor(values)))
