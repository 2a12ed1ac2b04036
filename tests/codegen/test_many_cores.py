"""Plans for a CPU of 64 cores: each launch has enough tasks, and its values are right."""

import pytest
import torch
from support import assert_same, normal, sampled

import tcompile
from tcompile.codegen import backends, planner
from tcompile.ir.sym import ceil_div
from tcompile.machine.processor import Processor

CORES = 64
PROCESSORS = {
    "avx2": Processor(),
    "avx512": Processor(vector_bytes=64, registers=32, second_cache=1 << 20),
    "avx512 with a large cache": Processor(vector_bytes=64, registers=32, second_cache=2 << 20),
    "neon": Processor(vector_bytes=16, registers=32, second_cache=1 << 20),
}


def conv(**options):
    return lambda xp, x, weight: xp.conv2d(x, weight, **options)


def linear(xp, x, weight):
    return xp.nn.functional.linear(x, weight)


def batch_norm(xp, x):
    return xp.nn.functional.batch_norm(x, None, None, training=True)


def layer_norm(xp, x, gain, bias):
    return xp.nn.functional.layer_norm(x, gain.shape, gain, bias)


def attention(xp, *operands):
    return xp.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)


# Each program, with the shapes of its arguments.
PROGRAMS = {
    "gelu": (lambda xp, x: xp.nn.functional.gelu(x), (1 << 21,)),
    "bias": (lambda xp, x, bias: (x + bias).tanh(), (512, 4096), (4096,)),
    "few rows": (lambda xp, x, gain: (x * gain).exp(), (8, 1 << 18), (8, 1)),
    "sum": (lambda xp, x: x.exp().sum(), (1 << 22,)),
    "layer norm": (layer_norm, (1024, 2048), (2048,), (2048,)),
    "batch norm": (batch_norm, (32, 16, 64, 64)),
    "batch norm of one image": (batch_norm, (1, 16, 512, 256)),
    "softmax": (lambda xp, x: x.softmax(-1), (256, 8192)),
    "matmul": (linear, (1024, 256), (256, 256)),
    "deep gradient": (linear, (8192, 768), (768, 768)),
    "small deep gradient": (linear, (16384, 64), (64, 64)),
    "epilogue": (lambda xp, x, w, b: (x @ w + b).tanh(), (1024, 256), (256, 256), (256,)),
    "batched": (lambda xp, a, b: a @ b, (3, 500, 200), (3, 200, 300)),
    "attention": (attention, *[(1, 8, 1024, 32)] * 3),
    "convolution": (conv(padding=1), (32, 16, 32, 32), (16, 16, 3, 3)),
    "one image": (conv(padding=1), (1, 64, 56, 56), (128, 64, 3, 3)),
    "small images": (conv(padding=1), (8, 256, 7, 7), (256, 256, 3, 3)),
    "depthwise": (conv(padding=1, stride=2, groups=96), (8, 96, 56, 56), (96, 1, 3, 3)),
}


@pytest.fixture
def launches(monkeypatch):
    """Those of the plans that are made for 64 cores."""
    found, lay_out = [], planner.lay_out

    def noting(*arguments):
        plan = lay_out(*arguments)
        found.extend(plan.launches)
        return plan

    monkeypatch.setattr(backends, "cores", lambda: CORES)
    monkeypatch.setattr(planner, "lay_out", noting)
    return found


def busy_share(launch):
    """The share of the threads' time that is spent working, if all units take equally long."""
    units, grain = launch.scalars[:2]
    grain = grain or ceil_div(units, CORES)
    return units / (CORES * grain * ceil_div(ceil_div(units, grain), CORES))


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_large_launches_keep_the_threads_busy(name, processor, launches, monkeypatch):
    monkeypatch.setattr(backends, "this_processor", lambda: PROCESSORS[processor])
    fn, *shapes = PROGRAMS[name]
    args = [tcompile.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    tcompile.explain(lambda *args: fn(tcompile, *args), *args, target="cpu")
    large = [x for x in launches if x.work.nbytes >= 8 << 20 or x.work.flops >= 10 << 20]
    idle = {x.name: x.scalars[:2] for x in large if busy_share(x) < 2 / 3}
    assert len(large) > 0
    assert idle == {}


@pytest.mark.parametrize("name", sampled(PROGRAMS, every=5))
def test_values(name, launches):
    fn, *shapes = PROGRAMS[name]

    def results(xp, wrap, dtype):
        args = [normal(xp, *s, seed=n).to(dtype) / 4 for n, s in enumerate(shapes)]
        out = wrap(lambda *args: fn(xp, *args))(*[x.requires_grad_() for x in args])
        grads = xp.autograd.grad(out, args, normal(xp, *out.shape, seed=9).to(dtype))
        return [x.float() for x in (out, *grads)]

    expected = results(torch, lambda fn: fn, torch.float64)
    assert_same(results(tcompile, tcompile.compile, tcompile.float32), expected)
