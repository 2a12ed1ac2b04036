"""Traces a function of one row of tensors, and prints kernels that apply it to many rows at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..codegen.backends import resolved
from ..codegen.records import ADDRESSES, PIECE, BufferLocation, Home
from ..core.dispatch import apply
from ..core.state import state
from ..core.tensor import Tensor
from ..core.tracing import TracingContext
from ..ir import primitives as P
from ..ir.dtypes import DType
from ..ir.graph import Graph, Node, extract
from ..ir.layout import Device, Shape, make_meta
from ..ir.sym import SymInt, evaluate, same, source
from ..machine.options import CompileOptions
from ..passes.pipeline import run_passes
from ..runtime.counters import counts, log
from ..schedule.kernel import Kernel
from ..schedule.steps import schedule

if TYPE_CHECKING:
    from ..codegen.triton.foreach import Foreach

# From a row and the shared values to nothing, or to a tensor with no dimensions.
RowFunction = Callable[[list[Tensor], list[Any]], Tensor | None]


class RowType(NamedTuple):
    """What the rows of one launch have in common."""

    device: Device
    dtypes: tuple[DType, ...]
    are_scalars: tuple[bool, ...]  # the other tensors have equal sizes, and lie in the same order


class SharedType(NamedTuple):
    """The type of a value that all rows share: a Python number, or a tensor of one element."""

    dtype: DType | None  # None for a Python number
    is_on_gpu: bool  # or else the launch is given its value


@dataclass(eq=False)
class ForeachProgram:
    """Kernels that apply one function to each row of tensors in a table.

    Its launches take the shared tensors' addresses and then the results', and the shared numbers.
    """

    launches: list[Foreach]
    width: int  # of a record in the table
    written: dict[int, int]  # for each column that is changed, how far its version moves
    result_dtype: DType | None
    fits: Callable[..., bool]  # whether it is right for these shared numbers
    numbers_of_launches: Callable[..., Sequence[list[float]]]  # from the shared numbers


def compile_foreach(
    function: RowFunction,
    row_type: RowType,
    shared_types: Sequence[SharedType],
    numbers: Sequence[float],
) -> ForeachProgram:
    """Trace the function for one piece of a row, of any size, and print its kernels."""
    context, device = TracingContext(), row_type.device
    size = context.sizes.symbol(PIECE)
    symbols = [context.sizes.symbol(number) for number in numbers]
    with context.active():
        state.grad_enabled, state.inference, state.autocast = False, False, None
        row = [
            context.input(make_meta(() if is_scalar else (size,), None, dtype, device))
            for dtype, is_scalar in zip(row_type.dtypes, row_type.are_scalars)
        ]
        shared = _shared_fakes(context, shared_types, symbols, device)
        inputs = row + [x for x, kind in zip(shared, shared_types) if kind.is_on_gpu]
        sources: dict[Node, Shape | None] = {x._storage.node: x._meta.strides for x in inputs}
        result = function(row, shared)
        outputs = [] if result is None else [context.value(result)]
    written = {n: x._storage.version for n, x in enumerate(row) if x._storage.version}
    graph = extract(sources, outputs, {n: row[n]._storage.node for n in written})
    launches, width = _print(graph, row_type, size)

    names = list(map(source, symbols))
    guards = " and ".join(context.sizes.guards) or "True"
    fits = evaluate(f"lambda {', '.join([*names, f'{size}={PIECE}'])}: {guards}", {})
    each = "".join(f"[{', '.join(map(source, x.numbers))}], " for x in launches)
    numbers_of_launches = evaluate(f"lambda {', '.join(names)}: ({each})", {})
    result_dtype = None if result is None else result.dtype
    return ForeachProgram(launches, width, written, result_dtype, fits, numbers_of_launches)


def _print(graph: Graph, row_type: RowType, size: SymInt) -> tuple[list[Foreach], int]:
    """Generate the graph's kernels. Also gives a record's width, with room for their temporaries."""
    from ..codegen.triton.foreach import generate  # a process with no GPU needs no printer

    log("graphs", lambda: str(graph))
    counts["graphs_compiled"] += 1
    options = resolved(CompileOptions("triton"), row_type.device, state.shared.settings)
    graph = run_passes(graph, options)
    steps, outputs = schedule(graph, options)
    columns = len(row_type.dtypes)
    width = ADDRESSES + columns
    homes = {
        x: Home(BufferLocation.LISTED, ADDRESSES + n) for n, x in enumerate(graph.inputs[:columns])
    }
    homes |= {x: Home(BufferLocation.SHARED, n) for n, x in enumerate(graph.inputs[columns:])}
    homes |= {x: Home(BufferLocation.RESULT, len(graph.inputs) - columns) for x in outputs}
    kernels = []
    for step in steps:
        assert isinstance(step.job, Kernel) and not step.job.can_fail()
        kernels.append(step.job)
        by_piece = any(same(buffer.numel, size) for buffer in step.buffers)
        for buffer in step.written:
            if buffer not in homes:
                homes[buffer] = Home(BufferLocation.IN_RECORD, width)
                width += 1
            # A row's pieces must not race for one of its scalars, or wait for each other.
            if homes[buffer].location is BufferLocation.RESULT:
                assert by_piece or all(row_type.are_scalars)
            elif by_piece:
                assert homes[buffer].location is BufferLocation.LISTED and same(buffer.numel, size)
    launches = [generate(kernel, homes, size, width) for kernel in kernels]
    log("kernels", lambda: "\n".join(launch.function.source for launch in launches))
    return launches, width


def _shared_fakes(
    context: TracingContext, types: Sequence[SharedType], symbols: Sequence[Any], device: Device
) -> list[Any]:
    fakes, numbers = [], iter(symbols)
    for dtype, is_on_gpu in types:
        if dtype is None:
            fakes.append(next(numbers))
        elif is_on_gpu:
            fakes.append(context.input(make_meta((), None, dtype, device)))
        else:
            fakes.append(apply(P.Full, (), (), dtype, next(numbers), device=device))
    return fakes
