"""`torch.profiler`. The ranges are ours, and the profiler that records them is PyTorch's."""

from typing import TYPE_CHECKING, Any

from .ops.missing import from_pytorch, lacking
from .ops.ranges import record_function

__all__ = ["record_function"]

_PYTORCHS = (
    "ProfilerAction",
    "ProfilerActivity",
    "profile",
    "schedule",
    "tensorboard_trace_handler",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _PYTORCHS:
            raise lacking(f"module {__name__!r}", name)
        return from_pytorch(__name__, name)
