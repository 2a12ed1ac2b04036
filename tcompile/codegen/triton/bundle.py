"""A bundle as Triton. Each kernel stays a function, and a program's number says which it runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...machine.costs import Work
from ...runtime.plan import Launch
from ...runtime.triton.function import TritonFunction
from ...runtime.triton.toolchain import without_comments
from ...schedule.kernel import Kernel, Write
from ...schedule.step import Bundle, Step
from .helpers import module
from .kernel import as_part
from .scalar import is_aligned, pointer_type

WARPS = 4


def arguments_of(kernel: Kernel) -> int | None:
    """None if it cannot take a bundle's warps. With more, a scatter would update places twice."""
    if any(store.write is Write.SCATTER for store in kernel.stores):
        return None
    part = as_part(kernel)
    return len(part.head.signature()) if part.warps <= WARPS else None


def generate(whole: Step) -> Launch:
    assert isinstance(whole.job, Bundle)
    steps = whole.job.steps
    pointers = {buffer: f"buffer{number}" for number, buffer in enumerate(whole.buffers)}
    numbers: list[tuple[str, str, Any]] = []  # each one's name, type and value
    functions: dict[str, tuple[str, str]] = {}  # each one's name and text, by its code
    lines, start, first = ["    program = tl.program_id(0)"], 0, "0"
    works = []

    def number(value: Any, kind: str = "i32") -> str:
        numbers.append((f"n{len(numbers)}", kind, value))
        return numbers[-1][0]

    for place, step in enumerate(steps):
        assert isinstance(step.job, Kernel)
        head, body, programs, _ = as_part(step.job)
        works.append(step.job.work())
        kinds = [kind for _, kind in head.signature()[len(step.buffers) :]]
        given = [*map(pointers.__getitem__, step.buffers), *map(number, head.scalars.values, kinds)]
        code = without_comments(head.definition(body))
        if code not in functions:
            numbered = head._replace(name=f"{head.name}_{len(functions)}")
            functions[code] = numbered.name, numbered.definition(body, "place")
        end = start + programs
        last = str(end) if isinstance(end, int) else number(end)
        if step is steps[-1]:
            lines.append("    else:")
        else:
            lines.append(f"    {'elif' if place else 'if'} program < {last}:")
        own = "program" if first == "0" else f"program - {first}"
        lines.append(f"        {functions[code][0]}({own}, {', '.join(given)})")
        start, first = end, last

    signature = [(name, pointer_type(buffer.dtype)) for buffer, name in pointers.items()]
    signature += [(name, kind) for name, kind, _ in numbers]
    name = f"bundle_of_{len(steps)}"
    lines.insert(0, f"def {name}({', '.join(argument for argument, _ in signature)}):")
    source = module(*(text for _, text in functions.values()), "\n".join(lines))
    aligned = *pointers.values(), *(n for n, _, value in numbers if is_aligned(value))
    function = TritonFunction(name, source, tuple(signature), aligned, WARPS)
    function = replace(function, alternatives=(replace(function, warps=2 * WARPS),))
    work = Work(
        sum(each.bytes_read for each in works),
        sum(each.bytes_written for each in works),
        sum(each.flops for each in works),
    )
    return Launch(name, "triton", function, (start, *(value for _, _, value in numbers)), work)
