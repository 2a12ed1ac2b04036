"""Custom Functions. Dynamo has traced both directions, and guards all the state that they read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..autograd.function import Function, FunctionCtx
from ..capture.functions import StrictTape, Trace
from ..core.state import state
from ..core.tensor import Tensor
from ..ir.layout import make_meta
from ..ops.creation import full


class _BackwardTape(StrictTape):
    def constant(self, tensor: Tensor) -> Tensor:
        """One number needs no memory that would have to be saved."""
        if tensor.numel() != 1:
            return super().constant(tensor)
        return full(tensor.shape, tensor._numpy().item(), dtype=tensor.dtype, device=tensor.device)


def apply_function(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    args: Sequence[Any],
    constant: Collection[int],
    dirty: Collection[int],
) -> Any:
    """`forward` gives its result and what it saves. `backward` takes the gradients, and then that."""

    def run_forward(ctx: Any, *given: Any) -> Any:
        result, saved = forward(*given)
        outputs = result if isinstance(result, tuple | list) else (result,)
        ctx.save_for_backward(*[x for x in saved if isinstance(x, Tensor)])
        ctx.numbers = {n: x for n, x in enumerate(saved) if not isinstance(x, Tensor)}
        ctx.mark_non_differentiable(*[outputs[n] for n in constant])
        ctx.mark_dirty(*[outputs[n] for n in dirty])
        return tuple(result) if isinstance(result, list) else result

    def run_backward(ctx: Any, *grads: Any) -> Any:
        saved = list(ctx.saved_tensors)
        for place, number in ctx.numbers.items():
            saved.insert(place, number)
        return backward(*grads, *saved)

    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    function: Any = type("in Dynamo's graph", (Function,), methods)
    return function.apply(*args)


def trace_backward(
    cls: type[Function],
    ctx: FunctionCtx,
    values: dict[str, Any],
    on_ctx: dict[str, Tensor],
    outputs: Sequence[Any],
) -> dict[tuple[bool, ...], Trace]:
    """The backward as a recording, for when every output has a gradient."""
    tape, stand_in = _BackwardTape(), FunctionCtx(ctx.needs_input_grad)
    vars(stand_in).update(values)
    stand_in.save_for_backward(*[tape.placeholder(x._meta) for x in ctx.saved_tensors])
    grads = [
        tape.placeholder(make_meta(x.shape, None, x.dtype, x.device))
        if isinstance(x, Tensor)
        else None
        for x in outputs
    ]
    outer, state.tape = state.tape, tape
    try:
        result = cls.backward(stand_in, *grads)
    finally:
        state.tape = outer
    results = result if isinstance(result, tuple | list) else (result,)
    return {tuple([grad is not None for grad in grads]): tape.trace(results, lambda *state: ())}
