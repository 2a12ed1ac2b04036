"""The driver for rewrite rules."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .graph import VERIFY, Builder, Graph, Node
from .primitives import Kind, Primitive
from .verify import verify_rewrite

if TYPE_CHECKING:
    from ..machine.options import CompileOptions

Rule = Callable[["Rewriter", Node], Node | None]


class Rules:
    """A pass: rules by the primitive, or kind of primitive, that they match. None is no match."""

    def __init__(self) -> None:
        self.table: dict[Primitive | Kind, list[Rule]] = defaultdict(list)

    def rule(self, *matches: Primitive | Kind) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            for match in matches:
                self.table[match].append(rule)
            return rule

        return add

    def apply(self, graph: Graph, options: CompileOptions) -> Graph:
        """Rebuild the graph from its inputs on, applying rules until none matches."""
        build, nodes = Rewriter(self, options), graph.nodes()
        uses = Counter([x for node in nodes for x in set(node.inputs)] + graph.results())
        new = {node: node for node in graph.inputs}
        build.written = {graph.inputs[position] for position in graph.writes}
        for node in nodes:
            new[node] = build.copy(node, [new[x] for x in node.inputs])
            build.uses[new[node]] += uses[node]
        return graph.rebuilt(new.__getitem__)


class Rewriter(Builder):
    """A builder whose every node has been through the rules."""

    def __init__(self, rules: Rules, options: CompileOptions) -> None:
        super().__init__()
        self.options = options
        self.uses: Counter[Node] = Counter()  # in the graph being rewritten
        self.written: set[Node] = set()  # its inputs that get new values
        self.replaced: dict[Node, Node] = {}  # what a rule made each of its results from
        self.depths: Counter[Node] = Counter()  # for a rule that limits how deep something nests
        self.starts: dict[Node, list[int]] = {}  # of each cat's pieces, once they are asked for
        self._table = rules.table
        self._settled: dict[Node, Node] = {}

    def __call__(self, op: Primitive, inputs: Sequence[Node], *params: Any) -> Node:
        node = super().__call__(op, inputs, *params)
        if node not in self._settled:
            self._settled[node] = node
            for rule in (*self._table.get(node.op, ()), *self._table.get(node.op.kind, ())):
                better = rule(self, node)
                if better is not None:
                    if VERIFY:
                        verify_rewrite(rule.__name__, node, better)
                    self._settled[node] = better
                    self.replaced[better] = node
                    break
        return self._settled[node]
