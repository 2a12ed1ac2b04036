"""Puts small kernels that do not depend on each other, such as an optimizer's, into one launch.

Each stays a function of its own, and the number of a program says which of them it runs.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ...ir.graph import Node
from ...ir.sym import hint
from ...runtime.plan import Launch
from ...runtime.triton_toolchain import TritonFunction, without_comments
from ..buffers import Step
from .helpers import module

SMALL = 4 << 20  # bytes of traffic, which take a GPU about as long as a launch does
MOST_PARTS = 16
MOST_ARGUMENTS = 256  # a kernel's arguments may take 4 KB
REACH = 32  # how many launches earlier a kernel may run
WARPS = 4


@dataclass
class _Bundle:
    is_open: bool
    steps: list[Step] = field(default_factory=list)
    read: set[Node] = field(default_factory=set)
    written: set[Node] = field(default_factory=set)
    arguments: int = 0


def bundled(steps: list[Step]) -> list[Step]:
    """Each small step joins the latest bundle that it need not wait for."""
    bundles: list[_Bundle] = []
    for step in steps:
        signature, is_small = step.launch.code.signature, _is_small(step.launch)
        written = {*step.launch.code.written(step.buffers), *step.reuse.values()}
        read, home = set(step.buffers), None
        for bundle in bundles[: -REACH - 1 : -1] if is_small else ():
            if not (read.isdisjoint(bundle.written) and written.isdisjoint(bundle.read)):
                break
            if bundle.steps[0].launch.code.can_fail:  # its error must stop what comes later
                break
            has_room = bundle.arguments + len(signature) < MOST_ARGUMENTS
            if bundle.is_open and has_room and len(bundle.steps) < MOST_PARTS:
                home = bundle
                break
        if home is None:
            bundles.append(home := _Bundle(is_small))
        home.steps.append(step)
        home.read |= read
        home.written |= written
        home.arguments += len(signature) + 1
    return [b.steps[0] if len(b.steps) == 1 else _joined(b.steps) for b in bundles]


def _is_small(launch: Launch) -> bool:
    code = launch.code
    is_fused = code.name.startswith(("pointwise_", "rows_", "columns_")) and not code.can_fail
    return (
        is_fused
        and code.stages == 1
        and code.warps <= WARPS
        and launch.bytes_read + launch.bytes_written <= SMALL
    )


def _joined(steps: list[Step]) -> Step:
    pointers: dict[Node, tuple[str, str]] = {}
    numbers: list[tuple[tuple[str, str], Any]] = []
    parts: dict[str, tuple[str, str]] = {}  # each function's name and text, by its code
    lines, start, first = ["    program = tl.program_id(0)"], 0, "0"

    def number(value: Any, kind: str = "i32") -> str:
        numbers.append(((f"n{len(numbers)}", kind), value))
        return numbers[-1][0][0]

    for place, (launch, buffers, _) in enumerate(steps):
        code, (programs, *scalars) = launch.code, launch.scalars
        kinds = [kind for _, kind in code.signature]
        given = [
            pointers.setdefault(buffer, (f"buffer{len(pointers)}", kind))[0]
            for buffer, kind in zip(buffers, kinds)
        ]
        given += map(number, scalars, kinds[len(buffers) :])
        text = code.source.rpartition("\n@triton.jit\n")[2].rstrip()
        name = f"{code.name}_{len(parts)}"
        text = text.replace("tl.program_id(0)", "place").replace("(", "(place, ", 1)
        name, _ = parts.setdefault(without_comments(text), (name, text.replace(code.name, name, 1)))
        end = start + programs
        last = str(end) if isinstance(end, int) else number(end)
        test = (
            "else" if place == len(steps) - 1 else f"{'elif' if place else 'if'} program < {last}"
        )
        own = "program" if first == "0" else f"program - {first}"
        lines += [f"    {test}:", f"        {name}({own}, {', '.join(given)})"]
        start, first = end, last
    signature = (*pointers.values(), *(argument for argument, _ in numbers))
    name = f"bundle_of_{len(steps)}"
    head = f"def {name}({', '.join(argument for argument, _ in signature)}):"
    source = module(*(text for _, text in parts.values()), "\n".join([head, *lines]))
    aligned = [argument for argument, _ in pointers.values()]
    aligned += [n for (n, kind), value in numbers if kind != "fp64" and hint(value) % 16 == 0]
    code = TritonFunction(name, source, signature, tuple(aligned), WARPS)
    launches = [step.launch for step in steps]
    launch = Launch(
        name,
        "triton",
        replace(code, alternatives=(replace(code, warps=2 * WARPS),)),
        (start, *(value for _, value in numbers)),
        bytes_read=sum(x.bytes_read for x in launches),
        bytes_written=sum(x.bytes_written for x in launches),
        flops=sum(x.flops for x in launches),
        nodes=[node for x in launches for node in x.nodes],
    )
    return Step(launch, list(pointers), {new: x for step in steps for new, x in step.reuse.items()})
