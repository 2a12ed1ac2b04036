"""The GPU's side of the bridge. Where PyTorch has no CUDA, its CPU tensors pose as the GPU's."""

from contextlib import nullcontext

import gpus
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from simulated_gpu.library import Library
from simulated_gpu.memory import Memory
from support import assert_same
from twins import check, compiled, leaf

import tcompile
from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.memory import bytes_at
from tcompile.torch_backend import gpus as bridge
from tcompile.torch_backend import tensors


class HostMemory(Memory):
    """A simulated GPU's memory that is all of the process's."""

    def __init__(self):
        self._base, self.used, self.sizes, self._blocks = 4096, 0, {}, {}
        self.bytes = bytes_at(self._base, 2**56)

    def has(self, address):
        return True

    def allocate(self, nbytes):
        block = np.empty(nbytes, np.uint8)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self._blocks[address]

    def _check_bounds(self, addresses, nbytes):
        pass


@pytest.fixture
def lent(monkeypatch):
    """The sizes of the memory that kernels have had from PyTorch."""
    library, sizes = Library(), []
    library.memories[0] = HostMemory()

    def lend(index, nbytes):
        assert cuda_device.open_gpu(index).current.stream == stream.cuda_stream
        sizes.append(nbytes)
        memory = torch.full((nbytes,), 0xFF, dtype=torch.uint8)
        return memory.data_ptr(), memory

    with gpus.simulating(library, {}):
        stream = tcompile.cuda.Stream()
        monkeypatch.setattr(tensors, "Device", lambda kind, index: tcompile.device("cuda:0"))
        monkeypatch.setattr(bridge, "_stream", lambda index: stream.cuda_stream)
        monkeypatch.setattr(bridge, "_lend", lend)
        yield sizes
        assert cuda_device.open_gpu(0).memory.most_allocated == 0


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


def test_keys_come_from_the_host(lent):
    x = leaf(64)
    y = compiled(lambda x: F.dropout(x, 0.5), "triton")(x)
    y.sum().backward()
    assert_same(x.grad, (y != 0) * 2.0)
    assert 16 < x.grad.count_nonzero() < 48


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
