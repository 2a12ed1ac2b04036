"""For reports: has Dynamo trace a model as it would on the target, wherever its tensors are.

All fake tensors are the CPU's, since a PyTorch without CUDA aborts on a fake of a GPU's that requires
grad. For a GPU target they then pose as its own, as tcompile's do under `state.imagined_gpu`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import utils
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.nn.attention import flex_attention
from torch.utils import _triton

from ..core.state import changed_modes
from ..ir.layout import CPU
from ..ops.autocast import FULL_ON_CUDA
from .memory import HOST

_describe, _run_node = MetaTensorDescriber.describe_tensor, utils.run_node
_make_autocast = torch.autocast.__init__


@contextmanager
def posing(as_gpu: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(MetaTensorDescriber, "describe_tensor", _on_the_cpu))
        if as_gpu:
            stack.enter_context(changed_modes(imagined_gpu=CPU))
            stack.enter_context(patch.object(utils, "run_node", _example_as_on_gpu))
            stack.enter_context(patch.object(TensorVariable, "method_attr_is_cuda", _true))
            stack.enter_context(patch.object(flex_attention, "_validate_device", _any_device))
            stack.enter_context(patch.object(_triton, "has_triton", _triton.has_triton_package))
            stack.enter_context(one_autocast())
            if torch.is_autocast_enabled("cuda"):
                stack.enter_context(torch.autocast("cuda"))
        yield


def one_autocast() -> Any:
    """A context in which `autocast("cuda")` is the CPU's."""
    return patch.object(torch.autocast, "__init__", _autocast_of_the_cpu)


@functools.wraps(_make_autocast)
def _autocast_of_the_cpu(
    self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
) -> None:
    if is_gpu(device_type):
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    _make_autocast(self, device_type, dtype, *args, **kwargs)


def _on_the_cpu(*args: Any, **kwargs: Any) -> Any:
    return replace(_describe(*args, **kwargs), device=HOST)


def _true(*args: Any) -> Any:
    return ConstantVariable.create(True)


def _any_device(*operands: torch.Tensor) -> None:
    """PyTorch refuses to train through `flex_attention` on the CPU."""


def is_gpu(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _example_as_on_gpu(
    tracer: object,
    node: torch.fx.Node,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    module: torch.nn.Module | None,
) -> Any:
    """A node's fake value as it would be on a GPU.

    Nothing moves, and autocast widens the operands that it would there.
    """
    name = getattr(node.target, "__name__", node.target)
    if name == "cuda":
        return args[0]
    widens = name in FULL_ON_CUDA and torch.is_autocast_enabled("cpu")

    def changed(x: Any) -> Any:
        is_half = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
        if is_half and widens:
            return x.float()
        return HOST if is_gpu(x) else x

    args = tuple(map(changed, args))
    kwargs = {key: changed(x) for key, x in kwargs.items()}
    return _run_node(tracer, node, args, kwargs, module)
