"""Custom differentiable functions."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..core.batching import batch_sizes
from ..core.dispatch import make_view
from ..core.state import state
from ..core.tensor import Tensor, ViewMaker, alias, counter_of
from ._api import filled_like
from ._function_transforms import (
    forward_by_vmap_rule,
    prepare_outputs,
    push_through_jvp,
    tangents_of_arguments,
)
from ._inplace import check_history_may_change, overwritten, rebase
from ._node import Grads, Node, SavedTensor, edge_of

__all__ = ["Function", "FunctionCtx", "once_differentiable"]

Backward = TypeVar("Backward", bound=Callable[..., Any])


class FunctionCtx:
    """Carries what one call's `forward` leaves for its `backward`. Plain values go on attributes."""

    __slots__ = (
        "needs_input_grad",
        "_to_save",
        "_for_forward",
        "_in_jvp",
        "_dirty",
        "_non_differentiable",
        "_materialize",
        "_node",
        "__dict__",
        "__weakref__",
    )

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: tuple[Tensor | None, ...] = ()
        self._for_forward: tuple[Tensor | None, ...] = ()
        self._in_jvp: tuple[Tensor | None, ...] | None = None  # `saved_tensors`, while it runs
        self._dirty: tuple[Tensor, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._materialize = True
        self._node: weakref.ref[FunctionNode] | None = None  # which holds this ctx

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`, which finds them in `saved_tensors`."""
        self._for_forward = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._in_jvp is not None:
            return self._in_jvp
        if self._node is None:
            return self._to_save
        node = self._node()
        if node is None:
            raise RuntimeError("the saved tensors went with the graph; keep an output to keep them")
        tensors = iter(node.unpack(with_history=True))
        return tuple([None if absent else next(tensors) for absent in node.absent])

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Say which arguments `forward` changed in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None, and not zeros, for an output that has no gradient."""
        self._materialize = bool(value)


class Marks(NamedTuple):
    """What a `forward` has told its ctx."""

    saved: tuple[Tensor | None, ...]
    dirty: tuple[Tensor, ...]
    non_differentiable: tuple[Tensor, ...]
    materialize_grads: bool


def marks_of(ctx: FunctionCtx) -> Marks:
    return Marks(ctx._to_save, ctx._dirty, ctx._non_differentiable, ctx._materialize)


def forget_marked_tensors(ctx: FunctionCtx) -> None:
    """Drop the ctx's references to the marked tensors, once the outputs have their history."""
    ctx._to_save = ctx._dirty = ctx._non_differentiable = ()


def save_attributes(ctx: FunctionCtx, names: Sequence[str]) -> None:
    """After `attach`, add the tensors in these attributes of ctx to what its node has saved."""
    node = None if ctx._node is None else ctx._node()
    if node is not None:
        more = [SavedTensor(vars(ctx)[name], node.outputs_on_ctx.get(name)) for name in names]
        node.saved = [*(node.saved or ()), *more]
        node.absent += [False] * len(names)


def is_once_differentiable(backward: object) -> bool:
    return getattr(backward, "_once_differentiable", False)


def once_differentiable(backward: Backward) -> Backward:
    """Marks a `backward` that has no derivative itself. Differentiating it again is an error."""

    @functools.wraps(backward)
    def marked(*args: object) -> Any:
        return backward(*args)

    marked._once_differentiable = True  # type: ignore[attr-defined]
    return marked  # type: ignore[return-value]


class Function:
    """Subclass it with static `forward` and `backward` methods, and call `apply`.

    `forward` takes a `ctx` first, unless the class also defines `setup_context(ctx, inputs, output)`.
    Forward mode needs a `jvp`. `vmap` maps `forward` itself, unless there is a `vmap` method.
    """

    generate_vmap_rule = False  # PyTorch needs it. Here a Function without `vmap` is always mapped.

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

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        raise NotImplementedError("a Function must define jvp to be differentiated in forward mode")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Any:
        raise NotImplementedError("this Function's forward is mapped as it is")

    def __call__(self, *args: object, **kwargs: object) -> Any:
        raise RuntimeError(
            f"call {type(self).__name__}.apply(...), on the class, and not an instance"
        )

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` on the arguments, and give its results `backward` as their derivative."""
        has_setup_context = cls.setup_context is not Function.setup_context
        if has_setup_context or kwargs:
            args = _positional(cls, args, kwargs, has_setup_context)
        recording, transforms = state.grad_enabled, state.transforms
        ctx = FunctionCtx(tuple([isinstance(x, Tensor) and x._is_tracked for x in args]))
        tangents = None if transforms is None else tangents_of_arguments(args)
        if tangents and cls.jvp is Function.jvp:
            raise NotImplementedError(
                f"the Function {cls.__name__} must define jvp to be differentiated in forward mode"
            )
        state.grad_enabled, state.transforms = False, transforms and transforms._replace(dual=())
        try:
            if has_setup_context and cls.vmap is not Function.vmap and batch_sizes(args):
                result = forward_by_vmap_rule(cls, args)
            else:
                result = cls.forward(*args) if has_setup_context else cls.forward(ctx, *args)
            if has_setup_context:
                cls.setup_context(ctx, args, result)
        finally:
            state.grad_enabled, state.transforms = recording, transforms
        outputs, non_differentiable = (
            result if isinstance(result, tuple) else (result,),
            ctx._non_differentiable,
        )
        if tangents:
            prepare_outputs(args, outputs)
        if recording and any(ctx.needs_input_grad):
            _check_saved(ctx)
            tape = state.tape
            traced = None if tape is None else tape.attach_function(cls, ctx, args, outputs)
            results = traced or attach(cls.__name__, backward_of(cls), ctx, args, outputs)
        else:
            _count_writes(cls.__name__, ctx, outputs)
            results = tuple([_without_history(x, args, ctx._dirty) for x in outputs])
        if tangents:
            push_through_jvp(cls, ctx, args, tangents, outputs, results, non_differentiable)
        ctx._for_forward = ()
        return results if isinstance(result, tuple) else results[0]


def backward_of(cls: type[Function]) -> Callable[..., Any]:
    if cls.vjp is Function.vjp:
        return cls.backward
    return cls.vjp if cls.backward is Function.backward else _refuse_two_backwards


def _refuse_two_backwards(ctx: Any, *grad_outputs: object) -> Any:
    raise RuntimeError("this Function defines both backward and vjp, which are one thing; keep one")


def _positional(
    cls: type[Function], args: tuple[object, ...], kwargs: dict[str, Any], has_setup_context: bool
) -> tuple[Any, ...]:
    """The arguments by position, as `backward` answers for them. `setup_context` sees defaults too."""
    ctx = () if has_setup_context else (None,)
    bound = inspect.signature(cls.forward).bind(*ctx, *args, **kwargs)
    if has_setup_context:
        bound.apply_defaults()
    if unplaced := kwargs.keys() & bound.kwargs.keys():
        raise TypeError(
            f"{cls.__name__}.apply() cannot give `{min(unplaced)}` a position; pass it, and the arguments "
            "before it, without keywords"
        )
    return bound.args[len(ctx) :]


def _check_saved(ctx: FunctionCtx) -> None:
    for tensor in ctx._to_save:
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(
                f"save_for_backward takes tensors and None, not {type(tensor).__name__}; put other values on ctx"
            )


def _count_writes(name: str, ctx: FunctionCtx, outputs: Sequence[object]) -> None:
    for tensor in ctx._dirty:
        if not _among(tensor, outputs):
            raise RuntimeError(f"{name}.forward marked a tensor as dirty, and did not return it")
        if state.tape is None:
            counter_of(tensor).version += 1  # it may have been written through NumPy


def _without_history(output: object, args: Sequence[object], dirty: Sequence[Tensor]) -> Any:
    if not isinstance(output, Tensor):
        return output
    unchanged = _among(output, args) and not _among(output, dirty)
    return output.detach() if unchanged or output._is_tracked else output


def _among(tensor: object, tensors: Sequence[object]) -> bool:
    return any(tensor is other for other in tensors)


class FunctionNode(Node):
    """The node of one call of a Function. It runs the user's `backward`."""

    __slots__ = ("function", "ctx", "absent", "is_tensor", "outputs_on_ctx", "takes_missing_grads")
    function: Callable[..., Any]
    ctx: FunctionCtx
    absent: list[bool]  # for each argument of save_for_backward, whether it was None
    is_tensor: list[bool]  # for each argument of apply; only tensors have edges
    outputs_on_ctx: dict[str, int]  # the attributes of ctx that hold an output, and its number

    def name(self) -> str:
        return type(self).__name__

    def __getattr__(self, name: str) -> Any:  # in PyTorch, the node is the ctx
        if name == "ctx":
            raise AttributeError(name)
        return getattr(self.ctx, name)

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        ctx, recording = self.ctx, state.grad_enabled
        if ctx._materialize:
            grads = [filled_like(m, 0) if g is None and m else g for g, m in zip(grads, self.metas)]
        once = recording and is_once_differentiable(self.function)
        state.grad_enabled = recording and not once
        # An output kept on ctx has its history only for now: lasting, that would be a cycle.
        names = self.outputs_on_ctx if recording else ()
        bare = {name: x for name in names if isinstance(x := vars(ctx).get(name), Tensor)}
        for name, x in bare.items():
            vars(ctx)[name] = _with_history(alias(x), self, self.outputs_on_ctx[name])
        try:
            result = self.function(ctx, *grads)
        finally:
            state.grad_enabled = recording
            vars(ctx).update({name: x for name, x in bare.items() if name in vars(ctx)})
        results = self._checked(list(result) if isinstance(result, tuple) else [result])
        if once and any(grad is not None and grad._is_tracked for grad in grads):
            return _refusing_backward(self.name(), results)
        return results

    def _checked(self, results: list[Any]) -> list[Any]:
        count = len(self.is_tensor)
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
                raise RuntimeError(
                    f"{self.name()} returned a {type(result).__name__} for argument {place}, not a tensor or None"
                )
        return [result for result, is_tensor in zip(results, self.is_tensor) if is_tensor]


@functools.lru_cache(1024)
def _node_type(name: str) -> type[FunctionNode]:
    return type(f"{name}Backward", (FunctionNode,), {"__slots__": ()})


class Refusal(Node):
    """The history of what a `once_differentiable` backward returns. It leads to no input."""

    __slots__ = ("_name",)
    _name: str

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        raise RuntimeError(
            f"{self._name} is marked once_differentiable, and is being differentiated"
        )


def _refusing_backward(name: str, results: list[Any]) -> list[Any]:
    node = Refusal((), [None if x is None else x._meta for x in results])
    node._name = name
    return [None if x is None else _with_history(alias(x), node, n) for n, x in enumerate(results)]


def _with_history(tensor: Tensor, node: Node, number: int) -> Tensor:
    tensor._grad_fn, tensor._output_nr, tensor._requires_grad = node, number, True
    return tensor


def attach(
    name: str,
    backward: Callable[..., Any],
    ctx: FunctionCtx,
    args: Sequence[object],
    outputs: Sequence[object],
) -> tuple[Any, ...]:
    """What `forward` returned, with `backward` as its history."""
    operands = [x for x in args if isinstance(x, Tensor)]
    for dirty in ctx._dirty:
        place = next((n for n, x in enumerate(operands) if x is dirty), None)
        if place is not None:
            operands[place] = overwritten(dirty)
    node = _node_type(name)(
        list(map(edge_of, operands)), [x._meta if isinstance(x, Tensor) else None for x in outputs]
    )
    node.function, node.ctx = backward, ctx
    node.is_tensor = [isinstance(x, Tensor) for x in args]
    # As in PyTorch, a write through a view passes None on without running what made the value.
    node.takes_missing_grads = all(x._view is None for x in ctx._dirty)
    if not node.takes_missing_grads and sum(isinstance(x, Tensor) for x in outputs) > 1:
        raise RuntimeError(f"{name} changes a view in place, so it may return no other tensor")
    _count_writes(name, ctx, outputs)
    tensors = {id(x): x for x in outputs if isinstance(x, Tensor)}
    results, numbers = list(outputs), {}
    made: dict[int, Tensor] = {}  # a new tensor that is returned twice is one output, the last
    for number, output in enumerate(outputs):
        if not isinstance(output, Tensor):
            continue
        if _among(output, ctx._non_differentiable) or not output.dtype.is_floating_point:
            results[number] = _without_history(output, args, ctx._dirty)
        elif _among(output, ctx._dirty):
            check_history_may_change(output)
            rebase(output, (node, number))
            numbers[id(output)] = number
        elif _among(output, args):
            results[number] = _with_history(locked_view(name, output), node, number)
        else:
            if id(output) not in made:
                others = [x for x in (*args, *tensors.values()) if x is not output]
                shares = any(
                    isinstance(x, Tensor) and x._storage is output._storage for x in others
                )
                made[id(output)] = locked_view(name, output) if shares else alias(output)
            results[number] = _with_history(made[id(output)], node, number)
            numbers[id(output)] = number
    node.outputs_on_ctx = {key: numbers[id(x)] for key, x in vars(ctx).items() if id(x) in made}
    node.absent = [x is None for x in ctx._to_save]
    node.saved = [SavedTensor(x, numbers.get(id(x))) for x in ctx._to_save if x is not None]
    forget_marked_tensors(ctx)
    ctx._node = weakref.ref(node)
    return tuple(results)


def locked_view(name: str, output: Tensor) -> Tensor:
    """A view that may not change in place, for an output that aliases an argument or another output."""
    result = make_view(output, output._meta, 0, (), True)
    assert result._view is not None
    maker = ViewMaker(f"the Function {name}", is_function=True)
    result._view = result._view._replace(tracked=True, locked=maker)
    result._array, result._fake_steps = output._array, output._fake_steps
    return result
