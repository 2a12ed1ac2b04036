"""Large blocks never overlap, and a freed one serves other sizes."""

import itertools
import random
import tracemalloc

import pytest
from support import run_python

from tcompile.runtime.memory import ALIGNMENT, LARGE, Block, bytes_at, empty_cache, size_class


def test_blocks_keep_their_bytes():
    rng, live = random.Random(0), {}
    for number in range(1500):
        if len(live) > rng.randrange(40):
            mark = rng.choice(list(live))
            block = live.pop(mark)
            assert set(bytes_at(block.address, block.nbytes)[[0, -1]]) == {mark % 251}
        block = live[number] = Block(size_class(rng.randrange(LARGE // 2, 8 * LARGE)))
        bytes_at(block.address, block.nbytes)[[0, -1]] = number % 251
        if number % 500 == 499:
            empty_cache()
        spans = sorted((x.address, x.address + x.nbytes) for x in live.values())
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert block.address % ALIGNMENT == 0


def test_freed_blocks_are_joined_and_split():
    run_python("""
        from tcompile.runtime.memory import Block
        addresses = []
        for size, count in (1, 12), (5, 2), (3, 4), (12, 1):
            blocks = [Block(size << 20) for _ in range(count)]
            addresses += [b.address + end for b in blocks for end in (0, b.nbytes)]
            del blocks
        assert max(addresses) - min(addresses) < 13 << 20
    """)


def test_small_blocks_of_changing_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("tcompile.runtime.memory.MOST_IDLE", 1 << 20)
    empty_cache()
    tracemalloc.start()
    try:
        for nbytes in range(1 << 14, 1 << 16, 1 << 10):
            step = [Block(size_class(nbytes)) for _ in range(32)]
            del step
        assert tracemalloc.get_traced_memory()[1] < 4 << 20  # all of them are 40 MiB
    finally:
        tracemalloc.stop()


def test_too_much_is_a_memory_error():
    with pytest.raises(MemoryError, match="cannot allocate"):
        Block(1 << 60)
