"""`flex_attention`, natively and under `torch.compile`, against its definition in float64."""

import warnings

import pytest
import torch
from flex_variants import (
    BATCH,
    HEADS,
    LENGTH,
    NAMES,
    block_tables,
    causal,
    definition,
    expected,
    flex_of,
    inputs,
    variant,
    with_gradients,
)
from support import assert_same, counted, normal, sampled

import tcompile as tc
from tcompile.nn.attention import flex_attention as flex
from tcompile.torch_backend import backend


def attention(xp, name, length=LENGTH, **options):
    """A function of the query, key and value, and the tensors that it trains besides."""
    score_mod, mask_mod, captured = variant(name, xp, length)
    own = flex_of(xp)
    mask = mask_mod and own.create_block_mask(mask_mod, BATCH, None, length, length, "cpu", 32)
    return lambda *args: own.flex_attention(*args, score_mod, mask, **options), captured


def ours(function, target):
    return tc.compile(function, fullgraph=True, backend=target) if target else function


@pytest.fixture
def dynamo(monkeypatch):
    """Compiles with our back end. PyTorch itself has no backward for this on the CPU."""
    monkeypatch.setattr(flex_of(torch), "_validate_device", lambda *tensors: None)
    with counted() as rise, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "return_lse")
        yield lambda f, target="c", **more: torch.compile(
            f, backend=backend, fullgraph=True, options={"backend": target}, **more
        )
    torch.compiler.reset()
    assert (rise["fallbacks"], rise["graph_breaks"]) == (0, 0) and rise["graphs_compiled"]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("target", [None, "c"])
@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(name, target):
    (function, captured), args = attention(tc, name), inputs(tc)
    got = with_gradients(tc, ours(function, target)(*args), args + captured)
    assert_same(got, expected(name), 2e-5)


@pytest.mark.parametrize("name", sampled(NAMES[5:] + NAMES[:5], every=13))
def test_in_triton(name):
    (function, captured), args = attention(tc, name), inputs(tc)
    got = with_gradients(tc, ours(function, "triton")(*args), args + captured)
    assert_same(got, expected(name), 2e-5)


@pytest.mark.parametrize("target", [None, "c"])
@pytest.mark.parametrize("name", ["alibi", "blind_rows"])
def test_grouped_heads_and_the_log_sum_exp(name, target):
    function, _ = attention(tc, name, enable_gqa=True, return_lse=True)
    args = inputs(tc, shared_heads=2)
    got = with_gradients(tc, ours(function, target)(*args), args)
    assert_same(got, expected(name, lse=True, shared_heads=2), 2e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_fused(name):
    function, _ = attention(tc, name, length=256)
    (graph,) = tc.explain(function, *inputs(tc, length=256), target="cpu").to_dict()["graphs"]
    fired = {x["half"] for x in graph["rewrites"] if x["fired"] and "attention" in x["name"]}
    assert fired == {"forward", "backward"}, graph["rewrites"]
    assert graph["saved_bytes"] < 4 * BATCH * HEADS * 256 * 256 // 2


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dtypes_and_strides_are_pytorchs(dtype):
    def run(xp):
        args = [normal(xp, 2, 9, 3, 8, seed=n, dtype=dtype).transpose(1, 2) for n in range(3)]
        request = flex_of(xp).AuxRequest(lse=True)
        out, aux = flex_of(xp).flex_attention(*args, scale=0.3, return_aux=request)
        with xp.autocast("cpu", dtype=xp.float16):
            lowered = flex_of(xp).flex_attention(*args)
        return out, out.stride(), aux.lse, aux.max_scores, lowered

    with warnings.catch_warnings(action="ignore"):  # that PyTorch's is not compiled
        assert_same(run(tc), run(torch))


def test_the_largest_scores():
    query, key, value = inputs(tc)
    _, aux = flex.flex_attention(query, key, value, return_aux=flex.AuxRequest(max_scores=True))
    query, key, _ = inputs(torch)
    assert_same(aux.max_scores, (query @ key.mT / 12**0.5).amax(-1))
    assert aux.lse is None and not aux.max_scores.requires_grad


def from_tables(xp, mask_mod):
    tables, allowed = block_tables(xp)
    own, args = flex_of(xp), inputs(torch, "float64")
    mask = own.BlockMask.from_kv_blocks(*tables, (16, 32), mask_mod, (LENGTH, LENGTH))
    wanted = with_gradients(torch, definition(*args, None, mask_mod, allowed)[0], args)
    return lambda *args: own.flex_attention(*args, block_mask=mask), wanted


@pytest.mark.one_in(2)
@pytest.mark.parametrize("target", [None, "c"])
@pytest.mark.parametrize("mask_mod", [None, causal])
def test_tables_of_blocks_are_obeyed(mask_mod, target):
    (function, wanted), args = from_tables(tc, mask_mod), inputs(tc)
    assert_same(with_gradients(tc, ours(function, target)(*args), args), wanted, 2e-5)


@pytest.mark.parametrize("separate", [True, False])
def test_a_masks_tables_are_pytorchs(separate):
    def facts(xp):
        own, mask_mod = flex_of(xp), variant("prefix", xp)[1]
        mask = own.create_block_mask(mask_mod, 2, None, 70, 50, "cpu", (16, 8), False, separate)
        sides = [f"{kind}{side}" for kind in ("", "full_") for side in ("kv", "q")]
        tables = [getattr(mask, f"{x}_{part}") for x in sides for part in ("num_blocks", "indices")]
        dense = own.create_mask(mask_mod, 2, 3, 7, 9, "cpu")
        of_scores = own.create_mask(variant("causal_scores", xp)[0], None, 2, 4, 5, "cpu")
        part = mask[1, :, -1]
        return (
            tables,
            mask.shape,
            mask.sparsity(),
            mask.to_dense(),
            dense,
            of_scores,
            part.kv_indices,
        )

    assert_same(facts(tc), facts(torch))


def test_a_compiled_call_skips_its_python_and_follows_its_mask():
    def window(width, documents):
        return lambda b, h, q, kv: (abs(q - kv) < width) & (documents[q] == documents[kv])

    def made_inside(query, key, value, documents):
        mask = flex.create_block_mask(window(7, documents), None, None, LENGTH, LENGTH)
        return flex.flex_attention(query, key, value, block_mask=mask)

    given, inside = (ours(f, "numpy") for f in (flex.flex_attention, made_inside))
    args, their_args = inputs(tc), inputs(torch)
    for width, size in [(7, 10), (7, 10), (7, 20), (3, 20)]:
        documents = tc.arange(LENGTH) // size
        mask = flex.create_block_mask(window(width, documents), None, None, LENGTH, LENGTH)
        wanted, _ = definition(*their_args, None, window(width, torch.arange(LENGTH) // size))
        assert_same(given(*args, block_mask=mask), wanted)
        if width == 7:
            assert_same(inside(*args, documents), wanted)
    for function, last in [(made_inside, [documents]), (flex.flex_attention, [None, mask])]:
        assert tc.explain(function, *args, *last, target="cpu").to_dict()["replayed"] is None


def test_lengths_may_change():
    def function(query, key, value):
        mask = flex.create_block_mask(causal, None, None, query.shape[2], key.shape[2])
        return flex.flex_attention(query, key, value, variant("soft_cap", tc)[0], mask)

    compiled = tc.compile(function, dynamic=True, backend="numpy")
    for length in (40, 57, 90):
        args = inputs(tc, length=length)
        got = with_gradients(tc, compiled(*args), args)
        assert_same(got, expected("soft_cap", length=length), 2e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, t, h, q, kv: t[:, q][h][kv],
        lambda xp, t, h, q, kv: t[..., kv][h, q],
        lambda xp, t, h, q, kv: t[h, 1:, kv][0],
        lambda xp, t, h, q, kv: (t[h, q] * t[0, kv] + t[1, 2] * q)[kv],
        lambda xp, t, h, q, kv: t.permute(1, 2, 0)[kv, q, h] + t[0, q, q] + t[1, h, kv],
        lambda xp, t, h, q, kv: t[h, q, kv].mul_(2) + t[h, q, kv],
        lambda xp, t, h, q, kv: t[h][-1][q - kv],
        lambda xp, t, h, q, kv: xp.max(t[h, q, kv], t[h, kv, q]).clamp(min=0),
        lambda xp, t, h, q, kv: t[h, q, kv].bfloat16() * xp.tensor(1.001),
        lambda xp, t, h, q, kv: xp.nn.functional.softplus(t[h, q, kv]),
    ],
)
def test_a_mod_means_what_it_does_for_one_score(use):
    def run(xp, function):
        table = normal(xp, HEADS, 6, 6)
        args = inputs(xp, length=6)
        return function(*args, lambda s, b, h, q, kv: s + use(xp, table, h, q, kv))

    assert_same(run(tc, flex.flex_attention), run(torch, definition)[0])


@pytest.mark.parametrize(
    ("score_mod", "error", "words"),
    [
        (lambda s, b, h, q, kv: s + tc.ones(6, 3)[q].sum(), NotImplementedError, "call sum"),
        (lambda s, b, h, q, kv: s.softmax(0), NotImplementedError, "call softmax"),
        (lambda s, b, h, q, kv: tc.ones(6, 6)[q] @ tc.ones(6), NotImplementedError, "call matmul"),
        (lambda s, b, h, q, kv: s + tc.ones(6), ValueError, r"one value.*\[6\]"),
        (lambda s, b, h, q, kv: s + tc.ones(6)[q, kv], IndexError, "too many"),
        (lambda s, b, h, q, kv: s + tc.ones(5)[q], IndexError, "5"),
        (lambda s, b, h, q, kv: s if q > kv else -s, RuntimeError, "ambiguous"),
        (lambda s, b, h, q, kv: s + q.add_(1), NotImplementedError, "in place"),
        (lambda s, b, h, q, kv: 1.0, TypeError, "must return a tensor"),
    ],
)
def test_what_a_mod_cannot_do_is_refused(score_mod, error, words):
    with pytest.raises(error, match=words):
        flex.flex_attention(*inputs(tc, length=6), score_mod)
    assert tc.ones(2, 3).sum().item() == 6


def test_bad_arguments():
    args = inputs(tc, shared_heads=2)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex.flex_attention(*args)
    with pytest.raises(ValueError, match="lengths"):
        flex.flex_attention(*inputs(tc), None, flex.create_block_mask(causal, 1, 1, 64, 64))
    with pytest.raises(AssertionError, match="4 arguments"):
        flex.create_block_mask(lambda s, b, h, q, kv: s, 1, 1, 8, 8)
    mask = flex.create_block_mask(causal, 1, 1, LENGTH, LENGTH)
    with pytest.raises(RuntimeError, match="sliced"):
        flex.flex_attention(*inputs(tc), None, mask[0])


@pytest.mark.parametrize("name", sampled(NAMES, every=9))
def test_under_pytorch(name, dynamo):
    (function, captured), args = attention(torch, name), inputs(torch)
    got = with_gradients(torch, dynamo(function)(*args), args + captured)
    assert_same(got, expected(name), 2e-5)


def test_under_pytorch_with_grouped_heads_and_changing_lengths(dynamo):
    score_mod, own = variant("alibi", torch)[0], flex_of(torch)
    compiled = dynamo(own.flex_attention, "numpy", dynamic=True)
    for length in (40, 75):
        args = inputs(torch, shared_heads=2, length=length)
        mask = own.create_block_mask(causal, None, None, length, length, "cpu", 16)
        results = compiled(*args, score_mod, mask, enable_gqa=True, return_lse=True)
        wanted = expected("alibi", lse=True, shared_heads=2, length=length)
        assert_same(with_gradients(torch, results, args), wanted, 2e-5)


def test_under_pytorch_tables_of_blocks_are_obeyed(dynamo):
    (function, wanted), args = from_tables(torch, causal), inputs(torch)
    assert_same(with_gradients(torch, dynamo(function)(*args), args), wanted, 2e-5)
