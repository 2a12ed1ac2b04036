"""A step of a plan that calls a library, and runs generated kernels wherever that will not do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.extern import Layouts, Routine
from ...ir.routines import ALIGNMENT
from ...ir.sym import SizeEnv, concrete
from ...machine.costs import Work
from ...machine.options import CompileOptions
from ..counters import launches
from ..plan import Bound, Launch, LibraryCall, Symbols
from .calls import At
from .device import Gpu
from .provider import Planned, Problem, Provider

Bind = Callable[[Symbols], Bound]
# From a routine, its operands and its results, a plan of its plain definition that fills those.
Generate = Callable[[Routine, Layouts, Layouts], Bind]


class Implementation(NamedTuple):
    """How a library step is run. With no plan, it is by generated kernels."""

    problem: Problem
    provider: Provider | None = None
    planned: Planned | None = None
    is_final: bool = True  # or else its size may earn a plan, by coming often


class LibraryStep:
    """One library call of a plan, for all the sizes that the plan serves."""

    def __init__(
        self, launch: Launch, gpu: Gpu, options: CompileOptions, generate: Generate
    ) -> None:
        self.call = launch.code_as(LibraryCall)
        self.buffers = launch.buffers
        self.offsets, self.gpu, self._generate = launch.scalars, gpu, generate
        self.options = options.for_routine(self.call.routine)
        self.is_symbolic = not all(type(n) is int for x in self.call.operands for n in x.shape)
        # Plans of the plain definition, each with its symbols' names and the test of its guards.
        self._plain: list[tuple[Bind, list[str], Callable[..., bool]]] = []

    def bind(self, symbols: Symbols) -> BoundStep:
        return BoundStep(self, symbols)

    def plain_plan(self, symbols: Symbols) -> Bound:
        """The plan of generated kernels that does the call's work.

        It is as symbolic as the step, so that sizes which change build no more kernels.
        """
        values = list(symbols.values())
        found = next((each for each in self._plain if each[2](*values)), None)
        if found is None:
            env = SizeEnv()
            layouts = self.call.sized({name: env.symbol(n, name[0]) for name, n in symbols.items()})
            found = self._generate(self.call.routine, *layouts), list(env.values), env.checker()
            self._plain.append(found)
        return found[0](dict(zip(found[1], values)))


class BoundStep:
    """A library step for one set of sizes. It chooses between the library and generated kernels."""

    def __init__(self, step: LibraryStep, symbols: Symbols) -> None:
        self._step, self._symbols = step, dict(symbols)
        offsets = concrete(step.offsets, symbols)
        # Where its operands and its results start.
        self.arguments = [At(slot, a + b) for (slot, a), b in zip(step.buffers, offsets)]
        routine, settings = step.call.routine, step.options.settings
        self._problem = Problem(routine, *step.call.sized(symbols), settings, ALIGNMENT)
        self._plain: Bound | None = None

    def choose(self, addresses: Sequence[int]) -> Implementation:
        """Choose what does the call's work, for addresses that are aligned as these are."""
        step = self._step
        problem = self._problem._replace(alignment=math.gcd(ALIGNMENT, *addresses))
        if not self._is_worth_planning(problem):
            return Implementation(problem, is_final=step.options.settings.deterministic)
        found = step.gpu.libraries.plan(problem, step.options.under_pytorch)
        return Implementation(problem) if found is None else Implementation(problem, *found)

    def _is_worth_planning(self, problem: Problem) -> bool:
        """Whether to ask the library for a plan now.

        Where sizes change and a plan takes seconds, a size gets one only once the generated kernels
        have lost that much time over it. So planning never costs more than it has saved.
        """
        step, routine = self._step, problem.routine
        libraries, options = step.gpu.libraries, step.options
        if not (step.is_symbolic and routine.planning_seconds):
            return True
        if options.settings.deterministic:  # bits must not depend on how often a size has come
            return False
        if libraries.has_plan(problem, options.under_pytorch):
            return True
        return libraries.seconds_lost.get(problem, 0.0) >= routine.planning_seconds

    def has_earned_a_plan(self, problem: Problem) -> bool:
        """Count the time that one more run of generated kernels has lost, and say if that is enough."""
        routine, costs = problem.routine, self._step.options.costs
        shapes = ([x.shape for x in each] for each in (problem.operands, problem.results))
        work = Work(flops=routine.flops(*shapes), multiplies=problem.operands[0].dtype)
        slow, quick = (costs.launch(work, tf32=False, in_library=x)[0] for x in (False, True))
        lost = self._step.gpu.libraries.seconds_lost
        lost[problem] = lost.pop(problem, 0.0) + slow - quick  # which makes it the newest
        return self._is_worth_planning(problem)

    def run_plain(self, addresses: Sequence[int]) -> None:
        self._plain = self._plain or self._step.plain_plan(self._symbols)
        _run(self._plain, addresses)


def _run(plan: Bound, addresses: Sequence[int]) -> None:
    """Run a plain definition's plan. Its launches are not counted: they stand for one step."""
    counted = dict(launches)
    try:
        plan.run(list(addresses), [None] * len(addresses))
    finally:
        launches.update(counted)
