"""How the time of a first step grows with the number of operators. Run with an empty cache:

TCOMPILE_CACHE_DIR=$(mktemp -d) python -m benchmarks.growth
"""

import time

import tcompile
import tcompile.nn.functional as F


def equal_layers(x, weights):
    for weight in weights:
        x = x + F.gelu(F.linear(F.layer_norm(x, (16,)), weight))
    return x.sum()


def one_long_chain(x, weights):
    for number in range(2 * len(weights)):
        x = (x * (1 + number % 7 / 8)).tanh() + x
    return x.sum()


def first_step(model, depth: int) -> tuple[float, int]:
    x, *weights = (tcompile.randn(16, 16).mul(0.1).requires_grad_() for _ in range(depth + 1))
    built, start = tcompile.stats()["kernels_built"], time.perf_counter()
    tcompile.compile(model, fullgraph=True)(x, weights).backward()
    return time.perf_counter() - start, tcompile.stats()["kernels_built"] - built


def main() -> None:
    for model in (equal_layers, one_long_chain):
        first_step(model, 3)  # builds the thread pool and the matmul, which are built only once
        last = None
        for depth in (10, 100, 1000):
            seconds, built = first_step(model, depth)
            growth = "" if last is None else f"  {seconds / last:.1f}x the last"
            print(
                f"{model.__name__:15} depth {depth:5} {seconds:7.2f} s  {built:3} kernels built{growth}"
            )
            last = seconds


if __name__ == "__main__":
    main()
