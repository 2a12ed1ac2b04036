"""Dynamo passes a float that may change as a tensor, and reads it with `item` where it is used."""

from __future__ import annotations

import torch

from .nodes import Node, hint, subgraph_kind

# For each kind of call of a subgraph, where the subgraph's own arguments begin.
_FIRST_ARGUMENT = {"autograd_function_apply": 2, "tag_activation_checkpoint": 1}


def is_float_argument(node: Node) -> bool:
    if node.target != "item" or node.args[0].op != "placeholder":
        return False
    number = node.meta.get("example_value")
    return isinstance(number, float | torch.SymFloat) and hint(number) is not None


def read_floats_outside(module: torch.fx.GraphModule) -> None:
    """Has a Function or a checkpoint take the float itself. Inside, `item` would be a break."""
    for call in list(module.graph.nodes):
        first = _FIRST_ARGUMENT.get(subgraph_kind(call) or "")
        if first is None:
            continue
        inner = module.get_submodule(call.args[0].target)
        read_floats_outside(inner)
        for place, given in enumerate(inner.graph.find_nodes(op="placeholder"), first):
            reads, outer = list(given.users), call.args[place]
            if not (reads and all(map(is_float_argument, reads)) and outer.op == "placeholder"):
                continue
            with module.graph.inserting_before(call):
                number = module.graph.call_method("item", (outer,))
            number.meta, given.meta = dict(reads[0].meta), dict(reads[0].meta)
            call.update_arg(place, number)
            for read in reads:
                read.replace_all_uses_with(given)
                inner.graph.erase_node(read)
            inner.recompile()
