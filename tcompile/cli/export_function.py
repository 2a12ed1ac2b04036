"""Prints one program as a `torch.autograd.Function`, and its kernels as one module."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..aot.program import Program
from ..aot.region import Variant
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.routines import in_pytorch
from ..ir.sym import divide, same
from ..machine.chips import CHIPS
from ..report.describe import has_triton, kernel_provenance
from ..report.joint import Half, Joint
from ..report.stages import printable, short_lines
from ..runtime.plan import Launch, LibraryCall
from ..runtime.triton import toolchain as triton_toolchain
from .errors import UsageError

Spell = Callable[[Any], str]  # gives Python for a size, or a tuple of sizes
_POINTED = {f"*{d.short}": d for d in dtypes.ALL} | {
    f"*fp{8 * d.itemsize}": d for d in (dtypes.float16, dtypes.float32, dtypes.float64)
}
_LIBRARY_CALLS = Path(__file__).parent.parent / "torch_backend" / "library_calls.py"
_SCALARS = {"i32": "tl.int32", "i64": "tl.int64", "fp32": "tl.float32", "fp64": "tl.float64"}


class Kernels:
    """The kernels and helpers of all launches, each once and under a name of its own."""

    def __init__(self, target: str, reserved: set[str]) -> None:
        self._target, self._taken = target, set(reserved)
        self.imports = dict.fromkeys(["import torch", "import triton"])
        self.definitions: list[str] = []
        self._names: dict[str, str] = {}  # by a definition's code
        self.count = 0

    def add(self, launch: Launch) -> tuple[str, Any]:
        """Its name, and the alternative that fits the target."""
        if launch.kind != "triton":
            raise UsageError(f"{launch.name} has no Triton kernel, so it cannot be exported")
        code = launch.code
        code = triton_toolchain.build(code, CHIPS[self._target]).function if has_triton() else code
        lines, renamed = code.source.split("\n"), dict[str, str]()
        for statement in ast.parse(code.source).body:
            first = min(s.lineno for s in [statement, *getattr(statement, "decorator_list", ())])
            text = "\n".join(lines[first - 1 : statement.end_lineno])
            if not isinstance(statement, ast.FunctionDef):
                self.imports[text] = None
                continue
            own = statement.name
            if own == code.name:  # without types, Triton would pass a Python float as float32
                typed = (f"{n}: {_SCALARS[t]}" if t in _SCALARS else n for n, t in code.signature)
                text = re.sub(rf"def {own}\(.*?\)", f"def {own}({', '.join(typed)})", text, count=1)
            for old, new in renamed.items():
                text = re.sub(rf"(?<![\w.]){old}\b", new, text) if old != new else text
            renamed[own] = self._define(text, own, own == code.name)
        return renamed[code.name], code

    def add_library_calls(self) -> None:
        """Read as text, since this process may have no torch."""
        source = _LIBRARY_CALLS.read_text("utf-8")
        functions = source[source.index("\ndef ") :].strip()
        self.imports["from typing import Any"] = None
        if functions not in self.definitions:
            self.definitions.append(functions)

    def _define(self, text: str, own: str, is_kernel: bool) -> str:
        code = triton_toolchain.without_comments(text)
        if code not in self._names:
            name = f"{own}_{self.count}" if is_kernel else own
            while name in self._taken:
                name += "_"
            self.count += is_kernel
            self._taken.add(name)
            self._names[code] = name
            self.definitions.append(text.replace(f"def {own}(", f"def {name}(", 1))
        return self._names[code]


def _plan_lines(half: Half, inputs: Sequence[str], kernels: Kernels, spell: Spell) -> Iterator[str]:
    """The buffer in slot n is called tn. No saved value is reused: backward may run twice."""
    plan = half.plan
    names = [*inputs, *(f"t{slot}" for slot in range(plan.inputs, plan.inputs + len(plan.sizes)))]
    generated = [launch for launch in plan.launches if not isinstance(launch.code, LibraryCall)]
    chosen = {launch.code: kernels.add(launch) for launch in generated}
    types = {slot: x.node.dtype for slot, x in enumerate(half.inputs)}
    types |= {slot: x.node.dtype for slot, x in zip(plan.outputs, half.outputs)}
    for launch in plan.launches:
        for (slot, _), dtype in zip(launch.buffers, _buffer_types(launch)):
            types.setdefault(slot, dtype)

    def pointer(slot: int, offset: Any, dtype: dtypes.DType) -> str:
        if dtype is types[slot] and same(offset, 0):
            return names[slot]
        further = "" if same(offset, 0) else f", {spell(offset)}"
        return f"_at({names[slot]}, torch.{dtype.name}{further})"

    if words := max((len(launch.checks) for launch in plan.launches), default=0):
        yield f"errors = torch.zeros({words}, dtype=torch.int64, device=device)"
    for phase in plan.phases:
        for slot in phase.allocate:
            nbytes = plan.sizes[slot - plan.inputs]
            count = divide(nbytes, types.setdefault(slot, dtypes.uint8).itemsize)
            if count is None:
                count = nbytes // types[slot].itemsize + 1
            yield f"t{slot} = torch.empty({spell(count)}, dtype=torch.{types[slot].name}, device=device)"
        for number in range(phase.begin, phase.end):
            launch = plan.launches[number]
            about = kernel_provenance(half.computed[number])
            yield printable(f"# {short_lines(about['lines'])} {', '.join(about['ops'])}")
            if isinstance(launch.code, LibraryCall):
                kernels.add_library_calls()
                yield from _library_lines(launch, pointer, spell)
                continue
            name, code = chosen[launch.code]
            programs, *scalars = map(spell, launch.scalars)
            pointers = [pointer(*at, t) for at, t in zip(launch.buffers, _buffer_types(launch))]
            given = ", ".join([name, programs, *code.arguments(pointers, "errors", scalars)])
            yield f"_launch({given}, num_warps={code.warps}, num_stages={code.stages})"
            if code.can_fail:
                kinds = ["None" if x.size is None else x.error.__name__ for x in launch.checks]
                yield f"_raise_if_failed(errors, {', '.join(kinds)})"
        freed = [names[slot] for slot in phase.release if slot >= plan.inputs]
        if freed and phase is not plan.phases[-1]:
            yield f"del {', '.join(freed)}"


def _buffer_types(launch: Launch) -> list[dtypes.DType]:
    if isinstance(launch.code, LibraryCall):
        return [x.dtype for x in (*launch.code.operands, *launch.code.results)]
    return [_POINTED[kind] for _, kind in launch.code.signature[: len(launch.buffers)]]


def _library_lines(launch: Launch, pointer: Callable[..., str], spell: Spell) -> Iterator[str]:
    call = launch.code
    layouts, (function, places, keywords) = (
        call.operands + call.results,
        in_pytorch(call.routine, call.operands, call.results),
    )
    yield f"{function}("
    for place in places:
        (slot, offset), (shape, strides, dtype) = launch.buffers[place], layouts[place]
        start = pointer(slot, offset + launch.scalars[place], dtype)
        yield f"    _view({start}, {spell(shape)}, {spell(strides)}),"
    yield from (f"    {name}={value!r}," for name, value in keywords.items())
    yield ")"


def _view(buffer: str, fake: Tensor, spell: Spell) -> str:
    offset = "" if same(fake._offset, 0) else f", {spell(fake._offset)}"
    return f"_view({buffer}, {spell(fake._meta.shape)}, {spell(fake._meta.strides)}{offset})"


def commas(names: Sequence[str]) -> str:
    """A tuple's items."""
    return f"({names[0]},)" if len(names) == 1 else ", ".join(names) or "()"


def indented(lines: Iterable[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


class Function(NamedTuple):
    program: Program
    joint: Joint
    variant: Variant | None
    returned: list[Tensor]  # fakes; the nth is called yn, and its gradient dyn
    spell: Spell

    def source(self, name: str, sizes: str, tuned: str, kernels: Kernels) -> str:
        """`sizes` is Python for what both halves are told: the device, and the free sizes."""
        inputs = [value.name for value in self.joint.forward.inputs]
        lines = [f'"""Tuned for {tuned}."""\n'] if tuned else []
        lines += ["@staticmethod", f"def forward({', '.join(['ctx', 'sizes', *inputs])}):"]
        lines += [indented([f"{sizes} = ctx.sizes = sizes", *self._forward(inputs, kernels)], 1)]
        if self.variant is not None:
            arrivals = "".join(f", dy{n}" for n in range(len(self.returned)))
            lines += ["\n@staticmethod", "@torch.autograd.function.once_differentiable"]
            lines += [f"def backward(ctx{arrivals}):"]
            lines += [indented([f"{sizes} = ctx.sizes", *self._backward(self.variant, kernels)], 1)]
        return f"class {name}(torch.autograd.Function):\n{indented(lines, 1)}"

    def _forward(self, names: list[str], kernels: Kernels) -> Iterator[str]:
        program, half, spell = self.program, self.joint.forward, self.spell
        region, outputs = program.region, _outputs(half, names)
        for place in program.written:
            yield f"given{place} = {names[place]}"
        for name, fake in zip(names, program.fakes):
            if fake.ndim:
                yield f"{name} = _laid_out({name}, {spell(fake._meta.strides)})"
        yield from _plan_lines(half, names, kernels, spell)
        for place in program.written:
            yield f"_write_back(given{place}, {names[place]})"
        if self.variant is not None:
            kept = [region.kept[place] for place in self.variant.uses]
            saved = [(names if k.is_source else outputs)[k.place] for k in kept]
            yield f"ctx.save_for_backward({', '.join(saved)})"
        buffers = dict(zip(region.source_storages, names)) | dict(zip(region.storages, outputs))
        constant = []
        for number, fake in enumerate(self.returned):
            # PyTorch lets no one change a Function's view in place, so it is one only if it must be.
            sharing = sum(other._storage is fake._storage for other in self.returned)
            alone = ".detach()" * (sharing == 1 and fake._storage in region.storages)
            yield f"y{number} = {_view(buffers[fake._storage], fake, spell)}{alone}"
            constant += [f"y{number}"] * all(fake is not other for other in region.outputs)
        if constant:
            yield f"ctx.mark_non_differentiable({', '.join(constant)})"
        yield f"return {commas([f'y{number}' for number in range(len(self.returned))])}"

    def _backward(self, variant: Variant, kernels: Kernels) -> Iterator[str]:
        region, half, spell = self.program.region, self.joint.backward, self.spell
        assert half is not None
        saved, arrivals = [f"saved{n}" for n in range(len(variant.uses))], {}
        if saved:
            yield f"{commas(saved)} = ctx.saved_tensors"
        for output, tangent in zip(region.outputs, region.tangents):
            for number in (n for n, fake in enumerate(self.returned) if fake is output):
                arrivals[tangent._storage] = f"dy{number}"
                yield f"dy{number} = _laid_out(dy{number}, {spell(tangent._meta.strides)})"
        names = [*saved, *arrivals.values()]
        yield from _plan_lines(half, names, kernels, spell)
        buffers = arrivals | dict(zip(variant.region.storages, _outputs(half, names)))
        gradients = iter(variant.gradients)
        yield "return ("
        yield "    None,  # for the sizes"
        for edge in region.edges:
            fake = None if edge is None else next(gradients)
            yield f"    {None if fake is None else _view(buffers[fake._storage], fake, spell)},"
        yield ")"


def _outputs(half: Half, inputs: list[str]) -> list[str]:
    return [f"t{slot}" if slot >= len(inputs) else inputs[slot] for slot in half.plan.outputs]
