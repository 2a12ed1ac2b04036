"""FlexAttention's variants, for either library, and their definition one score at a time."""

import importlib
import math

import numpy as np
import torch
from support import normal

BATCH, HEADS, LENGTH = 2, 4, 70


def flex_of(xp):
    return importlib.import_module(f"{xp.__name__}.nn.attention.flex_attention")


def causal(b, h, q, kv):
    return q >= kv


def variant(name, xp, length=LENGTH, dtype="float32"):
    """Its `score_mod`, its `mask_mod`, and the captured tensors that are trained."""
    flex = flex_of(xp)
    documents = xp.tensor(np.arange(length) ** 2 // (length * 23 // 2))
    prefixes = xp.tensor([5, length // 2])
    bias = normal(xp, HEADS, length, length, seed=4, dtype=dtype, grad=True)
    by_distance = normal(xp, 2 * length, HEADS, seed=5, dtype=dtype, grad=True)
    slopes = normal(xp, HEADS, seed=6, dtype=dtype, grad=True)

    def chained(s, b, h, q, kv):
        if dtype == "float64":  # for the definition: PyTorch cannot differentiate the other
            return s + bias[h, q, kv] - bias[1, kv, q]
        return s + bias[h][q][kv] - bias[1][kv, q]

    return {
        "plain": (None, None, []),
        "causal": (None, causal, []),
        "causal_scores": (lambda s, b, h, q, kv: xp.where(q >= kv, s, -math.inf), None, []),
        "window": (None, flex.and_masks(causal, lambda b, h, q, kv: q - kv < 9), []),
        "alibi": (lambda s, b, h, q, kv: s + xp.exp2(-(h + 1) * 2.0) * (kv - q), causal, []),
        "soft_cap": (lambda s, b, h, q, kv: 2 * xp.tanh(s / 2), causal, []),
        "prefix": (None, flex.or_masks(lambda b, h, q, kv: kv < prefixes[b], causal), []),
        "documents": (None, lambda b, h, q, kv: (documents[q] == documents[kv]) & (q >= kv), []),
        "blind_rows": (None, lambda b, h, q, kv: (q > kv) & (q % 5 != 0), []),
        "bias": (lambda s, b, h, q, kv: s + bias[h, q, kv], None, [bias]),
        "chained": (chained, causal, [bias]),
        "relative": (
            lambda s, b, h, q, kv: s + by_distance[q - kv + length, h],
            None,
            [by_distance],
        ),
        "slopes": (lambda s, b, h, q, kv: s - slopes[h] * (q - kv).abs() / 9, None, [slopes]),
    }[name]


NAMES = """plain causal causal_scores window alibi soft_cap prefix documents blind_rows bias chained
relative slopes""".split()  # noqa: SIM905


def inputs(xp, dtype="float32", shared_heads=HEADS, length=LENGTH):
    sizes = [(HEADS, 12), (shared_heads, 12), (shared_heads, 20)]
    return [
        normal(xp, BATCH, heads, length, features, seed=n, dtype=dtype, grad=True)
        for n, (heads, features) in enumerate(sizes)
    ]


def definition(query, key, value, score_mod=None, mask_mod=None, allowed=None):
    """The result and the log-sum-exp, with PyTorch's `vmap` over each dimension of the scores."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(query.shape[-1])

    def one(score, *place):
        score = score_mod(score, *place) if score_mod else score
        return torch.where(mask_mod(*place), score, -math.inf) if mask_mod else score

    for dim in (3, 2, 1, 0):
        one = torch.vmap(one, (0, *[0 if d == dim else None for d in range(4)]))
    with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
        scores = one(scores, *map(torch.arange, scores.shape))
    scores = scores if allowed is None else scores.masked_fill(~allowed, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return scores.softmax(-1).masked_fill(blind, 0) @ value, lse


def with_gradients(xp, results, trained):
    results = results if isinstance(results, tuple) else (results,)
    seeds = [normal(xp, *y.shape, seed=9).to(y.dtype) for y in results]
    return [x.detach().double() for x in (*results, *xp.autograd.grad(results, trained, seeds))]


def expected(name, lse=False, **sizes):
    score_mod, mask_mod, captured = variant(name, torch, sizes.get("length", LENGTH), "float64")
    args = inputs(torch, "float64", **sizes)
    results = definition(*args, score_mod, mask_mod)
    return with_gradients(torch, results if lse else results[0], args + captured)


def block_tables(xp):
    """For blocks of 16 by 32: the arguments of `from_kv_blocks`, and the scores that they allow."""
    rng = np.random.default_rng(0)
    kinds = rng.integers(3, size=(1, HEADS, 5, 3))  # absent, partial, full
    kinds[0, 0, 1] = 0
    tables = []
    for kind in (1, 2):
        tables += [(kinds == kind).sum(-1), np.argsort(kinds != kind, kind="stable")]
    allowed = (kinds > 0).repeat(16, 2).repeat(32, 3)[..., :LENGTH, :LENGTH]
    return [xp.tensor(x.astype(np.int32)) for x in tables], torch.tensor(allowed)
