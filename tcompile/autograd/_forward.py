"""Forward mode: each primitive's result gets a tangent, from the formulas that backward uses.

A pointwise formula multiplies by a diagonal Jacobian, so it serves both directions as it is. Any
other is linear in its gradient, so differentiating it gives its transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.batching import Spread, batch_sizes
from ..core.dispatch import Differentiable, apply, seams
from ..core.state import changed_modes, state
from ..core.tensor import INFERENCE, Operand, Tensor
from ..ir import primitives as P
from ..ir.layout import Meta
from ..ir.primitives import Kind, Primitive
from ._api import filled_like
from ._derivative import arguments_of, formulas_of
from ._engine import conform, run_backward
from ._levels import only_dual, running_transforms
from ._node import edge_of
from ._tangents import (
    Dual,
    Tangents,
    dual_levels,
    dual_of,
    fitted,
    has_tangents,
    outside_of,
    tangent_of,
    without_history,
)

# These are linear in each operand that has a derivative, so they are their own.
_LINEAR = {P.Sum, P.Flip, P.Gather, P.Matmul, P.GroupedMatmul, Spread}


def _push(
    key: Differentiable,
    result: Tensor,
    operands: Sequence[Any],
    params: tuple[object, ...],
    tracked: bool,
    is_pointwise: bool = False,
) -> None:
    """Give the result its tangents. With `tracked`, it gets a history too."""
    now, kind = running_transforms(), getattr(key, "kind", None)
    if now.applied is not None:
        now.applied.add(key)
    is_view = kind is not None and result._view is not None
    has_any = bool(now.dual) and result.is_floating_point() and any(map(has_tangents, operands))
    if is_view and isinstance(key, Primitive) and (dual := dual_of(operands[0])) is not None:
        result._dual = Dual(dual.tangents, (*dual.steps, (key, params)))
    elif has_any:
        result._dual = Dual(Tangents(result._meta))  # first, since a node may save the result
    if tracked:
        seams.record(key, result, operands, params)
    if is_view or not has_any:
        return
    assert result._dual is not None
    is_pointwise = is_pointwise or kind is Kind.POINTWISE
    for level in dual_levels():
        with changed_modes(autocast=None, saved_hooks=None), outside_of(level):
            tangents = [tangent_of(x, level) for x in operands]
            terms = _terms(key, result, operands, params, tangents, is_pointwise)
            if terms:
                total = sum(terms[1:], terms[0])
                result._dual.tangents.by_level[level] = fitted(total, result._meta)


def _terms(
    key: Differentiable,
    result: Tensor,
    operands: Sequence[Any],
    params: tuple[object, ...],
    tangents: list[Tensor | None],
    is_pointwise: bool,
) -> list[Tensor]:
    """What each operand's tangent adds to the result's."""
    given = [(place, tangent) for place, tangent in enumerate(tangents) if tangent is not None]
    if not given:
        return []
    if key is P.Cat:
        pieces = [filled_like(x._meta, 0) if t is None else t for x, t in zip(operands, tangents)]
        return [apply(key, pieces, *params)]
    if key in _LINEAR:
        return [apply(key, (*operands[:n], t, *operands[n + 1 :]), *params) for n, t in given]
    terms, formulas = [], formulas_of(key)
    for place, tangent in given:
        formula = formulas[place] if place < len(formulas) else None
        if formula is None:
            continue
        arguments = arguments_of(key, formula, operands, operands[len(formulas) :], result, params)
        if is_pointwise:
            terms.append(formula(fitted(tangent, result._meta), *arguments))
        else:
            terms += _transposed(formula, arguments, result._meta, operands[place]._meta, tangent)
    return terms


def _transposed(
    formula: Callable[..., Tensor], arguments: list[Any], output: Meta, input: Meta, tangent: Tensor
) -> list[Tensor]:
    """Apply the transpose of a backward formula to the tangent, by differentiating the formula.

    The formula runs on zeros. A graph drops that work, since the transpose does not read it.
    """
    arguments = [_savable(x) for x in arguments]
    tensors = [y for x in arguments for y in (x if type(x) is list else [x])]
    barriers = {edge for x in tensors if isinstance(x, Tensor) and (edge := edge_of(x))}
    # Nothing here is summed over samples, even in the backward of a finished `vmap`.
    transforms = running_transforms()._replace(
        mapped=(*running_transforms().mapped, *batch_sizes([*tensors, tangent]))
    )
    create_graph, origin = state.grad_enabled, state.tracer.build.origin if state.tracer else None
    with changed_modes(grad_enabled=True, transforms=transforms):
        seed = filled_like(output, 0)
        seed._requires_grad = True
        root, target = edge_of(conform(formula(seed, *arguments), input, None)), edge_of(seed)
        if root is None or target is None:
            return []
        found = run_backward(
            [root],
            [tangent],
            [target],
            accumulate_grad=False,
            keep_graph=True,
            create_graph=create_graph,
            barriers=barriers,
        )
    if state.tracer is not None:
        state.tracer.build.origin = origin
    return [x for x in found if x is not None]


def _savable(x: object) -> object:
    """Let a tensor from inference mode be saved. The transpose is over before it could change."""
    if type(x) is list:
        return list(map(_savable, x))
    if isinstance(x, Tensor) and x._flags & INFERENCE:
        x = without_history(x)
        x._flags = 0
    return x


def _push_composite(
    function: Callable[..., Tensor], operands: Sequence[Operand], params: tuple[object, ...]
) -> Tensor:
    applied: set[Any] = set()
    tracked = state.grad_enabled and any(isinstance(x, Tensor) and x._is_tracked for x in operands)
    before, state.grad_enabled = state.grad_enabled, state.grad_enabled and not tracked
    try:
        with only_dual((), applied):
            result = function(*operands, *params)
    finally:
        state.grad_enabled = before
    result._view = result._dual = None  # of a temporary, which nothing else can reach
    kinds = {primitive.kind for primitive in applied - {P.Full, Spread}}
    # A tensor without a formula may have been computed from the others, in any way.
    others = [x for x, formula in zip(operands, formulas_of(function)) if not formula] + [*params]
    is_pointwise = kinds == {Kind.POINTWISE} and not any(isinstance(x, Tensor) for x in others)
    _push(function, result, operands, params, tracked, is_pointwise)
    return result


seams.push, seams.push_composite = _push, _push_composite
