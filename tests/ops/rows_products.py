"""Matrix products, contractions and norms."""

from table import N, error, given, ints, real, row

for left, right in [
    ((N, 3), (3, 4)),
    ((3,), (3,)),
    ((2, N, 3), (3,)),
    ((3,), (2, 3, N)),
    ((2, 1, N, 3), (4, 3, 2)),
    ((2, N, 3), (3, 4)),
    ((2, 0), (0, 3)),
]:
    row("a @ b", real(*left), real(*right))
row("a @ b", ints(9, N, 3), ints(9, 3, 2))
error("a @ b", real(2, 3), real(2, 3))

row("torch.einsum('bhij,bhjd->bihd', a, b)", real(2, 3, N, N), real(2, 3, N, 4))
row("torch.einsum('ij,jk', a, b)", real(N, 3), real(3, 4))
row("torch.einsum('i,j->ji', [a, b])", real(N), real(3))
row("torch.einsum('...ii->...i', a), torch.einsum('bii', a)", real(2, N, N))
row("torch.einsum('... c, c d, ... d -> ...', a, b, c)", real(2, N, 3), real(3, 4), real(N, 4))
row("torch.einsum('bij,bjk->bik', a, b)", real(1, N, 1), real(2, 3, 4))
row("torch.einsum(a, [0, 1], b, [1, ...], [..., 0])", real(N, 3), real(3, 2))
error("torch.einsum('ij,jk', a, a)", real(2, 3))
error("torch.einsum('ij->k', a)", real(2, 3))
error("torch.einsum('i', a)", real(2, 3))
row("torch.tensordot(a, b), torch.tensordot(a, b, ([1], [0]))", real(N, 2, 3), real(2, 3, 4))
row("torch.inner(a, b)", real(N, 3), real(2, 3))

for order in ("2", "1", "0", "3", "0.5", "-1", "inf", "-inf"):
    row(f"torch.linalg.vector_norm(a, {order}, dim=0)", real(N, 3))
row("a.norm(), a.norm(p=3), a.norm(1, -1, True)", given([[0.0, 0.0], [0.0, 0.0]]), order=1)
row("torch.linalg.norm(a), torch.linalg.norm(a, 1), torch.linalg.norm(a, dim=1)", real(N, 3))
row("torch.linalg.matrix_norm(a, inf), torch.linalg.matrix_norm(a)", real(2, N, 3))
row("torch.cdist(a, b), torch.cdist(a, b, 1)", real(2, N, 3), real(4, 3), order=1, half=False)
row("torch.cdist(a, b)", real(30, 3), real(N, 3), half=False)
row("a.renorm(2, 0, 1.0), a.dist(b)", real(N, 3), real(3), order=1)
error("a.norm()", ints(3, 2))

row(
    "a.addmm(b, c, beta=0.5, alpha=2), a.addmm(b, c, beta=0), a.addmv(c.t(), b[0])",
    real(4),
    real(N, 3),
    real(3, 4),
)
row("a.baddbmm(b, c), a.addbmm(b, c, alpha=-1)", real(4), real(2, N, 3), real(2, 3, 4))
row(
    "a.trace(), a.matrix_power(3), a.kron(b), torch.linalg.cross(a[:, :3], b[:1]), a[0].outer(b[0])",
    real(N, N),
    real(2, 3),
)

SOLVER = {"breaks": True, "half": False, "tolerance": 1e-4}
row("torch.linalg.inv(a), a.inverse(), a.matrix_power(-2)", real(2, 3, 3), **SOLVER)
row("a.det(), torch.linalg.slogdet(a), (a @ a.mT).logdet()", real(2, 3, 3), **SOLVER)
row("torch.linalg.solve(a, b), torch.linalg.solve(a, b[:, 0])", real(2, 3, 3), real(3, N), **SOLVER)
row("torch.linalg.solve(a, b, left=False)", real(3, 3), real(2, N, 3), **SOLVER)
for options in ("upper=True", "upper=False, unitriangular=True"):
    row(f"torch.linalg.solve_triangular(a * a + 1, b, {options})", real(3, 3), real(3, N), **SOLVER)
row("[torch.linalg.cholesky(a @ a.mT, upper=u) for u in (False, True)]", real(2, 3, N), **SOLVER)
error("torch.linalg.inv(a * 0)", real(2, 2))
error("torch.linalg.cholesky(-a @ a.T)", real(2, 2))
error("torch.linalg.solve(a, b)", real(2, 2), real(3))
error("a.det()", real(2, 3))

# PyTorch wants strides that are multiples of 16 bytes, and leaves rows past the last offset unset.
ENDS = given([3, 3, 8], "int32")
FLOAT32 = {"dtype": "float32"}
row(
    "F.grouped_mm(a, b, offs=c)",
    real(8, 4, **FLOAT32),
    real(3, 4, 8, **FLOAT32),
    ENDS,
    half=False,
    tolerance=2e-5,
)
row(
    "F.grouped_mm(a, b.mT, offs=c)",
    real(3, 4, 8, **FLOAT32),
    real(8, 8, **FLOAT32),
    ENDS,
    half=False,
    tolerance=2e-5,
)
row(
    "torch._grouped_mm(a, b, c)",
    real(4, 8, **FLOAT32),
    real(8, 4, **FLOAT32),
    ENDS,
    half=False,
    tolerance=2e-5,
)
row(
    "F.grouped_mm(a, b)",
    real(N, 4, 8, **FLOAT32),
    real(N, 8, 4, **FLOAT32),
    half=False,
    tolerance=2e-5,
)
error("F.grouped_mm(a.float(), b.float())", real(8, 4), real(3, 4, 8))
error("F.grouped_mm(a.float(), b.float(), offs=c)", real(3, 8, 4), real(3, 4, 8), ENDS)
error("F.grouped_mm(a.float(), b.float(), offs=c.long())", real(8, 4), real(3, 4, 8), ENDS)
error("F.grouped_mm(a.float(), b.float(), offs=c)", real(8, 4), real(2, 4, 8), ENDS)
error("F.grouped_mm(a.float(), b.float(), offs=c)", real(8, 4), real(3, 8, 8), ENDS)
error("F.grouped_mm(a.double(), b.double(), offs=c)", real(8, 4), real(3, 4, 8), ENDS)
error(
    "F.grouped_mm(a.float(), b.float(), offs=c, out_dtype=torch.half)",
    real(8, 4),
    real(3, 4, 8),
    ENDS,
)
