"""Timing on a noisy machine: contestants take turns within one run, and the best time counts."""

import time
from collections.abc import Callable


def race(
    steps: dict[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.05
) -> dict[str, float]:
    """The least time of each step, in seconds. Each turn lasts `seconds`, and at least three calls."""
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(0.03)  # the last contestant's threads stop spinning
            step()
            calls, deadline = 0, time.perf_counter() + seconds
            while calls < 3 or time.perf_counter() < deadline:
                start = time.perf_counter()
                step()
                best[name] = min(best[name], time.perf_counter() - start)
                calls += 1
    return best
