"""An ordinary PyTorch script, for one process or for torchrun. It prints its results as JSON.

python train.py CHECKPOINT [--compile]
"""

import json
import os
import sys

import numpy as np
import torch
import torch._inductor.config as inductor
import torch.distributed as dist
from network import TOKENS, Llama
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.distributed import DistributedSampler


class Counting(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, start):
        import torch  # in a worker

        return (start + torch.arange(9) * (1 + start % 2)) % TOKENS


def main():
    assert torch.__version__ >= "2.4" and torch.__version__ >= (2, 4)
    if hasattr(inductor, "coordinate_descent_tuning"):
        inductor.coordinate_descent_tuning = True
    model, numbers = Llama(), np.random.default_rng(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.from_numpy(numbers.normal(0, 0.2, weight.shape)))
    forward = torch.compile(model, fullgraph=True) if "--compile" in sys.argv else model
    sampler = None
    if "RANK" in os.environ:
        init_process_group("gloo")
        forward = DistributedDataParallel(forward)
        sampler = DistributedSampler(Counting(), shuffle=False)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for tokens in DataLoader(Counting(), batch_size=2, sampler=sampler, num_workers=1):
        loss = forward(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if dist.is_initialized():
            dist.all_reduce(loss, op=dist.ReduceOp.SUM)
        losses.append(loss.item())
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "version": torch.__version__}, sys.argv[1])
        has_pytorch = "torch._C" in sys.modules
        print(json.dumps({"library": torch.__name__, "has_pytorch": has_pytorch, "losses": losses}))
    if dist.is_initialized():
        destroy_process_group()


if __name__ == "__main__":
    main()
