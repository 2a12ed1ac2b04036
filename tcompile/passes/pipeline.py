"""The passes, in the order in which they run on each graph that is planned.

Two rewrites need the forward and the backward together, and so come earlier, from `aot/`: handing
attention to cuDNN, and moving a loss's gradients into the forward.
"""

from __future__ import annotations

from collections.abc import Callable

from ..ir.graph import Graph
from ..machine.options import CompileOptions
from .attention.rewrite import fuse_attention
from .convolution import convolve_directly
from .deterministic import order_scatters
from .epilogues import round_in_matmuls
from .library.matmul import call_cublas
from .losses.chunk import chunk_losses
from .merges import merge_long_sorts
from .prologue import fuse_prologues
from .scatters import compact_scatters
from .shortcuts import contract_products
from .simplify import simplify
from .sums import stage_sums

PASSES: list[Callable[[Graph, CompileOptions], Graph]] = [
    chunk_losses,
    fuse_attention,
    fuse_prologues,
    compact_scatters,
    order_scatters,
    merge_long_sorts,
    convolve_directly,  # late, so that no matmul of its making is taken for a loss's or attention's
    call_cublas,
    stage_sums,
    contract_products,
    simplify.apply,  # the scheduler takes only the forms that it leaves
    round_in_matmuls,  # it only marks values to be stored
]


def run_passes(graph: Graph, options: CompileOptions) -> Graph:
    for each in PASSES:
        graph = each(graph, options)
    return graph
