"""Utilities, spelled as in `torch.utils`."""

from typing import TYPE_CHECKING

from ..autograd._internal import RemovableHandle as _RemovableHandle
from ..ops.deferred import importable as _importable
from ..ops.missing import missing_names
from . import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack", "hooks"]

hooks = _importable(f"{__name__}.hooks", RemovableHandle=_RemovableHandle)


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
