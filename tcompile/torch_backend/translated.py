"""For `export --torch`: a function of PyTorch's tensors, as one of ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..capture.tape import Tape
from ..core.nested import mapped
from ..core.state import recording_on, state
from ..core.storage import Storage
from ..core.tensor import Tensor, make_tensor
from ..ops.convert import tensor
from . import compiler_for
from .dry import leaving_no_trace
from .fallbacks import NeedsPytorch
from .imagined import Imagined
from .interpreter import GraphTape, Interpreter
from .making import hollow
from .nodes import name_of
from .posing import posing
from .tensors import OUR_DTYPES, meta_of


class Untranslatable(BaseException):
    """The function is not one graph of our operators.

    This is no `Exception`, which would only mean a bad size.
    """


class Translated:
    """A function of PyTorch's tensors, as one of ours.

    Each call has Dynamo trace the function, and records that graph on the thread's tape.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, owner = function, getattr(function, "__self__", function)
        weights = []
        if isinstance(owner, torch.nn.Module):
            weights = [*owner.named_parameters(), *owner.named_buffers()]
        self._ours = {id(x): _without_values(x) for _, x in weights}
        self._weights = [(name, self._ours[id(x)]) for name, x in weights]
        # It is never called, and only names the arguments.
        self.forward = function.forward if isinstance(function, torch.nn.Module) else function

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, x) for name, x in self._weights if x.requires_grad)

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, x) for name, x in self._weights if not x.requires_grad)

    def __call__(self, *args: Any) -> Any:
        theirs = [_for_pytorch(x) if isinstance(x, Tensor) else x for x in args]
        with recording_on(None):
            graph, inputs, outputs, result = self._traced(theirs)
        ours = self._ours | dict(zip(map(id, theirs), args))
        if graph is not None:
            given = [ours[id(x)] if id(x) in ours else self._constant(x) for x in inputs]
            assert isinstance(state.tape, Tape)
            state.tape.notes_origins = False  # the lines are those of Dynamo's nodes
            try:
                ours |= dict(zip(map(id, outputs), Interpreter(GraphTape()).call(graph, given)))
            except NeedsPytorch as obstacle:
                what = name_of(obstacle.culprit) if obstacle.culprit else "an operator"
                raise Untranslatable(f"{what} would run in PyTorch: {obstacle.reason}") from None
        return _replaced(result, ours)

    def _traced(self, args: list[Any]) -> tuple[Any, Any, Any, Any]:
        """Dynamo's graph, its inputs and fake outputs, and the function's result, made of those."""
        mode, found = Imagined({}), [None, (), ()]

        def backend(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            compiler_for(graph, None, {})

            def run(*inputs: Any) -> Any:
                found[:] = graph, inputs, graph(*map(mode.twin, inputs))
                return found[-1]

            return run

        with leaving_no_trace(), posing(as_gpu=True), mode:
            compiled = torch.compile(self._function, backend=backend, fullgraph=True, dynamic=False)
            try:
                result = compiled(*args)
            except torch._dynamo.exc.Unsupported as error:
                raise Untranslatable(f"Dynamo: {str(error).splitlines()[0]}") from None
        return found[0], found[1], found[2], result

    def _constant(self, x: torch.Tensor) -> Tensor:
        """One that is trained, or has no values, is refused later, by its lack of memory."""
        has_values = not (x.is_meta or x.requires_grad)
        with recording_on(None):
            made = tensor(x.tolist(), dtype=OUR_DTYPES[x.dtype]) if has_values else None
        return self._ours.setdefault(id(x), _without_values(x) if made is None else made)


def _without_values(x: torch.Tensor) -> Tensor:
    made = make_tensor(meta_of(x), Storage(None))
    made._requires_grad = x.requires_grad
    return made


def _for_pytorch(x: Tensor) -> torch.Tensor:
    return hollow(x.shape, x.stride(), x.dtype).requires_grad_(x.requires_grad)


def _replaced(value: Any, ours: dict[int, Any]) -> Any:
    return mapped(value, lambda x: ours.get(id(x), x) if isinstance(x, torch.Tensor) else x)
