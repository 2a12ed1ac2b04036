"""The loader. It works in the calling process."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

from ...ops.convert import tensor
from ...ops.random import Generator
from ._collate import default_collate, default_convert
from .dataset import IterableDataset, Sample, Subset, TensorDataset, fetch
from .sampler import BatchSampler, RandomSampler, SequentialSampler, batch_count, in_batches

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]


def get_worker_info() -> None:
    """None, which stands for the main process: there are no workers."""


@functools.cache
def _say_that_there_are_no_workers() -> None:
    warnings.warn(
        "tcompile's DataLoader loads in this process: num_workers starts no workers, so "
        "worker_init_fn and the other settings of workers have no effect",
        stacklevel=3,
    )


class DataLoader(Generic[Sample]):
    """Batches of a dataset. `pin_memory` asks for faster copies to a GPU, and changes no result."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        ordered = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        is_stream = isinstance(dataset, IterableDataset)
        if is_stream and ordered:
            raise ValueError("an IterableDataset has its own order: it takes no shuffle or sampler")
        if ordered > 1:
            raise ValueError("pass only one of shuffle, sampler and batch_sampler")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("a batch_sampler makes the batches: pass no batch_size or drop_last")
        if batch_size is None and drop_last:
            raise ValueError("drop_last needs a batch_size")
        if num_workers < 0 or timeout < 0:
            raise ValueError("num_workers and timeout cannot be negative")
        if num_workers:
            _say_that_there_are_no_workers()
        elif prefetch_factor is not None or persistent_workers:
            raise ValueError("prefetch_factor and persistent_workers need num_workers > 0")
        if sampler is None and not is_stream:
            sampler = (
                RandomSampler(dataset, generator=generator)
                if shuffle
                else SequentialSampler(dataset)
            )
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.collate_fn = collate_fn or (
            default_convert if batch_sampler is None else default_collate
        )
        self.generator, self.pin_memory, self.pin_memory_device = (
            generator,
            pin_memory,
            pin_memory_device,
        )
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self.multiprocessing_context, self.in_order = multiprocessing_context, in_order

    def __iter__(self) -> Iterator[Any]:
        dataset, collate = self.dataset, self.collate_fn
        if isinstance(dataset, IterableDataset):
            if self.batch_size is None:
                return map(collate, dataset)
            return map(collate, in_batches(dataset, self.batch_size, self.drop_last))
        if self.batch_sampler is None:
            return (collate(dataset[index]) for index in self.sampler)
        return map(self._batch, self.batch_sampler)

    def _batch(self, indices: Any) -> Any:
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if type(dataset) is TensorDataset and self.collate_fn is default_collate:
            rows = tensor(list(indices), device="cpu")  # one gather, and not a view for each sample
            return [each[rows].contiguous() for each in dataset.tensors]
        return self.collate_fn(fetch(dataset, indices))

    def __len__(self) -> int:
        dataset: Any = self.dataset
        if isinstance(self.dataset, IterableDataset):
            return batch_count(len(dataset), self.batch_size or 1, self.drop_last)
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)
