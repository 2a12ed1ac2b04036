"""Training in several processes. The transport is `torch.distributed`, imported on first use."""

from typing import TYPE_CHECKING

from ...ops.missing import missing_names
from .distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
