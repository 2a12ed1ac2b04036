"""For reports: calls a function under `torch.compile` with our back end, and runs no kernel."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, eval_frame, pgo, utils
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ir.graph import Origin
from ..ir.lines import PACKAGE
from ..runtime import events
from ..runtime.counters import counts
from . import compiler_for, fallbacks
from .graph import CompiledGraph
from .imagined import Imagined, storages_in
from .nodes import PYTORCH
from .posing import posing
from .rehearsal import ProgramRun, Rehearsal

_entries = eval_frame._debug_get_cache_entry_list


class DryStep(NamedTuple):
    """A forward and a backward. Its figures are bytes, without those that were there before."""

    runs: list[ProgramRun]
    given: list[torch.Tensor]  # the real tensors that it reads, and the rest of its modules'
    after_forward: int
    gradients: int
    most: int  # between the runs
    stop: tuple[str, Origin | None] | None  # why it ended early, and where

    def resident(self) -> tuple[int, int, int]:
        """The bytes of the parameters, of those that are trained, and of the other inputs."""
        weights = [x for x in self.given if isinstance(x, torch.nn.Parameter)]
        trained = [x for x in weights if x.requires_grad and (self.gradients or self.stop)]
        return _nbytes(weights), _nbytes(trained), _nbytes(self.given) - _nbytes(weights)


class _Differentiates(BaseException):
    """Stops a function that starts a backward itself. It carries that backward's roots."""

    def __init__(self, roots: list[torch.Tensor]) -> None:
        self.roots = roots


def _stop_at_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if torch._guards.TracingContext.try_get() is None:  # else it is Dynamo's, on its own fakes
        raise _Differentiates(tensors)
    return torch.autograd.graph._engine_run_backward(tensors, *args, **kwargs)


@contextmanager
def _launching_nothing() -> Iterator[None]:
    """Skip the Triton kernels that Dynamo leaves out of its graphs, and report each as a break."""

    @torch.compiler.disable
    def skip(kernel: Any, *args: Any, **kwargs: Any) -> None:
        name = getattr(kernel, "base_fn", kernel).__name__
        reason = f"the Triton kernel {name} is launched outside any graph"
        events.emit("break", function=name, reason=reason, file=None, line=None)

    triton = sys.modules.get("triton")
    with ExitStack() as stack:
        if triton:
            for kind in (triton.JITFunction, triton.runtime.Autotuner):
                stack.enter_context(patch.object(kind, "run", skip))
        yield


class DryCompile:
    """A function under `torch.compile` whose steps are gone through with no kernel run.

    Use it within `leaving_no_trace`. Dynamo traces only for the first `step`; a later one, with
    another budget, takes the same graphs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        target: str,
        names: Mapping[int, str],
        fullgraph: bool,
        dynamic: bool | None,
        options: dict[str, Any],
    ) -> None:
        """`options` are the back end's, and `mode`. `names` are those of tensors, by their ids."""
        self._target, self._names, self._options = target, names, dict(options)
        self._mode = self._options.pop("mode")
        self._compiled = torch.compile(
            function, backend=self._backend, fullgraph=fullgraph, dynamic=dynamic
        )
        self._traced: list[CodeType] = []
        self._graphs: dict[torch.fx.GraphModule, CompiledGraph] = {}
        self._budget: float | None = None
        self._rehearsal: Rehearsal

    def _backend(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiler = compiler_for(module, self._mode, self._options)
        self._traced += torch._guards.TracingContext.get().traced_code[:1]

        def run(*args: Any) -> Any:
            rehearsal = self._rehearsal
            if module not in self._graphs:
                options = replace(compiler.options, target=self._target)
                if self._budget is not None:
                    options = replace(options, memory_budget=self._budget, budget_is_strict=True)
                own = replace(compiler, options=options, programs={}, call=rehearsal.call)
                self._graphs[module] = CompiledGraph(module, own)
            return self._graphs[module](*tree_map_only(torch.Tensor, rehearsal.mode.twin, args))

        return run

    def step(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        objects: Sequence[Any],
        budget: float | None,
    ) -> DryStep:
        """Go through a forward and a backward, and run no kernel.

        It changes the modules among `objects`. A `budget` replaces that in the options.
        """
        mode = Imagined(self._names)
        self._rehearsal, self._budget, self._graphs = Rehearsal(mode), budget, {}
        result, roots, stop = None, [], None
        with posing(self._target != "cpu"), mode, torch.set_grad_enabled(torch.is_grad_enabled()):
            for module in (x for x in objects if isinstance(x, torch.nn.Module)):
                mode.replace_weights(module)
            args = [mode.twin(x) if isinstance(x, torch.Tensor) else x for x in args]
            kwargs = {
                k: mode.twin(x) if isinstance(x, torch.Tensor) else x for k, x in kwargs.items()
            }
            try:
                with (
                    patch.object(torch.autograd, "_engine_run_backward", _stop_at_backward),
                    _launching_nothing(),
                ):
                    result = self._compiled(*args, **kwargs)
                roots = _losses(result)
            except (DataDependentOutputException, DynamicOutputShapeException) as error:
                stop = f"{error.func} needs a tensor's values", _users_line(error)
            except _Differentiates as call:
                roots = [x for x in call.roots if isinstance(x, torch.Tensor)]
                stop = "it runs autograd itself", _users_line(call)
            after_forward = mode.ledger.live
            self._rehearsal.backward(roots)
        gradients = sum(x.nbytes for x in self._rehearsal.gradients.values())
        given = [real for real, _ in mode.twins.values()]
        return DryStep(
            self._rehearsal.runs, given, after_forward, gradients, mode.ledger.most, stop
        )

    def guards(self) -> list[str]:
        entries = [e for code in dict.fromkeys(self._traced) for e in _entries(code)]
        own = [e for e in entries if _unwrapped(e.backend) == self._backend]
        return [guard for entry in own for guard in entry.guard_manager.code_parts]


def _unwrapped(backend: Any) -> Any:
    return getattr(backend, "compiler_fn", backend)


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Have Dynamo forget what it has seen in this block.

    Or else a later `torch.compile` would take the report's sizes for ones that have changed, count
    its graphs against the recompile limit, and not warn of fallbacks.
    """
    known = {ref() for ref in convert_frame.input_codes.seen}
    in_use = {code for code in known if code is not None and _entries(code)}
    counted, breaks = dict(counts), list(utils.graph_break_reasons)
    utils.graph_break_reasons.clear()
    try:
        with (
            patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
            patch.object(fallbacks, "named", set()),
            torch._dynamo.config.patch(recompile_limit=256),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "tcompile: ")  # the report has them
            yield
    finally:
        counts.update(counted)
        utils.graph_break_reasons[:] = breaks
        for code in {ref() for ref in convert_frame.input_codes.seen} - in_use - {None}:
            eval_frame.reset_code(code)


def _losses(result: object) -> list[torch.Tensor]:
    """What a backward would start from: a `loss`, or else the single numbers, or else all."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    results = tree_leaves(result if loss is None else loss)
    trained = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    return [x for x in trained if x.ndim == 0] or trained


def _users_line(error: BaseException) -> Origin | None:
    frames = [(x.f_code.co_filename, line) for x, line in traceback.walk_tb(error.__traceback__)]
    theirs = [x for x in frames if not x[0].startswith((PACKAGE, PYTORCH, "<"))]
    return theirs[-1] if theirs else None


def _nbytes(tensors: Sequence[torch.Tensor]) -> int:
    """Memory that several share counts once."""
    return sum({id(x): x.nbytes() for x in storages_in(list(tensors))}.values())
