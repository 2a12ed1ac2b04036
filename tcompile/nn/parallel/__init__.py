"""Training in several processes. The transport is `torch.distributed`, imported on first use."""

from .distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
