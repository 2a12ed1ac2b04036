"""Matmuls in cuBLASLt. The names and numbers are those of `cublasLt.h`, which a test checks."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import (
    POINTER,
    addressof,
    byref,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from functools import cache
from typing import Any

from ...ir.dtypes import bfloat16, float16, float32, float64
from ...ir.extern import Strided
from ...ir.routines import MatrixProduct, leading_dimension
from ...machine.chips import Chip
from .calls import Argument, At, NativeCall, Words
from .driver import address_of
from .provider import LibraryError, LibraryMissing, Problem, Refused


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


_Handle = c_void_p
_SET = _Handle, c_int, c_void_p, c_size_t
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (POINTER(_Handle),),
    "cublasLtMatmulDescCreate": (POINTER(_Handle), c_int, c_int),
    "cublasLtMatmulDescSetAttribute": _SET,
    "cublasLtMatmulDescDestroy": (_Handle,),
    "cublasLtMatrixLayoutCreate": (POINTER(_Handle), c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": _SET,
    "cublasLtMatrixLayoutDestroy": (_Handle,),
    "cublasLtMatmulPreferenceCreate": (POINTER(_Handle),),
    "cublasLtMatmulPreferenceSetAttribute": _SET,
    "cublasLtMatmulPreferenceDestroy": (_Handle,),
    "cublasLtMatmulAlgoGetHeuristic": (*[_Handle] * 7, c_int, POINTER(Heuristic), POINTER(c_int)),
    "cublasLtMatmulAlgoConfigGetAttribute": (
        c_void_p,
        c_int,
        c_void_p,
        c_size_t,
        POINTER(c_size_t),
    ),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, _Handle),
}

CUDA_R_32F = 0
CUDA_R_64F = 1
CUDA_R_16F = 2
CUDA_R_16BF = 14
CUBLAS_OP_T = 1
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_64F = 70
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUBLAS_STATUS_NOT_SUPPORTED = 15
CUBLASLT_MATMUL_DESC_TRANSA = 3
CUBLASLT_MATMUL_DESC_TRANSB = 4
CUBLASLT_MATMUL_DESC_EPILOGUE = 7
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
CUBLASLT_ALGO_CONFIG_ID = 0
CUBLASLT_ALGO_CONFIG_SPLITK_NUM = 2

_TYPES = {float16: CUDA_R_16F, bfloat16: CUDA_R_16BF, float32: CUDA_R_32F, float64: CUDA_R_64F}
_ALIGNMENTS = (
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
)
_CANDIDATES = 8
# Before CUDA 13.4.1 this algorithm, an H100's main one, is wrong if it splits the inner size into
# unequal parts. So they must be whole tiles, however deep those are.
_FAULTY_WHEN_SPLIT, _DEEPEST_TILE = 66, 128


@cache
def load() -> ctypes.CDLL:
    """The library that this process has already, as it does with PyTorch, or else the wheel's."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise LibraryMissing(str(error).partition("\n")[0]) from None


class Cublas:
    """The `Provider` for cuBLASLt on one GPU."""

    def __init__(self, library: Any, chip: Chip) -> None:
        self.chip, self.functions = chip, {}
        for name, parameters in PROTOTYPES.items():
            function = self.functions[name] = getattr(library, name)
            function.argtypes, function.restype = parameters, c_int
        library.cublasLtGetVersion.restype = c_size_t
        version = library.cublasLtGetVersion()
        self.name = f"cuBLAS {version // 10000}.{version // 100 % 100}.{version % 100}"
        self._handle: int | None = None

    def call(self, name: str, *arguments: object) -> None:
        status = self.functions[name](*arguments)
        if status == CUBLAS_STATUS_NOT_SUPPORTED:
            raise Refused(f"{name} does not support it")
        if status:
            raise LibraryError(f"{name} failed with status {status}")

    @property
    def handle(self) -> int | None:
        if self._handle is None:
            self.call("cublasLtCreate", byref(made := _Handle()))
            self._handle = made.value
        return self._handle

    def create(self, owner: object, kind: str, *arguments: object) -> _Handle:
        """A descriptor, which is host memory, for as long as `owner` lives."""
        self.call(f"cublasLt{kind}Create", byref(made := _Handle()), *arguments)
        weakref.finalize(owner, self.functions[f"cublasLt{kind}Destroy"], made).atexit = False
        return made

    def set(
        self, kind: str, descriptor: _Handle, attribute: int, value: ctypes._SimpleCData[Any]
    ) -> None:
        size = ctypes.sizeof(value)
        self.call(f"cublasLt{kind}SetAttribute", descriptor, attribute, byref(value), size)

    def plan(self, problem: Problem) -> _Matmul:
        return _Matmul(self, problem)


class _Matmul:
    """The plan of one matmul: cuBLASLt's descriptors, and the algorithm that it chose.

    cuBLAS counts along columns. So it is asked for the transposed product, `b.mT @ a.mT`.
    """

    can_be_captured = True

    def __init__(self, cublas: Cublas, problem: Problem) -> None:
        routine, (a, b, *_), (result,), settings, _ = problem
        assert isinstance(routine, MatrixProduct)
        self._cublas, self._adds = cublas, routine.adds
        compute, scale = CUBLAS_COMPUTE_32F, CUDA_R_32F
        if a.dtype is float64:
            compute, scale = CUBLAS_COMPUTE_64F, CUDA_R_64F
        elif a.dtype is float32 and settings.matmul_tf32:
            compute = CUBLAS_COMPUTE_32F_FAST_TF32
        number = ctypes.c_double if a.dtype is float64 else ctypes.c_float
        self._alpha = number(routine.alpha)
        self._beta = number(routine.beta if routine.adds == "matrix" else 0)

        self._description = cublas.create(self, "MatmulDesc", compute, scale)
        self._b = self._layout(b, CUBLASLT_MATMUL_DESC_TRANSA)
        self._a = self._layout(a, CUBLASLT_MATMUL_DESC_TRANSB)
        self._result = self._layout(result, None)
        if routine.adds == "bias":
            self._set(CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(CUBLASLT_EPILOGUE_BIAS))
            # The heuristic looks at how this is aligned.
            self._set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(2**40 + problem.alignment))
        self._algorithm = self._choose(problem)
        self.workspace_bytes = self._algorithm.workspaceSize

    def _set(self, attribute: int, value: ctypes._SimpleCData[Any]) -> None:
        self._cublas.set("MatmulDesc", self._description, attribute, value)

    def _layout(self, x: Strided, transposes: int | None) -> _Handle:
        cublas, (*batch, rows, columns), found = self._cublas, x.shape, leading_dimension(x)
        assert found is not None
        step, is_transposed = found
        if step * x.dtype.itemsize >= 2**31 or max(x.shape) >= 2**31:
            raise Refused("rows of 2 GiB give wrong values before CUDA 13.2")
        if batch and x.strides[0] == 0 and int(cublas.chip.architecture) >= 120:
            raise Refused("a batch stride of 0 reads out of bounds on this GPU")
        if is_transposed and transposes is not None:
            self._set(transposes, c_int32(CUBLAS_OP_T))
        sides = (rows, columns) if is_transposed else (columns, rows)
        layout = cublas.create(self, "MatrixLayout", _TYPES[x.dtype], *sides, step)
        if batch:
            count, stride = c_int32(batch[0]), c_int64(x.strides[0])
            cublas.set("MatrixLayout", layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count)
            cublas.set("MatrixLayout", layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride)
        return layout

    def _choose(self, problem: Problem) -> Heuristic:
        """The heuristic's first algorithm that has no known fault. It may raise `Refused`."""
        cublas, settings, dtype = self._cublas, problem.settings, problem.operands[0].dtype
        preference = cublas.create(self, "MatmulPreference")

        def prefer(attribute: int, value: ctypes._SimpleCData[Any]) -> None:
            cublas.set("MatmulPreference", preference, attribute, value)

        room = 32 << 20 if int(cublas.chip.architecture) >= 90 else 4 << 20
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(room))
        stacks = (x for x in problem.operands + problem.results if len(x.shape) == 3)
        alignment = math.gcd(problem.alignment, *(x.strides[0] * x.dtype.itemsize for x in stacks))
        for attribute in _ALIGNMENTS:  # that each matrix of a stack has, and not only the first
            prefer(attribute, c_uint32(alignment))
        may_round = {
            float16: settings.float16_partial_sums,
            bfloat16: settings.bfloat16_partial_sums,
        }
        if not may_round.get(dtype, True):
            exact = c_uint32(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
            prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, exact)

        found, count = (Heuristic * _CANDIDATES)(), c_int()
        layouts = self._b, self._a, self._result, self._result
        asked = cublas.handle, self._description, *layouts, preference, _CANDIDATES
        cublas.call("cublasLtMatmulAlgoGetHeuristic", *asked, found, byref(count))
        for each in found[: count.value]:
            if each.state == 0 and not self._is_faulty(each, problem.operands[0].shape[-1]):
                return each
        raise Refused("it has no algorithm for it")

    def _is_faulty(self, found: Heuristic, depth: int) -> bool:
        splits = self._about(found, CUBLASLT_ALGO_CONFIG_SPLITK_NUM)
        is_even = splits in (0, 1) or (splits > 1 and depth % (splits * _DEEPEST_TILE) == 0)
        return not is_even and self._about(found, CUBLASLT_ALGO_CONFIG_ID) == _FAULTY_WHEN_SPLIT

    def _about(self, found: Heuristic, attribute: int) -> int:
        value, written = c_int32(), c_size_t()
        asked = byref(found), attribute, byref(value), ctypes.sizeof(value), byref(written)
        self._cublas.call("cublasLtMatmulAlgoConfigGetAttribute", *asked)
        return value.value

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        if self._adds == "bias":
            self._set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(addresses[2]))
        self._cublas.call("cublasLtMatmul", *self._arguments(addresses, workspace, stream))

    def calls(self, addresses: Sequence[At], workspace: Argument, stream: At) -> list[NativeCall]:
        functions, calls = self._cublas.functions, []
        if self._adds == "bias":
            bias, setter = Words([addresses[2]]), functions["cublasLtMatmulDescSetAttribute"]
            given: Any = self._description.value, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.address, 8
            calls.append(NativeCall(address_of(setter), given, [bias]))
        arguments = self._arguments(addresses, workspace, stream)
        return [*calls, NativeCall(address_of(functions["cublasLtMatmul"]), arguments)]

    def _arguments(
        self, addresses: Sequence[Argument], workspace: Argument, stream: Argument
    ) -> list[Any]:
        """The arguments of `cublasLtMatmul`."""
        a, b, result = addresses[0], addresses[1], addresses[-1]
        added = addresses[2] if self._adds == "matrix" else result
        return [
            *(self._cublas.handle, self._description.value, addressof(self._alpha)),
            *(b, self._b.value, a, self._a.value, addressof(self._beta)),
            *(added, self._result.value, result, self._result.value),
            *(addressof(self._algorithm), workspace, self.workspace_bytes, stream),
        ]
