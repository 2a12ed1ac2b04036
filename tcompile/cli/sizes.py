"""Free sizes. The user's code sees plain ints, so it is recorded at many sizes and compared."""

from __future__ import annotations

import ast
import itertools
import linecache
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout, suppress
from io import StringIO
from typing import Any, NamedTuple

from ..aot.recording import Recording, Unrecordable, encode, tensors_in
from ..capture.effects import Effect
from ..core.tensor import Tensor
from ..ir.dtypes import INTEGER
from ..ir.sym import SMALLEST
from ..report.dry import DryRun
from .errors import UsageError, UserCodeError, users_code
from .loading import Subject, hollow_arguments
from .specs import Inputs, TensorSpec

Sizes = dict[str, int]
SMALL = 8  # up to here, a size may need a graph of its own: `batch // 2` can be 1
MOST_SPECIAL = 3  # such sizes, for one name
MOST_CASES = 16
LEAST_PROBES = 4  # fewer values than this show no rule
_FAR = (17, 33, 64, 96, 100, 257, 1000, 1024, 4096, 4099, 65536, 1_000_003, 2**24, 2**30 + 1)


class Probe(NamedTuple):
    """One dry run of the function, at one choice of the free sizes."""

    sizes: Sizes
    run: DryRun
    args: list[Any]
    form: tuple[Any, ...]  # equal for runs that differ only in their numbers
    results: list[Any]  # what each operator's results were like, apart from their sizes

    @property
    def recording(self) -> Recording:
        return self.run.parts[0].recording


class Family(NamedTuple):
    """Runs that one symbolic graph can serve. The first is nearest to the sizes that were given."""

    pinned: Sizes
    excluded: dict[str, list[int]]  # for each free name, the sizes that are other families'
    probes: list[Probe]


class _Run(DryRun):
    """Notes what sizes of 1 can change unseen: a result's rank, and whether it is a view."""

    def __init__(self, function: Callable[..., Any], fullgraph: bool) -> None:
        super().__init__(function, fullgraph)
        self._results: list[tuple[int, bool]] = []
        self._has_writes = False

    def record(
        self,
        operator: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        effect: Effect | None = None,
    ) -> Any:
        result = super().record(operator, args, kwargs, effect)
        given = [x._storage for x in tensors_in([*args, *kwargs.values()])]
        self._results += [(x.ndim, x._storage in given) for x in tensors_in(result)]
        self._has_writes |= self.position().writes > 0
        return result

    def results(self) -> list[Any]:
        """Each result's rank, and whether it is a view, which matters only if the call writes."""
        return [(rank, is_view and self._has_writes) for rank, is_view in self._results]


class Prober:
    """Dry-runs a function at many sizes, to learn which of them record the same graph."""

    def __init__(self, subject: Subject, inputs: Inputs) -> None:
        self.subject, self.inputs = subject, inputs
        self._probes: dict[tuple[int, ...], Probe | None] = {}

    def run(self, sizes: Sizes, fullgraph: bool = False, observe: bool = True) -> Probe:
        args = hollow_arguments(self.inputs.specs, sizes)
        run = _Run(self.subject.function, fullgraph)
        with users_code(), redirect_stdout(StringIO()):
            positional, keywords = self.inputs.arguments(args)
            run.call(positional, observe and self.subject.is_observable, keywords)
        return Probe(sizes, run, args, _form(run), run.results())

    def at(self, sizes: Sizes) -> Probe | None:
        """The run at these sizes, or None if the function does not take them."""
        key = tuple(sizes.values())
        if key not in self._probes:
            self._probes[key] = None
            with suppress(UserCodeError):
                self._probes[key] = self.run(sizes, observe=False)
        return self._probes[key]

    def nearby(self, name: str, sizes: Sizes) -> Iterator[Probe]:
        n = sizes[name]
        for value in dict.fromkeys([2 * n, 3 * n, n + 1, n // 2, n - 1, n // 4, n + 3]):
            if value > 1 and (probe := self.at(sizes | {name: value})) is not None:
                yield probe

    def like(self, example: Probe) -> list[Recording]:
        """Enough other recordings to make each named size a symbol."""
        if not example.run.parts:
            return []
        found = []
        for name in example.sizes:
            alike = (p for p in self.nearby(name, example.sizes) if p.form == example.form)
            some = [probe.recording for probe in itertools.islice(alike, 3)]
            if not some:
                raise UsageError(
                    f"{name} cannot be symbolic: at sizes near {example.sizes[name]}, "
                    f"{self.subject.name} fails or records another graph"
                )
            found += some
        return found

    def families(self) -> list[Family]:
        """One for general sizes, and one for each way to be at a small size that is special."""
        base, special = dict(self.inputs.sizes), {}
        for name in base:
            line = self._line(name, base)
            usual = Counter(probe.form for probe in line).most_common(1)[0][0]
            special[name] = [probe.sizes[name] for probe in line if probe.form != usual]
            general = [probe.sizes[name] for probe in line if probe.form == usual]
            if len(special[name]) > MOST_SPECIAL or any(n > SMALL for n in special[name]):
                raise self._unlike(name, special[name][-1], general[0])
            if len(general) < LEAST_PROBES:
                raise UsageError(f"{name} cannot be free: {self.subject.name} takes too few sizes")
            base[name] = min(general, key=lambda n: abs(n - base[name]))
        families = []
        choices = itertools.product(*([None, *special[name]] for name in base))
        for values in sorted(choices, key=lambda values: -values.count(None))[:MOST_CASES]:
            pinned = {name: n for name, n in zip(base, values) if n is not None}
            excluded = {name: special[name] for name in base if name not in pinned}
            if (first := self.at(base | pinned)) is not None:
                families.append(Family(pinned, excluded, self._members(first, excluded)))
        return families

    def _members(self, first: Probe, excluded: dict[str, list[int]]) -> list[Probe]:
        probes = [first]
        lines = {name: self._line(name, first.sizes) for name in excluded}
        values = [
            [p.sizes[name] for p in line if p.sizes[name] not in excluded[name]]
            for name, line in lines.items()
        ]
        probes += [p for name in lines for p in lines[name] if p.sizes[name] not in excluded[name]]
        if len(values) > 1:  # also where several sizes change together, in step and against it
            for shares in itertools.islice(
                itertools.product((0, 0.4, 0.7), repeat=len(values)), 27
            ):
                point = {k: own[int(s * len(own))] for k, own, s in zip(lines, values, shares)}
                probes += filter(None, [self.at(first.sizes | point)])
        for probe in probes:
            if probe.form != first.form:
                name = next(k for k in lines if probe.sizes[k] != first.sizes[k])
                raise self._unlike(name, first.sizes[name], probe.sizes[name])
        return list({id(probe): probe for probe in probes}.values())

    def _line(self, name: str, sizes: Sizes) -> list[Probe]:
        """The probes at many values of one size, with the others fixed.

        They go from the smallest up, so that a Python loop over the size is noticed before it is
        long.
        """
        n, found = sizes[name], list[Probe]()
        own = {n, n - 1, n + 1, n // 2, n // 4, 2 * n, 3 * n, 5 * n, 64 * n}
        for value in sorted({*range(1, SMALL + 2), *own, *_FAR, *self._literals()} - {0}):
            probe = self.at(sizes | {name: value})
            if probe is None:
                continue
            if found and found[-1].sizes[name] > SMALL and probe.form != found[-1].form:
                raise self._unlike(name, found[-1].sizes[name], value)
            found.append(probe)
        return found

    def _literals(self) -> list[int]:
        """Whole numbers in the user's source, which a size may be compared with."""
        example = self.at(self.inputs.sizes)
        origins = example.recording.origins if example and example.run.parts else ()
        files = {origin[0] for origin in origins if origin} | {self.subject.file or ""}
        found: set[int] = set()
        for file in files:
            with suppress(SyntaxError, ValueError):
                nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
                values = [node.value for node in nodes if isinstance(node, ast.Constant)]
                found.update(v for v in values if type(v) is int and SMALL < v < 2**31)
        return [n + step for n in sorted(found)[:32] for step in (0, 1)]

    def _unlike(self, name: str, one: int, other: int) -> UsageError:
        low, high = sorted((one, other))
        return UsageError(
            f"{name} cannot be free: {self.subject.name} records one graph at {name}={low} and "
            f"another at {name}={high}. Give the size as a number, with --fixed"
        )


def _form(run: DryRun) -> tuple[Any, ...]:
    """A key that is equal for runs that differ only in their recordings' numbers.

    It includes the values of tensors made from Python data, which a recording does not hold.
    """
    numbers: list[Any] = []
    result = None
    with suppress(Unrecordable):
        result = encode(run.result, [], numbers)
    made = [x._numpy().tobytes() for key, (x, _) in run.sources.items() if key not in run.keys]
    structures = [part.recording.structure for part in run.parts]
    return (*structures, len(run.breaks), result, *numbers, *made)


def with_leading_size_free(subject: Subject, inputs: Inputs) -> Inputs | None:
    """The inputs with the first one's leading size free, in as few others as must follow it.

    None if the function takes no other leading size.
    """
    leading: dict[int, list[int]] = {}
    for place, spec in enumerate(inputs.specs):
        if isinstance(spec, TensorSpec) and spec.shape and isinstance(spec.shape[0], int):
            leading.setdefault(spec.shape[0], []).append(place)
    first = next((s for s in inputs.specs if isinstance(s, TensorSpec) and s.shape), None)
    if first is None or isinstance(first.shape[0], str):
        return inputs
    for size, places in leading.items():
        freed = _freest(subject, inputs, size, _groups(places)) if size else None
        if freed is not None:
            return _with_indices_free(subject, freed, size)
    return None


def _groups(places: list[int]) -> Iterator[tuple[int, ...]]:
    """Choices among the inputs, the smallest first."""
    counts = list(range(1, len(places) + 1))
    if len(places) > 7:  # not every group can be tried, so all together come second
        counts.insert(1, counts.pop())
    groups = (group for n in counts for group in itertools.combinations(places, n))
    return itertools.islice(groups, 128)


def _freest(
    subject: Subject, inputs: Inputs, size: int, groups: Iterable[tuple[int, ...]]
) -> Inputs | None:
    """The inputs with a named leading size in the first group for which it can grow and shrink.

    Failing that, in the first for which it can do either: `gather` takes more rows than it has
    labels.
    """
    numbered = (f"batch{n}" for n in itertools.count(2))
    name = next(n for n in itertools.chain(["batch"], numbered) if n not in inputs.sizes)
    one_way = None
    for group in groups:
        specs = [
            spec._replace(shape=(name, *spec.shape[1:])) if place in group else spec
            for place, spec in enumerate(inputs.specs)
        ]
        trial = Inputs(specs, {name: size} | inputs.sizes)
        taken = [probe.sizes[name] for probe in Prober(subject, trial).nearby(name, trial.sizes)]
        if len(taken) > 1 and max(taken) > size and (min(taken) < size or size <= SMALLEST):
            return trial
        if len(taken) > 1:
            one_way = one_way or trial
    return one_way


def _with_indices_free(subject: Subject, inputs: Inputs, size: int) -> Inputs:
    """Give the leading size of each integer input a name of its own, where the function allows.

    Labels that only index would work at one fixed size, but in use they follow the batch.
    """
    for place, spec in enumerate(inputs.specs):
        if (
            isinstance(spec, TensorSpec)
            and spec.shape[:1] == (size,)
            and spec.dtype.kind == INTEGER
        ):
            inputs = _freest(subject, inputs, size, [(place,)]) or inputs
    return inputs


def result_tensors(result: Any) -> tuple[Any, list[Tensor], list[Any]]:
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    try:
        return encode(result, tensors, numbers), tensors, numbers
    except Unrecordable:
        raise UsageError(
            "the result must be made of tensors, numbers, tuples, lists and dicts"
        ) from None
