"""Small pieces of the Python that `export` writes."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...core.tensor import Tensor
from ...ir.layout import contiguous_strides
from ...ir.sym import same

Spell = Callable[[Any], str]  # gives Python for a size, or a tuple of sizes


def commas(names: Sequence[str]) -> str:
    """A tuple's items."""
    return f"({names[0]},)" if len(names) == 1 else ", ".join(names) or "()"


def indented(lines: Iterable[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def is_row_major(fake: Tensor | None) -> bool:
    """None stands for a flat buffer."""
    if fake is None:
        return True
    shape, strides = fake._meta.shape, fake._meta.strides
    return all(
        same(n, 1) or same(a, b) for n, a, b in zip(shape, strides, contiguous_strides(shape))
    )


def laid_out(name: str, fake: Tensor | None, spell: Spell) -> str:
    """The tensor, or a copy of it, with the strides that kernels take it to have."""
    if fake is None or is_row_major(fake):
        return f"{name}.contiguous()"
    return f"_laid_out({name}, {spell(fake._meta.strides)})"


class Namer:
    """Gives the variables of one function names like those that are wanted."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)

    def __call__(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).lstrip("_0123456789").rstrip("_") or "value"
        stem = re.sub(r"_(\d+)$", r"\1", stem)  # which is how kernels' names end
        tried = (f"{stem}{n}" for n in itertools.chain([""], itertools.count(2)))
        self.taken.add(name := next(x for x in tried if x not in self.taken))
        return name
