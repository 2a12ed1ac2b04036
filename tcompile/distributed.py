"""`torch.distributed` for tcompile's tensors. The work is PyTorch's, which loads at the first call.

A tensor is handed over by DLPack, so PyTorch reads and writes its memory in place.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from types import FunctionType
from typing import TYPE_CHECKING, Any

from .core.state import graph_break, state
from .core.tensor import Tensor
from .ir.layout import Device
from .ops.complex import ComplexTensor, view_as_real
from .ops.exchange import current_in_pytorch, from_dlpack
from .ops.missing import from_pytorch
from .runtime.alias import pytorch

# These communicate nothing, and so need no graph break.
_QUESTIONS = ("get_", "is_")


def is_available() -> bool:
    return find_spec("torch") is not None


def is_initialized() -> bool:
    theirs = sys.modules.get("torch.distributed")
    return theirs is not None and theirs.is_available() and theirs.is_initialized()


class Work:
    """A collective that is under way, or its future. The results may be used after `wait`."""

    def __init__(self, theirs: Any, lent: list[Any]) -> None:
        self._theirs, self._lent = theirs, lent

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        graph_break("a collective's results arrive")
        result = self._theirs.wait(*args, **kwargs)
        _catch_up(self._lent)
        return list(map(from_dlpack, result)) if isinstance(result, list) else result

    def get_future(self) -> Work:
        return Work(self._theirs.get_future(), self._lent)

    def is_completed(self) -> bool:
        return self._theirs.is_completed()


class P2POp:
    """A send or a receive for `batch_isend_irecv`."""

    def __init__(self, op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        self.op, self.tensor, self._rest = op, tensor, (args, kwargs)


def _for_pytorch(value: Any, lent: list[Any]) -> Any:
    """An argument as PyTorch takes it. `lent` gets the tensors that are made."""
    torch = pytorch("torch")
    if isinstance(value, Tensor):
        value = view_as_real(value) if isinstance(value, ComplexTensor) else value
        with current_in_pytorch(value.device):
            lent.append(torch.from_dlpack(value.detach()))
        return lent[-1]
    if isinstance(value, P2POp):
        (args, kwargs), op = value._rest, getattr(torch.distributed, value.op.__name__)
        return torch.distributed.P2POp(op, _for_pytorch(value.tensor, lent), *args, **kwargs)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor | P2POp):
        return [_for_pytorch(item, lent) for item in value]
    return torch.device(str(value)) if isinstance(value, Device) else value


def _catch_up(lent: list[Any]) -> None:
    """Make our stream wait for a collective on a GPU, for which only PyTorch's has waited."""
    for tensor in lent:
        if tensor.is_cuda:
            from_dlpack(tensor)


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    torch, lent = pytorch("torch"), list[Any]()
    function = getattr(torch.distributed, name)
    if name.startswith(_QUESTIONS):
        return function(*args, **kwargs)
    graph_break(f"distributed.{name}() communicates")

    def converted(value: Any) -> Any:
        # Objects are pickled as they are, and PyTorch fills the very lists that it is given.
        is_payload = "object" in name and not isinstance(value, Device)
        return value if is_payload else _for_pytorch(value, lent)

    # NCCL takes PyTorch's current GPU for barriers and objects.
    has_gpus = torch.cuda.is_available()
    with current_in_pytorch(Device("cuda", state.gpu)) if has_gpus else nullcontext():
        result = function(*map(converted, args), **{k: converted(v) for k, v in kwargs.items()})
    _catch_up(lent)
    if name == "batch_isend_irecv":
        return [Work(each, lent) for each in result]
    return Work(result, lent) if isinstance(result, torch.distributed.Work) else result


def _handed_over(name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return _call(name, args, kwargs)

    function.__name__ = function.__qualname__ = name
    return function


# Scripts import these even when they run alone, which must not take PyTorch.
init_process_group = _handed_over("init_process_group")
destroy_process_group = _handed_over("destroy_process_group")
get_rank, get_world_size = _handed_over("get_rank"), _handed_over("get_world_size")
all_gather, all_reduce = _handed_over("all_gather"), _handed_over("all_reduce")
barrier, broadcast = _handed_over("barrier"), _handed_over("broadcast")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """PyTorch's other functions, wrapped likewise, and its classes and constants as they are."""
        theirs = from_pytorch(__name__, name)
        is_function = isinstance(theirs, FunctionType)
        return globals().setdefault(name, _handed_over(name) if is_function else theirs)
