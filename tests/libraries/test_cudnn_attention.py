"""Attention goes to cuDNN however it is spelled, and only if cuDNN computes the same thing."""

import importlib
import math
import warnings
from dataclasses import replace

import pytest
import torch
from library_steps import check_against_float64, meta, planned, steps, tensors, train
from support import assert_same, sampled

import tcompile as tc
import tcompile.nn.functional as F
from tcompile.aot import program
from tcompile.ir.routines import AttentionForward
from tcompile.machine.options import Libraries
from tcompile.nn.attention import SDPBackend, sdpa_kernel
from tcompile.utils.checkpoint import checkpoint

B, H, S, D = 2, 4, 40, 16
USUAL = [(B, H, S, D)] * 3
BOTH = {"cudnn attention", "cudnn attention_backward"}


def distance(xp, q, k):
    """Of each key from its query."""
    rows, columns = (xp.arange(x.size(-2), device=x.device) for x in (q, k))
    return columns - rows[:, None]


def fused(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v)


def fused_causal(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)


def fused_with_a_mask_of_positions(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, distance(xp, q, k) <= 0)


def grouped(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def repeated_keys(xp, q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for x in (k, v))
    return (q @ k.mT * 0.25).softmax(-1, dtype=xp.float32).to(q.dtype) @ v


def one_key_for_all_heads(xp, q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def lower_triangle(xp, q, k, v):
    seen = xp.ones(S, S, device=q.device).tril()
    return (q @ k.mT / math.sqrt(D)).masked_fill(seen == 0, -math.inf).softmax(-1) @ v


def added_mask(xp, q, k, v):
    mask = xp.full((S, S), xp.finfo(q.dtype).min, dtype=q.dtype, device=q.device).triu(1)
    return ((q * 0.25) @ k.mT + mask).softmax(-1) @ v


def window(xp, q, k, v):
    apart = distance(xp, q, k)
    return xp.where((apart <= 0) & (apart > -9), q @ k.mT * 0.25, -math.inf).softmax(-1) @ v


def by_hand(xp, q, k, v):
    scores = (q @ k.mT).float() * 0.25
    exps = (scores - scores.amax(-1, keepdim=True)).exp()
    return (exps / exps.sum(-1, keepdim=True)).to(v.dtype) @ v


def by_einsum(xp, q, k, v):
    weights = (xp.einsum("bhid,bhjd->bhij", q, k) * 0.25).softmax(-1)
    return xp.einsum("bhij,bhjd->bihd", weights, v)


def transposed(xp, q, k, v):
    return (v.mT @ (k @ q.mT * 0.25).softmax(-2)).mT


def folded_batch(xp, q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return xp.bmm(xp.bmm(q, k.mT).mul(0.25).softmax(-1), v)


def packed(xp, x):
    q, k, v = x.view(B, S, 3, H, D).permute(2, 0, 3, 1, 4)
    return fused_causal(xp, q, k, v).transpose(1, 2).flatten(2)


def two_layers(xp, q, k, v):
    return fused(xp, k, v, fused_causal(xp, q, k, v))


def with_itself(xp, x):
    return fused_causal(xp, x, x, x)


def heads_folded_into_the_rows(xp, q, k, v):
    scores = (q.reshape(B, 1, H * S, D) @ k.mT / 4).view(B, H, S, S)
    weights = scores.masked_fill(distance(xp, q, k) > 0, -math.inf).softmax(-1)
    return weights.view(B, 1, H * S, S) @ v


def fewer_values_than_keys(xp, q, k, v):
    return grouped(xp, q, k, v)


TAKEN = {
    **dict.fromkeys((fused, fused_causal, fused_with_a_mask_of_positions, lower_triangle), USUAL),
    **dict.fromkeys((added_mask, window, by_hand, by_einsum, transposed, folded_batch), USUAL),
    two_layers: USUAL,
    grouped: [(B, H, S, D), (B, 2, S, D), (B, 2, S, D)],
    repeated_keys: [(B, H, S, D), (B, 2, S, D), (B, 2, S, D)],
    one_key_for_all_heads: [(B, H, 17, D), (B, 1, 33, D), (B, 1, 33, 24)],
    packed: [(B, S, 3 * H * D)],
    with_itself: [(1, 1, S, D)],
    heads_folded_into_the_rows: [(B, H, S, D), (B, 1, S, D), (B, 1, S, D)],
    fewer_values_than_keys: [(B, H, S, D), (B, 2, S, D), (B, 1, S, D)],
}


def mask_from_a_tensor(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, q[..., :1].detach() > 0)


def strictly_earlier(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, distance(xp, q, k) < 0)


def a_fill_that_counts(xp, q, k, v):
    return (q @ k.mT).masked_fill(distance(xp, q, k) > 0, -5).softmax(-1) @ v


def capped(xp, q, k, v):
    return (q @ k.mT / 4).tanh().softmax(-1) @ v


def extra_term_in_the_total(xp, q, k, v):
    scores = (q @ k.mT).float() / 4
    exps = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (exps / (1 + exps.sum(-1, keepdim=True))).to(v.dtype) @ v


def detached_total(xp, q, k, v):
    scores = (q @ k.mT).float() / 4
    exps = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (exps / exps.sum(-1, keepdim=True).detach()).to(v.dtype) @ v


def weights_used_again(xp, q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v + weights[..., :D]


def mask_after_the_softmax(xp, q, k, v):
    return (q @ k.mT / 4).softmax(-1).masked_fill(distance(xp, q, k) > 0, 0) @ v


def softmax_down_the_columns(xp, q, k, v):
    """Its value's gradient looks like an attention's output."""
    return (q @ k.mT / 4).softmax(-2) @ v


def one_key_for_all_samples(xp, q, k, v):
    return (q @ k[0, 0].mT / 4).softmax(-1) @ v[0, 0]


LEFT = [
    *(mask_from_a_tensor, strictly_earlier, a_fill_that_counts, capped, extra_term_in_the_total),
    *(detached_total, weights_used_again, mask_after_the_softmax),
    *(softmax_down_the_columns, one_key_for_all_samples),
]


def of(spelling):
    return lambda xp: lambda *args: spelling(xp, *args)


def name(spelling):
    return spelling.__name__


@pytest.fixture
def in_numpy(monkeypatch):
    """Compiles as for cuDNN, and runs each library node's plain definition."""
    resolved = program.resolved

    def with_cudnn(*arguments):
        options = resolved(*arguments)
        chip = replace(options.chip, vendor="cuda")
        return replace(options, chip=chip, libraries=Libraries(False, True, True))

    monkeypatch.setattr(program, "resolved", with_cudnn)
    return lambda fn, **options: tc.compile(fn, backend="numpy", **options)


@pytest.mark.parametrize("spelling", TAKEN, ids=name)
def test_each_spelling_goes_to_cudnn(spelling, in_numpy):
    graph = planned(of(spelling)(tc), *[meta(*shape) for shape in TAKEN[spelling]])
    assert not graph["not_in_library"]
    assert {step for step in steps(graph) if "attention" in step or "matmul" in step} == BOTH
    check_against_float64(of(spelling), TAKEN[spelling], "float16", in_numpy, "cpu", 1e-2)


@pytest.mark.parametrize("spelling", LEFT, ids=name)
def test_what_cudnn_would_get_wrong_stays_generated(spelling, in_numpy):
    graph = planned(of(spelling)(tc), *[meta(*shape) for shape in USUAL])
    assert not any("cudnn" in step for step in steps(graph))
    assert any(entry["library"] == "cudnn" for entry in graph["not_in_library"])
    check_against_float64(of(spelling), USUAL, "float16", in_numpy, "cpu", 2e-2)


@pytest.mark.parametrize(
    ("options", "shape", "dtype", "reason"),
    [
        ({"dropout_p": 0.1}, USUAL[0], tc.bfloat16, "dropout"),
        ({}, USUAL[0], tc.float32, "only float16 and bfloat16"),
        ({}, (B, H, S, 20), tc.bfloat16, "multiple of 8"),
        ({}, (B, H, S, 160), tc.bfloat16, "no backward for heads of 160"),
        ({}, (70_000, 2, S, D), tc.bfloat16, "more than 65,535"),
    ],
)
def test_explain_says_why_not(options, shape, dtype, reason):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **options)

    args = [meta(*shape, dtype=dtype) for _ in range(3)]
    graph = planned(fn, *args)
    assert reason in graph["not_in_library"][0]["reason"] and not BOTH & set(steps(graph))


def test_determinism_keeps_the_backward_generated():
    args = [meta(*shape) for shape in USUAL]
    tc.use_deterministic_algorithms(True)
    try:
        assert not BOTH & set(steps(planned(of(fused)(tc), *args)))
        assert steps(planned(of(fused)(tc), *[x.detach() for x in args])) == ["cudnn attention"]
    finally:
        tc.use_deterministic_algorithms(False)


@pytest.mark.parametrize("xp", [tc, torch])
def test_the_switches_for_attention_are_pytorchs(xp):
    cuda, kinds = xp.backends.cuda, ("flash", "mem_efficient", "math", "cudnn")
    attention = importlib.import_module(f"{xp.__name__}.nn.attention")

    def enabled():
        return [kind for kind in kinds if getattr(cuda, f"{kind}_sdp_enabled")()]

    with attention.sdpa_kernel([attention.SDPBackend.MATH, attention.SDPBackend.CUDNN_ATTENTION]):
        assert enabled() == ["math", "cudnn"]
        cuda.enable_flash_sdp(True)
        cuda.enable_math_sdp(False)
        assert enabled() == ["flash", "cudnn"]
    with warnings.catch_warnings(action="ignore"), cuda.sdp_kernel(enable_mem_efficient=False):
        assert enabled() == ["flash", "math", "cudnn"]
    with xp.backends.cudnn.flags(deterministic=True):
        assert not xp.backends.cudnn.enabled and xp.backends.cudnn.deterministic
    assert enabled() == list(kinds) and xp.backends.cudnn.enabled


def test_a_choice_of_kernels_without_cudnn_keeps_attention_generated():
    args = [meta(*shape) for shape in USUAL]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert not BOTH & set(steps(planned(of(fused)(tc), *args)))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert set(steps(planned(of(fused)(tc), *args))) >= BOTH


def test_a_backward_may_hold_an_attention_of_its_own(in_numpy):
    def make(xp):
        class MixesItsGradient(xp.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, grad):
                return with_itself(xp, grad)

        return MixesItsGradient.apply

    check_against_float64(make, USUAL[:1], "float16", in_numpy, "cpu", 1e-2)


def test_heads_are_split_and_merged_with_no_copy():
    def block(x, w):
        q, k, v = (F.linear(x, part).unflatten(2, (-1, 64)).transpose(1, 2) for part in w[:3])
        return F.linear(fused_causal(tc, q, k, v).transpose(1, 2).flatten(2), w[3])

    graph = planned(block, meta(8, 1024, 1024), [meta(1024, 1024) for _ in range(4)])
    assert [step for step in steps(graph) if not step.startswith("cu")] == ["pointwise_add"]
    attention = graph["forward"][3]
    assert 0.5 < attention["flops_run"] / attention["flops"] < 0.51


def test_an_output_that_the_backward_needs_is_kept_once(in_numpy):
    graph = planned(of(fused)(tc), *[meta(*shape) for shape in USUAL])
    assert steps(graph)[:2] == ["cudnn attention", "cudnn attention_backward"]

    def changed_afterwards(fn):
        return lambda *args: fn(*args).mul_(2)

    got, expected = (
        train(tc, changed_afterwards(fn), tensors(tc, USUAL, "float16"))
        for fn in (in_numpy(of(fused)(tc)), of(fused)(tc))
    )
    assert_same(got, expected, 1e-2)


def test_other_backward_passes(in_numpy, monkeypatch):
    """For some of the outputs, for some of the inputs, and differentiated again."""

    def fn(q, k, v):
        hidden = two_layers(tc, q, k, v)
        return hidden.sin(), hidden.cos()

    def scenario(fn):
        q, k, v = args = tensors(tc, USUAL, "float16")
        first, second = fn(*args)
        found = [tc.autograd.grad(first.float().sum(), args, retain_graph=True)]
        found.append(tc.autograd.grad(second.float().sum(), v, retain_graph=True))
        (slope,) = tc.autograd.grad((first + second).float().sum(), q, create_graph=True)
        return found, tc.autograd.grad(slope.float().square().sum(), k)

    graphs = []
    with tc.runtime.events.listening(lambda event: graphs.append(event.facts.get("region"))):
        assert_same(scenario(in_numpy(fn)), scenario(fn), 3e-2)
    for_first_output = str([region for region in graphs if region][1].graph)
    assert for_first_output.count("AttentionBackward") == 2 and "matmul" not in for_first_output


@pytest.mark.parametrize("way", ["checkpoint", "budget", "whole step"])
def test_computing_again_calls_cudnn_too(way, in_numpy):
    def make(xp):
        def layer(x):
            return with_itself(xp, x.sin()).tanh()

        def fn(x):
            for _ in range(3):
                x = (
                    checkpoint(layer, x, use_reentrant=False)
                    if way == "checkpoint" and xp is tc
                    else layer(x)
                )
            return x

        def step(x):
            hidden = x * 1
            return xp.autograd.grad(fn(hidden).square().sum(), hidden)[0] + 0 * x

        return step if way == "whole step" else fn

    options = {"memory_budget": 0.5} if way == "budget" else {}
    graph = planned(make(tc), meta(8, 8, 1024, 64), **options)
    names = [step for step in steps(graph) if "attention" in step]
    assert set(names) == BOTH and names.count("cudnn attention_backward") == 3
    assert (names.count("cudnn attention") > 3) == (way != "whole step")
    check_against_float64(make, USUAL[:1], "float16", in_numpy, "cpu", 2e-2)


@pytest.mark.parametrize("spelling", sampled([packed, window, grouped, *TAKEN], 100, ids=name))
def test_on_the_gpu(cuda, spelling):
    check_against_float64(of(spelling), TAKEN[spelling], "bfloat16", tc.compile, tolerance=5e-2)


def test_lengths_that_change_get_a_plan_only_once_it_would_have_paid(library, monkeypatch):
    def built():
        return [
            graph.inputs[0].dim[2] for graph in library.cudnn.built if graph.inputs[0].dim[0] == 1
        ]

    compiled = tc.compile(of(fused_causal)(tc))

    def run(length):
        shapes = [(1, 1, length, D)] * 3
        check_against_float64(
            of(fused_causal), shapes, "float16", lambda fn: compiled, tolerance=1e-2
        )

    for length in (48, 33, 41, 33):
        run(length)
    assert built() == [48, 48]  # the first, whose graph has fixed sizes
    monkeypatch.setattr(AttentionForward, "planning_seconds", 1e-10)
    run(33)  # after which it has lost enough
    run(33)
    assert built() == [48, 48, 33, 33]
