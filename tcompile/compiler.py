"""Control over `compile`, spelled as in `torch.compiler`."""

from typing import TYPE_CHECKING

from .capture.compile import compile, disable, is_compiling, reset
from .ops.missing import missing_names

__all__ = ["compile", "disable", "is_compiling", "reset"]


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
