"""Norms with a scale for each channel or sample: how often a GPU reads their tensors, and how well."""

import numpy as np
import pytest
import torch
from fuzz.run import miniature
from support import assert_same, normal, sampled, to_array

import tcompile as tc
from tcompile.utils.checkpoint import checkpoint


def group_norm(xp, x, gain, bias):
    F = xp.nn.functional
    return F.silu(F.group_norm(x, min(32, x.shape[1] // 10), gain, bias))


def channels_last_group_norm(xp, x, gain, bias):
    return group_norm(xp, x, gain, bias).contiguous(memory_format=xp.channels_last)


def written_out_group_norm(xp, x, gain, bias):
    groups = x.to(xp.promote_types(x.dtype, xp.float32)).view(x.shape[0], x.shape[1] // 10, -1)
    variance, mean = xp.var_mean(groups, -1, correction=0, keepdim=True)
    unit = ((groups - mean) * (variance + 1e-5).rsqrt()).view(x.shape)
    return (unit * gain[:, None, None] + bias[:, None, None]).to(x.dtype)


def instance_norm(xp, x, gain, bias):
    return xp.nn.functional.silu(xp.nn.functional.instance_norm(x, weight=gain, bias=bias))


def batch_norm(xp, x, gain, bias):
    return xp.nn.functional.batch_norm(x, None, None, gain, bias, training=True)


def adaptive_norm(xp, x, scale, shift):
    return xp.nn.functional.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def arguments(norm, shape, make):
    """`shape` ends with "last" for channels-last."""
    sizes = [size for size in shape if size != "last"]
    x = make(*sizes)
    if "last" in shape:
        x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    small = (sizes[0], sizes[2]) if norm is adaptive_norm else (sizes[1],)
    return [t.detach().requires_grad_() for t in (x, make(*small), make(*small) / 2)]


def case_name(case):
    return f"{case[0].__name__}-{'x'.join(map(str, case[1]))}"


# The most tensors' worth of bytes in the forward and in the backward. One pass is 2 and 3.
TRAFFIC = [
    (group_norm, (16, 320, 64, 64), 2.01, 5.01),
    (adaptive_norm, (32, 1024, 1152), 2.01, 3.15),
    (batch_norm, (16, 320, 64, 64), 2.01, 3.01),
    (batch_norm, (16, 320, 64, 64, "last"), 3.1, 5.15),
    (adaptive_norm, (128, 257, 1152), 2.02, 3.2),
    (group_norm, (16, 1280, 8, 8), 2.01, 5.02),
    (group_norm, (2, 160, 256, 256), 3.01, 5.01),
    (channels_last_group_norm, (16, 320, 64, 64, "last"), 3.1, 5.15),
    (written_out_group_norm, (16, 320, 64, 64), 2.01, 6.02),
    (instance_norm, (16, 320, 64, 64), 2.01, 3.01),
    (batch_norm, (64, 64, 56, 56), 3.01, 5.02),
]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("case", TRAFFIC, ids=case_name)
def test_traffic_on_sm_90(case):
    norm, shape, *most = case
    args = arguments(norm, shape, lambda *size: tc.empty(size, dtype=tc.bfloat16, device="meta"))
    (graph,) = tc.explain(lambda *args: norm(tc, *args), *args, target="sm_90").to_dict()["graphs"]
    for kernels, tensors in zip((graph["forward"], graph["backward"]), most):
        assert (
            sum(k["bytes_read"] + k["bytes_written"] for k in kernels) <= tensors * args[0].nbytes
        )
        assert not any(k["spill_bytes"] for k in kernels)


def test_traffic_of_a_gated_residual_and_its_adaptive_norm():
    def block(x, branch, gate, scale, shift):
        h = x + gate[:, None] * branch
        return h, adaptive_norm(tc, h, scale, shift)

    shapes = [(64, 256, 1152)] * 2 + [(64, 1152)] * 3
    args = [tc.empty(s, dtype=tc.bfloat16, device="meta", requires_grad=True) for s in shapes]
    (graph,) = tc.explain(block, *args, target="sm_90").to_dict()["graphs"]
    one_pass = 6 * args[0].nbytes  # two gradients in and two out, the sum, and the branch
    assert sum(k["bytes_read"] + k["bytes_written"] for k in graph["backward"]) <= 1.07 * one_pass
    assert not any(k["spill_bytes"] for k in graph["backward"])


def results(xp, norm, shape, dtype, wide=False, wrap=lambda fn: fn, change=lambda x: x):
    """The output and the gradients, as arrays. With `wide`, the same inputs are in float64."""

    def make(*size):
        x = normal(xp, *size, dtype="float32")
        x = (change(x) if len(size) > 2 else x).to(getattr(xp, dtype))
        return x.double() if wide else x

    args = arguments(norm, shape, make)
    out = wrap(lambda *args: norm(xp, *args))(*args)
    seed = normal(xp, *out.shape, seed=1).to(getattr(xp, dtype)).to(out.dtype)
    if "last" in shape:
        seed = seed.contiguous(memory_format=xp.channels_last)
    return [to_array(x).astype(np.float64) for x in (out, *xp.autograd.grad(out, args, seed))]


def assert_as_accurate_as_pytorch(norm, shape, dtype, compile, change=lambda x: x):
    with miniature():
        got = results(tc, norm, shape, dtype, wrap=compile, change=change)
    eager, exact = (results(torch, norm, shape, dtype, w, change=change) for w in (False, True))
    few_ulps = 2 * torch.finfo(getattr(torch, dtype)).eps
    for ours, theirs, right in zip(got, eager, exact):
        allowed = max(2 * np.linalg.norm(theirs - right), few_ulps * np.linalg.norm(right))
        assert np.linalg.norm(ours - right) <= allowed


def on_gpu(fn, **options):
    compiled = tc.compile(fn, fullgraph=True, **options)
    return lambda *args: compiled(*[x.cuda() for x in args]).cpu()


SMALL = [
    (group_norm, (2, 20, 3, 4)),
    (adaptive_norm, (3, 13, 10)),  # chunks that would cross from one sample into the next
    (channels_last_group_norm, (2, 30, 4, 4, "last")),
    (batch_norm, (3, 5, 2, 3)),
    (batch_norm, (6, 5, 4, 6)),
    (batch_norm, (2, 6, 4, 4, "last")),
    (adaptive_norm, (3, 8, 12)),
    (written_out_group_norm, (2, 20, 5, 8)),
    (instance_norm, (3, 5, 3, 4)),
    (batch_norm, (3, 6, 3, 3, "last")),
]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("case", SMALL, ids=case_name)
@pytest.mark.parametrize("dtype", sampled(["float32", "float16"], every=2))
def test_accuracy(case, dtype, cuda):
    assert_as_accurate_as_pytorch(*case, dtype, on_gpu)


@pytest.mark.parametrize("case", [SMALL[0], SMALL[1], SMALL[3]], ids=case_name)
def test_symbolic_sizes(case):
    norm, shape = case
    compiled = tc.compile(lambda *args: norm(tc, *args), backend="triton", dynamic=True)
    for size in (shape, (shape[0] + 2, shape[1] + 10 * (norm is adaptive_norm), *shape[2:])):
        assert_as_accurate_as_pytorch(norm, size, "float32", lambda fn: compiled)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_variance_from_pieces_neither_cancels_nor_hides_infinities(layout, cuda):
    shape, dims = ((6, 7, 24), (0, 2)) if layout == "rows" else ((144, 7), (0,))

    def variance(x):
        return x.float().var(dims, correction=0)

    x = normal(torch, *shape)
    channels = x.transpose(0, 1)
    channels[0] += 1000  # a mean that dwarfs the spread
    channels[1] = 0.1
    channels[2][::4] += 50  # the first of each piece is an outlier
    channels[3][0], channels[4][1], channels[5][0] = torch.inf, torch.nan, 1e30
    x = x if layout == "rows" else x.bfloat16()
    ours = tc.tensor(to_array(x)).to(tc.float32 if layout == "rows" else tc.bfloat16)
    with miniature():
        got = to_array(on_gpu(variance)(ours))
        (graph,) = tc.explain(variance, ours, target="sm_90").to_dict()["graphs"]
    assert len(graph["forward"]) == 2  # the pieces, and the rest
    exact = x.double().var(dims, correction=0).float().numpy()
    np.testing.assert_allclose(got, exact, rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize("is_one_step", [False, True])
def test_a_maximum_is_found_again_after_a_sum_in_another_order(is_one_step):
    """The backward repeats the sum of squares, and in pieces, which it shares with the gain's sum."""

    def peaks(x, gain):
        return (x * x.square().mean((1, 2), keepdim=True).rsqrt() * gain).amax((1, 2))

    ours, theirs = (
        [normal(xp, *s, grad=True) for s in ((24, 5, 12), (5, 1))] for xp in (tc, torch)
    )

    def forward(*args):
        return checkpoint(peaks, *args, use_reentrant=False)

    def step(forward, args):
        out = forward(*args)
        out.square().sum().backward()
        return out.detach()

    with miniature():
        if is_one_step:
            tc.compile(lambda *args: step(forward, args), backend="triton", fullgraph=True)(*ours)
        else:
            step(tc.compile(forward, backend="triton", fullgraph=True), ours)
    step(peaks, theirs)
    assert_same([x.grad for x in ours], [x.grad for x in theirs])


@pytest.mark.parametrize("seed", sampled(range(60), every=30))
def test_random_norms(seed):
    """Any axes, layout and scales, with a second result and a second sum, at two sets of sizes."""
    rng = np.random.default_rng(seed)
    shape = [int(n) for n in rng.choice([2, 3, 4, 6, 8, 9], rng.integers(3, 5))]
    order = [int(n) for n in rng.permutation(len(shape))] if seed % 3 == 0 else range(len(shape))
    dims, pooled, shared = (
        [d for d in range(len(shape)) if mask >> d & 1]
        for mask in rng.integers(1, 2 ** len(shape), 3)
    )

    def fn(x, skip, gain):
        h = x.permute(*order) + skip
        centred = h - h.mean(dims, keepdim=True)
        unit = centred * ((centred * centred).mean(dims, keepdim=True) + 0.1).rsqrt()
        out = (unit * gain).tanh() * skip
        return out, out.sum(pooled), h.exp().flip(0)

    def run(xp, fn, shape):
        seen = [shape[d] for d in order]
        small = [1 if d in shared else n for d, n in enumerate(seen)]
        args = [normal(xp, *s, seed=n, grad=True) for n, s in enumerate((shape, seen, small))]
        outs = fn(*args)
        return outs, xp.autograd.grad(outs, args, [normal(xp, *x.shape, seed=3) for x in outs])

    compiled = tc.compile(fn, backend="triton", fullgraph=True, dynamic=seed % 2 == 1)
    for sizes in (shape, [n + d + 1 for d, n in enumerate(shape)])[: 1 + seed % 2]:
        with miniature():
            assert_same(run(tc, compiled, sizes), run(torch, fn, sizes), floor=1)
