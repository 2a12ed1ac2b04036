"""Hands matmuls to cuBLAS, but for those where the cost model says that fusing an epilogue pays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, bfloat16, float16, float32
from ...ir.extern import Strided, call
from ...ir.graph import (
    Builder,
    Graph,
    Node,
    Note,
    fixed_number,
    operand_bytes,
    size_hint,
    strided,
    users_of,
)
from ...ir.layout import Shape, with_size
from ...ir.primitives import Kind
from ...ir.routines import MatrixProduct, is_aligned, leading_dimension
from ...ir.sym import hint, same, same_shape
from ...machine.costs import Work
from ...machine.options import CompileOptions
from ..epilogues import epilogue_of
from ..primitives import Realize, before_widening, half_operands
from ..split import tiling_of

PADDED_TO = 64  # elements


class _Call(NamedTuple):
    """A matmul, and the work around it that the library takes on.

    `end` is `alpha * matmul + beta * addend`, but for its shape and its rounding.
    """

    end: Node
    matmul: Node
    addend: Node | None = None
    alpha: float = 1.0
    beta: float = 1.0


def call_cublas(graph: Graph, options: CompileOptions) -> Graph:
    """Replace matmuls by calls of cuBLAS. Where a generated kernel is cheaper, a note says why."""
    if not options.libraries.cublas:
        return graph
    nodes = graph.nodes()
    matmuls = [node for node in nodes if _is_matrix_product(node)]
    if not matmuls:
        return graph
    chooser, notes = _Chooser(graph, nodes, options), list(graph.notes)
    calls: dict[Node, _Call] = {}  # by their ends
    for matmul in matmuls:
        found = chooser.with_addend(matmul) or chooser.widened(matmul) or _Call(matmul, matmul)
        if reason := chooser.reason_to_generate(matmul, found.end):
            notes.append(Note("cublas", reason, matmul.origin))
        else:
            calls[found.end] = found

    build = Builder()
    new = {node: node for node in graph.inputs}
    for node in nodes:
        if node.op is Realize and node.tag and new[node.inputs[0]].viewed().op is P.Result:
            new[node] = new[node.inputs[0]]  # it is in memory already
        elif node in calls:
            new[node] = build(P.Reshape, [_product(build, calls[node], new, options)], node.shape)
        else:
            new[node] = build.copy(node, [new[x] for x in node.inputs])
    return replace(graph.rebuilt(new.__getitem__), notes=notes)


def _is_matrix_product(node: Node) -> bool:
    """Whether it is a matmul with no side of 1.

    With such a side it is bound by memory, and a reduction that fuses does better.
    """
    if node.op is not P.Matmul or node.dtype.kind != FLOAT or same(node.numel, 0):
        return False
    return not any(isinstance(size, int) and size <= 1 for size in _sides(node))


def _sides(matmul: Node) -> Shape:
    """Its rows, its inner size and its columns."""
    return *matmul.inputs[0].shape[-2:], matmul.shape[-1]


def _is_bias(addend: Node, matmul: Node) -> bool:
    """Whether it has one value for each column, and the product is one matrix."""
    is_row = same_shape((addend.numel, *addend.shape[-1:]), matmul.shape[-1:] * 2)
    return is_row and same(math.prod(matmul.shape[:-2]), 1)


def _operands(build: Builder, matmul: Node) -> list[Node]:
    """The matmul's operands as cuBLAS takes them, with one dimension for the batch, or none.

    If both were cast from half values, it gives those.
    """
    given = half_operands(build, matmul, (float16, bfloat16)) or matmul.inputs
    count = math.prod(given[0].shape[:-2])
    batch = () if same(count, 1) else (count,)
    return [build(P.Reshape, [x], (*batch, *x.shape[-2:])) for x in given]


def _without_factor(node: Node) -> tuple[Node, float]:
    """`x` and a number, whose product the node is. Half products are rounded, so they stay."""
    if node.op is not P.Mul:
        return node, 1.0
    for x, factor in (node.inputs, node.inputs[::-1]):
        number = None if factor.shape else fixed_number(factor)
        if number is not None and 1e-30 < abs(number) < 1e30 and not x.dtype.is_half:
            return x, float(number)
    return node, 1.0


def _unexpanded(node: Node) -> Node:
    return node.inputs[0] if node.op is P.Expand else node


class _Chooser:
    """Decides what work around a matmul cuBLAS takes on, and whether it gets the matmul at all."""

    def __init__(self, graph: Graph, nodes: list[Node], options: CompileOptions) -> None:
        self._users, self._results = users_of(nodes), set(graph.results())
        self._outputs, self._options = set(graph.outputs), options

    def with_addend(self, matmul: Node) -> _Call | None:
        """The call that also adds a bias or a matrix to the product, or None if that does not pay.

        A sum that would go to memory anyway saves a launch, and one that is rounded to a half type
        keeps a float32 product out of memory. Others fuse into what comes next.
        """
        (product, user), alpha = self._reshaped(matmul), 1.0
        if user is not None and _without_factor(user)[0] is product:
            alpha = _without_factor(user)[1]
            product, user = self._reshaped(user)
        if user is None or user.op is not P.Add or not same_shape(user.shape, product.shape):
            return None
        addend, beta = _without_factor(user.inputs[user.inputs[0] is product])
        addend = _unexpanded(addend)
        if addend is product:
            return None
        end, narrow = self._only_user(user), _operands(Builder(), matmul)[0].dtype
        if end is not None and end.op is P.Cast and end.dtype is narrow is not matmul.dtype:
            is_half = before_widening(Builder(), addend).dtype is narrow
            fits = is_half and (product is matmul or same(product.shape[-1], matmul.shape[-1]))
            return _Call(end, matmul, addend, alpha, beta) if fits else None
        is_bias = _is_bias(addend, matmul) and same(product.shape[-1], matmul.shape[-1])
        # Waiting for a later matrix would keep the operands in memory meanwhile.
        is_matrix = addend.viewed().age < matmul.age and same(addend.numel, product.numel)
        fits = (is_bias and beta == 1) or (is_matrix and self._is_in_memory(addend))
        if fits and addend.dtype is user.dtype and self._is_stored(user):
            return _Call(user, matmul, addend, alpha, beta)
        return None

    def widened(self, matmul: Node) -> _Call | None:
        """The call that gives a bfloat16 product as float32, unrounded, if it is only returned so.

        A weight's gradient under autocast is such a product. A float16 one must overflow where
        eager's does.
        """
        _, cast = self._reshaped(matmul)
        if matmul.dtype is not bfloat16 or cast is None or cast.op is not P.Cast:
            return None
        a, b = _operands(Builder(), matmul)
        rows, _, columns = _padded_sides(a, b, self._options)
        fits = cast.dtype is float32 and same_shape((rows, columns), matmul.shape[-2:])
        return _Call(cast, matmul) if fits and self._is_only_returned(cast) else None

    def _reshaped(self, node: Node) -> tuple[Node, Node | None]:
        """The last of the reshapes that alone use the node, and its own only user."""
        while (user := self._only_user(node)) is not None and user.op is P.Reshape:
            node = user
        return node, user

    def _is_only_returned(self, node: Node) -> bool:
        if node in self._results:
            return node in self._outputs and not self._users[node]
        user = self._only_user(node)
        return user is not None and user.op is P.Reshape and self._is_only_returned(user)

    def _only_user(self, node: Node) -> Node | None:
        users = self._users[node]
        return users[0] if len(users) == 1 and node not in self._results else None

    def _is_in_memory(self, node: Node) -> bool:
        base = node.inputs[0] if node.op is P.Reshape else node
        return base.op in (P.Input, P.Matmul, P.Result, Realize)

    def _is_stored(self, node: Node) -> bool:
        views = [user for user in self._users[node] if user.op.kind is Kind.VIEW]
        if node in self._results or any(map(self._is_stored, views)):
            return True
        return any(user.op in (P.Matmul, P.Extern, Realize) for user in self._users[node])

    def _has_epilogue(self, node: Node) -> bool:
        """Whether pointwise work follows that would else need a kernel to itself."""
        return any(x.op.kind is Kind.POINTWISE for x in epilogue_of(node, self._users) or ())

    def reason_to_generate(self, matmul: Node, end: Node) -> str | None:
        """Why a generated kernel should compute this matmul, or None if the library should.

        `end` is the last node that the library would compute.
        """
        options, costs = self._options, self._options.costs
        if matmul.dtype not in options.traits.matmul_dtypes:
            return None
        narrow = _operands(Builder(), matmul)
        copied = sum(2 * size_hint(x) for x in narrow if strided(x) is None)
        copied -= sum(2 * size_hint(x) for x in matmul.inputs if strided(x) is None)
        saved = costs.launch_seconds + costs.traffic(copied) if copied > 0 else 0.0
        reason = "its batch has no single stride"
        if self._has_epilogue(end):
            passes = 1 if self._is_stored(end) else 2
            saved += costs.launch_seconds + costs.traffic(passes * size_hint(end))
            reason = "fusing its epilogue pays"
        if not saved:
            return None

        flops = 2 * hint(matmul.numel * matmul.inputs[0].shape[-1])
        tf32 = options.settings.matmul_tf32
        work = Work(operand_bytes(matmul), size_hint(end), flops, narrow[0].dtype)
        tiling = replace(tiling_of(matmul, options), is_crowded=True)
        if tiling.best_pieces() > 1:  # its epilogue would be a second launch as well
            return None
        tiled = work._replace(flops=int(flops * tiling.waste()), multiplies=tiling.dtype)
        generated, _ = costs.launch(tiled, tf32=tf32, in_library=False)
        library, _ = costs.launch(work, tf32=tf32, in_library=True)
        return reason if generated < library + saved else None


def _product(
    build: Builder, found: _Call, new: Mapping[Node, Node], options: CompileOptions
) -> Node:
    """Build the cuBLAS call for `found`: pad its operands where that pays, and trim its result."""
    end, matmul, addend, alpha, beta = found
    a, b = _operands(build, build.copy(matmul, [new[x] for x in matmul.inputs]))
    shape = (*a.shape[:-1], b.shape[-1])
    rows, depth, columns = _padded_sides(a, b, options)
    padded = (*shape[:-2], rows, columns)
    operands = [_padded(build, a, (rows, depth)), _padded(build, b, (depth, columns))]
    routine = MatrixProduct()
    if addend is not None:
        addend = new[addend]
        if end.op is P.Cast:
            addend = _unexpanded(before_widening(build, addend))
        if beta == 1 and _is_bias(addend, matmul):
            routine, row = MatrixProduct("bias", alpha), build(P.Reshape, [addend], (1, shape[-1]))
            operands.append(build(P.Reshape, [_padded(build, row, (1, columns))], (columns,)))
        else:
            routine = MatrixProduct("matrix", alpha, beta)
            whole = build(P.Expand, [addend], end.shape)
            operands.append(_with_room(build, build(P.Reshape, [whole], shape), padded))
    (product,) = call(
        build, routine, operands, [Strided.dense(padded, range(len(shape)), end.dtype)]
    )
    return build.narrow(
        build.narrow(product, len(shape) - 2, 0, shape[-2]), len(shape) - 1, 0, shape[-1]
    )


def _is_transposed(x: Node) -> bool:
    layout = strided(x)
    found = layout and leading_dimension(Strided(x.shape, layout[0], x.dtype))
    return bool(found and found[1])


def _padded_sides(a: Node, b: Node, options: CompileOptions) -> Shape:
    """The matmul's rows, inner size and columns, after any padding that pays.

    Tensor cores need rows of whole vectors. So odd sides, such as a vocabulary of 50,257, are
    filled up with zeros, where the copies cost less than the slow kernels would.
    """
    sides, costs = (*a.shape[-2:], b.shape[-1]), options.costs
    if not (a.dtype.is_half or (a.dtype.itemsize == 4 and options.settings.matmul_tf32)):
        return sides
    along_memory = _is_transposed(a), not _is_transposed(a) or _is_transposed(b), True
    is_odd = [
        matters and isinstance(size, int) and not is_aligned(size, a.dtype)
        for size, matters in zip(sides, along_memory)
    ]
    padded = tuple([size + -size % PADDED_TO if odd else size for size, odd in zip(sides, is_odd)])
    copies = [x for x, odd in ((a, is_odd[:2]), (b, is_odd[1:])) if any(odd)]
    rate = (
        costs.matmul_rate(a.dtype, tf32=True, in_library=True) / 2 / hint(math.prod(a.shape[:-2]))
    )
    quick = hint(math.prod(padded)) / rate
    quick += sum(costs.launch_seconds + costs.store_and_load(x) for x in copies)
    slow = hint(math.prod(sides)) / rate * costs.library_efficiency / costs.unaligned_efficiency
    return padded if quick < slow else sides


def _padded(build: Builder, x: Node, sides: Shape) -> Node:
    """The matrix padded to these sides, in memory's order, so that its transpose shares the copy."""
    if same_shape(x.shape[-2:], sides):
        return x
    if _is_transposed(x):
        return build.transposed(_padded(build, build.transposed(x), sides[::-1]))
    for dim, size in enumerate(sides, len(x.shape) - 2):
        if not same(size, x.shape[dim]):
            zeros = build(P.Full, (), with_size(x.shape, dim, size - x.shape[dim]), x.dtype, 0.0)
            x = build(P.Cat, [x, zeros], dim)
    return x


def _with_room(build: Builder, addend: Node, shape: Shape) -> Node:
    """The addend, padded to `shape`.

    If it is a trimmed result of that shape, as in a running sum of products, this takes no copy.
    """
    whole = addend
    while whole.op is P.Slice and same(whole.start, 0) and same(whole.step, 1):
        whole = whole.inputs[0]
    if whole.op is P.Result and same_shape(whole.shape, shape):
        return whole
    return _padded(build, addend, shape[-2:])
