"""Why a call is not one graph, or why its Python has to run every time."""

from __future__ import annotations

import linecache
import sys
import warnings
from typing import NamedTuple

from ..ir.lines import PACKAGE


class Obstacle(NamedTuple):
    """The reason for a graph break, or for running the Python again, and the user's line."""

    reason: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


class Unguardable(Exception):
    """The call reaches something that a snapshot cannot vouch for."""


class CaptureError(RuntimeError):
    """With `fullgraph=True`, the call cannot be one graph, or its Python could never be skipped."""


def refusal(function: str, obstacle: Obstacle) -> CaptureError:
    text = linecache.getline(obstacle.file, obstacle.line).strip()
    return CaptureError(
        f"{function} cannot be one graph (fullgraph=True)\n"
        f"  {obstacle.file}:{obstacle.line}    {text}\n"
        f"The reason: {obstacle.reason}.\n"
        "Move that out of the compiled function, or drop fullgraph=True."
    )


def warn(message: str) -> None:
    """Gives a warning at the user's line."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
