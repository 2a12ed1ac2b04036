"""`tcompile.cuda`, on simulated GPUs whose streams run late."""

import os
from types import SimpleNamespace

import pytest
from gpus import has_real_gpu

import tcompile as tc
from tcompile.runtime.cuda import device as cuda_device

without_gpu = pytest.mark.skipif(has_real_gpu(), reason="this machine has a GPU")


@without_gpu
def test_a_script_that_asks_first_stays_on_the_cpu():
    assert not tc.cuda.is_available() and tc.cuda.device_count() == tc.cuda.memory_allocated() == 0
    tc.cuda.empty_cache()
    for needy in (tc.cuda.synchronize, tc.ones(1).cuda, lambda: tc.rand(1, device="cuda")):
        with pytest.raises(RuntimeError, match=r"no NVIDIA driver.*nvidia-smi.*is_available"):
            needy()


@without_gpu
def test_seeding_gpus_leaves_the_cpu_generator_alone():
    tc.manual_seed(1)
    expected = tc.rand(3).tolist()
    tc.manual_seed(1)
    tc.cuda.manual_seed(2)
    tc.cuda.manual_seed_all(2)
    assert tc.rand(3).tolist() == expected


def test_the_older_spelling_of_amp_imports():
    from tcompile.cuda.amp import GradScaler

    assert GradScaler is tc.cuda.amp.GradScaler and not GradScaler(enabled=False).is_enabled()


def test_questions_do_not_break_a_graph(library):
    @tc.compile(fullgraph=True, backend="numpy")
    def function(x):
        is_new = tc.cuda.is_available() and tc.cuda.get_device_capability() >= (8, 0)
        return x + is_new + tc.cuda.current_device() + tc.backends.cuda.matmul.allow_tf32

    assert function(tc.zeros(())) == function(tc.zeros(())) == 1
    with tc.cuda.device(1):
        assert function(tc.zeros(())) == 2


def test_several_devices(library):
    assert tc.cuda.is_available() and tc.cuda.device_count() == 2
    assert tc.cuda.get_device_capability(1) == (8, 0)
    library.lazy, ones = True, tc.compile(lambda: tc.ones(3, device="cuda"))
    first = ones().requires_grad_()
    with tc.cuda.device(1):
        second = ones()
        assert tc.cuda.current_device() == 1
    assert (first.device.index, second.device.index, tc.cuda.current_device()) == (0, 1, 0)
    with pytest.raises(RuntimeError, match="cuda:1 and cuda:0"):
        first + second

    def across(a, b):
        return (a + a).to(b.device) + b

    for function in (across, tc.compile(across)):
        total = function(first, second)
        (grad,) = tc.autograd.grad(total, first, second)
        assert (total.device.index, total.tolist()) == (1, [3] * 3)
        assert (grad.device.index, grad.tolist()) == (0, [2] * 3)
    # Each has reached into the other's memory, so no copy passed through the host.
    assert library.peers == {(0, 1), (1, 0)} and library.calls["cuCtxEnablePeerAccess"] == 2
    assert library.readers_of(first.data_ptr()) == {0, 1}
    mapped_later = tc.zeros(2**20).to("cuda:1")
    assert library.readers_of(mapped_later.data_ptr()) == {0, 1}


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_sees_anothers_work_only_after_waiting(library, waits):
    x, side = tc.zeros(4).cuda(), tc.cuda.Stream()
    library.lazy = True
    with tc.cuda.stream(side):
        assert tc.cuda.current_stream() == side != tc.cuda.default_stream()
        x += 1
    assert not side.query()
    if waits:
        tc.cuda.current_stream().wait_stream(side)
    assert x.tolist() == [waits] * 4
    tc.cuda.synchronize()
    assert side.query() and x.tolist() == [1] * 4


@pytest.mark.parametrize("is_pinned", [False, True])
def test_any_stream_can_read_a_copy_from_the_host(library, is_pinned):
    library.lazy, host = True, tc.ones(4).pin_memory() if is_pinned else tc.ones(4)
    x = host.cuda()
    host.zero_()
    with tc.cuda.Stream():
        assert x.tolist() == [1] * 4


def test_a_random_key_makes_the_host_wait_for_nothing(library):
    library.lazy = True
    x = tc.rand(4, device="cuda")
    assert not tc.cuda.current_stream().query() and all(0 <= each < 1 for each in x.tolist())


def test_another_librarys_capture_gets_no_copy_from_the_host(library):
    with tc.cuda.Stream() as side:
        library._objects[side.cuda_stream].is_capturing = True
        with pytest.raises(RuntimeError, match=r"being captured.*random numbers"):
            tc.rand(4, device="cuda")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_why_it_has_no_gpu(library):
    x = tc.ones(4).cuda()
    if (child := os.fork()) == 0:
        try:
            x.tolist()
        except RuntimeError as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_memory_that_another_stream_reads_is_not_handed_out_early(library):
    x, side = tc.ones(4).cuda(), tc.cuda.Stream()
    library.lazy, address = True, x.data_ptr()
    with side:
        y = x + 1
    del x
    other = tc.full((4,), 7.0).cuda()
    assert other.data_ptr() != address and other.tolist() == [7] * 4
    side.synchronize()
    assert y.tolist() == [2] * 4 and tc.ones(4).cuda().data_ptr() == address


def test_events(library):
    library.lazy = True
    start, end, plain = tc.cuda.Event(True), tc.cuda.Event(enable_timing=True), tc.cuda.Event()
    assert plain.query()
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    for event in (start, plain, end):
        event.record()
    with pytest.raises(RuntimeError, match="synchronize"):
        start.elapsed_time(end)
    end.synchronize()
    assert plain.query() and start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(plain)


def test_work_can_go_to_another_librarys_stream_and_memory(library):
    gpu, side, lent = cuda_device.open_gpu(0), tc.cuda.Stream(), []
    x = tc.ones(4).cuda()

    def allocate(nbytes):
        lent.append(gpu.memory.allocate(nbytes, side.cuda_stream))
        return lent[-1].address, lent[-1]

    library.lazy = True
    with gpu.borrowing(side.cuda_stream, SimpleNamespace(allocate=allocate)):
        y = tc.compile(lambda x: x + 1)(x)
    assert y.data_ptr() == lent[-1].address and not side.query()
    side.synchronize()
    assert y.tolist() == [2] * 4
