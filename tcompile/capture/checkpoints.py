"""`checkpoint` under `compile`.

A function that only computes goes into the graph, whose backward repeats what it needs. One that
breaks the graph, or writes to tensors from before it, has to be called again as in eager. That
shows only once part of it is on the tape, so the tape is then run operator by operator, under the
hooks that an eager checkpoint would have set.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from ..aot.partition.checkpoints import mark_checkpoint
from ..aot.recording import Steps
from ..autograd._internal import Grads, Node, edge_of, enable_grad, filled_like
from ..core.dispatch import op, set_history
from ..core.state import SavedHooks, recording_on, state
from ..core.tensor import Tensor, alias
from ..ir.lines import user_line
from ..ops.random import default_generator
from .tape import Position, Tape


class ForwardModes:
    """The modes and the random state of a checkpoint's first run, which its second must have too."""

    def __init__(self, preserve_rng_state: bool) -> None:
        self.modes = state.autocast, state.device, state.transforms, state.vmaps
        with recording_on(None):
            self.random = default_generator.get_state() if preserve_rng_state else None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = ForwardModes(self.random is not None)
        self._install()
        try:
            with enable_grad():
                yield
        finally:
            present._install()

    def _install(self) -> None:
        state.autocast, state.device, state.transforms, state.vmaps = self.modes
        if self.random is not None:
            default_generator.set_state(self.random)


class Frame(Protocol):
    """One eager call of a non-reentrant checkpoint."""

    is_complete: bool

    def pack(self, tensor: Tensor) -> Any: ...

    def unpack(self, ticket: Any) -> Tensor: ...


class Checkpoint:
    """A context manager around one call of the function, while that is recorded."""

    def __init__(
        self,
        tape: Tape,
        args: Sequence[object],
        is_reentrant: bool,
        make_frame: Callable[[Sequence[object]], Frame],
    ) -> None:
        self._tape, self._args, self._make_frame = tape, args, make_frame
        self._is_reentrant, self._site = is_reentrant, user_line()
        self._start = tape.position()
        self._end: Position | None = None
        self.is_eager = False  # whether a graph break has made it run as in eager
        self._frame: Frame | None = None
        self._outer_hooks: SavedHooks | None = None
        self._made: list[weakref.ref[Tensor]] = []  # by the parts that have been run

    def __enter__(self) -> None:
        mark_checkpoint(True)
        self._start = self._tape.position()
        self._tape.checkpoints.append(self)

    def __exit__(self, failure: object, *details: object) -> None:
        tape = self._tape
        try:
            if self.is_eager:
                tape.flush()
            elif failure is None and tape.has_written_to_older(self._start):
                tape.interrupt(
                    "a checkpoint changes tensors from outside it, and must do so again in backward"
                )
        finally:
            if self.is_eager:
                self._stop_saving()
                tape.checkpoints.remove(self)
            elif self in tape.checkpoints[1:]:  # the one around it may yet turn out eager
                self._end = tape.position()
            else:
                tape.checkpoints.clear()
        if not self.is_eager:
            mark_checkpoint(False)

    # Running the tape eagerly

    def steps(self) -> Steps:
        """What to do before which of the calls that are on the tape now."""
        tape = self._tape
        self._made += map(weakref.ref, tape.alive(0 if self.is_eager else self._start.tensors))
        if self.is_eager:
            return []
        slots = [
            x._pending.slot if isinstance(x, Tensor) and x._pending else None for x in self._args
        ]

        def start(in_slot: Callable[[int], Tensor]) -> None:
            self._start_saving([x if n is None else in_slot(n) for x, n in zip(self._args, slots)])

        if self._end is not None:
            return [(self._start.calls, start), (self._end.calls, lambda _: self._stop_saving())]
        tape.eager_checkpoints.add(self._site)
        return [(self._start.calls, start)]

    def _start_saving(self, args: Sequence[object]) -> None:
        self.is_eager, self._outer_hooks = True, state.saved_hooks
        if self._is_reentrant and self._end is None:  # its graph is about to be thrown away
            state.saved_hooks = Tensor.detach, Tensor.detach
        else:
            self._frame = self._make_frame(args)
            state.saved_hooks = self._frame.pack, self._frame.unpack

    def _stop_saving(self) -> None:
        state.saved_hooks = self._outer_hooks
        if self._frame is not None:
            self._frame.is_complete = True

    # A reentrant checkpoint is a Function, whose forward has gradients off.

    def forget_histories(self) -> None:
        """Detach all that the function has made, after it was run eagerly."""
        for tensor in (ref() for ref in self._made):
            if tensor is not None and tensor._grad_fn is not None:
                tensor._view = None
                set_history(tensor, None, 0)

    def as_outputs(self, result: object) -> Any:
        """The recorded function's result. Only it, or the items of its tuple, get gradients."""
        items = result if isinstance(result, tuple) else (result,)
        outputs = [x for x in items if isinstance(x, Tensor)]
        kept = {*map(id, outputs), *(id(x._view.base) for x in outputs if x._view)}
        own = []
        for tensor in self._tape.alive(self._start.tensors):
            if tensor._grad_fn is not None and id(tensor) not in kept:
                self._tape.detach_in_place(tensor)
            elif tensor._grad_fn is not None and tensor._view is None:
                own += [x for x in outputs if x is tensor][:1]
        if len(own) < 2:
            return result
        joined = dict(zip(map(id, own), _with_zeros_for_unused(own)))
        return tuple([joined.get(id(x), x) for x in items])


def start_checkpoint(
    args: Sequence[object], is_reentrant: bool, make_frame: Callable[[Sequence[object]], Frame]
) -> Checkpoint | None:
    """A checkpoint to record, or None if it is known to be eager.

    The caller then breaks the graph at once, so that what came before is still compiled.
    """
    tape = state.tape
    assert isinstance(tape, Tape)
    if user_line() in tape.eager_checkpoints or any(each.is_eager for each in tape.checkpoints):
        return None
    return Checkpoint(tape, args, is_reentrant, make_frame)


def eager_steps(tape: Tape) -> Steps:
    """When to set and clear the hooks, as the tape is run eagerly. It forgets ended checkpoints."""
    steps = [step for checkpoint in tape.checkpoints for step in checkpoint.steps()]
    tape.checkpoints = [each for each in tape.checkpoints if each._end is None]
    return sorted(steps, key=lambda step: step[0])


class _ZerosForUnused(Node):
    """A node that passes gradients on, with zeros in place of those that are missing."""

    __slots__ = ()

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        pairs = zip(grads, self.metas)
        return [filled_like(meta, 0) if g is None and meta else g for g, meta in pairs]


@op
def _with_zeros_for_unused(tensors: list[Tensor]) -> list[Tensor]:
    """The same values. Once one has a gradient, all have, as with the outputs of a Function."""
    node = _ZerosForUnused(list(map(edge_of, tensors)), [x._meta for x in tensors])
    results = list(map(alias, tensors))
    for number, result in enumerate(results):
        set_history(result, node, number)
    return results
