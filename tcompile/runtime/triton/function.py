"""A generated Triton kernel: its source, and how it is launched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .toolchain import Binary


@dataclass(frozen=True)
class TritonFunction:
    """A kernel. It takes the launch's buffers, its error words if it can fail, and the scalars.

    The launch's first scalar is the number of programs, and is not passed.
    """

    name: str
    source: str
    signature: tuple[tuple[str, str], ...]  # each argument's name and Triton type
    aligned: tuple[str, ...]  # the arguments that are promised to be multiples of 16
    warps: int = 4
    stages: int = 1
    has_atomics: bool = False
    alternatives: tuple[TritonFunction, ...] = ()  # launched alike, and needing ever less room
    # One that makes tensor descriptors needs memory for them, and is wrong without some promises.
    scratch_bytes: int = 0  # for each program
    needs_aligned: tuple[str, ...] = ()
    # Only a user's kernel has this: it comes built.
    binary: Binary | None = field(default=None, compare=False, repr=False)

    @property
    def can_fail(self) -> bool:
        return ("errors", "*i64") in self.signature

    def arguments(self, buffers: Sequence[Any], errors: Any, scalars: Sequence[Any]) -> list[Any]:
        return [*buffers, errors, *scalars] if self.can_fail else [*buffers, *scalars]

    def promised(self, arguments: Sequence[Any]) -> TritonFunction:
        """The same kernel, promised only the alignments that these arguments have. Triton checks
        none.

        Whatever needs other promises is left out, and the first alternative that remains leads.
        """
        aligned = tuple(
            name
            for (name, kind), value in zip(self.signature, arguments)
            if name != "errors" and kind != "fp64" and value % 16 == 0
        )
        if aligned == self.aligned:
            return self
        first, *rest = (x for x in (self, *self.alternatives) if set(x.needs_aligned) <= {*aligned})
        return replace(first, aligned=aligned, alternatives=tuple(rest))
