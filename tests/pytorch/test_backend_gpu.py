"""The GPU's side of the bridge. Where PyTorch has no CUDA, its CPU tensors pose as the GPU's."""

import copy
from contextlib import nullcontext

import gpus
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from architectures import build
from simulated_gpu.library import Library
from simulated_gpu.memory import Memory
from support import assert_same, counted
from twins import check, compiled, leaf

import tcompile
from tcompile.aot import lazy
from tcompile.runtime.cuda import cublas, cudnn, driver
from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.cuda.provider import LibraryMissing
from tcompile.runtime.memory import bytes_at
from tcompile.torch_backend import custom_ops, tensors
from tcompile.torch_backend import gpus as bridge
from tcompile.torch_backend import library as through_pytorch

GPU_GENERATOR = torch.Generator()


class HostMemory(Memory):
    """A simulated GPU's memory that is all of the process's."""

    def __init__(self):
        super().__init__()
        self._base, self.bytes = 4096, bytes_at(4096, 2**56)

    def has(self, address):
        return True

    def reserve(self, nbytes):
        self._top += nbytes
        return self._top - nbytes

    def _check_bounds(self, addresses, nbytes):
        pass


class Lent(list):
    library = None


@pytest.fixture
def lent(monkeypatch):
    """The sizes of the memory that kernels have had from PyTorch."""
    library, sizes = Library(), Lent()
    sizes.library = library
    library.memories[0] = HostMemory()

    def lend(index, nbytes):
        assert cuda_device.open_gpu(index).current.stream == stream.cuda_stream
        sizes.append(nbytes)
        memory = torch.full((nbytes + 512,), 0xFF, dtype=torch.uint8)
        memory = memory[-memory.data_ptr() % 512 :][:nbytes]  # aligned as on a GPU
        return memory.data_ptr(), memory

    def draw(index, count):
        return torch.randint(2**63 - 1, (count,), generator=GPU_GENERATOR)

    with gpus.simulating(library, {}):
        stream = tcompile.cuda.Stream()
        monkeypatch.setattr(tensors, "Device", lambda kind, index: tcompile.device("cuda:0"))
        monkeypatch.setattr(bridge, "_stream", lambda index: stream.cuda_stream)
        monkeypatch.setattr(bridge, "_lend", lend)
        monkeypatch.setattr(bridge, "_draw", draw)
        monkeypatch.setattr(bridge, "_error_words", lambda index, n: torch.zeros(n).long())
        monkeypatch.setattr(tensors, "capability_of", lambda device: (9, 0))
        yield sizes
        assert cuda_device.open_gpu(0).memory.most_allocated == 0


@pytest.mark.one_in(2)
@pytest.mark.parametrize("hooks", [False, True])
def test_kernels_use_pytorchs_stream_and_memory(lent, hooks):
    def function(x, w, count):
        count += 1
        y = (x * w).exp()
        return y, y.t()[1:]

    def scenario(f):
        x, w, count = leaf(3, 4), torch.nn.Parameter(leaf(4)), torch.zeros(2)
        with (
            torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
            if hooks
            else torch.enable_grad()
        ):
            y, part = f(x * 2, w, count)
        (slope,) = torch.autograd.grad(part.square().sum(), x, create_graph=True)
        slope.sum().backward()
        return y, part, count, slope, x.grad, w.grad

    check(function, scenario, "triton")
    assert lent


@triton.jit
def shift_kernel(x, by, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), tl.load(x + tl.arange(0, N)) + by)


@torch.library.custom_op("tests::sorted_rows", mutates_args=())
def sorted_rows(x: torch.Tensor) -> torch.Tensor:
    return x.sort().values


sorted_rows.register_fake(lambda x: torch.empty_like(x))


def test_users_kernels_and_operators_use_pytorchs_stream_and_memory(lent, monkeypatch):
    def function(x):
        y = sorted_rows(x.exp())
        shift_kernel[(1,)](y, 0.5, 16)
        return y * x

    monkeypatch.setattr(custom_ops, "_their_device", lambda device: torch.device("cpu"))
    x = leaf(4, 4).detach()
    with counted() as rise:
        assert_same(compiled(function, "triton", fullgraph=True)(x), (x.exp().sort()[0] + 0.5) * x)
    assert (rise["triton"], rise["fallbacks"]) == (4, 0) and lent


def test_a_split_backward_uses_pytorchs_stream_and_memory(lent):
    def function(x, a, b):
        return ((x @ a).tanh() + b[0]) @ b

    x, *weights = leaf(16, 16), leaf(16, 16, seed=1), leaf(16, 16, seed=2)
    seed, y = torch.ones(16, 16), compiled(function, "triton")(x, *weights)
    expected = torch.autograd.grad(function(x, *weights), [x, *weights], seed)
    first, finish = tcompile.autograd.split_backward(y, seed, x, weights)
    seed.zero_()
    lent.clear()
    assert_same((*first, *finish()), expected)
    assert lent


@pytest.mark.parametrize("has_front_end", [True, False])
def test_library_steps_use_pytorchs_stream_and_memory(lent, monkeypatch, has_front_end):
    """Without cuDNN's front end, attention and convolutions are PyTorch's operators."""
    called = set()

    def missing():
        raise LibraryMissing("not here")

    def enqueue(operator, *arguments, run=through_pytorch._Operator.enqueue):
        cuda_device.open_gpu(0).synchronize()  # the CPU's operators are on no stream
        called.add(operator._function.__name__)
        run(operator, *arguments)

    if not has_front_end:
        monkeypatch.setattr(cudnn, "load", missing)
    monkeypatch.setattr(tcompile.config, "libraries", True)
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(through_pytorch, "_device", lambda gpu: torch.device("cpu"))
    monkeypatch.setattr(through_pytorch._Operator, "enqueue", enqueue)

    def function(image, kernel, weight):
        x = F.conv2d(image, kernel, padding=1).flatten(2).mT @ weight
        heads = x.unflatten(2, (2, 16)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True, scale=0.001)

    def scenario(f):
        shapes = (2, 4, 4, 8), (8, 4, 3, 3), (8, 32)
        leaves = [leaf(*s, seed=n).detach().half().requires_grad_() for n, s in enumerate(shapes)]
        result = f(*leaves)
        return result, torch.autograd.grad(result, leaves, leaf(*result.shape).detach().half())

    check(function, scenario, "triton", 1e-2)
    assert cublas.load().calls
    if has_front_end:
        assert not called and len({graph.name for graph in cudnn.load().calls}) == 5
    else:
        assert called == {"library_attention", "library_attention_backward", "library_convolution"}


def test_draws_come_from_the_gpus_generator(lent, monkeypatch):
    monkeypatch.delattr(cuda_device.Gpu, "start_upload")  # which no CUDA graph could capture
    f, x, before = compiled(lambda x: F.dropout(x, 0.5), "triton"), leaf(64), torch.get_rng_state()
    GPU_GENERATOR.manual_seed(1)
    first, second = f(x), f(x)
    GPU_GENERATOR.manual_seed(1)
    assert torch.equal(f(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), before)
    first.sum().backward()
    assert_same(x.grad, (first != 0) * 2.0)
    assert 16 < x.grad.count_nonzero() < 48


def block(ids, table, weight):
    hidden = F.dropout(F.embedding(ids, table), 0.25) @ weight
    return F.cross_entropy(hidden.tanh() @ weight.T, ids)


def block_inputs():
    return torch.arange(600) % 40, leaf(40, 40), leaf(40, 160, seed=1)


def test_reduce_overhead_is_one_graph_each_way(lent):
    def run(mode):
        GPU_GENERATOR.manual_seed(0)
        f, inputs, results = torch.compile(block, backend="tcompile", mode=mode), block_inputs(), []
        for _ in range(4):
            before = lent.library.calls.copy()
            loss = f(*inputs)
            results.append((loss.detach(), torch.autograd.grad(loss, inputs[1:])))
        return results, lent.library.calls - before

    (got, rise), (expected, _) = run("reduce-overhead"), run(None)
    assert [rise[f"cu{x}"] for x in ("GraphLaunch", "LaunchKernel", "StreamSynchronize")] == [
        2,
        0,
        0,
    ]
    assert_same(got, expected)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_dropout_and_embeddings_go_into_pytorchs_capture(lent, mode):
    """The simulated GPU refuses a wait, a copy from the host or a graph on a captured stream."""
    f, inputs = torch.compile(block, backend="tcompile", mode=mode), block_inputs()

    def step():
        GPU_GENERATOR.manual_seed(0)
        loss = f(*inputs)
        return loss.detach(), torch.autograd.grad(loss, inputs[1:])

    expected = [step() for _ in range(3)][-1]
    stream, waited = lent.library._objects[bridge._stream(0)], lent.library.waits
    stream.is_capturing = True
    assert_same(step(), expected)
    assert lent.library.waits == waited


def test_a_bad_index_is_an_assertion_of_pytorchs_with_its_line(lent):
    ids, table, weight = block_inputs()
    line = block.__code__.co_firstlineno + 1
    with pytest.raises(RuntimeError, match=rf"index is out of range at .*backend_gpu.py:{line}"):
        compiled(block, "triton")(ids + 1, table, weight)


def test_a_gpu_that_is_too_old_is_left_to_pytorch(lent, monkeypatch):
    monkeypatch.setattr(tensors, "capability_of", lambda device: (7, 5))
    x = leaf(4)
    with counted() as rise, pytest.warns(UserWarning, match="compute capability 7.5"):
        assert_same(compiled(lambda x: x.sin(), "triton")(x), x.sin())
    assert rise["fallbacks"] == 1 and not lent


@pytest.mark.parametrize("is_enough", [True, False])
def test_pytorchs_cache_makes_room_for_a_kernel(lent, monkeypatch, is_enough):
    gpu, emptied = cuda_device.open_gpu(0), []
    get = gpu.get

    def get_if_there_is_room(name, *arguments):
        if name == "cuModuleLoadData" and not (emptied and is_enough):
            raise driver.CudaError("no room", driver.CUDA_ERROR_OUT_OF_MEMORY)
        return get(name, *arguments)

    monkeypatch.setattr(gpu, "get", get_if_there_is_room)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    x = leaf(4)
    with nullcontext() if is_enough else pytest.raises(torch.OutOfMemoryError, match="no room"):
        assert_same(compiled(lambda x: x.sin(), "triton")(x), x.sin())
    assert emptied


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu]),
        pytest.param("cpu", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("half", [False, True])
def test_a_block_trains_on_a_side_stream(device, half):
    def block(ids, table, weight):
        x = F.layer_norm(F.embedding(ids, table), (32,))
        mixed = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return F.cross_entropy(F.gelu(F.linear(mixed, weight)).flatten(0, 2), ids.flatten())

    def scenario(f):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            ids = torch.arange(96, device=device).view(2, 2, 24) % 40
            leaves = [leaf(40, 32, seed=n).detach().to(device).requires_grad_() for n in range(2)]
            for _ in range(3):
                with torch.autocast(device, torch.bfloat16, enabled=half):
                    loss = f(ids, *leaves)
                loss.backward()
            return loss.cpu(), [x.grad.cpu() for x in leaves]

    check(block, scenario, "triton" if device == "cuda" else "c", 5e-2 if half else 1e-4)


@pytest.mark.gpu
@needs_gpu
def test_attentions_that_differ_only_in_their_outputs_layout():
    """PyTorch would give both one plan for the backward, and its eager call the same one."""

    def both(q, k, v):
        first = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        second = F.scaled_dot_product_attention(k, v, q, is_causal=True)
        return first.transpose(1, 2).flatten(2), second

    def scenario(f):
        made = [leaf(2, 4, 128, 64, seed=n).detach() for n in range(3)]
        leaves = [x.to("cuda", torch.float16).requires_grad_() for x in made]
        results = f(*leaves)
        seeds = [leaf(*y.shape, seed=9).detach().to(y) for y in results]
        return [x.cpu() for x in (*results, *torch.autograd.grad(results, leaves, seeds))]

    check(both, scenario, "triton", 2e-2)


@pytest.mark.long
@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "MixtralForCausalLM"])
def test_experts_train_with_no_wait(lent, name):
    model, arguments = build(name, num_hidden_layers=1, use_cache=False)
    del arguments["attention_mask"]
    model(**arguments)  # which installs its hooks, as Dynamo cannot
    twin = copy.deepcopy(model)
    forward = compiled(twin, "triton", fullgraph=True)

    def step(model, forward):
        loss = forward(**arguments).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    step(twin, forward)
    before = lent.library.calls.copy()
    with counted() as rise:
        got = step(twin, forward)
    assert not [call for call in lent.library.calls - before if "Synchronize" in call]
    assert rise["fallbacks"] == rise["graph_breaks"] == 0
    assert_same(got, step(model, model), 2e-4, floor=1e-3)


def test_a_lazy_result_is_computed_on_pytorchs_stream(lent, monkeypatch):
    monkeypatch.setattr(lazy, "LEAST_BYTES", 1024)
    monkeypatch.setattr(
        "tcompile.torch_backend.lazy.their_device", lambda device: torch.device("cpu")
    )
    function = torch.compile(torch.matmul, backend="tcompile", options={"lazy_outputs": True})
    a, b = torch.arange(64.0).view(32, 2), torch.ones(2, 32)
    expected, result = a @ b, function(a, b)
    b.zero_()
    assert 32 * 32 * 4 not in lent
    result.data_ptr()
    assert 32 * 32 * 4 in lent
    assert_same(result + 0, expected)
