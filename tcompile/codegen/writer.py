"""Indented source text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Writer:
    """Collects the lines of a function's body, with blocks in C's braces or in Python's style."""

    def __init__(self, braces: bool) -> None:
        self._braces = braces
        self._lines: list[str] = []
        self._depth = 1

    def __call__(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self(f"{head} {{".lstrip() if self._braces else f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1
        if self._braces:
            self("}")

    def text(self) -> str:
        return "\n".join(self._lines)
