"""A loss goes through its logits in chunks, however it is spelled, and equals PyTorch's in float64."""

import numpy as np
import pytest
import torch
from footprint import peak_of, report, step
from support import assert_same, normal, sampled
from tiny_losses import chunk_tiny_losses

import tcompile as tc
from tcompile.report import dry

WIDTH, VOCAB = 5, 83


@pytest.fixture
def notes(monkeypatch):
    """Lets tiny logits be chunked, in three. Gives the obstacle of each note; None if it fired."""
    return chunk_tiny_losses(monkeypatch, 64)


def flat(xp, h, w, b, y):
    return xp.nn.functional.cross_entropy((h @ w.T).flatten(0, 1), y.flatten())


def weighted(xp, h, w, b, y):
    logits = xp.nn.functional.linear(h, w, b).view(-1, len(w))
    return xp.nn.functional.cross_entropy(logits, y.view(-1), b.detach().exp(), label_smoothing=0.1)


def shifted(xp, h, w, b, y):
    logits = xp.nn.functional.linear(h, w, b)[:, :-1].contiguous()
    return xp.nn.functional.cross_entropy(logits.view(-1, len(w)), y[:, 1:].reshape(-1))


def z_loss(xp, h, w, b, y):
    logits = h @ w.T
    entropy = xp.nn.functional.cross_entropy(logits.transpose(1, 2), y)
    return entropy + 0.1 * logits.logsumexp(-1).square().mean()


def soft_capped(xp, h, w, b, y):
    logits = 3 * xp.tanh(xp.einsum("bsd,vd->bsv", h, w) / 3)[..., :-3]
    return xp.nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")


def by_hand(xp, h, w, b, y):
    logits = h @ w.T + b
    picked = logits.gather(-1, y.clamp(min=0)[..., None])[..., 0]
    return ((logits.logsumexp(-1) - picked) * (y >= 0)).sum() / (y >= 0).sum()


def indexed(xp, h, w, b, y):
    log_p = (h.flatten(0, 1) @ w.T).log_softmax(-1)
    return -log_p[xp.arange(len(log_p)), y.flatten().clamp(min=0)].mean()


def distilled(xp, h, w, b, y):
    with xp.no_grad():
        teacher = (h.flip(0).sin() @ w.cos().T / 2).softmax(-1)
    student = (h @ w.T / 2).log_softmax(-1)
    return xp.nn.functional.kl_div(student, teacher, reduction="batchmean") * 4


def contrastive(xp, h, w, b, y):
    images = xp.nn.functional.normalize(h.flatten(0, 1))
    logits = b[0].exp() * (images @ w[: len(images)].T)
    labels, entropy = xp.arange(len(images)), xp.nn.functional.cross_entropy
    return (entropy(logits, labels) + entropy(logits.T, labels)) / 2


def diagonal(xp, h, w, b, y):
    logits = h.flatten(0, 1) @ w[: y.numel()].T
    return (logits.logsumexp(1) - logits.diagonal()).mean() + logits.T.diagonal().square().mean()


def matched_logits(xp, h, w, b, y):
    student, teacher = h @ w.T, (h.cos() @ w.sin().T).detach()
    entropy = xp.nn.functional.cross_entropy(student.flatten(0, 1), y.flatten())
    return entropy + xp.nn.functional.mse_loss(student, teacher)


def against_a_queue(xp, h, w, b, y):
    queries = h.flatten(0, 1)
    logits = xp.cat([(queries * b[: w.shape[1]]).sum(1, keepdim=True), queries @ w.T], 1)
    return xp.nn.functional.cross_entropy(logits / 2, y.flatten() * 0)


def each_token(xp, h, w, b, y):
    logits = xp.nn.functional.linear(h, w, b).flatten(0, 1)
    return xp.nn.functional.cross_entropy(logits, y.flatten(), reduction="none")


def preferences(xp, h, w, b, y):
    log_p = (h @ w.T)[:, :-1].log_softmax(-1).gather(2, y[:, 1:, None].clamp(min=0)).sum((1, 2))
    return -xp.nn.functional.logsigmoid(log_p[0] - log_p[-1])


def with_accuracy(xp, h, w, b, y):
    logits = (w @ h.flatten(0, 1).T).T
    return xp.nn.functional.cross_entropy(logits, y.flatten()), (
        logits.argmax(1) == y.flatten()
    ).sum()


def sigmoids(xp, h, w, b, y):
    targets = (xp.arange(len(w)) == y[..., None]).to(h.dtype)
    return xp.nn.functional.binary_cross_entropy_with_logits(h @ w.T + b, targets)


def two_offsets(xp, h, w, b, y):
    logits, entropy = (h @ w.T + b).transpose(1, 2), xp.nn.functional.cross_entropy
    return entropy(logits[..., :-1], y[:, 1:]) + entropy(logits[..., :-2], y[:, 2:])


SPELLINGS = [
    *(shifted, weighted, z_loss, flat, contrastive, soft_capped, distilled, by_hand),
    *(each_token, indexed, preferences, with_accuracy, sigmoids, two_offsets),
    *(matched_logits, diagonal, against_a_queue),
]


def operands(xp, batch=2, length=11, dtype=None):
    dtype = dtype or ("float64" if xp is torch else "float32")
    shapes = (batch, length, WIDTH), (VOCAB, WIDTH), (VOCAB,)
    labels = np.random.default_rng(0).integers(VOCAB - 3, size=(batch, length))
    labels[0, 2] = labels[-1, -1] = -100
    return *(normal(xp, *shape, dtype=dtype, grad=True) for shape in shapes), xp.tensor(labels)


def outcome(xp, function, args):
    """The results, and the gradients for a tangent that is not 1."""
    results = function(xp, *args)
    results = results if isinstance(results, tuple) else (results,)
    tangent = normal(xp, *results[0].shape, dtype="float64").to(results[0].dtype)
    grads = xp.autograd.grad(results[0], args[:3], tangent, allow_unused=True)
    return [None if x is None else x.detach().double() for x in (*results, *grads)]


def check(compiled, spelling, **sizes):
    expected = outcome(torch, spelling, operands(torch, **sizes))
    assert_same(outcome(tc, compiled, operands(tc, **sizes)), expected, 2e-5)


def name(function):
    return function.__name__


@pytest.mark.one_in(3)
@pytest.mark.parametrize("spelling", SPELLINGS, ids=name)
def test_in_c(spelling, notes):
    check(tc.compile(spelling, fullgraph=True), spelling)
    assert set(notes) == {None}


@pytest.mark.parametrize("spelling", sampled(SPELLINGS, 8, name))
def test_in_triton(spelling, notes):
    check(tc.compile(spelling, fullgraph=True, backend="triton"), spelling)
    assert set(notes) == {None}


@pytest.mark.parametrize("spelling", sampled(SPELLINGS, 7, name))
@pytest.mark.parametrize("backend", sampled(["c", "triton"], 2))
def test_symbolic_sizes(spelling, backend, notes):
    compiled = tc.compile(spelling, dynamic=True, backend=backend)
    for batch, length in (2, 11), (3, 9), (4, 7):
        check(compiled, spelling, batch=batch, length=length)
    assert set(notes) == {None}


def test_one_sequence_is_split_along_its_shift(notes):
    check(tc.compile(shifted), shifted, batch=1, length=23)
    assert notes == [None]


@pytest.mark.parametrize("spelling", sampled([shifted, contrastive, distilled], 3, name))
def test_a_whole_step(spelling, notes):
    def train(xp, *args):
        loss = spelling(xp, *args)
        return loss, *xp.autograd.grad(loss, args[:2])

    found = tc.compile(train, fullgraph=True)(tc, *operands(tc))
    assert_same([x.double() for x in found], train(torch, *operands(torch)), 2e-5)
    assert notes == [None]


def test_other_backwards_of_one_forward(notes):
    def gradients(xp, function):
        h, w, *_ = args = operands(xp)
        loss = function(xp, *args)
        (first,) = xp.autograd.grad(loss * 3, w, retain_graph=True)
        (second,) = xp.autograd.grad(loss, h, create_graph=True)
        return [x.double() for x in (first, *xp.autograd.grad(second.square().sum(), [h, w]))]

    assert_same(gradients(tc, tc.compile(flat)), gradients(torch, flat), 2e-5)
    assert notes[0] is None


def test_a_backward_that_is_not_linear_gets_the_real_gradient(notes):
    class Clipped(tc.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-0.01, 0.01)

    def clipped(xp, h, w, b, y):
        return tc.nn.functional.cross_entropy(Clipped.apply(h @ w.T).flatten(0, 1), y.flatten())

    args = operands(tc)
    assert_same(outcome(tc, tc.compile(clipped), args), outcome(tc, clipped, args), 2e-5)
    assert notes == [None, None]


@pytest.mark.parametrize("dtype", sampled(["float16", "bfloat16"], 2))
def test_half_types_with_a_scaled_loss(dtype, notes):
    def tiny(h, w, b, y):
        logits = (h @ w.T).float().flatten(0, 1)
        return tc.nn.functional.cross_entropy(logits, y.flatten()) * 2.0**-24

    args = operands(tc, dtype=dtype)
    found, expected = (
        tc.autograd.grad(f(*args) * 2.0**24, args[:2]) for f in (tc.compile(tiny), tiny)
    )
    assert_same(found, expected)
    assert set(notes) == {None}


def weighted_by_a_mask(xp, h, w, b, y):
    return (each_token(xp, h, w, b, y.clamp(min=0)) * (y >= 0).flatten()).sum()


@pytest.mark.parametrize("spelling", [flat, soft_capped, by_hand, weighted_by_a_mask], ids=name)
def test_a_gradient_that_is_not_finite(spelling, notes):
    """It stops at an ignored label, and spreads through a weight of zero."""

    def gradients(xp, function, tangent, ignored):
        *args, labels = operands(xp)
        labels[ignored] = -100
        loss = function(xp, *args, labels)
        found = xp.autograd.grad(loss, args[:2], xp.full_like(loss, tangent))
        return [(x == 0, x.isfinite()) for x in found]

    compiled = tc.compile(spelling)
    for case in [(np.inf, 0), (np.nan, 0), (np.inf, ...)]:
        assert_same(gradients(tc, compiled, *case), gradients(torch, spelling, *case))
    assert set(notes) == {None}


def test_a_bad_label_is_still_an_error(notes):
    *args, labels = operands(tc)
    with pytest.raises(IndexError):
        tc.compile(flat)(tc, *args, labels + VOCAB * (labels > 0))


def head(h, w, y):
    return tc.nn.functional.cross_entropy(h @ w.T, y)


def on_meta(rows, width, vocab):
    h, w = (tc.empty(n, width, device="meta", requires_grad=True) for n in (rows, vocab))
    return h, w, tc.empty(rows, dtype=tc.int64, device="meta")


def test_no_matmul_is_added_and_the_logits_are_never_whole():
    graph = report(head, *on_meta(2048, 64, 32000))
    flops = sum(k["flops"] for k in graph["forward"] + graph["backward"] if "matmul" in k["name"])
    assert flops == pytest.approx(3 * 2 * 2048 * 64 * 32000, rel=0.01)
    assert graph["peak_bytes"] < 2048 * 32000 * 4 / 4


def planned_peak(region):
    """The most that a call and its backward have in use at once, without inputs and arrivals."""
    variant, _ = dry.backward_of(region)
    sizes = [node.nbytes for node in region.graph.outputs]
    saved = {
        slot: sizes[region.saved[place].place]
        for slot, place in enumerate(variant.uses)
        if region.is_private(place)
    }
    backward = sum(sizes[: len(region.storages)]) + variant.region.plan.peak_bytes({}, saved)
    return max(region.plan.peak_bytes({}), backward)


@pytest.mark.parametrize("spelling", sampled(SPELLINGS, 5, name))
@pytest.mark.parametrize(("target", "length"), [("c", 301), ("triton", 3001)])
def test_no_spelling_has_its_logits_whole(spelling, target, length):
    """Planned for a target, and neither built nor run."""
    length *= 1 + 9 * (spelling in (contrastive, diagonal) and target == "c")
    h, w, b = (tc.empty(s, requires_grad=True) for s in [(2, length, 8), (20011, 8), (20011,)])
    run = dry.DryRun(spelling)
    run.call((tc, h, w, b, tc.zeros(2, length, dtype=tc.int64)))
    (part,) = run.parts
    region = dry.Options("cpu" if target == "c" else "sm_90").compile(part).region
    columns = 2 * length if spelling in (contrastive, diagonal) else len(w)
    assert planned_peak(region) < 0.7 * 2 * length * columns * 4


def test_the_real_peak():
    h, w = normal(tc, 1000, 8, grad=True), normal(tc, 8501, 8, grad=True)
    assert peak_of(step, tc.compile(head), h, w, tc.arange(1000)) < 1000 * 8501 * 4 / 3


@pytest.mark.parametrize(
    ("function", "rows", "reason"),
    [
        (head, 100, "not worth chunks"),
        (lambda h, w, y: (h @ w.T).log_softmax(1), 2048, "are a result"),
        (lambda h, w, y: (h @ w.T).softmax(1).cumsum(1).mean(), 2048, "scan needs the logits"),
        (lambda h, w, y: (h @ w.T).logsumexp(1), 160, "more than one number"),
    ],
)
def test_a_near_miss_is_explained(function, rows, reason):
    assert reason in " ".join(
        str(tc.explain(function, *on_meta(rows, 64, 32000), target="cpu")).split()
    )
