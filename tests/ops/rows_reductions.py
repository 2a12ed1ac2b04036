"""Reductions, scans, sorting and statistics."""

from table import N, between, error, given, ints, mask, real, row

NAN = float("nan")
HOLES = given([[1.0, NAN, 3.0, -2.0], [0.5, 4.0, -1.0, 2.0]])
ZEROS = given([[2.0, 0.0, 3.0, 0.5], [0.0, 1.5, 0.0, 2.0], [1.0, 2.0, -3.0, 0.5]])

for name in (
    "sum",
    "mean",
    "prod",
    "amax",
    "amin",
    "var",
    "std",
    "var_mean",
    "std_mean",
    "max",
    "min",
    "argmax",
    "argmin",
    "count_nonzero",
):
    row(f"torch.{name}(a), torch.{name}(a, 0), torch.{name}(a, dim=-1)", real(N, 3))
row("a.sum(axis=0, keepdims=True), a.var((0, 2), correction=0), a.logsumexp((0, 1))", real(N, 2, 3))
row("a.softmax(0), a.log_softmax(-1), a.aminmax(dim=1)[0].detach()", real(N, 3))
row("torch.autograd.grad(a.mean(), a)[0].stride()", real(N, 3), order=0, breaks=True)
row("a.any(), a.all(1), a.sum(0), a.cumsum(1)", mask(N, 3))
row("a.prod(1), a.cumprod(1)", ZEROS)
row("a.nansum(1), a.nanmean(), a.nanmedian(1), a.nanquantile(0.4, 1)", HOLES, half=False, order=1)
row(
    "a.median(), a.median(1), a.quantile(0.5, 1), a.max(1), a.cummax(1), a.sort(1)",
    HOLES.fixed,
    half=False,
)
for name in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "argsort", "median"):
    row(f"a.{name}(0), a.{name}(-1)", real(N, 3), half=False)
row("a.logcumsumexp(0)", given([-900.0, -901.0, 0.0, 800.0, 3.0]))
row("a.topk(2), a.topk(3, 0, largest=False), a.kthvalue(2, 0), a.median()", real(N, 3), half=False)
row("a.sort(stable=True, descending=True), a.mode().values, a.cummax(1)", ints(3, N, 9))
row(
    "a.quantile(0.3), a.quantile(b, 0, True), a.quantile(b, 1, interpolation='nearest')",
    real(N, 3),
    between(0, 1, 2).fixed,
    half=False,
)
row("a.cov(), a.corrcoef()", real(3, N), half=False)
row("a.histc(4), a.histc(3, -1, 1)", real(N, 9).fixed, half=False)
row(
    "torch.searchsorted(a.sort().values, b), torch.bucketize(b, a[0].sort().values, right=True)",
    ints(6, 2, N),
    ints(8, 2, 4, low=-1),
)
row("torch.isin(a, b), torch.isin(a, b[:3], invert=True)", ints(90, N, 3), ints(90, 40))
row(
    "a.unique(return_inverse=True, return_counts=True), a.unique(dim=0), a.unique_consecutive()",
    ints(2, N, 2),
    breaks=True,
)
row("a.bincount(), a.bincount(b, 9)", ints(4, N), real(N).fixed, breaks=True)
error("a.sum(2)", real(2, 3))
error("a.mean()", ints(3, 2))
error("a.amax(0)", real(0, 3))
error("a.topk(4)", real(3))
error("a.kthvalue(0)", real(3))
error("a.quantile(1.5)", real(3))
error("a.quantile(b)", real(3), given([-0.1]))
error("a.bincount()", given([1, -1]))
error("a.sum(dim=0, axis=0)", real(3))
