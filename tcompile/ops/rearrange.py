"""Operators that move elements about, composed from the views and joins of `shape.py`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..autograd._internal import with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Operand, Tensor, wrap_dim
from ..ir import layout
from ..ir import primitives as P
from ..ir.dtypes import INTEGER, DType, int64
from ..ir.layout import Size
from ..ir.sym import has_changed
from .arguments import DeviceLike, Dims, checked_tensor, integer, integers, new_shape
from .convert import tensor
from .creation import arange, iota, places_along
from .layouts import is_channels_last, laid_out_like
from .shape import cat, movedim, stack, transpose
from .temporaries import gives_view
from .windows import along

__all__ = [
    "adjoint", "atleast_1d", "atleast_2d", "atleast_3d", "block_diag", "broadcast_shapes",
    "broadcast_tensors", "broadcast_to", "cartesian_prod", "column_stack", "concatenate", "diag",
    "diag_embed", "diagflat", "diagonal", "diff", "dsplit", "dstack", "fliplr", "flipud", "hsplit",
    "hstack", "meshgrid", "moveaxis", "ravel", "repeat_interleave", "roll", "rot90", "row_stack",
    "split_with_sizes", "swapaxes", "swapdims", "tensor_split", "tile", "tril_indices",
    "triu_indices", "vsplit", "vstack",
]  # fmt: skip

concatenate, moveaxis, swapdims = cat, movedim, transpose


Cuts = int | tuple[int, ...] | list[int] | Tensor  # a number of sections, or where they start


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


def _with_rank(x: Tensor, least: int, name: str) -> Tensor:
    if checked_tensor(x).ndim < least:
        raise RuntimeError(f"{name} needs at least {least} dimensions, not {x.ndim}")
    return x


def adjoint(input: Tensor) -> Tensor:
    input = input.conj()
    return (
        input if input.ndim == 0 else _with_rank(input, 2, "a matrix transpose").transpose(-2, -1)
    )


def ravel(input: Tensor) -> Tensor:
    return input.contiguous().view(-1)


def fliplr(input: Tensor) -> Tensor:
    return _with_rank(input, 2, "fliplr").flip(1)


def flipud(input: Tensor) -> Tensor:
    return _with_rank(input, 1, "flipud").flip(0)


@op
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    rank = _with_rank(input, 2, "rot90").ndim
    if (
        len(dims) != 2
        or not all(-rank <= d < rank for d in dims)
        or (dims[0] - dims[1]) % rank == 0
    ):
        raise RuntimeError(f"rot90 needs two different dimensions of the {rank}, not {list(dims)}")
    turns = int(k) % 4
    flipped = input.flip([[], [dims[1]], dims, [dims[0]]][turns])
    if turns == 0:
        return flipped.contiguous()
    flipped = laid_out_like(flipped, input)
    return flipped.transpose(*dims) if turns % 2 else flipped


@with_derivative(lambda g, step, dim: _rolled(g, -step, dim))
def _rolled(x: Tensor, step: int, dim: int) -> Tensor:
    """As one gather. A cat's pieces would need graphs of their own where they are 0 or 1 long."""
    return along(x, dim, (iota((x.shape[dim],), x.device) - step) % x.shape[dim])


@op
def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    steps, chosen = integers([shifts]), () if dims is None else integers([dims])
    if len(steps) == 1 and not chosen:
        return roll(input.reshape(-1), steps, 0).view(input.shape)
    if len(steps) != len(chosen) or not steps:
        raise RuntimeError(f"roll needs a dimension for each shift; got {shifts} and {dims}")
    for step, dim in zip(steps, chosen):
        size = input.size(dim)
        if has_changed(step) and size != 0 and not is_channels_last(input):
            input = _rolled(input, step, wrap_dim(dim, input.ndim))
            continue
        cut = size - step % size if size != 0 else 0
        input = cat([input.narrow(dim, cut, size - cut), input.narrow(dim, 0, cut)], dim)
    return input


@op
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    if n < 0:
        raise RuntimeError(f"diff's order cannot be negative; got {n}")
    if n == 0:
        return input.clone()
    pieces = [x for x in (prepend, _with_rank(input, 1, "diff"), append) if x is not None]
    x = cat(pieces, dim) if len(pieces) > 1 or input.size(dim) == 0 else input
    for _ in range(min(n, x.size(dim))):
        later, earlier = (x.narrow(dim, start, x.size(dim) - 1) for start in (1, 0))
        x = later ^ earlier if x.dtype.name == "bool" else later - earlier
    return x


# Broadcasting and repeating


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    return Size(layout.broadcast_shapes(*[new_shape([shape]) for shape in shapes]))


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    return input.expand(size)


@op
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = layout.broadcast_shapes(*[checked_tensor(x).shape for x in tensors])
    return tuple(x.expand(shape) for x in tensors)


def tile(input: Tensor, *counts: int | Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
    listed = integers(counts if dims is None else [dims])
    return input.repeat((1,) * (input.ndim - len(listed)) + listed)


@gives_view(lambda input, repeats=None, *_, **__: not isinstance(repeats, Tensor | None))
@op
def repeat_interleave(
    input: Tensor,
    repeats: Operand | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeat each element. With a tensor of counts, `output_size` keeps the graph whole."""
    if repeats is None:
        input, repeats = arange(input.numel(), dtype=input.dtype, device=input.device), input
    x, dim = (input.reshape(-1), 0) if dim is None else (input, wrap_dim(dim, input.ndim))
    if isinstance(repeats, Tensor):
        return x.index_select(dim, _owners(repeats, x.size(dim), output_size))
    count, size = integer(repeats), x.size(dim)
    if count < 0 or output_size not in (None, count * size):
        raise RuntimeError(
            f"{size} elements cannot be repeated {count} times, with output_size={output_size}"
        )
    spread = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], count, *x.shape[dim + 1 :])
    return spread._copy_in_order(tuple(range(spread.ndim))).flatten(dim, dim + 1)


def _owners(counts: Tensor, size: int, total: int | None) -> Tensor:
    """Each place repeated by its count. Counts that are negative or miss the total give a bad index."""
    if counts.ndim > 1 or counts.dtype.kind != INTEGER or counts.numel() not in (1, size):
        raise RuntimeError(f"repeats must be one integer or {size} of them, not {counts._meta}")
    counts = counts.to(int64).expand(size)
    if total is None:
        if (counts < 0).any():
            raise RuntimeError("repeats cannot be negative")
        total = int(counts.sum())
    fits = (counts.sum() == total) & (counts >= 0).all()
    ends = counts.new_zeros(total + 1).index_add(
        0, counts.cumsum(0).clamp(0, total), counts.new_ones(size)
    )
    return apply(P.CheckIndex, (ends[:total].cumsum(0).where(fits, -1),), size, False, RuntimeError)


def _listed(tensors: Sequence[Any]) -> Sequence[Tensor]:
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], tuple | list) else tensors


def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: str | None = None
) -> tuple[Tensor, ...]:
    axes = _listed(tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'indexing must be "ij" or "xy", not {indexing!r}')
    if not axes or any(checked_tensor(x).ndim > 1 or x.dtype is not axes[0].dtype for x in axes):
        raise RuntimeError("meshgrid needs one or more vectors of one dtype")
    places = list(range(len(axes)))
    if indexing == "xy":
        places[:2] = places[1::-1]
    return broadcast_tensors(
        *[
            x.view([x.numel() if d == place else 1 for d in range(len(axes))])
            for x, place in zip(axes, places)
        ]
    )


def cartesian_prod(*tensors: Tensor) -> Tensor:
    if any(x.ndim != 1 for x in tensors):
        raise RuntimeError("cartesian_prod needs tensors of one dimension")
    return tensors[0] if len(tensors) == 1 else stack([x.flatten() for x in meshgrid(*tensors)], 1)


# Joining and splitting


def _at_least(name: str, *new_dims: int) -> Callable[..., Any]:
    def widened(x: Tensor) -> Tensor:
        for dim in new_dims[checked_tensor(x).ndim :]:
            x = x.unsqueeze(dim)
        return x

    def at_least(*tensors: Any) -> Any:
        alone = len(tensors) == 1 and isinstance(tensors[0], Tensor)
        return widened(tensors[0]) if alone else tuple(map(widened, _listed(tensors)))

    at_least.__name__ = at_least.__qualname__ = name
    return at_least


atleast_1d = _at_least("atleast_1d", 0)
atleast_2d = _at_least("atleast_2d", 0, 0)
atleast_3d = _at_least("atleast_3d", 0, 0, 2)


def _some(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not tensors:
        raise RuntimeError("stacking needs at least one tensor")
    return list(tensors)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    pieces = atleast_1d(_some(tensors))
    return cat(pieces, 0 if pieces[0].ndim == 1 else 1)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_2d(_some(tensors)), 0)


row_stack = vstack


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_3d(_some(tensors)), 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return hstack([x.reshape(x.numel(), 1) if x.ndim < 2 else x for x in tensors])


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    return input.split(list(split_sizes), dim)


@op
def tensor_split(input: Tensor, indices_or_sections: Cuts, dim: int = 0) -> tuple[Tensor, ...]:
    size, cuts = _with_rank(input, 1, "tensor_split").size(dim), indices_or_sections
    if isinstance(cuts, Tensor):
        if cuts.ndim > 1 or cuts.dtype is not int64:
            raise RuntimeError(f"tensor_split needs an int64 number or vector, not {cuts._meta}")
        cuts = cuts.tolist()
    if not isinstance(cuts, tuple | list):
        if cuts <= 0:
            raise RuntimeError(f"tensor_split needs a positive number of sections, not {cuts}")
        cuts = [n * (size // cuts) + min(n, size % cuts) for n in range(1, cuts)]
    before = (slice(None),) * wrap_dim(dim, input.ndim)
    return tuple(input[(*before, slice(*ends))] for ends in itertools.pairwise([0, *cuts, size]))


def _even_split(x: Tensor, cuts: Cuts, dim: int, name: str) -> tuple[Tensor, ...]:
    if not isinstance(cuts, tuple | list) and (cuts == 0 or x.shape[dim] % cuts):
        raise RuntimeError(
            f"{name} cannot split a size of {x.shape[dim]} into {cuts} equal sections"
        )
    return tensor_split(x, cuts, dim)


def hsplit(input: Tensor, indices_or_sections: Cuts) -> tuple[Tensor, ...]:
    return _even_split(
        _with_rank(input, 1, "hsplit"), indices_or_sections, min(input.ndim - 1, 1), "hsplit"
    )


def vsplit(input: Tensor, indices_or_sections: Cuts) -> tuple[Tensor, ...]:
    return _even_split(_with_rank(input, 2, "vsplit"), indices_or_sections, 0, "vsplit")


def dsplit(input: Tensor, indices_or_sections: Cuts) -> tuple[Tensor, ...]:
    return _even_split(_with_rank(input, 3, "dsplit"), indices_or_sections, 2, "dsplit")


# Diagonals


def _two_dims(dim1: int, dim2: int, rank: int) -> tuple[int, int]:
    dims = wrap_dim(dim1, rank), wrap_dim(dim2, rank)
    if dims[0] == dims[1]:
        raise RuntimeError(f"a diagonal needs two different dimensions, not {dim1} and {dim2}")
    return dims


@op
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = movedim(input, _two_dims(dim1, dim2, input.ndim), (-2, -1))
    row, column = min(max(-offset, 0), x.shape[-2]), min(max(offset, 0), x.shape[-1])
    length = min(x.shape[-2] - row, x.shape[-1] - column)
    return apply(P.Diagonal, (x.narrow(-2, row, length).narrow(-1, column, length),))


@op
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    dims, size = _two_dims(dim1, dim2, input.ndim + 1), input.size(-1) + abs(offset)
    margin = input.new_zeros(*input.shape[:-1], abs(offset))
    row = cat([margin, input] if offset > 0 else [input, margin], -1)
    square = row.unsqueeze(-2).expand(*input.shape[:-1], size, size)
    on_diagonal = places_along(square, input.ndim) - places_along(square, input.ndim - 1) == offset
    return movedim(square.where(on_diagonal, square.new_zeros(())), (-2, -1), dims).contiguous()


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag needs a vector or a matrix, not {input.ndim} dimensions")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.reshape(-1), offset)


def _triangle(places: Any) -> Callable[..., Tensor]:
    def indices(
        row: int, col: int, offset: int = 0, *, dtype: DType = int64, device: DeviceLike = None
    ) -> Tensor:
        row, col = new_shape([row, col])
        return tensor(np.stack(places(row, integer(offset), col)), dtype or int64, device=device)

    indices.__name__ = indices.__qualname__ = places.__name__
    return indices


tril_indices, triu_indices = _triangle(np.tril_indices), _triangle(np.triu_indices)


@op
def block_diag(*tensors: Tensor) -> Tensor:
    if not tensors or any(x.ndim > 2 for x in tensors):
        raise RuntimeError("block_diag needs one or more tensors of at most 2 dimensions")
    blocks = atleast_2d(tensors)
    starts = list(itertools.accumulate((x.shape[1] for x in blocks), initial=0))
    return cat(
        [
            cat([x.new_zeros(x.shape[0], start), x, x.new_zeros(x.shape[0], starts[-1] - end)], 1)
            for x, start, end in zip(blocks, starts, starts[1:])
        ]
    )
