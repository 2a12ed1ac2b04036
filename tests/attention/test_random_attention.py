"""Random changes to the scores, softmaxes and uses of the weights, against eager in float64."""

import math
import random

import pytest
from attention_spellings import distance
from support import assert_same, normal, sampled

import tcompile as tc


def build(seed):
    """A function, and its inputs' shapes. It draws the same choices on every call."""
    choose = random.Random(seed)
    batch = choose.choice([(), (1,), (3,), (2, 3), (2, 1, 2)])
    rows, columns = choose.choice([16, 33, 70, 130]), choose.choice([32, 47, 129, 160])
    depth, width = choose.choice([1, 5, 16]), choose.choice([1, 7, 40])
    full = (*batch, rows, columns)
    shared = tuple(choose.choice([1, size]) for size in batch)
    biases = [tuple(choose.choice([1, size]) for size in full) for _ in range(2)]
    shapes = [(*batch, rows, depth), (*shared, columns, depth), (*shared, columns, width), *biases]

    def fn(q, k, v, bias, other):
        choose, gap = random.Random(seed), distance(tc, q, k)
        masks = [gap < -3, (gap + 9).abs() > 100, gap % 3 == 1, gap[:1] < -40, gap > 200]
        lowest = choose.choice([-math.inf, -1e9, -1e4])
        changes = [
            lambda s: s * 0.3,
            lambda s: -s / 3,
            lambda s: s + bias,
            lambda s: s + bias.detach() * 2,
            lambda s: s + q.sin() @ k.cos().mT,
            lambda s: s.tanh() * 4,
            lambda s: s.clamp(max=2),
            lambda s: (s.mT + 1).mT,
            lambda s: (s.reshape(-1, columns) * 1.5).view(full),
            lambda s: s - s.mean(-1, keepdim=True),
        ]
        scores = q @ k.mT if choose.random() < 0.7 else (k @ q.mT).mT
        for change in choose.sample(changes, choose.randrange(4)):
            scores = change(scores)
        for mask in choose.sample(masks, choose.randrange(3)):
            mask = mask & (gap[:1] != 0)  # no row is blind
            is_added = choose.random() < 0.5
            scores = (
                scores + tc.where(mask, lowest, 0.0)
                if is_added
                else scores.masked_fill(mask, lowest)
            )
        softmaxes = [
            lambda s: s.softmax(-1),
            lambda s: s.log_softmax(-1).exp(),
            lambda s: (e := (s - s.amax(-1, keepdim=True)).exp()) / (e.sum(-1, keepdim=True) + 1),
            lambda s: (s - s.detach().amax(-1, keepdim=True)).exp(),
        ]
        weights = choose.choice(softmaxes)(scores)
        weights = choose.choice([lambda w: w, lambda w: w * other, lambda w: w * w])(weights)
        extras = [
            lambda: weights,
            lambda: weights.sum(-2),
            lambda: weights.amax(-1),
            lambda: weights.square().mean(),
            lambda: weights.mT @ q,
            lambda: weights[..., ::2],
            lambda: weights @ (weights.mT @ q),
            lambda: scores.logsumexp(-1),
        ]
        return weights @ v, *(extra() for extra in choose.sample(extras, choose.randrange(3)))

    return fn, shapes


def step(fn, shapes, dtype):
    args = [normal(tc, *s, seed=n).to(dtype).requires_grad_() for n, s in enumerate(shapes)]
    outputs = fn(*args)
    cotangents = [normal(tc, *x.shape, seed=9).to(x.dtype) for x in outputs]
    grads = tc.autograd.grad(outputs, args, cotangents, allow_unused=True)
    return [x if x is None else x.detach().double() for x in (*outputs, *grads)]


def check(seed, **options):
    fn, shapes = build(seed)
    got = step(tc.compile(fn, **options), shapes, tc.float32)
    assert_same(got, step(fn, shapes, tc.float64), 2e-4, floor=1.0)


@pytest.mark.parametrize("seed", sampled(range(300), every=121))
def test_in_c(seed):
    check(seed, backend="c", dynamic=seed % 4 == 2 or None)


@pytest.mark.parametrize("seed", sampled(range(330, 430), every=101))
def test_in_triton(seed):
    check(seed, backend="triton", dynamic=seed % 4 == 2 or None)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("seed", "backend"), [(184, "c"), (294, "c"), (356, "triton")])
def test_a_returned_maximum_is_found_again_among_scores_that_differ_by_a_bit(seed, backend):
    check(seed, backend=backend)
