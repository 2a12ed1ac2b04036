"""A launch of a user's `@triton.jit` function: built for a GPU, or run in Triton's interpreter.

It is specialised by Triton's own code, so the binary is the one that Triton's launcher would make.
"""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

import numpy as np

from ...ir import dtypes
from ...ir.dtypes import DType
from ...ir.user import Callee
from ...machine.chips import Chip
from .. import cache as disk
from ..counters import counts
from ..locks import TRITON
from . import installation
from .function import TritonFunction
from .toolchain import DoesNotFit, build, described

if TYPE_CHECKING:
    from triton import JITFunction

Grid = tuple[int, int, int]
_HALF = {"fp16": dtypes.float16, "bf16": dtypes.bfloat16}
_FLOATS = {"fp32": dtypes.float32, "fp64": dtypes.float64, **_HALF}


class Pointer(NamedTuple):
    """Stands for a tensor among a kernel's arguments."""

    number: int
    address: int
    dtype: DType


class _AsTensor:
    """What Triton asks of a tensor."""

    def __init__(self, pointer: Pointer) -> None:
        self.pointer, self.dtype = pointer, pointer.dtype.name

    def data_ptr(self) -> int:
        return self.pointer.address


class LaunchVariant(NamedTuple):
    """One way to make a launch. An autotuned kernel has one for each configuration."""

    arguments: dict[str, Any]  # by the names of the kernel's parameters
    options: dict[str, Any]  # such as `num_warps`
    grid: Grid


class UserKernel(Callee, Protocol):
    """A user's Triton kernel, with all its arguments but tensors and numbers. It is hashable."""

    @property
    def is_interpreted(self) -> bool: ...

    @property
    def function(self) -> JITFunction: ...

    def variants(
        self, pointers: Sequence[int], numbers: Any
    ) -> list[Callable[[], LaunchVariant]]: ...


def is_kernel(callee: Callee) -> TypeGuard[UserKernel]:
    return callee.is_kernel


def with_pointers(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is Pointer:
        return convert(value)
    if not isinstance(value, tuple):
        return value
    return getattr(value, "_make", tuple)([with_pointers(item, convert) for item in value])


@cache
def _binder(function: JITFunction, chip: Chip) -> tuple[Any, Callable[..., Any]]:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    backend = make_backend(GPUTarget(chip.vendor, chip.architecture, chip.warp_size))
    return backend, create_function_from_signature(function.signature, function.params, backend)


_built: dict[Any, TritonFunction] = {}


def built(
    function: JITFunction, variant: LaunchVariant, chip: Chip
) -> tuple[TritonFunction, list[Any]]:
    """The kernel for these arguments, and those that it takes: each a `Pointer`, or a number's bits."""
    import triton

    backend, bind = _binder(function, chip)
    given = {name: with_pointers(x, _AsTensor) for name, x in variant.arguments.items()}
    bound, specialization, _ = bind(**given)
    options = {"debug": bool(function.debug or triton.knobs.runtime.debug), **variant.options}
    passed = list(_passed(tuple(kind for kind, *_ in specialization), tuple(bound.values())))
    key = function, chip, tuple(specialization), repr((specialization, options))
    if key not in _built:
        with TRITON:
            packed = function._pack_args(backend, options, bound, specialization, options)
            _built[key] = _build(function, chip, backend, len(passed), *packed)
    return _built[key], passed


def check_globals(function: JITFunction) -> None:
    """Raise if a global has changed since the kernel was built with its value, as Triton does."""
    for (name, _), (value, scope) in function.used_global_vals.items():
        if scope.get(name) is not value and scope.get(name) != value:
            raise RuntimeError(f"{name} has changed since the kernel {function.__name__} was built")


def _passed(kinds: Any, values: Any) -> Iterator[Any]:
    if isinstance(kinds, tuple):
        for pair in zip(kinds, values):
            yield from _passed(*pair)
    elif kinds.startswith("*"):
        yield values.pointer
    elif kinds in _FLOATS:
        with np.errstate(over="ignore"):
            yield int.from_bytes(np.array(values, _FLOATS[kinds].numpy).tobytes(), "little")
    elif kinds != "constexpr":
        yield struct.unpack("Q", struct.pack("q" if values < 0 else "Q", values))[0]


def _build(
    function: JITFunction, chip: Chip, backend: Any, count: int, options: Any, *specialised: Any
) -> TritonFunction:
    """Build a user's kernel, in this process, since it may use any of its module's objects."""
    import triton

    from .worker import summary  # its imports are slow

    source = triton.compiler.ASTSource(function, *specialised)
    identity = source.hash(), options.hash(), installation.version(), installation.settings()
    path = disk.folder("triton") / disk.key(repr((identity, backend.target)))
    if (about := disk.read_object(path)) is None:
        with tempfile.TemporaryDirectory(prefix="tcompile-") as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            about = summary(triton.compile(source, backend.target, vars(options)), chip.vendor)
        counts["kernels_built"] += 1
        disk.write_object(path, about)
    kernel = TritonFunction(
        about["name"],
        path.name,  # in place of source: it tells this binary from all others
        tuple((f"argument{n}", "bits") for n in range(count)),
        (),
        about["num_warps"],
        scratch_bytes=about.get("global_scratch_size") or 0,
    )
    return replace(kernel, binary=described(about, kernel, chip))


def buildable(
    function: JITFunction, variants: Sequence[Callable[[], LaunchVariant]], chip: Chip
) -> Iterator[tuple[int, Grid, TritonFunction, list[Any]]]:
    """Each variant's number and grid, and what `built` gives. As in Triton's autotuner, those are
    left out that fail an assertion or need more than the chip has, unless all do."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import PTXASError

    errors = []
    for number, make in enumerate(variants):
        variant = make()
        try:
            kernel, passed = built(function, variant, chip)
            build(kernel, chip)
        except (CompileTimeAssertionFailure, PTXASError, DoesNotFit) as error:
            errors.append(error)
            continue
        yield number, variant.grid, kernel, passed
    if len(errors) == len(variants):
        raise errors[0]
