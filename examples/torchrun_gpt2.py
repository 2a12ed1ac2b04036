"""Train a small Hugging Face GPT-2 in several processes, with tcompile as PyTorch's compiler.

    pip install '.[torch]' transformers
    torchrun --nproc-per-node 2 examples/torchrun_gpt2.py [--fsdp] [--steps 30]

It needs no download: the model starts at random, and learns to count in steps. Each process takes
a GPU if there are any, and else the CPU. Only the `backend` argument is tcompile's.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

TOKENS, LENGTH = 64, 16


def batch(size: int, device: torch.device) -> torch.Tensor:
    """Rows such as 5, 8, 11, 14, ..."""
    start, step = torch.randint(TOKENS, (size, 1)), torch.randint(1, 4, (size, 1))
    return ((start + step * torch.arange(LENGTH)) % TOKENS).to(device)


def parallel(model: GPT2LMHeadModel, device: torch.device, fsdp: bool) -> torch.nn.Module:
    if not fsdp:
        # Dynamo splits the graph at DDP's buckets, so each is reduced while the backward goes on.
        return torch.compile(DistributedDataParallel(model), backend="tcompile")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.transformer.h:
        block.compile(backend="tcompile")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--fsdp", action="store_true", help="shard the parameters too")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=TOKENS, n_positions=LENGTH, n_embd=64, n_layer=2, n_head=4,
        bos_token_id=0, eos_token_id=0, use_cache=False,
    )  # fmt: skip
    model = parallel(GPT2LMHeadModel(config).to(device), device, options.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    torch.manual_seed(1 + dist.get_rank())  # each process has its own data and dropout
    for step in range(1, options.steps + 1):
        ids = batch(16, device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, options.steps) or step % 10 == 0:
            total = loss.detach().clone()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step:3}   loss {total.item() / dist.get_world_size():.4f}")
    del model  # DDP can deadlock with gloo's threads if it is the last to hold the group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
