"""Whether a GPU may multiply float32 matrices in TF32, which keeps 10 bits of each operand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class matmul:
    """The process's setting. It is one of the modes, so graphs are compiled for each value."""

    precision = "highest"


_of_graph: ContextVar[str | None] = ContextVar("precision of the graph", default=None)


def input_precision() -> str:
    """For `tl.dot` on float32 operands, in the graph being compiled: "ieee" or "tf32"."""
    return "ieee" if (_of_graph.get() or matmul.precision) == "highest" else "tf32"


@contextmanager
def compiling_for(precision: str | None) -> Iterator[None]:
    """A backward is compiled late, and has the precision of its forward."""
    token = _of_graph.set(precision)
    try:
        yield
    finally:
        _of_graph.reset(token)
