"""Trading time for memory: a function saves nothing for backward, and is run again there."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ..autograd import Function, backward, no_grad
from ..autograd._internal import SavedTensor, changed_in_place
from ..autograd.graph import saved_tensors_hooks
from ..capture.checkpoints import ForwardModes, start_checkpoint
from ..capture.compile import is_compiling
from ..capture.errors import warn
from ..core.state import graph_break, recording_on, running_backward, state
from ..core.tensor import Tensor, counter_of
from ..ir.layout import Meta
from ..ops.complex import ComplexTensor
from ..ops.missing import missing_names

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential", "set_checkpoint_early_stop"]

_early_stop: bool | None = None


class CheckpointError(RuntimeError):
    """The function did not do the same when it was run again."""


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Any, Any]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only its arguments for backward.

    Prefer `use_reentrant=False`, which works with `grad`, `inputs=` and nested results. Under
    `compile` a function that only computes is called once, and the backward repeats what it needs.
    """
    if debug:
        raise NotImplementedError("checkpoint(debug=True) is not supported")
    if determinism_check not in ("default", "none"):
        raise ValueError(
            f'determinism_check must be "default" or "none", not {determinism_check!r}'
        )
    if any(type(x) is ComplexTensor for x in args):
        function, args = _taking_pairs(function, args)
    reentrant = use_reentrant is None or use_reentrant
    if reentrant and (kwargs or context_fn):
        raise ValueError(f"passing {', '.join(kwargs) or 'context_fn'} needs use_reentrant=False")
    if use_reentrant is None:
        warn("checkpoint() needs use_reentrant=False or True; taking True")
    if reentrant and not any(isinstance(x, Tensor) and x._is_tracked for x in args):
        warn(
            "no argument of checkpoint() requires grad, so with use_reentrant=True nothing inside "
            "it gets a gradient"
        )
        with no_grad():
            return function(*args)
    first, again = context_fn() if context_fn else (None, None)
    if not state.grad_enabled:
        return _call_in(first, function, args, kwargs)
    modes = ForwardModes(preserve_rng_state)
    stop = early_stop if _early_stop is None else _early_stop

    def make_frame(given: Sequence[Any]) -> _Frame:
        def run(*saved: Any) -> None:
            _call_in(again, function, saved, kwargs)

        return _Frame(run, given, modes, stop, determinism_check != "none")

    if context_fn is None and is_compiling():
        recorded = start_checkpoint(args, reentrant, make_frame)
        if recorded is not None:
            with recorded:
                result = function(*args, **kwargs)
            if not reentrant:
                return result
            if not recorded.is_eager:
                return recorded.as_outputs(result)
            recorded.forget_histories()
            with recording_on(None):
                return _Reentrant.apply(function, lambda *given: result, modes, *args)
    # The second run is eager, so the first must be too, or they would save different tensors.
    graph_break("this checkpoint() has to call its function again in backward")
    with recording_on(None):
        if reentrant:
            return _Reentrant.apply(function, function, modes, *args)
        frame = make_frame(args)
        with saved_tensors_hooks(frame.pack, frame.unpack):
            result = _call_in(first, function, args, kwargs)
    frame.is_complete = True
    return result


def _taking_pairs(
    function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The same call with real arguments, since only those can be saved."""
    are_complex = [type(x) is ComplexTensor for x in args]

    def call(*given: Any, **kwargs: object) -> Any:
        return function(
            *[ComplexTensor(x) if c else x for x, c in zip(given, are_complex)], **kwargs
        )

    return call, tuple([x._pairs if c else x for x, c in zip(args, are_complex)])


def _call_in(
    context: AbstractContextManager[object] | None,
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Any:
    if context is None:
        return function(*args, **kwargs)
    with context:
        return function(*args, **kwargs)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: object,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply the functions in turn, with a checkpoint around each segment but the last."""
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(f"{len(steps)} functions cannot be cut into {segments} segments")
    size = len(steps) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(
            _chained(steps[start : start + size]),
            input,
            use_reentrant=use_reentrant,
            preserve_rng_state=preserve_rng_state,
        )
    return _chained(steps[last:])(input)


def _chained(steps: Sequence[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    def chain(value: object) -> Any:
        for step in steps:
            value = step(value)
        return value

    return chain


@contextlib.contextmanager
def set_checkpoint_early_stop(enable: bool) -> Iterator[None]:
    """Overrides `early_stop`: whether a second run ends once it has made all that is needed."""
    global _early_stop
    before, _early_stop = _early_stop, enable
    try:
        yield
    finally:
        _early_stop = before


class _Reentrant(Function):
    """Runs with gradients off. Its backward builds the graph, and runs a backward of its own."""

    @staticmethod
    def forward(
        ctx: Any,
        function: Callable[..., object],
        first_run: Callable[..., object],
        modes: ForwardModes,
        *args: object,
    ) -> Any:
        ctx.function, ctx.modes = function, modes
        ctx.plain = [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in args])
        return first_run(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if running_backward().is_selective:
            raise RuntimeError(
                "checkpoint(use_reentrant=True) works with neither grad() nor backward(inputs=...), "
                "nor with split_backward(); pass use_reentrant=False"
            )
        args = [
            plain if x is None else x.detach().requires_grad_(x._is_tracked)
            for plain, x in zip(ctx.plain, ctx.saved_tensors)
        ]
        with ctx.modes.restored():
            result = ctx.function(*args)
        outputs = result if isinstance(result, tuple) else (result,)
        pairs = [(y, g) for y, g in zip(outputs, grads) if isinstance(y, Tensor) and y._is_tracked]
        if not pairs:
            raise RuntimeError("no output of the function given to checkpoint() requires grad")
        backward([y for y, _ in pairs], [g for _, g in pairs])
        return None, None, None, *[x.grad if isinstance(x, Tensor) else None for x in args]


class _Enough(BaseException):
    """Ends a second run early. Not an Exception, so that the function's own code lets it pass."""


class _Ticket:
    """Stands for one saved tensor, for as long as its node would have kept that."""

    def __init__(self, meta: Meta) -> None:
        self.meta = meta
        # Each backward has values of its own, so a retained graph holds none between two.
        self.values: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()
        self.versions: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


class _Frame:
    """One non-reentrant call. Its graph is the ordinary one, with tickets for the saved tensors."""

    def __init__(
        self,
        run: Callable[..., None],
        args: Sequence[object],
        modes: ForwardModes,
        early_stop: bool,
        checked: bool,
    ) -> None:
        self.run, self.modes = run, modes
        self.early_stop, self.checked = early_stop, checked
        # Saved like any tensor, so an enclosing checkpoint need not keep them either.
        self.args = [
            SavedTensor(x) if isinstance(x, Tensor) and not x.is_inference() else x for x in args
        ]
        self.tickets: list[weakref.ref[_Ticket]] = []
        self.is_complete = False

    def name(self) -> str:
        return "checkpoint()"

    def pack(self, tensor: Tensor) -> _Ticket:
        ticket = _Ticket(tensor._meta)
        self.tickets.append(weakref.ref(ticket))
        return ticket

    def unpack(self, ticket: _Ticket) -> Tensor:
        user = state.backward_pass or _Ticket(ticket.meta)  # outside backward, nothing is kept
        if user not in ticket.values:
            self._run_again(user)
        # A value may be an argument's memory, and a split backward pauses before some are used.
        if counter_of(ticket.values[user]).version != ticket.versions[user]:
            raise changed_in_place(ticket.meta, self.name())
        return ticket.values[user]

    def _run_again(self, user: object) -> None:
        tickets, count = list(self.tickets), 0

        def refill(tensor: Tensor) -> Tensor:
            nonlocal count
            value, count = tensor.detach(), count + 1
            ticket = tickets[count - 1]() if count <= len(tickets) else None
            if ticket is not None:
                meta = ticket.meta
                if self.checked and (value.shape != meta.shape or value.dtype is not meta.dtype):
                    raise _differs(f"a {value._meta} tensor in place of a {meta} one")
                ticket.values[user] = value
            if self.early_stop and count == len(tickets):
                raise _Enough
            return value

        reader: Any = self
        with self.modes.restored(), contextlib.suppress(_Enough):
            args = [x.unpack(reader) if isinstance(x, SavedTensor) else x for x in self.args]
            with saved_tensors_hooks(refill, lambda value: value):
                self.run(*args)
        if count < len(tickets) or (count > len(tickets) and self.is_complete):
            raise _differs(f"{count} tensors in place of {len(tickets)}")
        for ticket in filter(None, [ref() for ref in tickets]):
            ticket.versions[user] = counter_of(ticket.values[user]).version


def _differs(what: str) -> CheckpointError:
    return CheckpointError(
        f"when checkpoint() ran its function again, that saved {what}. It must do the same both "
        "times, so nothing that it reads may change between forward and backward."
    )


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
