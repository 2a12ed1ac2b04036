"""What `func.grad` and `func.vjp` differentiate by: stand-ins for their arguments.

All transforms share the one autograd graph. A result keeps its history only if that leads to
something from outside the transform, so it requires grad just where PyTorch's does.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..core.dispatch import make_view, op, set_history
from ..core.state import state
from ..core.tensor import Tensor, ViewMaker
from ._node import Grads, Node, edge_of
from ._tangents import without_history


class VariableBackward(Node):
    """The node of a tensor that `func.grad` or `func.vjp` differentiates by. It passes gradients on."""

    __slots__ = ("is_open",)
    is_open: bool  # whether the function that is being differentiated is still running

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        return grads


@op
def variable(x: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor to differentiate by, and a view of it for the function, which cannot change it."""
    node = VariableBackward([edge_of(x) if state.grad_enabled else None], (x._meta,))
    node.is_open, own = True, without_history(x)
    own._flags = 0
    set_history(own, node, 0)
    shown = make_view(own, own._meta, 0, (), True)
    assert shown._view is not None
    shown._view = shown._view._replace(locked=ViewMaker("the arguments of func.grad or func.vjp"))
    shown._array, shown._fake_steps, shown._dual = own._array, own._fake_steps, own._dual
    set_history(shown, node, 0)
    return own, shown


def _leads_outside(start: Node, inside: set[Node]) -> bool:
    """Whether the history reaches a leaf or a variable of an outer transform.

    `inside` holds nodes that are known not to, and is added to.
    """
    seen, waiting = {start}, [start]
    while waiting:
        node = waiting.pop()
        ahead = [edge[0] for edge in node.edges if edge is not None]
        is_outside = node.is_open if isinstance(node, VariableBackward) else not node.edges
        if is_outside:
            return True
        new = set(ahead) - seen - inside
        seen |= new
        waiting += new
    inside |= seen
    return False


@op
def _released(results: list[Tensor], variables: list[Tensor]) -> list[Tensor]:
    for x in variables:
        if isinstance(x._grad_fn, VariableBackward):
            x._grad_fn.is_open = False
    inside: set[Node] = set()

    def release(x: Tensor) -> Tensor:
        edge = edge_of(x)
        stays = edge is None or (state.grad_enabled and _leads_outside(edge[0], inside))
        return x if stays else without_history(x)

    return list(map(release, results))


def released(results: list[Tensor], variables: list[Tensor]) -> list[Tensor]:
    """What the caller gets of these results, once the function has returned."""
    if state.tape is not None:
        return state.tape.record_in_context(_released, results, variables)
    return _released(results, variables)
