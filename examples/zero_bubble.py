"""A zero-bubble pipeline: a transformer in two stages, each in a process of its own.

    pip install '.[torch]'
    python examples/zero_bubble.py

A stage's work on a micro-batch is F, the forward; B, the input's gradient, for which the stage before
it waits; and W, the weights' gradients, for which nothing waits. `split_backward` parts B from W, so
each stage sends B at once, and does W where it would have been idle. The processes talk over the
loopback interface. Each ends by checking its gradients against the whole model's in eager PyTorch.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge

from tcompile.autograd import split_backward

STAGES, MICRO_BATCHES = 2, 6
ROWS, LENGTH, WIDTH, VOCABULARY = 2, 32, 32, 50


def make_stages():
    def block():
        return nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0, batch_first=True)

    torch.manual_seed(0)
    first = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), block())
    return first, nn.Sequential(block(), nn.Linear(WIDTH, VOCABULARY))


def make_batches():
    torch.manual_seed(1)
    return torch.randint(VOCABULARY, (MICRO_BATCHES, ROWS, LENGTH))


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten()) / MICRO_BATCHES


def schedule(rank):
    """Early stages run their forwards ahead, and late ones let their Ws lag. If F, B and W take
    equally long, no stage is idle between its first step and its last."""
    ahead, lag = 2 * (STAGES - 1 - rank), 2 * rank
    for turn in range(-ahead, MICRO_BATCHES + lag):
        for step, number in (("F", turn + ahead), ("B", turn), ("W", turn - lag)):
            if 0 <= number < MICRO_BATCHES:
                yield step, number


def received(source):
    tensor = torch.empty(ROWS, LENGTH, WIDTH)
    dist.recv(tensor, source)
    return tensor


def run_stage(stage, batches):
    """One training step of this process's stage, which fills its weights' `.grad`."""
    rank, weights = dist.get_rank(), list(stage.parameters())
    is_first, is_last = rank == 0, rank == STAGES - 1
    forwards, finishes, sends = {}, {}, []
    for step, number in schedule(rank):
        if step == "F":
            x = batches[number] if is_first else received(rank - 1).requires_grad_()
            y = stage(x)
            if is_last:
                y = loss_of(y, batches[number])
            else:
                sends.append(dist.isend(y.detach().contiguous(), rank + 1))
            forwards[number] = get_gradient_edge(y), [] if is_first else [x]  # y itself may go
        elif step == "B":
            edge, inputs = forwards.pop(number)
            grad = None if is_last else received(rank + 1)
            input_grads, finishes[number] = split_backward(edge, grad, inputs, weights)
            sends += [dist.isend(each.contiguous(), rank - 1) for each in input_grads]
        else:
            for weight, grad in zip(weights, finishes.pop(number)()):
                weight.grad = grad if weight.grad is None else weight.grad + grad
    for send in sends:
        send.wait()


def difference_from_one_process(stage, rank):
    """The largest, relative to each gradient's largest entry."""
    stages = make_stages()
    for tokens in make_batches():
        loss_of(nn.Sequential(*stages)(tokens), tokens).backward()
    pairs = zip(stage.parameters(), stages[rank].parameters(), strict=True)
    return max(((a.grad - b.grad).abs().max() / b.grad.abs().max()).item() for a, b in pairs)


def process(rank, meeting_file):
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=STAGES)
    stage = torch.compile(make_stages()[rank], backend="tcompile")
    run_stage(stage, make_batches())
    order = " ".join(f"{step}{number}" for step, number in schedule(rank))
    difference = difference_from_one_process(stage, rank)
    said = f"stage {rank}: {order}\n  its gradients are one process's, within {difference:.1e}\n"
    print(said, end="")  # in one write, or the stages' lines could run together
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(process, (os.path.join(folder, "meeting"),), STAGES)
