"""Calls of the driver and of cuBLASLt whose arguments are packed once, and the loop that makes them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint64
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..counters import log
from ..cpu.toolchain import CFunction, ToolchainError, load

if TYPE_CHECKING:
    from .device import Gpu

_COUNTS = 4, 11, 16  # of arguments, that `c/calls.c` can pass
_HEAD = 3  # words before a call's arguments


class At(NamedTuple):
    """An argument that each run fills in: a slot's value, plus an offset."""

    slot: int
    offset: int = 0


Argument = int | At


def values_of(arguments: Sequence[Any], slots: Sequence[int]) -> list[Any]:
    return [slots[x[0]] + x[1] if type(x) is At else x for x in arguments]


class Words:
    """An array that a call's argument points to."""

    def __init__(self, values: Sequence[Argument]) -> None:
        self.array = (c_uint64 * len(values))(*[0 if isinstance(x, At) else x for x in values])
        self.address = first = ctypes.addressof(self.array)
        self.patches = [(first + 8 * n, *x) for n, x in enumerate(values) if isinstance(x, At)]


class NativeCall:
    """A C function, by its address, with its arguments. It holds what they point to."""

    def __init__(
        self, function: int, arguments: Sequence[Argument], pointed_to: Sequence[Words] = ()
    ) -> None:
        assert len(arguments) in _COUNTS
        self.function, self.count, self.pointed_to = function, len(arguments), pointed_to
        others = [patch for words in pointed_to for patch in words.patches]
        total = len(others) + sum(type(x) is At for x in arguments)
        self._words = Words([function, self.count, total, *arguments, *[0] * (3 * total)])
        self._patches = others + self._words.patches
        self._words.array[_HEAD + self.count :] = [n for patch in self._patches for n in patch]
        self.address = self._words.address

    @cached_property
    def _targets(self) -> list[tuple[c_uint64, int, int]]:
        return [(c_uint64.from_address(at), slot, offset) for at, slot, offset in self._patches]

    @cached_property
    def _callable(self) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(c_int, *[c_uint64] * self.count)(self.function)

    def filled(self, slots: Sequence[int]) -> list[int]:
        """Its arguments, for these values of the slots."""
        for target, slot, offset in self._targets:
            target.value = slots[slot] + offset
        return self._words.array[_HEAD : _HEAD + self.count]

    def make(self, slots: Sequence[int]) -> int:
        return self._callable(*self.filled(slots))


class Failed(Exception):
    """A call has returned a status that is not 0. The later ones were not made."""

    def __init__(self, number: int, status: int) -> None:
        self.number, self.status = number, status


@cache
def native_loop() -> Callable[[bytes, bytes], int] | None:
    """The C function that makes a list of calls, or None if there is no working C compiler."""
    source = (Path(__file__).parent / "c" / "calls.c").read_text()
    try:
        (loaded,) = load([CFunction(source, alone=True)], 1)
    except ToolchainError as error:
        said = f"GPU kernels are launched from Python, as there is no C compiler: {error}"
        log("kernels", said.__str__)
        return None
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)(loaded.address)


class Calls:
    """A list of calls. Its runs need the GPU's lock, since they write to the arguments."""

    def __init__(self, gpu: Gpu, calls: Sequence[NativeCall], slots: int) -> None:
        self._gpu, self._calls, self._loop = gpu, list(calls), native_loop()
        switches = map(gpu.driver.address_of, ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"))
        self._table = Words([*switches, gpu.context, *(call.address for call in calls)])
        self._slots = struct.Struct(f"{slots}Q")
        self.pack = self._slots.pack  # the slots' values, as `run` takes them
        self._requests: dict[tuple[int, int], bytes] = {}

    def __getitem__(self, number: int) -> NativeCall:
        return self._calls[number]

    def run(self, packed: bytes, begin: int, end: int) -> None:
        """Raises `Failed`."""
        if self._loop is None:
            return self._run_in_python(self._slots.unpack(packed), begin, end)
        request = self._requests.get((begin, end))
        if request is None:
            request = self._requests[begin, end] = struct.pack(
                "3Q", self._table.address, begin, end
            )
        if outcome := self._loop(request, packed):
            if outcome < 0:
                raise self._gpu.driver.error("cuCtxPushCurrent_v2", -outcome)
            raise Failed(*divmod(outcome, 1 << 32))

    def _run_in_python(self, slots: Sequence[int], begin: int, end: int) -> None:
        with self._gpu:
            for number in range(begin, end):
                if status := self._calls[number].make(slots):
                    raise Failed(number, status)
