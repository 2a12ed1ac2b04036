"""Chooses the Functions that cover the free sizes, and puts the file together."""

from __future__ import annotations

import ast
import builtins
import functools
import hashlib
import itertools
import keyword
import math
import os
import re
from typing import Any, NamedTuple

from ...aot.program import Program
from ...aot.recording import Recording, count_numbers, decode
from ...codegen.triton.tunable import is_tunable
from ...core.tensor import Tensor
from ...ir.layout import Shape
from ...ir.sym import SMALLEST
from ...report.dry import Options, backward_of
from ...report.explain import argument_names, module_of, tensor_names, weights_of
from ...report.joint import JointView
from ...report.stages import printable, short_place
from ...runtime.triton.toolchain import without_comments
from ...schedule.kernel import Kernel
from ...schedule.step import Bundle
from ...version import __version__
from ..errors import UsageError, note
from ..loading import Subject
from ..sizes import Family, Probe, Prober, result_tensors
from ..specs import Inputs, TensorSpec
from . import formulas
from .function import Backward, Function
from .kernels import Kernels
from .layouts import followed_orders
from .ones import serves
from .runtime import helpers_for
from .text import commas, indented

MOST_EMBEDDED = 1 << 14  # elements of a constant
MOST_IN_FAMILY = 6  # Functions, each for a range of sizes
LARGEST_COVERED = 1 << 16  # beyond this size, no Function is added
WIDEST_BLOCK = 1 << 20  # Triton's limit
_LIMIT = re.compile(rf"(?!not ).* (< 21474\d{{5}}|<= {WIDEST_BLOCK})")
_IMPORTS = {name: f"import {name}" for name in ("contextlib", "math", "os", "re")}
_IMPORTS |= {"mock": "from unittest import mock"}
_MODULES = {"torch", "triton", "tl", "libdevice", *_IMPORTS}
_GLOBALS = {"Tensor", "Any", "TILES"}
_OWN_LOCALS = {"ctx", "device", "errors", "sizes", "tensors", "changed", "each", "tile", "parts"}
_LOCALS = re.compile(r"_.*|weights|inf|nan|(s|f|y|in)\d+|.*_\d+|.*BLOCK_.*|library_.*")


class _Code(str):
    """Source text, which `repr` shows without quotes."""

    __repr__ = str.__str__


def _literal(value: object) -> str:
    """Python for a value, in which strings stay strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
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
    limits: list[str]  # for 32-bit offsets and the widest block; no case is added beyond them
    symbols: dict[str, str]  # the formula for each of the program's


class Export:
    """Writes a function as a standalone file of Triton kernels. `source()` gives its text."""

    def __init__(self, subject: Subject, inputs: Inputs, options: Options, name: str) -> None:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{name!r} cannot be a function's name; choose one with --name")
        self._subject, self._inputs, self._options, self._name = subject, inputs, options, name
        self._prober = Prober(subject, inputs)
        self._taken = {*_MODULES, *_GLOBALS, *_OWN_LOCALS, *vars(builtins), *keyword.kwlist}
        self._arguments = [
            self._local(own) for own in argument_names(subject.function, len(inputs.specs))
        ]
        self._sizes = {own: self._local(own) for own in inputs.sizes}
        self._weights = weights_of(module_of(subject.function))
        # A Function's own variables may have the names of the public function's arguments.
        self.kernels = Kernels(options.target, {name, *self._taken}.difference(self._arguments))
        self._checks: dict[str, None] = {}
        self._constants: dict[str, str] = {}
        self._cases: list[str] = []
        self._functions: list[str] = []
        self._orders: dict[int, tuple[int, list[Shape]]] = {}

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
        self._orders = followed_orders(self._subject, self._inputs, example)
        general, *special = self._prober.families()
        cases = self._cover(general)
        ordinary = self._where_one_is_ordinary(cases, special)
        self._add_functions(general, cases, ordinary)
        for family in special:
            if not _pins_to_one(family, ordinary):
                self._add_functions(family, self._cover(family), [])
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

    def _cover(self, family: Family) -> list[_Case]:
        """Choose cases that between them serve the family's probes: one if possible, or else several.

        A case's kernels hold only for a range of sizes.
        """
        self._refuse_the_impossible(family.probes[0])
        limit = max(LARGEST_COVERED, *self._inputs.sizes.values(), 0)
        first = self._case(family, family.probes[0])
        probes = [p for p in family.probes if max(p.sizes.values(), default=0) <= limit]
        probes = [p for p in probes if self._holds(first.limits, p)]
        probes.sort(key=lambda probe: math.prod(probe.sizes.values()))
        case_at = functools.cache(lambda place: self._case(family, probes[place]))

        def left_by(cases: list[_Case]) -> list[int]:
            def is_left(probe: Probe) -> bool:
                is_owed = self._holds(first.conditions, probe) or self._within_limits(cases, probe)
                return is_owed and not any(self._holds(case.conditions, probe) for case in cases)

            return [place for place, probe in enumerate(probes) if is_left(probe)]

        # Kernels that were chosen for smaller sizes than were given may be slow at those.
        given = first.probe.sizes.items()
        larger = [n for n in left_by([first]) if all(probes[n].sizes[k] >= v for k, v in given)]
        if larger:
            for place in (larger[len(larger) // 2], larger[-1]):
                if not left_by([case_at(place)]):
                    return [case_at(place)]
        cases = [first]
        while (left := left_by(cases)) and len(cases) < MOST_IN_FAMILY:
            tried = map(case_at, (left[-1], left[len(left) // 2], left[0]))
            cases.append(min(tried, key=lambda case: len(left_by([*cases, case]))))
        return cases

    def _holds(self, conditions: list[str], probe: Probe) -> bool:
        return formulas.evaluate(" and ".join(conditions) or "True", self._point(probe))

    def _within_limits(self, cases: list[_Case], probe: Probe) -> bool:
        return all(self._holds(case.limits, probe) for case in cases)

    def _where_one_is_ordinary(self, cases: list[_Case], special: list[Family]) -> list[str]:
        """The free sizes for which the general cases serve 1 too, alone and in any combination."""

        def is_served(probe: Probe) -> bool:
            point = self._point(probe)
            for case in cases:
                if self._holds(case.conditions, probe):
                    symbols = {s: formulas.evaluate(x, point) for s, x in case.symbols.items()}
                    return serves(case.function, case.probe, probe, symbols)
            return not self._within_limits(cases, probe)

        def are_served(names: tuple[str, ...]) -> bool:
            found = [each for each in special if each.pinned == dict.fromkeys(names, 1)]
            try:
                return bool(found) and all(map(is_served, found[0].probes))
            except (ArithmeticError, ValueError):  # a formula that has no value at 1
                return False

        ordinary: list[str] = []
        for name in self._sizes:
            counts = range(len(ordinary) + 1)
            groups = (group for n in counts for group in itertools.combinations(ordinary, n))
            if all(are_served((*group, name)) for group in groups):
                ordinary.append(name)
        return ordinary

    def _point(self, probe: Probe) -> dict[str, int]:
        return {self._sizes[name]: value for name, value in probe.sizes.items()}

    def _case(self, family: Family, probe: Probe) -> _Case:
        """Compile the family at one probe's sizes, and find the conditions under which that holds."""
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
        names = [self._input_name(x, probe) for x in part.inputs]
        # From here on, a size that is 1 changes no shape, and so no meaning.
        program.context.sizes.one_is_ordinary = lambda size: True
        backwards, guards = self._backwards(program, list(returned.values()), names)
        target = self._options.target
        joint = backwards[0].joint if backwards else JointView(program.region, None, target, names)

        function = Function(program, joint, backwards, list(returned.values()), spell)
        guards += [*program.context.sizes.guards, *_guards_on_widths(function)]
        conditions = list(map(spell, [*assumed, *guards]))
        limits = list(filter(_LIMIT.fullmatch, conditions))
        given = [self._expression(x, probe) for x in part.inputs]
        return _Case(probe, function, given, list(returned), conditions, limits, symbols)

    def _backwards(
        self, program: Program, returned: list[Tensor], names: list[str]
    ) -> tuple[list[Backward], list[str]]:
        """The backwards to export, and the guards that they add.

        One is for gradients of all results. If there are several results, each has its own too.
        """
        region, backwards, guards = program.region, [], []
        trained = [n for n, y in enumerate(returned) if any(x is y for x in region.outputs)]
        choices = [trained] if trained else []
        if len(trained) > 1:
            choices += [[n] for n in trained]
        for places in choices:
            arrived = tuple(any(x is returned[n] for n in places) for x in region.outputs)
            variant, own = backward_of(region, arrived)
            if variant is None:
                raise UsageError(f"the backward of {self._subject.name} cannot be one graph")
            joint = JointView(region, variant, self._options.target, names)
            joint.name_gradients(variant)
            backwards.append(Backward(places, variant, joint))
            guards += own
        return backwards, guards

    def _add_functions(self, family: Family, cases: list[_Case], ordinary: list[str]) -> None:
        conditions = [f"{self._sizes[own]} == {n}" for own, n in family.pinned.items()]
        for own, special in family.excluded.items():
            conditions.append(f"{self._sizes[own]} >= {1 if own in ordinary else SMALLEST}")
            conditions += [f"{self._sizes[own]} != {n}" for n in special if n >= SMALLEST]
        for case in cases:
            self._add_function(case, formulas.simplified(conditions + case.conditions))

    def _add_function(self, case: _Case, conditions: list[str]) -> None:
        """Add a case's Function, and the public function's branch that calls it."""
        suffix, probe, function = str(len(self._cases) or ""), case.probe, case.function
        free = list(self._sizes.values())
        tuned = ", ".join(f"{own}={n}" for own, n in self._point(probe).items())
        self._functions += function.source(suffix, free, tuned, self.kernels)
        template, tensors, numbers = result_tensors(probe.run.result)
        given = [f"({', '.join(['device', *free])})" if free else "device", *case.given]
        outputs = commas([f"y{n}" for n in range(len(case.returned))])
        lines, results = [f"{outputs} = _Function{suffix}.apply{_bracketed(given, ', ')}"], []
        for place, x in enumerate(tensors):
            if id(x) not in case.returned:
                results.append(_Code(self._expression(x, probe)))
                continue
            number = case.returned.index(id(x))
            is_new = f"y{number}" not in results
            if is_new and place in self._orders and function.is_alone(function.returned[number]):
                argument, orders = self._orders[place]
                like = ", ".join([self._arguments[argument], *map(repr, orders)])
                lines.append(f"y{number} = _ordered_like(y{number}, {like})")
            results.append(_Code(f"y{number}"))
        lines.append(f"return {_literal(decode(template, iter(results), iter(numbers)))}")
        test = _bracketed(conditions, " and ")
        test = test if "\n" in test else test[1:-1]
        self._cases.append(f"if {test}:\n{indented(lines, 1)}" if test else "\n".join(lines))

    def _input_name(self, tensor: Tensor, probe: Probe) -> str:
        """An input's name, as `inspect` shows it."""
        names = dict(zip(map(id, probe.args), self._arguments)) | self._weights
        return names.get(id(tensor), "key" if id(tensor) in probe.run.keys else "constant")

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
            # Floats are f0, f1 and so on. A product of free sizes is 1 only where a probe shows it.
            is_product = scale == 1 and set(text.split(" * ")) <= set(free)
            if symbol.startswith("s") and not is_product:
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
        values = ['sizes.pop("the device")', *(f"sizes[{own!r}]" for own in self._sizes)]
        lines += [f"{', '.join(['device', *self._sizes.values()])} = {', '.join(values)}"]
        lines += self._cases
        if self._sizes:
            lines += ['raise ValueError(f"no kernels were exported for the sizes {sizes}")']
        parameters = ", ".join([*self._arguments, "weights"] if of_weights else self._arguments)
        if of_weights:
            about = "`weights` is a module, or a dict, with the original's parameters and buffers."
            lines.insert(0, f'"""{about}"""')
        return f"def {self._name}({parameters}):\n{indented(lines, 1)}"

    def _assembled(self) -> str:
        """The whole file: imports and settings, the public function, Functions, kernels and helpers."""
        target, origin = self._options.target, os.path.basename(self._subject.file or "a module")
        options = {"enable_fp_fusion": False}
        options |= {} if target.startswith("gfx") else {"enable_reflect_ftz": False}
        rest = [*self._functions, *self.kernels.definitions]
        if "libdevice." in without_comments("\n".join(rest)):
            rest.append("if _INTERPRETED:\n    libdevice = _Libdevice()")
        public = self._public_function()
        # The `if _INTERPRETED:` statement goes last, since it uses a helper's class.
        rest = [*rest, *helpers_for(without_comments("\n".join([public, *rest])))]
        rest.sort(key=lambda text: text.startswith("if "))
        if self._name in _outer_names("\n".join(rest)):
            raise UsageError(f"the file has its own use for {self._name!r}; add --name")
        code = "\n".join(["os re", public, *rest])
        if "def library_" in code:
            self.kernels.imports["from typing import Any"] = None
        digest = hashlib.sha256("".join(rest).encode(errors="replace")).hexdigest()[:8]
        head = [
            printable(
                f"# {self._subject.name}, from {origin}: forward and backward, for {target}."
            ),
            f"# Exported by tcompile {__version__}. It needs only torch and triton.\n",
            *(line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\b", code)),
            "",
            *self.kernels.imports,
            f"from torch import Tensor\n\n__all__ = [{self._name!r}]\n",
            self.kernels.table(),
            '_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")',
            f"_OPTIONS = {options}  # so that a recomputed value has the same bits",
            f'_LIBRARY = re.sub(r"\\W", "_", f"tcompile_{{__name__}}_{digest}", flags=re.ASCII)',
            *(f"{name} = {text}" for text, name in self._constants.items()),
        ]
        return "\n\n\n".join(["\n".join(head), public, *rest])


def _guards_on_widths(function: Function) -> list[str]:
    """The conditions on the lengths of rows that tiles must hold.

    A tunable tile is widened at its launch, as far as Triton allows. Others stay as they are.
    """
    widths = list(function.program.context.sizes.widths)
    jobs = [x.job for x in function.launches() if isinstance(x.job, Kernel | Bundle)]
    if not all(map(is_tunable, jobs)):
        return widths
    return [f"{each.rpartition(' <= ')[0]} <= {WIDEST_BLOCK}" for each in widths]


def _pins_to_one(family: Family, names: list[str]) -> bool:
    """Whether the family pins only sizes among `names`, and pins them to 1."""
    return all(name in names and n == 1 for name, n in family.pinned.items())


def _outer_names(source: str) -> set[str]:
    tree = ast.parse(source)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    defined = {getattr(statement, "name", "") for statement in tree.body}
    own = {"_INTERPRETED", "_OPTIONS", "_LIBRARY"}
    return _MODULES | defined | used.intersection(vars(builtins)) | _GLOBALS | own


def _bracketed(items: list[str], between: str) -> str:
    if len(line := between.join(items)) <= 80:
        return f"({line})"
    between = ",\n" if between == ", " else f"\n{between.lstrip()}"
    return f"(\n{indented([between.join(items)], 1)}\n)"


def _user_of(recording: Recording, place: int) -> str:
    """Says which call has the number at this place."""
    place -= sum(count_numbers(given.layout) for given in recording.structure.inputs)
    if place >= 0:
        for call, origin in zip(recording.structure.calls, recording.origins):
            place -= count_numbers(call.arguments)
            if place < 0 and origin is not None:
                where = short_place({"file": origin[0], "line": origin[1]})
                return f"a number given to {call.operator.__name__.strip('_')} at {where}"
    return "a size of a tensor from outside"
