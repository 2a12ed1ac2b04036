"""A loader's worker processes, beside PyTorch's where those can say what is right."""

import collections
import itertools
import multiprocessing
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, assert_same, normal, run_python

import tcompile as tc
from tcompile.utils.data import DataLoader, _pool, dataloader, get_worker_info

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")
Point = collections.namedtuple("Point", "x y")
PATIENCE = 60  # seconds, after which what is waited for is taken never to come


class Calls:
    """A dataset whose samples are a function's results."""

    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.length


def samples(function, length=6, xp=tc, **options):
    options = {"num_workers": 2, "collate_fn": lambda sample: sample} | options
    return xp.utils.data.DataLoader(Calls(function, length), None, **options)


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(multiprocessing.active_children()), set(threading.enumerate())
    yield
    assert set(multiprocessing.active_children()) <= before[0]
    assert not [x for x in set(threading.enumerate()) - before[1] if "_receive" in x.name]


# Seeds and order


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_are_seeded_as_pytorchs(persistent, monkeypatch):
    def epochs(xp):
        started = []

        def draw(index):
            info = xp.utils.data.get_worker_info()
            seen = info.id, info.num_workers, info.dataset.length, xp.get_num_threads()
            return info.seed, xp.initial_seed(), random.random(), np.random.rand(), *seen, *started

        def start(number):
            started.append((number, random.random()))

        loader = samples(draw, 5, xp, worker_init_fn=start, persistent_workers=persistent)
        return [list(loader), list(loader)]

    expected = epochs(torch)
    seeds = iter([epoch[0][0] for epoch in expected])
    monkeypatch.setattr(dataloader, "_base_seed", lambda generator: next(seeds))
    assert epochs(tc) == expected
    assert get_worker_info() is None


@pytest.mark.parametrize("xp", [tc, torch])
def test_the_base_seed_is_one_draw_before_the_samplers(xp):
    def run(workers, generator=None):
        xp.manual_seed(3)
        options = {"num_workers": workers, "shuffle": True, "generator": generator}
        seen = list(samples(lambda n: (n, xp.initial_seed()), xp=xp, **options))
        return [n for n, _ in seen], xp.rand(()).item(), seen[0][1]

    for seed, generator in (3, None), (4, xp.Generator().manual_seed(4)):
        drawn = xp.empty((), dtype=xp.int64).random_(generator=xp.Generator().manual_seed(seed))
        assert run(2, generator)[2] == drawn.item()
    assert run(0)[:2] == run(2)[:2]


def test_a_dataset_changes_nothing_in_the_training_process():
    rows = tc.zeros(6, 2)

    def meddle(index):
        tc.manual_seed(0), random.seed(0), np.random.seed(0)
        return rows[index].add_(1)

    tc.manual_seed(5)
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert tc.stack(list(samples(meddle))).eq(1).all()
    assert not rows.any() and tc.initial_seed() == 5
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 2, "prefetch_factor": 1},
        {"batch_size": 2, "drop_last": True, "persistent_workers": True},
    ],
)
def test_streams_of_unequal_lengths_take_pytorchs_turns(options):
    def epochs(xp):
        class Shares(xp.utils.data.IterableDataset):
            def __iter__(self):
                number = xp.utils.data.get_worker_info().id
                return iter(range(100 * number, 100 * number + (5, 0, 9)[number]))

        loader = xp.utils.data.DataLoader(Shares(), num_workers=3, **options)
        return [list(itertools.islice(loader, 2)), list(loader), list(loader)]

    assert_same(epochs(tc), epochs(torch))


def test_out_of_order_a_slow_batch_holds_up_no_other():
    released = multiprocessing.Event()
    loader = samples(
        lambda n: n if n or released.wait(PATIENCE) else None, in_order=False, prefetch_factor=1
    )
    batches = iter(loader)
    assert list(itertools.islice(batches, 5)) == [1, 2, 3, 4, 5]
    released.set()
    assert list(batches) == [0]


@pytest.mark.parametrize("xp", [tc, torch])
@pytest.mark.parametrize(("factor", "ahead"), [(None, 4), (1, 2), (3, 6)])
def test_workers_load_so_far_ahead_unasked(xp, factor, ahead):
    loaded, indices = multiprocessing.Semaphore(0), iter(range(50))
    batches = iter(
        samples(lambda n: loaded.release(), xp=xp, sampler=indices, prefetch_factor=factor)
    )
    assert all(loaded.acquire(timeout=PATIENCE) for _ in range(ahead))
    next(batches)
    assert next(indices) == ahead + 1


def test_persistent_workers_serve_every_epoch_until_the_loader_goes():
    loader = samples(lambda n: (n, os.getpid()), persistent_workers=True)
    first = list(loader)
    next(iter(loader))
    assert list(loader) == first and len({pid for _, pid in first} - {os.getpid()}) == 2


def test_a_forked_child_cannot_take_its_parents_workers():
    loader = samples(int, persistent_workers=True)
    assert list(loader) == list(range(6))
    with pytest.raises(RuntimeError, match="belong to another process"):
        list(samples(lambda n, inner=loader: list(inner)))
    assert list(loader) == list(range(6))


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.long)])
def test_workers_that_start_afresh(method, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent(f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        import tcompile as tc
        from tcompile.utils.data import DataLoader, get_worker_info

        class Rows:
            def __init__(self):
                self.rows, self.offset = tc.ones(4, 100_000), 0
            def __getitem__(self, index):
                return self.rows[index] * index + self.offset
            def __len__(self):
                return 4

        def start(number):
            get_worker_info().dataset.offset = 10

        if __name__ == "__main__":
            options = dict(worker_init_fn=start, multiprocessing_context={method!r})
            print([batch.mean().item() for batch in DataLoader(Rows(), 2, num_workers=1, **options)])
        """)
    )
    done = run_python(tmp_path / "train.py")
    assert (done.stdout, done.stderr) == ("[10.5, 12.5]\n", "")


def test_bad_settings():
    for xp, (context, kind) in itertools.product((tc, torch), [("x", ValueError), (3, TypeError)]):
        with pytest.raises(kind):
            samples(int, xp=xp, multiprocessing_context=context)
    with pytest.raises(AssertionError, match="prefetch_factor"):
        iter(samples(int, prefetch_factor=0))


# Faults


class Fussy(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


@pytest.mark.parametrize("error", [KeyError("name"), ConnectionResetError("lost"), Fussy(1, 2)])
def test_an_exception_comes_in_its_turn_and_the_epoch_goes_on(error):
    def damaged(index):
        if index == 1:
            raise error
        return index

    def outcome(xp):
        batches = iter(samples(damaged, xp=xp))
        first = next(batches)
        with pytest.raises(Exception, match="in DataLoader worker process 1") as raised:
            next(batches)
        assert "in damaged\n    raise error" in str(raised.value)
        return first, raised.type, list(batches)

    assert outcome(tc) == outcome(torch)


def test_what_cannot_travel_is_an_error_and_spoils_no_other_batch():
    class Local(ValueError):
        pass

    def load(index):
        if index == 0:
            raise Local("mine")
        large = tc.full((100_000,), index)
        return {1: (large, lambda: 0), 2: tc.ones(1, requires_grad=True) * 2}.get(index, large)

    batches = iter(samples(load, 4, num_workers=1))
    for kind, text in (
        (ValueError, "Local: mine"),
        (Exception, "pickle|local"),
        (RuntimeError, "detach"),
    ):
        with pytest.raises(kind, match=text):
            next(batches)
    assert [batch.unique().tolist() for batch in batches] == [[3]]


def test_an_exception_in_worker_init_fn():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(samples(int, worker_init_fn=lambda number: 1 / number))


@pytest.mark.parametrize(
    ("die", "text"),
    [
        (lambda: os._exit(7), "exit code 7"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"),
    ],
)
def test_a_worker_that_dies(die, text):
    batches = iter(samples(lambda n: die() if n == 3 else n))
    assert list(itertools.islice(batches, 3)) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"worker 1 .* exited unexpectedly.*{text}"):
            next(batches)


def test_a_timeout_loses_no_batch():
    released = multiprocessing.Event()
    batches = iter(samples(lambda n: released.wait(PATIENCE) and n, timeout=0.05))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.05 seconds"):
        next(batches)
    released.set()
    batches._settings = batches._settings._replace(timeout=0)  # the machine may be slow
    assert list(batches) == list(range(6))


def test_a_stuck_worker_goes_with_its_iterator(monkeypatch):
    monkeypatch.setattr(_pool, "GRACE", 0.1)
    assert next(iter(samples(lambda n: time.sleep(1000 * n)))) is None


def start_training(seconds, body):
    """A process in a group of its own, and the pids of its workers. Their later batches take `seconds`."""
    source = """
        import os, sys, time
        from tcompile.utils.data import DataLoader, _pool, _worker
        _pool.GRACE = _worker.GRACE = 0.1

        def load(index):
            if index > 1:
                time.sleep(float(sys.argv[1]))
            return os.getpid()

        loader = DataLoader(range(6), None, num_workers=2, collate_fn=load, persistent_workers=True)
        batches = iter(loader)
        pids = next(batches), next(batches)
    """
    command = [sys.executable, "-uc", textwrap.dedent(source) + textwrap.dedent(body), seconds]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, cwd=ROOT, text=True, process_group=0, **pipes)
    return process, list(map(int, process.stdout.readline().split()))


@on_linux
@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "pass", "raise KeyboardInterrupt"])
def test_stuck_workers_do_not_outlive_the_process(end):
    process, pids = start_training("1000", f"print(*pids); {end}")
    process.communicate(timeout=PATIENCE)
    assert len(pids) == 2
    eventually(lambda: not any(map(is_running, pids)))


def test_training_may_go_on_after_ctrl_c():
    process, _ = start_training(
        "0.2",
        """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            print(*pids)
            time.sleep(1000)
        except KeyboardInterrupt:
            print(len(list(batches)), len(list(loader)))
        """,
    )
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=PATIENCE) == ("4 6\n", "")


# What travels


@pytest.mark.parametrize("side", [2, 200])
def test_tensors_arrive_as_they_were(side):
    def load(index):
        x = normal(tc, 2, 4, side, side)
        tagged = tc.nn.Parameter(x.clone())
        tagged.note = "kept"
        dense = (
            x.contiguous(memory_format=tc.channels_last),
            x[1],
            x.bfloat16(),
            x > 0,
            x[:0],
            x.sum(),
        )
        return *dense, tagged, x[:, ::2], x[:1].expand(3, -1, -1, -1), x.numpy().T, x, x

    (got,), expected = samples(load, 1, num_workers=1), load(0)
    assert_same(got[:9], expected[:9])
    assert [x.stride() for x in got[:4]] == [x.stride() for x in expected[:4]]
    assert (type(got[6]), got[6].requires_grad, got[6].note) == (tc.nn.Parameter, True, "kept")
    assert np.array_equal(got[9], expected[9]) and got[10] is got[11]
    assert_same(tc.compile(lambda x: x.mul_(2) + 1)(got[0]), expected[0] * 2 + 1)


@on_linux
def test_large_batches_are_mapped_hold_no_file_and_are_freed():
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {int(line.partition("-")[0], 16) for line in lines if "tcompile-batch" in line}

    before, files = mapped(), len(os.listdir("/proc/self/fd"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files + 30, limits[1]))
    try:
        kept = list(samples(lambda n: tc.full((70_000,), n), 60))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert mapped() - before == {x.data_ptr() for x in kept}
    list(samples(lambda n, first=kept[0]: first.add_(1).sum()))
    assert [x.unique().item() for x in kept] == list(range(60))
    del kept
    assert mapped() <= before and len(os.listdir("/proc/self/fd")) <= files


def test_long_requests_and_long_answers_do_not_block_each_other():
    socket.setdefaulttimeout(1e-6)  # as for downloads; the loader's sockets must not obey it
    try:
        loader = DataLoader(range(600_000), 150_000, num_workers=1, collate_fn=list)
        assert list(itertools.chain.from_iterable(loader)) == list(range(600_000))
    finally:
        socket.setdefaulttimeout(None)


def test_a_forked_worker_computes_after_its_parent_has_used_the_threads():
    total, x = tc.compile(lambda x: (x @ x).sin().sum()), normal(tc, 300, 300)
    expected = total(x)
    assert_same(list(samples(lambda n: total(x), 2)), [expected] * 2)


def test_a_loader_inside_a_compiled_function():
    loader = DataLoader(Calls(lambda n: tc.ones(2) * n), 2, num_workers=2)
    total = tc.compile(lambda x: sum([(x * batch).sum() for batch in loader], x.sum()))
    assert [total(tc.ones(2)).item() for _ in range(3)] == [32] * 3


# Pinning


class Custom:
    def __init__(self, x):
        self.x, self.thread = x, None

    def pin_memory(self):
        self.x, self.thread = self.x.pin_memory(), threading.current_thread()
        return self


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_pinned(workers, cuda):
    on_gpu = tc.ones(2, device="cuda")  # so the workers are forked after the driver has started

    def load(index):
        x = tc.ones(2) * index
        return {"pair": (x, "text"), "list": [Point(x + 1, 3)], "custom": Custom(x + 2)}

    for index, batch in enumerate(samples(load, 3, num_workers=workers, pin_memory=True)):
        (x, text), (point,), custom = batch.values()
        assert (type(batch["pair"]), text, point.y) == (tuple, "text", 3)
        assert x.is_pinned() and point.x.is_pinned() and custom.x.is_pinned()
        assert (custom.thread is threading.current_thread()) == (workers == 0)
        assert (on_gpu * custom.x.to("cuda", non_blocking=True)).tolist() == [index + 2] * 2


def test_an_error_in_pinning_is_raised(cuda):
    with pytest.raises(AttributeError, match="in pin_memory"):
        list(samples(Custom, pin_memory=True))


@pytest.mark.parametrize("xp", [tc, torch])
def test_without_a_gpu_pinning_is_a_warning(xp):
    if xp.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.warns(UserWarning, match="pin_memory"):
        assert not any(x.is_pinned() for x in samples(xp.ones, 2, xp, pin_memory=True))
