"""`torch.profiler`. The ranges are ours, and the profiler that records them is PyTorch's."""

from typing import TYPE_CHECKING, Any

from .ops.missing import lacking
from .ops.ranges import record_function
from .runtime.alias import pytorch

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
        return getattr(pytorch("torch.profiler"), name)
