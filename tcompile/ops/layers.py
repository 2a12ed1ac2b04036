"""The linear maps and embeddings of `nn.functional`."""

from __future__ import annotations

import math

from ..autograd._internal import in_float32, with_derivative, with_tangents_of
from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir import primitives as P
from . import chunks
from .arguments import cast, integer
from .autocast import full_precision, lower_precision
from .chunks import in_chunks, needs_chunks, runs_in_numpy
from .creation import arange, iota
from .indexing import checked_index, scatter_with, select_by, spare
from .layouts import gives_contiguous
from .linalg import addmm
from .shape import cat
from .temporaries import gives_view

__all__ = ["bilinear", "embedding", "embedding_bag", "linear", "one_hot"]


def _is_one_addmm(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether PyTorch reshapes the input to a matrix, and the result back."""
    if bias is None or input.ndim == 2 or weight.ndim != 2 or not input.is_contiguous():
        return False
    return bias.ndim == 1 or sum(size != 1 for size in bias.shape) == 1


@gives_view(_is_one_addmm)
@op
@lower_precision
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return input @ weight.t()
    if bias.dtype is not input.dtype and weight.dtype is input.dtype:
        raise RuntimeError(f"linear needs a bias of {input.dtype}, not {bias.dtype}")
    if not input.dtype.is_half or input.ndim == 0 or weight.ndim != 2:
        return input @ weight.t() + bias
    # `addmm` adds the bias before it rounds.
    if input.ndim == 2:
        return addmm(bias, input, weight.t())
    shape, rows = (*input.shape[:-1], weight.shape[0]), math.prod(input.shape[:-1])
    if bias.ndim > 1:
        bias = bias.expand(shape).reshape(rows, shape[-1])
    return addmm(bias, input.reshape(rows, input.shape[-1]), weight.t()).view(shape)


@gives_view(lambda input1, input2, weight, bias=None: bias is None)
@op
@full_precision
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != (
        input1.size(-1),
        input2.size(-1),
    ):
        raise RuntimeError(
            f"bilinear cannot combine {list(input1.shape)} and {list(input2.shape)} by a weight of {list(weight.shape)}"
        )

    def products(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
        halves = linear(second, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
        return (halves * first.unsqueeze(-2)).sum(-1)

    elements = input1.numel() * weight.shape[0] if input1.ndim > 1 else 0
    product = in_chunks(products, 0, elements, [input1, input2], weight)
    return product if bias is None else product + bias


@with_derivative(in_float32(lambda g, b: g / b), None)
def _shared_out(x: Tensor, counts: Tensor) -> Tensor:
    return x.clone()


@op
def _limit_rows(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    places = checked_index(ids.reshape(-1), table.shape[0])
    if runs_in_numpy(table) and places.shape[0] > table.shape[0]:
        places = places.unique()
    used = table[places]
    norms = used.norm(norm_type, -1, keepdim=True)
    table[places] = used * (max_norm / (norms + 1e-7)).where(norms > max_norm, 1)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    _prepare_look_up(input, weight, padding_idx, max_norm, norm_type, sparse)
    return _look_up(input, weight, padding_idx, scale_grad_by_freq)


def _prepare_look_up(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    sparse: bool,
) -> None:
    """Checks the arguments, and shortens the rows that are longer than `max_norm`."""
    if weight.ndim != 2 or input.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(
            f"embedding needs int32 or int64 ids and a matrix, not {input._meta} and {weight._meta}"
        )
    if sparse:
        raise NotImplementedError("sparse gradients are not supported; pass sparse=False")
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise AssertionError(f"padding_idx {padding_idx} is outside the table of {rows} rows")
    if max_norm is not None:  # an operator of its own, so that a tape sees a write without history
        _limit_rows(weight.detach(), input, max_norm, norm_type)


@op
@gives_contiguous
def _look_up(
    input: Tensor, weight: Tensor, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    rows = weight.shape[0]
    ids = checked_index(input, rows)
    indices, axes, shape = select_by(weight, {0: ids})
    found = apply(P.Gather, (weight, *indices), axes, shape)
    plain = found
    if scale_grad_by_freq:
        counts = ids.new_zeros(rows).index_add(0, ids.flatten(), ids.new_ones(ids.numel()))
        found = _shared_out(found, counts[indices[0]])
    if padding_idx is not None:
        found = found.where(indices[0] != padding_idx % rows, found.detach())
    return with_tangents_of(found, plain)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f'mode must be "sum", "mean" or "max", not {mode!r}')
    if input.ndim != (2 if offsets is None else 1) or (offsets is not None and offsets.ndim != 1):
        raise ValueError("embedding_bag takes a matrix of ids, or a vector of them and of offsets")
    if weight.ndim != 2:
        raise ValueError(f"the weight must be a matrix, not {list(weight.shape)}")
    if mode == "max" and scale_grad_by_freq:
        raise ValueError('scale_grad_by_freq does not go with mode="max"')
    if per_sample_weights is not None and per_sample_weights.shape != input.shape:
        raise ValueError(f"per_sample_weights must be {list(input.shape)}, as the ids are")
    if per_sample_weights is not None and mode != "sum":
        raise NotImplementedError('per_sample_weights needs mode="sum"')
    _prepare_look_up(input, weight, padding_idx, max_norm, norm_type, sparse)
    padding = None if padding_idx is None else padding_idx % weight.shape[0]
    options = include_last_offset, padding, scale_grad_by_freq
    return _into_bags(weight, input, offsets, mode, per_sample_weights, *options)


def _batches(table: Tensor, count: int) -> list[slice]:
    """Slices of `count` rows to look up. Eager takes a few at a time, where a graph fuses them."""
    if not needs_chunks(table, count * table.shape[1]):
        return [slice(None)]
    rows = max(chunks.CHUNK // table.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, count, rows)]


@with_derivative(
    lambda g, a_shape, b, c, d: _summed_rows(g, b, d, c, a_shape[0]),
    lambda g, a, c, d: cat([(g[d[s]] * a[c[s]]).sum(1) for s in _batches(a, c.shape[0])]),
    None,
    None,
)
def _summed_rows(
    table: Tensor, scales: Tensor | None, sources: Tensor, targets: Tensor, count: int
) -> Tensor:
    """`count` rows, in a wide type. To each target, the table's row at its source is added."""
    total = table.new_zeros((count, table.shape[1]), dtype=table.dtype.wide)
    for part in _batches(table, sources.shape[0]):
        rows = cast(table[sources[part]], total.dtype)
        rows = rows if scales is None else rows * cast(scales[part, None], total.dtype)
        total = spare(total).index_add(0, targets[part], rows)
    return total


def _largest_rows(table: Tensor, ids: Tensor, bags: Tensor, count: int) -> Tensor:
    """The largest entries of each bag's rows.

    As in PyTorch, only the first of equal entries gets a gradient.
    """
    values, length = table.detach(), ids.shape[0]
    peaks = values.new_full((count, table.shape[1]), -math.inf)
    firsts, places = ids.new_full(peaks.shape, length - 1), iota((length, 1), ids.device)
    for part in _batches(table, length):
        rows = values[ids[part]]
        peaks = scatter_with(spare(peaks), 0, bags[part, None].expand(rows.shape), rows, P.Max)
    for part in _batches(table, length):
        rows = values[ids[part]]
        own = places[part].where((rows == peaks[bags[part]]) | rows.isnan(), length - 1)
        firsts = scatter_with(spare(firsts), 0, bags[part, None].expand(own.shape), own, P.Min)
    return table.gather(0, ids[firsts])


@op
def _into_bags(
    table: Tensor,
    input: Tensor,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding: int | None,
    scale_grad_by_freq: bool,
) -> Tensor:
    ids, length = checked_index(input.flatten(), table.shape[0]), input.numel()
    if scale_grad_by_freq:
        counts = ids.new_zeros(table.shape[0]).index_add(0, ids, ids.new_ones(length))
        table = _shared_out(table, counts.clamp(min=1)[:, None])
    if offsets is None:
        offsets, include_last_offset = (
            arange(input.shape[0], device=ids.device) * input.shape[1],
            False,
        )
    # Offsets that do not start at 0 give a bag of -1, which index_add refuses.
    marks = offsets.new_zeros(length + 1).index_add(0, offsets, offsets.new_ones(offsets.shape))
    bags, count = marks[:length].cumsum(0) - 1, offsets.shape[0] - include_last_offset
    if padding is not None:  # padding goes into a last bag, which is dropped
        bags = bags.masked_fill(ids == padding, count)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, bags.new_ones(length))[:count, None]
    if mode == "max" and length != 0:
        result = _largest_rows(table, ids, bags, count + 1)
    else:
        scales = None if per_sample_weights is None else per_sample_weights.reshape(length)
        result = _summed_rows(table, scales, ids, bags, count + 1)
    result = result[:count] / sizes.clamp(min=1) if mode == "mean" else result[:count]
    return cast(result.where(sizes > 0, 0), table.dtype)


@op
@gives_contiguous
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    classes = int(tensor.max()) + 1 if num_classes == -1 else integer(num_classes)
    labels = checked_index(tensor, classes, error=RuntimeError)
    return cast(labels.unsqueeze(-1) == arange(classes, device=tensor.device), dtypes.int64)
