"""How a derivative is declared, and the node that applies one.

A derivative is a formula for each operand, written in Tensor ops, so it has a derivative itself.
A formula's argument names say what it uses, and only that is saved:

    g             the gradient of the result
    a, b, c       the first, second and third operand
    out           the result
    a_shape, ...  an operand's shape or strides, without its values
    rest          the operands after those that have formulas
    params        the parameters
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..core.dispatch import seams
from ..core.state import state
from ..core.tensor import Tensor
from ._node import Edge, Grads, Node, Saved, edge_of

Formula = Callable[..., Any]
_OPERANDS = {"a": 0, "b": 1, "c": 2}


class Derivative:
    def __init__(self, name: str, formulas: Sequence[Formula | None]) -> None:
        self.name = "".join(word.title() for word in name.split("_")) + "Backward"
        self.formulas = formulas
        self.arguments = [
            f.__code__.co_varnames[1 : f.__code__.co_argcount] if f else () for f in formulas
        ]


class FormulaNode(Node):
    __slots__ = ("derivative", "known", "names")
    derivative: Derivative
    known: dict[str, Any]  # the arguments that are no tensors
    names: list[str]  # of the saved tensors

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Any]:
        values = self.known
        if self.names:
            values, rest = dict(values), []
            for name, tensor in zip(self.names, self.unpack()):
                if name == "rest":
                    rest.append(tensor)
                values[name] = rest if name == "rest" else tensor
        return [
            formula(grads[0], *[values[name] for name in names]) if formula and needed else None
            for formula, names, needed in zip(
                self.derivative.formulas, self.derivative.arguments, wanted
            )
        ]

    def name(self) -> str:
        return self.derivative.name


_DERIVATIVES: dict[Any, Derivative] = {}
_RECORDERS: dict[Any, Callable[..., Node]] = {}


def derivative(primitive: Any, *formulas: Formula | None) -> None:
    _DERIVATIVES[primitive] = Derivative(primitive.name, formulas)


def custom_node(
    primitive: Any, make: Callable[[Tensor, Sequence[Any], tuple[Any, ...]], Node]
) -> None:
    """For a primitive whose operands vary in number: `make(result, operands, params)`."""
    _RECORDERS[primitive] = make


def _record(key: Any, result: Tensor, operands: Sequence[Any], params: tuple[Any, ...]) -> None:
    rule = _DERIVATIVES.get(key)
    if rule is None:
        result._grad_fn, result._requires_grad = _RECORDERS[key](result, operands, params), True
        return
    edges: list[Edge | None] = []
    known: dict[str, Any] = {}
    names: list[str] = []
    tensors: list[Tensor] = []
    for x, formula, arguments in zip(operands, rule.formulas, rule.arguments):
        edge = edge_of(x) if formula and isinstance(x, Tensor) else None
        edges.append(edge)
        for name in arguments if edge else ():
            if name in known or name in names:
                continue
            if name == "rest":
                tensors += operands[len(rule.formulas) :]
                names += [name] * (len(tensors) - len(names))
                continue
            if name in _OPERANDS:
                value = operands[_OPERANDS[name]]
            elif name in ("out", "params"):
                value = result if name == "out" else params
            else:
                value = getattr(operands[_OPERANDS[name[0]]]._meta, name[2:])
            if isinstance(value, Tensor):
                names.append(name)
                tensors.append(value)
            else:
                known[name] = value
    node = FormulaNode(edges, (result._meta,))
    node.derivative, node.known, node.names = rule, known, names
    result._grad_fn, result._requires_grad = node, True
    if tensors:
        node.saved = [Saved(x, 0 if x is result else None) for x in tensors]


seams.record = _record


def with_derivative(
    *formulas: Formula | None,
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Gives a composite its own derivative, where that is faster or more stable than its parts'.

    The function takes an operand for each formula, then its parameters, and returns a new tensor.
    """

    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        _DERIVATIVES[function] = Derivative(function.__name__.strip("_"), formulas)

        @functools.wraps(function)
        def composite(*args: Any) -> Tensor:
            operands = args[: len(formulas)]
            if not (
                state.grad_enabled
                and any(isinstance(x, Tensor) and x.requires_grad for x in operands)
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
