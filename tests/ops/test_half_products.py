"""Half products are added to their bias, and to each other, before they are rounded."""

import numpy as np
import pytest
import torch
from support import assert_same, normal, sampled, to_array

import tcompile as tc

CASES = {
    "linear": ("F.linear(a, b, c)", [(24, 40), (32, 40), (32,)]),
    "linear of a batch": ("F.linear(a, b, c)", [(2, 12, 40), (32, 40), (32,)]),
    "linear of a vector": ("F.linear(a, b, c)", [(40,), (256, 40), (256,)]),
    "linear with a wide bias": ("F.linear(a, b, c)", [(2, 12, 40), (32, 40), (1, 32)]),
    "addmm": ("c.addmm(a, b)", [(24, 40), (40, 32), (24, 32)]),
    "addmm of a column": ("c.addmm(a, b)", [(24, 40), (40, 32), (24, 1)]),
    "addmm with beta": ("c.addmm(a, b, beta=0.5)", [(24, 40), (40, 32), (32,)]),
    "baddbmm": ("c.baddbmm(a, b)", [(2, 16, 40), (2, 40, 24), (2, 1, 24)]),
    "conv1d": ("F.conv1d(a, b, c)", [(6, 40), (8, 6, 3), (8,)]),
    "conv2d": ("F.conv2d(a, b, c, padding=1)", [(2, 4, 16, 6), (8, 4, 3, 3), (8,)]),
    "transposed": ("F.conv_transpose2d(a, b, c, 3)", [(2, 8, 12, 3), (8, 4, 2, 2), (4,)]),
}


def outcome(xp, name, dtype, like, wrap=lambda f: f, device="cpu"):
    """The result and the gradients, from values that the dtype `like` holds exactly."""
    text, shapes = CASES[name]

    def made(shape, seed):
        return normal(xp, *shape, seed=seed, dtype=like).to(device, getattr(xp, dtype))

    inputs = [made(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]
    y = wrap(eval(f"lambda a, b, c: {text}", {"F": xp.nn.functional}))(*inputs)
    results = y, *xp.autograd.grad(y, inputs, made(y.shape, 9))
    assert all(x.dtype is getattr(xp, dtype) for x in results)
    return [to_array(x.detach().cpu().double()) for x in results]


def check(name, dtype, wrap=lambda f: f, device="cpu"):
    """No result is further from float64's than that is once rounded, nor than PyTorch's is."""
    exact, theirs = (outcome(torch, name, each, dtype) for each in ("float64", dtype))
    ours = outcome(tc, name, dtype, dtype, wrap, device)
    for true, their, our in zip(exact, theirs, ours, strict=True):
        rounded = torch.tensor(true).to(getattr(torch, dtype)).double().numpy()
        least, their_error, our_error = (np.linalg.norm(x - true) for x in (rounded, their, our))
        assert our_error <= 1.02 * min(least, their_error)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_eager_rounds_once(name, dtype):
    check(name, dtype)


@pytest.mark.parametrize("name", ["linear of a batch", "baddbmm", "conv2d"])
def test_c_rounds_once(name):
    check(name, "bfloat16", tc.compile)


@pytest.mark.parametrize("name", ["linear of a batch", "linear of a vector", "baddbmm"])
def test_triton_rounds_once(name):
    check(name, "float16", lambda f: tc.compile(f, backend="triton"))


@pytest.mark.parametrize("name", ["linear of a batch", "addmm", "addmm of a column", "baddbmm"])
def test_cublas_rounds_once(cuda, name):
    check(name, "bfloat16", device="cuda")


def biased(xp):
    """Where other rewrites meet the unrounded product."""
    linear = xp.nn.functional.linear
    return {
        "scores": lambda a, b, c: c.baddbmm(a[None], b[None].mT).softmax(-1) @ b,
        "weights": lambda a, b, c: linear((a @ b.T).softmax(-1), b.T, c[:16]),
        "second derivative": lambda a, b, c: xp.autograd.grad(
            linear(a, b, c).tanh().sum(), a, create_graph=True
        )[0],
    }


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("name", sampled(list(biased(tc)), 1))
def test_within_other_rewrites(name, backend):
    def step(xp, function, dtype):
        shapes = (64, 16), (48, 16), (48,)
        inputs = [normal(xp, *s, seed=n, dtype="float16") / 2 for n, s in enumerate(shapes)]
        inputs = [x.to(dtype).requires_grad_() for x in inputs]
        y = function(*inputs)
        return [x.detach().double() for x in (y, *xp.autograd.grad(y.square().sum(), inputs))]

    ours = step(tc, tc.compile(biased(tc)[name], backend=backend), tc.float16)
    assert_same(ours, step(torch, biased(torch)[name], torch.float64), 5e-3)
