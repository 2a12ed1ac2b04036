"""Checkpoints in PyTorch's format. docs/guide/formats.md describes it."""

from typing import TYPE_CHECKING

from ..ops.missing import missing_names
from ._load import load
from ._names import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from ._save import save

__all__ = [
    "add_safe_globals",
    "clear_safe_globals",
    "get_safe_globals",
    "load",
    "safe_globals",
    "save",
]


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
