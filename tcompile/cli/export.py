"""`tcompile export`: a function as one file that needs only torch and triton."""

from __future__ import annotations

import ast
import builtins
import inspect
import keyword
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..aot.program import Program
from ..aot.recording import Recording, count_numbers, decode
from ..core.tensor import Tensor
from ..ir.sym import SMALLEST
from ..report.dry import Options, backward_of
from ..report.explain import argument_names, module_of, tensor_names, weights_of
from ..report.joint import Joint
from ..report.stages import printable, short_place
from ..runtime.triton.corrections import _corrections
from ..version import __version__
from . import formulas
from .errors import UsageError, note
from .export_function import Function, Kernels, commas, indented
from .loading import Subject
from .sizes import Family, Probe, Prober, result_tensors
from .specs import Inputs, TensorSpec

MOST_EMBEDDED = 1 << 14  # elements of a constant
MOST_IN_FAMILY = 6  # Functions, each for a range of sizes
LARGEST_COVERED = 1 << 16  # beyond this size, no Function is added
_RUNTIME = Path(__file__).with_name("export_runtime.txt")
_MODULES = {"torch", "triton", "tl", "libdevice", "math", "os"}
_LOCALS = re.compile(
    r"_.*|ctx|device|errors|sizes|weights|inf|nan|(s|f|t|y|dy|saved|given|in)\d+|.*_\d+"
)


class _Code(str):
    """Shows as itself inside a container's `repr`."""

    __repr__ = str.__str__


def _literal(value: Any) -> str:
    """Python for a value, in which strings stay strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if not isinstance(value, int | float | str | bytes | None):
        raise UsageError(f"a {type(value).__name__} cannot be written into the exported file")
    return repr(value)


class _Case(NamedTuple):
    """A Function, and how the public function calls it."""

    probe: Probe
    function: Function
    given: list[str]
    returned: list[int]  # the ids of the probe's tensors that it returns
    conditions: list[str]
    limits: list[str]  # those for 32-bit offsets; no case is added for sizes beyond them


class Export:
    def __init__(self, subject: Subject, inputs: Inputs, options: Options, name: str) -> None:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{name!r} cannot be a function's name; choose one with --name")
        self._subject, self._inputs, self._options, self._name = subject, inputs, options, name
        self._prober = Prober(subject, inputs)
        self._taken = {*_MODULES, *vars(builtins), *keyword.kwlist}
        self._arguments = [
            self._local(own) for own in argument_names(subject.function, len(inputs.specs))
        ]
        self._sizes = {own: self._local(own) for own in inputs.sizes}
        self._weights = weights_of(module_of(subject.function))
        self.kernels = Kernels(options.target, {name, *self._taken})
        self._checks: dict[str, None] = {}
        self._constants: dict[str, str] = {}
        self._cases: list[str] = []
        self._functions: list[str] = []

    def _local(self, wanted: str) -> str:
        name = wanted if wanted.isidentifier() and not _LOCALS.fullmatch(wanted) else "value"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def source(self) -> str:
        example = self._prober.run(self._inputs.sizes)
        self._refuse_the_impossible(example)
        if example.run.obstacle is not None:
            note(f"the file has the tensors' arithmetic only, and not this: {example.run.obstacle}")
        if not self._inputs.sizes and (again := self._prober.at({})) is not None:
            rows = [probe.recording.numbers for probe in (example, again)]
            if again.form != example.form or rows[0] != rows[1]:
                raise UsageError(f"{self._subject.name} records other numbers on each call")
        for family in self._prober.families():
            self._add_family(family)
        return self._assembled()

    def _refuse_the_impossible(self, probe: Probe) -> None:
        run, name = probe.run, self._subject.name
        if run.breaks:
            where = short_place(run.breaks[0]._asdict())
            raise UsageError(f"{name} is not one graph: at {where}, {run.breaks[0].reason}")
        if not run.parts or not any(isinstance(x, Tensor) for x in probe.args):
            raise UsageError(f"{name} computes nothing from a tensor among its inputs")
        if run.old_grads:
            raise UsageError(f"{name} sets .grad itself; export the function that gives the loss")

    def _add_family(self, family: Family) -> None:
        """Kernels hold for a range of sizes, so cases are added until the probes are covered."""
        self._refuse_the_impossible(family.probes[0])
        limit = max(LARGEST_COVERED, *self._inputs.sizes.values(), 0)
        waiting = [p for p in family.probes if max(p.sizes.values(), default=0) <= limit]
        waiting.sort(key=lambda probe: math.prod(probe.sizes.values()))
        candidates = family.probes[:1]

        def left_by(case: _Case) -> list[Probe]:
            tests = [" and ".join(each) or "True" for each in (case.limits, case.conditions)]
            missed = f"({tests[0]}) and not ({tests[1]})"
            return [p for p in waiting if formulas.evaluate(missed, self._point(p))]

        for _ in range(MOST_IN_FAMILY):
            case = min((self._case(family, p) for p in candidates), key=lambda c: len(left_by(c)))
            self._add_function(case)
            if not (waiting := left_by(case)):
                break
            places = dict.fromkeys([len(waiting) - 1, len(waiting) // 2, 0])
            candidates = [waiting[place] for place in places]

    def _point(self, probe: Probe) -> dict[str, int]:
        return {self._sizes[name]: value for name, value in probe.sizes.items()}

    def _case(self, family: Family, probe: Probe) -> _Case:
        part, name = probe.run.parts[0], self._subject.name
        program = self._options.compile(part, [p.recording for p in family.probes])
        if program is None:
            raise UsageError(f"{name} uses an operator that no graph can express")
        if program.rebased or program.leaves:
            raise UsageError(f"{name} changes the autograd history of a tensor from outside")
        symbols, assumed = self._derive(program, family)

        def spell(value: Any) -> str:
            def meaning(match: re.Match[str]) -> str:
                return f"({symbols.get(match[0]) or f'math.{match[0]}'})"

            text = value if isinstance(value, str) else repr(value)
            return ast.unparse(ast.parse(re.sub(r"\b([sf]\d+|inf|nan)\b", meaning, text)))

        fake_of = dict(zip(map(id, part.outputs), program.fakes[len(part.inputs) :]))
        results = [id(x) for x in result_tensors(probe.run.result)[1]]
        returned = {key: fake_of[key] for key in results if key in fake_of}
        arrived = tuple(any(x is y for y in returned.values()) for x in program.region.outputs)
        variant, guards = backward_of(program.region, arrived)
        if any(arrived) and variant is None:
            raise UsageError(f"the backward of {name} cannot be one graph")
        given = [self._expression(x, probe) for x in part.inputs]
        names = [x if x.isidentifier() else f"in{n}" for n, x in enumerate(given)]
        backward = variant.region if variant else None
        joint = Joint(program.region, backward, self._options.target, names)

        conditions = [f"{self._sizes[own]} == {n}" for own, n in family.pinned.items()]
        for own, special in family.excluded.items():
            conditions.append(f"{self._sizes[own]} >= {SMALLEST}")
            conditions += [f"{self._sizes[own]} != {n}" for n in special if n >= SMALLEST]
        conditions += map(spell, [*assumed, *program.context.sizes.guards, *guards])
        function = Function(program, joint, variant, list(returned.values()), spell)
        limits = [each for each in conditions if re.search(r"< 21474\d{5}$", each)]
        return _Case(
            probe, function, given, list(returned), formulas.simplified(conditions), limits
        )

    def _add_function(self, case: _Case) -> None:
        name, probe = f"_Function{len(self._functions)}", case.probe
        sizes = ", ".join(["device", *self._sizes.values()])
        tuned = ", ".join(f"{own}={n}" for own, n in self._point(probe).items())
        self._functions.append(case.function.source(name, sizes, tuned, self.kernels))

        def result(x: Tensor) -> _Code:
            is_computed = id(x) in case.returned
            return _Code(
                f"y{case.returned.index(id(x))}" if is_computed else self._expression(x, probe)
            )

        template, tensors, numbers = result_tensors(probe.run.result)
        given = [f"({sizes})" if self._sizes else sizes, *case.given]
        outputs = commas([f"y{n}" for n in range(len(case.returned))])
        text = (
            f"{outputs} = {name}.apply{_bracketed(given, ', ')}\n"
            f"return {_literal(decode(template, map(result, tensors), iter(numbers)))}"
        )
        test = _bracketed(case.conditions, " and ")
        test = test if "\n" in test else test[1:-1]
        self._cases.append(f"if {test}:\n{indented([text], 1)}" if test else text)

    def _derive(self, program: Program, family: Family) -> tuple[dict[str, str], list[str]]:
        """A formula in the free sizes for each of the program's symbols, and what those assume."""
        free = [self._sizes[name] for name in family.excluded]
        points = [{name: self._point(p)[name] for name in free} for p in family.probes]
        rows = [probe.recording.numbers for probe in family.probes]
        found, conditions = dict[str, str](), []
        for symbol, (place, scale) in program.symbols.sources.items():
            whole = [text for name, text in found.items() if name.startswith("s")]
            text = formulas.formula([row[place] for row in rows], points, whole)
            if text is None:
                raise self._underived(family, place)
            found[symbol] = text if scale == 1 else f"({text}) // {scale}"
            conditions += formulas.exactness(text, points)
            if scale > 1:
                conditions.append(f"({text}) % {scale} == 0")
            if symbol.startswith("s"):  # a size; floats are f0, f1 and so on
                conditions.append(f"{symbol} >= {SMALLEST}")
        if len(set(rows)) > 1 and not found:
            raise UsageError(
                f"an operator in {self._subject.name} needs its sizes as numbers; add --fixed"
            )
        return found, conditions

    def _underived(self, family: Family, place: int) -> UsageError:
        first = family.probes[0]
        value = first.recording.numbers[place]
        other = next(p for p in family.probes if p.recording.numbers[place] != value)
        one, two = (", ".join(f"{k}={n}" for k, n in p.sizes.items()) for p in (first, other))
        return UsageError(
            f"{_user_of(first.recording, place)} is {value} at {one} and "
            f"{other.recording.numbers[place]} at {two}, by no formula that export knows. "
            "Compute it from tensors, or give the size as a number, with --fixed"
        )

    def _expression(self, tensor: Tensor, probe: Probe) -> str:
        """How the public function gets a tensor that the graph reads."""
        for name, argument in zip(self._arguments, probe.args):
            if argument is tensor:
                return name
        if id(tensor) in probe.run.keys:
            return "_random_key(device)"
        if id(tensor) in self._weights:
            own = self._weights[id(tensor)]
            self._check(own, f"weights[{own!r}]", tensor, tuple(tensor.shape))
            return f"weights[{own!r}]"
        name = tensor_names(self._subject.function, ()).get(id(tensor), "a tensor from outside")
        hollow, written = tensor._storage.owner is None, probe.run.changes(tensor)
        if tensor.requires_grad or hollow or written or tensor.numel() > MOST_EMBEDDED:
            raise UsageError(
                f"{self._subject.name} reads {name} ({tensor._meta}), which is trained, changed or "
                "too large to write into the file; pass it as an input, or export its module"
            )
        values, dtype = _literal(tensor.flatten().tolist()), tensor.dtype.name
        text = f"torch.tensor({values}, dtype=torch.{dtype}).reshape({tuple(tensor.shape)})"
        return self._constants.setdefault(text, f"_CONSTANT{len(self._constants)}") + ".to(device)"

    def _check(self, name: str, code: str, like: Any, shape: tuple[Any, ...]) -> None:
        trained = like.is_trained if isinstance(like, TensorSpec) else like.requires_grad
        line = f"_check({name!r}, {code}, torch.{like.dtype.name}, {shape!r}, {trained}, sizes)"
        self._checks[line] = None

    def _public_function(self) -> str:
        of_weights, self._checks = list(self._checks), {}
        for name, spec in zip(self._arguments, self._inputs.specs):
            if isinstance(spec, TensorSpec):
                self._check(name, name, spec, spec.shape)
            else:
                self._checks[f"_check_value({name!r}, {name}, {_literal(spec)})"] = None
        lines = ["sizes = {}", *self._checks]
        lines += ["weights = _named(weights)", *of_weights] if of_weights else []
        lines += ['device = sizes.pop("the device")']
        lines += [f"{name} = sizes[{own!r}]" for own, name in self._sizes.items()]
        lines += self._cases
        if self._sizes:
            lines += ['raise ValueError(f"no kernels were exported for the sizes {sizes}")']
        parameters = ", ".join(self._arguments + ["weights"] * bool(of_weights))
        if of_weights:
            about = "`weights` is a module, or a dict, with the original's parameters and buffers."
            lines.insert(0, f'"""{about}"""')
        return f"def {self._name}({parameters}):\n{indented(lines, 1)}"

    def _assembled(self) -> str:
        target, origin = self._options.target, os.path.basename(self._subject.file or "a module")
        options = {"enable_fp_fusion": False}
        options |= {} if target.startswith("gfx") else {"enable_reflect_ftz": False}
        head = [
            printable(
                f"# {self._subject.name}, from {origin}: forward and backward, for {target}."
            ),
            f"# Exported by tcompile {__version__}. It needs only torch and triton.\n",
            "import math\nimport os\n",
            *self.kernels.imports,
            f"\n__all__ = [{self._name!r}]\n",
            '_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")',
            f"_OPTIONS = {options}  # so that a recomputed value has the same bits",
            *(f"{name} = {text}" for text, name in self._constants.items()),
        ]
        rest = [*self._functions, *self.kernels.definitions, _RUNTIME.read_text("utf-8").rstrip()]
        rest.append(inspect.getsource(_corrections))
        if self._name in _outer_names("\n".join(rest)):
            raise UsageError(f"the file has its own use for {self._name!r}; add --name")
        return "\n\n\n".join(["\n".join(head), self._public_function(), *rest])


def _outer_names(source: str) -> set[str]:
    tree = ast.parse(source)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    defined = {getattr(statement, "name", "") for statement in tree.body}
    return _MODULES | defined | used.intersection(vars(builtins)) | {"_INTERPRETED", "_OPTIONS"}


def _bracketed(items: list[str], between: str) -> str:
    if len(line := between.join(items)) <= 80:
        return f"({line})"
    between = ",\n" if between == ", " else f"\n{between.lstrip()}"
    return f"(\n{indented([between.join(items)], 1)}\n)"


def _user_of(recording: Recording, place: int) -> str:
    """Says which call has the number at this place."""
    place -= sum(count_numbers(given.layout) for given in recording.structure.inputs)
    for call, origin in zip(recording.structure.calls, recording.origins) if place >= 0 else ():
        place -= count_numbers(call.arguments)
        if place < 0 and origin is not None:
            where = short_place({"file": origin[0], "line": origin[1]})
            return f"a number given to {call.operator.__name__.strip('_')} at {where}"
    return "a size of a tensor from outside"
