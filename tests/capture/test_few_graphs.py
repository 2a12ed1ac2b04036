"""Sizes and numbers that keep changing cost five graphs at most, and memory levels off."""

import gc
import itertools
import math
import random

import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile as tc
from tcompile.aot import recording
from tcompile.capture import differentiate, effects, functions
from tcompile.ir import sym

MOST = 5
LIMITS = [
    "capture.programs.REMEMBERED_ROWS",
    "capture.compile.MAX_SIGNATURES",
    "core.dispatch.REMEMBERED",
    "torch_backend.segment.REMEMBERED_ROWS",
]
SHARED_CACHES = [effects._effects, effects._for_floats, functions._traces, differentiate._probes]
LRU_CACHES = [recording._layout, sym._code]


def images(count):
    rng = random.Random(0)
    return [
        ((rng.randint(2, 3), 3, rng.randint(32, 95), rng.randint(32, 95)),) for _ in range(count)
    ]


def sentences(count):
    rng = random.Random(1)
    return [((rng.randint(1, 5), rng.randint(1, 12), 4),) for _ in range(count)]


def numbers(rows):
    return lambda count: [((3, 40), *row) for row in itertools.islice(rows(), count)]


def head(xp, F, x, w):
    y = F.max_pool2d(F.conv2d(x, w, stride=2, padding=1), 2, ceil_mode=True)
    return F.interpolate(y, x.shape[2:], mode="bilinear") + F.adaptive_avg_pool2d(x, (3, 2)).mean()


def stem(xp, F, x, w):
    x = F.max_pool2d(F.conv2d(x, w, stride=2, padding=1).tanh(), 3, 2, 1)
    x = F.conv2d(x, w, stride=2, padding=1) + F.conv2d(x, w[..., :1, :1], stride=2)
    return F.batch_norm(x, None, None, training=True).tanh().mean((2, 3))


def pools(xp, F, x, w):
    y = F.avg_pool2d(F.avg_pool2d(x, 3, 2, 1, True, False), 2)
    return F.adaptive_max_pool2d(y, 4).sum() + F.adaptive_avg_pool2d(x, 7) * x[..., ::2, ::3].mean()


def resized(xp, F, x, w):
    smooth = F.interpolate(x, 48, mode="bilinear") + F.interpolate(x, 48, mode="area")
    return smooth * F.interpolate(x, 48, mode="bicubic", antialias=True)


def padded_unet(xp, F, x, w):
    height, width = x.shape[2:]
    x = F.pad(x, (0, -width % 4, 0, -height % 4), "reflect")
    y = F.conv_transpose2d(F.max_pool2d(F.conv2d(x, w, stride=2), 2), w, stride=4)
    rows, columns = x.shape[2] - y.shape[2], x.shape[3] - y.shape[3]
    y = F.pad(y, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    return (x * y)[..., :height, :width].tanh()


def patches(xp, F, x, w):
    x = F.pad(x, (0, -x.shape[3] % 8, -x.shape[2] % 8, 0), value=1.0)
    return F.unfold(x, 8, stride=8).softmax(1) + F.unfold(x[..., 1:], 3, stride=2).mean()


def attention(xp, F, x, w):
    batch, length, width = x.shape
    heads = x.view(batch, length, 2, 2).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return y.transpose(1, 2).reshape(batch * length, width) / length + xp.arange(width) * batch


def mixed(xp, F, x, w, a, b, c, d):
    return (x * a + b).tanh().clamp(max=c).add(x, alpha=d) + F.leaky_relu(x, c) * (a - d)


def annealed(xp, F, x, w, step, mix, power):
    return x.lerp(x.sin(), mix) * (1 - 0.9 ** (step + 1)) + (x.abs() + 1) ** power / (step + 1)


def cut(xp, F, x, w, shift, ahead, behind):
    return F.pad(x.roll(shift, 1), (ahead, behind)).tril(shift).sum(1) * shift


def random_numbers():
    rng = random.Random(2)
    while True:
        yield (
            rng.randint(-3, 3),
            rng.choice([0.0, 1, rng.random()]),
            rng.random(),
            rng.randint(0, 9),
        )


def schedules():
    for n in itertools.count():
        yield n, min(1, n / 10), max(0, 1 - n / 20), 0.5 ** (n // 5)


PROGRAMS = {
    "head": (head, images),
    "stem": (stem, images),
    "pools": (pools, images),
    "resized": (resized, images),
    "padded unet": (padded_unet, images),
    "patches": (patches, images),
    "attention": (attention, sentences),
    "random numbers": (mixed, numbers(random_numbers)),
    "schedules": (mixed, numbers(schedules)),
    "ints or floats": (mixed, numbers(lambda: itertools.product([0.5, 2], repeat=4))),
    "one after another": (mixed, numbers(lambda: itertools.product([0.5, 1.5], repeat=4))),
    "small ints": (mixed, numbers(lambda: itertools.product([0, 1, 2], repeat=4))),
    "annealed": (annealed, numbers(lambda: ((n, math.sin(n) ** 2, n % 5) for n in range(999)))),
    "cut": (cut, numbers(lambda: ((n % 7 - 3, n % 3, n % 4) for n in range(999)))),
}


def outcome(xp, function, shape, *given):
    x, w = normal(xp, *shape, dtype="float64", grad=True), normal(xp, 3, 3, 3, 3, dtype="float64")
    y = function(x, w.requires_grad_(), *given)
    grads = xp.autograd.grad(y, (x, w), y.detach().cos(), allow_unused=True)
    return y, y.stride(), grads


def graphs_for(name, count, xp, compile):
    """Forward graphs and backward graphs. Every result is compared with eager PyTorch's."""
    program, cases = PROGRAMS[name]
    compiled = compile(lambda *args: program(xp, xp.nn.functional, *args))
    theirs = lambda *args: program(torch, torch.nn.functional, *args)  # noqa: E731
    with counted() as rise:
        for case in cases(count):
            assert_same(
                outcome(xp, compiled, *case), outcome(torch, theirs, *case), 1e-9, floor=1.0
            )
    assert rise["fallbacks"] == 0
    return rise["graphs_compiled"]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_few_graphs(name):
    count = 12 if PROGRAMS[name][1] is images else 40
    assert graphs_for(name, count, tc, lambda f: tc.compile(f, backend="numpy")) <= 2 * MOST


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_few_graphs_in_c(name):
    assert graphs_for(name, 60, tc, lambda f: tc.compile(f, backend="c")) <= 2 * MOST


@pytest.mark.parametrize(
    "name", sampled(["schedules", "head", "random numbers", "patches", "attention"], 9)
)
def test_few_graphs_under_pytorch(name):
    options = {"backend": "tcompile", "options": {"backend": "numpy"}}
    torch.compiler.reset()
    assert graphs_for(name, 30, torch, lambda f: torch.compile(f, **options)) <= 2 * MOST


def test_zeros_keep_their_signs():
    compiled, x = (
        tc.compile(lambda x, a, b: (1 / (x * a), 1 / (x * b)), backend="numpy"),
        tc.ones(1),
    )
    for pair in itertools.product([-0.0, 0.0, 0, 2.0], repeat=2):
        expected = [1 / n if n else math.copysign(math.inf, n) for n in pair]
        assert [y.item() for y in compiled(x, *pair)] == expected


def test_an_int_stands_for_a_float_only_where_it_means_the_same():
    def function(x, whole, n):
        return x * n, whole * n, tc.full((2,), n), tc.where(whole > 1, n, 0), x.new_full((2,), n)

    compiled, x, whole = tc.compile(function, backend="numpy"), tc.ones(3).double(), tc.arange(3)
    for n in (0.5, 2, 1, 0.0, -3, 1.0, 0, 2**53 + 1, 2.5, -0.0, math.inf, 7):
        got, expected = compiled(x, whole, n), function(x, whole, n)
        assert [(y.dtype, y.numpy().tobytes()) for y in got] == [
            (y.dtype, y.numpy().tobytes()) for y in expected
        ]


@pytest.mark.parametrize("backend", ["numpy", pytest.param("c", marks=pytest.mark.long)])
def test_small_numbers_keep_their_meanings(backend):
    """As dimensions, ends of slices, sizes, exponents and divisors."""

    def function(x, n):
        picked = x.sum(n % 2), x[:n], x[n:].t() ** n, x[n] * 1, x.new_ones(abs(n), 4) + x[:1]
        return *picked, x.long() // (n or 1), x.long() % (n or 2), x.narrow(1, n % 3, 2) * n

    compiled, x = tc.compile(function, backend=backend), normal(tc, 5, 4) * 9
    for n in (2, 3, 0, 1, -1, -2, 4, -4, 0, 1, 3):
        got, expected = compiled(x, n), function(x, n)
        assert_same(got, expected)
        assert [y.stride() for y in got] == [y.stride() for y in expected]


@pytest.mark.parametrize(
    "xp", [tc, pytest.param(torch, marks=pytest.mark.long)], ids=["own", "torch"]
)
def test_memory_levels_off(xp, monkeypatch):
    """With every cache made small, new shapes and numbers leave no more objects alive."""
    for name in LIMITS:
        monkeypatch.setattr(f"tcompile.{name}", 4)
    for cache in SHARED_CACHES:
        monkeypatch.setattr(cache, "limit", 4)

    class Doubled(xp.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return g * 2

    def function(x, n):
        y = Doubled.apply(x).softmax(1).sum() / n
        return xp.autograd.grad(y, x)[0] if xp is tc else y

    options = {"backend": "tcompile", "options": {"backend": "numpy"}}
    compiled = xp.compile(function, **(options if xp is torch else {"backend": "numpy"}))

    def alive(sizes):
        for size in sizes:
            compiled(xp.ones(size, 3, requires_grad=True), size + 0.5)
        for cached in LRU_CACHES:  # whose bounds are Python's own affair
            assert cached.cache_info().maxsize
            cached.cache_clear()
        gc.collect()
        return len(gc.get_objects())

    first = alive(range(4, 40))
    assert alive(range(40, 340)) - first < 300
