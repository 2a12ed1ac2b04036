"""A report on a model of PyTorch's own: the plans that `torch.compile(backend="tcompile")` makes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..capture.compile import name_of
from ..core.tensor import Tensor
from ..runtime import events
from .describe import Data, Tracker, describe, heading
from .dry import Options, backward_of
from .fit import Usage, memory
from .joint import JointView, place
from .outside import put_back
from .split import check_weights, weight_places
from .stages import printable

if TYPE_CHECKING:
    from ..torch_backend.dry import DryStep

Reached = Sequence[tuple[str, Any]]  # see `outside.py`


def is_pytorchs(reached: Reached) -> bool:
    """Whether the nearest tensor or module that a call can reach is PyTorch's, and not ours."""
    torch = sys.modules.get("torch")
    if torch is None or torch.Tensor is Tensor:
        return False
    kinds = Tensor, torch.Tensor, torch.nn.Module
    nearest = next((x for _, x in reached if isinstance(x, kinds)), None)
    return nearest is not None and not isinstance(nearest, Tensor)


def report_on_pytorch(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    reached: Reached,
    options: Options,
    track: Tracker | None = iter,
) -> tuple[Data, list[JointView]]:
    """Go through a step under `torch.compile` with no kernel run, and report on it.

    Gives the report's content, and a view of each graph in the order of the calls.
    """
    from ..torch_backend.dry import DryCompile, leaving_no_trace  # it imports PyTorch

    function = getattr(function, "_orig_mod", function)
    objects = [x for _, x in reached]
    names = {id(x): printable(name) for name, x in reached}
    parameter = sys.modules["torch"].nn.Parameter
    parameters = {names[id(x)] for x in objects if isinstance(x, parameter)}
    joints: dict[Hashable, JointView] = {}  # equal layers share their program
    breaks: list[Data] = []

    def listen(event: events.CompilerEvent) -> None:
        if event.kind == "break":
            breaks.append({key: event.facts[key] for key in ("reason", "file", "line")})

    def step_at(budget: float | None) -> DryStep:
        with put_back(objects):
            return dry.step(args, kwargs, objects, budget)

    def joints_of(step: DryStep) -> list[JointView]:
        for run in step.runs:
            if (key := (run.bound.region, run.backward)) not in joints:
                named = [name or f"in{number}" for number, name in enumerate(run.names)]
                # One that the step never got to is shown with its likeliest backward.
                variant = run.backward or (backward_of(key[0])[0] if step.stop else None)
                is_parameter = [name in parameters for name in named]
                weights = weight_places(options.split_backward, named, is_parameter, variant)
                joints[key] = JointView.of(key[0], variant, options.target, named, weights)
        return [joints[run.bound.region, run.backward] for run in step.runs]

    def usage_of(step: DryStep) -> Usage:
        peaks = [
            joint.peak_bytes(run.bound.symbols, run.before_forward, run.before_backward)
            for run, joint in zip(step.runs, joints_of(step))
        ]
        working, is_whole = max([step.most, *peaks]), step.stop is None
        return Usage(*step.resident(), step.after_forward, step.gradients, working, is_whole)

    with leaving_no_trace():
        dry = DryCompile(
            function, options.target, names, options.fullgraph, options.dynamic, options.given
        )
        with events.listening(listen):
            step = step_at(None)
        breaks[:0] = [{key: x[key] for key in ("reason", "file", "line")} for x in dynamo_breaks()]
        own, guards = joints_of(step), dry.guards()
        check_weights(options.split_backward, own)
        fit = memory(usage_of(step), lambda budget: usage_of(step_at(budget)), options)
    breaks = [x | {"ends_report": False} for x in {repr(x): x for x in breaks}.values()]
    if step.stop is not None:
        breaks.append({"reason": step.stop[0], **place(step.stop[1]), "ends_report": True})
    described = {joint: describe(joint, track) for joint in dict.fromkeys(own)}
    firsts = {joint: number for number, joint in reversed(list(enumerate(own)))}
    content = heading(name_of(function), options.target) | {
        "breaks": breaks,
        "replayed": None,
        "guards": guards + [x for joint in described for x in joint.region.context.sizes.guards],
        "memory": fit,
        "graphs": [
            described[joint] | {"same_as": None if firsts[joint] == number else firsts[joint]}
            for number, joint in enumerate(own)
        ],
    }
    return content, own


def dynamo_breaks() -> Iterator[Data]:
    """The places where Dynamo has split a function, before the back end saw it."""
    for found in getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ()):
        frame = found.user_stack[-1] if found.user_stack else None
        explained = re.search(r"Explanation: (.*)", found.reason)
        yield {
            "function": frame.name if frame else "a function",
            "reason": "Dynamo: " + (explained[1] if explained else found.reason.partition("\n")[0]),
            **place((frame.filename, frame.lineno) if frame else None),
            "count": None,
        }
