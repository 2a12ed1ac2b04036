"""The names that scripts take from `torch._dynamo`."""

from typing import TYPE_CHECKING

from .capture.compile import disable, is_compiling, reset
from .ops.deferred import unused_settings
from .ops.missing import missing_names

__all__ = ["config", "disable", "is_compiling", "reset"]

config = unused_settings(f"{__name__}.config")

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
