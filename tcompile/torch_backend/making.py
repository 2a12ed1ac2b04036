"""For the commands' `--torch`: the tensors that a file makes as it loads, and the inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..ir.dtypes import DType
from .posing import is_gpu
from .tensors import THEIR_DTYPES

_MAKERS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


class Loading(TorchFunctionMode):
    """A mode in which nothing goes to a GPU, and `note` is told the bytes of each new tensor."""

    def __init__(self, note: Callable[[int], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, home = dict(kwargs or {}), torch.get_default_device()
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = [home if is_gpu(x) else x for x in args]
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = home
        if func in _MAKERS and "out" not in kwargs:  # beforehand, since it may not fit
            self._note(func(*args, **kwargs | {"device": "meta"}).nbytes)
        return func(*args, **kwargs)


def on_meta() -> torch.device:
    """A context in which new tensors have no values."""
    return torch.device("meta")


def hollow(
    shape: Sequence[int], strides: Sequence[int], dtype: DType, free: Sequence[int] = ()
) -> torch.Tensor:
    """A tensor without values. The dimensions in `free` are symbolic."""
    x = torch.empty_strided(shape, strides, dtype=THEIR_DTYPES[dtype], device="meta")
    for dim in free:
        torch._dynamo.maybe_mark_dynamic(x, dim)
    return x
