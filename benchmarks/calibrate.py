"""Refits the cost model's figures for this machine's GPU: python -m benchmarks.calibrate

Each figure comes from one compiled function that is bound by it. The chip's entry in
`tcompile/machine/chips.json` is replaced, or a copy of that file is written to --out.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import tcompile
from tcompile.ir import primitives as P
from tcompile.machine.chips import CHIPS, DATA, nearest_target
from tcompile.machine.costs import Costs
from tcompile.runtime.devices import gpu_of

CHAIN = 128  # steps


class Sizes(NamedTuple):
    elements: int = 1 << 28  # far more than the caches hold
    row: int = 1 << 14  # elements that the caches do hold
    side: int = 8192  # of a matmul
    calls: int = 10  # for each timing. The GPU works on one while the host sends the next.


def seconds_of(function: Callable[..., Any], *args: Any, calls: int, **options: Any) -> float:
    """The least of three timings, for one call."""
    gpu, compiled = gpu_of(args[0].device), tcompile.compile(function, **options)

    def work() -> None:
        for _ in range(calls):
            compiled(*args)

    work()
    return min(gpu.milliseconds(work) for _ in range(3)) / 1e3 / calls


def polynomial(x: tcompile.Tensor) -> tcompile.Tensor:
    y = x
    for number in range(CHAIN):
        y = y * x + (number + 1)
    return y


def dependent_launches(x: tcompile.Tensor) -> tcompile.Tensor:
    for _ in range(CHAIN):
        x = x.cumsum(0)
    return x


def measured_rates(sizes: Sizes) -> dict[str, float]:
    """Bytes, instructions, FLOPs or launches in a second."""

    def rate(amount: float, function: Callable[..., Any], *args: Any, **options: Any) -> float:
        return amount / seconds_of(function, *args, calls=sizes.calls, **options)

    def matmul(dtype: Any, side: int, **options: Any) -> float:
        a, b = (tcompile.randn(side, side, device="cuda").to(dtype) for _ in range(2))
        return rate(2 * side**3, lambda a, b: a @ b, a, b, **options)

    large, row = (tcompile.rand(n, device="cuda") for n in (sizes.elements, sizes.row))
    column = large[: 4 * sizes.elements // sizes.row, None]
    instructions = CHAIN * (P.Mul.cost + P.Add.cost) * sizes.elements
    rates = {
        "memory": rate(8 * sizes.elements, lambda x: x * 2, large),
        "cache": rate(16 * sizes.elements, lambda a, b: a.maximum(b).sum(1), column, row),
        "instructions": rate(instructions, polynomial, large),
        "launches": rate(CHAIN, dependent_launches, row[:8] * 0, mode="reduce-overhead"),
        "library": matmul(tcompile.bfloat16, sizes.side),
        # Symbolic sizes are not padded.
        "unaligned": matmul(tcompile.bfloat16, sizes.side + 1, dynamic=True),
        "float32": matmul(tcompile.float32, sizes.side // 2),
        "float64": matmul(tcompile.float64, sizes.side // 2),
    }
    before, tcompile.config.libraries = tcompile.config.libraries, False
    try:
        return rates | {"generated": matmul(tcompile.bfloat16, sizes.side)}
    finally:
        tcompile.config.libraries = before


def fitted(costs: Costs, rates: dict[str, float]) -> Costs:
    """The data sheet's rate for half matmuls stays, as the unit of the efficiencies."""
    peak = costs.half_matmul_flops_per_second
    efficiency = rates["library"] / peak
    return replace(
        costs,
        bytes_per_second=rates["memory"],
        cached_bytes_per_second=max(rates["cache"], rates["memory"]),
        instructions_per_second=rates["instructions"],
        flops_per_second=rates["float32"] / efficiency,
        double_matmul_flops_per_second=rates["float64"] / efficiency,
        library_efficiency=efficiency,
        generated_efficiency=rates["generated"] / peak,
        unaligned_efficiency=rates["unaligned"] / peak,
        launch_seconds=1 / rates["launches"],
    )


def calibrate(out: Path, sizes: Sizes) -> str | None:
    """What prevents it, if anything."""
    gpu = gpu_of(tcompile.device("cuda", 0))
    if gpu.libraries.provider("cublas") is None:
        return f"the figures are relative to cuBLAS's, but {gpu.libraries.missing['cublas']}"
    target, entries = nearest_target(gpu.chip.architecture), json.loads(DATA.read_text())
    before = asdict(CHIPS[target].costs)
    after = asdict(fitted(CHIPS[target].costs, measured_rates(sizes)))
    for name in before:
        print(f"{name:32}{before[name]:10.3g} ->{after[name]:10.3g}")
    entries[target] |= {
        "source": f"measured on {gpu.name}, {date.today()}",
        "costs": {name: float(f"{value:.3g}") for name, value in after.items()},
    }
    out.write_text(json.dumps(entries, indent=2) + "\n")
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DATA)
    try:
        sys.exit(calibrate(parser.parse_args().out, Sizes()))
    except tcompile.cuda.CudaError as error:
        sys.exit(str(error))
