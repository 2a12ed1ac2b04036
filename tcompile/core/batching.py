"""The batching rule of each primitive, on which `vmap` stands.

A batched tensor has the shape and strides of one sample, and its metadata lists the dimensions
that are hidden. So operators and autograd see one sample, and need not know of `vmap`. Only here is
a primitive applied to the whole: the same memory, with the hidden dimensions in front.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..ir import primitives as P
from ..ir.layout import BatchDim, Device, Level, Meta, Shape, make_meta
from ..ir.primitives import Axes, Kind, Primitive
from ..ir.sym import same
from .dispatch import Parameters, Result, apply, infer, make_view, seams, write_values
from .state import state
from .tensor import INFERENCE, Operand, Tensor, alias

Sizes = dict[Level, int]  # of the hidden dimensions, in their order


def _between_levels(name: str, *parameters: str) -> Primitive:
    return Primitive(name, Kind.BATCH, P.no_value, P.no_value, parameters)


Hide = _between_levels("hide", "level")  # A view that hides the first dimension.
Reveal = _between_levels("reveal", "level", "size")  # A view that has that dimension first.
Spread = _between_levels("spread", "levels_and_sizes")  # A copy for each sample.


def hide(x: Tensor, level: Level) -> Tensor:
    return apply(Hide, (x,), level)


def reveal(x: Tensor, level: Level) -> Tensor:
    return apply(Reveal, (x,), level, batch_sizes([x])[level])


def levels_of(x: Tensor) -> list[Level]:
    return [dim.level for dim in x._meta.batch]


def batch_sizes(operands: Sequence[object]) -> Sizes:
    """The size at each level at which any of the operands is batched."""
    dims = [dim for x in operands if isinstance(x, Tensor) for dim in x._meta.batch]
    return dict(sorted({level: size for level, size, _ in dims}.items()))


def batched_like(x: Tensor, like: Meta, but: Collection[Level] = ()) -> Tensor:
    """`x`, or a copy for each sample if it lacks a dimension that `like` hides."""
    missing = [(level, size) for level, size, _ in like.batch if level not in (*levels_of(x), *but)]
    return apply(Spread, (x,), tuple(missing)) if missing else x


def clone_to_hold(x: Tensor, *others: object) -> Tensor:
    """A copy of `x` that is batched wherever the others are, so it can take their values."""
    for other in others:
        x = batched_like(x, other._meta) if isinstance(other, Tensor) else x
    return x.clone()


# Between a sample and the whole


def whole_meta(meta: Meta) -> Meta:
    _, sizes, strides = zip(*meta.batch)
    return make_meta(sizes + meta.shape, strides + meta.strides, meta.dtype, meta.device)


def _sample_meta(whole: Meta, levels: Sequence[Level]) -> Meta:
    batch, count = tuple(map(BatchDim, levels, whole.shape, whole.strides)), len(levels)
    return make_meta(whole.shape[count:], whole.strides[count:], whole.dtype, whole.device, batch)


def _whole(x: Tensor) -> Tensor:
    """The same memory with its hidden dimensions in front, and no history."""
    whole = alias(x)
    if x._meta.batch:
        whole._meta = whole_meta(x._meta)
    return whole


def _aligned(x: Tensor, sizes: Sizes, rank: int = 0) -> Tensor:
    """The whole, with a dimension for each level and at least `rank` more. New ones have size 1."""
    own = batch_sizes([x])
    shape = (*[own.get(level, 1) for level in sizes], *[1] * (rank - x.ndim), *x._meta.shape)
    whole = _whole(x)
    return whole if len(shape) == whole.ndim else apply(P.Reshape, (whole,), shape)


def _expanded(x: Tensor, sizes: Sizes) -> Tensor:
    """The whole, repeated along the levels that it lacks."""
    if len(x._meta.batch) == len(sizes):
        return _whole(x)
    return apply(P.Expand, (_aligned(x, sizes),), (*sizes.values(), *x._meta.shape))


def _shifted(dims: Sequence[int | None], count: int) -> Axes:
    return tuple([None if dim is None else dim + count for dim in dims])


def _behind_batch(order: Sequence[Any], count: int) -> tuple[Any, ...]:
    return (*range(count), *_shifted(order, count))


# The rules. Each takes the primitive, the sizes, the operands and the parameters, and gives the whole.

Rule = Callable[..., Tensor]


def _pointwise(
    primitive: Primitive,
    sizes: Sizes,
    operands: Sequence[Operand],
    *params: Any,
    device: Device | None,
) -> Tensor:
    """The rule of pointwise primitives: line up the operands' hidden dimensions, and broadcast."""
    rank = max([x.ndim for x in operands if isinstance(x, Tensor)])
    if primitive is P.Random and batch_sizes(operands[:1]):
        # Kernels take one key, so the samples' keys move their counters.
        keys, counters = [_aligned(x, sizes, rank) for x in operands if isinstance(x, Tensor)]
        return apply(P.Random, (keys.sum(), counters + keys.to(counters.device)))

    def broadcastable(x: Operand) -> Operand:
        if not isinstance(x, Tensor):
            return x
        if not x._meta.batch:
            return _whole(x)
        # A CPU tensor may meet one from elsewhere only while it has no dimensions.
        return _aligned(x, sizes, rank).to(x.device if primitive is P.Copy else device)

    if primitive is P.Copy:
        (order,) = params
        params = (_behind_batch(order, len(sizes)),)
    return apply(primitive, list(map(broadcastable, operands)), *params, device=device)


def _with_params(change: Callable[..., tuple[Any, ...]]) -> Rule:
    """A rule that only shifts the parameters, as `change(batch_shape, *params)` says."""

    def rule(
        primitive: Primitive, sizes: Sizes, operands: Sequence[Tensor], *params: object
    ) -> Tensor:
        wholes = [_expanded(x, sizes) for x in operands]
        return apply(primitive, wholes, *change(tuple(sizes.values()), *params))

    return rule


def _expand(primitive: Primitive, sizes: Sizes, operands: Sequence[Tensor], shape: Shape) -> Tensor:
    return apply(P.Expand, (_aligned(operands[0], sizes, len(shape)),), (*sizes.values(), *shape))


def _matmul(
    primitive: Primitive, sizes: Sizes, operands: Sequence[Tensor], *params: object
) -> Tensor:
    """Samples that share the other matrix become more rows of one product."""
    a, b = operands
    last = next(reversed(sizes))
    if a.ndim == 2 and last not in levels_of(a) and same(b.shape[1], 1):  # a matrix times vectors
        return _matmul(primitive, sizes, (_transposed(b), _transposed(a)), *params).mT
    kept = dict(sizes)
    while a.ndim == 2 and kept and next(reversed(kept)) not in levels_of(b):
        kept.popitem()
    left, right = _expanded(a, sizes), _expanded(b, kept)
    if len(kept) == len(sizes):
        return apply(P.Matmul, (left, right), *params)
    rows = left.reshape(*kept.values(), math.prod(left.shape[len(kept) : -1]), a.shape[1])
    return apply(P.Matmul, (rows, right), *params).view(*left.shape[:-1], b.shape[1])


def _transposed(x: Tensor) -> Tensor:
    return alias(x).mT


def _gather(
    primitive: Primitive, sizes: Sizes, operands: Sequence[Tensor], axes: Axes, shape: Shape
) -> Tensor:
    source, *indices = operands
    axes = (*map(list(sizes).index, levels_of(source)), *_shifted(axes, len(sizes)))
    wholes = [_whole(source), *[_aligned(index, sizes) for index in indices]]
    return apply(P.Gather, wholes, axes, (*sizes.values(), *shape))


def _scatter(
    primitive: Primitive,
    sizes: Sizes,
    operands: Sequence[Tensor],
    axes: Axes,
    combine: Primitive | None,
) -> Tensor:
    base, values, *indices = operands
    wholes = [_expanded(base, sizes), _expanded(values, sizes)]
    wholes += [_aligned(index, sizes) for index in indices]
    return apply(P.Scatter, wholes, _behind_batch(axes, len(sizes)), combine)


def _one_by_one(
    primitive: Primitive, sizes: Sizes, operands: Sequence[Tensor], *params: object
) -> Tensor:
    """Apply the primitive to each sample in turn, for one that takes no batch dimensions."""
    count = math.prod(sizes.values())
    samples = [_expanded(x, sizes).reshape(count, *x.shape) for x in operands]
    results = [apply(primitive, [x[n] for x in samples], *params) for n in range(count)]
    return apply(P.Cat, [x.unsqueeze(0) for x in results], 0).unflatten(0, list(sizes.values()))


_along_dims = _with_params(lambda batch, dims: (_shifted(dims, len(batch)),))
_along_dim = _with_params(lambda batch, dim, *rest: (dim + len(batch), *rest))
_along_last = _with_params(lambda batch, *params: params)
_scan = _with_params(lambda batch, *params: (*params[:-2], params[-2] + len(batch), params[-1]))

_RULES: dict[Primitive, Rule] = {
    P.Permute: _with_params(lambda batch, order: (_behind_batch(order, len(batch)),)),
    P.Reshape: _with_params(lambda batch, shape: ((*batch, *shape),)),
    P.Expand: _expand,
    **dict.fromkeys([P.Slice, P.Window, P.Cat], _along_dim),
    **dict.fromkeys([P.Flip, *P.COMBINE], _along_dims),
    **dict.fromkeys([P.Diagonal, *P.ORDERS], _along_last),
    **dict.fromkeys(P.SCANS, _scan),
    P.Matmul: _matmul,
    P.Gather: _gather,
    P.Scatter: _scatter,
}


def _moved_between_levels(primitive: Primitive, x: Tensor, params: tuple[Any, ...]) -> Tensor:
    level, *_ = params
    levels, whole = levels_of(x), _whole(x)
    if primitive is Hide:
        assert level not in levels
        levels = sorted([*levels, level])
        whole = whole.movedim(len(levels) - 1, levels.index(level))
    else:
        whole = whole.movedim(levels.index(level), len(levels) - 1)
        levels.remove(level)
    return _as_view(x, whole, levels, primitive, params)


def _as_view(
    x: Tensor,
    whole: Tensor,
    levels: Sequence[Level],
    primitive: Primitive,
    params: tuple[object, ...],
) -> Tensor:
    meta, tracked = _sample_meta(whole._meta, levels), not x._flags & INFERENCE
    offset = whole._offset - x._offset
    result = make_view(x, meta, offset, ((primitive, params),), tracked and state.grad_enabled)
    result._fake_steps = whole._fake_steps
    return result


def _batched(
    primitive: Primitive, operands: Sequence[Any], params: tuple[Any, ...], device: Device | None
) -> Tensor:
    """Apply a primitive to batched operands by its rule, and give the result as a batched tensor."""
    if primitive is Hide or primitive is Reveal:
        return _moved_between_levels(primitive, operands[0], params)
    sizes = batch_sizes(operands)
    if primitive is Spread:
        (added,) = params
        sizes = dict(sorted({**sizes, **dict(added)}.items()))
        whole, order = _expanded(operands[0], sizes), None
    elif primitive.strides is not None:
        whole = _RULES[primitive](primitive, sizes, operands, *params)
        return _as_view(operands[0], whole, list(sizes), primitive, params)
    else:
        metas = [x._meta if isinstance(x, Tensor) else None for x in operands]
        sample = infer(primitive, metas, params, device)
        order, device = sample.order, sample.meta.device
        if primitive.kind is Kind.POINTWISE:
            whole = _pointwise(primitive, sizes, operands, *params, device=device)
        else:
            whole = _RULES.get(primitive, _one_by_one)(primitive, sizes, operands, *params)
    # Each sample lies as it would without `vmap`, since operators and users count on that.
    order = _behind_batch(order or range(whole.ndim - len(sizes)), len(sizes))
    if primitive is Spread or not whole._meta.lies_in_order(order):
        whole = apply(P.Copy, (whole,), order)
    result = alias(whole)
    result._meta, result._array = _sample_meta(whole._meta, list(sizes)), None
    return result


def _batched_write(destination: Tensor, source: Tensor) -> None:
    sizes = batch_sizes([destination])
    if not sizes.keys() >= set(levels_of(source)):
        raise RuntimeError(
            "vmap: values that differ from sample to sample cannot be written into a tensor that "
            "the samples share. Use the out-of-place operator, or make the tensor from a batched "
            "one, with zeros_like() or new_zeros(). For running statistics, turn "
            "track_running_stats off, or call eval()."
        )
    write_values(
        _whole(destination), _aligned(source, sizes, destination.ndim).to(destination.device)
    )


def _below_transforms(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run the function with transforms and autocast off, since those act on samples."""

    def below(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        modes = state.transforms, state.autocast
        state.transforms = state.autocast = None
        try:
            return function(*args, **kwargs)
        finally:
            state.transforms, state.autocast = modes

    return below


def _checked_batched(
    primitive: Primitive,
    operands: Sequence[Operand],
    params: tuple[object, ...],
    device: Device | None,
) -> Tensor:
    """`_batched`, but an error for a tensor that has escaped from its `vmap`.

    A backward may still compute on such a tensor, and its tangents need views and copies.
    """
    computes = primitive.kind not in (Kind.VIEW, Kind.BATCH) and primitive is not P.Copy
    if computes and state.backward_pass is None and state.tracer is None:
        running = () if state.transforms is None else state.transforms.mapped
        if not batch_sizes(operands).keys() <= set(running):
            raise RuntimeError(
                "vmap: a tensor has escaped from the mapped function, and is used after it. "
                "Return it from the function instead."
            )
    return _on_wholes(primitive, operands, params, device)


_on_wholes = _below_transforms(_batched)
seams.batched = _checked_batched
seams.batched_write = _below_transforms(_batched_write)
