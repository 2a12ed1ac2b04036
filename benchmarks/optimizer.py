"""AdamW's step, with a new learning rate each time: `python -m benchmarks.optimizer`."""

import torch

import tcompile

from .timing import race

WIDTHS = {"overhead": 8, "bandwidth": 256}  # of a transformer with twelve layers


def _shapes(width):
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return 12 * (matrices + [shape[:1] for shape in matrices] + 4 * [(width,)])


def _stepper(xp, width, wrap=lambda step: step, **options):
    params = [xp.randn(shape, requires_grad=True) for shape in _shapes(width)]
    for parameter in params:
        parameter.grad = xp.randn_like(parameter)
    optimizer = xp.optim.AdamW(params, **options)
    scheduler = xp.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    update = wrap(lambda: optimizer.step())

    def step():
        update()
        scheduler.step()

    for _ in range(12):
        step()
    return step


def measure(name):
    """Seconds for one step of each contestant."""
    width = WIDTHS[name]
    return race(
        {
            "torch": _stepper(torch, width),
            "torch fused": _stepper(torch, width, fused=True),
            "tcompile": _stepper(tcompile, width),
            "inside compile": _stepper(tcompile, width, tcompile.compile),
        },
        rounds=3,
    )


if __name__ == "__main__":
    for name in WIDTHS:
        print(
            name,
            *(f"{who}: {seconds * 1e3:.2f} ms" for who, seconds in measure(name).items()),
            sep="  ",
        )
