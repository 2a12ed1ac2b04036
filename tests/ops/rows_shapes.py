"""Views, joins, splits and other rearrangements."""

from table import N, error, given, ints, real, row

row("a.view(-1, 2), a.reshape(4, -1), a.flatten(), a.unflatten(1, (2, 2))", real(N, 4))
row("a.t().reshape(-1), a.T.ravel(), a.mT", real(N, 4))
row(
    "a.permute(2, 0, 1), a.movedim(0, -1), a.swapaxes(0, 1), a.squeeze(), a.unsqueeze(-1)",
    real(N, 1, 3),
)
row(
    "a.expand(2, -1, 3), a.broadcast_to((2, a.shape[0], 4)), a.repeat(2, 1, 2), a.tile(2)",
    real(N, 1),
)
row("torch.broadcast_tensors(a, b)", real(N, 1), real(3))
row("a.narrow(0, 1, 2), a.select(1, -1), a.unfold(0, 3, 2), a.flip(0, 1)", real(N, 3))
row("a.split(2, 1), a.chunk(2, 1), a.unbind(1), a.split([1, 2], 1)", real(N, 3))
row("a.tensor_split(3), a.tensor_split([1, 3]), a.hsplit(2), a.vsplit([2])", real(N, 4))
row("torch.cat([a, b]), torch.stack([a, a], -1), torch.vstack([a, b[0]])", real(N, 3), real(2, 3))
row("torch.hstack([a, a]), torch.dstack([a, a]), torch.column_stack([a, a])", real(N))
row("torch.atleast_1d(a), torch.atleast_2d(a, b), torch.atleast_3d(b)", real(), real(N))
row("a.roll(1, dims=-1), a.roll((-2, 7), (0, 1)), a.roll(4)", real(N, 3))
row("a.rot90(), a.rot90(2), a.rot90(-1), a.fliplr(), a.flipud()", real(N, 3))
row("a.repeat_interleave(2, dim=1), a.repeat_interleave(3)", real(N, 3))
row(
    "a.repeat_interleave(b, 1), torch.repeat_interleave(b)",
    real(N, 3),
    given([0, 2, 3]),
    breaks=True,
)
row("a.repeat_interleave(b, 1, output_size=5)", real(N, 3), given([2, 3, 0]))
row("torch.meshgrid(a, b, indexing='xy'), torch.cartesian_prod(a, b)", real(N), real(3))
row("a.tril(), a.triu(1), a.diagonal(), a.diagonal(-1), a.t().diagonal(1), a.diag(2)", real(N, 4))
row("a.diagonal(1, 0, 2), a.diag_embed(-1), a.diag_embed(1, 0, 2)", real(N, 2, 4))
row("b = a.clone(); b.diagonal().mul_(2); b", real(N, N))
row("b = a.clone(); b[1:, :3].diagonal(-1).add_(1); b.diagonal(9).zero_(); b", real(N, 4))
row("b = a.clone(); b.diagonal(0, 0, 2).copy_(a[0, :, :]); b", real(N, 2, N))
row("a.diag(), a.diagflat(1), torch.block_diag(a, b)", real(N), real(2, 3))
row("a.diff(), a.diff(2, 0), a.diff(dim=0, prepend=a[:1])", real(N, 3))
error("a.view(4)", real(2, 3))
error("a.t().view(6)", real(2, 3))
error("a.transpose(0, 2)", real(2, 3))
error("a.expand(3, 3)", real(2, 3))
error("torch.cat([a, a.t()])", real(2, 3))
error("a.roll((1, 2), 0)", real(2, 3))
error("a.repeat_interleave(b, 0)", real(2, 3), ints(3, 3))
error("a.repeat_interleave(b, 0, output_size=4)", real(2, 3), given([1, 2]))
error("a.diagonal(0, 1, 1)", real(2, 3))
error("torch.stack(a)", real(2, 3))
