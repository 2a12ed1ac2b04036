"""The nodes of the autograd graph, the edges between them, and the tensors that they save."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..core.state import changed_modes, recording_on, running_backward, shared, state
from ..core.storage import Storage
from ..core.tensor import INFERENCE, Tensor, alias, counter_of
from ..ir.graph import Origin
from ..ir.layout import Meta, Shape, memory_order
from ..ir.lines import user_line
from ..runtime.locks import brief_lock
from ..runtime.ownership import OWN, references

if TYPE_CHECKING:
    from ._tangents import Dual

Grads = list[Tensor | None]
Edge = tuple["Node", int]  # a node, and which of its outputs
Hook = Callable[..., Any]
DeferredWork = Callable[[], Sequence[Tensor | None]]  # from `Node.split`; a gradient for each edge

_sequence = itertools.count()
_accumulating = brief_lock()
_lock, _unlock = _accumulating.acquire, _accumulating.release


class GraphFreed(RuntimeError):
    """Backward needs saved tensors that an earlier one has freed."""


def graph_freed() -> GraphFreed:
    return GraphFreed(
        "this graph's saved tensors were freed by an earlier backward. To go through it again, "
        "pass retain_graph=True to the earlier call."
    )


def changed_in_place(what: object, saver: str) -> RuntimeError:
    return RuntimeError(
        f"a tensor ({what}) that {saver} needs was changed in place after it was saved. "
        "Change a clone() of it, or use the out-of-place operator. Under "
        "autograd.detect_anomaly(), this error also shows the line that saved it."
    )


class RemovableHandle:
    """Removes a hook, on `remove()` or at the end of a `with` block."""

    _numbers = itertools.count()

    def __init__(self, hooks: dict[int, Hook], hook: Hook) -> None:
        if not callable(hook):
            raise TypeError(f"a hook must be callable, not {type(hook).__name__}")
        self._hooks, self.id = hooks, next(self._numbers)
        hooks[self.id] = hook

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def next_sequence() -> int:
    """A number between the `sequence` of the nodes so far and that of all later ones."""
    return next(_sequence)


class Hooks:
    """The hooks of a node, or of a leaf tensor, which outlives its node. Each has its handle's id."""

    def __init__(self) -> None:
        self.on_output: dict[int, dict[int, Hook]] = {}  # `Tensor.register_hook`, for each output
        self.retained: dict[int, weakref.ref[Tensor]] = {}  # `retain_grad`, for each output
        self.before: dict[int, Hook] = {}  # `Node.register_prehook`
        self.after: dict[int, Hook] = {}  # `Node.register_hook`
        self.accumulated: dict[int, Hook] = {}  # `register_post_accumulate_grad_hook`
        self.metadata: dict[Any, Any] = {}  # `Node.metadata`

    def watched_outputs(self) -> set[int]:
        return {number for number, hooks in self.on_output.items() if hooks} | set(self.retained)

    def run_on_output(self, number: int, grad: Tensor | None) -> Tensor | None:
        """Pass an output's gradient through its hooks, and store it if it is retained."""
        running_backward().before_hooks[number] = grad
        for hook in list(self.on_output.get(number, {}).values()):
            grad = checked_replacement(grad, hook(grad))
        tensor = self.retained[number]() if number in self.retained else None
        if tensor is not None and grad is not None:
            with _accumulating:
                tensor._grad = grad.clone() if tensor._grad is None else tensor._grad + grad
        return grad


def checked_replacement(grad: Tensor | None, new: object) -> Tensor | None:
    """The gradient after a hook that has returned `new`."""
    if new is None:
        return grad
    if not isinstance(new, Tensor):
        raise TypeError(f"a hook must return a tensor or None, not {type(new).__name__}")
    if grad is None:
        raise RuntimeError("a hook that is given None, for a missing gradient, must return None")
    if new.shape != grad.shape or new.dtype is not grad.dtype:
        raise RuntimeError(f"a hook replaced a {grad._meta} gradient by a {new._meta} one")
    return new


def node_name(operator: str) -> str:
    return operator.title().replace("_", "") + "Backward0"


class Node:
    """One step of backward: from the gradients of some outputs to those of the inputs, at `edges`."""

    __slots__ = (
        *("edges", "metas", "saved", "sequence", "hooks"),
        *("operator", "origin", "is_checked_when_idle", "__weakref__"),
    )
    takes_missing_grads = False  # whether it runs even when no gradient has arrived

    def __init__(self, edges: Sequence[Edge | None], metas: Sequence[Meta | None]) -> None:
        self.edges = edges  # for each input, where its gradient goes
        self.metas = metas  # of the outputs
        self.saved: Sequence[SavedTensor] | None = ()  # None once freed
        self.sequence = next(_sequence)  # later nodes have higher numbers, and run first
        self.hooks: Hooks | None = None
        self.is_checked_when_idle = True  # whether `saved` is checked even if no gradient arrives
        self.operator: str | None = state.operator  # which made it, for its name
        self.origin: Origin | None = user_line() if shared.anomaly else None
        if state.tracer is not None:
            self.origin = state.tracer.build.origin

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        """Compute a gradient or None for each edge, from those of the outputs.

        Only the `wanted` ones are used. The engine sums each to its input's shape, and casts it.
        `keep` is whether the graph is retained.
        """
        raise NotImplementedError

    def run(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        """Call `backward` if a gradient has arrived, and then free what was saved."""
        if grads[0] is not None or self.takes_missing_grads or any(g is not None for g in grads):
            results = self.backward(grads, wanted, keep)
        else:
            if self.is_checked_when_idle:
                self.unpack()  # a freed or changed tensor is an error all the same
            results = [None] * len(self.edges)
        if self.saved and not keep:
            self.saved = None
        return results

    def split(
        self, grads: Grads, now: Sequence[bool], later: Sequence[bool]
    ) -> tuple[Sequence[Tensor | None], DeferredWork | None]:
        """Run for the edges in `now` and `later`, and free what was saved. The work for those in
        `later` may be put off, and their results are then None."""
        return self.run(grads, [a or b for a, b in zip(now, later)], False), None

    def is_self_contained(self) -> bool:
        """Whether running it calls no user code, which could look at the backward pass."""
        return False

    def arrive(self, grads: Grads, captured: Iterable[int]) -> None:
        """Turn what has been sent to the outputs into their final gradients."""
        if self.hooks is not None:
            for number in sorted(self.hooks.watched_outputs()):
                grads[number] = self.hooks.run_on_output(number, grads[number])

    def unpack(self, with_history: bool = False) -> list[Tensor]:
        """The saved tensors. Raises if they have been freed, or changed in place."""
        if self.saved is None:
            raise graph_freed()
        return [saved.unpack(self, with_history) for saved in self.saved]

    def check_may_be_watched(self) -> None:
        """Raise if the gradient at an output may not be asked for, or hooked."""

    def hook_table(self) -> Hooks:
        if self.hooks is None:
            self.check_may_be_watched()
            self.hooks = Hooks()
        return self.hooks

    def hand_over_retained(self, number: int, node: Node, new_number: int) -> None:
        if self.hooks is not None and number in self.hooks.retained:
            node.hook_table().retained[new_number] = self.hooks.retained.pop(number)

    def name(self) -> str:
        return node_name(self.operator) if self.operator else type(self).__name__

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    @property
    def metadata(self) -> dict[Any, Any]:
        """A dict for the user's own notes."""
        return self.hook_table().metadata

    def register_prehook(self, hook: Hook) -> RemovableHandle:
        """`hook(grad_outputs)` runs before this node, and may return new ones."""
        return RemovableHandle(self.hook_table().before, hook)

    def register_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(grad_inputs, grad_outputs)` runs after this node, and may return new grad_inputs."""
        return RemovableHandle(self.hook_table().after, hook)

    def __repr__(self) -> str:
        return f"<{self.name()}>"


class AccumulateGrad(Node):
    """Adds a leaf's gradient into its `.grad`."""

    __slots__ = ("variable",)
    takes_missing_grads = True  # for its hooks

    def __init__(self, leaf: Tensor) -> None:
        # `Node.__init__` would double the cost, and each training step makes one for each leaf.
        self.variable, self.metas, self.sequence = leaf, (leaf._meta,), next(_sequence)
        self.edges = self.saved = ()
        self.hooks = self.operator = None
        self.is_checked_when_idle = True
        self.origin = user_line() if shared.anomaly else None

    def arrive(self, grads: Grads, captured: Iterable[int]) -> None:
        if self.variable._hooks is not None:
            grads[0] = self.variable._hooks.run_on_output(0, grads[0])

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        leaf, grad = self.variable, grads[0]
        grads[0] = None
        if leaf._grad_fn is not None and grad is not None:
            raise RuntimeError(
                "a leaf of this graph has since been given a history by an in-place operator"
            )
        if not leaf._requires_grad:
            return ()
        if grad is not None:
            unshared = references(grad) == OWN and _owns_its_memory(grad)
            accumulate(leaf, grad, unshared)
        if leaf._hooks is not None:
            for hook in list(leaf._hooks.accumulated.values()):
                if (result := hook(leaf)) is not None and result is not leaf:
                    raise RuntimeError("a post-accumulate hook must return None")
        return ()


def _owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor, or array, can show the same memory."""
    storage, view = tensor._storage, tensor._view
    if view is not None:
        base = view.base
        if references(base) - OWN > 1 or base.numel() != tensor.numel():
            return False
    return references(storage) - OWN == 1 + (view is not None) and not storage.is_shared


def accumulate_all(leaves: Iterable[tuple[AccumulateGrad, int]], grads: Grads) -> None:
    """Add `grads[place]` to each leaf's `.grad`, and clear that entry so that it can be reused.

    This is a fast path for leaves without hooks, while gradients are off.
    """
    for node, place in leaves:
        leaf, grad, grads[place] = node.variable, grads[place], None
        if grad is None:
            continue
        if _may_become_grad(grad, leaf) and references(grad) == OWN:
            with _accumulating:
                if leaf._grad is None:
                    leaf._grad, grad = grad, None
        if grad is not None:
            given: Grads = [grad]
            grad = None
            node.backward(given, (), False)


def _may_become_grad(grad: Tensor, leaf: Tensor) -> bool:
    """Whether `accumulate` would give the leaf this very memory, and nothing else would change."""
    storage = grad._storage
    return (
        grad._meta is leaf._meta
        and grad._view is grad._grad_fn is leaf._grad_fn is None
        and leaf._requires_grad
        and not (grad._requires_grad or storage.is_shared)
        and references(storage) - OWN == 1
        and _layout(leaf._meta)[0]
    )


def accumulate(leaf: Tensor, grad: Tensor, unshared: bool) -> None:
    """Add to the leaf's `.grad`. A first gradient is copied, unless it is `unshared` and fits."""
    modes = state.__dict__
    may_take = unshared and not modes["grad_enabled"]
    is_real = modes["tape"] is None and modes["tracer"] is None
    _lock()
    try:
        if leaf._grad is not None and modes["grad_enabled"]:
            leaf.grad = leaf._grad + grad
        elif leaf._grad is not None:
            leaf._grad.add_(grad)
        elif may_take and is_real and grad._meta is leaf._meta and _layout(leaf._meta)[0]:
            leaf._grad = alias(grad)  # as below, without the checks that it cannot fail
        else:
            leaf.grad = grad_laid_out_for(leaf, grad, may_take)
    finally:
        _unlock()


def grad_laid_out_for(leaf: Tensor, grad: Tensor, may_take: bool) -> Tensor:
    """The gradient with the leaf's strides. With `may_take`, it is copied only if need be."""
    is_dense, order = (_layout.__wrapped__ if state.tracer else _layout)(leaf._meta)
    if may_take and grad._meta is leaf._meta and is_dense:
        return grad.detach()
    return grad._copy_in_order(order)


@functools.lru_cache(1024)  # not for symbolic sizes, whose comparisons must leave guards
def _layout(meta: Meta) -> tuple[bool, Shape]:
    return meta.is_dense(), memory_order(meta.shape, [meta])


def edge_of(tensor: Tensor) -> Edge | None:
    """Where the tensor's gradient goes, if it has one."""
    if tensor._view is not None:
        tensor._follow_base()
    if tensor._grad_fn is not None:
        return tensor._grad_fn, tensor._output_nr
    if not tensor._requires_grad:
        return None
    node = tensor._accumulator() if tensor._accumulator is not None else None
    if node is None:
        _lock()  # `with` takes twice as long
        try:
            node = (tensor._accumulator and tensor._accumulator()) or AccumulateGrad(tensor)
            tensor._accumulator = weakref.ref(node)
        finally:
            _unlock()
    return node, 0


class SavedTensor:
    """A tensor kept for backward. An output is kept without its history, which would be a cycle."""

    __slots__ = ("tensor", "version", "had_history", "output_nr", "packed")

    def __init__(self, tensor: Tensor, output_nr: int | None = None) -> None:
        if tensor._flags & INFERENCE:
            raise RuntimeError(
                "a tensor made in inference mode cannot be saved for backward; clone() it"
            )
        self.version = (tensor._counter or tensor._storage).version
        self.had_history = output_nr is None and tensor._grad_fn is not None
        self.output_nr = output_nr
        self.tensor: Tensor | None = tensor if output_nr is None else alias(tensor)
        # In place of `tensor` under saved-tensor hooks: how to unpack it, its edge and its tangents.
        self.packed: tuple[Callable[[], Tensor], Edge | None, Dual | None] | None = None
        if state.saved_hooks is not None:
            edge = edge_of(tensor) if output_nr is None else None
            self.tensor, self.packed = None, (pack(tensor), edge, tensor._dual)
        elif state.tracer is not None:
            state.tracer.note_save(tensor, self._move_fake)

    def _move_fake(self, storage: Storage) -> None:
        old = self.tensor
        assert old is not None
        new = self.tensor = alias(old)
        new._storage, new._counter, self.version = storage, None, storage.version
        new._requires_grad = old._requires_grad
        new._grad_fn, new._output_nr = old._grad_fn, old._output_nr

    def move_to(self, tensor: Tensor) -> None:
        """The saved values now live in this tensor's memory."""
        self.tensor, self.version = alias(tensor), counter_of(tensor).version

    def unpack(self, node: Node, with_history: bool = False) -> Tensor:
        """The tensor, for `node`'s backward. Raises if it was changed in place after it was saved.

        A saved output gets `node` as its history again if gradients are on, or `with_history` is
        set.
        """
        tensor, edge = self.tensor, None
        if tensor is None:
            assert self.packed is not None
            unpack, edge, dual = self.packed
            tensor = unpack()
            if dual is not None and tensor._dual is not dual:  # hooks pass on values alone
                tensor = alias(tensor)
                tensor._dual = dual
        elif (tensor._counter or tensor._storage).version != self.version:
            raise changed_in_place(tensor._meta, node.name())
        elif self.had_history and tensor._grad_fn is None:
            raise RuntimeError(
                f"a tensor ({tensor._meta}) that {node.name()} needs was detached in place after it "
                "was saved; use detach() in place of detach_()"
            )
        if self.output_nr is not None and (with_history or state.grad_enabled):
            edge = node, self.output_nr
        if edge is not None and isinstance(edge[0], AccumulateGrad) and tensor is edge[0].variable:
            return tensor
        if edge is not None:
            tensor = alias(tensor)
            (tensor._grad_fn, tensor._output_nr), tensor._requires_grad = edge, True
        return tensor


class CopiedOnWrite:
    """Keeps a tensor's present values. They are copied only just before a write."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = alias(tensor)
        tensor._storage.add_reader(self)

    def keep_values_of(self, storage: Storage) -> None:
        with recording_on(None):
            self.tensor = self.tensor.clone()


def pack(tensor: Tensor) -> Callable[[], Tensor]:
    """Pass a tensor through the active `saved_tensors_hooks`. The result gives it back."""
    assert state.saved_hooks is not None
    pack_hook, unpack_hook = state.saved_hooks
    version = counter_of(tensor).version
    with changed_modes(grad_enabled=False, saved_hooks=None):
        packed = pack_hook(tensor)
    if counter_of(tensor).version != version:
        raise RuntimeError("a pack hook may not change its tensor in place; change a clone()")

    def unpack() -> Tensor:
        result = unpack_hook(packed)
        if not isinstance(result, Tensor):
            raise TypeError(f"an unpack hook must return a tensor, not {type(result).__name__}")
        return result

    return unpack
