"""Utilities, spelled as in `torch.utils`."""

from . import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]
