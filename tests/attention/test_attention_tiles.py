"""Generated attention on a GPU: its launches, the tiles that it skips, and its values."""

import math
import runpy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from attention_spellings import distance, scaled
from support import assert_same, sampled
from test_attention import inputs, step

import tcompile as tc

pytestmark = pytest.mark.usefixtures("no_libraries")


def soft_capped(xp, q, k, v):
    scores = (scaled(q, k) / 30).tanh() * 30
    return scores.masked_fill(distance(xp, q, k) < 0, -math.inf).float().softmax(-1).to(v.dtype) @ v


def builtin(xp, q, k, v, **options):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, **options)


def sigmoid(xp, q, k, v):
    return (scaled(q, k) - 4).masked_fill(distance(xp, q, k) < 0, -math.inf).sigmoid() @ v


def squared_relu(xp, q, k, v):
    return scaled(q, k).relu().square() @ v / k.shape[-2]


def planned(fn, features=64, length=4096, *more):
    shape = 2, 4, length, features
    args = [tc.empty(shape, dtype=tc.bfloat16, device="meta", requires_grad=True) for _ in range(3)]
    (graph,) = tc.explain(partial(fn, tc), *args, *more, target="sm_90").to_dict()["graphs"]
    return graph


@pytest.mark.parametrize(
    ("fn", "features"),
    [
        (soft_capped, 256),
        pytest.param(soft_capped, 64, marks=pytest.mark.long),
        pytest.param(soft_capped, 128, marks=pytest.mark.long),
        pytest.param(builtin, 128, marks=pytest.mark.long),
        pytest.param(builtin, 256, marks=pytest.mark.long),
        pytest.param(partial(builtin, dropout_p=0.1), 64, marks=pytest.mark.long),
    ],
)
def test_causal_attention_has_the_launches_of_a_written_kernel(fn, features):
    graph = planned(fn, features)
    (forward,), backward = graph["forward"], graph["backward"]
    assert forward["source"].count("tl.dot(") == 2 and len(backward) == 3
    assert sum(kernel["source"].count("tl.dot(") for kernel in backward) == 7
    assert [x["type"] for x in graph["saved"] if x["type"][0] == "f"] == ["f32[2, 4, 4096, 1]"]
    for kernel in (forward, *backward):
        assert kernel["spill_bytes"] == 0
        assert "attention" not in kernel["name"] or kernel["flops_run"] < 0.55 * kernel["flops"]


@pytest.fixture
def unbuilt(monkeypatch):
    monkeypatch.setattr("tcompile.report.describe.has_triton", lambda: False)


@pytest.mark.parametrize("fn", [sigmoid, squared_relu])
def test_attention_without_a_softmax_stores_no_scores(fn, unbuilt):
    graph = planned(fn)
    assert graph["peak_bytes"] < 4096 * 4096 * 2
    skipping = [x["flops_run"] < 0.55 * x["flops"] for x in graph["forward"] + graph["backward"]]
    assert all(skipping) == (fn is sigmoid)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("fn", [sigmoid, squared_relu])
def test_values_without_a_softmax(fn, backend):
    check(fn, [(2, 150, 8), (2, 131, 8), (2, 131, 5)], backend=backend)


def test_a_perceptron_is_no_attention():
    def experts(xp, x, up, down):
        return (x @ up).sigmoid() @ down

    args = [tc.empty(s, device="meta") for s in ((8, 4096, 128), (8, 128, 512), (8, 512, 128))]
    assert not tc.explain(partial(experts, tc), *args, target="cpu").to_dict()["graphs"][0][
        "rewrites"
    ]


def check(fn, shapes, dtype="float32", device="cpu", tolerance=1e-5, **options):
    got = step(tc, tc.compile(partial(fn, tc), **options), inputs(tc, shapes, dtype, device))
    assert_same(got, step(torch, partial(fn, torch), inputs(torch, shapes, "float64")), tolerance)


def banded(hidden, lowest, xp, q, k, v):
    is_hidden = hidden(distance(xp, q, k))
    if lowest is None:
        return scaled(q, k).masked_fill(is_hidden, -math.inf).softmax(-1) @ v
    return (scaled(q, k).float() + is_hidden * lowest).softmax(-1).to(v.dtype) @ v


BANDS = {
    "causal": lambda gap: gap < 0,
    "causal, with a prefix": lambda gap: gap < -70,
    "a window behind": lambda gap: (gap < 0) | (gap > 100),
    "a window on both sides": lambda gap: gap.abs() > 75,
    "a narrow window": lambda gap: gap.abs() >= 2,
    "the future": lambda gap: gap > 0,
}


@pytest.mark.parametrize(
    "case",
    sampled(
        [
            (name, lowest, *sizes)
            for name in BANDS
            for lowest in (None, -3e38)
            for sizes in ((192, 192), (130, 200), (259, 259))
        ],
        every=15,
    ),
)
@pytest.mark.parametrize("backend", ["c", "triton"])
def test_bands(case, backend):
    name, lowest, rows, columns = case
    fn, shapes = partial(banded, BANDS[name], lowest), [(rows, 8), (columns, 8), (columns, 8)]
    check(fn, shapes, backend=backend)


@pytest.mark.parametrize("name", BANDS)
def test_a_band_takes_no_launch(name, unbuilt):
    graph = planned(partial(banded, BANDS[name], -3e38))
    assert len(graph["forward"]) == 1 and len(graph["backward"]) == 3
    assert graph["forward"][0]["flops_run"] < 0.55 * graph["forward"][0]["flops"]


def documents(xp, q, k, v, ids, layers=1):
    seen = ids[:, None, : q.shape[-2], None] == ids[:, None, None, : k.shape[-2]]
    for _ in range(layers):
        q = xp.nn.functional.scaled_dot_product_attention(q, k, v, seen & (ids[:, None, None] >= 0))
    return q


def test_layers_share_a_masks_table(unbuilt):
    ids = tc.empty(2, 4096, dtype=tc.int64, device="meta")
    one, three = (planned(partial(documents, layers=n), 64, 4096, ids) for n in (1, 3))
    assert len(three["forward"]) == len(one["forward"]) + 2
    for half, tables in (("forward", 1), ("backward", 2)):
        assert [x["name"] for x in three[half]].count("argsort") == tables


def document_ids(xp, length):
    """The first document comes again at the end, and the rows of padding see nothing."""
    ids = (xp.arange(length) // 128).remainder(3).repeat(2, 1)
    ids[1, -9:] = -1
    return ids


@pytest.mark.parametrize(
    ("length", "dynamic"),
    [
        pytest.param(448, False, marks=pytest.mark.long),
        pytest.param(401, False, marks=pytest.mark.long),
        (401, True),
    ],
)
def test_values_with_a_table(length, dynamic):
    def fn(xp, q, k, v):
        return documents(xp, q, k, v, ids[xp])

    ids = {xp: document_ids(xp, length) for xp in (tc, torch)}
    check(fn, [(2, 1, length, 8)] * 3, backend="triton", dynamic=dynamic)


@pytest.mark.takes_turns(2)
def test_a_table_skips_holes():
    from triton.language.semantic import TritonSemantic

    def dots(ids):
        args = inputs(tc, [(1, 1, 512, 8)] * 3)
        with patch.object(TritonSemantic, "dot", autospec=True, side_effect=real) as dot:
            step(tc, partial(compiled, ids=ids), args)
        return dot.call_count

    real, compiled = TritonSemantic.dot, tc.compile(partial(documents, tc), backend="triton")
    ids = document_ids(tc, 512)[:1]
    assert dots(ids) == dots(ids * 0) * 6 / 16


@pytest.mark.one_in(2)
@pytest.mark.parametrize("lowest", [-math.inf, -3e38])
def test_rows_that_a_tensor_masks_all_through(lowest):
    def fn(xp, q, k, v):
        return (scaled(q, k) + masks[xp]).softmax(-1) @ v

    masks = {xp: xp.full((300, 300), lowest).triu(-140) for xp in (tc, torch)}
    got = step(tc, tc.compile(partial(fn, tc), backend="triton"), inputs(tc, [(2, 1, 300, 8)] * 3))
    assert_same(got, step(torch, partial(fn, torch), inputs(torch, [(2, 1, 300, 8)] * 3)), 1e-5)


LOWEST = torch.finfo(torch.float32).min
SECOND_MASKS = {  # each with the shape of its padding
    "added after": (lambda s, hide, pad: hide(s) + pad, (2, 1, 1, 260)),
    "for each head": (lambda s, hide, pad: hide(s + pad), (2, 2, 1, 260)),
    "for each row": (lambda s, hide, pad: hide(s + pad.mT), (2, 1, 1, 260)),
    "subtracted": (lambda s, hide, pad: hide(s - pad.abs()), (2, 1, 1, 260)),
    "a logarithm": (lambda s, hide, pad: hide(s + (pad == 0).float().log()), (2, 1, 1, 260)),
    "a threshold": (lambda s, hide, pad: hide(s.masked_fill(s < 1, LOWEST)), (1, 260)),
}


@pytest.mark.one_in(7)
@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "c") for name in SECOND_MASKS), ("for each head", "triton")]
)
def test_a_second_mask_can_bring_back_what_a_finite_one_hides(name, backend):
    """A row of left padding then has even weights, on later columns too."""

    def fn(xp, q, k, v):
        def hide(scores):
            return scores.masked_fill(distance(xp, q, k) < 0, LOWEST)

        return masked(scaled(q, k), hide, pads[xp]).softmax(-1) @ v

    masked, shape = SECOND_MASKS[name]
    pads, shapes = {xp: xp.zeros(shape) for xp in (tc, torch)}, [(2, 2, 260, 8)] * 3
    compiled = tc.compile(partial(fn, tc), backend=backend)
    for padding in (0, 20):
        for pad in pads.values():
            pad[0, ..., :padding] = LOWEST
        expected = step(torch, partial(fn, torch), inputs(torch, shapes))
        assert_same(step(tc, compiled, inputs(tc, shapes)), expected, 1e-5)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fn", [soft_capped, "documents"])
def test_half_precision_on_a_gpu(fn, cuda):
    def with_ids(xp, q, k, v):
        return documents(xp, q, k, v, document_ids(xp, 260).to(q.device))

    fn, length = (with_ids, 260) if fn == "documents" else (fn, 150)
    check(fn, [(2, 1, length, 16)] * 3, "bfloat16", "cuda", 3e-2)


def test_other_backward_passes_read_the_same_saved_values():
    def fn(q, k, v):
        out = builtin(tc, q, k, v).transpose(1, 2).flatten(2) @ v.view(32, 40)
        return out.sin(), out.cos()

    def scenario(fn):
        q, k, v = args = inputs(tc, [(1, 2, 40, 16)] * 3, "float16")
        first, second = fn(*args)
        found = [tc.autograd.grad(first.float().sum(), args, retain_graph=True)]
        found.append(tc.autograd.grad(second.float().sum(), v, retain_graph=True))
        (slope,) = tc.autograd.grad((first + second).float().sum(), q, create_graph=True)
        return found, tc.autograd.grad(slope.float().square().sum(), k)

    regions = []
    with tc.runtime.events.listening(lambda event: regions.append(event.facts.get("region"))):
        assert_same(scenario(tc.compile(fn, backend="triton")), scenario(fn), 3e-2)
    for region in list(filter(None, regions))[1:3]:
        assert "max" not in str(region.graph)
    attentions = [x for x in list(filter(None, regions))[1].plan.launches if "attention" in x.name]
    assert len(attentions) == 2


def test_a_gpt_with_no_libraries_takes_few_launches(unbuilt):
    with tc.device("meta"):
        model = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt.py"))["GPT"]()
        ids = tc.empty(8, 1024, dtype=tc.int64)
    (graph,) = tc.explain(model.bfloat16(), ids, ids, target="sm_90").to_dict()["graphs"]
    names = [kernel["name"] for kernel in graph["forward"] + graph["backward"]]
    assert len(names) <= 340 and "pointwise_copy" not in names
