"""Mixed precision, spelled as in `torch.amp`."""

from typing import TYPE_CHECKING

from ..ops.autocast_mode import autocast, custom_bwd, custom_fwd, is_autocast_available
from ..ops.missing import missing_names
from ._scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
