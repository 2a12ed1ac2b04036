"""The cost of an eager operator and of an autograd node, beside PyTorch's in the same run.

    python -m benchmarks.eager_overhead

Tensors have one element, so the time is all dispatch. A step is a chain of 1000 multiplications.
"""

import torch

import tcompile

from .timing import race

LENGTH = 1000


def steps(xp):
    plain, trained = xp.ones(1), xp.ones(1, requires_grad=True)

    def chain(x):
        for _ in range(LENGTH):
            x = x * plain
        return x

    return {
        "an operator": lambda: chain(plain),
        "an operator, recorded": lambda: chain(trained),
        "a node, forward and backward": lambda: xp.autograd.grad(chain(trained), trained, plain),
    }


def main():
    ours, theirs = steps(tcompile), steps(torch)
    print(f"{'microseconds for':30}{'tcompile':>10}{'PyTorch':>10}{'ratio':>8}")
    for name in ours:
        best = race({"ours": ours[name], "theirs": theirs[name]}, rounds=25, seconds=0.02)
        a, b = (best[side] * 1e6 / LENGTH for side in ("ours", "theirs"))
        print(f"{name:30}{a:10.2f}{b:10.2f}{a / b:8.2f}")


if __name__ == "__main__":
    main()
