"""The user's lines, which errors and reports name."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import primitives as P
from .graph import Graph, Origin

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def user_line() -> Origin:
    """The innermost line being run that is not tcompile's."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def check_lines(graph: Graph) -> list[Origin | None]:
    """The user's line for each node that can fail, as on a bad index."""
    return [node.origin for node in graph.nodes() if node.op in P.FALLIBLE]
