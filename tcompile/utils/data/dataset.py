"""Datasets, and ways to join and split them."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from ...core.tensor import Tensor
from ...ops.random import Generator, randperm

__all__ = [
    "ChainDataset",
    "ConcatDataset",
    "Dataset",
    "IterableDataset",
    "StackDataset",
    "Subset",
    "TensorDataset",
    "random_split",
]

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Subclass it, and define `__getitem__` and `__len__`. `__getitems__` may fetch a whole batch."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample], Iterable[Sample]):
    """A stream of samples. Subclass it, and define `__iter__`."""

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ChainDataset([self, other])


def fetch(dataset: Any, indices: Iterable[Any]) -> Any:
    """The samples of one batch."""
    together = getattr(dataset, "__getitems__", None)
    return together(indices) if together else [dataset[index] for index in indices]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """A sample is one row of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(tensor) for tensor in tensors}) > 1:
            raise AssertionError(f"the tensors differ in length: {[len(x) for x in tensors]}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """A sample is a tuple, or a dict, of one sample from each dataset."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset takes datasets either all by position or all by name")
        lengths = [len(dataset) for dataset in args or kwargs.values()]
        if len(set(lengths)) > 1:
            raise ValueError(f"the datasets differ in length: {lengths}")
        self.datasets, self._length = args or kwargs, lengths[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: dataset[index] for name, dataset in self.datasets.items()}
        return tuple([dataset[index] for dataset in self.datasets])

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[Sample]):
    """Indexed datasets, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(d, IterableDataset) for d in self.datasets):
            raise AssertionError("ConcatDataset joins one or more datasets that can be indexed")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Sample:
        if index < -len(self):
            raise ValueError(f"index {index} is out of range for {len(self)} samples")
        index = index + len(self) if index < 0 else index
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Sample]):
    """Streams, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def _streams(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not isinstance(dataset, IterableDataset):
                raise AssertionError(
                    f"ChainDataset joins IterableDatasets, not a {type(dataset).__name__}"
                )
            yield dataset

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self._streams())

    def __len__(self) -> int:
        return sum(map(len, self._streams()))


class Subset(Dataset[Sample]):
    """The samples at the given indices."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Sample:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        if type(self).__getitem__ is not Subset.__getitem__:  # a subclass changes its samples
            return [self[index] for index in indices]
        return fetch(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Any, lengths: Sequence[Any], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Subsets that share no sample. `lengths` are counts, or fractions that sum to one."""
    total = len(dataset)
    if math.isclose(sum(lengths), 1):
        if not all(0 <= fraction <= 1 for fraction in lengths):
            raise ValueError(f"the fractions {list(lengths)} must each be in [0, 1]")
        floors = [math.floor(total * fraction) for fraction in lengths]
        rounds, extra = divmod(total - sum(floors), len(floors))
        lengths = [count + rounds + (place < extra) for place, count in enumerate(floors)]
        if 0 in lengths:
            warnings.warn(f"split {lengths.index(0)} of {total} samples is empty", stacklevel=2)
    if sum(lengths) != total:
        raise ValueError(f"the lengths {list(lengths)} do not sum to the {total} samples")
    order = randperm(total, generator=generator, device="cpu").tolist()
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [Subset(dataset, order[start:end]) for start, end in edges]
