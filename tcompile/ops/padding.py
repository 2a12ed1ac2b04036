"""`nn.functional.pad`."""

from __future__ import annotations

from collections.abc import Sequence

from ..autograd._internal import shifted
from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.layout import contiguous_strides, with_size
from ..ir.sym import may_vanish, same_shape
from .arguments import checked_tensor, constant, integers
from .autocast import full_precision
from .creation import iota
from .layouts import in_image_format, is_channels_last, laid_out, laid_out_like

__all__ = ["pad"]


_for_autocast = full_precision(lambda x: x)


def _cropped(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    if before >= 0 and after >= 0:
        return x
    start = max(-before, 0)
    length = x.shape[dim] - start + min(after, 0)
    if length < 0:
        raise RuntimeError(f"a padding of {before} and {after} takes more than {x.shape[dim]} away")
    return x.narrow(dim, start, length)


def _joined(pieces: list[Tensor], dim: int) -> Tensor:
    filled = [x for x in pieces if x.shape[dim] != 0 or x.requires_grad] or pieces[:1]
    return filled[0] if len(filled) == 1 else apply(P.Cat, filled, dim)


def _are_slight(x: Tensor, dim: int, before: int, after: int) -> bool:
    """Whether the amounts may be 0 or 1 in another call of this graph. They leave some of `x`."""
    if not (may_vanish(before) or may_vanish(after)):
        return False
    return all(x.shape[dim] + amount > 0 for amount in (before, after, before + after))


def padded(x: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
    """Pad both ends of one dimension with a constant. A negative amount crops. May return a view."""
    if _are_slight(x, dim, before, after):
        return shifted(x, dim, before, x.shape[dim] + before + after, value)
    x = _cropped(x, dim, before, after)

    def border(size: int) -> list[Tensor]:
        shape = with_size(x.shape, dim, size)
        return [constant(value, x.dtype, x.device, shape)] if size > 0 else []

    return _joined([*border(before), x, *border(after)], dim)


def _looked_up(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """`_continued` as one gather, which has no piece that could be empty."""
    last, length = x.shape[dim] - 1, x.shape[dim] + before + after
    places = iota(with_size((1,) * x.ndim, dim, length), x.device) - before
    if mode == "reflect":
        places = last - (last - places.abs()).abs()
    else:
        places = places % (last + 1) if mode == "circular" else places.clamp(0, last)
    axes = tuple([None if each == dim else each for each in range(x.ndim)])
    return apply(P.Gather, (x, places), axes, with_size(x._meta.shape, dim, length))


def _continued(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """Padded with its own elements."""
    if _are_slight(x, dim, before, after) and before >= 0 and after >= 0:
        most = x.shape[dim] - (mode == "reflect")
        if mode == "replicate" or (before <= most and after <= most):
            return _looked_up(x, dim, before, after, mode)
    if mode == "circular":
        x, before, after = _cropped(x, dim, before, after), max(before, 0), max(after, 0)
    size, first, last = x.shape[dim], max(before, 0), max(after, 0)
    if size == 0 or (mode != "replicate" and max(first, last) > size - (mode == "reflect")):
        raise RuntimeError(
            f"a dimension of size {size} is too short for {mode} padding of {before} and {after}"
        )
    if mode == "reflect":
        ends = [x.narrow(dim, at, n).flip(dim) for at, n in ((1, first), (size - 1 - last, last))]
    elif mode == "circular":
        ends = [x.narrow(dim, size - first, first), x.narrow(dim, 0, last)]
    else:
        ends = [
            x.narrow(dim, at, 1).expand(with_size(x.shape, dim, n))
            for at, n in ((0, first), (size - 1, last))
        ]
    return _cropped(_joined([ends[0], x, ends[1]], dim), dim, before, after)


def _pad_layout(result: Tensor, input: Tensor, *options: object) -> Tensor:
    mode = next((each for each in options if isinstance(each, str)), "constant")
    amounts = next(each for each in options if isinstance(each, tuple | list))
    is_plain = same_shape(input._meta.strides, contiguous_strides(input._meta.shape))
    if mode == "constant" and not is_plain and all(amount <= 0 for amount in amounts):
        return laid_out_like(result, input)
    keeps = mode == "constant" or (mode != "circular" and not input.is_cuda)
    return in_image_format(result, keeps and is_channels_last(input))


@op
@laid_out(_pad_layout)
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    x, amounts = checked_tensor(input), integers([pad])
    count = len(amounts) // 2
    if len(amounts) % 2 or count > x.ndim:
        raise RuntimeError(
            f"pad takes two amounts for each of at most {x.ndim} dimensions, not {list(amounts)}"
        )
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(
            f'mode must be "constant", "reflect", "replicate" or "circular", not {mode!r}'
        )
    if mode != "constant" and value is not None and value != 0:
        raise RuntimeError(f"{mode} padding takes no value")
    if mode != "constant" and (count == 0 or x.ndim - count not in (1, 2)):
        raise NotImplementedError(
            f"{mode} padding needs amounts for all but the first one or two of {x.ndim} dimensions"
        )
    if mode in ("reflect", "replicate"):
        x = _for_autocast(x)
    fill = 0 if value is None else value
    for number in range(count):
        ends = x.ndim - 1 - number, amounts[2 * number], amounts[2 * number + 1]
        x = padded(x, *ends, fill) if mode == "constant" else _continued(x, *ends, mode)
    return x.clone() if x is input or x._view is not None else x
