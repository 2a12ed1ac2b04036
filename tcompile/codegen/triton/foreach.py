"""One kernel for many tensors: each program looks its tensor up in a table, and works on a piece."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...ir.dtypes import DType, bool_
from ...ir.graph import Node
from ...ir.sym import SymFloat, SymInt, same, source
from ...runtime.triton.function import TritonFunction
from ...schedule.kernel import Kernel
from ..records import FIRST_PIECE, PIECE, SIZE, BufferLocation, Home
from ..writer import Writer
from .helpers import module
from .kernel import Subkernel, as_subkernel
from .scalar import pointer_type, type_name


class Foreach(NamedTuple):
    """The function takes the table, the addresses at these places, and these numbers."""

    function: TritonFunction
    addresses: list[int]
    numbers: list[SymFloat]
    by_piece: bool  # whether it has a program for each piece, and not one for each record


def generate(kernel: Kernel, homes: Mapping[Node, Home], size: SymInt, width: int) -> Foreach:
    """Print a kernel that finds its tensors in a table of records.

    `kernel` is for one piece, of `size` elements, or for scalars. A record has `width` places.
    """
    subkernel, out = as_subkernel(kernel), Writer(braces=False)
    head = subkernel.head
    pieces = [b for b in head.buffers if same(b.numel, size)]
    numbers = {f"n{n}": x for n, x in enumerate(head.scalars.values) if isinstance(x, SymFloat)}
    given = [
        b
        for b in head.buffers
        if homes[b].location in (BufferLocation.SHARED, BufferLocation.RESULT)
    ]

    out("program = tl.program_id(0)")
    if pieces:
        out(f"record = find_record(table, {width}, program)")
        out(f"start = (program - tl.load(record + {FIRST_PIECE})) * {PIECE}")
        out(f"size = tl.minimum(tl.load(record + {SIZE}) - start, {PIECE}).to(tl.int32)")
    else:
        out(f"record = table + 1 + program * {width}")
    for buffer, name in head.buffers.items():
        location, place = homes[buffer]
        if buffer in pieces:
            out(f"{name} = tl.load(record + {place}) + start * {buffer.dtype.itemsize}")
        elif location is BufferLocation.LISTED:
            out(f"{name} = {_pointer(f'tl.load(record + {place})', buffer.dtype)}")
        elif location is BufferLocation.IN_RECORD:
            out(f"{name} = {_pointer(f'(record + {place})', buffer.dtype)}")
        elif location is BufferLocation.RESULT:
            out(f"{name} += program")
    if pieces:
        bits = " | ".join([*(head.buffers[buffer] for buffer in pieces), "size"])
        with out.block(f"if ({bits}) & 15 == 0"):
            _call(out, subkernel, pieces, size, is_aligned=True)
        with out.block("else"):
            _call(out, subkernel, pieces, size, is_aligned=False)
    else:
        _call(out, subkernel, pieces, size, is_aligned=False)

    pointers = [("table", "*i64"), *((head.buffers[b], pointer_type(b.dtype)) for b in given)]
    signature = (*pointers, *((name, "fp64") for name in numbers))
    name = f"foreach_{head.name}"
    entry = f"def {name}({', '.join(argument for argument, _ in signature)}):\n{out.text()}"
    text = module(head.definition(subkernel.body, "place"), entry)
    function = TritonFunction(name, text, signature, (), subkernel.warps)
    return Foreach(function, [homes[b].place for b in given], [*numbers.values()], bool(pieces))


def _pointer(address: str, dtype: DType) -> str:
    return f"{address}.to(tl.pointer_type({'tl.int8' if dtype is bool_ else type_name(dtype)}))"


def _call(
    out: Writer, subkernel: Subkernel, pieces: list[Node], size: SymInt, is_aligned: bool
) -> None:
    """Runs each of the kernel's own programs. Only accesses known to be aligned are 128 bits wide."""
    arguments: list[Any] = []
    for buffer, name in subkernel.head.buffers.items():
        if buffer in pieces:
            # The promise marks the op that made a value, so each branch must make its own pointers.
            pointer = _pointer(name, buffer.dtype)
            name = f"{name}_{'wide' if is_aligned else 'narrow'}"
            out(f"{name} = {f'tl.multiple_of({pointer}, 16)' if is_aligned else pointer}")
        arguments.append(name)
    for number, value in enumerate(subkernel.head.scalars.values):
        arguments.append(f"n{number}" if isinstance(value, SymFloat) else source(value))
    if pieces:
        out(f"{source(size)} = {'size // 16 * 16' if is_aligned else 'size'}")
    if same(subkernel.programs, 1):
        out(f"{subkernel.head.name}(0, {', '.join(arguments)})")
        return
    with out.block(f"for place in range({source(subkernel.programs)})"):
        out(f"{subkernel.head.name}(place, {', '.join(arguments)})")
