"""Tensors on a GPU, as a user meets them. The oracle is PyTorch on the CPU, or our own CPU tensors."""

import copy
import gc
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from gpus import has_real_gpu
from support import assert_same, counted, normal, sampled

import tcompile as tc
from tcompile import nn
from tcompile.nn import functional as F

pytestmark = pytest.mark.usefixtures("cuda")
GPU = tc.device("cuda", 0)


def test_copies_keep_values_dtypes_and_strides():
    x = normal(tc, 4, 6)
    for host in (x, x.t(), x[1:, ::2], x[0].expand(3, 6), x[0, 0], x[:0], x > 0, x.bfloat16()):
        there = host.cuda()
        assert there.device is GPU and there.is_cuda and there.get_device() == 0
        assert there.stride() == there.cpu().stride() == host.clone().stride()
        assert there.tolist() == host.tolist()
        assert_same(there.cpu(), host)
    assert x.cuda()[1:, ::2].cpu().tolist() == x[1:, ::2].tolist()
    assert x.to(0).device is x.to("cuda", tc.float64).device is x.type_as(x.cuda()).device is GPU
    assert tc.tensor([[1.5]], device="cuda").item() == 1.5
    assert tc.zeros(2).copy_(tc.tensor([1.0, 2.0]).cuda()).tolist() == [1, 2]


def test_streams_events_and_the_allocator():
    """In brief, so that a real driver sees these calls too: test_cuda_module.py simulates its own."""
    side, (start, end) = tc.cuda.Stream(priority=-1), (tc.cuda.Event(True) for _ in range(2))
    x = tc.arange(4.0).cuda()
    start.record()
    side.wait_event(start)
    with side:
        y = x + x
        end.record()
    del x
    tc.cuda.current_stream().wait_stream(side)
    assert (y + y).tolist() == [0, 4, 8, 12] and side.query() and start.elapsed_time(end) > 0
    free, total = tc.cuda.mem_get_info()
    assert 0 < free <= total == tc.cuda.get_device_properties().total_memory
    with pytest.raises(tc.cuda.OutOfMemoryError, match=f"free of {total:,}"):
        tc.zeros(2 * total, dtype=tc.uint8, device="cuda")
    assert y.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("mode", sampled(["reduce-overhead", "max-autotune"], every=2))
def test_a_mode_overwrites_no_result(mode):
    def function(x):
        return ((x @ x).tanh() @ x).float()

    compiled = tc.compile(function, mode=mode)
    inputs = [normal(tc, 16, 16, seed=seed, dtype="float16") for seed in range(4)]
    assert_same([compiled(x.cuda()) for x in inputs], [function(x) for x in inputs], 1e-2)


def test_gradients_go_back_through_copies():
    x, scale = normal(tc, 5, grad=True), tc.tensor(3.0, requires_grad=True)
    there = x.cuda()
    assert there.grad_fn.name() == "ToCopyBackward0"
    (there * scale).cpu().sum().backward()
    assert x.grad.is_cpu and scale.grad.is_cpu
    assert_same((x.grad, scale.grad), (tc.full((5,), 3.0), x.detach().sum()))


def test_printing_names_the_device():
    x = tc.tensor([1.0, 2.5], device="cuda", requires_grad=True)
    assert repr(x) == "tensor([1.0000, 2.5000], device='cuda:0', requires_grad=True)"
    assert f"{x[1]:.1f}" == "2.5"


def test_mixed_devices_are_refused_as_in_pytorch():
    here, there = tc.ones(2, 2), tc.ones(2, 2, device="cuda")
    for mixed in (tc.add, tc.matmul, tc.Tensor.add_, lambda a, b: tc.cat([a, b])):
        for function in (mixed, tc.compile(mixed)):
            with pytest.raises(RuntimeError, match=r"on the same device.*cuda:0 and cpu"):
                function(here, there)
    with pytest.raises(RuntimeError, match="on the same device"):
        tc.tensor(1.0).add_(there[0, 0])
    with pytest.raises(RuntimeError, match="on the same device"):
        here[tc.tensor([0]).cuda()]
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="no GPU 99"):
        tc.ones(1, device="cuda:99")
    with pytest.raises(RuntimeError, match='"c" back end runs CPU tensors'):
        tc.compile(tc.neg, backend="c")(there)
    assert there.numpy(force=True).sum() == 4
    assert there[tc.tensor([1, 0, 1])].shape == (3, 2) and there[here > 0].shape == (4,)


def test_an_operator_is_one_kernel_that_serves_other_sizes():
    tc.softmax(normal(tc, 5, 7).cuda(), 1)
    for shape in (3, 9), (6, 11):
        x = normal(tc, *shape).cuda()
        with counted() as rise:
            y = tc.softmax(x, 1)
        assert (rise["triton"], rise["kernels_built"], rise["graphs_compiled"]) == (1, 0, 0)
        assert_same(y, torch.softmax(normal(torch, *shape), 1))
    with counted() as rise:
        x.t()[1:].unsqueeze(0), x.mul_(2)
    assert rise["triton"] == 1


@pytest.mark.parametrize("shape", sampled([(20_001,), (2, 20_480), (20_481,), (17_000, 3)], 4))
def test_a_long_reduction_is_shared_out(shape):
    x, dim = normal(tc, *shape), shape.index(max(shape))
    there = x.cuda()
    with counted() as rise:
        total = there.sum(dim)
    assert rise["triton"] > 1
    assert_same((total, there.amax()), (x.sum(dim), x.amax()), 1e-4)


too_large = pytest.mark.skipif(not has_real_gpu(), reason="the simulated GPU is too small")


@pytest.mark.parametrize("rows", [3, pytest.param(2**21 + 3, marks=too_large)])
def test_the_last_row_is_reached_even_beyond_32_bits(rows):
    def function(x):
        y = x + 1
        return y, y.amax(1)

    x = tc.zeros(rows, 1024, dtype=tc.uint8, device="cuda")
    x[-1, -1] = 7
    for each in (function, tc.compile(function)):
        y, largest = each(x)
        assert y[-1, -2:].tolist() == largest.tolist()[-2:] == [1, 8]


def test_writes_whose_source_overlaps_read_the_old_values():
    results = []
    for device in ("cpu", "cuda"):
        x = tc.arange(9.0).view(3, 3).to(device)
        x[1:] += x[:-1]
        x[:, 1:] = x[:, :-1]
        results.append(x.add_(x.t()).copy_(x))
    assert_same(*results)


def test_a_bad_index_gives_the_cpus_error_and_changes_nothing_outside_its_tensor():
    whole, index = tc.zeros(12, device="cuda"), tc.tensor([1, 7], device="cuda")
    whole[2:5][index] = 1
    with pytest.raises(IndexError, match="index 7 is out of range for a dimension of size 3"):
        whole.tolist()
    assert whole[:2].tolist() + whole[5:].tolist() == [0] * 9


def test_random_numbers_are_the_cpus():
    def draws(device):
        x = tc.ones(40, device=device)
        return tc.rand(7, device=device), tc.randint(9, (5,), device=device), F.dropout(x, 0.5)

    found = []
    for function, device in ((draws, "cpu"), (draws, "cuda"), (tc.compile(draws), "cuda")):
        tc.manual_seed(3)
        found.append([[x.tolist() for x in function(device)] for _ in range(2)])
    assert found[0] == found[1] == found[2]


def test_files_pickles_and_deep_copies_keep_the_device():
    x = normal(tc, 3, 4).cuda()
    file = io.BytesIO()
    tc.save([x, x[1]], file)
    loaded = tc.load(io.BytesIO(file.getvalue()))
    for whole, row in (loaded, copy.deepcopy([x, x[1]])):
        assert whole.device is GPU and row.data_ptr() == whole.data_ptr() + 16 != x[1].data_ptr()
        assert_same([whole, row], [x, x[1]])
    assert_same(torch.load(io.BytesIO(file.getvalue()), "cpu")[0], x)
    again = pickle.loads(pickle.dumps(x.t()))
    assert again.device is GPU and again.tolist() == x.t().tolist()


def test_memory_is_shared_through_both_protocols():
    class Array:
        def __init__(self, tensor):
            self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__

    class Producer:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x = tc.zeros(2, 3).cuda()
    assert x.__dlpack_device__() == (2, 0)
    assert x.t().__cuda_array_interface__ == {
        **{"version": 3, "typestr": "<f4", "shape": (3, 2), "strides": (4, 12)},
        **{"data": (x.data_ptr(), False), "stream": 1},
    }
    column = x[:, 1]
    for shared in (tc.as_tensor(Array(column)), tc.from_dlpack(Producer(column))):
        assert shared.device is GPU and shared.stride() == (3,)
        shared.add_(1)
    assert x.tolist() == [[0, 2, 0]] * 2
    half = tc.from_dlpack(tc.to_dlpack(tc.ones(2).bfloat16().cuda()))
    assert half.dtype is tc.bfloat16 and half.tolist() == [1, 1]
    with pytest.raises((RuntimeError, BufferError)):
        np.from_dlpack(x)


def test_pinned_memory():
    x = normal(tc, 3, 2)
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned[1].is_pinned() and not x.is_pinned()
    assert_same(pinned.to("cuda", non_blocking=True), x)


def train(xp, device, optimizer, compile=None, steps=3):
    model = xp.nn.Sequential(xp.nn.Linear(6, 5), xp.nn.BatchNorm1d(5), xp.nn.ReLU())
    with xp.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(normal(xp, *parameter.shape, seed=number))
    model[0].bias.requires_grad_(False)  # its gradient is rounding error
    model.to(device)
    optimizer = getattr(xp.optim, optimizer)(model.parameters(), lr=0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss = xp.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = compile(step) if compile else step
    losses = [step(normal(xp, 4, 6, seed=n), xp.tensor([0, 4, 2, n])) for n in range(steps)]
    return losses, model.state_dict()


STEPS = [("AdamW", "reduce-overhead"), ("SGD", None), ("AdamW", None), ("SGD", "default")]


@pytest.mark.parametrize("case", sampled(STEPS, every=4))
def test_training(case):
    optimizer, mode = case
    with counted() as rise:
        compile = mode and tc.compile(mode=mode, fullgraph=True)
        losses, state = train(tc, "cuda", optimizer, compile, steps=4)
    assert all(x.device is GPU for x in (*losses, *state.values()))
    assert rise["c"] == rise["fallbacks"] == 0
    assert_same((losses, state), train(torch, "cpu", optimizer, steps=4), 2e-4)


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_one_graph_takes_and_gives_tensors_on_both_devices(backend):
    def function(here, there, count):
        count += 1
        return (here.to(there.device) * there * count).cpu(), here.sin(), there.exp()

    found = []
    for each, device in ((function, "cpu"), (tc.compile(function, backend=backend), "cuda")):
        here, count = normal(tc, 100, grad=True), tc.tensor(1.0)
        there = normal(tc, 100, seed=1).to(device).requires_grad_()
        results = each(here, there, count)
        grads = tc.autograd.grad(results, (here, there), [tc.ones_like(y) for y in results])
        found.append((*results, *grads, count))
    assert [x.device.type for x in found[1]] == ["cpu", "cpu", "cuda", "cpu", "cuda", "cpu"]
    assert_same(*found)


def test_saved_values_can_wait_on_the_cpu_or_outlive_a_write():
    x = normal(tc, 3, 4).cuda().requires_grad_()
    other = tc.ones(3, 4).cuda()
    compiled = tc.compile(lambda x, other: (x + other).sin())
    with tc.autograd.graph.save_on_cpu():
        first = compiled(x, other)
    second = compiled(x, other)
    other.zero_()
    for y in (first, second):
        assert_same(tc.autograd.grad(y, x, tc.ones(3, 4).cuda())[0], (x.detach().cpu() + 1).cos())


def test_only_what_is_held_takes_memory():
    gc.collect()  # an earlier test's traceback may hold tensors, which would be freed halfway
    x = normal(tc, 16, 16).cuda().requires_grad_()
    before = tc.cuda.memory_allocated()
    y = x.softmax(1)  # whose backward needs only its result
    assert tc.cuda.memory_allocated() - before == y.nbytes
    del y
    assert tc.cuda.memory_allocated() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_memory_is_shared_with_pytorch():
    theirs = torch.zeros(2, 3, device="cuda", dtype=torch.bfloat16)
    ours = tc.from_dlpack(theirs.t()).add_(1)
    torch.from_dlpack(ours).mul_(3)
    assert theirs.tolist() == ours.t().tolist() == [[3] * 3] * 2
    assert torch.as_tensor(tc.ones(2).cuda(), device="cuda").tolist() == [1, 1]


def test_autocast_is_for_one_kind_of_device():
    here = tc.ones(2, 2)
    there = here.cuda()

    def products(here, there):
        return here @ here, there @ there, (there @ there).softmax(1)

    for function in (products, tc.compile(products)):
        with tc.autocast("cuda"):
            assert tc.is_autocast_enabled("cuda") and not tc.is_autocast_enabled("cpu")
            found = [y.dtype for y in function(here, there)]
        assert found == [tc.float32, tc.float16, tc.float32]
    with tc.autocast("cpu"):
        assert [y.dtype for y in products(here, there)] == [tc.bfloat16, tc.float32, tc.float32]


@pytest.mark.long
def test_a_grad_scaler_skips_an_overflowing_step():
    layer = nn.Linear(2, 1, bias=False, device="cuda")
    nn.init.ones_(layer.weight)
    optimizer, scaler = tc.optim.SGD(layer.parameters(), lr=0.25), tc.GradScaler(init_scale=2.0**16)
    for _ in range(2):
        optimizer.zero_grad()
        with tc.autocast("cuda"):
            loss = layer(tc.ones(1, 2, device="cuda")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert layer.weight.tolist() == [[0.75, 0.75]] and scaler.get_scale() == 2.0**15


def test_tf32_is_used_only_while_it_is_allowed():
    a, b = normal(tc, 32, 32), normal(tc, 32, 32, seed=1)
    exact, compiled = a.double() @ b.double(), tc.compile(tc.matmul)
    try:
        for precision in ("highest", "high", "highest"):
            tc.set_float32_matmul_precision(precision)
            for function in (tc.matmul, compiled):
                error = (function(a.cuda(), b.cuda()).cpu() - exact).norm() / exact.norm()
                assert error < 1e-6 if precision == "highest" else 1e-5 < error < 2e-3
    finally:
        tc.set_float32_matmul_precision("highest")


def test_tf32_operands_are_rounded_to_the_nearest():
    a, b = normal(tc, 32, 32).abs(), normal(tc, 32, 32, seed=1).abs()
    a[0, 0], a[1, 0] = float("inf"), tc.tensor(2**31 - 1, dtype=tc.int32).view(tc.float32)
    tc.set_float32_matmul_precision("high")
    try:
        found = tc.compile(lambda a, b: a @ b * 2)(a.cuda(), b.cuda()).cpu()
    finally:
        tc.set_float32_matmul_precision("highest")
    assert found[0].isinf().all() and found[1].isnan().all()
    assert abs((found / (a.double() @ b.double() * 2) - 1)[2:].mean()) < 5e-5  # cut, it is 6e-4


def test_threads_share_a_gpu():
    results, compiled = {}, tc.compile(lambda x: x * 2 + 1)

    def work(number):
        with tc.cuda.stream(tc.cuda.Stream() if number % 2 else None):
            x = tc.full((8,), float(number)).cuda()
            for _ in range(3):
                x = compiled(x) - 1
            results[number] = x.tolist()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == {number: [8.0 * number] * 8 for number in range(4)}
