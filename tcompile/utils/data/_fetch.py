"""From a sampler's indices, or from a stream, to batches. It runs in a worker, if there are any."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir.dtypes import int64
from ...ops.convert import tensor
from ._collate import default_collate
from .dataset import IterableDataset, Subset, TensorDataset, fetch
from .sampler import batch_count


@dataclass(frozen=True)
class Fetcher:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    batch_size: int | None  # None too where a batch sampler decides it
    drop_last: bool

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def requests(self, sampler: Any) -> Iterator[Any]:
        """What each batch of an epoch is asked for with. A stream itself says where it ends."""
        return itertools.repeat(None) if self.is_stream else iter(sampler)

    def count(self, sampler: Any) -> int:
        if self.is_stream:
            return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(sampler)

    def start_epoch(self) -> Callable[[Any], Any]:
        """A function from a request to its batch. At a stream's end it raises `StopIteration`."""
        if not self.is_stream:
            return self._batch if self.is_batched else self._sample
        # A chain stays at its end, where the dataset's own iterator might start again.
        stream = itertools.chain(iter(self.dataset))
        if self.is_batched:
            stream = itertools.chain(iter(functools.partial(self._next_samples, stream), None))
        return lambda request: self.collate_fn(next(stream))

    def _next_samples(self, stream: Iterator[Any]) -> list[Any] | None:
        """The samples of the next batch, or None at the end."""
        samples = list(itertools.islice(stream, self.batch_size))
        is_dropped = self.drop_last and len(samples) != self.batch_size
        return samples if samples and not is_dropped else None

    def _sample(self, index: Any) -> Any:
        return self.collate_fn(self.dataset[index])

    def _batch(self, indices: Any) -> Any:
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if type(dataset) is TensorDataset and self.collate_fn is default_collate:
            indices = list(indices)
            if indices and all(type(n) is int or isinstance(n, np.integer) for n in indices):
                # One gather, and not a view for each sample.
                rows = tensor(list(map(int, indices)), int64, device="cpu")
                return [each[rows].contiguous() for each in dataset.tensors]
        return self.collate_fn(fetch(dataset, indices))
