"""A plan's launches, ready to go out: kernels loaded, library calls planned, arguments packed."""

from __future__ import annotations

import ctypes
import itertools
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ...ir.user import UserRoutine
from ..plan import Check, Launch, Rival
from ..triton.function import TritonFunction
from .calls import At, Calls, Failed, NativeCall, values_of
from .device import Gpu
from .driver import CudaError, KernelNode, OutOfMemoryError
from .graph import Graphs
from .kernel import at_fault
from .library_step import BoundStep
from .provider import LibraryError, Refused
from .tuning import KernelLaunch, LibraryLaunch, fastest, variations

if TYPE_CHECKING:
    from .user_kernels import Choices


class Binding(NamedTuple):
    """A plan with numbers in place of its symbols. A run gives an address for each of its slots,
    and then has three kinds of its own: the error words, the stream, and the phases' workspaces."""

    gpu: Gpu
    launches: Sequence[Launch]
    scalars: Sequence[tuple[Any, ...]]
    steps: Mapping[int, BoundStep]  # the library calls, by their launches' numbers
    inputs: int  # the first slots
    sizes: Sequence[int]  # of the plan's slots, in bytes
    checks: tuple[Check, ...]  # of its kernels, each with an error word
    words: Mapping[int, int]  # for each launch that can fail, its first error word
    phase_of: Sequence[int]  # each launch
    rivals: Sequence[Sequence[Rival]]  # of each launch

    @property
    def errors_slot(self) -> int:
        return len(self.sizes)

    @property
    def stream_slot(self) -> int:
        return len(self.sizes) + 1


class LaunchTable:
    """A plan's launches, loaded and packed for inputs that start at certain remainders by 16.

    Its methods need the GPU's lock.
    """

    def __init__(self, binding: Binding, remainders: Sequence[int], tunes: bool) -> None:
        self.binding, self._gpu = binding, binding.gpu
        self._stream_slot = binding.stream_slot
        self.sizes = [*binding.sizes, 8 * len(binding.checks), 0]
        self.workspaces: dict[int, int] = {}  # a slot for each phase whose launches need one
        self.is_current = True  # until a library step would choose otherwise
        low_bits = [*remainders, *[0] * (len(self.sizes) - len(remainders))]
        self._choices = {
            number: step.choose(values_of(step.arguments, low_bits))
            for number, step in binding.steps.items()
        }
        self._planned = {number: choice.planned for number, choice in self._choices.items()}
        for number, planned in self._planned.items():
            if planned is not None and planned.workspace_bytes:
                self._add_workspace(binding.phase_of[number], planned.workspace_bytes)
        self._kernels = {
            number: self._kernel(number, launch.code, scalars, range(len(launch.buffers)), low_bits)
            for number, (launch, scalars) in enumerate(zip(binding.launches, binding.scalars))
            if isinstance(launch.code, TritonFunction) and scalars[0]
        }
        self._gpu.build_kernels(each.function for each in self._kernels.values())
        self._untuned = {  # each with its rivals
            number: [self._kernel(number, *rival, low_bits) for rival in rivals]
            for number, rivals in enumerate(binding.rivals)
            if tunes and (number in self._kernels or (rivals and self._planned.get(number)))
        }
        self._operators: set[int] = set()  # the user's, which are Python
        self._user_choices: dict[int, Choices] = {}  # of the user's kernels that are not tuned yet
        for number, launch in enumerate(binding.launches):
            if launch.kind == "user":
                self._add_users(number, low_bits)
        self._calls_of = list(map(self._calls_for, range(len(binding.launches))))
        self._pack()
        self._pieces: dict[tuple[int, int], list[Graphs | range]] = {}

    # Preparing

    def _add_workspace(self, phase: int, nbytes: int) -> At:
        if phase not in self.workspaces:
            self.workspaces[phase] = len(self.sizes)
            self.sizes.append(0)
        slot = self.workspaces[phase]
        self.sizes[slot] = max(self.sizes[slot], nbytes)
        return At(slot)

    def _kernel(
        self,
        number: int,
        function: TritonFunction,
        scalars: Sequence[Any],
        places: Sequence[int],
        low_bits: Sequence[int],
    ) -> KernelLaunch:
        """One kernel's launch. `places` say which of the launch's buffers it takes."""
        binding = self.binding
        buffers = [At(*binding.launches[number].buffers[place]) for place in places]
        errors = At(binding.errors_slot, 8 * binding.words.get(number, 0))
        arguments = function.arguments(buffers, errors, scalars[1:])
        function, programs = function.promised(values_of(arguments, low_bits)), scalars[0]
        each = max(x.scratch_bytes for x in (function, *function.alternatives))
        scratch = self._add_workspace(binding.phase_of[number], programs * each) if each else 0
        return KernelLaunch(function, programs, arguments, scratch)

    def _users_pointers(self, number: int) -> list[At]:
        launch, (offsets, _) = self.binding.launches[number], self.binding.scalars[number]
        buffers = [launch.buffers[place] for place in launch.code_as(UserRoutine).places]
        return [At(slot, start + offset) for (slot, start), offset in zip(buffers, offsets)]

    def _add_users(self, number: int, low_bits: Sequence[int]) -> None:
        from ..triton.user_kernel import is_kernel  # few plans need these
        from .user_kernels import Choices

        binding, pointers = self.binding, self._users_pointers(number)
        callee = binding.launches[number].code_as(UserRoutine).callee
        numbers = binding.scalars[number][1]
        if not is_kernel(callee):
            self._operators.add(number)
            return
        scratch = partial(self._add_workspace, binding.phase_of[number])
        choices = Choices(self._gpu, callee, pointers, low_bits, numbers, scratch)
        if choices.launches:
            self._kernels[number] = choices.launches[0]
        if len(choices.launches) > 1:
            self._user_choices[number] = choices

    def _library_arguments(self, number: int) -> tuple[Sequence[At], At | int, At]:
        slot = self.workspaces.get(self.binding.phase_of[number])
        workspace = 0 if slot is None else At(slot)
        return self.binding.steps[number].arguments, workspace, At(self._stream_slot)

    def _calls_for(self, number: int) -> list[NativeCall]:
        if number in self._kernels:
            function, programs, arguments, scratch = self._kernels[number]
            stream = At(self._stream_slot)
            return [self._gpu.kernel(function).call(programs, arguments, stream, scratch)]
        planned = self._planned.get(number)
        return planned.calls(*self._library_arguments(number)) if planned else []

    def _pack(self) -> None:
        calls = self._calls_of
        self._starts = [0, *itertools.accumulate(map(len, calls))]  # of each launch's calls
        self._calls = Calls(self._gpu, [call for each in calls for call in each], len(self.sizes))
        # The launches that need Python: to be made, or to be tuned.
        made = [*self._operators, *(n for n in self._planned if not calls[n])]
        self._stops = sorted({*made, *self._untuned, *self._user_choices})

    def _tune_users(self, number: int, pointers: list[int]) -> None:
        self._kernels[number] = self._user_choices.pop(number).fastest(pointers, self.sizes)
        self._calls_of[number] = self._calls_for(number)
        self._pack()

    def _tune(self, number: int, pointers: list[int]) -> None:
        own: Sequence[KernelLaunch | LibraryLaunch]
        if number in self._kernels:
            own = variations(self._kernels[number])
        else:
            problem, provider, *_ = self._choices[number]
            assert provider is not None
            stream = pointers[self._stream_slot]
            about = repr((provider.name, problem))
            own = [LibraryLaunch(about, lambda moved: self.enqueue(number, moved, stream))]
        try:
            chosen = fastest(self._gpu, [*own, *self._untuned[number]], pointers, self.sizes)
        except (LibraryError, Refused):  # the real call meets that again, and deals with it
            chosen = own[0]
        if isinstance(chosen, KernelLaunch):
            self._kernels[number] = chosen
            self._planned.pop(number, None)
            self._calls_of[number] = self._calls_for(number)
        del self._untuned[number]
        self._pack()

    # Launching one by one

    def launch(self, pointers: list[int], begin: int, end: int) -> None:
        packed = self._calls.pack(*pointers)
        if not self._stops:
            return self._launch_packed(pointers, packed, begin, end)
        with self._gpu:
            for number in self._stops[
                bisect_left(self._stops, begin) : bisect_left(self._stops, end)
            ]:
                self._launch_packed(pointers, packed, begin, number)
                if number in self._untuned:  # on the values that the earlier launches give it
                    self._tune(number, pointers)
                elif number in self._user_choices:
                    self._tune_users(number, pointers)
                if self._calls_of[number]:
                    begin = number
                else:
                    self._launch_in_python(number, pointers)
                    begin = number + 1
            self._launch_packed(pointers, packed, begin, end)

    def _launch_packed(self, pointers: list[int], packed: bytes, begin: int, end: int) -> None:
        starts = self._starts
        while starts[begin] < starts[end]:
            try:
                return self._calls.run(packed, starts[begin], starts[end])
            except Failed as failed:
                number = bisect_right(starts, failed.number) - 1
                if number not in self._planned:
                    raise self._kernel_error(number, failed.status) from None
                self._give_up(number, pointers, f"it failed with status {failed.status}")
                begin = number + 1

    def _kernel_error(self, number: int, status: int) -> CudaError:
        function, programs, *_ = self._kernels[number]
        return at_fault(self._gpu.driver.error("cuLaunchKernel", status), function.name, programs)

    def _launch_in_python(self, number: int, pointers: list[int]) -> None:
        if number in self._operators:
            callee = self.binding.launches[number].code_as(UserRoutine).callee
            _, numbers = self.binding.scalars[number]
            return callee.run(
                self._gpu.device, values_of(self._users_pointers(number), pointers), numbers
            )
        step, choice = self.binding.steps[number], self._choices[number]
        if choice.planned is None:
            step.run_plain(values_of(step.arguments, pointers))
            if not choice.is_final and step.has_earned_a_plan(choice.problem):
                self.is_current = False
            return
        try:
            self.enqueue(number, pointers, pointers[self._stream_slot])
        except (LibraryError, Refused) as error:
            self._give_up(number, pointers, str(error))

    def _give_up(self, number: int, pointers: list[int], fault: str) -> None:
        """Have generated kernels do the work of a library call that has failed."""
        step, self.is_current = self.binding.steps[number], False
        problem, provider, *_ = self._choices[number]
        assert provider is not None
        with self._gpu:
            self._gpu.libraries.distrust(provider, problem, fault)
            step.run_plain(values_of(step.arguments, pointers))

    # Launching as CUDA graphs

    def replay(self, pointers: list[int], begin: int, end: int) -> None:
        """Send a range of launches out as a CUDA graph, where that is possible.

        Sizes that come only once are not worth a graph, and another's capture cannot hold one.
        """
        pieces = self._pieces.get((begin, end))
        if pieces is None or self._gpu.is_capturing():
            self.launch(pointers, begin, end)
            self._pieces[begin, end] = pieces or self._cut_into_graphs(begin, end)
            return
        with self._gpu:
            for piece in pieces:
                if isinstance(piece, range):
                    self.launch(pointers, piece.start, piece.stop)
                else:
                    self._replay_one(piece, pointers)

    def _cut_into_graphs(self, begin: int, end: int) -> list[Graphs | range]:
        """A graph reaches from one launch that it cannot hold to the next."""
        planned, pieces = self._planned, list[Graphs | range]()
        outside = [n for n, x in planned.items() if x is None or not x.can_be_captured]
        for stop in [*(n for n in sorted([*outside, *self._operators]) if begin <= n < end), end]:
            numbers = [n for n in range(begin, stop) if n in planned or n in self._kernels]
            pieces.append(Graphs(self._gpu, numbers) if len(numbers) > 1 else range(begin, stop))
            if stop < end:
                pieces.append(range(stop, stop + 1))
            begin = stop + 1
        return pieces

    def _replay_one(self, graphs: Graphs, pointers: list[int]) -> None:
        try:
            graph = graphs.at(self, pointers)
        except (CudaError, LibraryError, Refused) as error:
            # No library promises that what it launches can be captured, or updated in a graph.
            planned = [x for number in graphs.numbers if (x := self._planned.get(number))]
            if not planned or isinstance(error, OutOfMemoryError):
                raise
            for each in planned:
                each.can_be_captured = False
            self._pieces.clear()
            message = f"a CUDA graph cannot hold these library calls ({error}), so they run outside"
            warnings.warn(message, stacklevel=1)
            graph = None
        if graph is None:
            self.launch(pointers, graphs.numbers[0], graphs.numbers[-1] + 1)
        else:
            graph.launch(pointers[self._stream_slot])

    def slots_of(self, number: int) -> list[int]:
        if number in self._planned:
            addresses, workspace, _ = self._library_arguments(number)
            arguments = [*addresses, workspace]
        else:
            arguments = [*self._kernels[number].arguments, self._kernels[number].scratch]
        return [x.slot for x in arguments if type(x) is At]

    def kernel_node(self, number: int, pointers: list[int]) -> KernelNode | None:
        if number in self._planned:
            return None
        *launched, _, parameters, _ = self._calls[self._starts[number]].filled(pointers)
        return KernelNode(*launched, ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p)))

    def enqueue(self, number: int, pointers: list[int], stream: int) -> None:
        """A library's call, from Python."""
        planned, binding = self._planned[number], self.binding
        assert planned is not None
        starts = [pointers[slot] + offset for slot, offset in binding.steps[number].arguments]
        slot = self.workspaces.get(binding.phase_of[number])
        planned.enqueue(starts, 0 if slot is None else pointers[slot], stream)
