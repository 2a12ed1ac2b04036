"""Custom Functions under `compile`. The forward is ordinary code on the tape; the backward is traced.

The backward is run once on tensors without values, under a strict observer that stops it before
it does anything that a graph could not do again, and undoes what it changed.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..aot.backward_writes import safe_to_write
from ..aot.history import NeedsRealBackward
from ..aot.recording import Opaque, RecordedCall, Replay, Structure
from ..autograd._internal import (
    attach,
    backward_of,
    forget_marked_tensors,
    is_once_differentiable,
    locked_view,
    marks_of,
    save_attributes,
)
from ..autograd.function import Function, FunctionCtx, once_differentiable
from ..core.dispatch import op
from ..core.state import changed_modes, defaults, state
from ..core.storage import Storage
from ..core.tensor import Tensor, make_tensor
from ..ir.layout import Meta, make_meta
from ..ir.lines import user_line
from ..ops.random import Generator
from ..runtime.bounded import BoundedDict
from .config import config
from .effects import Effect, unobserved
from .errors import Obstacle, Unguardable
from .guards.observer import Observer
from .guards.source import Guard
from .tape import Tape

Arrived = tuple[bool, ...]  # for each output, whether it has a gradient
_MOST_OUTPUTS = 3  # for which a backward is traced with each choice of missing gradients
# A backward that launches a kernel may read these. They will be as in the trace, since its gradients
# are made contiguous.
_FOR_KERNELS = ("stride", "is_contiguous", "is_cuda", "is_floating_point")


class Unsound(BaseException):
    """A backward cannot be traced. It is no Exception, so that the user's code cannot catch it."""

    def __init__(self, reason: str, file: str | None = None, line: int = 0) -> None:
        super().__init__(f"{reason} ({file}:{line})" if file else reason)


class StrictTape(Tape):
    """Records a backward, and refuses what a graph could not do again."""

    changes_inputs = False

    def _change(self, tensors: Sequence[Tensor], effect: Effect) -> None:
        """Note a write to an input. Only the user's kernels may do that, to store a gradient there."""
        if not _runs_users_code(self.calls[-1]) and any(
            self.root(tensors[place]) is not None for place in effect.written
        ):
            self.changes_inputs = True
        super()._change(tensors, effect)

    def placeholder(self, meta: Meta) -> Tensor:
        """A new input."""
        tensor = make_tensor(meta, Storage(None))
        self.slot(tensor)
        return tensor

    def trace(self, results: Sequence[Tensor | None], guard: Guard) -> BackwardRecording:
        if self.changes_inputs:
            raise Unsound("it changes a gradient or a saved tensor in place")
        structure, numbers, _ = self.recording([self.slot(x) for x in results if x is not None])
        returned = tuple([x is not None for x in results])
        runs_users_code = any(map(_runs_users_code, structure.calls))
        return BackwardRecording(
            structure, list(numbers), returned, guard, frozenset(self.written), runs_users_code
        )

    def interrupt(self, reason: str) -> None:
        raise Unsound(reason, *user_line())

    side_effect = interrupt

    def constant(self, tensor: Tensor) -> Tensor:
        raise Unsound("it makes a tensor from Python data")

    def draw(self, generator: Generator) -> Tensor:
        raise Unsound("it draws random numbers")

    def new_level(self) -> None:
        raise Unsound("it uses a transform of `func`")

    def attach_function(self, *call: object) -> None:
        raise Unsound("it differentiates another Function")


class BackwardRecording(NamedTuple):
    """A backward as a recording. Its inputs are the saved tensors, those on ctx, and the gradients."""

    structure: Structure
    numbers: list[Any]
    returned: tuple[bool, ...]  # for each of its results, whether that is a tensor
    guard: Guard
    written: frozenset[int]  # the inputs that the user's kernels change
    is_first_order: bool  # it runs the user's kernels, whose derivatives are not recorded


def _runs_users_code(call: RecordedCall) -> bool:
    return hasattr(call.operator, "runs_users_code")


class FunctionCall:
    """One call of a Function: the user's own objects, which a recording must not keep alive."""

    def __init__(
        self, cls: type[Function], values: dict[str, Any], traces: dict[Arrived, BackwardRecording]
    ) -> None:
        """`values` are the attributes of ctx that are not tensors."""
        self.cls, self.values, self._traces, self._settings = cls, values, traces, _settings()

    def still_holds(self) -> bool:
        """Whether the outside state that the backward read is as it was."""
        backward = backward_of(self.cls)
        return self._settings == _settings() and all(
            type(trace.guard(backward, self.values)) is tuple for trace in self._traces.values()
        )


class TracedBackward(Opaque):
    """What a tape holds of a FunctionCall. Two with equal recordings are equal, and share a program."""

    def __init__(
        self,
        call: FunctionCall,
        ctx: FunctionCtx,
        names: list[str],
        traces: dict[Arrived, BackwardRecording],
    ) -> None:
        """`names` are those of the tensors on ctx."""
        self.call, self.function = weakref.ref(call), call.cls.__name__
        self.names, self.traces = names, traces
        self.needs_input_grad, self.materialize = (
            ctx.needs_input_grad,
            marks_of(ctx).materialize_grads,
        )
        self.once = is_once_differentiable(backward_of(call.cls))
        recorded = [(arrived, t.structure, t.returned) for arrived, t in traces.items()]
        self._key = *recorded, self.materialize, self.once
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedBackward) and self._key == other._key

    def on_fakes(
        self, numbers: list[list[Any]], ctx: FunctionCtx, *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Replay the trace that fits these gradients, as the backward of the joint graph."""
        arrived = tuple([g is not None for g in grads])
        if arrived not in self.traces:
            raise NeedsRealBackward
        trace, given = self.traces[arrived], [x for x in ctx.saved_tensors if x is not None]
        if state.grad_enabled and trace.is_first_order:
            raise NeedsRealBackward
        if state.tracer is not None:
            given = safe_to_write(state.tracer, given, trace.written)
        for grad in (g.contiguous() for g in grads if g is not None):
            given.append(grad.clone() if len(given) in trace.written else grad)  # it may be shared
        structure, remaining = trace.structure, iter(numbers[list(self.traces).index(arrived)])
        for each in structure.inputs:
            each.meta(remaining)
        in_slot = Replay(given, remaining).run(structure.calls, state.grad_enabled)
        results = map(in_slot, structure.outputs)
        if trace.written:  # a gradient must not stay in the memory of a saved tensor
            results = map(Tensor.clone, results)
        return tuple([next(results) if is_tensor else None for is_tensor in trace.returned])


def _settings() -> tuple[object, ...]:
    return config.capture_autograd_function, *config.strict_backward_banned


@op
def _attach(
    traced: TracedBackward,
    numbers: list[list[Any]],
    args: list[Tensor | None],
    outputs: list[Tensor | None],
    saved: list[Tensor | None],
    on_ctx: list[Tensor],
    constant: list[Tensor],
    dirty: list[Tensor],
) -> tuple[Any, ...]:
    """The operator that gives a Function's outputs their history."""
    ctx = FunctionCtx(traced.needs_input_grad)
    ctx.set_materialize_grads(traced.materialize)
    ctx.save_for_backward(*saved)
    ctx.mark_non_differentiable(*constant)
    ctx.mark_dirty(*dirty)
    vars(ctx).update(zip(traced.names, on_ctx))
    # The call may be gone when its forward is run again, to find an error's details.
    if state.tracer is None and (call := traced.call()) is not None:
        vars(ctx).update(call.values)
        return attach(traced.function, backward_of(call.cls), ctx, args, outputs)

    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return traced.on_fakes(numbers, ctx, *grads)

    marked = once_differentiable(backward) if traced.once else backward
    results = attach(traced.function, marked, ctx, args, outputs)
    save_attributes(ctx, traced.names)  # so that the partitioner knows of them
    return results


def attach_function(
    tape: Tape,
    cls: type[Function],
    ctx: FunctionCtx,
    args: Sequence[object],
    outputs: Sequence[Any],
    find_traces: Callable[..., dict[Arrived, BackwardRecording]] | None = None,
) -> tuple[Any, ...] | None:
    """The outputs with their history, or None after a graph break."""
    on_ctx = {name: value for name, value in vars(ctx).items() if isinstance(value, Tensor)}
    values = {name: value for name, value in vars(ctx).items() if name not in on_ctx}
    try:
        traces = (find_traces or _find_traces)(cls, ctx, values, on_ctx, outputs)
    except Unsound as unsound:
        tape.interrupt(f"the Function {cls.__name__} is not traced, since {unsound}")
        return None

    def only_tensors(items: Sequence[object]) -> list[Tensor | None]:
        return [item if isinstance(item, Tensor) else None for item in items]

    call, marks = FunctionCall(cls, values, traces), marks_of(ctx)
    tape.functions.append(call)
    results = _attach(
        TracedBackward(call, ctx, list(on_ctx), traces),
        [trace.numbers for trace in traces.values()],
        only_tensors(args),
        only_tensors(outputs),
        list(marks.saved),
        list(on_ctx.values()),
        list(marks.non_differentiable),
        list(marks.dirty),
    )
    # An output that aliases another tensor is a locked view. `_attach` could not tell on fakes,
    # which are all separate memory.
    for result, output in zip(results, outputs):
        if result is not None and result._is_tracked and result is not output:
            others = [x for x in (*args, *outputs) if isinstance(x, Tensor) and x is not output]
            if any(x._storage is output._storage for x in others):
                result._view = locked_view(cls.__name__, output)._view
    forget_marked_tensors(ctx)
    return tuple([output if result is None else result for result, output in zip(results, outputs)])


_traces = BoundedDict[Hashable, list[BackwardRecording]](1024)


def forget_traces() -> None:
    _traces.clear()


def _find_traces(
    cls: type[Function],
    ctx: FunctionCtx,
    values: dict[str, Any],
    on_ctx: dict[str, Tensor],
    outputs: Sequence[Any],
) -> dict[Arrived, BackwardRecording]:
    """A trace of the backward for each choice of outputs that may get gradients."""
    if not config.capture_autograd_function:
        raise Unsound("config.capture_autograd_function is off")
    if cls.vjp is not Function.vjp:
        raise Unsound("it defines vjp")
    marks = marks_of(ctx)
    saved = tuple([None if x is None else x._meta for x in marks.saved])
    named = tuple([(name, x._meta) for name, x in on_ctx.items()])
    backward = backward_of(cls)

    def trace(arrived: Arrived) -> BackwardRecording:
        metas = [x._meta if here else None for x, here in zip(outputs, arrived)]
        grads = tuple([m and make_meta(m.shape, None, m.dtype, m.device) for m in metas])
        return _find_trace(backward, ctx.needs_input_grad, values, saved, named, grads)

    if marks.materialize_grads:
        everything = tuple([isinstance(x, Tensor) for x in outputs])
        return {everything: trace(everything)}
    everything = tuple([_gets_gradient(x, marks.non_differentiable) for x in outputs])
    traces = {everything: trace(everything)}
    if sum(everything) <= _MOST_OUTPUTS:
        choices = [(True, False) if here else (False,) for here in everything]
        for arrived in itertools.product(*choices):
            with suppress(Unsound):  # the real backward runs if this case ever comes
                traces[arrived] = trace(arrived)
    return traces


def _gets_gradient(output: object, non_differentiable: Sequence[Tensor]) -> bool:
    floating = isinstance(output, Tensor) and output.dtype.is_floating_point
    return floating and not any(output is x for x in non_differentiable)


def _find_trace(
    backward: Callable[..., object], needs: tuple[bool, ...], values: dict[str, Any], *metas: Any
) -> BackwardRecording:
    inner = getattr(backward, "__wrapped__", backward)
    key = getattr(inner, "__code__", None), needs, *metas, _settings(), defaults()
    for trace in _traces.get(key, ()):
        if type(trace.guard(backward, values)) is tuple:
            return trace
    with unobserved():
        trace = _trace(backward, needs, values, *metas)
    _traces[key] = [trace, *_traces.get(key, ())[:3]]
    return trace


def _trace(
    backward: Callable[..., Any],
    needs_input_grad: tuple[bool, ...],
    values: dict[str, Any],
    saved: Sequence[Meta | None],
    named: Sequence[tuple[str, Meta]],
    grads: Sequence[Meta | None],
) -> BackwardRecording:
    """Run the backward on placeholders, and record it. Raises `Unsound` if a graph could not repeat it."""
    tape, ctx = StrictTape(), FunctionCtx(needs_input_grad)

    def placeholder(meta: Meta | None) -> Tensor | None:
        return None if meta is None else tape.placeholder(meta)

    def stop(obstacle: Obstacle) -> None:
        raise Unsound(obstacle.reason, obstacle.file, obstacle.line)

    ctx.save_for_backward(*map(placeholder, saved))
    vars(ctx).update(values, **{name: placeholder(meta) for name, meta in named})
    arrivals, attributes = list(map(placeholder, grads)), dict(vars(ctx))
    count = len(tape.inputs)
    observer = Observer(stop, config.strict_backward_banned, _FOR_KERNELS)
    try:
        observer.snapshot.add_roots(backward=backward, ctx=values)
        # With gradients on, a replay follows create_graph.
        with changed_modes(tape=tape, grad_enabled=True, autocast=None, transforms=None), observer:
            result = backward(ctx, *arrivals)
        guard = observer.snapshot.guard([])
        changed = any(vars(ctx).get(name) is not value for name, value in attributes.items())
        if (
            changed
            or len(vars(ctx)) != len(attributes)
            or observer.snapshot.first_change(guard, backward, values)
        ):
            raise Unsound("it has side effects")
    except BaseException as error:
        observer.snapshot.undo.run()
        if isinstance(error, Unguardable):
            raise Unsound(str(error)) from None
        if isinstance(error, Exception):  # the real backward will raise it, if it is ever run
            raise Unsound(f"it raises {type(error).__name__}") from None
        raise
    if observer.excused and not any(map(_runs_users_code, tape.calls)):
        stop(observer.excused)
    results = result if isinstance(result, tuple) else (result,)
    if not all(x is None or isinstance(x, Tensor) for x in results):
        raise Unsound("it returns something that is no tensor")
    trace = tape.trace(results, guard)
    if len(tape.inputs) > count:
        raise Unsound("it uses a tensor that was not saved for it")
    return trace
