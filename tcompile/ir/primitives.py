"""The primitives. Each entry gives the shape and dtype of the result, and its meaning in NumPy.

Operands have been promoted and checked by the operator that calls the primitive. Those of a
pointwise primitive broadcast, and may be Python numbers. Parameters are hashable, and are given in
order. A node has them by name too: see `parameters.py`.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np

from . import dtypes, gathers, orders, reductions, scans, special
from .dtypes import DType
from .layout import Shape, broadcast_shapes, inverse, permuted, reshaped_strides, with_size

Array = np.ndarray
Inferred = tuple[Shape, DType]


class Type(Protocol):
    """An operand, as a shape rule sees it: a tensor's metadata, or a node."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Kind(enum.Enum):
    """How a primitive's result depends on its operands. Passes and fusion go by this."""

    SOURCE = "reads no tensor"
    POINTWISE = "each element comes from the operands' elements at the same place"
    VIEW = "each element is one of the operand's, at a place known from the shapes"
    REDUCE = "combines the elements along some dimensions, and keeps those with size 1"
    BATCH = "changes which dimensions `vmap` hides, and never gets into a graph"
    OTHER = "has its own treatment in the code generators"


class Shortcut(enum.Enum):
    """A parameter of some pointwise nodes, which only a GPU's kernels heed: see `passes/shortcuts.py`."""

    QUICK = "an approximate instruction"
    REFINED = "an approximate reciprocal, and a step of Newton's method"
    CONTRACTED = "a sum whose product is not rounded"

    def __repr__(self) -> str:
        return self.name.lower()


class Primitive:
    """One of the few operations that operators are written in, and that a graph's nodes apply."""

    def __init__(
        self,
        name: str,
        kind: Kind,
        infer: Callable[..., Inferred],
        numpy: Callable[..., Array],
        parameters: tuple[str, ...] = (),
        *,
        strides: Callable[..., tuple[Shape, int]] | None = None,
        cost: int = 1,
    ) -> None:
        self.name = name
        self.kind = kind
        self.infer = infer  # (operands' types, *parameters)
        self.numpy = numpy  # (*operands' arrays, *parameters)
        self.parameters = parameters  # their names
        self.strides = strides  # of a view that shares memory: its strides and added offset
        self.cost = cost  # rough instructions for each element
        # For a view that only strides can express: the plainer views that stand for it in a graph.
        self.in_graph: Callable[..., tuple[Any, ...]] | None = None

    def evaluate(self, arrays: list[Any], params: tuple[Any, ...], dtype: DType) -> Array:
        """The result in NumPy. Half types are computed in float32, and rounded once."""
        if self.kind in (Kind.POINTWISE, Kind.REDUCE) or self in _ARITHMETIC:
            arrays = [_widen(array) for array in arrays]
        if params and type(params[0]) is Shortcut:
            params = ()
        return np.asarray(self.numpy(*arrays, *params)).astype(dtype.numpy, copy=False)

    def __repr__(self) -> str:
        return self.name


def _widen(array: Array) -> Array:
    half = getattr(array, "itemsize", 0) == 2 and array.dtype.kind != "i"
    return array.astype(np.float32) if half else array


def _define(rules: Any, kind: Kind, parameters: tuple[str, ...] = (), cost: int = 1) -> Primitive:
    """A primitive from a class that groups its rules."""
    name, strides = rules.__name__[1:].lower(), getattr(rules, "strides", None)
    return Primitive(name, kind, rules.infer, rules.numpy, parameters, strides=strides, cost=cost)


# Sources


def no_value(*args: object) -> NoReturn:
    raise AssertionError("this primitive has no value of its own")


def _stated(types: list[Type], shape: Shape, dtype: DType, *rest: Any) -> Inferred:
    return shape, dtype


def _full(shape: Shape, dtype: DType, value: Any) -> Array:
    return np.full(shape, dtypes.converted(value, dtype))


Input = Primitive(
    "input", Kind.SOURCE, _stated, no_value, ("shape", "dtype", "input_strides", "number")
)
Full = Primitive("full", Kind.SOURCE, _stated, _full, ("shape", "dtype", "fill_value"), cost=0)
Iota = Primitive(  # 0, 1, 2, ... in row-major order
    "iota",
    Kind.SOURCE,
    lambda types, shape: (shape, dtypes.int64),
    lambda shape: np.arange(math.prod(shape), dtype=np.int64).reshape(shape),
    ("shape",),
)


# Pointwise


def _pointwise(
    name: str,
    numpy: Callable[..., Array],
    cost: int = 1,
    result: DType | None = None,
    parameters: tuple[str, ...] = ("shortcut",),
) -> Primitive:
    def infer(types: list[Type], *params: Any) -> Inferred:
        values = types[1:] if name == "where" else types
        # A number beside a half tensor is a float32 constant, so the narrowest type decides.
        dtype = result or min((t.dtype for t in values), key=lambda d: d.itemsize)
        return broadcast_shapes(*[t.shape for t in types]), dtype

    return Primitive(name, Kind.POINTWISE, infer, numpy, parameters, cost=cost)


def _dividing(function: Callable[..., Array]) -> Callable[..., Array]:
    def divide(a: Array, b: Array) -> Array:
        if np.result_type(a, b).kind != "f" and np.size(a) and not np.all(b):
            raise RuntimeError(DIVISION_BY_ZERO)
        return function(a, b)

    return divide


def bad_index(index: int, size: int) -> str:
    return f"index {index} is out of range for a dimension of size {size}"


def _check_index(index: Array, size: int, wrap: bool, error: type[Exception]) -> Array:
    bad = (index < (-size if wrap else 0)) | (index >= size)
    if bad.any():
        raise error(bad_index(index[bad].flat[0], size))
    return np.where(index < 0, index + size, index)


def _copy(x: Array, order: Shape) -> Array:
    return x.transpose(order).copy().transpose(inverse(order))


DIVISION_BY_ZERO = "ZeroDivisionError: integer division or remainder by zero"

Neg = _pointwise("neg", np.negative)
Abs = _pointwise("abs", np.abs)
Not = _pointwise("not", np.invert)
Floor = _pointwise("floor", np.floor)
Round = _pointwise("round", np.rint)
Sqrt = _pointwise("sqrt", np.sqrt, 6)
Exp = _pointwise("exp", np.exp, 14)
Expm1 = _pointwise("expm1", np.expm1, 40)
Log = _pointwise("log", np.log, 20)
Log1p = _pointwise("log1p", np.log1p, 26)
Tanh = _pointwise("tanh", np.tanh, 20)
Erf = _pointwise("erf", special.erf, 30)
Sin = _pointwise("sin", np.sin, 40)
Cos = _pointwise("cos", np.cos, 40)
Add = _pointwise("add", np.add)
Sub = _pointwise("sub", np.subtract)
Mul = _pointwise("mul", np.multiply)
Div = _pointwise("div", np.true_divide, 3)
Pow = _pointwise("pow", special.power, 60)
Atan2 = _pointwise("atan2", np.arctan2, 60)
CopySign = _pointwise("copysign", np.copysign, 2)
Quotient = _pointwise("quotient", _dividing(lambda a, b: (a - np.fmod(a, b)) // b), 30)  # towards 0
Fmod = _pointwise("fmod", _dividing(np.fmod), 30)
Maximum = _pointwise("maximum", np.maximum, 2)
Minimum = _pointwise("minimum", np.minimum, 2)
And = _pointwise("and", np.bitwise_and)
Or = _pointwise("or", np.bitwise_or)
Xor = _pointwise("xor", np.bitwise_xor)
Less = _pointwise("less", np.less, result=dtypes.bool_)
LessEqual = _pointwise("less_equal", np.less_equal, result=dtypes.bool_)
Equal = _pointwise("equal", np.equal, result=dtypes.bool_)
NotEqual = _pointwise("not_equal", np.not_equal, result=dtypes.bool_)
Where = _pointwise("where", np.where)
Copy = _pointwise("copy", _copy, 0, parameters=("order",))  # of its dimensions in memory
Random = _pointwise("random", special.uniform, 16, dtypes.float32)  # of a key and a counter
# Raises `error` for an index outside [0, size). With `wrap`, a negative one counts from the end.
CheckIndex = _pointwise("check_index", _check_index, 4, parameters=("size", "wrap", "error"))
FALLIBLE = {CheckIndex, Quotient, Fmod}


class _Cast:
    @staticmethod
    def infer(types: list[Type], dtype: DType) -> Inferred:
        return types[0].shape, dtype

    @staticmethod
    def numpy(x: Array, dtype: DType) -> Array:
        return dtypes.converted(x, dtype)


Cast = _define(_Cast, Kind.POINTWISE, ("dtype",))


# Views


class _Permute:
    @staticmethod
    def infer(types: list[Type], order: Shape) -> Inferred:
        return permuted(types[0].shape, order), types[0].dtype

    @staticmethod
    def strides(shape: Shape, strides: Shape, order: Shape) -> tuple[Shape, int]:
        return permuted(strides, order), 0

    numpy = np.transpose


Permute = _define(_Permute, Kind.VIEW, ("order",), cost=0)


def _given_shape(types: list[Type], shape: Shape) -> Inferred:
    return shape, types[0].dtype


class _Reshape:
    @staticmethod
    def strides(shape: Shape, strides: Shape, target: Shape) -> tuple[Shape, int]:
        found = reshaped_strides(shape, strides, target)
        if found is None:
            raise RuntimeError(
                f"a tensor of shape {list(shape)} and strides {list(strides)} cannot be viewed "
                f"as {list(target)}; use reshape(), which copies where it must"
            )
        return found, 0

    infer = _given_shape
    numpy = np.reshape


Reshape = _define(_Reshape, Kind.VIEW, ("shape",), cost=0)


class _Expand:
    @staticmethod
    def strides(shape: Shape, strides: Shape, target: Shape) -> tuple[Shape, int]:
        new = len(target) - len(shape)
        found = [s if n == wanted else 0 for n, s, wanted in zip(shape, strides, target[new:])]
        for dim in reversed(range(new)):  # one of size 1 has the stride that `unsqueeze` gives it
            found.insert(0, target[dim + 1] * found[0] if shape and target[dim] == 1 else 0)
        return tuple(found), 0

    infer = _given_shape
    numpy = np.broadcast_to


Expand = _define(_Expand, Kind.VIEW, ("shape",), cost=0)


class _Slice:
    @staticmethod
    def infer(types: list[Type], dim: int, start: int, length: int, step: int) -> Inferred:
        return with_size(types[0].shape, dim, length), types[0].dtype

    @staticmethod
    def strides(
        shape: Shape, strides: Shape, dim: int, start: int, length: int, step: int
    ) -> tuple[Shape, int]:
        return with_size(strides, dim, strides[dim] * step), start * strides[dim]

    @staticmethod
    def numpy(x: Array, dim: int, start: int, length: int, step: int) -> Array:
        return x[(slice(None),) * dim + (slice(start, start + length * step, step),)]


Slice = _define(_Slice, Kind.VIEW, ("dim", "start", "length", "step"), cost=0)


class _Window:
    """Sliding windows along `dim`; a new last dimension runs through each."""

    @staticmethod
    def infer(types: list[Type], dim: int, size: int, step: int) -> Inferred:
        shape = types[0].shape
        return (*with_size(shape, dim, (shape[dim] - size) // step + 1), size), types[0].dtype

    @staticmethod
    def strides(shape: Shape, strides: Shape, dim: int, size: int, step: int) -> tuple[Shape, int]:
        return (*with_size(strides, dim, strides[dim] * step), strides[dim]), 0

    @staticmethod
    def numpy(x: Array, dim: int, size: int, step: int) -> Array:
        windows = np.lib.stride_tricks.sliding_window_view(x, size, dim)
        return windows[(slice(None),) * dim + (slice(None, None, step),)]


Window = _define(_Window, Kind.VIEW, ("dim", "size", "step"), cost=0)


class _Diagonal:
    """The diagonal of the last two dimensions, which have one size."""

    @staticmethod
    def infer(types: list[Type]) -> Inferred:
        return types[0].shape[:-1], types[0].dtype

    @staticmethod
    def strides(shape: Shape, strides: Shape) -> tuple[Shape, int]:
        return (*strides[:-2], strides[-2] + strides[-1]), 0

    @staticmethod
    def numpy(x: Array) -> Array:
        diagonal = x.diagonal(0, -2, -1)
        diagonal.flags.writeable = x.flags.writeable
        return diagonal

    @staticmethod
    def in_graph(shape: Shape) -> tuple[Any, ...]:
        *batch, n = shape[:-1]
        return (Reshape, ((*batch, n * n),)), (Slice, (len(batch), 0, n, n + 1))


Diagonal = _define(_Diagonal, Kind.VIEW, cost=0)
Diagonal.in_graph = _Diagonal.in_graph


def _unchanged(types: list[Type], *params: Any) -> Inferred:
    return types[0].shape, types[0].dtype


# A view to the compiler, and a copy to users, whose strides are never negative.
Flip = Primitive(
    "flip", Kind.VIEW, _unchanged, lambda x, dims: np.flip(x, dims).copy(), ("dims",), cost=0
)


# Reductions


def _reduction(name: str, ufunc: np.ufunc) -> Primitive:
    def infer(types: list[Type], dims: Shape) -> Inferred:
        return tuple(1 if d in dims else n for d, n in enumerate(types[0].shape)), types[0].dtype

    return Primitive(
        name, Kind.REDUCE, infer, functools.partial(reductions.reduce, ufunc), ("dims",)
    )


Sum = _reduction("sum", np.add)
Prod = _reduction("prod", np.multiply)
Max = _reduction("max", np.maximum)
Min = _reduction("min", np.minimum)
COMBINE = {Sum: Add, Prod: Mul, Max: Maximum, Min: Minimum}


def identity(reduction: Primitive, dtype: DType) -> Any:
    if reduction in (Sum, Prod):
        return int(reduction is Prod)
    return dtypes.extreme(dtype, highest=reduction is Min)


# The rest


class _Matmul:
    """The product of two stacks of matrices, which have the same leading dimensions.

    With float32 as the result's `dtype`, a product of half operands is not rounded.
    """

    @staticmethod
    def infer(types: list[Type], dtype: DType | None = None) -> Inferred:
        return (*types[0].shape[:-1], types[1].shape[-1]), dtype or types[0].dtype

    @staticmethod
    def numpy(a: Array, b: Array, dtype: DType | None = None) -> Array:
        return np.matmul(a, b)


Matmul = _define(_Matmul, Kind.OTHER, ("dtype",))


class _GroupedMatmul:
    """Several matmuls whose sizes are in a tensor, as for a mixture of experts.

    Operands: a matrix `a`, then `b`, and int32 `ends` of the groups, which rise and are in range.

    If `b` has a matrix for each group, groups are ranges of `a`'s rows, and the rows after the last
    give zeros. If it is one matrix, they are ranges of the inner size, and each has its own result.
    """

    @staticmethod
    def infer(types: list[Type], dtype: DType) -> Inferred:
        a, b, ends = (each.shape for each in types)
        return (*(ends if len(b) == 2 else ()), a[0], b[-1]), dtype

    @staticmethod
    def numpy(a: Array, b: Array, ends: Array, dtype: DType) -> Array:
        result = np.zeros((*(ends.shape if b.ndim == 2 else ()), len(a), b.shape[-1]), a.dtype)
        for group, part in enumerate(map(slice, (0, *ends), ends)):
            if b.ndim == 2:
                np.matmul(a[:, part], b[part], result[group])
            else:
                np.matmul(a[part], b[group], result[part])
        return result


GroupedMatmul = _define(_GroupedMatmul, Kind.OTHER, ("dtype",))


class _Cat:
    @staticmethod
    def infer(types: list[Type], dim: int) -> Inferred:
        return with_size(types[0].shape, dim, sum(t.shape[dim] for t in types)), types[0].dtype

    @staticmethod
    def numpy(*args: Any) -> Array:
        return np.concatenate(args[:-1], args[-1])


Cat = _define(_Cat, Kind.OTHER, ("dim",))


Axes = gathers.Axes


class _Gather:
    """Looks elements up by their indices.

    Operands: a source, and checked indices that have the result's rank and broadcast to it.

    For each dimension of the source, `axes` holds the dimension of the result that runs along it,
    or None where the next index operand picks the place.
    """

    @staticmethod
    def infer(types: list[Type], axes: Axes, shape: Shape) -> Inferred:
        return shape, types[0].dtype

    @staticmethod
    def numpy(x: Array, *rest: Any) -> Array:
        *indices, axes, shape = rest
        return gathers.gather(x, indices, axes, shape)


Gather = _define(_Gather, Kind.OTHER, ("axes", "shape"), cost=2)


class _Scatter:
    """Updates elements at their indices. Its operands are a base, values and indices.

    `reduction` combines a value with what is there; None replaces it.
    """

    infer = _unchanged

    @staticmethod
    def numpy(base: Array, values: Array, *rest: Any) -> Array:
        *indices, axes, reduction = rest
        result = base.copy()
        gathers.scatter_into(result, values, indices, axes, reduction and COMBINE[reduction].numpy)
        return result


Scatter = _define(_Scatter, Kind.OTHER, ("axes", "reduction"))


# Scans. With `reverse`, they run from the end of their dimension.

Scan = Primitive(  # the running result of a reduction
    "scan",
    Kind.OTHER,
    _unchanged,
    lambda x, reduction, *along: scans.running(x, COMBINE[reduction].numpy, *along),
    ("reduction", "dim", "reverse"),
    cost=4,
)
# Of terms and factors: out[i] = terms[i] + factors[i - 1] * out[i - 1]. Here 0 * inf is 0.
Recurrence = Primitive(
    "recurrence", Kind.OTHER, _unchanged, scans.recurrence, ("dim", "reverse"), cost=8
)
# Of terms and rising levels: out[i] = the sum over j <= i of terms[j] * exp(levels[j] - levels[i]).
DecayedSum = Primitive(
    "decayedsum", Kind.OTHER, _unchanged, scans.decayed_sum, ("dim", "reverse"), cost=40
)
SCANS = (Scan, Recurrence, DecayedSum)


# Places in the stable order of the last dimension, in which NaN counts as the largest value.


def _top_places(types: list[Type], descending: bool, count: int) -> Inferred:
    return (*types[0].shape[:-1], count), dtypes.int64


Argsort = Primitive(  # all of them
    "argsort",
    Kind.OTHER,
    lambda types, descending: (types[0].shape, dtypes.int64),
    orders.argsort,
    ("descending",),
)
# The first `count` of them.
TopK = Primitive("topk", Kind.OTHER, _top_places, orders.top, ("descending", "count"))
# The one with each row's rank in the rising order. The ranks are an operand, and are in range.
Kth = Primitive("kth", Kind.OTHER, lambda types: (types[1].shape, dtypes.int64), orders.kth)
ORDERS = (Argsort, TopK, Kth)


# A launch with several results, and no value itself: see `extern.py`. `layouts` has the shape,
# strides and dtype of each result. Only the user's own code has `user_arguments`: see `user.py`.
Extern = Primitive(
    "extern",
    Kind.OTHER,
    lambda types, *params: ((), dtypes.uint8),
    no_value,
    ("routine", "layouts", "user_arguments"),
)
# One result of such a launch.
Result = Primitive("result", Kind.OTHER, _stated, no_value, ("shape", "dtype", "number"))

# What operators apply on a GPU or under `compile`, which a graph has as an Extern. Its routine is
# a `routines.Convolution`. The result has `shape`, but comes in memory's order.
Convolve = Primitive(
    "convolve",
    Kind.OTHER,
    lambda types, routine, shape: (permuted(shape, routine.order), types[0].dtype),
    lambda a, b, routine, shape: routine.in_numpy(a, b, shape),
    ("routine", "shape"),
)

_ARITHMETIC = {Matmul, GroupedMatmul, Scatter, *SCANS, *ORDERS}
