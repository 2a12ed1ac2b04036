"""A GPU's allocator, and the workspaces that plans have in it."""

import gc
import itertools
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import assert_same, normal

import tcompile as tc
from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.cuda import executor
from tcompile.runtime.cuda.ranges import Ranges
from tcompile.runtime.cuda.table import LaunchTable

GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt.py"))["GPT"]


def test_ranges_are_a_set_of_addresses():
    rng, ranges, model = random.Random(0), Ranges(), set()
    for _ in range(2000):
        start = rng.randrange(60)
        end = start + rng.randint(1, 8)
        part = set(range(start, end))
        assert ranges.covers(start, end) == (part <= model)
        choice = rng.randrange(4)
        if choice == 0:
            ranges.add(start, end)
            model |= part
        elif choice == 1:
            ranges.remove(start, end)
            model -= part
        elif choice == 2 and (part <= model or not part & model):
            ranges.flip([bound for n in part for bound in (n, n + 1)])
            model ^= part
        else:
            fitting = [(b - a, a) for a, b in ranges if b - a >= len(part)]
            taken = ranges.take(len(part))
            assert taken == (min(fitting)[1] if fitting else None)
            model -= set(range(taken, taken + len(part))) if fitting else set()
        assert ranges.bounds == [n for n in range(70) if (n in model) != (n - 1 in model)]


def test_statistics_and_running_out(library):
    library.capacity = 20_000  # so pages have 4,096 bytes
    x = tc.zeros(1024).cuda()
    tc.zeros(2048).cuda()
    assert (tc.cuda.memory_allocated(), tc.cuda.max_memory_allocated()) == (4096, 12288)
    tc.cuda.reset_peak_memory_stats()
    assert (tc.cuda.max_memory_allocated(), tc.cuda.memory_reserved()) == (4096, 12288)
    small = [tc.zeros(512).cuda() for _ in range(4)]  # they fit once the cache is given back
    assert tc.cuda.memory_stats()["num_alloc_retries"] == 1
    for count in (2048, 2**40):
        with pytest.raises(
            tc.OutOfMemoryError, match=rf"{4 * count:,} bytes .* 7,712 free.* 12,288"
        ):
            tc.empty(count, device="cuda")
    del x, small
    tc.empty_cache()
    assert tc.cuda.memory_reserved() == 0 and tc.cuda.mem_get_info() == (20_000, 20_000)


def test_a_gpu_that_cannot_map_pages_is_refused(library):
    library._attributes[102] = 0
    with pytest.raises(RuntimeError, match="lacks CUDA's virtual memory management"):
        tc.ones(1).cuda()


def test_freed_blocks_are_joined_and_split_again(library):
    parts = [tc.zeros(2**16).cuda() for _ in range(4)]
    first, reserved = parts[0].data_ptr(), tc.cuda.memory_reserved()
    del parts
    assert tc.zeros(2**18).cuda().data_ptr() == first
    parts = [tc.zeros(3 * 2**14).cuda() for _ in range(5)]
    assert parts[0].data_ptr() == first and tc.cuda.memory_reserved() == reserved


def shrinking(x):
    for width in (64, 32, 16):
        x = (x.t() + 1).contiguous().flip(0).cumsum(1)[:, : 16 * width].reshape(-1, 256)
    return x


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("who_is_short", ["a buffer", "a kernel"])
def test_the_cache_gives_way_before_anything_is_launched(library, who_is_short, mode):
    x, library.lazy = normal(tc, 1024, 256), True
    there, compiled = x.cuda(), tc.compile(shrinking, mode=mode)
    with tc.cuda.Stream():
        tc.zeros(4, *x.shape).cuda()  # it stays in that stream's cache
    if who_is_short == "a buffer":
        library.capacity = library.memories[0].used
    else:
        library.overhead = library.capacity - library.memories[0].used + 1
    assert_same(compiled(there), shrinking(x), 1e-4)
    assert tc.cuda.memory_stats()["num_alloc_retries"] > 0


def test_a_plan_that_does_not_fit_raises_and_leaves_nothing_behind(library):
    x = normal(tc, 1024, 256)
    there, compiled, capacity = x.cuda(), tc.compile(shrinking), library.capacity
    library.capacity = library.memories[0].used + x.nbytes // 2
    with pytest.raises(tc.OutOfMemoryError):
        compiled(there)
    assert tc.cuda.memory_allocated() == x.nbytes and tc.cuda.memory_stats()["num_ooms"] == 1
    library.capacity = capacity
    assert_same(compiled(there), shrinking(x), 1e-4)


@pytest.fixture
def dry(library, monkeypatch):
    """Memory is handled as ever, but no plan launches anything."""
    library.capacity = 1 << 29
    monkeypatch.setattr(LaunchTable, "launch", lambda *given: None)
    monkeypatch.setattr(cuda_device.Gpu, "build_kernels", lambda *given: None)
    monkeypatch.setattr(LaunchTable, "_calls_for", lambda *given: [])
    monkeypatch.setattr(tc.config, "libraries", False)
    return cuda_device.open_gpu(0).memory


def train(lengths, **options):
    gc.collect()  # the last model
    model = GPT(layers=2, width=128, heads=2, vocabulary=2048, context=256).cuda()
    step, losses = tc.compile(model, **options), []
    moments = [tc.zeros(x.shape).cuda() for x in model.parameters()]
    for length in lengths:
        ids = tc.zeros(8, length, dtype=tc.int64).cuda()
        losses.append(step(ids, ids))
        model.zero_grad()  # after the forward, which so meets the last step's gradients
        losses[-1].backward()
    return moments


def test_lengths_that_change_strand_no_memory(dry):
    rng = random.Random(0)
    train([*range(40, 257, 24), *(rng.randint(32, 256) for _ in range(40))], dynamic=True)
    assert dry.most_allocated > 20 << 20 and dry.most_reserved <= 1.15 * dry.most_allocated
    assert not dry.retries


def test_a_workspace_has_the_peak_of_a_run_by_phases(dry, monkeypatch):
    made, workspace = [], executor.Workspace
    monkeypatch.setattr(executor, "Workspace", lambda *a: made.append(a) or workspace(*a))
    train([128] * 8)
    peak, count = dry.most_allocated, len(made)
    made.clear()
    train([128] * 16)
    assert len(made) == count  # the later steps find their places again

    monkeypatch.setattr(workspace, "claim", lambda self: False)
    assert peak_of_training(dry) == pytest.approx(peak, rel=0.001)  # but for the losses kept


def peak_of_training(memory):
    gc.collect()
    memory.most_allocated = 0
    train([128] * 3)
    return memory.most_allocated


def test_lent_memory_takes_fewer_spans_than_phases_at_the_same_peak(dry, monkeypatch):
    def allocate(nbytes):
        return (block := dry.allocate(nbytes, 0)).address, block

    runs = []
    monkeypatch.setattr(LaunchTable, "launch", lambda *given: runs.append(given[2:]))
    with dry.gpu.borrowing(0, SimpleNamespace(allocate=allocate, watch=lambda checks: (0, None))):
        peak, count = peak_of_training(dry), len(runs)
        monkeypatch.setattr(executor, "fewest_spans", executor.span_for_each_phase)
        runs.clear()
        assert peak <= peak_of_training(dry) and count < len(runs) / 2


def test_all_memory_comes_back(dry):
    train([64, 64, 96, 64])
    tc.compiler.reset()
    tc.empty_cache()
    assert dry.allocated == dry.reserved == 0
    assert all(heap.free.bounds == [heap.pages.start, heap.pages.end] for heap in dry.heaps[0])


@pytest.mark.parametrize("call", ["cuMemMap", "cuMemRelease", "cuMemSetAccess"])
@pytest.mark.parametrize("who_maps", ["a tensor", "a plan"])
def test_an_interrupt_while_pages_are_mapped_loses_no_memory(library, monkeypatch, call, who_maps):
    def interrupted(name, *arguments):
        real(name, *arguments)
        if name == call and next(calls) == 3:
            raise KeyboardInterrupt

    x, gpu, calls = normal(tc, 1024, 256), cuda_device.open_gpu(0), itertools.count()
    there, compiled, real = x.cuda(), tc.compile(shrinking), gpu.call
    run = x.cuda if who_maps == "a tensor" else lambda: compiled(there)
    monkeypatch.setattr(executor, "_FEW_BUFFERS", 0)
    monkeypatch.setattr(gpu, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run()
    run()
    there = None
    tc.cuda.empty_cache()
    assert tc.cuda.memory_reserved() == library.memories[0].used == 0


def test_memory_that_is_freed_while_the_cache_is_emptied_stays_for_its_copy(library, monkeypatch):
    def wait_beside_another_thread():
        wait()
        gpu.copy(target.data_ptr(), gpu, held.pop().data_ptr(), target.nbytes)

    gpu, library.lazy = cuda_device.open_gpu(0), True
    held, target, wait = [tc.ones(4096).cuda()], tc.zeros(4096).cuda(), gpu.wait_until_idle
    monkeypatch.setattr(gpu, "wait_until_idle", wait_beside_another_thread)
    tc.cuda.empty_cache()
    assert target.tolist() == [1] * 4096
