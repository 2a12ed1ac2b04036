"""Custom differentiable functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..core.dispatch import make_view
from ..core.state import state
from ..core.tensor import Tensor, alias
from ._api import filled_like
from ._inplace import check_history_may_change, rebase
from ._node import Grads, Node, Saved, edge_of

__all__ = ["Function", "FunctionCtx", "once_differentiable"]

Backward = TypeVar("Backward", bound=Callable[..., Any])


class FunctionCtx:
    """Carries what one call's `forward` leaves for its `backward`. Plain values go on attributes."""

    __slots__ = (
        "needs_input_grad",
        "_to_save",
        "_dirty",
        "_constant",
        "_materialize",
        "_unpack",
        "__dict__",
        "__weakref__",
    )

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True
        self._unpack: Callable[[], tuple[Any, ...]] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(
                    f"save_for_backward takes tensors and None, not {type(tensor).__name__}; put other values on ctx"
                )
        self._to_save = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self._to_save if self._unpack is None else self._unpack()

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Say which arguments `forward` changed in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None, and not zeros, for an output that has no gradient."""
        self._materialize = bool(value)


def once_differentiable(backward: Backward) -> Backward:
    """Marks a `backward` that has no derivative itself. Differentiating it again is an error."""

    @functools.wraps(backward)
    def marked(*args: Any) -> Any:
        return backward(*args)

    marked._once_differentiable = True  # type: ignore[attr-defined]
    return marked  # type: ignore[return-value]


class Function:
    """Subclass it with static `forward` and `backward` methods, and call `apply`.

    `forward` takes a `ctx` first, unless the class also defines `setup_context(ctx, inputs, output)`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("this Function's forward takes the ctx itself")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("a Function must define backward to be differentiated")

    vjp = backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            f"call {type(self).__name__}.apply(...), on the class, and not an instance"
        )

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        separate = cls.setup_context is not Function.setup_context
        if separate:
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        elif kwargs:
            raise TypeError(f"{cls.__name__}.apply() takes no keyword arguments")
        recording = state.grad_enabled
        ctx = FunctionCtx(tuple([isinstance(x, Tensor) and x.requires_grad for x in args]))
        state.grad_enabled = False
        try:
            result = cls.forward(*args) if separate else cls.forward(ctx, *args)
            if separate:
                cls.setup_context(ctx, args, result)
        finally:
            state.grad_enabled = recording
        outputs = result if isinstance(result, tuple) else (result,)
        if not (recording and any(ctx.needs_input_grad)):
            outputs = tuple(
                [
                    x.detach()
                    if isinstance(x, Tensor) and x.requires_grad and not _among(x, ctx._dirty)
                    else x
                    for x in outputs
                ]
            )
        elif (
            state.tape is None
            or (traced := state.tape.attach_function(cls, ctx, args, outputs)) is None
        ):
            outputs = attach(cls.__name__, backward_of(cls), ctx, args, outputs)
        else:
            outputs = traced
        return outputs if isinstance(result, tuple) else outputs[0]


def backward_of(cls: type[Function]) -> Callable[..., Any]:
    return cls.backward if cls.vjp is Function.vjp else cls.vjp


def _among(tensor: Any, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


class FunctionNode(Node):
    __slots__ = ("_name", "function", "ctx", "absent", "is_tensor")
    takes_missing_grads = True
    _name: str
    function: Callable[..., Any]
    ctx: FunctionCtx
    absent: list[bool]  # for each argument of save_for_backward, whether it was None
    is_tensor: list[bool]  # for each argument of apply

    def name(self) -> str:
        return f"{self._name}Backward"

    def __getattr__(self, name: str) -> Any:  # in PyTorch, the node is the ctx
        if name == "ctx":
            raise AttributeError(name)
        return self._saved_tensors() if name == "saved_tensors" else getattr(self.ctx, name)

    def _saved_tensors(self) -> tuple[Any, ...]:
        tensors = iter(self.unpack())
        return tuple([None if absent else next(tensors) for absent in self.absent])

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Any]:
        ctx, recording = self.ctx, state.grad_enabled
        if ctx._materialize:
            grads = [filled_like(m, 0) if g is None and m else g for g, m in zip(grads, self.metas)]
        once = recording and getattr(self.function, "_once_differentiable", False)
        state.grad_enabled = recording and not once
        before, ctx._unpack = ctx._unpack, self._saved_tensors  # lasting, it would be a cycle
        try:
            result = self.function(ctx, *grads)
        finally:
            state.grad_enabled, ctx._unpack = recording, before
        results = self._checked(list(result) if isinstance(result, tuple) else [result])
        if once and any(grad is not None and grad.requires_grad for grad in grads):
            return _refusing_backward(self.name(), results)
        return results

    def _checked(self, results: list[Any]) -> list[Any]:
        count = len(self.edges)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            raise RuntimeError(
                f"{self.name()} returned {len(results)} gradients for {count} arguments"
            )
        for place, (result, is_tensor) in enumerate(zip(results, self.is_tensor)):
            if result is not None and not is_tensor:
                raise RuntimeError(
                    f"{self.name()} returned a gradient for argument {place}, which is no tensor"
                )
            if result is not None and not isinstance(result, Tensor):
                raise TypeError(
                    f"{self.name()} returned a {type(result).__name__} for argument {place}, not a tensor or None"
                )
        return results[:count]


class _Refusal(Node):
    __slots__ = ("_name",)
    _name: str

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Any]:
        raise RuntimeError(
            f"{self._name} is marked once_differentiable, and is being differentiated"
        )


def _refusing_backward(name: str, results: list[Any]) -> list[Any]:
    node = _Refusal((), [None if x is None else x._meta for x in results])
    node._name = name
    return [None if x is None else _with_history(alias(x), node, n) for n, x in enumerate(results)]


def _with_history(tensor: Tensor, node: Node, number: int) -> Tensor:
    tensor._grad_fn, tensor._output_nr, tensor._requires_grad = node, number, True
    return tensor


def attach(
    name: str,
    backward: Callable[..., Any],
    ctx: FunctionCtx,
    args: Sequence[Any],
    outputs: Sequence[Any],
) -> tuple[Any, ...]:
    """What `forward` returned, with `backward` as its history."""
    is_tensor = [isinstance(x, Tensor) for x in args]
    node = FunctionNode(
        [edge_of(x) if tensor else None for x, tensor in zip(args, is_tensor)],
        [x._meta if isinstance(x, Tensor) else None for x in outputs],
    )
    node._name, node.function, node.ctx, node.is_tensor = name, backward, ctx, is_tensor
    for tensor in ctx._dirty:
        if not _among(tensor, outputs):
            raise RuntimeError(f"{name}.forward marked a tensor as dirty, and did not return it")
        check_history_may_change(tensor)
    results, numbers = list(outputs), {}
    for number, output in enumerate(outputs):
        if not isinstance(output, Tensor):
            continue
        if _among(output, ctx._constant) or not output.dtype.is_floating_point:
            results[number] = alias(output) if output._requires_grad else output
        elif _among(output, ctx._dirty):
            output._storage.version += 1  # it may have been written through NumPy
            rebase(output, (node, number))
            numbers[id(output)] = number
        else:
            results[number] = _with_history(_returned(name, output, args), node, number)
            if not _among(output, args):
                numbers[id(output)] = number
    node.absent = [x is None for x in ctx._to_save]
    node.saved = [Saved(x, numbers.get(id(x))) for x in ctx._to_save if x is not None]
    ctx._to_save = ctx._dirty = ctx._constant = ()
    return tuple(results)


def _returned(name: str, output: Tensor, args: Sequence[Any]) -> Tensor:
    """A tensor of its own. If it shows an argument's memory, neither may change in place."""
    if not any(isinstance(x, Tensor) and x._storage is output._storage for x in args):
        return alias(output)
    result = make_view(output, output._meta, 0, (), True)
    assert result._view is not None
    result._view = result._view._replace(tracked=True, locked=f"the Function {name}")
    result._array, result._place = output._array, output._place
    return result
