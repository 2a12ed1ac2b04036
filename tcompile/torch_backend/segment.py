"""A run of nodes that are all ours. It is recorded once for each signature that it is called with."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from ..aot.program import BadValues
from ..aot.recording import Outside, Recording, tensors_in
from ..capture.programs import REMEMBERED_ROWS, Found, Programs
from ..core.state import state
from ..core.storage import Storage
from ..core.tensor import Tensor, make_tensor
from ..ir.layout import Meta, make_meta
from ..library._internal import UnlikeItsFake
from ..machine.options import CompileOptions
from ..runtime.bounded import BoundedDict
from ..runtime.counters import counts
from ..runtime.locks import COMPILING
from .boundaries import Flow, NeedsSplit, logits_among, uses_of_visible
from .call import Outputs, SegmentCall
from .fallbacks import NeedsPytorch, ObstacleKind, Values, announce, run_in_pytorch
from .interpreter import (
    TRANSPARENT,
    GraphTape,
    Interpreter,
    autocast_of_pytorch,
    modes_of_pytorch,
    switches_of_pytorch,
)
from .lazy import LazyTensor
from .names import our_constant
from .nodes import Example, Node, Odd, example_of, leaves, subgraph_kind
from .tensors import meta_of, oddity

_is_transformed = torch._C._are_functorch_transforms_active
_UNSEEN = object()
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)
# The programs of the latest segment with given operators and sizes, for as long as Dynamo keeps it.
_latest_programs: weakref.WeakValueDictionary[Any, Programs] = weakref.WeakValueDictionary()


@dataclass
class Compiler:
    """What the segments of one graph have in common."""

    function: str
    options: CompileOptions
    traced_sizes: dict[Any, int]
    # The layers of a model are mostly alike, and one program serves them all.
    programs: dict[Any, Found] = field(default_factory=lambda: BoundedDict(REMEMBERED_ROWS))
    call: Callable[..., SegmentCall] = SegmentCall  # a report passes one that runs no kernel


class _Recorded(NamedTuple):
    """What interpreting a segment's nodes on a tape has left."""

    tape: GraphTape
    outputs: Outputs
    grad_enabled: bool  # afterwards
    flows: list[Flow]
    values: Values


class Segment:
    """A run of Dynamo's nodes that we compile into one program, with one node in autograd's graph.

    It is recorded once for each signature, which is the inputs' metadata and PyTorch's modes. A
    later call with that signature goes straight to its `SegmentCall`.
    """

    def __init__(
        self, compiler: Compiler, nodes: Sequence[Node], visible: Collection[Node]
    ) -> None:
        self._compiler, self._function, self.nodes = compiler, compiler.function, nodes
        self._programs, self._visible = Programs(compiler.function, None, compiler.options), visible
        inside = set(nodes)
        used = dict.fromkeys([each for node in nodes for each in node.all_input_nodes])
        self._inputs = [node for node in used if node not in inside]
        self._outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self._finals = [
            node
            for node in self._outputs
            if all(user.op == "output" or user in inside for user in node.users)
        ]
        self._calls = BoundedDict[tuple[Any, ...], SegmentCall | None](REMEMBERED_ROWS)
        self._announced: set[str] = set()
        self.last_uses: Sequence[Node] = ()

    def run(self, values: Values) -> None:
        """Add the segment's results to `values`, after compiling it if the signature is new.

        Where no program can take the call, PyTorch runs the nodes, and that is announced.
        """
        if _is_transformed() or forward_ad._current_level >= 0:
            return self._run_in_pytorch(values, "it is under torch.func or forward-mode autograd")
        tensors: list[torch.Tensor] = []
        given = [values[node] for node in self._inputs]
        description = _describe(given, tensors)
        if LazyTensor in map(type, tensors):  # a view of one is plain, and has its history
            with torch.enable_grad():
                given = tree_map_only(LazyTensor, lambda x: x.view_as(x), given)
            tensors.clear()
            description = _describe(given, tensors)
        modes = torch.is_grad_enabled(), torch.get_default_dtype(), autocast_of_pytorch()
        key = *modes, switches_of_pytorch(), *description
        call: Any = self._calls.get(key, _UNSEEN)
        if call is _UNSEEN:
            with COMPILING, modes_of_pytorch():
                call = self._calls[key] = self._compile(given)
        if call is None:
            return self._run_in_pytorch(
                values, "it has no graph (see TCOMPILE_LOGS=breaks,recompiles)"
            )
        try:
            results = call.run(tensors)
        except BadValues as failure:
            if isinstance(failure.error, UnlikeItsFake):  # as under autocast, which fakes ignore
                self._calls[key] = None
                return self._run_in_pytorch(values, str(failure.error))
            raise self._error_of_pytorch(values, failure.error) from None
        if results is None:
            return self._run_in_pytorch(values, "tensors share memory, and one is changed in place")
        values.update(zip(self._outputs, results))

    def _error_of_pytorch(self, values: Values, ours: Exception) -> Exception:
        """Run the nodes in PyTorch, to get its error and the writes before it. Else give `ours`."""
        try:
            for node in self.nodes:
                run_in_pytorch(node, values)
        except Exception as error:
            return error
        return ours

    def _run_in_pytorch(self, values: Values, reason: str) -> None:
        for node in self.nodes:
            run_in_pytorch(node, values)
        counts["fallbacks"] += len(self.nodes)
        if reason not in self._announced:
            self._announced.add(reason)
            what = f"a part of {self._function}"
            announce(self._function, self.nodes[0], what, reason, ObstacleKind.FALLBACK)

    def _compile(self, given: list[Any]) -> SegmentCall | None:
        stand_ins: list[Tensor | None] = []
        ours = [_stand_in(value, stand_ins) for value in given]
        recorded = self._record(ours, stand_ins)
        logits = self._check_boundaries(recorded, stand_ins)
        tape, outputs, found = recorded.tape, recorded.outputs, None
        if outputs.roots or tape.written:
            found = self._program_for(_recording(recorded), ours)
            if found is None:
                return None
        finals = [recorded.values[node] for node in self._finals]
        call = self._compiler.call
        return call(tape, stand_ins, outputs, found, recorded.grad_enabled, logits, finals)

    def _record(self, given: list[Any], stand_ins: list[Tensor | None]) -> _Recorded:
        tape, values = GraphTape(), dict(zip(self._inputs, given))
        interpreter = Interpreter(tape)
        with modes_of_pytorch():
            state.tape = tape
            interpreter.run(self.nodes, values)
            outputs = Outputs([values[node] for node in self._outputs], stand_ins)
            return _Recorded(tape, outputs, state.grad_enabled, interpreter.flows, values)

    def _check_boundaries(
        self, recorded: _Recorded, stand_ins: list[Tensor | None]
    ) -> Tensor | None:
        """Raise if the segment would hide a use of a tensor that users can watch.

        Logits are the exception, since `relay.py` serves them. It gives those, if there are any.
        """
        results = tensors_in([recorded.values[node] for node in self._outputs])
        visible = tensors_in([x for node, x in recorded.values.items() if node in self._visible])
        logits = logits_among(visible, recorded.flows, results, tensors_in(stand_ins))
        starts = set()
        for maker, user in uses_of_visible(recorded.flows, [x for x in visible if x is not logits]):
            if user is not maker:
                starts.add(user)
            elif subgraph_kind(user) in TRANSPARENT:  # its inside becomes a graph of its own
                obstacle = NeedsPytorch(ObstacleKind.MODE)
                obstacle.node = user
                raise obstacle
        if starts:
            raise NeedsSplit(starts)
        return logits

    def _program_for(self, recording: Recording, given: list[Any]) -> Found | None:
        known, key = self._compiler.programs, (recording.structure, recording.numbers)
        if key not in known:
            if not self._calls:
                self._inherit_programs(recording, given)
                self._expect_other_sizes(given)
            found = self._programs.find(recording, has_functions=False)
            if found is None:
                return None
            known[key] = found
        return known[key]

    def _inherit_programs(self, recording: Recording, given: list[Any]) -> None:
        """Take over the programs of the latest segment like this one, if this one is given numbers.

        Dynamo makes a new graph for each number that begins to change, and the programs of the
        graph before may well serve it.
        """
        examples = [x for x in map(example_of, self._inputs) if isinstance(x, Example) and x.shape]
        sizes = [tuple([n if isinstance(n, int) else None for n in x.shape]) for x in examples]
        operators = [call.operator for call in recording.structure.calls]
        key = self._function, self._compiler.options, frozenset(sizes), *operators
        if any(type(value) in (int, float) for value in given):
            self._programs = _latest_programs.get(key, self._programs)
        _latest_programs[key] = self._programs

    def _expect_other_sizes(self, given: list[Any]) -> None:
        """Record at other values of Dynamo's symbols, so that the first program has them too."""
        examples = [example_of(node) for node in self._inputs]
        for sizes in _other_sizes(examples, given, self._compiler.traced_sizes):
            stand_ins: list[Tensor | None] = []
            with suppress(NeedsPytorch, TypeError):  # these sizes fail a guard of Dynamo's
                others = [_resized(*pair, sizes, stand_ins) for pair in zip(given, examples)]
                self._programs.expect(_recording(self._record(others, stand_ins)))
                return


def _recording(recorded: _Recorded) -> Recording:
    return recorded.tape.recording(list(map(recorded.tape.slot, recorded.outputs.roots)))


def _describe(values: Sequence[Any], tensors: list[torch.Tensor]) -> list[Any]:
    """All that a recording depends on. The tensors are added to the list."""
    key: list[Any] = []
    for x in values:
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            key += type(x), x.shape, x.stride(), x.dtype, x.requires_grad, x.get_device()
        elif isinstance(x, tuple | list):
            key += len(x), *_describe(x, tensors)
        else:
            key.append(repr(x) if isinstance(x, int | float | str | torch.dtype) else type(x))
    return key


def _placeholder(meta: Meta, requires_grad: bool, made: list[Tensor | None]) -> Tensor:
    tensor = make_tensor(meta, Storage(None))
    if requires_grad:  # Dynamo has refused what a leaf may not do
        tensor._requires_grad, tensor._grad_fn = True, Outside((), (meta,))
    made.append(tensor)
    return tensor


def _stand_in(value: Any, made: list[Tensor | None]) -> Any:
    """The value in our terms, without memory. `made` gets an item for each tensor."""
    if isinstance(value, torch.Tensor):
        if what := oddity(value):
            made.append(None)
            return Odd(what)
        return _placeholder(meta_of(value), value.requires_grad, made)
    if isinstance(value, tuple | list):
        return tuple([_stand_in(item, made) for item in value])
    if isinstance(value, torch.fx.GraphModule):
        return value
    try:
        return our_constant(value)
    except TypeError:
        return Odd(f"a {type(value).__name__}")


def _other_sizes(
    examples: list[Any], given: list[Any], traced: dict[Any, int]
) -> Iterator[dict[Any, int]]:
    """Choices of values for the symbols. Multiples come first, since they keep what divides."""
    pairs: list[tuple[Any, Any]] = []
    for example, value in zip(examples, given):
        for a, b in zip(leaves(example), leaves(value)):
            is_tensor = isinstance(a, Example) and isinstance(b, Tensor)
            pairs += zip(a.shape + a.strides, b.shape + b.stride()) if is_tensor else [(a, b)]
    symbols = {s: traced.get(s, 16) for size, _ in pairs for s in getattr(size, "free_symbols", ())}
    symbols.update({size: value for size, value in pairs if getattr(size, "is_Symbol", False)})
    apart = list(zip(sorted(symbols.items(), key=str), itertools.cycle(_PRIMES)))
    # Two symbols may have to be equal, as the lengths of a batch and of its labels do.
    by_value = dict(zip(sorted(set(symbols.values())), itertools.cycle(_PRIMES)))
    together = [(item, by_value[item[1]]) for item in symbols.items()]
    if not symbols:
        return
    for steps in (apart, together):
        yield {symbol: value * step for (symbol, value), step in steps}
        yield {symbol: value + step for (symbol, value), step in steps}
        yield {symbol: max(value - step, 2) for (symbol, value), step in steps}


def _resized(value: Any, example: Any, sizes: dict[Any, int], made: list[Tensor | None]) -> Any:
    def resized(size: Any) -> int:
        return size if isinstance(size, int) else int(size.xreplace(sizes))

    if isinstance(value, Tensor):
        meta = value._meta
        if isinstance(example, Example):
            shape, strides = (tuple(map(resized, each)) for each in example[:2])
            meta = make_meta(shape, strides, meta.dtype, meta.device)
        return _placeholder(meta, value.requires_grad, made)
    if type(value) is tuple:
        examples = example if type(example) is tuple else [None] * len(value)
        return tuple([_resized(*pair, sizes, made) for pair in zip(value, examples)])
    return resized(example) if type(value) is int and example is not None else value
