"""Datasets and loaders give PyTorch's batches. Random orders differ, and are held to their laws."""

import collections

import numpy as np
import pytest
import torch
from support import assert_same, normal

import tcompile as tc
from tcompile.utils import data

Point = collections.namedtuple("Point", "x y")


def pairs(xp):
    return xp.utils.data.TensorDataset(normal(xp, 3, 7).t(), xp.arange(7))


def records(xp):
    return [
        {"x": normal(xp, 2, seed=n), "array": np.arange(2, dtype=np.int16) + n, "name": str(n),
         "point": Point(n / 2, n), "more": (np.float32(n), n > 1, [n, np.float64(n)])}
        for n in range(5)
    ]  # fmt: skip


def stream(xp):
    class Stream(xp.utils.data.IterableDataset):
        def __iter__(self):
            return iter(np.arange(10.0).reshape(5, 2))

        def __len__(self):
            return 5

    return Stream()


LOADERS = [
    lambda xp, d: d.DataLoader(pairs(xp), 3),
    lambda xp, d: d.DataLoader(pairs(xp), 3, drop_last=True),
    lambda xp, d: d.DataLoader(pairs(xp), None, sampler=[[1, 2], [0]]),
    lambda xp, d: d.DataLoader(pairs(xp), batch_sampler=[[6, 0], [-1]]),
    lambda xp, d: d.DataLoader(pairs(xp), 4, collate_fn=len),
    lambda xp, d: d.DataLoader(
        d.Subset(d.Subset(pairs(xp), xp.tensor([5, 3, 1])), np.array([2, 0])), 2
    ),
    lambda xp, d: d.DataLoader(pairs(xp) + d.Subset(pairs(xp), range(2)), 4),
    lambda xp, d: d.DataLoader(d.StackDataset(a=range(7), b=pairs(xp)), 4),
    lambda xp, d: d.DataLoader(records(xp), 2),
    lambda xp, d: d.DataLoader(records(xp), None),
    lambda xp, d: d.DataLoader(stream(xp), 2),
    lambda xp, d: d.DataLoader(stream(xp), None),
    lambda xp, d: d.DataLoader(stream(xp) + stream(xp), 3, drop_last=True),
    lambda xp, d: d.DataLoader(range(7), 2, sampler=d.DistributedSampler(range(7), 3, 2, False)),
]


@pytest.mark.parametrize("make", LOADERS)
def test_batches(make):
    got, expected = (make(xp, xp.utils.data) for xp in (tc, torch))
    assert len(got) == len(expected)
    assert_same([list(got), list(got)], [list(expected)] * 2)
    assert type(next(iter(got))).__name__ == type(next(iter(expected))).__name__


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, d: d.DataLoader(pairs(xp), 0),
        lambda xp, d: d.DataLoader(pairs(xp), shuffle=True, sampler=[0]),
        lambda xp, d: d.DataLoader(pairs(xp), 2, batch_sampler=[[0]]),
        lambda xp, d: d.DataLoader(stream(xp), shuffle=True),
        lambda xp, d: d.DataLoader([], shuffle=True),
        lambda xp, d: d.TensorDataset(xp.ones(2), xp.ones(3)),
        lambda xp, d: d.random_split(range(5), [2, 2]),
        lambda xp, d: d.default_collate([None]),
        lambda xp, d: d.default_collate([[1], [1, 2]]),
        lambda xp, d: d.default_collate([np.ones(1), np.ones(2)]),
        lambda xp, d: d.default_collate([xp.ones(1), xp.ones(2)]),
    ],
)
def test_errors_have_pytorchs_class(misuse):
    with pytest.raises(Exception) as expected:
        misuse(torch, torch.utils.data)
    with pytest.raises(expected.type):
        misuse(tc, data)


def test_shuffling_follows_the_seed_and_changes_each_epoch():
    def epochs(**options):
        loader = data.DataLoader(range(20), 6, shuffle=True, **options)
        return [tc.cat(list(loader)).tolist() for _ in range(2)]

    first, second = epochs(generator=tc.Generator().manual_seed(1))
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    assert epochs(generator=tc.Generator().manual_seed(1)) == [first, second]
    tc.manual_seed(2)
    seeded = epochs()
    tc.manual_seed(2)
    assert epochs() == seeded != [first, second]


@pytest.mark.parametrize("lengths", [[0.3, 0.3, 0.4], [10, 1], [0.8, 0.2]])
def test_random_split(lengths):
    parts = data.random_split(range(11), lengths)
    assert list(map(len, parts)) == list(
        map(len, torch.utils.data.random_split(range(11), lengths))
    )
    assert sorted(sample for part in parts for sample in part) == list(range(11))


def test_random_samplers():
    tc.manual_seed(0)
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 4000)))
    assert counts[1] == 0 and 2850 < counts[2] < 3150
    assert sorted(data.SubsetRandomSampler([4, 9, 2])) == [2, 4, 9]
    assert sorted(np.bincount(list(data.RandomSampler(range(3), num_samples=7)))) == [2, 2, 3]
    assert set(data.RandomSampler(range(3), True, 100)) == {0, 1, 2}
    shares = [list(data.DistributedSampler(range(8), 2, rank)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(8))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("make", LOADERS)
def test_batches_from_workers(make):
    got, expected = (make(xp, xp.utils.data) for xp in (tc, torch))
    got.num_workers = expected.num_workers = 2
    expected.prefetch_factor = 2
    assert_same(list(got), list(expected))


def test_a_process_group_decides_a_ranks_share(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("RANK", "0")
    for name, value in {"is_initialized": True, "get_world_size": 3, "get_rank": 1}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    ours, theirs = (xp.utils.data.DistributedSampler(range(7), shuffle=False) for xp in (tc, torch))
    assert list(ours) == list(theirs) == [1, 4, 0]
