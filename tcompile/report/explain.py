"""`explain`: what a function compiles to, forward and backward, with no kernel run."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..aot.recording import Recording, tensors_in
from ..capture.errors import CaptureError
from ..core.state import changed_modes, state
from ..core.tensor import Tensor
from ..ir.layout import CPU, META
from ..ops.random import fork_rng
from ..runtime.devices import gpu_count
from . import stages
from .describe import Data, Tracker, describe, heading
from .dry import DryRun, Options, backward_of
from .joint import Joint


class Report:
    """Prints as tables, and shows as a linked page in a notebook. `to_dict()` has everything."""

    def __init__(self, content: Data, joints: Sequence[Joint] = ()) -> None:
        self._content, self._joints = content, joints

    def to_dict(self) -> Data:
        return self._content

    def to_html(self) -> str:
        """One page that needs no other file, and no network."""
        from .page import page

        return page(self._content)

    def stage(self, name: str) -> str:
        """As text: "graph", "joint", "partition", "triton", "c", "ptx", "sass" or "guards"."""
        content = self._content
        check_stage(name, content["target"])
        if name == "guards":
            return "".join(f"{stages.printable(guard)}\n" for guard in content["guards"])
        if name in stages.GRAPH_STAGES:
            return "\n\n".join(stages.graph_text(joint, name) for joint in self._joints)
        kernels = [
            (kernel, half.plan.launches[int(kernel["id"][1:])])
            for graph, joint in zip(content["graphs"], self._joints)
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
    fn: Callable[..., Any], *args: Any, target: str = "sm_90", **compile_options: Any
) -> Report:
    """Compile `fn(*args)` and its backward for a target, and run neither. It needs no GPU.

    Where the function needs a tensor's value, the report has that break and goes no further.
    What its Python changes, such as an optimizer's state, is put back.
    """
    options = Options(target, **compile_options)
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, not {type(fn).__name__}")
    run, names = DryRun(fn, options.fullgraph), tensor_names(fn, args)
    with changed_modes(), fork_rng():
        if target != "cpu" and not gpu_count():
            given = tensors_in([list(x.values()) if isinstance(x, dict) else x for x in args])
            state.imagined_gpu = META if any(x.is_meta for x in given) else CPU
        try:
            with changed_modes():
                run.call(args)
        except (CaptureError, KeyboardInterrupt) as error:
            traceback.clear_frames(error.__traceback__)  # or their tensors would be computed
            raise
        finally:
            run.take_back()
        return report_on(run, names, options)


def report_on(
    run: DryRun,
    names: dict[int, str],
    options: Options,
    like: Sequence[Recording] = (),
    track: Tracker | None = iter,
) -> Report:
    """`like` has recordings of the call at other sizes, which make those sizes symbolic."""
    joints, size_guards = [], list[str]()
    for part in run.parts:
        if (program := options.compile(part, like)) is not None:
            variant, added = backward_of(program.region)
            named = [
                names.get(id(x)) or f"{'key' if id(x) in run.keys else 'in'}{number}"
                for number, x in enumerate(part.inputs)
            ]
            backward = variant.region if variant else None
            joints.append(Joint(program.region, backward, options.target, named))
            if variant is not None:
                joints[-1].name_gradients(variant)
            size_guards += dict.fromkeys([*program.context.sizes.guards, *added])
    content = heading(run.name, options.target) | {
        "breaks": [obstacle._asdict() for obstacle in run.breaks],
        "replayed": None if run.obstacle is None else str(run.obstacle),
        "guards": run.guards + size_guards,
        "graphs": [describe(joint, track) for joint in joints],
    }
    return Report(content, joints)


def module_of(function: Any) -> Any:
    """The module that is called, or whose method is."""
    owner = getattr(function, "__self__", function)
    return owner if hasattr(owner, "named_buffers") else None


def argument_names(function: Any, count: int) -> list[str]:
    names = []
    with suppress(TypeError, ValueError):  # it has no signature
        called = function.forward if function is module_of(function) else function
        parameters = inspect.signature(called).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names[:count] + [f"arg{number}" for number in range(len(names), count)]


def weights_of(module: Any) -> dict[int, str]:
    named = [*module.named_parameters(), *module.named_buffers()] if module is not None else []
    return {id(tensor): name for name, tensor in named}


def tensor_names(function: Any, args: Sequence[Any]) -> dict[int, str]:
    """What the user calls the tensors that a call may read, by their ids."""
    outside = dict(getattr(function, "__globals__", {}))
    with suppress(TypeError, ValueError):  # it is no plain function, or a cell is empty
        outside |= inspect.getclosurevars(function).nonlocals
    names = {}
    for name, value in [*outside.items(), *zip(argument_names(function, len(args)), args)]:
        if isinstance(value, Tensor):
            names[id(value)] = name
        elif hasattr(type(value), "named_buffers"):
            names |= {key: f"{name}.{own}" for key, own in weights_of(value).items()}
    names |= weights_of(module_of(function))
    return {key: stages.printable(name) for key, name in names.items()}
