"""A bundle as Triton. Each kernel stays a function, and a program's number says which it runs.

Equal kernels of different buffers are one call, so each is compiled once.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ...ir.graph import Node
from ...ir.sym import same, source
from ...machine.costs import Work
from ...runtime.plan import Launch
from ...runtime.triton.function import TritonFunction
from ...runtime.triton.toolchain import without_comments
from ...schedule.bundle import single_elements
from ...schedule.index import ZERO
from ...schedule.kernel import Kernel, Write
from ...schedule.step import Bundle, Step
from ..writer import Writer
from .helpers import module
from .kernel import Subkernel, as_subkernel
from .scalar import is_aligned, pointer_type, tidy

WARPS = 4


class _Family(NamedTuple):
    """Kernels that differ only in their pointers."""

    subkernel: Subkernel
    code: str
    members: list[list[str]]  # each one's pointers


def arguments_of(kernel: Kernel) -> int | None:
    """How many arguments the kernel adds to a bundle, or None if it cannot be in one.

    It must take a bundle's warps, which are doubled if it would spill. With more than its own, a
    scatter would update places twice.
    """
    if any(store.write is Write.SCATTER for store in kernel.stores):
        return None
    subkernel = as_subkernel(kernel)
    return len(subkernel.head.signature()) if subkernel.warps <= 2 * WARPS else None


def generate(whole: Step) -> Launch:
    """The launch of a bundle: a kernel in which each program calls one of the subkernels."""
    assert isinstance(whole.job, Bundle)
    steps = whole.job.steps
    pointers = {buffer: f"buffer{number}" for number, buffer in enumerate(whole.buffers)}
    families = _families(whole.job, pointers)
    numbers: list[tuple[str, str, Any]] = []  # each one's name, type and value
    functions: dict[str, tuple[str, str]] = {}  # each one's name and text, by its code
    out, start, first = Writer(braces=False), 0, "0"

    def number(value: Any, kind: str = "i32") -> str:
        numbers.append((f"n{len(numbers)}", kind, value))
        return numbers[-1][0]

    def count(value: int) -> str:
        return str(value) if isinstance(value, int) else number(value)

    out("program = tl.program_id(0)")
    for place, ((head, body, programs, _), code, members) in enumerate(families):
        if code not in functions:
            numbered = head._replace(name=f"{head.name}_{len(functions)}")
            functions[code] = numbered.name, numbered.definition(body, "place")
        kinds = [kind for _, kind in head.signature()[len(head.buffers) :]]
        scalars = list(map(number, head.scalars.values, kinds))
        end = start + programs * len(members)
        last = count(end)
        is_last = place and place == len(families) - 1
        with out.block("else" if is_last else f"{'elif' if place else 'if'} program < {last}"):
            own = "program" if first == "0" else f"program - {first}"
            given = members[0]
            if len(members) > 1:
                each = count(programs)
                if same(programs, 1):
                    member, own = own, "0"
                else:
                    member, own = tidy(f"({own}) // {each}"), tidy(f"({own}) % {each}")
                out(f"member = {member}")
                given = _chosen(out, [f"{name}_{place}" for name in head.buffers.values()], members)
            out(f"{functions[code][0]}({', '.join([own, *given, *scalars])})")
        start, first = end, last

    signature = [(name, pointer_type(buffer.dtype)) for buffer, name in pointers.items()]
    signature += [(name, kind) for name, kind, _ in numbers]
    name = f"bundle_of_{len(steps)}"
    entry = f"def {name}({', '.join(argument for argument, _ in signature)}):\n{out.text()}"
    text = module(*(text for _, text in functions.values()), entry)
    aligned = *pointers.values(), *(n for n, _, value in numbers if is_aligned(value))
    function = TritonFunction(name, text, tuple(signature), aligned, WARPS)
    function = replace(function, alternatives=(replace(function, warps=2 * WARPS),))
    works = [step.job.work() for step in steps if isinstance(step.job, Kernel)]
    work = Work(
        sum(each.bytes_read for each in works),
        sum(each.bytes_written for each in works),
        sum(each.flops for each in works),
    )
    return Launch(name, "triton", function, (start, *(value for _, _, value in numbers)), work)


def _families(bundle: Bundle, pointers: dict[Node, str]) -> list[_Family]:
    families: dict[tuple[str, str], _Family] = {}
    printed = cache(_printed)
    for step in bundle.steps:
        assert isinstance(step.job, Kernel)
        subkernel, code, offsets = printed(step.job)
        key = code, source((subkernel.programs, *subkernel.head.scalars.values))
        given = [
            f"{pointers[x]} + {n}" if n else pointers[x] for x, n in zip(step.buffers, offsets)
        ]
        families.setdefault(key, _Family(subkernel, code, [])).members.append(given)
    return list(families.values())


def _printed(kernel: Kernel) -> tuple[Subkernel, str, list[int]]:
    """A kernel as a subkernel of a bundle: that, its code, and an offset for each of its pointers.

    Where it stores a single element, the pointer is moved there, by the offset given for it.
    """
    single = single_elements(kernel)
    if any(single.values()):
        stores = [replace(s, address=ZERO) if s.buffer in single else s for s in kernel.stores]
        kernel = copy.copy(kernel)
        kernel.stores, kernel.subkernel = stores, None
    subkernel = as_subkernel(kernel)
    code = without_comments(subkernel.head.definition(subkernel.body)) + repr(
        subkernel.head.signature()
    )
    return subkernel, code, [single.get(buffer, 0) for buffer in kernel.buffers]


def _chosen(out: Writer, names: list[str], members: list[list[str]]) -> list[str]:
    """The pointers of the member that this program works for. Those that differ take the names."""
    differing = [n for n, each in enumerate(zip(*members)) if len(set(each)) > 1]
    left = ", ".join(names[n] for n in differing)
    for number, member in enumerate(members):
        line = f"{left} = {', '.join(member[n] for n in differing)}"
        if number:
            with out.block(f"if member == {number}"):
                out(line)
        else:
            out(line)
    return [names[n] if n in differing else pointer for n, pointer in enumerate(members[0])]
