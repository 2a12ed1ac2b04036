"""A sampler for training in several processes."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sized

from ...ops.random import Generator
from .sampler import Sampler, batch_count, shuffled

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """One process's share of a dataset.

    The defaults are those of `torch.distributed`'s group, or without one `WORLD_SIZE` and `RANK`.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        group = sys.modules.get("torch.distributed")
        if group is not None and group.is_available() and group.is_initialized():
            num_replicas = group.get_world_size() if num_replicas is None else num_replicas
            rank = group.get_rank() if rank is None else rank
        try:
            self.num_replicas = int(
                os.environ["WORLD_SIZE"] if num_replicas is None else num_replicas
            )
            self.rank = int(os.environ["RANK"] if rank is None else rank)
        except KeyError as missing:
            raise ValueError(f"pass num_replicas and rank, since {missing} is not set") from None
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank {self.rank} is not among {self.num_replicas} replicas")
        self.dataset, self.shuffle, self.seed, self.drop_last = dataset, shuffle, seed, drop_last
        self.num_samples = batch_count(len(dataset), self.num_replicas, drop_last)
        self.total_size, self.epoch = self.num_samples * self.num_replicas, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        order = shuffled(size, generator) if self.shuffle else range(size)
        return (order[at % size] for at in range(self.rank, self.total_size, self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples
