"""Utilities, spelled as in `torch.utils`."""

from . import checkpoint, data

__all__ = ["checkpoint", "data"]
