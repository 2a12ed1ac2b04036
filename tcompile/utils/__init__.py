"""Utilities, spelled as in `torch.utils`."""

from ..autograd._node import RemovableHandle as _RemovableHandle
from ..ops.deferred import importable as _importable
from . import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack", "hooks"]

hooks = _importable(f"{__name__}.hooks", RemovableHandle=_RemovableHandle)
