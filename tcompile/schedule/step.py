"""A step of a plan before it is printed: what it computes, and the buffers that it touches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..ir.extern import Strided
from ..ir.graph import Node
from ..machine.options import CompileOptions
from .kernel import Kernel
from .tiled import Tiled


@dataclass(frozen=True)
class Bundle:
    """Small kernels that do not depend on each other, in one launch."""

    steps: Sequence[Step]


@dataclass(frozen=True)
class ExternCall:
    """An external node, and how each result lies in its buffer, from which element on."""

    node: Node
    results: Sequence[tuple[Strided, int]]


# A node is one that is a launch of its own: a matmul, a convolution or a sort.
Job = Kernel | Tiled | Node | ExternCall | Bundle


@dataclass(frozen=True)
class Step:
    """One launch of a plan before it is printed: a job, and the buffers to run it on.

    The job is a fused kernel, a kernel with matmuls, a single node, an external call or a bundle.
    Steps that do the same work, as in equal layers, may share one job.
    """

    job: Job
    buffers: Sequence[Node]  # that it is given, in the order of its arguments
    written: Sequence[Node]  # those of them that it stores to
    nodes: Sequence[Node]  # what it computes, for reports
    # New buffers, each with one that dies here. The step is right whether or not they are one.
    reuse: Mapping[Node, Node] = field(default_factory=dict)
    options: CompileOptions | None = None  # if not the plan's, as within a convolution

    def on(self, other: Mapping[Node, Node]) -> Step:
        """The same work, with some buffers in place of others."""
        return replace(
            self,
            buffers=[other.get(x, x) for x in self.buffers],
            written=[other.get(x, x) for x in self.written],
            reuse={other.get(new, new): other.get(old, old) for new, old in self.reuse.items()},
        )
