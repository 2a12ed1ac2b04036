"""`tcompile.cuda` and the modes of `compile`, on simulated GPUs whose streams run late."""

import os

import pytest
from gpus import has_real_gpu
from support import assert_same, normal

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


def test_memory_statistics_and_running_out(library):
    library.capacity = 10_000
    x = tc.zeros(1024).cuda()
    tc.zeros(1024).cuda()
    assert (tc.cuda.memory_allocated(), tc.cuda.max_memory_allocated()) == (4096, 8192)
    tc.cuda.reset_peak_memory_stats()
    assert (tc.cuda.max_memory_allocated(), tc.cuda.memory_reserved()) == (4096, 8192)
    y = tc.zeros(1280).cuda()  # it fits once the cache is given back
    with pytest.raises(
        tc.cuda.OutOfMemoryError, match=r"2,048 bytes .* 784 free of 10,000.* using 9,216"
    ):
        tc.zeros(512).cuda()
    del x, y
    tc.empty_cache()
    assert tc.cuda.memory_reserved() == 0 and tc.cuda.mem_get_info() == (10_000, 10_000)


def test_work_can_go_to_another_librarys_stream_and_memory(library):
    gpu, side, lent = cuda_device.open_gpu(0), tc.cuda.Stream(), []
    x = tc.ones(4).cuda()

    def lend(nbytes):
        lent.append(gpu.memory.allocate(nbytes, side.cuda_stream))
        return lent[-1].address, lent[-1]

    library.lazy = True
    with gpu.borrowing(side.cuda_stream, lend):
        y = tc.compile(lambda x: x + 1)(x)
    assert y.data_ptr() == lent[-1].address and not side.query()
    side.synchronize()
    assert y.tolist() == [2] * 4


def layers(x, weight):
    return ((x @ weight).tanh() @ weight).tanh()


@pytest.fixture
def weight(library):
    return normal(tc, 16, 16).cuda()


def test_a_cuda_graph_replaces_the_launches_and_overwrites_no_result(library, weight):
    compiled, library.lazy = tc.compile(layers, mode="reduce-overhead"), True
    inputs = [normal(tc, 16, 16, seed=seed) for seed in range(4)]
    held = [compiled(x.cuda(), weight) for x in inputs[:2]]
    library.calls.clear()
    held += [compiled(x.cuda(), weight) for x in inputs[2:]]
    assert (library.calls["cuGraphLaunch"], library.calls["cuLaunchKernel"]) == (2, 0)
    assert_same(held, [layers(x, weight.cpu()) for x in inputs], 1e-4)

    x = inputs[0].cuda()
    for _ in range(3):  # a steady loop gets the same addresses, and updates no node
        library.calls.clear()
        compiled(x, weight)
    assert set(library.calls) == {"cuCtxPushCurrent_v2", "cuGraphLaunch", "cuCtxPopCurrent_v2"}
    odd = tc.cat([tc.zeros(1), inputs[0].flatten()]).cuda()[1:].view(16, 16)
    assert_same(compiled(odd, weight), held[0])


def test_a_cuda_graph_stops_at_a_bad_index(library, weight):
    def function(total, index):
        total += layers(weight[index], weight)

    compiled, total = tc.compile(function, mode="reduce-overhead"), tc.zeros(16, 16).cuda()
    for _ in range(3):
        compiled(total, tc.arange(16).cuda())
    with pytest.raises(IndexError, match="index 16"):
        compiled(total, tc.arange(1, 17).cuda())
    assert_same(total, 3 * layers(weight.cpu(), weight.cpu()), 1e-4)


@pytest.mark.parametrize("who_is_short", ["a buffer", "a kernel"])
def test_held_back_launches_run_before_their_memory_is_freed(library, who_is_short):
    def function(x):
        for width in (64, 32, 16):
            x = (x.t() + 1).contiguous().flip(0).cumsum(1)[:, : 16 * width].reshape(-1, 256)
        return x

    x = normal(tc, 1024, 256)
    there, compiled = x.cuda(), tc.compile(function, mode="reduce-overhead")
    if who_is_short == "a buffer":
        library.capacity = library.memories[0].used + 9 * x.nbytes // 4
    else:
        tc.zeros(16, *x.shape).cuda()  # it stays in the cache
        library.overhead = library.capacity - library.memories[0].used
    assert_same(compiled(there), function(x), 1e-4)
    assert tc.cuda.memory_stats()["num_alloc_retries"] > 0


def test_tuning_keeps_the_fastest_and_leaves_the_inputs_alone(library, monkeypatch, tmp_path):
    def function(x):
        return x.add_(1)

    gpu, blocks = cuda_device.open_gpu(0), []
    work = library._work
    monkeypatch.setattr(library, "_work", lambda *a: blocks.append(a[4]) or work(*a))
    monkeypatch.setattr(gpu, "milliseconds", lambda run: run() or 1 / blocks[-1])
    monkeypatch.setattr("tcompile.runtime.cuda.tuning.disk.folder", lambda name: tmp_path)
    x = tc.zeros(4096).cuda()
    tc.compile(function, mode="max-autotune")(x)
    assert blocks[0] == 128 and blocks[-1] == max(blocks) > 128
    fastest, blocks[:] = blocks[-1], []
    tc.compile(function, mode="max-autotune")(x)
    tc.compile(function)(x)
    assert blocks == [fastest, 128] and x.tolist() == [3] * 4096
