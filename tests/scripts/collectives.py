"""An ordinary PyTorch script: it spawns two processes, which print what each collective gave them.

python collectives.py MEETING_FILE
"""

import json
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def communicate(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    results = {"library": torch.__name__}

    def mine(dtype=torch.float32):
        return (torch.arange(4) + 10 * rank).to(dtype)

    x = mine(torch.bfloat16)
    dist.all_reduce(x[1:], dist.ReduceOp.MAX)
    results["all_reduce"] = x.tolist()

    x = mine()
    dist.all_reduce(x, group=dist.new_group([0, 1]), async_op=True).wait()
    results["later"] = x.tolist()
    results["future"] = dist.all_reduce(x, async_op=True).get_future().wait()[0].tolist()

    weight = torch.nn.Parameter(mine())
    dist.broadcast(weight.detach(), src=1)
    results["broadcast"] = weight.tolist()

    parts = [torch.empty(4, dtype=torch.long) for _ in range(2)]
    dist.all_gather(parts, mine(torch.long))
    results["all_gather"] = torch.stack(parts).tolist()

    x = torch.empty(4)
    dist.all_to_all_single(x, mine())
    results["all_to_all"] = x.tolist()

    exchange = [dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    results["exchange"] = x.tolist()

    objects = [mine(), None]
    dist.all_gather_object(objects, mine())
    results["objects"] = torch.cat(objects).tolist()

    @torch.compile(backend="eager")
    def normalised(x):
        total = x.sum()
        dist.all_reduce(total)
        return x * dist.get_world_size() / total

    results["compiled"] = [normalised(mine() + step).tolist() for step in range(3)]
    dist.barrier()
    print(json.dumps([rank, results]) + "\n", end="", flush=True)  # one write: stdout is shared
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(communicate, (sys.argv[1],), nprocs=2)
