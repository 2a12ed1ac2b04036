"""Tensor's methods. Type checkers see this class as a base of Tensor; at run time it is copied in."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from ..autograd._internal import (
    register_hook,
    register_post_accumulate_grad_hook,
    retain_grad,
    retains_grad,
    tensor_backward,
)
from ..core.dispatch import apply_alike
from ..core.tensor import Operand, Tensor
from ..ir import dtypes
from ..ir import primitives as P
from . import (
    convert,
    copies,
    exchange,
    formats,
    history,
    indexing,
    legacy,
    linalg,
    maths,
    pointwise,
    printing,
    rearrange,
    special,
)
from .arguments import is_number
from .complex import ARITHMETIC, ComplexTensor
from .method_table import OperatorMethods
from .missing import MISSING_METHODS, Missing
from .spellings import parameters, spelled

Operator = Callable[[Any, Any], Tensor]


def _method(function: Callable[..., Tensor]) -> Operator:
    """The method for an operator such as `+`. It leaves a foreign type its own turn."""

    def method(self: Tensor, other: object) -> Any:
        if type(other) is ComplexTensor or type(other) is complex:
            return ARITHMETIC.get(function.__name__, function)(self, other)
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

    def method(self: Tensor, other: object) -> Any:
        result = apply_alike(primitive, self, other)
        return general(self, other) if result is None else result

    return method


def _reflected(function: Callable[..., Tensor]) -> Operator:
    general = _method(lambda self, other: function(other, self))

    def method(self: Tensor, other: object) -> Any:
        if type(other) is complex:
            return ARITHMETIC.get(function.__name__, function)(other, self)
        return general(self, other)

    return method


def _in_place(function: Callable[..., Tensor]) -> Operator:
    """The method for an operator such as `+=`. As in PyTorch, `x += array` is `x = x + array`."""
    return lambda self, other: (
        NotImplemented if type(other) is np.ndarray else function(self, other)
    )


def _caster(dtype: dtypes.DType) -> Callable[[Any], Tensor]:
    return spelled(lambda self: convert.to(self, dtype=dtype))


class TensorMethods(OperatorMethods):
    __slots__ = ()

    clone = convert.clone
    cuda = convert.cuda
    detach = history.detach
    detach_ = history.detach_
    record_stream = convert.record_stream
    __cuda_array_interface__ = property(exchange.cuda_array_interface)
    is_pinned = convert.is_pinned
    item = convert.item
    pin_memory = convert.pin_memory
    numpy = convert.numpy
    requires_grad_ = history.requires_grad_
    to = convert.to
    tolist = convert.tolist
    untyped_storage = exchange.untyped_storage

    __add__: ClassVar[Operator] = _arithmetic(pointwise.add, P.Add)
    __radd__: ClassVar[Operator] = __add__
    __iadd__: ClassVar[Operator] = _in_place(OperatorMethods.add_)
    __sub__: ClassVar[Operator] = _arithmetic(pointwise.sub, P.Sub)
    __rsub__: ClassVar[Operator] = _reflected(pointwise.sub)
    __isub__: ClassVar[Operator] = _in_place(OperatorMethods.sub_)
    __mul__: ClassVar[Operator] = _arithmetic(pointwise.mul, P.Mul)
    __rmul__: ClassVar[Operator] = __mul__
    __imul__: ClassVar[Operator] = _in_place(OperatorMethods.mul_)
    __truediv__: ClassVar[Operator] = _arithmetic(pointwise.div, P.Div)
    __rtruediv__: ClassVar[Operator] = _reflected(pointwise.div)
    __itruediv__: ClassVar[Operator] = _in_place(OperatorMethods.div_)
    __floordiv__: ClassVar[Operator] = _method(pointwise.floor_divide)
    __rfloordiv__: ClassVar[Operator] = _reflected(pointwise.floor_divide)
    __ifloordiv__ = OperatorMethods.floor_divide_
    __mod__: ClassVar[Operator] = _method(pointwise.remainder)
    __rmod__: ClassVar[Operator] = _reflected(pointwise.remainder)
    __imod__ = OperatorMethods.remainder_
    __pow__: ClassVar[Operator] = _method(pointwise.pow)
    __rpow__: ClassVar[Operator] = _reflected(pointwise.pow)
    __ipow__ = OperatorMethods.pow_
    __xor__: ClassVar[Operator] = _method(pointwise.bitwise_xor)
    __rxor__: ClassVar[Operator] = __xor__
    __ixor__ = OperatorMethods.bitwise_xor_
    __and__: ClassVar[Operator] = _method(pointwise.bitwise_and)
    __rand__: ClassVar[Operator] = __and__
    __iand__ = OperatorMethods.bitwise_and_
    __or__: ClassVar[Operator] = _method(pointwise.bitwise_or)
    __ror__: ClassVar[Operator] = __or__
    __ior__ = OperatorMethods.bitwise_or_
    __lshift__: ClassVar[Operator] = _method(maths.bitwise_left_shift)
    __rlshift__: ClassVar[Operator] = _reflected(maths.bitwise_left_shift)
    __ilshift__ = OperatorMethods.bitwise_left_shift_
    __rshift__: ClassVar[Operator] = _method(maths.bitwise_right_shift)
    __rrshift__: ClassVar[Operator] = _reflected(maths.bitwise_right_shift)
    __irshift__ = OperatorMethods.bitwise_right_shift_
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
    __repr__ = printing.text
    __format__ = printing.formatted
    __array_wrap__ = convert.from_array_result
    __dlpack__ = exchange.dlpack
    __dlpack_device__ = exchange.dlpack_device
    __copy__ = copies.shallow_copy
    __deepcopy__ = copies.deepcopy
    __reduce_ex__ = convert.reduce
    _copy_in_order = convert.copy_in_order
    _make_subclass = staticmethod(convert.make_subclass)

    backward = tensor_backward
    register_hook = register_hook
    register_post_accumulate_grad_hook = register_post_accumulate_grad_hook
    retain_grad = retain_grad
    retains_grad = property(retains_grad)
    data = property(history.get_data, history.set_data)

    def __new__(cls, *args: object, **options: object) -> Any:
        return legacy.construct(cls, *args, **options)  # type: ignore[arg-type]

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

    @property
    def H(self: Any) -> Tensor:
        if self.ndim not in (0, 2):
            raise RuntimeError(f"H needs a matrix, not {self.ndim} dimensions; use mH")
        return self.adjoint()

    mH = property(rearrange.adjoint)

    @property
    def layout(self) -> formats.layout:
        return formats.strided

    is_sparse = is_nested = is_quantized = is_mps = is_xpu = property(lambda self: False)

    @property
    def is_cpu(self: Any) -> builtins.bool:
        return self.device.type == "cpu"

    def is_complex(self: Any) -> builtins.bool:
        return self.dtype.is_complex

    def is_signed(self: Any) -> builtins.bool:
        return self.dtype.is_signed

    def nelement(self: Any) -> builtins.int:
        return self.numel()

    def ndimension(self: Any) -> builtins.int:
        return self.ndim

    @property
    def itemsize(self: Any) -> builtins.int:
        return self.dtype.itemsize

    def polygamma(self: Any, n: builtins.int) -> Tensor:
        return special.polygamma(n, self)

    def __reversed__(self: Any) -> Tensor:
        return self.flip(0)

    is_contiguous: ClassVar[Any] = formats.is_contiguous
    new_empty = OperatorMethods.new_zeros
    type = legacy.tensor_type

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

    byte = _caster(dtypes.uint8)
    char = _caster(dtypes.int8)
    short = _caster(dtypes.int16)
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
_SPELLED = ("clone", "to", "new_empty", "new_full", "new_ones", "new_zeros", "new_tensor")
for _name, _member in (vars(OperatorMethods) | vars(TensorMethods)).items():
    # Only the methods that need it pay for a wrapper.
    if _name in _SPELLED or (inspect.isfunction(_member) and "dim" in parameters(_member)):
        _member = spelled(_member)
    if _name not in _OWN:
        setattr(Tensor, _name, _member)
for _name in MISSING_METHODS:
    if not hasattr(Tensor, _name):
        setattr(Tensor, _name, Missing(_name))
