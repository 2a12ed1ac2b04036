"""Letting go of outputs before backward, by keeping their gradient edges in their place.

A pipeline stage runs the forward of several micro-batches before the first gradient comes back.
It sends each output on to the next stage, and needs it again only as the root of backward. An edge
can be that root, and holds no values.

    python examples/early_release.py
"""

import tracemalloc

import tcompile as torch
from tcompile.autograd.graph import get_gradient_edge

MICRO_BATCHES, ROWS, WIDTH = 8, 256, 4096


def train_stage(stage, batches, keep):
    """`keep(output)` is all that stays of an output between its forward and its backward."""
    roots = [keep(stage(batch)) for batch in batches]
    for number, root in enumerate(roots):
        from_next_stage = torch.full((ROWS, WIDTH), 1 / (number + 1))
        torch.autograd.backward(root, from_next_stage)
        del from_next_stage


def measure(keep):
    """The peak of the memory that a step allocates, in bytes, and the weight's gradient."""
    torch.manual_seed(0)
    stage = torch.nn.Linear(16, WIDTH, bias=False)
    batches = [torch.randn(ROWS, 16) for _ in range(MICRO_BATCHES)]
    tracemalloc.start()  # NumPy, which holds eager tensors, reports its buffers to it
    train_stage(stage, batches, keep)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, stage.weight.grad


def main():
    with_tensors, expected = measure(lambda output: output)
    with_edges, gradient = measure(get_gradient_edge)
    print(f"{MICRO_BATCHES} outputs of {ROWS * WIDTH * 4 / 2**20:.0f} MiB each")
    print(f"peak, keeping the tensors: {with_tensors / 2**20:5.1f} MiB")
    print(f"peak, keeping their edges: {with_edges / 2**20:5.1f} MiB")
    print(f"the gradients are equal: {torch.equal(gradient, expected)}")


if __name__ == "__main__":
    main()
