"""Dynamo's `flex_attention` operator, as the plain attention that it stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.tensor import Tensor
from ..ops.flex import flex
from .nodes import Node, subgraph_kind

# The block size of the mask that PyTorch makes when it is given none.
_UNMASKED = 1 << 30
# Places in the flattened BlockMask. It ends with the two block sizes and `mask_mod`.
_PARTIAL, _FULL, _BY_KEY = slice(2, 4), slice(4, 6), slice(6, 8)


def drop_unmasked_tables(module: torch.fx.GraphModule) -> None:
    """Take the transposing of an unmasked FlexAttention's table out of the graph.

    With no mask, PyTorch makes a table of one block, and transposes it under `vmap`, which would be a
    fallback. That table is its own transpose.
    """
    for graph in [x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule)]:
        for node in [x for x in graph.nodes if subgraph_kind(x) == "flex_attention"]:
            mask = list(node.args[4])
            if not _is_unmasked(mask) or not isinstance(last := mask[_BY_KEY][1], Node):
                continue
            nodes, (counts, columns) = list(graph.nodes), mask[_PARTIAL]
            transposing = nodes[nodes.index(columns) + 1 : nodes.index(last) + 1]
            users = {user for each in transposing for user in each.users}
            if columns.target is torch.zeros and users <= {node, *transposing}:
                mask[_BY_KEY] = counts, columns
                node.update_arg(4, tuple(mask))
                for each in reversed(transposing):
                    graph.erase_node(each)
                graph.owning_module.recompile()


def _is_unmasked(mask: Sequence[Any]) -> bool:
    return (*mask[:2], *mask[-3:-1]) == (1, 1, _UNMASKED, _UNMASKED)


def flex_attention(
    call: Callable[[torch.fx.GraphModule, Sequence[Any]], Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: torch.fx.GraphModule,
    mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Dynamo's FlexAttention node, on our tensors.

    `call` runs a subgraph. Nothing tells whether the tables follow from `mask_mod`, so both count.
    """
    blocks = None
    if not _is_unmasked(mask):
        tables = [tuple(mask[at]) for at in (_PARTIAL, _FULL) if mask[at][0] is not None]
        blocks = tables, (mask[-3], mask[-2])
    result, lse, peaks = flex(
        query,
        key,
        value,
        lambda *given: call(score_mod, [*given, *score_buffers]),
        lambda *given: call(mask[-1], [*given, *mask_buffers]),
        blocks,
        scale,
        lse=True,
        max_scores=True,
    )
    assert lse is not None and peaks is not None
    if kernel_options.get("BACKEND") == "FLASH":
        return result, lse, peaks
    return result, lse / math.log(2), peaks / math.log(2)  # its caller expects logarithms to base 2
