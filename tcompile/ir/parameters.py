"""Gives a node's parameters by name: `node.dim`, where `node.params` holds them in order.

Each primitive lists the names of its parameters. Asking a node for one that its primitive does not
have is an error. An optional parameter that was left out reads as None.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .layout import Shape
from .primitives import Axes, Primitive

if TYPE_CHECKING:
    from ..passes.attention.body import Body
    from .extern import Routine, Strided
    from .user import UserArguments

Value = TypeVar("Value")


class Parameter(Generic[Value]):
    """A read-only attribute that looks its own name up among the primitive's parameters."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, node: NamedParameters, owner: type | None = None) -> Value:
        if node is None:  # asked of the class, as by `help`
            return self
        try:
            return node.params[node.op.parameters.index(self._name)]
        except ValueError:
            raise AttributeError(f"{node.op} has no parameter {self._name}") from None
        except IndexError:
            return None  # type: ignore[return-value]


class NamedParameters:
    """The base of `Node`. A parameter that is a shape or a dtype is the node's own, so is not here."""

    __slots__ = ()
    op: Primitive
    params: tuple[Any, ...]

    # Sources
    fill_value = Parameter[Any]()  # a number, perhaps a symbolic one
    input_strides = Parameter[Shape]()
    # Views, reductions and scans
    dim = Parameter[int]()
    dims = Parameter[Shape]()
    order = Parameter[Shape]()
    start = Parameter[int]()
    length = Parameter[int]()
    step = Parameter[int]()
    reverse = Parameter[bool]()
    reduction = Parameter[Primitive | None]()
    # Gathers, scatters and sorts
    axes = Parameter[Axes]()
    descending = Parameter[bool]()
    # External nodes, and their results
    routine: Parameter[Routine] = Parameter()
    layouts: Parameter[tuple[Strided, ...]] = Parameter()
    user_arguments: Parameter[UserArguments] = Parameter()
    number = Parameter[int]()
    # The primitives of `passes/primitives.py`
    body: Parameter[Body] = Parameter()
    chunk_rows = Parameter[int]()
    period = Parameter[int | None]()
    tag = Parameter[str | None]()
