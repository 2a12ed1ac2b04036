"""Our CPU matmul against NumPy's OpenBLAS, in GFLOP/s and float32: `python -m benchmarks.matmul`."""

import itertools
import math
import os
from functools import partial

# Or its idle threads spin on through our turn.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")

import numpy as np

import tcompile

from .timing import race

# Batch, rows, inner size, columns.
SHAPES = {
    "square": (1, 1024, 1024, 1024),
    "a layer": (1, 512, 768, 3072),
    "odd": (1, 301, 1001, 503),
    "few rows": (1, 8, 2048, 2048),
    "few columns": (1, 4096, 1024, 16),
    "shallow": (1, 2048, 16, 2048),
    "deep": (1, 64, 16384, 64),
    "batched": (48, 128, 64, 128),
    "batched, small": (512, 24, 24, 24),
}


def operand(shape, transposed):
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    return np.ascontiguousarray(values.mT).mT if transposed else values


def main():
    orders = list(itertools.product((False, True), repeat=2))
    print(f"{'':16}", *(f"{'A' + 'ᵀ' * a + ' B' + 'ᵀ' * b:>17}" for a, b in orders))
    ratios = []
    for name, (batch, m, k, n) in SHAPES.items():
        cells = []
        for transposed in orders:
            a, b = map(operand, [(batch, m, k), (batch, k, n)], transposed)
            out = np.empty((batch, m, n), np.float32)
            compiled = tcompile.compile(lambda a, b: a @ b, dynamic=False)
            ours = partial(compiled, tcompile.from_numpy(a), tcompile.from_numpy(b))
            np.testing.assert_allclose(ours().numpy(), a @ b, atol=1e-4 * math.sqrt(k))
            times = race({"ours": ours, "OpenBLAS": partial(np.matmul, a, b, out=out)})
            ratios.append(times["OpenBLAS"] / times["ours"])
            cells.append(f"{2e-9 * batch * m * k * n / times['ours']:9.0f} ({ratios[-1]:.2f}x)")
        print(f"{name:16}", *cells)
    print(f"mean {math.prod(ratios) ** (1 / len(ratios)):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
