"""The loader: its settings, and an epoch without workers."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Generic

from ...ops.gpus import is_available
from ...ops.random import Generator, randint
from ._collate import default_collate, default_convert
from ._fetch import Fetcher
from ._pin import pinned
from ._pool import Pool, Settings
from ._worker import get_worker_info
from .dataset import IterableDataset, Sample
from .sampler import BatchSampler, RandomSampler, SequentialSampler

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

# The samplers are made from these, so a later change to one would have no effect.
_FIXED = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers")
_PREFETCH = 2  # batches for each worker, by default


class DataLoader(Generic[Sample]):
    """Batches of a dataset, loaded in this process or in `num_workers` others."""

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
            prefetch_factor = _PREFETCH if prefetch_factor is None else prefetch_factor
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
        self._persistent: Pool | None = None
        self.__is_made = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__is_made and name in _FIXED:
            raise ValueError(f"a DataLoader's {name} cannot be changed; make another loader")
        if name == "multiprocessing_context":
            value = _context(value)
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:
        if self._persistent is not None and self.num_workers:
            return self._persistent.start_epoch()
        if self.timeout and not self.num_workers:
            raise AssertionError("a timeout needs num_workers > 0")
        # It is drawn without workers too, so that their number changes no other random choice.
        seed, pins = _base_seed(self.generator), self._pins()
        if not self.num_workers:
            return _Epoch(self._fetcher(), self._index_sampler, pins)
        settings = Settings(
            self.num_workers,
            self.worker_init_fn,
            self.multiprocessing_context,
            _PREFETCH if self.prefetch_factor is None else self.prefetch_factor,
            self.persistent_workers,
            self.in_order,
            self.timeout,
            pins,
        )
        pool = Pool(self._fetcher(), self._index_sampler, seed, settings)
        if self.persistent_workers:
            self._persistent = pool
        return pool.start_epoch()

    def __len__(self) -> int:
        return self._fetcher().count(self._index_sampler)

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _fetcher(self) -> Fetcher:
        is_batched = self.batch_sampler is not None
        return Fetcher(self.dataset, self.collate_fn, is_batched, self.batch_size, self.drop_last)

    def _pins(self) -> bool:
        if not self.pin_memory:
            return False
        if self.pin_memory_device:
            warnings.warn("pin_memory_device is ignored: any GPU can read a batch", stacklevel=3)
        has_gpu = is_available()
        if not has_gpu:
            warnings.warn("pin_memory is set, but there is no GPU: nothing is pinned", stacklevel=3)
        return has_gpu


def _context(given: Any) -> BaseContext | None:
    if isinstance(given, str):
        return multiprocessing.get_context(given)
    if not isinstance(given, BaseContext | None):
        raise TypeError(
            f'multiprocessing_context is a context or a name like "spawn", not {given!r}'
        )
    return given


def _base_seed(generator: Generator | None) -> int:
    return int(randint(0, 2**63, (), generator=generator, device="cpu"))


class _Epoch:
    """One pass in this process. It is no generator, since an error in one batch would end that."""

    def __init__(self, fetcher: Fetcher, sampler: Any, pins: bool) -> None:
        self._fetcher, self._sampler, self._pins = fetcher, sampler, pins
        self._requests, self._load = fetcher.requests(sampler), fetcher.start_epoch()

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        batch = self._load(next(self._requests))
        return pinned(batch) if self._pins else batch

    def __len__(self) -> int:
        return self._fetcher.count(self._sampler)
