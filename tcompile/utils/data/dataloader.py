"""The loader. It works in the calling process."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

import numpy as np

from ...ir.dtypes import int64
from ...ops.convert import tensor
from ...ops.random import Generator
from ._collate import default_collate, default_convert
from .dataset import IterableDataset, Sample, Subset, TensorDataset, fetch
from .sampler import BatchSampler, RandomSampler, SequentialSampler, batch_count

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

# The samplers are made from these, so a later change to one would have no effect.
_FIXED = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers")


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

    __is_made = False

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
        if min(num_workers, timeout, prefetch_factor or 0) < 0:
            raise ValueError("num_workers, timeout and prefetch_factor cannot be negative")
        if num_workers:
            _say_that_there_are_no_workers()
        elif prefetch_factor is not None or persistent_workers or multiprocessing_context:
            raise ValueError(
                "prefetch_factor, persistent_workers and multiprocessing_context need num_workers > 0"
            )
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
        self.__is_made = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__is_made and name in _FIXED:
            raise ValueError(f"a DataLoader's {name} cannot be changed; make another loader")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:
        if self.timeout and not self.num_workers:
            raise AssertionError("a timeout needs num_workers > 0")
        dataset, collate = self.dataset, self.collate_fn
        if isinstance(dataset, IterableDataset):
            stream = iter(dataset)
            if self.batch_size is not None:
                stream = iter(functools.partial(self._next_samples, stream), None)
            return _Epoch(self, stream, collate)
        if self.batch_sampler is None:
            return _Epoch(self, iter(self.sampler), lambda index: collate(dataset[index]))
        return _Epoch(self, iter(self.batch_sampler), self._batch)

    def _next_samples(self, stream: Iterator[Any]) -> list[Any] | None:
        """Those of the next batch, or None at the end."""
        samples = list(itertools.islice(stream, self.batch_size))
        is_dropped = self.drop_last and len(samples) != self.batch_size
        return samples if samples and not is_dropped else None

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

    def __len__(self) -> int:
        dataset: Any = self.dataset
        if isinstance(self.dataset, IterableDataset):
            return batch_count(len(dataset), self.batch_size or 1, self.drop_last)
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)


class _Epoch:
    """One pass over a loader. It is no generator, since an error in one batch would end that."""

    def __init__(
        self, loader: DataLoader[Any], requests: Iterator[Any], load: Callable[[Any], Any]
    ) -> None:
        self._loader, self._requests, self._load = loader, requests, load

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        return self._load(next(self._requests))

    def __len__(self) -> int:
        return len(self._loader)
