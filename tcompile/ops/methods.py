"""Tensor's methods. Type checkers see this class as a base of Tensor; at run time it is copied in."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from ..autograd import _api
from ..core.dispatch import apply_alike
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir import primitives as P
from . import (
    convert,
    creation,
    indexing,
    inplace,
    linalg,
    norms,
    pointwise,
    random,
    rearrange,
    reduction,
)
from . import shape as shape_ops
from .arguments import Operand, is_number
from .inplace import in_place

Operator = Callable[[Any, Any], Tensor]


def _method(function: Callable[..., Tensor]) -> Operator:
    """The method for an operator such as `+`. It leaves a foreign type its own turn."""

    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, Tensor) or is_number(other):
            return function(self, other)
        return (
            function(self, convert.tensor(other))
            if isinstance(other, np.ndarray)
            else NotImplemented
        )

    return method


def _arithmetic(function: Callable[..., Tensor], primitive: P.Primitive) -> Operator:
    """`_method`, behind a short cut for the commonest operands."""
    general = _method(function)

    def method(self: Tensor, other: Any) -> Any:
        result = apply_alike(primitive, self, other)
        return general(self, other) if result is None else result

    return method


def _reflected(function: Callable[..., Tensor]) -> Operator:
    def reflected(self: Tensor, other: Any) -> Any:
        if is_number(other):
            return function(other, self)
        return (
            function(convert.tensor(other), self)
            if isinstance(other, np.ndarray)
            else NotImplemented
        )

    return reflected


def _caster(dtype: dtypes.DType) -> Callable[[Any], Tensor]:
    return lambda self: convert.to(self, dtype=dtype)


class TensorMethods:
    __slots__ = ()

    abs = pointwise.abs
    add = pointwise.add
    addcdiv = pointwise.addcdiv
    addcmul = pointwise.addcmul
    atan2 = pointwise.atan2
    bitwise_and = pointwise.bitwise_and
    bitwise_not = pointwise.bitwise_not
    bitwise_or = pointwise.bitwise_or
    bitwise_xor = pointwise.bitwise_xor
    ceil = pointwise.ceil
    clamp = pointwise.clamp
    clip = pointwise.clip
    cos = pointwise.cos
    div = pointwise.div
    eq = pointwise.eq
    erf = pointwise.erf
    exp = pointwise.exp
    expm1 = pointwise.expm1
    floor = pointwise.floor
    floor_divide = pointwise.floor_divide
    fmod = pointwise.fmod
    ge = pointwise.ge
    gt = pointwise.gt
    isfinite = pointwise.isfinite
    isinf = pointwise.isinf
    isnan = pointwise.isnan
    le = pointwise.le
    lerp = pointwise.lerp
    log = pointwise.log
    log1p = pointwise.log1p
    logical_and = pointwise.logical_and
    logical_not = pointwise.logical_not
    logical_or = pointwise.logical_or
    lt = pointwise.lt
    masked_fill = pointwise.masked_fill
    maximum = pointwise.maximum
    minimum = pointwise.minimum
    mul = pointwise.mul
    ne = pointwise.ne
    neg = pointwise.neg
    pow = pointwise.pow
    reciprocal = pointwise.reciprocal
    relu = pointwise.relu
    remainder = pointwise.remainder
    round = pointwise.round
    rsqrt = pointwise.rsqrt
    sigmoid = pointwise.sigmoid
    sign = pointwise.sign
    sin = pointwise.sin
    sqrt = pointwise.sqrt
    square = pointwise.square
    sub = pointwise.sub
    tanh = pointwise.tanh
    trunc = pointwise.trunc

    chunk = shape_ops.chunk
    flatten = shape_ops.flatten
    flip = shape_ops.flip
    movedim = shape_ops.movedim
    narrow = shape_ops.narrow
    permute = shape_ops.permute
    reshape = shape_ops.reshape
    select = shape_ops.select
    split = shape_ops.split
    squeeze = shape_ops.squeeze
    t = shape_ops.t
    transpose = shape_ops.transpose
    tril = shape_ops.tril
    triu = shape_ops.triu
    unbind = shape_ops.unbind
    unflatten = shape_ops.unflatten
    unsqueeze = shape_ops.unsqueeze
    expand = shape_ops.expand
    repeat = shape_ops.repeat
    unfold = shape_ops.unfold
    view = shape_ops.view
    adjoint = rearrange.adjoint
    broadcast_to = rearrange.broadcast_to
    diag = rearrange.diag
    diag_embed = rearrange.diag_embed
    diagflat = rearrange.diagflat
    diagonal = rearrange.diagonal
    diff = rearrange.diff
    dsplit = rearrange.dsplit
    fliplr = rearrange.fliplr
    flipud = rearrange.flipud
    hsplit = rearrange.hsplit
    moveaxis = rearrange.moveaxis
    ravel = rearrange.ravel
    repeat_interleave = rearrange.repeat_interleave
    roll = rearrange.roll
    rot90 = rearrange.rot90
    split_with_sizes = rearrange.split_with_sizes
    swapaxes = rearrange.swapaxes
    swapdims = rearrange.swapdims
    tensor_split = rearrange.tensor_split
    tile = rearrange.tile
    vsplit = rearrange.vsplit

    all = reduction.all
    allclose = reduction.allclose
    amax = reduction.amax
    amin = reduction.amin
    any = reduction.any
    argmax = reduction.argmax
    argmin = reduction.argmin
    argsort = reduction.argsort
    cumsum = reduction.cumsum
    equal = reduction.equal
    isclose = reduction.isclose
    log_softmax = reduction.log_softmax
    logsumexp = reduction.logsumexp
    max = reduction.max
    mean = reduction.mean
    min = reduction.min
    norm = norms.norm
    dist = norms.dist
    renorm = norms.renorm
    prod = reduction.prod
    softmax = reduction.softmax
    sort = reduction.sort
    std = reduction.std
    sum = reduction.sum
    topk = reduction.topk
    var = reduction.var
    sum_to_size = reduction.sum_to_size

    gather = indexing.gather
    index_add = indexing.index_add
    index_select = indexing.index_select
    nonzero = indexing.nonzero
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add

    bmm = linalg.bmm
    dot = linalg.dot
    matmul = linalg.matmul
    mm = linalg.mm
    outer = linalg.outer

    new_full = creation.new_full
    new_ones = creation.new_ones
    new_zeros = creation.new_zeros

    clone = convert.clone
    contiguous = convert.contiguous
    detach = convert.detach
    detach_ = convert.detach_
    item = convert.item
    numpy = convert.numpy
    requires_grad_ = convert.requires_grad_
    to = convert.to
    tolist = convert.tolist

    copy_ = inplace.copy_
    fill_ = inplace.fill_
    normal_ = inplace.normal_
    uniform_ = inplace.uniform_
    zero_ = inplace.zero_

    abs_ = in_place(pointwise.abs)
    add_ = in_place(pointwise.add)
    addcdiv_ = in_place(pointwise.addcdiv)
    addcmul_ = in_place(pointwise.addcmul)
    bitwise_and_ = in_place(pointwise.bitwise_and)
    bitwise_or_ = in_place(pointwise.bitwise_or)
    bitwise_xor_ = in_place(pointwise.bitwise_xor)
    ceil_ = in_place(pointwise.ceil)
    clamp_ = in_place(pointwise.clamp)
    cos_ = in_place(pointwise.cos)
    div_ = in_place(pointwise.div)
    erf_ = in_place(pointwise.erf)
    exp_ = in_place(pointwise.exp)
    floor_ = in_place(pointwise.floor)
    floor_divide_ = in_place(pointwise.floor_divide)
    lerp_ = in_place(pointwise.lerp)
    log_ = in_place(pointwise.log)
    masked_fill_ = in_place(pointwise.masked_fill)
    mul_ = in_place(pointwise.mul)
    neg_ = in_place(pointwise.neg)
    pow_ = in_place(pointwise.pow)
    reciprocal_ = in_place(pointwise.reciprocal)
    relu_ = in_place(pointwise.relu)
    remainder_ = in_place(pointwise.remainder)
    round_ = in_place(pointwise.round)
    rsqrt_ = in_place(pointwise.rsqrt)
    sigmoid_ = in_place(pointwise.sigmoid)
    sign_ = in_place(pointwise.sign)
    sin_ = in_place(pointwise.sin)
    sqrt_ = in_place(pointwise.sqrt)
    sub_ = in_place(pointwise.sub)
    tanh_ = in_place(pointwise.tanh)
    index_add_ = in_place(indexing.index_add)
    scatter_ = in_place(indexing.scatter)
    scatter_add_ = in_place(indexing.scatter_add)

    __add__: ClassVar[Operator] = _arithmetic(pointwise.add, P.Add)
    __radd__: ClassVar[Operator] = __add__
    __iadd__ = add_
    __sub__: ClassVar[Operator] = _arithmetic(pointwise.sub, P.Sub)
    __rsub__: ClassVar[Operator] = _reflected(pointwise.sub)
    __isub__ = sub_
    __mul__: ClassVar[Operator] = _arithmetic(pointwise.mul, P.Mul)
    __rmul__: ClassVar[Operator] = __mul__
    __imul__ = mul_
    __truediv__: ClassVar[Operator] = _arithmetic(pointwise.div, P.Div)
    __rtruediv__: ClassVar[Operator] = _reflected(pointwise.div)
    __itruediv__ = div_
    __floordiv__: ClassVar[Operator] = _method(pointwise.floor_divide)
    __rfloordiv__: ClassVar[Operator] = _reflected(pointwise.floor_divide)
    __ifloordiv__ = floor_divide_
    __mod__: ClassVar[Operator] = _method(pointwise.remainder)
    __rmod__: ClassVar[Operator] = _reflected(pointwise.remainder)
    __imod__ = remainder_
    __pow__: ClassVar[Operator] = _method(pointwise.pow)
    __rpow__: ClassVar[Operator] = _reflected(pointwise.pow)
    __ipow__ = pow_
    __xor__: ClassVar[Operator] = _method(pointwise.bitwise_xor)
    __rxor__: ClassVar[Operator] = _reflected(pointwise.bitwise_xor)
    __ixor__ = bitwise_xor_
    __and__: ClassVar[Operator] = _method(pointwise.bitwise_and)
    __rand__: ClassVar[Operator] = _reflected(pointwise.bitwise_and)
    __iand__ = bitwise_and_
    __or__: ClassVar[Operator] = _method(pointwise.bitwise_or)
    __ror__: ClassVar[Operator] = _reflected(pointwise.bitwise_or)
    __ior__ = bitwise_or_
    __eq__: ClassVar[Operator] = _method(pointwise.eq)  # type: ignore[assignment]
    __ne__: ClassVar[Operator] = _method(pointwise.ne)  # type: ignore[assignment]
    __lt__: ClassVar[Operator] = _method(pointwise.lt)
    __le__: ClassVar[Operator] = _method(pointwise.le)
    __gt__: ClassVar[Operator] = _method(pointwise.gt)
    __ge__: ClassVar[Operator] = _method(pointwise.ge)
    __matmul__: ClassVar[Operator] = _method(linalg.matmul)
    __rmatmul__: ClassVar[Operator] = _reflected(linalg.matmul)
    __neg__ = pointwise.neg
    __abs__ = pointwise.abs
    __invert__ = pointwise.bitwise_not
    __getitem__ = indexing.get_item
    __setitem__ = indexing.set_item
    __bool__ = convert.truth
    __index__ = convert.index
    __array__ = convert.as_array
    __repr__ = convert.text
    __format__ = convert.formatted
    __deepcopy__ = convert.deepcopy
    __reduce_ex__ = convert.reduce
    _copy_in_order = convert.copy_in_order
    _make_subclass = staticmethod(convert.make_subclass)

    multinomial = random.multinomial
    backward = _api.tensor_backward
    register_hook = _api.register_hook
    register_post_accumulate_grad_hook = _api.register_post_accumulate_grad_hook
    retain_grad = _api.retain_grad
    retains_grad = property(_api.retains_grad)
    data = property(convert.get_data, convert.set_data)

    def __new__(cls, *args: Any) -> Any:
        return convert.construct(cls, *args)  # type: ignore[arg-type]

    def __pos__(self: Any) -> Tensor:
        return self

    def __int__(self: Any) -> builtins.int:
        return builtins.int(self.item())

    def __float__(self: Any) -> builtins.float:
        return builtins.float(self.item())

    def __iter__(self: Any) -> Iterator[Tensor]:
        if self.ndim == 0:
            raise TypeError("a tensor with no dimensions cannot be iterated over")
        return iter(self.unbind(0))

    def __contains__(self: Any, value: Operand) -> builtins.bool:
        return builtins.bool((self == value).any())

    @property
    def T(self: Any) -> Tensor:
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self: Any) -> Tensor:
        return self.transpose(-2, -1)

    def where(self: Any, condition: Tensor, other: Operand) -> Tensor:
        return pointwise.where(condition, self, other)

    def view_as(self: Any, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self: Any, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def type_as(self: Any, other: Tensor) -> Tensor:
        return self.to(other)

    def cpu(self: Any) -> Tensor:
        return self.to("cpu")

    half = _caster(dtypes.float16)
    bfloat16 = _caster(dtypes.bfloat16)
    double = _caster(dtypes.float64)
    long = _caster(dtypes.int64)
    float = _caster(dtypes.float32)
    int = _caster(dtypes.int32)
    bool = _caster(dtypes.bool_)


_OWN = (
    "__module__",
    "__doc__",
    "__slots__",
    "__hash__",
    "__annotations__",
    "__firstlineno__",
    "__static_attributes__",
)
for _name, _member in vars(TensorMethods).items():
    if _name not in _OWN:
        setattr(Tensor, _name, _member)
