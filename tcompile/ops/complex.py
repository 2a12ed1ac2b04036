"""Complex tensors, as far as rotary embeddings need them.

One wraps a real tensor whose last dimension holds the two parts. Its methods are operators on
that, so autograd, the tape and the kernels see only real numbers.
"""

from __future__ import annotations

import builtins
import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..core.dispatch import op
from ..core.tensor import Tensor, wrap_dim
from ..ir import dtypes
from ..ir.dtypes import NotForComplex
from ..ir.layout import inverse, make_meta, result_order
from . import convert
from .arguments import DeviceLike, dims_of, integers, is_number, result_type
from .creation import zeros_like
from .formats import contiguous_format
from .maths import hypot
from .pointwise import atan2, where
from .shape import stack

__all__ = ["complex", "imag", "polar", "view_as_complex", "view_as_real"]

Parts = tuple[Any, ...]  # real and imaginary: tensors, or floats


def view_as_complex(input: Tensor) -> Tensor:
    """The last dimension, of size 2, holds the real and the imaginary part."""
    if input.dtype not in dtypes.COMPLEX_OF:
        raise NotForComplex(f"a complex tensor's parts are float32 or float64, not {input.dtype}")
    if input.shape[-1:] != (2,):
        raise RuntimeError(f"view_as_complex needs a last dimension of 2, not {list(input.shape)}")
    *outer, last = input.stride()
    if last != 1 or any(stride % 2 and size != 1 for stride, size in zip(outer, input.shape)):
        raise RuntimeError(
            "view_as_complex needs a last stride of 1, and even ones before it; use contiguous()"
        )
    return ComplexTensor(input[...])


def view_as_real(input: Tensor) -> Tensor:
    return _checked(input, "view_as_real")._pairs[...]


def _checked(x: Tensor, name: str) -> ComplexTensor:
    if not isinstance(x, ComplexTensor):
        raise RuntimeError(f"{name} is only for complex tensors")
    return x


@op
def _interleaved(real: Tensor, imag: Tensor) -> Tensor:
    """Pairs, in the order in which the real parts lie in memory."""
    order = result_order(real._meta.shape, [real._meta])
    pairs = stack([real.permute(order), imag.permute(order)], -1)
    return pairs.permute((*inverse(order), len(order)))


def complex(real: Tensor, imag: Tensor) -> Tensor:
    if real.dtype is not imag.dtype:
        raise RuntimeError(f"the two parts need one dtype, not {real.dtype} and {imag.dtype}")
    if real.shape != imag.shape:
        shape = np.broadcast_shapes(real.shape, imag.shape)
        real, imag = real.expand(shape), imag.expand(shape)
    return view_as_complex(_interleaved(real, imag))


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    if abs.dtype is not angle.dtype or not abs.is_floating_point():
        raise RuntimeError(f"polar needs one floating dtype, not {abs.dtype} and {angle.dtype}")
    return complex(abs * angle.cos(), abs * angle.sin())


def imag(input: Tensor) -> Tensor:
    return _checked(input, "imag").imag


def to_complex(x: Tensor) -> Tensor:
    """A complex tensor from a real one of float32 or float64."""
    return complex(x, zeros_like(x))


# Arithmetic


def _parts(x: Any) -> Parts:
    if isinstance(x, ComplexTensor):
        return x._pairs.unbind(-1)  # whose gradient is one stack
    return (x, zeros_like(x)) if isinstance(x, Tensor) else (float(x.real), float(x.imag))


def _promoted_parts(a: Any, b: Any) -> list[Parts]:
    """A real tensor is converted first, so that its gradient is rounded once."""
    parts = [x.real if isinstance(x, Tensor | builtins.complex) else x for x in (a, b)]
    dtype = result_type(*parts, 0.0).wide
    are_real = [isinstance(x, Tensor) and not x.is_complex() for x in (a, b)]
    return [_parts(x.to(dtype) if is_real else x) for x, is_real in zip((a, b), are_real)]


def _product(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _promoted_parts(a, b)
    return complex(p * r - q * s, p * s + q * r)


def _sum(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _promoted_parts(a, b)
    return complex(p + r, q + s)


def _difference(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _promoted_parts(a, b)
    return complex(p - r, q - s)


def _quotient(a: Any, b: Any) -> Tensor:
    if isinstance(b, ComplexTensor | builtins.complex):
        raise NotForComplex("a divisor cannot be complex")
    (p, q), (r, _) = _promoted_parts(a, b)
    return complex(p / r, q / r)


ARITHMETIC = {"mul": _product, "add": _sum, "sub": _difference, "div": _quotient}


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Tensor, other: object) -> Any:
        if not (isinstance(other, Tensor | builtins.complex) or is_number(other)):
            return NotImplemented
        return ARITHMETIC[name](other, self) if reflected else ARITHMETIC[name](self, other)

    return method


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def method(self: ComplexTensor, other: object) -> Any:
        # The product's derivative needs the values from before the write.
        result: Any = ARITHMETIC[name](self.clone(), other)
        return self.copy_(result)

    return method


def _flat_at_zero(function: Callable[[Tensor, Tensor], Tensor], y: Tensor, x: Tensor) -> Tensor:
    """`function(y, x)`. As in PyTorch its gradient at the origin is 0, and not NaN."""
    is_zero = (x == 0) & (y == 0)
    return where(is_zero, function(y.detach(), x.detach()), function(y, where(is_zero, 1.0, x)))


# Moving elements


def _wrapped(pairs: Any) -> Any:
    """What an operator on the pairs gave, as complex tensors."""
    if isinstance(pairs, tuple):
        return tuple(map(_wrapped, pairs))
    return ComplexTensor(pairs if pairs.stride(-1) == 1 else pairs.contiguous())


def _along(name: str, place: int) -> Callable[..., Any]:
    """A method whose argument number `place` is `dim`, which must not count from the pairs' end."""

    def method(self: ComplexTensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) > place:
            args = (*args[:place], self._existing_dim(args[place]), *args[place + 1 :])
        else:
            kwargs["dim"] = self._existing_dim(kwargs.get("dim", 0))
        return _wrapped(getattr(self._pairs, name)(*args, **kwargs))

    return method


def _to_shape(name: str, last: int) -> Callable[..., Any]:
    """A method that takes a number for each dimension. The pairs' own is `last`."""

    def method(
        self: ComplexTensor, *sizes: int | Sequence[int], size: Any = None, shape: Any = None
    ) -> Any:
        return _wrapped(getattr(self._pairs, name)((*integers(sizes or size or shape or ()), last)))

    return method


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: ComplexTensor, dim: Any = None, keepdim: bool = False) -> Any:
        dims = dims_of(self, dim)
        return _wrapped(getattr(self._pairs, name)(dims, keepdim)) if dims else self.clone()

    return method


def _part_by_part(name: str) -> Callable[..., Any]:
    def method(self: ComplexTensor, *args: object, **kwargs: object) -> Any:
        return complex(*[getattr(part, name)(*args, **kwargs) for part in _parts(self)])

    return method


def _of_pairs(name: str) -> property:
    return property(lambda self: getattr(self._pairs, name))


def _refuse(*ignored: object) -> NoReturn:
    raise NotForComplex("this operator does not take a complex tensor")


class ComplexTensor(Tensor):
    """A complex tensor, which wraps a real one with a last dimension of two.

    It has a tensor's metadata, and none of its other state. So an operator that is not defined here
    raises as soon as it reaches for values, and never takes the pairs for real numbers.
    """

    __slots__ = ("_pairs",)
    _pairs: Tensor

    def __new__(cls, pairs: Tensor) -> Any:
        self, meta = object.__new__(cls), pairs._meta
        strides = tuple([stride // 2 for stride in meta.strides[:-1]])
        self._meta = make_meta(meta.shape[:-1], strides, dtypes.COMPLEX_OF[meta.dtype], meta.device)
        self._pairs, self._flags = pairs, pairs._flags
        return self

    __hash__ = Tensor.__hash__
    __mul__ = __rmul__ = mul = _operator("mul")
    __add__ = __radd__ = add = _operator("add")
    __sub__ = sub = _operator("sub")
    __rsub__ = _operator("sub", reflected=True)
    __truediv__ = div = _operator("div")
    __imul__ = mul_ = _in_place("mul")
    __iadd__ = add_ = _in_place("add")
    __isub__ = sub_ = _in_place("sub")
    __itruediv__ = div_ = _in_place("div")

    view, reshape, expand = (_to_shape(name, 2) for name in ("view", "reshape", "expand"))
    repeat = _to_shape("repeat", 1)
    index_select, narrow = _along("index_select", 0), _along("narrow", 0)
    select, unbind, unflatten = _along("select", 0), _along("unbind", 0), _along("unflatten", 0)
    chunk, split = _along("chunk", 1), _along("split", 1)
    sum, mean = _reduction("sum"), _reduction("mean")
    gather, repeat_interleave = _part_by_part("gather"), _part_by_part("repeat_interleave")
    is_leaf, grad_fn = _of_pairs("is_leaf"), _of_pairs("grad_fn")
    requires_grad = _of_pairs("requires_grad").setter(lambda self, to: self.requires_grad_(to))
    data = property(lambda self: ComplexTensor(self._pairs.data), _refuse)
    real = property(lambda self: self._pairs.select(-1, 0))
    imag = property(lambda self: self._pairs.select(-1, 1))
    grad = property(lambda self: None if (g := self._pairs.grad) is None else _wrapped(g))

    def neg(self) -> Tensor:
        return _wrapped(-self._pairs)

    def conj(self) -> Tensor:
        """A copy, where PyTorch's is a view."""
        return complex(self.real, -self.imag)

    def abs(self) -> Tensor:
        return _flat_at_zero(hypot, self.imag, self.real)

    def angle(self) -> Tensor:
        return _flat_at_zero(atan2, self.imag, self.real)

    def exp(self) -> Tensor:
        return polar(self.real.exp(), self.imag)

    __neg__, __abs__ = neg, abs

    def equal(self, other: Any) -> bool:
        return self._pairs.equal(view_as_real(other))

    def allclose(
        self, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> bool:
        distance = (self - other).abs()
        are_nan = self.abs().isnan() & other.abs().isnan() & equal_nan
        return bool(((distance <= atol + rtol * other.abs()) | are_nan).all())

    def unsqueeze(self, dim: int) -> Tensor:
        return _wrapped(self._pairs.unsqueeze(wrap_dim(dim, self.ndim + 1)))

    def squeeze(self, dim: Any = None) -> Tensor:
        return _wrapped(self._pairs.squeeze(dims_of(self, dim)))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return _wrapped(self._pairs.transpose(*map(self._existing_dim, (dim0, dim1))))

    def permute(self, *order: int | Sequence[int], dims: Any = None) -> Tensor:
        order = integers(order if dims is None else [dims])
        return _wrapped(self._pairs.permute((*map(self._existing_dim, order), self.ndim)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        if not self.ndim:
            return self.unsqueeze(0)
        return _wrapped(self._pairs.flatten(*map(self._existing_dim, (start_dim, end_dim))))

    def __getitem__(self, index: object) -> Tensor:
        index = index if isinstance(index, tuple) else (index,)
        return _wrapped(self._pairs[(*index, slice(None))])

    def __setitem__(self, index: object, value: object) -> None:
        # The value may be a view of this tensor, so both parts are read before either is written.
        real, imag = _parts(value.clone() if isinstance(value, Tensor) else value)
        self.real[index] = real
        self.imag[index] = imag

    def copy_(self, src: Any, non_blocking: bool = False) -> Tensor:
        if not isinstance(src, ComplexTensor):
            src = to_complex(src.to(self._pairs.dtype))
        self._pairs.copy_(src._pairs, non_blocking)
        return self

    def clone(self) -> Tensor:
        return _wrapped(self._pairs.clone())

    def contiguous(self, memory_format: Any = contiguous_format) -> Tensor:
        if memory_format is not contiguous_format:
            raise NotForComplex(f"a complex tensor cannot take {memory_format}")
        return self if self.is_contiguous() else _wrapped(self._pairs.contiguous())

    def detach(self) -> Tensor:
        return ComplexTensor(self._pairs.detach())

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self._pairs.requires_grad_(requires_grad)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return converted(self, *args, **kwargs)

    def cuda(self, device: DeviceLike = None, non_blocking: bool = False) -> Tensor:
        return _wrapped(self._pairs.cuda(device, non_blocking))

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._pairs.numpy(force=force).view(self.dtype.name)[..., 0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def tolist(self) -> Any:
        return self.numpy(force=True).tolist()

    def item(self) -> Any:
        return builtins.complex(self.real.item(), self.imag.item())

    def __repr__(self) -> str:
        return f"view_as_complex({self._pairs.detach()!r})"

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self.item(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return ComplexTensor(copy.deepcopy(self._pairs, memo))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _wrapped, (self._pairs,)


for _name in set(Tensor.__slots__) - {"_meta", "_flags", "__dict__", "__weakref__"}:
    setattr(ComplexTensor, _name, property(_refuse, _refuse))


def converted(x: Tensor, *args: object, **kwargs: Any) -> Tensor:
    """`Tensor.to`, where the tensor or the dtype that is asked for is complex."""
    given = [*args, kwargs.get("dtype")]
    wanted = [each.dtype if isinstance(each, Tensor) else each for each in given]
    dtype = next((each for each in wanted if isinstance(each, dtypes.DType)), x.dtype)
    args = tuple(map(with_real_dtype, args))
    kwargs = {name: with_real_dtype(value) for name, value in kwargs.items()}
    if not isinstance(x, ComplexTensor):
        return to_complex(convert.to(x, *args, **kwargs))
    if dtype.is_complex:
        pairs = convert.to(x._pairs, *args, **kwargs)
        return x if pairs is x._pairs else _wrapped(pairs)
    if dtype is dtypes.bool_:
        raise NotForComplex("a complex tensor cannot become one of bools")
    warnings.warn("casting complex values to real discards the imaginary part", stacklevel=3)
    return convert.to(x.real, *args, **kwargs).clone()


def with_real_dtype(value: object) -> Any:
    """The dtype of a complex dtype's parts, a complex tensor's pairs, or any other value as it is."""
    if isinstance(value, dtypes.ComplexDType):
        return value.part
    return value._pairs if isinstance(value, ComplexTensor) else value
