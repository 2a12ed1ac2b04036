"""A stand-in for cuBLASLt. Descriptors are the real library's, and are read back from it.

Only what needs a GPU is replaced: the handle, the heuristic, and the matmul itself.
"""

import ctypes
from ctypes import byref, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tcompile.runtime.cuda import cublas

from .arrays import array_at, as_tf32, use_workspace
from .memory import Fault

REAL = cublas.load  # before any test replaces it
TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
INVALID_VALUE, EXECUTION_FAILED = 7, 13
WORKSPACE = 512
GOOD, FAULTY = 21, 66  # algorithms
SPLITS = 3  # of the inner size, by the second. It is wrong unless they are equal.


class Layout(NamedTuple):
    dtype: type
    rows: int
    columns: int
    step: int
    count: int
    batch_stride: int

    def array(self, memory, address, alignment):
        if self.count > 1 and self.batch_stride * np.dtype(self.dtype).itemsize % alignment:
            raise Fault("the later matrices of a stack are not aligned as was promised")
        shape = self.count, self.rows, self.columns
        strides = self.batch_stride, 1, self.step
        return array_at(memory, address, shape, strides, self.dtype, alignment)


class Cublas:
    """`calls` has what each matmul was asked for. `spoil` is applied to each product."""

    def __init__(self, driver):
        self._driver, self._real = driver, REAL()
        self.calls, self.spoil, self.refuses, self.fails = [], lambda x: x, lambda c: False, False
        self.cublasLtGetVersion = self._real.cublasLtGetVersion
        for name, parameters in cublas.PROTOTYPES.items():
            own = getattr(self, f"_{name}", None)
            wrap = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)
            setattr(self, name, wrap(self._guarded(own)) if own else getattr(self._real, name))

    def _guarded(self, function):
        def call(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:  # nothing can be raised through C
                self._driver.faults.append(error)
                return INVALID_VALUE

        return call

    def _get(self, kind, descriptor, attribute, value):
        get, written = getattr(self._real, f"cublasLt{kind}GetAttribute"), ctypes.c_size_t()
        size = ctypes.c_size_t(ctypes.sizeof(value))
        assert get(c_void_p(descriptor), attribute, byref(value), size, byref(written)) == 0
        return value.value

    def _layout(self, descriptor):
        kinds = c_uint32, c_int32, c_uint64, c_uint64, c_int64, c_int32, c_int64
        kind, order, *rest = (
            self._get("MatrixLayout", descriptor, n, kind()) for n, kind in enumerate(kinds)
        )
        layout = Layout(TYPES[kind], *rest)
        assert order == 0 and layout.step >= layout.rows > 0 and layout.columns > 0
        return layout

    def _described(self, description, *descriptors):
        a, b, c, d = layouts = list(map(self._layout, descriptors))
        compute, scale, flips_a, flips_b, epilogue = (
            self._get("MatmulDesc", description, n, c_int32()) for n in (0, 1, 3, 4, 7)
        )
        m, k = a[1:3][:: -1 if flips_a else 1]
        assert (k, d.columns) == b[1:3][:: -1 if flips_b else 1] and m == d.rows
        assert c == d and a.count == b.count == d.count and a.dtype is b.dtype
        assert d.dtype is a.dtype or (d.dtype is np.float32 and compute == 68)
        allowed = {np.float64: [(70, 1)], np.float32: [(68, 0), (77, 0)]}.get(a.dtype, [(68, 0)])
        assert (compute, scale) in allowed and epilogue in (1, 4)
        bias = self._get("MatmulDesc", description, 8, c_uint64())
        assert bool(bias) == (epilogue == 4)
        flips = flips_a, flips_b
        return {"layouts": layouts, "flips": flips, "compute": compute, "bias": bias, "depth": k}

    def _cublasLtCreate(self, handle):
        handle[0] = self._driver.contexts[-1]

    def _cublasLtMatmulAlgoGetHeuristic(self, handle, description, *rest):
        """The first that it offers is one that is known to be wrong."""
        *layouts, preference, wanted, found, count = rest
        asked = self._described(description, *layouts)
        alignments = {self._get("MatmulPreference", preference, n, c_uint32()) for n in range(5, 9)}
        (alignment,) = alignments
        assert asked["bias"] % alignment == 0 and wanted >= 2
        assert self._get("MatmulPreference", preference, 1, c_uint64()) >= WORKSPACE
        mask = self._get("MatmulPreference", preference, 3, c_uint32())
        count[0] = 0 if self.refuses(asked) else 2
        for place, algorithm in enumerate([(FAULTY, 0, SPLITS), (GOOD, 0, 1)]):
            found[place].algo[:5] = *algorithm, alignment, mask
            found[place].workspaceSize, found[place].state = WORKSPACE, 0

    def _cublasLtMatmulAlgoConfigGetAttribute(self, algorithm, attribute, value, size, written):
        assert size == 4 and attribute in (0, 2)
        c_int32.from_address(value).value = (c_uint64 * 8).from_address(algorithm)[attribute]

    def _cublasLtMatmul(self, handle, description, alpha, a, la, b, lb, beta, c, lc, d, ld, *rest):
        algorithm, workspace, room, stream = rest
        kind, _, _, alignment, mask = (c_uint64 * 5).from_address(algorithm)
        assert handle == self._driver.contexts[-1], "the handle is another GPU's"
        assert room >= WORKSPACE and workspace % 256 == 0
        if self.fails:
            return EXECUTION_FAILED
        asked = self._described(description, la, lb, lc, ld)
        assert kind == GOOD or asked["depth"] % SPLITS == 0
        asked["algorithm"] = kind
        number = ctypes.c_double if asked["compute"] == 70 else ctypes.c_float
        alpha, beta = (number.from_address(x).value for x in (alpha, beta))
        self.calls.append(asked | {"beta": beta, "mask": mask, "in_place": beta and c == d})

        def multiply(memory):
            arrays = [
                layout.array(memory, at, alignment)
                for layout, at in zip(asked["layouts"], (a, b, c, d))
            ]
            use_workspace(memory, workspace, WORKSPACE, arrays)
            if any(np.may_share_memory(x, arrays[3]) for x in arrays[: 2 + (c != d)]):
                raise Fault("a matmul's result overlaps an operand")
            factors = [x.mT if flips else x for x, flips in zip(arrays, asked["flips"])]
            if asked["compute"] == 77:
                factors = map(as_tf32, factors)
            with np.errstate(all="ignore"):
                total = alpha * np.matmul(*[x.astype(np.float64) for x in factors])
                if beta:
                    total += beta * arrays[2].astype(np.float64)
                if asked["bias"]:
                    rows, dtype = arrays[3].shape[1], arrays[3].dtype
                    bias = array_at(memory, asked["bias"], (rows, 1), (1, 1), dtype, alignment)
                    total += bias.astype(np.float64)
                arrays[3][...] = self.spoil(total)

        self._driver.submit_for_library(stream, multiply)
