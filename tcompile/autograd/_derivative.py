"""How a derivative is declared, and the node that applies one.

A derivative is a formula for each operand, written in Tensor ops, so it has a derivative itself.
Forward mode uses the same formulas (`_forward.py`). A formula's argument names say what it uses,
and only that is saved:

    g             the gradient of the result
    a, b, c, d    the first four operands
    out           the result
    a_shape, ...  an operand's shape, strides or batch, without its values
    rest          the operands after those that have formulas
    dim, ...      a parameter, by the name that the primitive or the decorated function gives it
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..core.dispatch import Differentiable, op, seams
from ..core.state import state
from ..core.tensor import Operand, Tensor, alias, counter_of
from ..ir.primitives import Kind, Primitive
from ._node import (
    CopiedOnWrite,
    DeferredWork,
    Edge,
    Grads,
    Node,
    SavedTensor,
    changed_in_place,
    edge_of,
    node_name,
)

Formula = Callable[..., Tensor]
_SCALINGS = ("MulBackward0", "DivBackward0")
_RESULT, _PARAMETERS = -2, -1  # places in `(*operands, result, params)`
_PLACES = {"a": 0, "b": 1, "c": 2, "d": 3, "out": _RESULT}


def in_float32(formula: Formula) -> Formula:
    """Make a formula of several steps compute in float32, so that a half type is rounded once.

    What is saved stays in its own dtype.
    """

    def widened(x: object) -> object:
        return x.float() if isinstance(x, Tensor) and x._meta.dtype.is_half else x

    @op  # which a GPU runs as one kernel
    def derivative(*args: object) -> Tensor:
        return formula(*map(widened, args))

    @functools.wraps(formula)
    def choosing(g: Tensor, *args: object) -> Tensor:
        return derivative(g, *args) if g._meta.dtype.is_half else formula(g, *args)

    return choosing


def _argument_names(function: Callable[..., Tensor]) -> tuple[str, ...]:
    code = inspect.unwrap(function).__code__
    return code.co_varnames[: code.co_argcount]


@functools.cache  # forward mode asks at each call
def _uses(formula: Formula) -> tuple[str, ...]:
    """The names of its arguments after `g`."""
    return _argument_names(formula)[1:]


def _source(name: str, parameters: Sequence[str]) -> tuple[int, Any]:
    """Where a formula's argument is found: a place, and a part of what is there.

    The part is a parameter's number, an attribute of an operand's metadata, or "" for the whole.
    """
    if name in parameters:
        return _PARAMETERS, parameters.index(name)
    operand, _, attribute = name.partition("_")
    if operand not in _PLACES:
        raise TypeError(
            f"a derivative's formula takes {name!r}, which is no operand, "
            f"and none of the parameters {list(parameters)}"
        )
    return _PLACES[operand], attribute


class SavePlan:
    """What to save, and how to call the formulas, for one choice of operands that require grad."""

    def __init__(self, formulas: Sequence[Formula | None], parameters: Sequence[str]) -> None:
        uses = [_uses(f) if f else () for f in formulas]
        mentioned = {name for used in uses for name in used} - {"rest"}
        # The order in which PyTorch shows them to a pack hook.
        names = sorted(mentioned, key=lambda name: (name != "out", name), reverse=True)
        self.sources = [_source(name, parameters) for name in names]
        self.saves_rest = any("rest" in used for used in uses)
        places: dict[str, Any] = {name: place for place, name in enumerate(names)}
        places["rest"] = slice(len(names), None)
        self.calls = [(f, [places[name] for name in used]) for f, used in zip(formulas, uses)]


class Derivative:
    """The formulas of one primitive, and the class of its nodes."""

    def __init__(
        self,
        name: str,
        formulas: Sequence[Formula | None],
        parameters: Sequence[str],
        is_pointwise: bool = False,
    ) -> None:
        self.formulas, self.parameters = formulas, parameters
        members = {"__slots__": (), "is_pointwise": is_pointwise}
        self.node_type = type(node_name(name), (FormulaNode,), members)
        self.plans: dict[int, SavePlan] = {}  # by a mask of the operands that require grad

    def plan(self, mask: int) -> SavePlan:
        needed = [f if mask >> place & 1 else None for place, f in enumerate(self.formulas)]
        return self.plans.setdefault(mask, SavePlan(needed, self.parameters))


class FormulaNode(Node):
    """The node of a primitive whose derivative is declared by formulas."""

    __slots__ = ("plan", "constants")
    is_pointwise: bool
    plan: SavePlan
    # The formulas' arguments that are not tensors, each after its place.
    constants: tuple[tuple[int, object], ...]

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        values: list[Any] = self.unpack()
        for place, value in self.constants:
            values.insert(place, value)
        results: Grads = []
        for (formula, places), needed in zip(self.plan.calls, wanted):
            if formula and needed:
                results.append(formula(grads[0], *map(values.__getitem__, places)))
            else:
                results.append(None)
        if self.constants and not keep and self.saves_a_number():
            self.saved = None
        return results

    def split(
        self, grads: Grads, now: Sequence[bool], later: Sequence[bool]
    ) -> tuple[Sequence[Tensor | None], DeferredWork | None]:
        grad = grads[0]
        if grad is None or self.is_pointwise:  # its result is smaller than what it would keep
            return super().split(grads, now, later)
        values: list[Any] = self.unpack()
        for place, value in self.constants:
            values.insert(place, value)
        results, postponed = [], []
        for (formula, places), is_now, is_later in zip(self.plan.calls, now, later):
            arguments = [values[place] for place in places]
            results.append(formula(grad, *arguments) if formula and is_now else None)
            postponed.append(_Postponed(formula, grad, arguments) if formula and is_later else None)
        if self.saved:
            self.saved = None
        return results, lambda: [None if each is None else each.run() for each in postponed]

    def saves_a_number(self) -> bool:
        """Whether PyTorch would save a number here, such as the 2 of `x * 2`.

        It saves that as a tensor, so a second backward needs retain_graph.
        """
        scales = type(self).__name__ in _SCALINGS
        return scales and (self.operator is None or self.name() in _SCALINGS)


class _Postponed:
    """A call of a formula, for `finish()`. It holds its own arguments, and no graph."""

    def __init__(self, formula: Formula, grad: Tensor, arguments: list[Any]) -> None:
        self._formula, self._grad = formula, CopiedOnWrite(grad)
        self._versions: list[tuple[Tensor, int]] = []
        self._arguments = self._kept(arguments)

    def _kept(self, value: object) -> Any:
        if isinstance(value, list):
            return list(map(self._kept, value))
        if not isinstance(value, Tensor):
            return value
        kept = alias(value)
        kept._requires_grad = value._requires_grad  # by which a formula may choose its way
        self._versions.append((kept, counter_of(kept).version))
        return kept

    def run(self) -> Tensor:
        for tensor, version in self._versions:
            if counter_of(tensor).version != version:
                raise changed_in_place(tensor._meta, "finish()")
        return self._formula(self._grad.tensor, *self._arguments)


_DERIVATIVES: dict[Differentiable, Derivative] = {}
_RECORDERS: dict[Differentiable, Callable[..., Node]] = {}


def derivative(primitive: Primitive, *formulas: Formula | None) -> None:
    """Declare a primitive's derivative: a formula for each operand, or None if it has none."""
    _DERIVATIVES[primitive] = Derivative(
        primitive.name, formulas, primitive.parameters, primitive.kind is Kind.POINTWISE
    )


def custom_node(
    primitive: Primitive, make: Callable[[Tensor, Sequence[Any], tuple[Any, ...]], Node]
) -> None:
    """Have `make(result, operands, params)` build a primitive's node, where formulas cannot."""
    _RECORDERS[primitive] = make


def formulas_of(key: Differentiable) -> Sequence[Formula | None]:
    """The formulas that were declared, for forward mode."""
    if key not in _DERIVATIVES:
        raise NotImplementedError(f"{key} has no derivative in forward mode")
    return _DERIVATIVES[key].formulas


def arguments_of(
    key: Differentiable,
    formula: Formula,
    operands: Sequence[Operand],
    rest: Sequence[Operand],
    result: Tensor,
    params: tuple[object, ...],
) -> list[Any]:
    """What a formula takes after `g`, straight from the call."""
    named: dict[str, Any] = {
        **dict(zip("abcd", operands)),
        "rest": list(rest),
        "out": result,
        **dict(zip(_DERIVATIVES[key].parameters, params)),
    }
    return [
        named[name] if name in named else getattr(named[name[0]]._meta, name[2:])
        for name in _uses(formula)
    ]


def _record(
    key: Differentiable, result: Tensor, operands: Sequence[Any], params: tuple[object, ...]
) -> None:
    """Give the result a node, which saves what the formulas of its tracked operands use."""
    rule = _DERIVATIVES.get(key)
    if rule is None:
        result._grad_fn, result._requires_grad = _RECORDERS[key](result, operands, params), True
        return
    edges: list[Edge | None] = []
    mask, bit = 0, 1
    for formula in rule.formulas:
        x, edge = operands[len(edges)], None
        if formula and isinstance(x, Tensor) and (x._requires_grad or x._view is not None):
            edge = edge_of(x)
            mask += 0 if edge is None else bit
        edges.append(edge)
        bit += bit
    node = rule.node_type(edges, (result._meta,))
    node.plan = plan = rule.plans.get(mask) or rule.plan(mask)
    node.constants = ()
    node.saved = saved = []
    result._grad_fn, result._requires_grad = node, True
    for place, part in plan.sources:
        value: Any = operands[place] if place >= 0 else (result, params)[place]
        if place == _PARAMETERS:
            value = value[part]
        elif part:
            value = getattr(value._meta, part)
        if isinstance(value, Tensor):
            saved.append(SavedTensor(value, 0 if value is result else None))
        else:
            node.constants += ((len(saved) + len(node.constants), value),)
    if plan.saves_rest:
        saved += map(SavedTensor, operands[len(edges) :])


seams.record = _record


def with_derivative(
    *formulas: Formula | None,
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Gives a composite its own derivative, where that is faster or more stable than its parts'.

    The function takes an operand for each formula, then its parameters, and returns a new tensor.
    """

    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        parameters = _argument_names(function)[len(formulas) :]
        _DERIVATIVES[function] = Derivative(function.__name__.strip("_"), formulas, parameters)

        @functools.wraps(function)
        def composite(*args: Any) -> Tensor:
            operands = args[: len(formulas)]
            modes = state.__dict__
            if modes["transforms"] is not None and modes["transforms"].dual:
                return seams.push_composite(function, operands, args[len(formulas) :])
            if not (
                modes["grad_enabled"]
                and any(isinstance(x, Tensor) and x._is_tracked for x in operands)
            ):
                return function(*args)
            state.grad_enabled = False
            try:
                result = function(*args)
            finally:
                state.grad_enabled = True
            result._view = None  # of a temporary, which nothing else can reach
            _record(function, result, operands, args[len(formulas) :])
            return result

        return composite

    return decorate
