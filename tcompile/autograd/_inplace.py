"""In-place changes: the written tensor takes on the history of its new value."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..core.batching import batched_like
from ..core.dispatch import replay_view, set_history, view_again, write
from ..core.state import state
from ..core.tensor import Tensor, ViewStep
from ..ir.layout import broadcast_shapes, memory_order
from ._api import filled_like
from ._node import Edge, Grads, Node, edge_of


class WriteBackward(Node):
    """A base after a write through a view: the written part's gradient goes to the new value."""

    __slots__ = ("steps",)

    def __init__(self, base: Tensor, steps: Sequence[ViewStep], value: Edge | None) -> None:
        super().__init__((edge_of(base), value), (base._meta,))
        self.steps = steps

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        grad, meta = grads[0], self.metas[0]
        assert grad is not None and meta is not None
        if not self.steps:
            return filled_like(meta, 0) if wanted[0] else None, grad
        # The steps need the base's layout.
        rest = batched_like(grad, meta)._copy_in_order(memory_order(meta.shape, [meta]))
        part = replay_view(rest, self.steps)
        written = part.clone() if wanted[1] else None
        assign(part, filled_like(part._meta, 0))
        return rest, written


class _Unwatchable(Node):
    """Passes on a gradient that lacks a part, which joins it further back."""

    __slots__ = ()

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        return grads

    def check_may_be_watched(self) -> None:
        raise RuntimeError(
            "a function compiled with fullgraph=True changed this view, or a view of this tensor, in "
            "place and then used it, so the gradient here cannot be asked for or hooked. Pass the base "
            "and take the view inside the function, or drop fullgraph=True."
        )


def forbid_watching(view: Tensor) -> None:
    """Make it an error to hook a view or its base, or to ask for their gradients.

    This is for a view whose latest value has uses inside a compiled call, which bypass both.
    """
    assert view._view is not None
    for tensor in (view._view.base, view):
        set_history(tensor, _Unwatchable((edge_of(tensor),), (tensor._meta,)), 0)


def check_history_may_change(tensor: Tensor) -> None:
    """Raise where PyTorch refuses an in-place change that autograd would have to record."""
    view = tensor._view
    base = tensor if view is None else view.base
    if view is not None and not view.tracked:
        raise RuntimeError(
            "this view was made with gradients off, and is being changed in place with them on. "
            "Do both inside the no_grad block, or both outside it."
        )
    if view is not None and view.locked:
        raise RuntimeError(
            f"a view that came from {view.locked.name} cannot be changed in place; clone() it first"
        )
    if base._requires_grad and base._grad_fn is None:
        what = "a leaf" if view is None else "a view of a leaf"
        raise RuntimeError(
            f"{what} that requires grad cannot be changed in place, except under no_grad()"
        )


def is_recorded(tensor: Tensor, *others: object) -> bool:
    """Whether autograd has to follow a write to `tensor` of something computed from `others`."""
    if not state.grad_enabled or not tensor._meta.dtype.is_floating_point:
        return False
    base = tensor if tensor._view is None else tensor._view.base
    return base._requires_grad or any([x._is_tracked for x in others if isinstance(x, Tensor)])


def overwritten(tensor: Tensor) -> Tensor:
    """The tensor, as the operand from which its own new value is computed.

    As in PyTorch, a write through a view reads the base. So the view's old edge, and its hooks,
    get the gradients of its other uses alone.
    """
    view = tensor._view
    if view is None or view.locked or not (view.tracked and view.base._requires_grad):
        return tensor
    return view_again(view) if state.grad_enabled else tensor


def rebase(tensor: Tensor, value: Edge | None) -> None:
    """The tensor now holds a value whose gradient goes to `value`."""
    view = tensor._view
    if view is not None:
        set_history(view.base, WriteBackward(view.base, view.steps, value), 0)
        tensor._follow_base()
    else:
        assert value is not None
        set_history(tensor, *value)


def _in_dtype_of(tensor: Tensor, value: Tensor) -> Tensor:
    return value if value._meta.dtype is tensor._meta.dtype else value.to(tensor._meta.dtype)


def assign(tensor: Tensor, value: Tensor) -> Tensor:
    """Copy a value in, broadcast and cast. The old elements get a gradient of zero."""
    shape, given = tensor._meta.shape, value._meta.shape
    if given != shape and broadcast_shapes(shape, given) != shape:
        raise RuntimeError(
            f"a value of shape {list(given)} does not fit a tensor of shape {list(shape)}"
        )
    value, recorded = _in_dtype_of(tensor, value), is_recorded(tensor, value)
    if recorded:
        check_history_may_change(tensor)
    edge = edge_of(value) if recorded else None
    write(tensor, value)
    if recorded:
        rebase(tensor, edge if tensor._view is not None else (WriteBackward(tensor, (), edge), 0))
    return tensor


def _fitted(tensor: Tensor, result: Tensor) -> Tensor:
    if result._meta is tensor._meta:
        return result
    if result.shape != tensor.shape:
        raise RuntimeError(
            f"a result of shape {list(result.shape)} does not fit in place in a tensor of shape {list(tensor.shape)}"
        )
    if result.dtype.kind > tensor.dtype.kind:
        raise RuntimeError(
            f"a {result.dtype} result cannot be stored in place in a {tensor.dtype} tensor"
        )
    return _in_dtype_of(tensor, result)


def update(
    tensor: Tensor, function: Callable[..., Tensor], *args: object, **kwargs: object
) -> Tensor:
    """The in-place form of `function(tensor, ...)`."""
    if not is_recorded(tensor, *args, *kwargs.values()):
        result = _fitted(tensor, function(tensor, *args, **kwargs))
        if result._requires_grad and state.grad_enabled:  # through an argument in a container
            return assign(tensor, result)
        write(tensor, result)
        return tensor
    check_history_may_change(tensor)
    # The derivative may need these values, which are about to go.
    old = overwritten(tensor).clone()
    args = tuple([tensor.clone() if x is tensor else x for x in args])
    result = _fitted(tensor, function(old, *args, **kwargs))
    if not result._is_tracked:
        return assign(tensor, result)
    write(tensor, result)
    node = result._grad_fn
    assert node is not None
    for saved in node.saved or ():
        if saved.output_nr is not None and saved.tensor is not None:
            saved.move_to(tensor)
    node.is_checked_when_idle = tensor._view is None  # as in PyTorch
    rebase(tensor, edge_of(result))
    return tensor
