"""AdamW's step, with a new learning rate each time: `python -m benchmarks.optimizer`.

With `--gpu-host` it times what clipping, the step and `zero_grad` cost the host for parameters on a
GPU, against a driver that does nothing.
"""

import sys
import time

import tcompile

from .null_driver import null_gpu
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
    import torch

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


def measure_host(calls, layers):
    """The number of parameters, and each part's least seconds, launches and uploads in a step."""
    shapes = _shapes(768)[:12] * layers
    params = [tcompile.empty(shape, device="cuda", requires_grad=True) for shape in shapes]
    optimizer = tcompile.optim.AdamW(params)
    parts = {
        "clip_grad_norm_": lambda: tcompile.nn.utils.clip_grad_norm_(params, 1.0),
        "step": optimizer.step,
        "zero_grad": optimizer.zero_grad,
    }
    found = {name: [] for name in parts}
    for _ in range(40):
        optimizer.param_groups[0]["lr"] *= 0.999
        for parameter in params:
            parameter.grad = tcompile.empty_like(parameter)
        for name, part in parts.items():
            before = calls("cuLaunchKernel"), calls("cuMemcpyHtoDAsync_v2")
            start = time.perf_counter()
            part()
            seconds = time.perf_counter() - start
            after = calls("cuLaunchKernel"), calls("cuMemcpyHtoDAsync_v2")
            found[name].append((seconds, after[0] - before[0], after[1] - before[1]))
    return len(params), {name: min(each) for name, each in found.items()}


def main():
    if "--gpu-host" not in sys.argv:
        for name in WIDTHS:
            times = (f"{who}: {seconds * 1e3:.2f} ms" for who, seconds in measure(name).items())
            print(name, *times, sep="  ")
        return
    with null_gpu() as calls:
        for layers in (1, 12, 84):
            count, parts = measure_host(calls, layers)
            for name, (seconds, launches, uploads) in parts.items():
                print(
                    f"{count:5} parameters  {name:16}{seconds * 1e6:8.0f} us"
                    f"{launches:5} launches{uploads:3} uploads"
                )


if __name__ == "__main__":
    main()
