"""Scripts tune Inductor through `torch._inductor.config`."""

from typing import TYPE_CHECKING

from .ops.deferred import unused_settings
from .ops.missing import missing_names

config = unused_settings(f"{__name__}.config")
config.triton = unused_settings(f"{__name__}.config.triton")

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
