"""One of two processes. Each scenario's gradients must be those of one process with all the data.

python two_ranks.py RANK MEETING_FILE
"""

import copy
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support import ROOT, assert_same, counted, normal
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from twins import compiled

import tcompile

RANK, WIDTH = int(sys.argv[1]), 16


def network(xp, seed=0):
    """The same in either library."""
    nn = xp.nn

    # Dynamo starts only at a frame that is not PyTorch's.
    class Block(nn.Sequential):
        def forward(self, x):
            return x + self[1](self[0](x).tanh())

    class Chain(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x

    model = Chain(*[Block(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(3)])
    state = model.state_dict().items()
    model.load_state_dict(
        {k: normal(xp, *x.shape, seed=seed + n) / 4 for n, (k, x) in enumerate(state)}
    )
    return model


def loss(xp, model, rank, step=0):
    return model(normal(xp, 4, WIDTH, seed=2 * step + rank)).sin().mean()


def gradients(model):
    return [
        x.grad.full_tensor() if hasattr(x.grad, "full_tensor") else x.grad
        for x in model.parameters()
    ]


def expected(steps, loss=loss):
    model = network(torch)
    sum(loss(torch, model, rank, step) / 2 for rank in range(2) for step in steps).backward()
    return gradients(model)


def check_steps(xp, model, forward):
    for step in range(3):
        model.zero_grad()
        with counted() as rise:
            loss(xp, forward, RANK, step).backward()
        assert_same(gradients(model), expected([step]))
        assert rise["fallbacks"] == 0 and rise["c"] > 0, rise


def pytorch_ddp():
    """Each bucket's reduction must start before the last of our kernels."""
    model, launches = network(torch), []
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-3)

    def reduce(state, bucket):
        launches.append(tcompile.stats()["launches"]["c"])
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    wrapped.register_comm_hook(None, reduce)
    with patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024):
        forward = compiled(wrapped, "c")
        check_steps(torch, model, forward)
    launches.clear()
    loss(torch, forward, RANK).backward()
    assert len(set(launches)) == 3 and launches[0] < tcompile.stats()["launches"]["c"]


def pytorch_fsdp():
    for compile_all in (False, True):
        torch.compiler.reset()
        model, mesh = network(torch), init_device_mesh("cpu", (2,))
        for number, block in enumerate(model):
            model[number] = fully_shard(block if compile_all else compiled(block, "c"), mesh=mesh)
        fully_shard(model, mesh=mesh)
        check_steps(torch, model, compiled(model, "c") if compile_all else model)


def own_ddp():
    wrap = tcompile.nn.parallel.DistributedDataParallel
    model = network(tcompile, seed=10 * RANK)  # rank 0's values must reach rank 1
    model.register_buffer("count", tcompile.tensor(RANK))
    wrapped = wrap(model, bucket_cap_mb=1e-3)
    check_steps(tcompile, model, tcompile.compile(wrapped))
    assert model.count.item() == 0

    twin = copy.deepcopy(wrapped)
    with twin.no_sync():
        loss(tcompile, twin, RANK, 0).backward()
    tcompile.compile(lambda: loss(tcompile, twin, RANK, 1).backward())()
    assert_same(gradients(twin), expected([0, 1]))

    with pytest.raises(RuntimeError, match="different parameters"):
        wrap(tcompile.nn.Linear(2, 2 + RANK))


def own_ddp_with_unused_and_shared_parameters():
    def uneven(xp, model, rank, step=0):
        """Only rank 0 uses block 1, none uses block 2, and block 0 gets two backwards."""
        x = normal(xp, 4, WIDTH, seed=rank, grad=True)
        for _ in range(2):
            x = xp.utils.checkpoint.checkpoint(model[0], x, use_reentrant=True)
        return (model[1](x) if rank == 0 else x).sin().mean()

    for cap in (1e-3, 25):
        model = network(tcompile)
        model.forward = lambda model=model: uneven(tcompile, model, RANK)
        tcompile.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=cap)().backward()
        assert_same(gradients(model), expected([0], uneven))


def zero_bubble_pipeline():
    example = SimpleNamespace(**runpy.run_path(ROOT / "examples/zero_bubble.py"))
    stages, whole = example.make_stages(), example.make_stages()
    with counted() as rise:
        example.run_stage(compiled(stages[RANK]), example.make_batches())
    assert rise["numpy"] and not rise["fallbacks"]
    for tokens in example.make_batches():
        example.loss_of(whole[1](whole[0](tokens)), tokens).backward()
    assert_same(*([weight.grad for weight in x[RANK].parameters()] for x in (stages, whole)))


dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=RANK, world_size=2)
for scenario in (
    pytorch_ddp,
    pytorch_fsdp,
    own_ddp,
    own_ddp_with_unused_and_shared_parameters,
    zero_bubble_pipeline,
):
    scenario()
    print(f"{scenario.__name__}\n", end="", flush=True)  # one write: the ranks share a log
dist.destroy_process_group()
