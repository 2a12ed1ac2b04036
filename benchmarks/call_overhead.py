"""What a compiled call costs beside its kernels, in each tier.

    python -m benchmarks.call_overhead

Tensors are tiny, so the time is all guards, recording and bookkeeping.
"""

import itertools

import tcompile
from tcompile import nn

from .timing import race

BLOCKS = 25  # of six parameters each


def steps():
    x, rates = tcompile.ones(2, 4), (1e-3 + n * 1e-9 for n in itertools.count())
    blocks = [(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(BLOCKS)]
    model = nn.Sequential(*[nn.Sequential(*block) for block in blocks])
    optimizer = tcompile.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    one, forward = tcompile.compile(lambda x, k: x * k), tcompile.compile(model)

    def train(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    fixed, changing = tcompile.compile(train), tcompile.compile(train)

    def with_rate(step, rate):
        optimizer.param_groups[0]["lr"] = rate
        step(x)

    def forward_and_backward():
        forward(x).sum().backward()
        model.zero_grad()

    return {
        "one operator, guarded": lambda: one(x, 2.0),
        "one operator, a new float": lambda: one(x[:1], next(rates)),
        "150 parameters, forward": lambda: forward(x),
        "150 parameters, forward and backward": forward_and_backward,
        "a whole step, guarded": lambda: with_rate(fixed, 1e-3),
        "a whole step, a new learning rate": lambda: with_rate(changing, next(rates)),
        "a whole step, eager": lambda: with_rate(train, 1e-3),
    }


def main():
    all_steps = steps()
    for step in [*all_steps.values()] * 20:
        step()
    for name, seconds in race(all_steps).items():
        print(f"{name:40}{seconds * 1e6:10.1f} us")


if __name__ == "__main__":
    main()
