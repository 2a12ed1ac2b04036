"""Prints a plan as an operator of `torch.library`, which `torch.compile` can call."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...codegen.triton.tunable import SIDES
from ...core.tensor import Tensor
from ...ir import dtypes
from ...ir.routines import in_pytorch
from ...ir.sym import SizeEnv, divide, same
from ...report.describe import kernel_provenance
from ...report.joint import Half
from ...report.stages import printable, short_lines
from ...runtime.plan import Launch, LibraryCall
from ...runtime.triton.function import TritonFunction
from ..errors import UsageError
from .kernels import Kernels
from .text import Namer, Spell, commas, indented, is_row_major, laid_out

_POINTED = {f"*{d.short}": d for d in dtypes.ALL} | {
    f"*fp{8 * d.itemsize}": d for d in (dtypes.float16, dtypes.float32, dtypes.float64)
}
_LONGEST_MESSAGE = 200  # PyTorch's limit for a device-side assertion is 254 bytes


class BufferVariable(NamedTuple):
    """A variable of the exported code that holds one of a plan's buffers."""

    name: str
    fake: Tensor | None = None  # whose shape and strides it has. Without one it is a flat buffer


class Scope(NamedTuple):
    """What all the operators of one Function have in common."""

    sizes: list[str]  # the free ones
    spell: Spell
    symbols: SizeEnv
    kernels: Kernels


class Operator:
    """One plan, as a custom operator of the exported file.

    `outputs` has the variable for each slot that it returns. `written` are places in `inputs`.
    """

    def __init__(
        self,
        name: str,
        scope: Scope,
        half: Half,
        pointers: dict[TritonFunction, dict[str, str]],
        inputs: Sequence[BufferVariable],
        outputs: dict[int, BufferVariable],
        written: Sequence[int] = (),
    ) -> None:
        self._name, self._scope, self._half, self._pointers = name, scope, half, pointers
        self._inputs, self._outputs, self._written = inputs, outputs, written
        plan = half.plan
        self._names = {slot: x.name for slot, x in [*enumerate(inputs), *outputs.items()]}
        self._new = Namer([*scope.kernels.taken, *self._names.values()])
        self._types = {slot: x.node.dtype for slot, x in enumerate(half.inputs)}
        self._types |= {slot: x.node.dtype for slot, x in zip(plan.outputs, half.outputs)}
        for launch in plan.launches:
            if launch.kind == "user":
                raise UsageError(f"{launch.name} is your own code, which cannot be exported")
            for (slot, _), dtype in zip(launch.buffers, _buffer_types(launch)):
                self._types.setdefault(slot, dtype)

    def _groups(self) -> dict[str, list[BufferVariable]]:
        """The inputs, in named lists.

        Tensors are passed in lists, since an operator has at most 64 arguments.
        """
        read = [x for place, x in enumerate(self._inputs) if place not in self._written]
        changed = [self._inputs[place] for place in self._written]
        return {"tensors": read} | ({"changed": changed} if changed else {})

    @property
    def _is_idle(self) -> bool:
        return not (self._half.plan.launches or self._outputs)

    def call(self) -> list[str]:
        lists = [[x.name for x in group] for group in self._groups().values()]
        arguments = [f"[{', '.join(names)}]" for names in (*lists, self._scope.sizes)]
        results = ", ".join(x.name for x in self._outputs.values())
        text = f"{self._name}({', '.join(arguments)}, device)"
        return [] if self._is_idle else [f"{results} = {text}" if results else text]

    def definitions(self) -> list[str]:
        if self._is_idle:
            return []
        groups, sizes, count = self._groups(), self._scope.sizes, len(self._outputs)
        typed = [f"{group}: list[Tensor]" for group in groups]
        typed += ["sizes: list[int]", "device: torch.device"]
        several = f"tuple[{', '.join(['Tensor'] * count) if count < 6 else f'(Tensor,) * {count}'}]"
        returns = {0: "None", 1: "Tensor"}.get(count, several)
        unpacked = [f"{commas(sizes)} = sizes"] if sizes else []
        results = ", ".join(x.name for x in self._outputs.values()) or "None"
        body = [*unpacked, *self._taken(), *self._plan_lines(), *self._written_back()]
        empty = [self._empty(slot) for slot in self._outputs]
        shapes = f"return (\n{indented([f'{x},' for x in empty], 1)}\n)" if count > 1 else ""
        mutated = ("changed",) if self._written else ()
        return [
            f'@torch.library.custom_op(f"{{_LIBRARY}}::{self._name[1:]}", mutates_args={mutated})\n'
            f"def {self._name}({', '.join(typed)}) -> {returns}:\n"
            + indented([*body, f"return {results}"], 1),
            f"@{self._name}.register_fake\ndef _({', '.join(groups)}, sizes, device):\n"
            + indented([*unpacked, shapes or f"return {empty[0] if empty else None}"], 1),
        ]

    def _taken(self) -> Iterator[str]:
        for group, variables in self._groups().items():
            names = commas([x.name for x in variables])
            if variables and all(is_row_major(x.fake) for x in variables):
                yield f"{names} = (each.contiguous() for each in {group})"
            elif variables:
                yield f"{names} = {group}"
                for name, fake in variables:
                    yield f"{name} = {laid_out(name, fake, self._scope.spell)}"

    def _written_back(self) -> Iterator[str]:
        for number, place in enumerate(self._written):
            yield f"changed[{number}].copy_({self._inputs[place].name})  # unless it is that itself"

    def _empty(self, slot: int) -> str:
        plan, spell = self._half.plan, self._scope.spell
        fake = self._outputs[slot].fake if slot in self._outputs else None
        dtype = self._types.setdefault(slot, dtypes.uint8)
        options = f"dtype=torch.{dtype.name}, device=device"
        if fake is None:
            nbytes = plan.sizes[slot - plan.inputs]
            count = divide(nbytes, dtype.itemsize)
            count = nbytes // dtype.itemsize + 1 if count is None else count
            return f"torch.empty({spell(count)}, {options})"
        shape, strides = spell(fake._meta.shape), spell(fake._meta.strides)
        if is_row_major(fake):
            return f"torch.empty({shape}, {options})"
        return f"torch.empty_strided({shape}, {strides}, {options})"

    def _plan_lines(self) -> Iterator[str]:
        """The lines that allocate the plan's buffers and launch its kernels.

        No saved value is written over, since backward may run twice.
        """
        plan = self._half.plan
        if words := max((len(launch.checks) for launch in plan.launches), default=0):
            yield f"errors = torch.zeros({words}, dtype=torch.int64, device=device)"
        for phase in plan.phases:
            for slot in phase.allocate:
                if slot not in self._names:
                    self._names[slot] = self._new("temp")
                yield f"{self._names[slot]} = {self._empty(slot)}"
            for number in range(phase.begin, phase.end):
                launch = plan.launches[number]
                about = kernel_provenance(self._half.computed[number])
                where = printable(short_lines(about["lines"]))
                yield printable(f"# {where} {', '.join(about['ops'])}")
                is_library = isinstance(launch.code, LibraryCall)
                yield from self._library_lines(launch) if is_library else self._launch(launch)
                for word, check in enumerate(launch.checks):
                    what = "division by zero" if check.size is None else "an index is out of range"
                    message = f"{what} at {ascii(where)[1:-1]}"[:_LONGEST_MESSAGE]
                    yield f"torch._assert_async(errors[{word}] == 0, {message!r})"
            freed = [self._names[slot] for slot in phase.release if slot >= plan.inputs]
            if freed and phase is not plan.phases[-1]:
                yield f"del {', '.join(freed)}"

    def _pointer(self, slot: int, offset: int, dtype: dtypes.DType) -> str:
        if dtype is self._types[slot] and same(offset, 0):
            return self._names[slot]
        further = "" if same(offset, 0) else f", {self._scope.spell(offset)}"
        return f"_at({self._names[slot]}, torch.{dtype.name}{further})"

    def _launch(self, launch: Launch) -> Iterator[str]:
        """The lines that launch one Triton kernel, which is added to the file."""
        scope = self._scope
        names = (
            self._pointers.get(launch.code, {}) if isinstance(launch.code, TritonFunction) else {}
        )
        kernel = scope.kernels.add(launch, names, scope.symbols, scope.spell)

        def spell(value: Any) -> str:
            return re.sub("|".join(SIDES.values()), r"tile['\g<0>']", scope.spell(value))

        programs, *scalars = map(spell, kernel.scalars)
        pointers: Any = [
            self._pointer(*at, dtype) for at, dtype in zip(launch.buffers, _buffer_types(launch))
        ]
        given = [
            kernel.name,
            programs,
            *launch.code_as(TritonFunction).arguments(pointers, "errors", scalars),
        ]
        tile = f"TILES[{kernel.name!r}]"
        if kernel.held is not None:
            tile = f"_holding({tile}, {spell(kernel.held)})"
        if kernel.conditions or any("tile[" in each for each in given):
            yield f"tile = {tile}"
            tile = "tile"
        if kernel.conditions:
            yield f"assert {' and '.join(map(spell, kernel.conditions))}"
        if kernel.plain is None:
            yield f"_launch({', '.join(given)}, **{tile})"
            return
        yield f"if _are_aligned({', '.join(given[2 + n] for n in kernel.needs_aligned)}):"
        yield f"    _launch_with_descriptors({', '.join(given)}, **{tile})"
        yield "else:"
        yield f"    _launch({', '.join([kernel.plain, *given[1:]])}, **TILES[{kernel.plain!r}])"

    def _library_lines(self, launch: Launch) -> Iterator[str]:
        call, spell = launch.code_as(LibraryCall), self._scope.spell
        function, places, keywords = in_pytorch(call.routine, call.operands, call.results)
        yield f"{function}("
        for place in places:
            slot, offset = launch.buffers[place]
            shape, strides, dtype = (call.operands + call.results)[place]
            start = self._pointer(slot, offset + launch.scalars[place], dtype)
            yield f"    _view({start}, {spell(shape)}, {spell(strides)}),"
        yield from (f"    {name}={value!r}," for name, value in keywords.items())
        yield ")"


def _buffer_types(launch: Launch) -> list[dtypes.DType]:
    if isinstance(launch.code, LibraryCall):
        return [x.dtype for x in (*launch.code.operands, *launch.code.results)]
    return [
        _POINTED[kind]
        for _, kind in launch.code_as(TritonFunction).signature[: len(launch.buffers)]
    ]
