"""Every dtype through each kind of kernel, against eager, which is NumPy."""

import numpy as np
import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile
from tcompile.ir.dtypes import ALL


def operands(dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(-120, 120, (2, 5, 11)).astype(np.float64)
    if dtype.is_floating_point:
        values = values / 16
        values[:, 0, :5] = [[np.nan, np.inf, -np.inf, 0.0, -0.0], [1.0, np.inf, np.nan, -0.0, 0.0]]
    a, b = (
        tcompile.tensor(values).to(tcompile.int64 if dtype.kind < 2 else dtype).to(dtype).unbind()
    )
    return (
        (a.clone(), b.clone())
        if dtype.kind
        else (tcompile.tensor(values[0] > 0), tcompile.tensor(values[1] > 40))
    )


def everything(a, b):
    index = tcompile.arange(11).flip(0).expand(5, 11) // 2
    results = [
        a + b,
        a * b,
        a.maximum(b),
        a.minimum(b),
        a < b,
        a >= b,
        a == b,
        a.where(a > b, b),
        a.t().contiguous(),
    ]
    results += [
        a.sum(1, dtype=a.dtype),
        a.sum(0),
        a.amax(1),
        a.amin(0),
        a.argmax(1),
        a.any(0),
        a.all(1),
        a[:, :3].prod(1, dtype=a.dtype),
    ]
    results += [a.gather(1, index), a.scatter_add(1, index, b), a.scatter(1, index[:, ::2], b)]
    results += [a[1:].abs().to(other) if a.dtype.kind == 2 else a.to(other) for other in ALL]
    if a.dtype.kind:
        divisor = b.masked_fill(b == 0, 3)
        results += [
            a - b,
            -a,
            a.abs(),
            a // divisor,
            a % divisor,
            a.fmod(divisor),
            a * 3 + 2,
            a**2,
            a[1:] @ b[1:].t(),
        ]
    if a.dtype.kind < 2:
        results += [a & b, a | b, a ^ b, ~a]
    return results


@pytest.mark.one_in(3)
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_in_c(dtype):
    check(dtype, "c")


@pytest.mark.parametrize("dtype", sampled(ALL, every=3))
def test_in_triton(dtype):
    check(dtype, "triton")


def check(dtype, backend):
    a, b = operands(dtype)
    with counted() as rise:
        got = tcompile.compile(everything, backend=backend, fullgraph=True)(a, b)
    assert_same(got, everything(a, b))
    assert rise["fallbacks"] == 0


@pytest.mark.parametrize("name", ["bool", "float16", "int32", "float32", "float64"])
def test_transposes_by_tiles(name):
    def fn(x, y):
        return x.mT.contiguous(), x.mT.maximum(y).contiguous(), y.maximum(x.mT)

    rng = np.random.default_rng(0)
    x, y = (
        tcompile.tensor(rng.integers(-9, 9, s)).to(getattr(tcompile, name))
        for s in [(2, 131, 70), (70, 131)]
    )
    assert_same(tcompile.compile(fn, backend="c")(x, y), fn(x, y))


@pytest.mark.parametrize("picks", [1, 3])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_label_gradient_needs_no_sum_over_the_classes(dtype, picks):
    """Unless several picks may meet, and be rounded together."""

    def loss(x, labels):
        return x.log_softmax(1).gather(1, labels).sum()

    x = normal(tcompile, 5, 70).to(getattr(tcompile, dtype)).requires_grad_()
    labels = tcompile.arange(5 * picks).view(5, picks) // 2
    got, expected = (
        tcompile.autograd.grad(f(x, labels), x) for f in (tcompile.compile(loss), loss)
    )
    assert_same(got, expected)
    (graph,) = tcompile.explain(loss, x, labels, target="cpu").to_dict()["graphs"]
    assert picks > 1 or not [k for k in graph["backward"] if k["name"].startswith("rows")]


@pytest.mark.parametrize("backend", [None, "c", "triton"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_nan_has_a_sign(dtype, backend):
    def signs(x):
        pairs = x[:, None].copysign(x)
        return x.signbit(), pairs, pairs.signbit()

    values = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 2.0, -2.0], dtype)
    ours = tcompile.compile(signs, backend=backend) if backend else signs
    assert_same(ours(tcompile.tensor(values)), signs(torch.tensor(values)))
