"""The older spellings, under `cuda.amp`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ..ir.dtypes import DType, float16
from ..ops import autocast_mode
from ..ops.missing import missing_names
from . import _scaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(autocast_mode.autocast):
    def __init__(
        self, enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(_scaler.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)


custom_fwd = functools.partial(autocast_mode.custom_fwd, device_type="cuda")
custom_bwd = functools.partial(autocast_mode.custom_bwd, device_type="cuda")


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
