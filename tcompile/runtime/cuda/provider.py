"""What a library must offer in order to run a routine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ...ir.extern import Routine, Strided
from ...machine.settings import Settings
from .calls import Argument, At, NativeCall


class LibraryMissing(Exception):
    """The library is not installed, or does not load."""


class Refused(Exception):
    """The library does not take this problem, or is known to get it wrong."""


class LibraryError(RuntimeError):
    """A call of the library has failed."""


class Problem(NamedTuple):
    """One call, but for its addresses."""

    routine: Routine
    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]
    settings: Settings  # whose `matmul_tf32` is this routine's own switch
    alignment: int  # bytes, that all its addresses are multiples of. 16 stands for more too.

    def __str__(self) -> str:
        shapes = ", ".join(f"{x.dtype.short}{list(x.shape)}" for x in self.operands)
        return f"{self.routine.name}({shapes})"


class Planned(Protocol):
    """A library's plan for one `Problem`, ready to run at any addresses with its alignment."""

    workspace_bytes: int
    can_be_captured: bool  # in a CUDA graph of ours

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """Put the call on a stream. The addresses are the operands', and then the results'."""

    def calls(self, addresses: Sequence[At], workspace: Argument, stream: At) -> list[NativeCall]:
        """What `enqueue` does, as calls of C functions to pack ahead. Empty if it needs Python."""


class Provider(Protocol):
    """A library on one GPU. It is used with that GPU's context current, and its lock held."""

    name: str  # with its version

    def plan(self, problem: Problem) -> Planned:
        """Plan the problem, or raise `Refused`."""
