"""Custom Functions. Dynamo has traced both directions, and guards all the state that they read."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

import torch

from ..autograd.function import Function, FunctionCtx
from ..capture.functions import BackwardRecording, StrictTape
from ..core.state import changed_modes
from ..core.tensor import Tensor
from ..ir.layout import make_meta
from ..ops.creation import full
from .nodes import frames_of, subgraph_kind

_TENSORS = (Tensor, torch.Tensor)
_ONCE = torch.autograd.function.once_differentiable(lambda: None).__code__
_MODE_NAMES = {"no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled", "inference_mode"}
_MODE_NAMES |= {"ctx_factory"}  # what PyTorch calls those where they are decorators
NO_SECOND_DERIVATIVE = (
    "there is no second derivative of compiled code with a Function whose backward is "
    "once_differentiable, sets or reads the grad mode, or calls a Triton kernel or a custom operator. "
    "Call it under torch.compiler.disable."
)


class GradModes(enum.Enum):
    """What a backward does to the grad mode. Dynamo traces it with gradients off, and so loses that."""

    NOTHING = enum.auto()
    ONCE = enum.auto()  # it is `once_differentiable`
    UNKNOWN = enum.auto()


def annotate_backwards(module: torch.fx.GraphModule, traced: Sequence[CodeType]) -> None:
    """Find each backward's `GradModes`, from the code that its nodes were traced through."""
    graphs = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    suspects = [c for c in traced if not _MODE_NAMES.isdisjoint(c.co_names + c.co_freevars)]
    for owner, node in [(each, node) for each in graphs for node in each.graph.nodes]:
        if subgraph_kind(node) != "autograd_function_apply":
            continue
        backward, depth = owner.get_submodule(node.args[1].target), len(frames_of(node))
        lines = {frame for each in backward.graph.nodes for frame in frames_of(each)[depth:]}
        found = [c for c in suspects if any((c.co_filename, n) in lines for *_, n in c.co_lines())]
        modes = GradModes.UNKNOWN if found else GradModes.NOTHING
        backward.meta["tcompile_grad_modes"] = GradModes.ONCE if _ONCE in found else modes


def grad_modes_of(backward: torch.fx.GraphModule) -> GradModes:
    return backward.meta["tcompile_grad_modes"]


class _BackwardTape(StrictTape):
    """The tape for a Function's backward in Dynamo's graph. It also takes constants of one element."""

    def constant(self, tensor: Tensor) -> Tensor:
        """Record a constant of one element as a `full`, which needs no memory. Refuse others."""
        if tensor.numel() != 1:
            return super().constant(tensor)
        return full(tensor.shape, tensor._numpy().item(), dtype=tensor.dtype, device=tensor.device)


def apply_function(
    library: ModuleType,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    args: Sequence[Any],
    marks: Mapping[str, Any],
    is_once_differentiable: bool = False,
) -> Any:
    """Makes a Function of `library`, which is our `autograd.function` or PyTorch's, and applies it.

    `forward` gives its result and what it saves. `backward` takes the gradients, and then that.
    """

    def run_forward(ctx: Any, *given: Any) -> Any:
        result, saved = forward(*given)
        outputs = result if isinstance(result, tuple | list) else (result,)
        ctx.save_for_backward(*[x for x in saved if isinstance(x, _TENSORS)])
        ctx.numbers = {n: x for n, x in enumerate(saved) if not isinstance(x, _TENSORS)}
        ctx.mark_non_differentiable(*[outputs[n] for n in marks.get("non_differentiable_idx", ())])
        ctx.mark_dirty(*[outputs[n] for n in marks.get("dirty_idx", ())])
        return tuple(result) if isinstance(result, list) else result

    def run_backward(ctx: Any, *grads: Any) -> Any:
        saved = list(ctx.saved_tensors)
        for place, number in ctx.numbers.items():
            saved.insert(place, number)
        return backward(*grads, *saved)

    derivative = (
        library.once_differentiable(run_backward) if is_once_differentiable else run_backward
    )
    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(derivative)}
    function: Any = type("in Dynamo's graph", (library.Function,), methods)
    return function.apply(*args)


def trace_backward(
    cls: type[Function],
    ctx: FunctionCtx,
    values: dict[str, Any],
    on_ctx: dict[str, Tensor],
    outputs: Sequence[Any],
) -> dict[tuple[bool, ...], BackwardRecording]:
    """The backward as a recording, for when every output has a gradient."""
    tape, stand_in = _BackwardTape(), FunctionCtx(ctx.needs_input_grad)
    vars(stand_in).update(values)
    stand_in.save_for_backward(*[tape.placeholder(x._meta) for x in ctx.saved_tensors])
    grads = [
        tape.placeholder(make_meta(x.shape, None, x.dtype, x.device))
        if isinstance(x, Tensor)
        else None
        for x in outputs
    ]
    with changed_modes(tape=tape, transforms=None):
        result = cls.backward(stand_in, *grads)
    results = result if isinstance(result, tuple | list) else (result,)
    # There is no real backward to turn to, so the interpreter refuses a second derivative instead.
    trace = tape.trace(results, lambda *state: ())._replace(is_first_order=False)
    return {tuple([grad is not None for grad in grads]): trace}
