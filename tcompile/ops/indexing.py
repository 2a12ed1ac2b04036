"""Reading and writing elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd._internal import assign, is_recorded, overwritten
from ..core.batching import clone_to_hold
from ..core.dispatch import apply, check_writable, op
from ..core.state import state
from ..core.tensor import Operand, Tensor, alias, wrap_dim
from ..ir import dtypes, gathers
from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT, INTEGER
from ..ir.layout import Shape, broadcast_shapes, make_meta, result_order
from ..ir.primitives import Axes, Primitive
from ..ir.sym import ceil_div
from .arguments import cast, checked_tensor, constant, integer, is_number
from .chunks import runs_in_numpy
from .convert import tensor, values, wrap
from .layouts import in_order

__all__ = ["gather", "index_select", "nonzero"]

Selection = tuple[list[Tensor], Axes, Shape]  # the operands and parameters of Gather


def checked_index(
    index: Tensor, size: int, *, wrap: bool = False, error: type[Exception] = IndexError
) -> Tensor:
    if checked_tensor(index).dtype.kind != INTEGER and index.numel() != 0:
        raise error(f"indices must be integers, not {index.dtype}")
    if size == 0 and index.numel() != 0:
        raise error("every index is out of range for a dimension of size 0")
    return apply(P.CheckIndex, (cast(index, dtypes.int64),), size, wrap, error)


def _take(x: Tensor, selection: Selection) -> Tensor:
    indices, axes, shape = selection
    return apply(P.Gather, (x, *indices), axes, shape)


class Spare(Tensor):
    """A tensor that is about to take the result of a scatter into it, so that needs no copy of it."""

    __slots__ = ()


def spare(x: Tensor, *others: object) -> Tensor:
    """`x`, marked as `Spare` if neither autograd nor one of the other operands needs its values."""
    if not runs_in_numpy(x) or is_recorded(x, *others):
        return x
    for other in [each._storage for each in others if isinstance(each, Tensor)]:
        if other.allocation() == x._storage.allocation() or (
            other.is_shared and x._storage.is_shared
        ):
            return x
    return alias(x, Spare)


def _put(x: Tensor, selection: Selection, source: Operand, reduction: Primitive | None) -> Tensor:
    indices, axes, shape = selection
    if not isinstance(source, Tensor):
        source = constant(source, x.dtype, x.device)
    if source.dtype is not x.dtype:
        raise RuntimeError(
            f"{source.dtype} values cannot be put into a {x.dtype} tensor; cast them first"
        )
    dtype = x.dtype if reduction is None else x.dtype.wide
    operands = cast(x, dtype), cast(source, dtype).expand(shape), *indices
    is_plain = all(each.is_cpu and not each._meta.batch for each in operands)
    if type(operands[0]) is not Spare or not is_plain:
        return cast(apply(P.Scatter, operands, axes, reduction), x.dtype)
    check_writable(x)
    x._storage.before_write()
    base, updates, *places = (each._numpy() for each in operands)
    combine = reduction and P.COMBINE[reduction].numpy
    state.quiet_numpy.run(gathers.scatter_into, base, updates, places, axes, combine)
    return x


def select_by(x: Tensor, indices: dict[int, Tensor]) -> Selection:
    """Checked indices for some dimensions. Their common shape takes the first one's place, or leads."""
    try:
        common = broadcast_shapes(*[index._meta.shape for index in indices.values()])
    except RuntimeError as error:
        raise IndexError(f"the indices' {error}") from None
    whole = [dim for dim in range(x.ndim) if dim not in indices]
    shaping = [dim for dim, index in indices.items() if index.ndim] or [0]  # the rest act as ints
    adjacent = not any(min(shaping) < dim < max(shaping) for dim in whole)
    before = [dim for dim in whole if dim < min(shaping)] if adjacent else []
    shape = (*[x.shape[d] for d in before], *common, *[x.shape[d] for d in whole[len(before) :]])
    axes = tuple(
        [
            None if d in indices else whole.index(d) + len(common) * (d not in before)
            for d in range(x.ndim)
        ]
    )
    after = [1] * (len(whole) - len(before))
    operands = [
        i.reshape([1] * (len(shape) - len(after) - i.ndim) + [*i.shape, *after])
        for i in indices.values()
    ]
    return operands, axes, shape


def pick(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, but always a copy, so that an index with no dimensions need not be read."""
    return _take(x, select_by(x, {0: checked_index(index, x.shape[0], wrap=True)}))


def _fits(x: Tensor, dim: int, index: Tensor) -> bool:
    """An index without elements need not."""
    others = [d for d in range(x.ndim) if d != wrap_dim(dim, x.ndim)]
    return index.ndim == x.ndim and all(index.shape[d] <= x.shape[d] for d in others)


def _along(x: Tensor, dim: int, index: Tensor, name: str) -> tuple[Tensor, Selection]:
    """The part of `x` that `index` covers, and the selection within it."""
    dim = wrap_dim(dim, x.ndim)
    if not _fits(x, dim, index):
        raise RuntimeError(
            f"{name}: an index of shape {list(index.shape)} does not fit {list(x.shape)} outside dimension {dim}"
        )
    for d in range(x.ndim):
        x = x if d == dim or index.shape[d] == x.shape[d] else x.narrow(d, 0, index.shape[d])
    axes = tuple([None if d == dim else d for d in range(x.ndim)])
    return x, ([checked_index(index, x.shape[dim], error=RuntimeError)], axes, index._meta.shape)


@op
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise NotImplementedError("tcompile has no sparse gradients")
    if index.numel() == 0 and not _fits(input, dim, index):
        return covered(input, index).clone()
    if (input.ndim == 0 or index.ndim == 0) and max(input.ndim, index.ndim) <= 1:
        return gather(input.reshape(-1), dim, index.reshape(-1)).view(index.shape)
    return _take(*_along(input, dim, index, "gather"))


def covered(source: Tensor, index: Tensor) -> Tensor:
    """The part of a scatter's source that its index covers."""
    if index.numel() == 0:
        return source.reshape(-1)[:0].view(index.shape)
    have, need = source.shape or (1,), index.shape or (1,)
    if len(have) != len(need) or any(a > b for a, b in zip(need, have)):
        raise RuntimeError(
            f"scatter: an index of shape {list(index.shape)} does not fit a source of {list(source.shape)}"
        )
    if have != need:
        source = source[tuple([slice(size) for size in need])]
    return source if source.ndim == index.ndim else source.view(index.shape)


def scatter_with(
    x: Tensor, dim: int, index: Tensor, source: Operand, reduction: Primitive | None
) -> Tensor:
    if isinstance(source, Tensor):
        source = covered(source, index)
    if index.numel() == 0 and not _fits(x, dim, index):
        return x.clone()
    if (x.ndim == 0 or index.ndim == 0) and max(x.ndim, index.ndim) <= 1:
        flat = source.reshape(-1) if isinstance(source, Tensor) else source
        return scatter_with(x.reshape(-1), dim, index.reshape(-1), flat, reduction).view(x.shape)
    part, selection = _along(x, dim, index, "scatter")
    updated = _put(part, selection, source, reduction)
    if part is x:
        return updated
    result = clone_to_hold(x, updated)
    result[tuple([slice(size) for size in part.shape])] = updated
    return result


@op
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise IndexError(f"the index must have one dimension, not {index.ndim}")
    if input.ndim == 0:
        return index_select(input.view(1), dim, index).view(())
    places = checked_index(index.reshape(-1), input.size(dim))
    return _take(input, select_by(input, {wrap_dim(dim, input.ndim): places}))


@op
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    array = values(input, "the number of true elements decides a shape")
    places = wrap(np.argwhere(np.atleast_1d(array) if as_tuple else array).copy("F"))
    places = places.to(input.device)
    return places.unbind(1) if as_tuple else places


# x[...]


def _as_key(key: object) -> tuple[Any, ...]:
    """Lists and arrays become tensors here, since an operator cannot make one from data."""

    def convert(part: object) -> Any:
        if isinstance(part, list | tuple | range | np.ndarray):
            made = tensor(part)
            return made if made.numel() else made.to(dtypes.int64)
        return part

    if isinstance(key, list) and len(key) < 32 and any(_is_part(part) for part in key):
        key = tuple(key)  # as in PyTorch, a short list of anything but numbers is a whole key
    return tuple([convert(part) for part in key]) if isinstance(key, tuple) else (convert(key),)


def _is_part(item: object) -> bool:
    return item is None or item is ... or isinstance(item, slice | list | tuple | Tensor)


def _is_whole(part: object) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _is_mask(part: object) -> bool:
    return isinstance(part, Tensor) and part.dtype.kind == BOOL


def _is_one_place(part: Tensor) -> bool:
    return part.ndim == 0 and part.dtype.kind == INTEGER and not part._meta.batch


def _slice(x: Tensor, dim: int, part: slice) -> Tensor:
    size, step = x.shape[dim], 1 if part.step is None else integer(part.step)
    if step <= 0:
        raise ValueError("a slice's step must be positive; use flip() to reverse")

    def bound(value: object, default: int) -> int:
        value = default if value is None else integer(value)
        return max(value + size, 0) if value < 0 else min(value, size)

    start = bound(part.start, 0)
    return apply(
        P.Slice, (x,), dim, start, ceil_div(max(bound(part.stop, size) - start, 0), step), step
    )


def _locate(x: Tensor, key: Sequence[Any]) -> tuple[Tensor, Selection | None]:
    """The view that the key's ints and slices make, and what its tensors select from that."""
    used = sum(
        p.ndim if _is_mask(p) else not (p is None or p is ... or isinstance(p, bool)) for p in key
    )
    if used > x.ndim or sum(part is ... for part in key) > 1:
        raise IndexError(f"too many indices for a tensor of {x.ndim} dimensions")
    original, skipped, dim = x, x.ndim - used, 0
    indices: dict[int, Tensor] = {}
    for part in key:
        if isinstance(part, Tensor) and part.is_cpu and x.is_cuda:  # as in PyTorch
            part = part.to(x.device)
        if isinstance(part, Tensor) and part.dtype is dtypes.uint8:
            raise IndexError(
                "a uint8 index is ambiguous; use bool() for a mask, or long() for places"
            )
        if _is_mask(part) and part.ndim == 0:
            part = bool(part)
        if part is ...:
            dim += skipped
        elif part is None or isinstance(part, bool):
            x, dim = x.unsqueeze(dim).narrow(dim, 0, int(part is not False)), dim + 1
        elif isinstance(part, slice):
            x, dim = x if _is_whole(part) else _slice(x, dim, part), dim + 1
        elif _is_mask(part):
            if part.shape != x.shape[dim : dim + part.ndim]:
                raise IndexError(
                    f"a mask of shape {list(part.shape)} does not fit {list(x.shape)} at dimension {dim}"
                )
            indices.update(enumerate(nonzero(part, as_tuple=True), dim))
            dim += part.ndim
        elif isinstance(part, Tensor):
            indices[dim] = checked_index(part, x.shape[dim], wrap=True)
            dim += 1
        elif is_number(part) and not isinstance(part, float | np.floating):
            x = x.select(dim, part)
        else:
            raise IndexError(f"a {type(part).__name__} cannot index a tensor")
    if not indices:
        return (x.permute(tuple(range(x.ndim))) if x is original else x), None
    return x, select_by(x, indices)


@op
def _get(x: Tensor, key: tuple[object, ...]) -> Tensor:
    tensors = [part for part in key if isinstance(part, Tensor)]
    if tensors and all(_is_one_place(part) for part in tensors):
        why = "an index with no dimensions gives a view, so its value is needed; use index_select()"
        key = tuple([int(values(p, why)) if isinstance(p, Tensor) else p for p in key])
    view, selection = _locate(x, key)
    if selection is None:
        return view
    result = _take(view, selection)
    if state.operator != "_get" or all(each.is_contiguous() for each in (view, *selection[0])):
        return result
    # As in PyTorch, the dimensions that are kept whole keep their order in memory.
    indices, axes, shape = selection
    strides = [0] * len(shape)
    for axis, stride in zip(axes, view._meta.strides):
        if axis is not None:
            strides[axis] = stride
    kept = make_meta(shape, tuple(strides), view.dtype, view.device)
    return in_order(result, result_order(shape, [kept, *[index._meta for index in indices]]))


def get_item(self: Tensor, key: object) -> Tensor:
    return _get(self, _as_key(key))


def put_by_key(
    x: Tensor, key: Sequence[object], source: Tensor, reduction: Primitive | None
) -> Tensor:
    """An updated copy of `x`, for a key of tensors and whole slices."""
    view, selection = _locate(x, key)
    if selection is None or view is not x:
        raise IndexError("the indices must be tensors of integers, or masks with dimensions")
    return _put(x, selection, source, reduction)


def _lone_mask(x: Tensor, key: tuple[Any, ...]) -> Tensor | None:
    """The mask of a key such as `[:, mask]`, in which nothing else selects, shaped to broadcast."""
    places = [n for n, part in enumerate(key) if part is not ... and not _is_whole(part)]
    if len(places) != 1 or not _is_mask(mask := key[places[0]]):
        return None
    dots = [n for n, part in enumerate(key) if part is ...]
    skipped = x.ndim - mask.ndim - (len(key) - len(dots) - 1)
    dim = places[0] + (skipped - 1 if dots and dots[0] < places[0] else 0)
    if skipped < 0 or len(dots) > 1 or mask.shape != x.shape[dim : dim + mask.ndim]:
        return None
    return mask.reshape([*mask.shape] + [1] * (x.ndim - dim - mask.ndim)).to(x.device)


@op
def _set(x: Tensor, key: tuple[object, ...], value: Operand) -> None:
    source = value if isinstance(value, Tensor) else constant(value, x.dtype, x.device)
    if source.ndim == 0 and (mask := _lone_mask(x, key)) is not None:
        # One value for all: no count is needed, so the graph stays whole.
        assign(x, overwritten(x).masked_fill(mask, source))
        return
    view, selection = _locate(x, key)
    while (
        source.ndim > len(view.shape if selection is None else selection[2])
        and source.shape[0] == 1
    ):
        source = source.squeeze(0)
    if selection is not None:
        plain = source.dtype.kind != FLOAT or source.ndim == 0
        base = spare(overwritten(view), source)
        source = _put(base, selection, cast(source, x.dtype) if plain else source, None)
    assign(view, source)


def set_item(self: Tensor, key: object, value: Any) -> None:
    if not isinstance(value, Tensor) and not is_number(value):
        value = tensor(value, self.dtype)
    _set(self, _as_key(key), value)
