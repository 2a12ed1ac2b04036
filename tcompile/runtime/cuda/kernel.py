"""A kernel that is loaded on a GPU."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..triton.toolchain import Binary
from . import driver as cu
from .calls import Argument, At, NativeCall, Words

if TYPE_CHECKING:
    from .device import Gpu

_SHARED_WITHOUT_ASKING = 48 << 10
_UNKNOWN_IMAGE = (
    cu.CUDA_ERROR_INVALID_IMAGE,
    cu.CUDA_ERROR_NO_BINARY_FOR_GPU,
    cu.CUDA_ERROR_INVALID_SOURCE,
)
_SLOTS = {"i32": "i4x", "i64": "q", "fp64": "d", "bits": "Q"}  # eight bytes each, as pointers are
Grid = int | tuple[int, int, int]  # a generated kernel's has one dimension


class LoadedKernel:
    """A kernel's binary in a GPU's context, with the means to pack its arguments and launch it."""

    def __init__(self, gpu: Gpu, binary: Binary) -> None:
        function, self._driver, self._name = binary.function, gpu.driver, binary.function.name
        try:  # a driver that loads lazily does the work in the second call
            module = gpu.memory.with_room("cuModuleLoadData", binary.image)
            self._handle = gpu.memory.with_room("cuModuleGetFunction", module, self._name.encode())
        except cu.CudaError as error:
            if error.code not in _UNKNOWN_IMAGE:
                raise
            version = gpu.driver.get("cuDriverGetVersion")
            raise cu.CudaError(
                f"{error}. The driver, which is for CUDA {version // 1000}.{version % 1000 // 10}, "
                "may be too old for this Triton's binaries: update it, or name an older ptxas in "
                "TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH",
                error.code,
            ) from None
        self._block = 32 * function.warps, 1, 1, binary.shared_bytes
        if binary.shared_bytes > _SHARED_WITHOUT_ASKING:
            attribute = cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            gpu.call("cuFuncSetAttribute", self._handle, attribute, binary.shared_bytes)
        slots = ["Q" if kind[0] == "*" else _SLOTS[kind] for _, kind in function.signature]
        slots.append("Q")  # the first of two pointers that Triton appends: to its scratch memory
        self._format = struct.Struct("<" + "".join(slots))
        self._launch = gpu.driver.address_of("cuLaunchKernel")
        self._values, self._pointers = _parameters([0] * len(slots))

    def call(
        self, programs: Grid, arguments: Sequence[Any], stream: At, scratch: Argument
    ) -> NativeCall:
        """A launch to make many times. The addresses among its arguments are filled in each time."""
        arguments = [*arguments, scratch]
        packed = self._format.pack(*[0 if type(x) is At else x for x in arguments])
        words = memoryview(packed).cast("Q")
        values, pointers = _parameters(
            [x if type(x) is At else n for x, n in zip(arguments, words)]
        )
        given = [self._handle, *self._sizes(programs), stream, pointers.address, 0]
        return NativeCall(self._launch, given, (values, pointers))

    def launch(
        self, stream: int, programs: Grid, arguments: Sequence[Any], scratch: int = 0
    ) -> None:
        """Launch the kernel on a stream.

        It needs `with gpu:`. The driver copies the arguments before it returns.
        """
        self._format.pack_into(self._values.array, 0, *arguments, scratch)
        given = self._handle, *self._sizes(programs), stream, self._pointers.address, None
        try:
            self._driver.call("cuLaunchKernel", *given)
        except cu.CudaError as error:
            raise at_fault(error, self._name, programs) from None

    def _sizes(self, programs: Grid) -> tuple[int, ...]:
        if isinstance(programs, tuple):
            return *programs, *self._block
        if not 0 < programs < 2**31:
            raise ValueError(f"a launch has between 1 and 2**31 - 1 programs, not {programs:,}")
        return programs, 1, 1, *self._block


def _parameters(arguments: Sequence[Argument]) -> tuple[Words, Words]:
    """A launch's parameters as the driver takes them: their values, and a pointer to each.

    It appends a zero for Triton's last argument, which is for its profiler.
    """
    values = Words([*arguments, 0])
    return values, Words(range(values.address, values.address + 8 * len(values.array), 8))


def at_fault(error: cu.CudaError, name: str, programs: Grid) -> cu.CudaError:
    """The error of a failed launch, with the kernel's name.

    With CUDA_LAUNCH_BLOCKING=1, the launch that fails is that of the kernel at fault.
    """
    count = math.prod(programs) if isinstance(programs, tuple) else programs
    error.add_note(f"The kernel was {name}, with {count:,} programs.")
    return error
