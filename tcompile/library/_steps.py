"""Puts a call of the user's code into the graph that is being traced. See `ir/user.py`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ..core.state import NeedsValue, state
from ..core.storage import Storage
from ..core.tensor import Tensor
from ..core.tracing import OVERLAPPING_WRITE
from ..ir import primitives as P
from ..ir.dtypes import int64
from ..ir.extern import Strided
from ..ir.graph import Builder, Node
from ..ir.layout import (
    Meta,
    Shape,
    contiguous_strides,
    inverse,
    may_overlap,
    memory_order,
    permuted,
)
from ..ir.sym import Symbolic
from ..ir.user import Callee, Start, UserRoutine


def trace_call(
    callee: Callee,
    tensors: Sequence[Tensor],
    numbers: Any,
    written: Collection[int],
    results: Sequence[Meta] = (),
    unset: Collection[int] = (),
) -> list[Tensor]:
    """Changes the fake tensors at the places in `written`, but not their versions, and gives new ones
    for the `results`, which must be dense. The values of those in `unset` do not matter."""
    tracer = state.tracer
    assert tracer is not None
    if not (written or results):
        raise NeedsValue(f"{callee.name} writes no tensor, so it is called for its other effects")
    build, wholes = tracer.build, {x._storage: tracer.whole(x._storage) for x in tensors}
    changed = list(dict.fromkeys(tensors[place]._storage for place in sorted(written)))
    blank = {tensors[place]._storage for place in unset}
    operands: dict[Storage, Node] = {}
    starts, with_gaps = {}, []
    for storage, whole in wholes.items():
        value, meta = tracer.value(whole), whole._meta
        if storage in changed and may_overlap(meta.shape, meta.strides):
            raise NeedsValue(OVERLAPPING_WRITE)
        if storage in changed and storage in blank:
            starts[storage] = Start()
        elif (
            storage in changed and value.op is P.Full and not isinstance(value.fill_value, Symbolic)
        ):
            starts[storage] = Start(fill=value.fill_value)
        elif storage not in changed and value.op is P.Input and not meta.is_dense():
            with_gaps.append(len(operands))
            operands[storage] = value
        else:
            starts[storage] = Start(operand=len(operands))
            operands[storage] = _flat(build, value, meta)

    buffers = {storage: place for place, storage in enumerate(operands)}
    buffers |= {storage: place for place, storage in enumerate(changed, len(operands))}
    first_new = len(operands) + len(changed)
    routine = UserRoutine(
        callee,
        next(tracer.user_calls),
        (*(buffers[x._storage] for x in tensors), *range(first_new, first_new + len(results))),
        (*(starts[storage] for storage in changed), *[Start()] * len(results)),
        tuple(with_gaps),
    )
    metas = [*(wholes[storage]._meta for storage in changed), *results]
    layouts = tuple(map(_memory_of, metas))
    offsets = (*(x._offset * x.dtype.itemsize for x in tensors), *[0] * len(results))
    node = build(P.Extern, list(operands.values()), routine, layouts, (offsets, numbers))
    made = []
    for number, (meta, layout) in enumerate(zip(metas, layouts)):
        memory = build(P.Result, [node], layout.shape, layout.dtype, number)
        if number < len(changed):
            tracer.overwrite(wholes[changed[number]], _shown(build, memory, meta))
        else:
            made.append(tracer.in_memory(meta, memory, _order(meta)))
    tracer.calls_custom_ops |= not callee.is_kernel
    return made


def _order(meta: Meta) -> Shape:
    is_plain = meta.is_contiguous()
    return tuple(range(len(meta.shape))) if is_plain else memory_order(meta.shape, [meta])


def _memory_of(meta: Meta) -> Strided:
    shape = permuted(meta.shape, _order(meta)) if meta.is_dense() else (meta.span(),)
    return Strided(shape, contiguous_strides(shape), meta.dtype)


def _flat(build: Builder, value: Node, meta: Meta) -> Node:
    """The memory of a tensor with these values. Any gaps in it have zeros."""
    if meta.is_dense():
        return build(P.Reshape, [build(P.Permute, [value], _order(meta))], (meta.numel,))
    zeros = build(P.Full, (), (meta.span(),), meta.dtype, 0)
    values = build(P.Reshape, [value], (meta.numel,))
    return build(P.Scatter, [zeros, values, _places(build, meta)], (None,), None)


def _shown(build: Builder, memory: Node, meta: Meta) -> Node:
    """The values of a tensor with this memory."""
    if meta.is_dense():
        return build(P.Permute, [memory], inverse(_order(meta)))
    values = build(P.Gather, [memory, _places(build, meta)], (None,), (meta.numel,))
    return build(P.Reshape, [values], meta.shape)


def _places(build: Builder, meta: Meta) -> Node:
    """A node with each element's offset in memory, flattened."""
    total = build(P.Full, (), meta.shape, int64, 0)
    for dim, (size, stride) in enumerate(zip(meta.shape, meta.strides)):
        along = build(P.Iota, (), (size, *[1] * (len(meta.shape) - dim - 1)))
        total = build(P.Add, [total, build(P.Mul, [along, build.constant(stride, int64)])])
    return build(P.Reshape, [total], (meta.numel,))
