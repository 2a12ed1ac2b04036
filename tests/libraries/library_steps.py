"""What the tests of library steps share."""

from unittest.mock import patch

import torch
from support import assert_same, normal

import tcompile as tc


def planned(fn, *args, target="sm_90", **options):
    """The one graph of `explain`, with no kernel built."""
    with patch("tcompile.report.describe.has_triton", lambda: False):
        (graph,) = tc.explain(fn, *args, target=target, **options).to_dict()["graphs"]
    return graph


def steps(graph):
    """Each step's name, behind its library's if it has one."""
    kernels = graph["forward"] + graph["backward"]
    return [f"{k['library']} {k['name']}" if k["library"] else k["name"] for k in kernels]


def meta(*shape, dtype=tc.bfloat16, grad=True):
    return tc.empty(shape, dtype=dtype, device="meta").requires_grad_(grad)


def train(xp, fn, args):
    """The result, and each argument's gradient for a random cotangent."""
    result = fn(*args)
    seed = normal(xp, *result.shape, seed=9, dtype="bfloat16").to(result.device, result.dtype)
    return result, xp.autograd.grad(result, [x for x in args if x.requires_grad], seed)


def tensors(xp, shapes, dtype, device="cpu", like=None):
    """With `like`, they have that dtype's values."""
    made = [normal(xp, *shape, seed=n, dtype=like or dtype) for n, shape in enumerate(shapes)]
    return [x.to(device, getattr(xp, dtype)).requires_grad_() for x in made]


def check_against_float64(make, shapes, dtype, wrap, device="cuda", tolerance=None):
    """`make(xp)` is the function. PyTorch runs it in float64, on the same values."""
    got = train(tc, wrap(make(tc)), tensors(tc, shapes, dtype, device))
    result, grads = train(torch, make(torch), tensors(torch, shapes, "float64", like=dtype))
    kind = getattr(torch, dtype)
    assert_same(got, (result.to(kind), [grad.to(kind) for grad in grads]), tolerance)
    return got
