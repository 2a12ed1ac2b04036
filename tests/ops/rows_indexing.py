"""Reading and writing by index."""

from table import N, error, given, ints, mask, real, row

row("a[1], a[:, -1], a[1:-1:2, None, ..., :2], a[[0, 2]], a[[0, 1], :, [2, 0]]", real(N, 2, 3))
row("a[i], a[:, i], a[i[:, None], i], a[i, 1:]", real(N, 3), i=ints(3, 4, low=-3))
row(
    "a[m], a[m[:, 0]], a.masked_select(m), torch.where(m), m.nonzero()",
    real(N, 3),
    m=mask(N, 3),
    breaks=True,
)
row("c = a.clone(); c[1:3] = b; c[0, ::2] = 1; c[:, -1] *= 2; c", real(N, 3), real(3))
row(
    "c = a.clone(); c[i] = b; c[m] = 0.0; c[i, 0] += 1; c",
    real(N, 3),
    real(3),
    i=given([2, 0]),
    m=mask(N, 3),
)
row("c = a.clone(); c[m] = c[m] * 2; c", real(N, 3), m=mask(N, 3), breaks=True)
row("c = a.clone(); c.fill_diagonal_(7); c.tril_(1); c", real(N, 3))
row(
    "a.gather(1, i), a.take_along_dim(i[:1], 1), a.take(i), a.index_select(0, i[0])",
    real(N, 3),
    i=ints(3, N, 2),
)
row(
    "a.scatter(1, i, b), a.scatter(1, i, 2.0), a.scatter_add(1, i, b)",
    real(N, 3),
    real(2, 2),
    i=given([[2, 0], [1, 2]]),
)
for reduce in ("sum", "mean", "prod", "amax", "amin"):
    for own in (True, False):
        row(
            f"a.scatter_reduce(0, i, b, '{reduce}', include_self={own}) ** 2",
            real(4, 3),
            real(N, 3),
            i=ints(4, N, 3),
        )
row(
    "a.scatter_reduce(0, i, b, 'prod')",
    real(3),
    given([0.0, 2.0, 0.0, 0.0, 3.0]),
    i=given([0, 0, 1, 1, 2]),
    order=1,
)
row(
    "a.scatter_reduce(0, i, b, 'amax')",
    given([1.0, 2.0]),
    given([1.0, 1.0, 3.0]),
    i=given([0, 0, 1]),
)
row(
    "a.index_add(0, i, b, alpha=2), a.index_reduce(0, i, b, 'amax')",
    real(4, 3),
    real(N, 3),
    i=ints(4, N),
)
row(
    "a.index_copy(1, i, b), a.index_fill(1, i, -1), a.index_fill(0, i, b[0, 0])",
    real(N, 3),
    real(N, 2),
    i=given([2, 0]),
)
row(
    "a.index_put((i, i), b, accumulate=True), a.index_put((i[:1],), b[0])",
    real(3, 3),
    real(N),
    i=ints(3, N),
)
row("a.masked_scatter(m, b)", real(N, 3), real(N, 4), m=mask(N, 3))
row(
    "a.slice_scatter(b[:2], 0, 1, 3), a.select_scatter(b[0], 0, 2), a.diagonal_scatter(b[0])",
    real(N, 3),
    real(3, 3),
)
row("c = a.clone(); c[i[0], 1:].mul_(2); c", real(N, 3), i=ints(3, 2), breaks=True)
row(
    "c = a.clone(); c[i[0], :, i] = 1; c[:, i[1]] = 2; c, a[i[0], :, i], a.take(i[0])",
    real(N, 3, 4),
    i=given([2, 0]),
    breaks=True,
)
row(
    "c = a.clone(); c[:, i] = b; c, a[i, j], a.take(i), a.put(j, b[:2])",
    real(N, 3),
    real(N),
    i=given(2),
    j=given([2, 0]),
)
row("torch.unravel_index(i, (2, 3, 4))", i=ints(24, N))
error("a[3]", real(3))
error("a[i]", real(3), i=given([3]))
error("a[0, 0]", real(3))
error("a[::-1]", real(3))
error("a[m]", real(3), m=mask(2))
error("a.gather(0, i)", real(3), i=given([-1]))
error("a.scatter_reduce(0, i, a, 'median')", real(3), i=given([0]))
error("a.masked_scatter(a == a, a[:2])", real(3))
error("a.index_add(0, i, a)", real(3), i=given([0]))
