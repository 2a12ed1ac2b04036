"""Our function for each of PyTorch's, and our value for each of its constants."""

from __future__ import annotations

import builtins
import inspect
import math
import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from ..core.tensor import Tensor
from ..ops import formats
from . import natives
from .tensors import DEVICE_TYPES, OUR_DTYPES, our_device

# PyTorch's namespaces, and ours that has the same names with the same arguments.
_NAMESPACES = (
    (torch.nn.functional, "tcompile.nn.functional", ""),
    (torch, "tcompile", ""),
    (torch.linalg, "tcompile.linalg", "linalg_"),
    (torch.special, "tcompile.special", "special_"),
)
_PYTHON = {operator.__name__: operator, "_operator": operator, "math": math, "builtins": builtins}
_CONSTANTS = {
    **OUR_DTYPES,
    torch.strided: formats.strided,
    **{getattr(torch, each.name): each for each in formats.memory_format},
}
_PLAIN = (type(None), type(...), bool, int, float, str, range)
# These read or change PyTorch's own state, so they run there. Ours would see only a stand-in.
_STATEFUL = frozenset(
    {"requires_grad_", "detach_", "retain_grad", "register_hook", "backward", "grad", "grad_fn"}
    | {"register_post_accumulate_grad_hook", "is_leaf", "_base", "pin_memory", "is_pinned"}
    | {"manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state"}
    | {"setattr", "delattr", "print"}
)


def our_function(target: Any) -> Callable[..., Any] | None:
    """Our function for the target of one of Dynamo's nodes, or None if PyTorch must run it."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        target = _binding(target)
        if str(target) in natives.BY_NAME:
            return natives.BY_NAME[str(target)]
    name = getattr(target, "__name__", "")
    if target in natives.FUNCTIONS:
        return natives.FUNCTIONS[target]
    if name in _STATEFUL:
        return None
    if getattr(_PYTHON.get(getattr(target, "__module__", None) or ""), name, None) is target:
        return target
    for theirs, home, prefix in _NAMESPACES:
        short = name.removeprefix(prefix)
        if vars(theirs).get(short) is target:
            ours = getattr(import_module(home), short, None)
            if inspect.isfunction(ours) and ours.__module__ != "tcompile.capture.compile":
                return ours
    is_in_place = name.endswith("_") and vars(torch).get(name) is target  # as in `torch.abs_(x)`
    is_method = hasattr(torch.Tensor, name) and (
        is_in_place or getattr(torch.Tensor, name) is target
    )
    return our_method(name) if is_method else None


def our_method(name: str) -> Callable[..., Any] | None:
    """Our function for a method of this name. On what is no tensor, it calls that object's own."""
    if name in _STATEFUL or (hasattr(torch.Tensor, name) and not hasattr(Tensor, name)):
        return None
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def is_ours(attribute: str) -> bool:
    return attribute not in _STATEFUL


def _binding(operator: Any) -> Any:
    """The Python function that takes the same arguments as an ATen operator."""
    packet = getattr(operator, "overloadpacket", operator)
    namespace, _, name = packet._qualified_op_name.partition("::")
    homes = (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special)
    if namespace == "aten":
        for home in (*homes, torch._C.TensorBase):
            if callable(getattr(home, name, None)):
                return getattr(home, name)
    return packet


def our_constant(value: Any) -> Any:
    """Our value for one of PyTorch's constants, such as a dtype. It raises TypeError if there is
    none.
    """
    if type(value) in _PLAIN or any(value is kind for kind in (bool, int, float)):
        return value
    if isinstance(value, torch.device) and value.type in DEVICE_TYPES:
        return our_device(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format) and value in _CONSTANTS:
        return _CONSTANTS[value]
    raise TypeError(f"tcompile has nothing for {value!r}")


def their_constant(value: Any) -> Any:
    for theirs, ours in _CONSTANTS.items():
        if value is ours:
            return theirs
    return torch.device(str(value)) if type(value).__name__ == "Device" else value
