"""The stages of compilation as text: graphs as Python, and kernels as source or assembly."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..ir.sym import hint
from ..machine.chips import CHIPS
from ..runtime.plan import Launch, LibraryCall
from ..runtime.triton import toolchain as triton_toolchain
from .describe import LIBRARIES, Data
from .joint import JointView, Value, place

GRAPH_STAGES = ("graph", "joint", "partition")
# With the language of each, and how it writes a comment.
KERNEL_STAGES = {
    "triton": ("python", "#"),
    "c": ("c", "//"),
    "ptx": ("ptx", "//"),
    "sass": ("text", "//"),
}


def graph_text(joint: JointView, stage: str) -> str:
    """A graph as Python: the forward alone ("graph"), the "joint" graph, or its "partition"."""
    forward, backward = joint.forward, joint.backward
    results = forward.outputs[: len(joint.region.storages)]
    writes = {forward.inputs[number]: value for number, value in forward.writes.items()}
    sizes = joint.region.context.sizes.values
    head = "".join(f"# {name} is {value} here\n" for name, value in sizes.items())
    if stage == "graph":
        needed = _needed([*results, *writes.values()])
        return head + _function("graph", forward.inputs, needed, writes, results)
    if stage == "joint":
        inputs = [value for value in joint.values if not value.halves]
        values = [value for value in joint.values if value.halves]
        gradients = backward.outputs if backward else []
        return head + _function("joint", inputs, values, writes, results + gradients)
    saved = set(joint.kept)
    text = _function(
        "forward",
        forward.inputs,
        forward.values,
        writes,
        forward.outputs,
        lambda v: f"saved, {hint(v.node.nbytes):,} bytes" if v in saved else "",
    )
    kept = set(joint.kept_for_finish())

    def remark(value: Value) -> str:
        is_recomputed = value.is_recomputed and not value.is_constant
        remarks = {"recomputed": is_recomputed, "kept for finish()": value in kept}
        return ", ".join(text for text, holds in remarks.items() if holds)

    if backward is not None:
        text += "\n\n" + _function(
            "backward",
            backward.inputs,
            backward.values,
            {},
            backward.outputs,
            remark,
        )
    return head + text


def _needed(results: list[Value]) -> list[Value]:
    seen, stack = set(results), list(results)
    while stack:
        found = set(stack.pop().inputs) - seen
        seen |= found
        stack += found
    return sorted((value for value in seen if value.halves), key=lambda value: value.number)


def _function(
    name: str,
    inputs: Sequence[Value],
    values: Sequence[Value],
    writes: dict[Value, Value],
    outputs: Sequence[Value],
    remark: Callable[[Value], str] = lambda value: "",
) -> str:
    lines = [f"def {name}(", *(f"    {x.name}: {x.type}," for x in inputs), "):"]
    last = None
    for value in values:
        where = f"{short_place(place(value.origin))}  {value.operator}".strip()
        if value.origin is not None and where != last:
            lines.append(f"    # {where}")
            last = where
        line = f"    {value.name}: {value.type} = {value.node.op}({', '.join(value.arguments)})"
        lines.append(f"{line}  # {remark(value)}" if remark(value) else line)
    lines += [f"    {x.name}[...] = {value.name}" for x, value in writes.items()]
    return "\n".join([*lines, f"    return {', '.join(x.name for x in outputs)}".rstrip(), ""])


def printable(text: str) -> str:
    """The user's text, unable to end a comment or to steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def short_place(entry: Data) -> str:
    return f"{printable(os.path.basename(entry['file']))}:{entry['line']}" if entry["file"] else ""


def short_lines(entries: Sequence[Data]) -> str:
    """Some of the user's lines, written as in "model.py:3-5,9"."""
    runs: dict[str, list[list[int]]] = {}
    for entry in entries:
        own = runs.setdefault(printable(os.path.basename(entry["file"])), [])
        if own and own[-1][-1] == entry["line"] - 1:
            own[-1][1:] = [entry["line"]]
        else:
            own.append([entry["line"]])
    return " ".join(
        f"{file}:{','.join('-'.join(map(str, run)) for run in own)}" for file, own in runs.items()
    )


def kernel_texts(kernels: Sequence[tuple[Data, Launch]], stage: str, target: str) -> Iterator[str]:
    """Each distinct kernel once, under a comment that lists its launches."""
    comment = KERNEL_STAGES[stage][1]
    distinct: dict[Any, list[Data]] = {}
    for kernel, launch in kernels:
        code = (kernel["name"], kernel["source"]) if kernel["user"] else launch.code
        distinct.setdefault(code, []).append(kernel)
    for code, uses in distinct.items():
        head = [f"{uses[0]['name']}: launched as {', '.join(use['id'] for use in uses)}"]
        head += dict.fromkeys(f"{short_lines(u['lines'])}  {', '.join(u['ops'])}" for u in uses)
        if isinstance(code, LibraryCall):
            lines = [f"a call of {LIBRARIES[code.routine.library]}: {code.routine}"]
            for role, layouts in (("reads", code.operands), ("writes", code.results)):
                lines += [f"{role} {x.meta}, with strides {list(x.strides)}" for x in layouts]
            body = "".join(f"{comment} {line}\n" for line in lines)
        elif uses[0]["user"] and stage != "triton":
            body = f"{comment} your own code: only a kernel's Triton source is shown\n"
        elif uses[0]["kind"] == "library":
            body = f"{comment} a library call: no source is generated for it\n"
        elif stage in ("triton", "c"):
            body = uses[0]["source"]
        else:
            binary = triton_toolchain.build(code, CHIPS[target])
            body = binary.assembly if stage == "ptx" else _disassemble(binary.image)
        yield "".join(f"{comment} {printable(line.strip())}\n" for line in head) + body


def _disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory(prefix="tcompile-") as scratch:
        path = Path(scratch, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton_toolchain.import_triton().knobs.nvidia.nvdisasm.path, "-c", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
