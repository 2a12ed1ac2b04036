"""A kernel that was chosen for one size must be right for every size that its guards let in."""

import pytest
from support import assert_same, counted, normal

import tcompile
import tcompile.nn.functional as F

PROGRAMS = {
    "rows and columns": lambda x, w: F.layer_norm(x, w.shape, w, w * 2).softmax(-1),
    "columns": lambda x, w: (x - x.mean(0)) * x.amax(0) * w,
    "everything": lambda x, w: (x * w).exp().mean() + x.t().contiguous()[1:].sum(1),
    "halves": lambda x, w: tcompile.cat([x[:, 1:], -x[:, :1]], 1) * w + x.flip(0),
    "reshapes": lambda x, w: (x * w).t().reshape(x.shape)[::2].cumsum(1),
    "products": lambda x, w: (x @ x.t()[:, :2]).tanh() * w.sum(),
    "labels": lambda x, w: F.cross_entropy(x * w, tcompile.arange(len(x)) % x.shape[1]),
}
SIZES = [(5, 7), (6, 9), (2, 2), (3, 5003), (1031, 3), (130, 257), (8, 64), (33, 32)]


def gradients(fn, x, w):
    out = fn(x, w)
    return out, tcompile.autograd.grad(out, (x, w), normal(tcompile, *out.shape, dtype="float64"))


@pytest.mark.one_in(5)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    ("backend", "sizes"),
    [
        pytest.param("c", SIZES, id="c-small-first"),
        pytest.param("c", SIZES[::-1], id="c-large-first", marks=pytest.mark.long),
        pytest.param("triton", SIZES[:4], id="triton", marks=pytest.mark.long),
    ],
)
def test_one_program_at_many_sizes(name, backend, sizes):
    compiled = tcompile.compile(PROGRAMS[name], backend=backend, fullgraph=True)
    with counted() as rise:
        for rows, columns in sizes:
            x, w = (
                normal(tcompile, *s, dtype="float64", grad=True)
                for s in [(rows, columns), (columns,)]
            )
            assert_same(gradients(compiled, x, w), gradients(PROGRAMS[name], x, w), floor=1e-3)
    assert rise["fallbacks"] == 0


def test_a_stride_whose_sign_cannot_be_proved():
    def fn(x):
        length = x.shape[0] - 3
        flat = (x[:, None] * tcompile.arange(4.0) + 1).flatten()
        return flat.narrow(0, 1, 2 * length).view(2, length)[:, 0] * 2

    compiled = tcompile.compile(fn, dynamic=True)
    for size in (9, 12, 14, 15, 7):
        x = normal(tcompile, size)
        assert_same(compiled(x), fn(x))
