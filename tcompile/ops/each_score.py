"""Runs a function that is written for one attention score on all the scores at once.

A value that varies from score to score has four leading dimensions, for the batch, the head, the
query and the key. Any after those are its own, as in `bias[h]`. Broadcasting gives a pointwise
operator its meaning, and indexing is rewritten. Any other operator would mix the scores, and is
refused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import gt
from typing import Any

from ..core.state import state
from ..core.tensor import Tensor
from ..ir.dtypes import INTEGER
from ..ir.layout import broadcast_shapes
from . import convert, pointwise
from .arguments import DeviceLike
from .creation import arange

LEADING = 4
_WHOLE = slice(None)
# Their operators treat every element alike, whatever the operands' ranks.
_ELEMENTWISE_MODULES = (pointwise.__name__, convert.__name__)


def positions(shape: Sequence[int], device: DeviceLike) -> list[Tensor]:
    """For each of the four dimensions, the places along it, shaped to broadcast."""
    return [
        arange(size, device=device).view([size if d == dim else 1 for d in range(LEADING)])
        for dim, size in enumerate(shape)
    ]


def required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(each.default is each.empty for each in parameters)


def for_each_score(what: str, function: Callable[..., Any], args: Sequence[Tensor]) -> Tensor:
    """`function(*args)`, which broadcasts to the scores. The arguments end with the `positions`.

    `what` names it in errors.
    """
    outer, lifter = state.lifter, _Lifter(what, args)
    state.lifter = lifter.call
    try:
        result = function(*args)
    finally:
        state.lifter = outer
    if not isinstance(result, Tensor):
        raise TypeError(f"{what} must return a tensor, not {type(result).__name__}")
    if lifter.own_rank(result):
        shape = result.shape[-lifter.own_rank(result) :]
        raise ValueError(f"{what} must return one value, not a tensor of shape {list(shape)}")
    return result


class _Lifter:
    def __init__(self, what: str, args: Sequence[Tensor]) -> None:
        self._what, self._modes = what, (state.tape, state.tracer)
        self._args, self._varying = set(map(id, args)), {id(x): x for x in args}
        self._dim_of = {id(x): dim for dim, x in enumerate(args[-LEADING:])}
        # For `bias[h]`, the tensor and the key, so that `bias[h][q]` is one gather.
        self._picked: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}

    def _varies(self, x: object) -> bool:
        return id(x) in self._varying

    def own_rank(self, x: Tensor) -> int:
        return x.ndim - LEADING * self._varies(x)

    def _refusal(self, use: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self._what} cannot {use}: its arguments may only go through pointwise operators, "
            "and index other tensors"
        )

    def call(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        state.lifter = None
        try:
            given = [*args, *kwargs.values()]
            given += [x for each in given if isinstance(each, tuple | list) for x in each]
            # Other modes mean that a graph break is running what was recorded before.
            if self._modes != (state.tape, state.tracer) or not any(map(self._varies, given)):
                return operator(*args, **kwargs)
            if operator.__name__ == "_get":
                result = self._index(*args)
            else:
                tensors = [x for x in given if isinstance(x, Tensor)]
                result = self._pointwise(operator, args, kwargs, tensors)
            self._varying[id(result)] = result
            return result
        finally:
            state.lifter = self.call

    def _pointwise(
        self, operator: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Tensor:
        refusal = self._refusal(f"call {operator.__name__.strip('_')}")
        if operator.__name__.endswith("_"):
            if id(tensors[0]) in self._args or not self._varies(tensors[0]):
                raise self._refusal("change an argument, or a tensor from outside, in place")
            self._picked.pop(id(tensors[0]), None)
        rank = max(map(self.own_rank, tensors))
        parameters = inspect.signature(operator).parameters
        # With a second tensor, `max(input, dim)` is the pointwise one.
        runs_along = len(tensors) == 1 and ("dim" in parameters or "dims" in parameters)
        if runs_along or (rank and operator.__module__ not in _ELEMENTWISE_MODULES):
            raise refusal
        varying = next(filter(self._varies, tensors))

        def aligned(x: Any) -> Any:
            if self._varies(x) and self.own_rank(x) < rank:
                return x[(*[_WHOLE] * LEADING, *[None] * (rank - self.own_rank(x)))]
            # Among scalars the widest dtype wins. Beside a tensor with dimensions it would not.
            is_scalar = isinstance(x, Tensor) and not rank and not x.ndim
            if is_scalar and any(y.dtype.itemsize < x.dtype.itemsize for y in rivals(x)):
                return x.to(varying.device).view([1] * LEADING)
            return x

        def rivals(x: Tensor) -> list[Tensor]:
            return [y for y in tensors if self._varies(y) and y.dtype.kind == x.dtype.kind]

        args, kwargs = list(map(aligned, args)), {name: aligned(x) for name, x in kwargs.items()}
        result = operator(*args, **kwargs)
        shapes = [x.shape for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if not isinstance(result, Tensor) or result.shape != broadcast_shapes(*shapes):
            raise refusal
        return result

    def _index(self, x: Tensor, key: tuple[object, ...]) -> Tensor:
        for part in key:
            if isinstance(part, Tensor) and (self.own_rank(part) or part.dtype.kind != INTEGER):
                raise self._refusal("index with a mask, or with several places at once")
            if part is None or isinstance(part, bool):
                raise self._refusal(f"index with {part}")
        if id(x) in self._picked:
            x, before = self._picked[id(x)]
            key = (*before, *key)
        dots = [n for n, part in enumerate(key) if part is ...]
        if len(dots) > 1 or len(key) - len(dots) > self.own_rank(x):
            raise IndexError(f"too many indices for a tensor of {self.own_rank(x)} dimensions")
        if dots:
            skipped = [_WHOLE] * (self.own_rank(x) - len(key) + 1)
            key = (*key[: dots[0]], *skipped, *key[dots[0] + 1 :])

        # First the ints and slices, as a view. Then one gather, from that view's first dimensions.
        leading = LEADING * self._varies(x)
        view = x[(*[_WHOLE] * leading, *[_WHOLE if isinstance(p, Tensor) else p for p in key])]
        kept = [part for part in key if isinstance(part, Tensor | slice)]
        dims = [leading + n for n, part in enumerate(kept) if isinstance(part, Tensor)]
        if not dims:
            return view
        view = view.movedim(dims, list(range(leading, leading + len(dims))))
        indices = [part for part in key if isinstance(part, Tensor)]
        result = None if leading else self._spread(view, indices)
        if result is None:
            result = view[(*positions(x.shape[:leading], x.device), *indices)]
        if not any(isinstance(part, slice) for part in key):
            self._picked[id(result)] = x, key
        return result

    def _spread(self, x: Tensor, indices: list[Tensor]) -> Tensor | None:
        """`x[indices]` with no gather, if those are different ones of the positions, as in
        `bias[h, q, kv]`. Then a kernel reads `x` itself, and its gradient needs no scatter."""
        dims = [self._dim_of.get(id(index), -1) for index in indices]
        sizes = [index.numel() for index in indices]
        if -1 in dims or len(set(dims)) < len(dims) or any(map(gt, sizes, x.shape)):
            return None
        x = x[tuple(map(slice, sizes))]
        x = x.movedim(list(range(len(dims))), [sorted(dims).index(dim) for dim in dims])
        return x[tuple(_WHOLE if dim in dims else None for dim in range(LEADING))].clone()
