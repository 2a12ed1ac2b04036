"""A step of a plan that calls a library, and runs generated kernels wherever that will not do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...ir.extern import Layouts, Routine
from ...ir.routines import ALIGNMENT
from ...ir.sym import SizeEnv, concrete
from ...machine.costs import Work
from ...machine.options import CompileOptions
from ..counters import launches
from ..memory import size_class
from ..plan import BoundPlan, Launch, LibraryCall, Plan, Symbols
from .device import Gpu
from .graph import PlannedCall
from .provider import LibraryError, Planned, Problem, Provider, Refused

# From a routine, its operands and its results, a plan of its plain definition that fills those.
Generate = Callable[[Routine, Layouts, Layouts], Plan]
MOST_WAITING = 4096  # sizes that have no library plan yet


class LibraryStep:
    """For all the sizes that its plan serves."""

    def __init__(
        self, launch: Launch, gpu: Gpu, options: CompileOptions, generate: Generate
    ) -> None:
        self.call: LibraryCall = launch.code
        self.offsets, self.gpu, self._generate = launch.scalars, gpu, generate
        self.options = options.for_routine(self.call.routine)
        self.is_symbolic = not all(type(n) is int for x in self.call.operands for n in x.shape)
        # Plans of the plain definition, each with its symbols' names and the test of its guards.
        self._plain: list[tuple[Plan, list[str], Callable[..., bool]]] = []

    def bind(self, symbols: Symbols) -> BoundStep:
        return BoundStep(self, symbols)

    def plain_plan(self, symbols: Symbols) -> BoundPlan:
        """It is as symbolic as the step, so that sizes which change build no more kernels."""
        values = list(symbols.values())
        found = next((each for each in self._plain if each[2](*values)), None)
        if found is None:
            env = SizeEnv()
            layouts = self.call.sized({name: env.symbol(value) for name, value in symbols.items()})
            found = self._generate(self.call.routine, *layouts), list(env.values), env.checker()
            self._plain.append(found)
        return found[0].bind(dict(zip(found[1], values)))

    def oracle(self, sample: Problem, addresses: Sequence[int]) -> None:
        _run(self._generate(*sample[:3]).bind({}), addresses)


class BoundStep:
    def __init__(self, step: LibraryStep, symbols: Symbols) -> None:
        self._step, self._symbols = step, dict(symbols)
        self._offsets = concrete(step.offsets, symbols)
        routine, settings = step.call.routine, step.options.settings
        self._problem = Problem(routine, *step.call.sized(symbols), settings, ALIGNMENT)
        self._chosen: dict[int, tuple[Provider, Planned] | None] = {}  # by alignment
        self._has_run: Planned | None = None  # what ran last, if that was a library
        self._plain: BoundPlan | None = None

    def workspace_in_a_graph(self) -> int | None:
        """None unless `call` will do, given buffers that are aligned."""
        planned = self._has_run
        return planned.workspace_bytes if planned and planned.can_be_captured else None

    def call(self, buffers: list[int], workspace: int) -> PlannedCall:
        assert self._has_run is not None
        return PlannedCall(self._has_run, self._starts(buffers), workspace)

    def _starts(self, buffers: list[int]) -> list[int]:
        return [address + offset for address, offset in zip(buffers, self._offsets)]

    def run(self, buffers: list[int]) -> None:
        gpu, addresses = self._step.gpu, self._starts(buffers)
        alignment = math.gcd(ALIGNMENT, *addresses)
        chosen = self._chosen[alignment] if alignment in self._chosen else self._choose(alignment)
        self._has_run = None
        if chosen is not None:
            provider, planned = chosen
            nbytes = planned.workspace_bytes
            workspace = gpu.allocate(size_class(nbytes)) if nbytes else None
            try:
                planned.enqueue(
                    addresses, workspace.address if workspace else 0, gpu.current.stream
                )
            except (LibraryError, Refused) as error:
                gpu.libraries.distrust(provider, self._problem, str(error))
                self._chosen.clear()
            else:
                if math.gcd(ALIGNMENT, *buffers) == ALIGNMENT:
                    self._has_run = planned
                return
        self._run_plain(addresses)

    def _choose(self, alignment: int) -> tuple[Provider, Planned] | None:
        step, problem = self._step, self._problem._replace(alignment=alignment)
        if not self._is_worth_planning(problem):
            return None
        found = step.gpu.libraries.plan(problem, step.options.under_pytorch, step.oracle)
        self._chosen[alignment] = found
        return found

    def _is_worth_planning(self, problem: Problem) -> bool:
        """Where sizes change and a plan takes seconds, a size gets one only once the generated
        kernels have lost that much time over it. So planning never costs more than it has saved."""
        step, routine = self._step, problem.routine
        libraries, options = step.gpu.libraries, step.options
        if not (step.is_symbolic and routine.planning_seconds):
            return True
        if options.settings.deterministic:  # bits must not depend on how often a size has come
            return False
        if libraries.has_plan(problem, options.under_pytorch):
            return True
        shapes = ([x.shape for x in each] for each in (problem.operands, problem.results))
        work = Work(flops=routine.flops(*shapes), multiplies=problem.operands[0].dtype)
        slow, quick = (
            options.costs.launch(work, tf32=False, in_library=x)[0] for x in (False, True)
        )
        lost = libraries.seconds_lost.pop(problem, 0.0) + slow - quick
        if len(libraries.seconds_lost) >= MOST_WAITING:
            del libraries.seconds_lost[next(iter(libraries.seconds_lost))]
        libraries.seconds_lost[problem] = lost
        return lost >= routine.planning_seconds

    def _run_plain(self, addresses: list[int]) -> None:
        self._plain = self._plain or self._step.plain_plan(self._symbols)
        _run(self._plain, addresses)


def _run(plan: BoundPlan, addresses: Sequence[int]) -> None:
    """Its launches are not counted: they stand for one step."""
    counted = dict(launches)
    try:
        plan.run(list(addresses), [None] * len(addresses))
    finally:
        launches.update(counted)
