"""An operator takes no more memory, and moves no more bytes, than its job needs."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_same, normal, sampled

import tcompile as tc
from tcompile.ir import gathers, scans
from tcompile.ops import chunks


def function(code, xp):
    scope = {"torch": xp, "F": xp.nn.functional}
    exec(f"def run(a, b=None, c=None):\n    {code}", scope)
    return scope["run"]


def peak_of(action):
    """NumPy tells `tracemalloc` of its arrays."""
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Small changes to a large tensor

CHANGES = [
    "a[b] = c",
    "a[b] += c",
    "a[b[:1]] = c[:1]",
    "a.index_copy_(0, b, c); return c @ a.t()",
    "a.index_add_(0, b % 2, c, alpha=2); return a[b] + 1",
    "a.index_put_((b,), c)",
    "a.index_put_((b % 2,), c, accumulate=True)",
    "a.index_fill_(0, b, 3)",
    "a.scatter_(0, b[:, None].expand(3, 64), 1.5)",
    "a.scatter_add_(0, b[:, None].expand(3, 64), c)",
    "a.fill_diagonal_(7)",
]
# These need the old values too.
HAZARDS = [
    "old = a * 2; a[b] = c; return old + a",
    "old = a[b - 1]; a[b] = c; return old",
    "old = a.clone(); a[b] = a[b.flip(0)]; return old, a.sum(1)",
    "a[b] = a[b.flip(0)]; a[b + 1] = a[b]; return a.sum(0)",
    "a[b] = a[1:4].clone(); return c[a[b, 0].long().abs() % 3]",
    "a.t()[:, b] = c.t(); c.add_(1); return a[:5] * 1",
    "a[b] = c; c.copy_(a[:3])",
]


def operands(xp):
    return normal(xp, 2000, 64), xp.tensor([5, 1, 4]), normal(xp, 3, 64)


def changed(xp, run):
    given = operands(xp)
    return run(*given), given, given[0]._version


@pytest.mark.parametrize("code", CHANGES + HAZARDS)
def test_an_eager_change_copies_nothing_else(code):
    assert_same(changed(tc, function(code, tc)), changed(torch, function(code, torch)))
    given = operands(tc)
    _, peak = peak_of(lambda: function(code, tc)(*given))
    assert code in HAZARDS or peak < 2000 * 64


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm_90", marks=pytest.mark.long)])
@pytest.mark.parametrize("code", [code for code in CHANGES if "fill_(" not in code])
def test_a_compiled_change_writes_nothing_else(code, target):
    report = tc.explain(function(code, tc), *operands(tc), target=target)
    (graph,) = report.to_dict()["graphs"]
    assert graph["peak_bytes"] < 2000 * 64
    assert sum(kernel["bytes_written"] for kernel in graph["forward"]) < 2000 * 64


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("code", sampled(CHANGES[1:] + HAZARDS, 3))
def test_compiled_changes(code, backend):
    compiled = tc.compile(function(code, tc), backend=backend, fullgraph=True)
    assert_same(changed(tc, compiled), changed(torch, function(code, torch)))


@pytest.mark.long
@pytest.mark.parametrize("code", [CHANGES[1], CHANGES[4]])
def test_changes_on_cuda(code, cuda):
    given = [x.cuda() for x in operands(tc)]
    expected = changed(torch, function(code, torch))
    assert_same((function(code, tc)(*given), given), expected[:2])


@pytest.mark.parametrize("compile", [lambda f: f, tc.compile], ids=["eager", "compiled"])
def test_a_bad_index_changes_nothing(compile):
    a, b, c = operands(tc)
    with pytest.raises(IndexError):
        compile(function("a[b] = c", tc))(a, b * 450, c)
    assert_same(a, operands(torch)[0])


def test_a_compiled_backward_keeps_what_an_eager_change_overwrites():
    a, b, c = operands(tc)
    w = tc.ones(64, requires_grad=True)
    y = tc.compile(lambda a, w: (a + 1) * w, backend="numpy")(a, w)
    expected = (a + 1).sum(0)
    a.index_add_(0, b, c * 100)
    assert_same(tc.autograd.grad(y.sum(), w)[0], expected)


# Temporaries that are far larger than the operands and the result

BLOATED = {
    "return torch.cdist(a, b, 1)": [(2, 41, 48), (45, 48)],
    "return F.pdist(a, 3)": [(61, 96)],
    "return F.bilinear(a, b, c)": [(301, 24), (301, 2), (24, 24, 2)],
    "return F.max_pool2d(a, 9, 1, 4)": [(2, 21, 8, 8)],
    "return F.avg_pool1d(a, 48, 1)": [(25, 2, 80)],
    "return a.unfold(1, 120, 1).sum(2)": [(24, 180)],
    "return F.multilabel_margin_loss(a, b.detach().abs().long() * 7)": [(2, 300), (2, 300)],
    "return F.scaled_dot_product_attention(a, b, b, is_causal=True)": [(2, 301, 4), (2, 290, 4)],
    "return F.scaled_dot_product_attention(a, b, b, c)": [(2, 301, 4), (2, 290, 4), (290,)],
    "return F.scaled_dot_product_attention(a, a, a, b)": [(40, 66, 1), (66, 66)],
    "return F.embedding_bag((b.detach() * 5).abs().long(), a)": [(40, 64), (9, 300)],
    "return F.embedding_bag((b.detach() * 5).abs().long(), a, mode='max')": [(40, 64), (9, 300)],
    "return F.embedding_bag(b.abs().long(), a, mode='sum', per_sample_weights=b)": [
        (9, 64),
        (9, 300),
    ],
    "return a @ b": [(64, 64), (48, 64, 2)],
    "return a @ b ": [(48, 2, 64), (1, 64, 64)],
}


def step(xp, code, order=1):
    given = [
        normal(xp, *x, seed=n, dtype="float64", grad=True) for n, x in enumerate(BLOATED[code])
    ]
    y = function(code, xp)(*given)
    grads = xp.autograd.grad(y.sin().sum(), given, create_graph=order > 1, allow_unused=True)
    if order > 1:
        grads = xp.autograd.grad(grads[0].square().sum(), given, allow_unused=True)
    return y, y.is_contiguous(), grads


@pytest.mark.parametrize("code", BLOATED)
def test_eager_temporaries_stay_small(code, monkeypatch):
    """Whole, one of them would have about 170,000 elements or more."""
    monkeypatch.setattr(chunks, "CHUNK", 4096)
    monkeypatch.setattr(gathers, "BATCH", 4096)
    assert_same(step(tc, code), step(torch, code))
    assert peak_of(lambda: step(tc, code))[1] < 8 * 100_000


@pytest.mark.parametrize("code", sampled(list(BLOATED), 4))
def test_chunks_have_second_derivatives(code, monkeypatch):
    whole = step(tc, code, 2)
    monkeypatch.setattr(chunks, "CHUNK", 16_384)
    monkeypatch.setattr(chunks, "FEWEST_CHUNKS", 4)
    assert_same(step(tc, code, 2), whole)


# NumPy's slow loops

QUICK = {
    "return a.sum(1), a.amax(0), a.sum(0), a.min(1), (a > 1).any(1), a.prod(1)": (11_000, 3),
    "return F.max_pool2d(a, 3, 2, 1, return_indices=True), F.avg_pool2d(a, 2)": (4, 8, 33, 34),
    "return a[(a[:, 0] * 9).long()], a[:, [2, 0, 2]], a.gather(0, a.abs().long())": (3000, 40),
    "return a.scatter_reduce(1, a.abs().long(), a * 2, 'amax')": (2, 70_000),
}


@pytest.mark.parametrize("code", QUICK)
def test_large_reductions_and_scatters_equal_pytorch(code):
    def outcome(xp):
        a = normal(xp, *QUICK[code], dtype="float64", grad=True)
        results = function(code, xp)(a)
        leaves = [y for x in results for y in (x if isinstance(x, tuple) else [x])]
        return results, xp.autograd.grad(sum(y.sin().sum() for y in leaves if y.requires_grad), a)

    assert_same(outcome(tc), outcome(torch))


def test_an_embeddings_gradient_takes_numpys_flat_loop():
    ranks = []

    class Noting:
        def at(self, result, index, values):
            ranks.append((result.ndim, np.ndim(index), values.ndim))

    index = np.zeros((500, 1), np.int64)
    gathers.scatter_into(np.zeros((9, 64)), np.ones((500, 64)), [index], (None, 1), Noting())
    assert ranks == [(1, 1, 1)]


@pytest.mark.parametrize("length", [1, 2, 7, 64, 1000])
def test_a_recurrence_takes_two_steps_for_each_element(length):
    steps = []

    def add(totals, _, earlier, later):
        totals[later] += totals[earlier]
        steps.append(len(totals[later]))

    terms = np.arange(1.0, length + 1)
    assert scans._in_a_tree(add, terms, terms, 0, False).tolist() == terms.cumsum().tolist()
    assert sum(steps) < 2 * length


def test_a_compiled_margin_loss_forms_no_pairs_of_classes():
    scores, labels = tc.empty(2, 4096, requires_grad=True), tc.zeros(2, 4096, dtype=tc.int64)
    report = tc.explain(tc.nn.functional.multilabel_margin_loss, scores, labels, target="cpu")
    (graph,) = report.to_dict()["graphs"]
    assert sum(kernel["flops"] for kernel in graph["forward"] + graph["backward"]) < 4096**2
