"""The process's running counters, and the logs that `TCOMPILE_LOGS` asks for."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

counts = dict.fromkeys(("graphs_compiled", "kernels_built", "graph_breaks", "fallbacks"), 0)
launches = dict.fromkeys(("triton", "c", "numpy"), 0)
TOPICS = ("graphs", "kernels", "guards", "recompiles", "breaks")


def stats() -> dict[str, Any]:
    """A copy of the counters: graphs, kernels, breaks, fallbacks, and launches by back end."""
    return {**counts, "launches": dict(launches)}


def is_logged(topic: str) -> bool:
    wanted = {name.strip() for name in os.environ.get("TCOMPILE_LOGS", "").lower().split(",")}
    unknown = wanted - {"", *TOPICS}
    if unknown:
        raise ValueError(f"TCOMPILE_LOGS has no topic {min(unknown)!r}; use {', '.join(TOPICS)}")
    return topic in wanted


def log(topic: str, message: Callable[[], str]) -> None:
    if is_logged(topic):
        print(f"[tcompile:{topic}] {message()}", file=sys.stderr)
