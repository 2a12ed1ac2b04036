"""A launch plan: a table of kernels, the buffers that they use, and when those come and go."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from ..ir.extern import Routine, Strided
from ..ir.graph import Node, Note
from ..ir.primitives import DIVISION_BY_ZERO, bad_index
from ..ir.sym import concrete
from ..machine.costs import Work
from .counters import launches
from .memory import Allocate, Block, Buffer, size_class
from .ownership import is_spare

if TYPE_CHECKING:
    from ..ir.user import UserRoutine
    from ..schedule.step import Job
    from .cpu.toolchain import CFunction
    from .triton.function import TritonFunction

# A kernel cannot raise, so it returns the bits of what went wrong.
BAD_INDEX = {IndexError: 1, RuntimeError: 2}
BAD_DIVISOR = 4

Symbols = dict[str, int | float]  # one call's value for each symbol
CodeType = TypeVar("CodeType")
Address = tuple[int, int]  # a slot of the plan, and a byte offset into its memory


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """The code of a launch that calls cuBLAS or cuDNN. Its buffers are the operands and then the
    results, and its scalars the byte at which each of those starts."""

    routine: Routine
    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]

    def sized(self, symbols: Symbols) -> tuple[tuple[Strided, ...], tuple[Strided, ...]]:
        """Its operands and its results, for these values of the symbols."""
        operands, results = concrete((self.operands, self.results), symbols)
        return tuple(map(Strided._make, operands)), tuple(map(Strided._make, results))


class Check(NamedTuple):
    """An index or a divisor that a Triton kernel tests.

    Where the test fails, the kernel stores the bad index, or else 1, in an error word.
    """

    error: type[Exception]
    size: int | None  # that an index must be below; None for a divisor
    # The user's line. In a plan, which may come from disk, it is its place in `check_lines`.
    origin: Any

    @property
    def bit(self) -> int:
        return BAD_DIVISOR if self.size is None else BAD_INDEX[self.error]

    def exception(self, index: int) -> Exception:
        what = DIVISION_BY_ZERO if self.size is None else bad_index(index, self.size)
        file, line = self.origin
        where = f'in file "{file}", line {line}\n    {linecache.getline(file, line).strip()}'
        return self.error(f"{what}\nThe GPU found it earlier, {where}".rstrip())

    def summary(self) -> str:
        """A short message for a device-side assertion, which PyTorch limits to 254 bytes."""
        what = "division by zero" if self.size is None else "an index is out of range"
        file, line = self.origin
        return f"{what} at {ascii(file)[1:-1][-180:]}:{line}"


class Rival(NamedTuple):
    """A Triton kernel that does a launch's work with another grid. Tuning times the two."""

    code: TritonFunction
    scalars: tuple[Any, ...]
    places: Sequence[int]  # of its buffers among the launch's

    def sized(self, symbols: Symbols) -> Rival:
        return self._replace(scalars=concrete(self.scalars, symbols))


@dataclass
class Launch:
    """One printed step: its code, and its arguments.

    | kind | code |
    | --- | --- |
    | "c" | a `CFunction` |
    | "triton" | a `TritonFunction` |
    | "library" | a `LibraryCall`, or on the CPU the `CFunction` of the bundled matmul |
    | "user" | a `UserRoutine`, whose scalars are its `UserArguments` |
    """

    name: str
    kind: Literal["c", "triton", "library", "user"]
    # None in a plan that is made only to find its peak of memory.
    code: CFunction | TritonFunction | LibraryCall | UserRoutine | None
    scalars: tuple[Any, ...] = ()  # sizes and numbers, any of them symbolic
    work: Work = field(default_factory=Work)
    buffers: list[Address] = field(default_factory=list)
    checks: Sequence[Check] = ()  # of a Triton kernel, in the order of its error words
    rivals: Sequence[Rival] = ()
    # The rest is for reports, and is missing from a plan that came from disk.
    written: Sequence[int] = ()  # the places in `buffers` of those that it stores to
    nodes: Sequence[Node] = ()  # what it computes
    reprint: Callable[[Sequence[str]], Launch] | None = None  # with these names for its buffers
    job: Job | None = None  # what it was printed from

    def code_as(self, kind: type[CodeType]) -> CodeType:
        """Its code, where the caller knows of which class that is."""
        assert isinstance(self.code, kind), f"{self.name} is a {self.kind} launch"
        return self.code

    @property
    def source(self) -> str:
        """The text of a generated kernel. It is empty for any other launch."""
        return getattr(self.code, "source", "") if self.kind in ("c", "triton") else ""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it without its nodes: a stored plan serves any program with this graph."""
        return vars(self) | {"nodes": (), "reprint": None, "job": None}


def scalars_for(launches: Sequence[Launch], symbols: Symbols) -> list[tuple[Any, ...]]:
    return [concrete(launch.scalars, symbols) for launch in launches]


@dataclass
class Phase:
    """Launches that run without coming back to Python."""

    begin: int
    end: int
    allocate: list[int]
    release: list[int]


class Bound(Protocol):
    """A plan with numbers in place of its symbols."""

    def run(self, pointers: list[int], owners: list[object]) -> list[Buffer]:
        """Run it on the inputs at `pointers`, whose memory `owners` keep alive. Gives the outputs.

        It takes both lists over, and drops each owner after its memory's last use.
        """


class Executable(Protocol):
    """A compiled graph: a `Plan`, a `NumpyPlan`, a `CudaExecutor`, or a `PlacedPlan` around one."""

    def bind(self, symbols: Symbols) -> Bound: ...


class Executor(Protocol):
    """Runs a plan's launches on the CPU. Each target has one."""

    backend: str

    def prepare(self, symbols: Symbols) -> Any:
        """The launches' scalars for these symbols, in the form that `run` wants."""

    def run(self, prepared: Any, pointers: list[int], begin: int, end: int) -> int:
        """Run a range of launches, stopping at the first that reports an error."""


@dataclass(eq=False)
class Plan:
    """A graph's launches in order, and their memory.

    Memory is in numbered slots: the graph's inputs, and then the buffers that the plan allocates.
    """

    inputs: int
    sizes: list[int]  # bytes, for each allocated buffer. Any may be symbolic.
    outputs: list[int]
    launches: list[Launch]
    phases: list[Phase]
    # Set once the plan is built for the CPU. On a GPU, a `CudaExecutor` holds the plan instead.
    executor: Executor | None = None
    notes: list[Note] = field(default_factory=list)
    # Slots that take over an input's memory, where nothing else refers to that.
    donors: dict[int, int] = field(default_factory=dict)

    def bind(self, symbols: Symbols) -> BoundPlan:
        return BoundPlan(self, symbols)

    def peak_bytes(self, symbols: Symbols, given: Mapping[int, int] | None = None) -> int:
        """The most memory in use at once. Of the inputs, only those count that the caller has
        `given` up, each with its bytes."""
        given = given or {}
        return max(self.bytes_in_use(symbols, given), default=sum(given.values()))

    def bytes_in_use(self, symbols: Symbols, given: Mapping[int, int]) -> Iterator[int]:
        """The memory in use during each phase."""
        sizes = [given.get(slot, 0) for slot in range(self.inputs)]
        sizes += [concrete(size, symbols) for size in self.sizes]
        live = sum(given.values())
        for phase in self.phases:
            for slot in phase.allocate:
                if self.donors.get(slot) in given:
                    sizes[self.donors[slot]] = 0
                else:
                    live += sizes[slot]
            yield live
            live -= sum(sizes[slot] for slot in phase.release)


def bind_plan(
    executable: Executable, symbols: Symbols, results: int, allocate: Allocate | None
) -> Bound:
    """Bind it, so that on the CPU its first `results` outputs get their memory from `allocate`."""
    bound = executable.bind(symbols)
    if allocate is not None and isinstance(bound, BoundPlan):
        bound.allocate_results(results, allocate)
    return bound


# A slot, its bytes, the input whose memory it may take over, and its allocator.
_Allocation = tuple[int, int, int | None, Allocate]


class BoundPlan:
    """A bound plan that runs on the CPU."""

    def __init__(self, plan: Plan, symbols: Symbols) -> None:
        self._plan, self._symbols = plan, symbols
        sizes = [0] * plan.inputs + [size_class(concrete(size, symbols)) for size in plan.sizes]
        self._phases: list[tuple[list[_Allocation], int, int, list[int]]] = []
        for phase in plan.phases:
            entries: list[_Allocation] = [
                (slot, sizes[slot], plan.donors.get(slot), Block) for slot in phase.allocate
            ]
            self._phases.append((entries, phase.begin, phase.end, phase.release))
        self._empty_slots = [0] * len(plan.sizes)
        self._executor = plan.executor
        if self._executor is not None:
            self._prepared = self._executor.prepare(symbols)

    def allocate_results(self, count: int, allocate: Allocate) -> None:
        """Have the first `count` outputs in memory from `allocate`, with no bytes to spare."""
        plan, results = self._plan, set(self._plan.outputs[:count])
        for entries, *_ in self._phases:
            for place, (slot, *_) in enumerate(entries):
                if slot in results:
                    nbytes = concrete(plan.sizes[slot - plan.inputs], self._symbols)
                    entries[place] = slot, nbytes, None, allocate

    def run(self, pointers: list[int], owners: list[Any]) -> list[Buffer]:
        plan, executor = self._plan, self._executor
        assert executor is not None
        pointers += self._empty_slots
        owners += self._empty_slots
        for entries, begin, end, release in self._phases:
            for slot, nbytes, donor, allocate in entries:
                if donor is not None and is_spare(owners, donor, pointers[donor], nbytes):
                    owners[slot] = owners[donor]
                else:
                    owners[slot] = allocate(nbytes)
                pointers[slot] = owners[slot].address
            launches[executor.backend] += end - begin
            errors = executor.run(self._prepared, pointers, begin, end)
            if errors:
                raise _exception(errors)
            for slot in release:
                owners[slot] = None
        return [owners[slot] for slot in plan.outputs]


def _exception(errors: int) -> Exception:
    for error, bit in BAD_INDEX.items():
        if errors & bit:
            return error("an index is out of range in a compiled function")
    if errors & BAD_DIVISOR:
        return RuntimeError(DIVISION_BY_ZERO)
    return MemoryError("tcompile cannot allocate a kernel's scratch memory")
