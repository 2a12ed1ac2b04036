"""Attention is found in any spelling, and equals PyTorch's in float64."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
from attention_spellings import SPELLINGS, builtin, causal, distance, plain, scaled
from support import assert_same, counted, normal, sampled

import tcompile as tc
from tcompile.nn import functional as F

SIZES = {"c": (2, 4, 101, 135), "triton": (1, 4, 70, 131)}  # batch, heads, rows, columns


WITH_A_MATRIX = "bias_for_every_score", "gathered_relative_scores"  # of gradients


def shapes_of(name, batch, heads, rows, columns):
    own = [(batch, heads, rows, 12), (batch, heads, columns, 12), (batch, heads, columns, 20)]
    return own + SPELLINGS[name][1](batch, heads, rows, columns)


def step(xp, fn, args):
    out = fn(*args)
    cotangent = normal(xp, *out.shape, seed=9).bfloat16().to(out.device, out.dtype)
    return [x.detach().cpu().double() for x in (out, *xp.autograd.grad(out, args, cotangent))]


def inputs(xp, shapes, dtype="float32", device="cpu"):
    """The same numbers in every dtype."""
    made = [normal(xp, *shape, seed=n).bfloat16() for n, shape in enumerate(shapes)]
    return [x.to(device, getattr(xp, dtype)).requires_grad_() for x in made]


def check(name, sizes, dtype="float32", device="cpu", tolerance=1e-5, **options):
    fn, shapes = SPELLINGS[name][0], shapes_of(name, *sizes)
    compiled = tc.compile(partial(fn, tc), fullgraph=True, **options)
    got = step(tc, compiled, inputs(tc, shapes, dtype, device))
    assert_same(got, step(torch, partial(fn, torch), inputs(torch, shapes, "float64")), tolerance)


def report(fn, shapes, target="cpu"):
    args = [tc.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    return tc.explain(fn, *args, target=target).to_dict()


@pytest.mark.one_in(6)
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_in_c(name):
    check(name, SIZES["c"], backend="c")


@pytest.mark.parametrize("name", sampled(SPELLINGS, every=10))
def test_spellings_in_triton(name):
    check(name, SIZES["triton"], backend="triton")


@pytest.mark.parametrize("name", sampled([*SPELLINGS][1:], every=99))
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.long)])
def test_spellings_on_a_gpu(name, dtype, cuda):
    tolerance = 5e-2 if dtype == "bfloat16" else 1e-5
    check(name, SIZES["triton"], dtype, "cuda", tolerance)


@pytest.mark.parametrize("name", sampled(SPELLINGS, every=9))
def test_symbolic_sizes(name):
    fn = SPELLINGS[name][0]
    compiled = tc.compile(partial(fn, tc), dynamic=True)
    for sizes in [(3, 4, 50, 140), (2, 4, 97, 300), (5, 4, 7, 9)]:
        shapes = shapes_of(name, *sizes)
        expected = step(torch, partial(fn, torch), inputs(torch, shapes, "float64"))
        assert_same(step(tc, compiled, inputs(tc, shapes)), expected, 1e-5)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(dtype):
    tolerance = {"bfloat16": 3e-2, "float16": 4e-3, "float64": 1e-12}[dtype]
    check("causal", SIZES["c"], dtype, tolerance=tolerance)


def test_threads_share_the_rows_of_one_head():
    check("trained_bias", (1, 1, 450, 450))


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name not in WITH_A_MATRIX])
def test_the_scores_are_never_stored(name):
    length = 4096
    (graph,) = report(partial(SPELLINGS[name][0], tc), shapes_of(name, 4, 4, length, length))[
        "graphs"
    ]
    assert not [x for x in graph["forward"] + graph["backward"] if "matmul" in x["name"]]
    has_bias = bool(SPELLINGS[name][1](1, 1, 1, 1))  # it has a matrix for each head, of 16
    assert graph["peak_bytes"] < (8 if has_bias else 0.5) * 4 * length * length


def test_gathered_scores_are_not_saved():
    name = "gathered_relative_scores"
    (graph,) = report(partial(SPELLINGS[name][0], tc), shapes_of(name, 4, 4, 4096, 4096))["graphs"]
    assert [x["half"] for x in graph["rewrites"] if x["fired"]] == ["forward", "backward"]
    assert graph["saved_bytes"] < 4096 * 4096


@pytest.mark.parametrize("target", sampled(["cpu", "sm_90"], every=2))
def test_a_mask_that_layers_share_is_not_stored(target):
    def layers(q, k, v):
        gap, real = distance(tc, q, k), k.detach()[:, None, :, 0] > 0
        seen = (gap >= 0) & ((gap < 100) | (gap[:1] > -4) | (gap == 500)) & real
        mask = (1 - seen.float()) * -1e9
        for _ in range(2):
            q = (scaled(q, k) + mask).softmax(-1) @ v
        return q

    (graph,) = report(layers, [(2, 4096, 8)] * 3, target)["graphs"]
    assert graph["peak_bytes"] < 4096 * 4096 / 2


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name, dtype", [("causal", "bfloat16"), ("times_a_reciprocal", "float32")])
def test_a_forward_on_a_gpu_sweeps_the_keys_once(name, dtype):
    args = inputs(tc, shapes_of(name, 1, 1, 16, 32), dtype)
    (graph,) = tc.explain(partial(SPELLINGS[name][0], tc), *args).to_dict()["graphs"]
    (source,) = (x["source"] for x in graph["forward"] if x["name"] == "attention")
    assert source.count("for start in") == 1


def test_memory_grows_linearly():
    short, long = (
        report(partial(causal, tc), [(1, 2, length, 64)] * 3)["graphs"][0]["peak_bytes"]
        for length in (1000, 10000)
    )
    assert long < 10.5 * short


@pytest.mark.parametrize(("first", "is_fused"), [(10, False), (40, True)])
def test_only_a_fused_graph_for_short_lengths_serves_long_ones(first, is_fused):
    """A causal mask gives its tiles' bounds at any length, so a fused graph loses nothing later."""
    tc.compiler.reset()  # or the other case's graphs would serve
    compiled = tc.compile(partial(causal, tc), dynamic=True)
    for length, graphs in [(first, 1), (200, 0), (1500, int(not is_fused)), (1100, 0)]:
        args = [x.detach() for x in inputs(tc, [(length, 8)] * 3)]
        with counted() as rise:
            got = compiled(*args)
        assert rise["graphs_compiled"] == graphs
        assert_same(got, causal(tc, *args))


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_dropout_draws_what_eager_draws(backend):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)

    results = []
    for function in (tc.compile(fn, backend=backend), fn):
        tc.manual_seed(0)
        results.append(step(tc, function, inputs(tc, shapes_of("plain", 1, 2, 70, 131))))
    assert_same(*results, 1e-5)
    (graph,) = report(fn, [(2, 2, 2048, 16)] * 3)["graphs"]
    assert graph["peak_bytes"] < 2048 * 2048


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_fully_masked_rows(backend):
    def fn(xp, q, k, v):
        hidden = distance(xp, q, k) < 3
        lowest = hidden * xp.finfo(xp.float32).min
        nans = scaled(q, k).masked_fill(hidden, -math.inf).softmax(-1) @ v
        return xp.stack([nans, (scaled(q * 2, k) + lowest).softmax(-1) @ v])

    shapes = shapes_of("plain", 1, 1, 70, 131)
    got = step(tc, tc.compile(partial(fn, tc), backend=backend), inputs(tc, shapes))
    assert got[0][0, 0, 0, 0].isnan().all() and not got[0][1].isnan().any()
    assert_same(got, step(torch, partial(fn, torch), inputs(torch, shapes)), 1e-5)


@pytest.mark.parametrize("backend", [pytest.param("c", marks=pytest.mark.long), "triton"])
def test_blind_rows_with_a_clamped_shift(backend):
    def fn(xp, q, k, v):
        scores = scaled(q, k).masked_fill(distance(xp, q, k) < 3, -math.inf)
        weights = (scores - scores.detach().amax(-1, keepdim=True).clamp(min=-1e30)).exp()
        return weights @ v / weights.sum(-1, keepdim=True).clamp(min=1e-9)

    shapes = shapes_of("plain", 1, 1, 20, 40)
    got = step(tc, tc.compile(partial(fn, tc), backend=backend), inputs(tc, shapes))
    assert_same(got, step(torch, partial(fn, torch), inputs(torch, shapes, "float64")), 1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.long)])
def test_what_is_not_finite_spreads_at_least_where_no_mask_stops_it(value, backend):
    compiled = tc.compile(partial(causal, tc), backend=backend)
    for operand, place in [(0, 2), (1, 130), (2, 130), (3, 2)]:
        results = []
        for xp, fn in [(tc, compiled), (torch, partial(causal, torch)), (torch, row_by_row)]:
            *args, cotangent = (x.detach() for x in inputs(xp, [(1, 2, 131, 8)] * 4))
            [*args, cotangent][operand][0, 0, place, 1] = value
            out = fn(*[x.requires_grad_() for x in args])
            found = (out, *xp.autograd.grad(out, args, cotangent))
            results.append([x.isfinite().numpy() for x in found])
        for ours, in_eager, without_masked_places in zip(*results):
            assert (in_eager <= ours).all() and (ours <= without_masked_places).all()
            assert not math.isfinite(value) or (ours == in_eager).all()


def row_by_row(q, k, v):
    """Causal attention in which no masked place is ever computed."""
    ends = range(1, q.shape[-2] + 1)
    rows = [plain(torch, q[..., n - 1 : n, :], k[..., :n, :], v[..., :n, :]) for n in ends]
    return torch.cat(rows, -2)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_values_near_the_largest_number_do_not_overflow(backend):
    q, k, v = (x.detach() for x in inputs(tc, shapes_of("plain", 1, 1, 20, 70)))
    q, v = q / 8, (v.abs().clamp(max=2) + 1) * 1e38
    for dynamic in (False, True):
        got = tc.compile(partial(plain, tc), backend=backend, dynamic=dynamic)(q, k, v)
        assert_same(got.double(), plain(tc, q.double(), k.double(), v.double()), 1e-5)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_softmax_whose_total_is_denormal(backend):
    def fn(q, k, v):
        weights = (scaled(q, k) / 8 - 94).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    args = [x.detach() for x in inputs(tc, shapes_of("plain", 1, 1, 20, 40))]
    got = tc.compile(fn, backend=backend)(*args)
    assert_same(got.double(), fn(*[x.double() for x in args]), 1e-3)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_float16_scores_overflow_as_in_eager(backend):
    def fn(q, k, v):
        return ((q @ k.mT).float() / 1e4).softmax(-1).half() @ v

    q, k, v = (x.detach() for x in inputs(tc, shapes_of("plain", 1, 1, 20, 40), "float16"))
    q[0, 0, 0] = k[0, 0, 0] = 100
    got = tc.compile(fn, backend=backend)(q, k, v)
    assert got[0, 0, 0].isnan().all()
    assert_same(got, fn(q, k, v))


def test_masked_tiles_are_skipped():
    from triton.language.semantic import TritonSemantic

    def dots(fn):
        compiled, args = tc.compile(partial(fn, tc), backend="triton"), inputs(tc, [(256, 8)] * 3)
        step(tc, compiled, args)
        with patch.object(TritonSemantic, "dot", autospec=True, side_effect=real) as dot:
            step(tc, compiled, args)
        return dot.call_count

    real = TritonSemantic.dot
    assert 0 < dots(builtin) < 0.65 * dots(plain)


def test_a_whole_step_in_one_graph():
    def fn(xp, q, k, v):
        out = causal(xp, q, causal(xp, q, k, v), v)
        return xp.autograd.grad(out.square().sum(), (q, k, v))

    shapes = [(2, 2, 130, 8)] * 3
    with counted() as rise:
        got = tc.compile(partial(fn, tc), fullgraph=True)(*inputs(tc, shapes))
    assert_same(got, fn(torch, *inputs(torch, shapes)))
    assert rise["graphs_compiled"] == 1
    (graph,) = report(partial(fn, tc), [(2, 2, 4096, 8)] * 3)["graphs"]
    assert graph["peak_bytes"] < 4096 * 4096


def test_second_derivatives():
    def curvature(xp, fn):
        args = inputs(xp, [(1, 2, 40, 8)] * 3, "float64")
        slopes = xp.autograd.grad(fn(*args).square().sum(), args, create_graph=True)
        return xp.autograd.grad(sum(x.square().sum() for x in slopes), args)

    compiled = tc.compile(partial(causal, tc))
    assert_same(curvature(tc, compiled), curvature(torch, partial(causal, torch)))


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_weights_that_are_returned_too(backend):
    def fn(xp, q, k, v):
        weights = scaled(q, k).masked_fill(distance(xp, q, k) < 0, -math.inf).softmax(-1)
        return xp.cat([weights @ v, weights, weights.mean(1, keepdim=True).expand_as(weights)], -1)

    shapes = shapes_of("plain", 1, 2, 40, 131)
    got = step(tc, tc.compile(partial(fn, tc), backend=backend), inputs(tc, shapes))
    assert_same(got, step(torch, partial(fn, torch), inputs(torch, shapes, "float64")), 1e-5)


@pytest.mark.parametrize("backend", [None, "c", "triton"])
def test_the_builtin_keeps_half_precision_scores_wide(backend):
    def fn(xp, q, k, v):
        with xp.autocast("cpu", enabled=q.dtype is not xp.float64):
            return builtin(xp, q * 4, k[:1] * 4, v)

    shapes = shapes_of("plain", 2, 1, 40, 40)
    ours = tc.compile(partial(fn, tc), backend=backend) if backend else partial(fn, tc)
    expected = step(torch, partial(fn, torch), inputs(torch, shapes, "float64"))
    got = step(tc, ours, inputs(tc, shapes, "bfloat16"))
    assert_same(got[0], expected[0], 4e-3)
    assert_same(got, expected, 2e-2)


@pytest.mark.parametrize("target", sampled(["cpu", "sm_90"], every=2))
def test_one_matrix_is_not_taken_for_a_loss(target):
    def whole_step(q, k, v):
        return tc.autograd.grad(causal(tc, q, k, v).square().mean(), (q, k, v))

    for fn in (lambda *args: causal(tc, *args).square().mean(), whole_step):
        args = [tc.empty(8192, 16, device="meta", requires_grad=True) for _ in range(3)]
        explained = tc.explain(fn, *args, target=target)
        assert "attention" in str(explained) and "chunked" not in str(explained)
        assert explained.to_dict()["graphs"][0]["peak_bytes"] < 8192 * 8192 / 8


@pytest.mark.parametrize(
    ("fn", "size", "reason"),
    [
        (partial(plain, tc), 300, "a head has 300 features"),
        (lambda q, k, v: (plain(tc, q, k, v), q @ k.mT), 8, "needed whole, after the call"),
        (lambda q, k, v: plain(tc, q[:, :4], k, v), 8, "smaller than 16 by 32"),
        (lambda q, k, v: (q @ k.mT)[..., 1:].softmax(-1) @ v[:, 1:], 8, "scores are sliced"),
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ tc.stack([v, k]), 8, "or broadcast"),
    ],
)
def test_a_near_miss_is_explained(fn, size, reason):
    args = [tc.empty(2, 64, size, device="meta") for _ in range(3)]
    assert reason in " ".join(str(tc.explain(fn, *args, target="cpu")).split())


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        (lambda mask: (slice(None), mask), (3,)),
        (lambda mask: (..., mask), (3, 4)),
        (lambda mask: (mask, ...), (2, 3)),
        (lambda mask: (..., mask, slice(None)), (3,)),
        (lambda mask: (slice(None), ..., mask), (3, 4)),
    ],
)
def test_setting_masked_scores_needs_no_break(key, shape):
    def fn(x, mask):
        scores = x * 2
        scores[key(mask)] = -1.0
        return scores

    got, expected = (
        step(xp, partial(f, mask=normal(xp, *shape) > 0), inputs(xp, [(2, 3, 4)]))
        for xp, f in [(tc, tc.compile(fn, fullgraph=True, backend="numpy")), (torch, fn)]
    )
    assert_same(got, expected)
