"""Prints one program as a `torch.autograd.Function`, which calls an operator in each direction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...aot.backwards import Variant
from ...aot.program import Program
from ...core.storage import Storage
from ...core.tensor import Tensor
from ...ir.sym import same, same_shape
from ...report.joint import Half, JointView
from ...report.pointers import pointer_names
from ...runtime.plan import Launch
from .kernels import Kernels
from .operators import BufferVariable, Operator, Scope
from .text import Namer, Spell, commas, indented, laid_out


class Backward(NamedTuple):
    """One backward of an exported Function, for one choice of the results that have gradients."""

    arrived: list[int]  # the places, among the Function's results, of those that have gradients
    variant: Variant
    joint: JointView


class Function(NamedTuple):
    """One `autograd.Function` of the exported file.

    The first backward is for gradients of all results. Any others are for one result each.
    """

    program: Program
    joint: JointView
    backwards: list[Backward]
    returned: list[Tensor]  # fakes
    spell: Spell

    def launches(self) -> list[Launch]:
        halves = [self.joint.forward, *(each.joint.backward for each in self.backwards)]
        return [launch for half in halves if half is not None for launch in half.plan.launches]

    def is_alone(self, fake: Tensor) -> bool:
        """Whether a result shares its memory with no input, and no other result."""
        sharing = sum(other._storage is fake._storage for other in self.returned)
        return sharing == 1 and fake._storage in self.program.region.storages

    def source(self, suffix: str, sizes: list[str], tuned: str, kernels: Kernels) -> list[str]:
        """The class `_Function{suffix}`, and its operators."""
        scope = Scope(sizes, self.spell, self.program.context.sizes, kernels)
        return _Printer(self, suffix, scope).definitions(tuned)


class _Printer:
    """Prints one Function's class, and the operators that its `forward` and `backward` call."""

    def __init__(self, function: Function, suffix: str, scope: Scope) -> None:
        self._function, self._suffix, self._scope = function, suffix, scope
        self._region, self._operators = function.program.region, list[Operator]()
        self._new = Namer(scope.kernels.taken)
        names = [self._new(value.name) for value in function.joint.forward.inputs]
        self._inputs = list(map(BufferVariable, names, function.program.fakes))
        self._kept: list[BufferVariable] = []

    def definitions(self, tuned: str) -> list[str]:
        function, sizes = self._function, ", ".join(["device", *self._scope.sizes])
        arguments = ", ".join(["ctx", "sizes", *(x.name for x in self._inputs)])
        lines = [f'"""Tuned for {tuned}."""\n'] if tuned else []
        lines += ["@staticmethod", f"def forward({arguments}):"]
        lines += [indented([f"{sizes} = ctx.sizes = sizes", *self._forward()], 1)]
        if function.backwards:
            count = len(function.returned)
            grads = [self._new("grad" if count == 1 else f"grad{n}") for n in range(count)]
            lines += ["\n@staticmethod", "@torch.autograd.function.once_differentiable"]
            lines += [f"def backward({', '.join(['ctx', *grads])}):"]
            lines += [indented([f"{sizes} = ctx.sizes", *self._backward(grads)], 1)]
        head = f"@torch.compiler.allow_in_graph\nclass _Function{self._suffix}"
        operators = [text for operator in self._operators for text in operator.definitions()]
        return [f"{head}(torch.autograd.Function):\n{indented(lines, 1)}", *operators]

    def _call(
        self,
        name: str,
        joint: JointView,
        half: Half,
        inputs: Sequence[BufferVariable],
        wanted: dict[int, Tensor],
        written: Sequence[int] = (),
    ) -> tuple[list[str], list[BufferVariable]]:
        """Add an operator for a half's plan. Gives the lines that call it, and its outputs' variables.

        An output that is all of the tensor `wanted` at its place is allocated as that tensor.
        """
        plan, outputs = half.plan, dict[int, BufferVariable]()
        for place, slot in enumerate(plan.outputs):
            if slot < plan.inputs or slot in outputs:
                continue
            fake = wanted.get(place)
            is_whole = (
                fake is not None
                and same(fake._offset, 0)
                and fake.dtype is half.outputs[place].node.dtype
                and same(fake._meta.numel * fake.dtype.itemsize, plan.sizes[slot - plan.inputs])
                and not any(same(stride, 0) for stride in fake._meta.strides)
            )
            outputs[slot] = BufferVariable(
                self._new(half.output_names[place]), fake if is_whole else None
            )
        pointers = pointer_names(joint)
        operator = Operator(name, self._scope, half, pointers, inputs, outputs, written)
        self._operators.append(operator)
        return operator.call(), [outputs.get(slot) or inputs[slot] for slot in plan.outputs]

    def _as(self, fake: Tensor, buffer: BufferVariable, is_given: bool) -> str:
        """Python for a tensor that lies in a variable's memory."""
        spell, whole = self._scope.spell, buffer.fake
        name = laid_out(buffer.name, whole, spell) if is_given else buffer.name
        layout = fake._meta.shape + fake._meta.strides
        is_same = whole is not None and same_shape(whole._meta.shape + whole._meta.strides, layout)
        if is_same and same(fake._offset, 0):
            return name
        offset = "" if same(fake._offset, 0) else f", {spell(fake._offset)}"
        return f"_view({name}, {spell(fake._meta.shape)}, {spell(fake._meta.strides)}{offset})"

    def _forward(self) -> Iterator[str]:
        """The lines of `forward`: call its operator, save what the backwards read, and return."""
        function, region, joint = self._function, self._region, self._function.joint
        alone = {fake._storage: fake for fake in function.returned if function.is_alone(fake)}
        lines, outputs = self._call(
            f"_forward{self._suffix}",
            joint,
            joint.forward,
            self._inputs,
            _by_place(region.storages, alone),
            function.program.written,
        )
        yield from lines
        self._kept = [(self._inputs if k.is_source else outputs)[k.place] for k in region.saved]
        if function.backwards:
            yield f"ctx.save_for_backward({', '.join(self._saved())})"
            yield "ctx.set_materialize_grads(False)"
        buffers = dict(zip(region.source_storages, self._inputs))
        buffers |= dict(zip(region.storages, outputs))
        results, constant = [], []
        for fake in function.returned:
            buffer = buffers[fake._storage]
            name = self._as(fake, buffer, any(buffer is x for x in self._inputs))
            if name != buffer.name:
                # PyTorch lets no one change a Function's view in place: it is one only if it must be.
                view = f"{name}.detach()" if function.is_alone(fake) else name
                name = self._new("result")
                yield f"{name} = {view}"
            results.append(name)
            if all(fake is not other for other in region.outputs):
                constant.append(name)
        if constant:
            yield f"ctx.mark_non_differentiable({', '.join(constant)})"
        yield f"return {commas(results)}"

    def _saved(self) -> list[str]:
        places = [place for each in self._function.backwards for place in each.variant.uses]
        return list(dict.fromkeys(self._kept[place].name for place in places))

    def _backward(self, grads: list[str]) -> Iterator[str]:
        """The lines of `backward`: call the operators for the gradients that have arrived.

        A missing gradient is not taken as zeros, which times an infinity would be NaN.
        """
        whole, *parts = self._function.backwards
        nothing = f"(None,) * {1 + len(self._inputs)}"
        if saved := self._saved():
            yield f"{commas(saved)} = ctx.saved_tensors"
        *lines, gradients = self._gradients(f"_backward{self._suffix}", whole, grads)
        yield f"if {' and '.join(f'{grads[n]} is not None' for n in whole.arrived)}:"
        yield indented([*lines, f"return {gradients}"], 1)
        if parts:
            yield f"parts = [{nothing}]"
        for part in parts:
            (place,) = part.arrived
            name = f"_backward{self._suffix}_from_{place}"
            *lines, gradients = self._gradients(name, part, grads)
            yield f"if {grads[place]} is not None:"
            yield indented([*lines, f"parts.append(({gradients}))"], 1)
        yield "return tuple(map(_total, *parts))" if parts else f"return {nothing}"

    def _gradients(self, name: str, backward: Backward, grads: list[str]) -> list[str]:
        """The lines that call one backward, and last an expression for the arguments' gradients."""
        region, variant, half = self._region, backward.variant, backward.joint.backward
        assert half is not None
        arrivals = {
            tangent._storage: BufferVariable(grads[n], tangent)
            for output, tangent in zip(region.outputs, region.history.tangents)
            for n in backward.arrived
            if self._function.returned[n] is output
        }
        inputs = [*(self._kept[place] for place in variant.uses), *arrivals.values()]
        found = {fake._storage: fake for fake in variant.gradients if fake is not None}
        wanted = _by_place(variant.region.storages, found)
        lines, outputs = self._call(name, backward.joint, half, inputs, wanted)
        buffers = arrivals | dict(zip(variant.region.storages, outputs))
        gradients, texts = iter(variant.gradients), ["None"]  # the first is for the sizes
        for edge in region.edges:
            if (fake := None if edge is None else next(gradients)) is None:
                texts.append("None")
                continue
            buffer = buffers[fake._storage]
            texts.append(self._as(fake, buffer, any(buffer is x for x in inputs)))
        return [*lines, ", ".join(texts)]


def _by_place(storages: Sequence[Storage], fakes: dict[Storage, Tensor]) -> dict[int, Tensor]:
    return {place: fakes[x] for place, x in enumerate(storages) if x in fakes}
