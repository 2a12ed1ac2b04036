"""`explain`: what a function compiles to, forward and backward, with no kernel run."""

from __future__ import annotations

import difflib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from ..aot.recording import Recording, tensors_in
from ..capture.errors import CaptureError
from ..core.nested import leaves_of
from ..core.state import changed_modes, state
from ..core.tensor import Tensor
from ..ir.graph import size_hint
from ..ir.layout import CPU, META
from ..ops.random import fork_rng
from ..runtime.devices import gpu_count
from . import stages
from .describe import Data, Tracker, describe, heading
from .dry import DryRun, Options, backward_of
from .fit import Usage, memory
from .joint import JointView
from .outside import reachable
from .pytorch import is_pytorchs, report_on_pytorch
from .split import check_weights, weight_places


class Report:
    """Prints as tables, and shows as a linked page in a notebook. `to_dict()` has everything."""

    def __init__(self, content: Data, joints: Sequence[JointView] = ()) -> None:
        self._content, self._joints = content, joints

    def to_dict(self) -> Data:
        return self._content

    def to_html(self) -> str:
        """One page that needs no other file, and no network."""
        from .page import page

        return page(self._content)

    def stage(self, name: str) -> str:
        """One stage as text: "graph", "joint", "partition", "triton", "c", "ptx", "sass" or "guards"."""
        content = self._content
        check_stage(name, content["target"])
        if name == "guards":
            return "".join(f"{stages.printable(guard)}\n" for guard in content["guards"])
        if name in stages.GRAPH_STAGES:
            return "\n\n".join(
                stages.graph_text(joint, name) for joint in dict.fromkeys(self._joints)
            )
        kernels = [
            (kernel, half.plan.launches[int(kernel["id"][1:])])
            for graph, joint in zip(content["graphs"], self._joints)
            if graph["same_as"] is None
            for key, half in joint.halves.items()
            for kernel in graph[key]
        ]
        return "\n\n".join(stages.kernel_texts(kernels, name, content["target"]))

    def __repr__(self) -> str:
        from .summary import as_text, summary  # `rich` is slow to import

        return as_text(summary(self._content))

    def _repr_html_(self) -> str:
        from .page import framed

        return framed(self.to_html())


def check_stage(name: str, target: str) -> None:
    known = (*stages.GRAPH_STAGES, *stages.KERNEL_STAGES, "guards")
    if name not in known:
        raise ValueError(f"the stage is {name!r}; expected one of {', '.join(known)}")
    made = {"cpu": ["c"], "gfx942": ["triton", "ptx"]}.get(target, ["triton", "ptx", "sass"])
    if name in stages.KERNEL_STAGES and name not in made:
        raise ValueError(f"the target {target} has no stage {name}; it has {', '.join(made)}")


def explain(
    fn: Callable[..., Any], /, *args: Any, target: str = "sm_90", **keywords: Any
) -> Report:
    """Compile `fn(*args)` and its backward for a target, and run neither. It needs no GPU.

    `fn` may be a module or function of PyTorch's own. Keywords are the options of `compile`,
    `optimizer_states` (how many tensors the optimizer keeps for each parameter: AdamW's 2) and
    `device_memory` (in bytes, in place of the target's). `split_backward` shows the backward's two
    parts: with True the Parameters are the weights, or it lists their names. Any others go to `fn`.

    Where the function needs a tensor's value, the report has that break and goes no further.
    What its Python changes, such as an optimizer's state, is put back.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, not {type(fn).__name__}")
    own, kwargs = _options_among(keywords, fn)
    options = Options(target, **own)
    if "torch" in sys.modules:
        reached = reachable(fn, named_arguments(fn, args) | kwargs)
        if is_pytorchs(reached):
            return Report(*report_on_pytorch(fn, args, kwargs, reached, options))
    run, names = DryRun(fn, options.fullgraph), tensor_names(fn, args, kwargs)
    with changed_modes(), fork_rng():
        if target != "cpu" and not gpu_count():
            given = tensors_in(leaves_of((args, kwargs)))
            state.imagined_gpu = META if any(x.is_meta for x in given) else CPU
        try:
            with changed_modes():
                run.call(args, kwargs=kwargs)
        except (CaptureError, KeyboardInterrupt) as error:
            traceback.clear_frames(error.__traceback__)  # or their tensors would be computed
            raise
        finally:
            run.take_back()
        return report_on(run, names, options)


def _options_among(keywords: Data, function: Callable[..., Any]) -> tuple[Data, Data]:
    """Ours, and the function's. One that takes any keyword would swallow a misspelt option."""
    known = inspect.signature(Options).parameters
    theirs = {name: value for name, value in keywords.items() if name not in known}
    for name in theirs.keys() - _parameters_of(function):
        if similar := difflib.get_close_matches(name, known, 1, 0.85):
            raise TypeError(f"explain has no option {name!r}; it has {similar[0]!r}")
    return {name: value for name, value in keywords.items() if name in known}, theirs


def report_on(
    run: DryRun,
    names: dict[int, str],
    options: Options,
    like: Sequence[Recording] = (),
    track: Tracker | None = iter,
) -> Report:
    """The report on a dry run.

    `like` has recordings of the call at other sizes, which make those sizes symbolic.
    """
    joints, size_guards = _joints(run, names, options, like)

    def usage_at(budget: float) -> Usage:
        return _usage(run, _joints(run, names, options.with_budget(budget), like)[0])

    content = heading(run.name, options.target) | {
        "breaks": [obstacle._asdict() | {"ends_report": True} for obstacle in run.breaks],
        "replayed": None if run.obstacle is None else str(run.obstacle),
        "guards": run.guards + size_guards,
        "memory": memory(_usage(run, joints), usage_at, options),
        "graphs": [describe(joint, track) | {"same_as": None} for joint in joints],
    }
    return Report(content, joints)


def _joints(
    run: DryRun, names: dict[int, str], options: Options, like: Sequence[Recording]
) -> tuple[list[JointView], list[str]]:
    """The run's graphs, and the guards on their sizes."""
    joints, guards = [], list[str]()
    for part in run.parts:
        if (program := options.compile(part, like)) is not None:
            variant, added = backward_of(program.region)
            named = [
                names.get(id(x)) or f"{'key' if id(x) in run.keys else 'in'}{number}"
                for number, x in enumerate(part.inputs)
            ]
            is_parameter = [type(x) is not Tensor for x in part.inputs]
            weights = weight_places(options.split_backward, named, is_parameter, variant)
            joints.append(JointView.of(program.region, variant, options.target, named, weights))
            guards += dict.fromkeys([*program.context.sizes.guards, *added])
    check_weights(options.split_backward, joints)
    return joints, guards


def _usage(run: DryRun, joints: Sequence[JointView]) -> Usage:
    left = gradients = working = 0
    for joint in joints:
        region = joint.region
        outputs = [size_hint(x.node) for x in joint.forward.outputs]
        results = sum(outputs[: len(region.storages)])
        arrivals = sum(
            size_hint(x._storage.node) for x in compress(region.history.tangents, region.expected)
        )
        peak = joint.peak_bytes(region.context.sizes.values, left, left + results + arrivals)
        left, working = left + sum(outputs), max(working, peak)
        gradients += sum(size_hint(x.node) for x in joint.backward.outputs) if joint.backward else 0
    given = [x for part in run.parts for x in part.inputs]
    weights = [x for x in given if type(x) is not Tensor]
    # A whole step has no backward half, and its optimizer's state is among its tensors already.
    trained = [x for x in weights if x.requires_grad and gradients]
    inputs = _nbytes(given) - _nbytes(weights)
    is_whole = not run.breaks
    return Usage(_nbytes(weights), _nbytes(trained), inputs, left, gradients, working, is_whole)


def _nbytes(tensors: Sequence[Tensor]) -> int:
    """Memory that several share counts once."""
    ends: dict[Any, int] = {}
    for x in tensors:
        end = (x._offset + x._meta.span()) * x.dtype.itemsize
        ends[x._storage] = max(end, ends.get(x._storage, 0))
    return sum(ends.values())


def module_of(function: Callable[..., Any]) -> Any:
    """The module that is called, or whose method is."""
    owner = getattr(function, "__self__", function)
    return owner if hasattr(owner, "named_buffers") else None


def _parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        called = function.forward if function is module_of(function) else function
        return inspect.signature(called).parameters
    except (TypeError, ValueError):  # it has no signature
        return {}


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    parameters = _parameters_of(function).values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names[:count] + [f"arg{number}" for number in range(len(names), count)]


def named_arguments(function: Callable[..., Any], args: Sequence[Any]) -> Data:
    return dict(zip(argument_names(function, len(args)), args))


def weights_of(module: Any) -> dict[int, str]:
    named = [*module.named_parameters(), *module.named_buffers()] if module is not None else []
    return {id(tensor): name for name, tensor in named}


def tensor_names(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Data | None = None
) -> dict[int, str]:
    """What the user calls the tensors that a call may read, by their ids."""
    outside = dict(getattr(function, "__globals__", {}))
    with suppress(TypeError, ValueError):  # it is no plain function, or a cell is empty
        outside |= inspect.getclosurevars(function).nonlocals
    names = {}
    for name, value in [
        *outside.items(),
        *(named_arguments(function, args) | (kwargs or {})).items(),
    ]:
        if isinstance(value, Tensor):
            names[id(value)] = name
        elif hasattr(type(value), "named_buffers"):
            names |= {key: f"{name}.{own}" for key, own in weights_of(value).items()}
    names |= weights_of(module_of(function))
    return {key: stages.printable(name) for key, name in names.items()}
