"""One expression of a kernel as Triton.

Texts are put together with brackets around every operand, and `tidy` drops the needless ones.
"""

from __future__ import annotations

import ast
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...ir import primitives as P
from ...ir.dtypes import BOOL, FLOAT, INTEGER, DType, bool_, converted, float32, uint8
from ...ir.graph import Node
from ...ir.primitives import Primitive, Shortcut
from ...ir.sym import Symbolic, hint
from ...passes.primitives import MultiplyAdd
from ...runtime.triton.function import TritonFunction
from ...schedule.kernel import Kernel, Write
from ..arguments import Scalars
from .helpers import module

_ANY = {
    P.Add: "{0} + {1}",
    P.Sub: "{0} - {1}",
    P.Mul: "{0} * {1}",
    P.And: "{0} & {1}",
    P.Or: "{0} | {1}",
    P.Xor: "{0} ^ {1}",
    P.Less: "{0} < {1}",
    P.LessEqual: "{0} <= {1}",
    P.Equal: "{0} == {1}",
    P.NotEqual: "{0} != {1}",
    P.Abs: "tl.abs({0})",
    P.Where: "tl.where({0}, {1}, {2})",
}
_FLOATS = {
    P.Neg: "{0} * -1.0",  # on Triton 3.6, -x turns 0.0 into +0.0
    P.Div: "{0} / {1}",
    MultiplyAdd: "tl.fma({0}, {1}, {2})",
    P.Floor: "tl.floor({0})",
    P.Round: "libdevice.rint({0})",
    P.Maximum: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    P.Minimum: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    **{
        op: f"libdevice.{op.name}({{0}})"
        for op in (P.Sqrt, P.Exp, P.Expm1, P.Log, P.Log1p, P.Tanh, P.Erf, P.Sin, P.Cos)
    },
    **{op: f"libdevice.{op.name}({{0}}, {{1}})" for op in (P.Pow, P.Atan2, P.Fmod, P.CopySign)},
}
_FLOAT32 = {P.Div: "tl.div_rn({0}, {1})", P.Sqrt: "tl.sqrt_rn({0})"}  # `/` is approximate
SHORTCUTS: dict[tuple[P.Primitive, Shortcut | None], str] = {
    (P.Exp, Shortcut.QUICK): "tl.exp({0})",
    (P.Div, Shortcut.QUICK): "{0} / {1}",
    (P.Div, Shortcut.REFINED): "reciprocal({1})",
    (P.Tanh, Shortcut.QUICK): "quick_tanh({0})",
}
_INTEGERS = {
    P.Neg: "0 - {0}",
    P.Not: "~{0}",
    P.Maximum: "tl.maximum({0}, {1})",
    P.Minimum: "tl.minimum({0}, {1})",
    P.Quotient: "{0} // nonzero({1})",
    P.Fmod: "{0} % nonzero({1})",
    P.Pow: "whole_power({0}, {1})",
    P.Random: "uniform({0}, {1})",
}
_BOOLS = {
    **dict.fromkeys((P.Add, P.Maximum), "{0} | {1}"),
    **dict.fromkeys((P.Mul, P.Minimum), "{0} & {1}"),
    P.Not: "{0} == 0",
    P.Less: "({0} == 0) & {1}",
    P.LessEqual: "({0} == 0) | {1}",
}
# These take a Python number beside a tensor.
TAKE_LITERALS = {*_ANY, P.Div, P.Maximum, P.Minimum} - {P.Abs}


@lru_cache(maxsize=1 << 14)
@lru_cache(maxsize=4096)  # a kernel's alternatives have most of their lines in common
def tidy(expression: str) -> str:
    return ast.unparse(ast.parse(expression, mode="eval")).replace("'", '"')


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is bool_ else f"tl.{dtype.name}"


def pointer_type(dtype: DType) -> str:
    """Triton's type for a pointer to this dtype. Bools are bytes in memory."""
    return "*" + {"b8": "i8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}.get(
        dtype.short, dtype.short
    )


def wrapped(text: str, dtype: DType) -> str:
    """The value wrapped to its dtype's range, as in eager: Triton may have widened a short integer."""
    is_short = dtype.kind == INTEGER and dtype.itemsize < 4
    return f"({text}).to({type_name(dtype)})" if is_short else text


def loaded(text: str, dtype: DType) -> str:
    return f"{text} != 0" if dtype is bool_ else text


def to_store(text: str, dtype: DType, source: DType) -> str:
    """A value of dtype `source` as an element of a buffer of `dtype`."""
    if dtype is bool_:
        return f"({text}).to(tl.int8)"
    return text if source is dtype else f"({text}).to({type_name(dtype)})"


def _number(value: float, dtype: DType) -> float:
    with np.errstate(all="ignore"):
        held = converted(value, dtype).item()
    return float(held) if dtype.kind == FLOAT else int(held)


def _digits(number: float, dtype: DType) -> str:
    digits = str(np.float32(number)) if dtype.wide is float32 else repr(number)
    return digits if math.isfinite(number) else f'float("{digits}")'


def _is_negative_zero(number: float) -> bool:
    return number == 0 and math.copysign(1, number) < 0  # Triton makes any zero +0.0


def literal(value: float | Symbolic, dtype: DType) -> str | None:
    """A bare number, if Triton takes it for an int32 or a float32 that has exactly this value."""
    if isinstance(value, Symbolic) or dtype.wide.itemsize < 4:
        return None
    number = _number(value, dtype)
    if dtype.kind != FLOAT:
        return str(number) if abs(number) < 2**31 else None
    normal = 2**-125 < abs(number) < 2**127 and _number(number, float32) == number
    special = not math.isfinite(number) or (number == 0 and not _is_negative_zero(number))
    return _digits(number, dtype) if normal or special else None


def constant(value: float | Symbolic, dtype: DType, scalars: Scalars, shape: str = "()") -> str:
    if isinstance(value, Symbolic):  # an argument, and so a scalar
        if dtype is bool_:
            return f"{scalars(value)} != 0"
        return f"tl.cast({scalars(value)}, {type_name(dtype)})"
    number = _number(value, dtype)
    if _is_negative_zero(number):
        return f"tl.zeros({shape}, {type_name(dtype)}) * -1.0"
    return f"tl.full({shape}, {_digits(number, dtype)}, {type_name(dtype)})"


def _cast(x: str, dtype: DType, source: DType) -> str:
    if dtype is bool_:
        return f"{x} != 0"
    if source.kind == FLOAT and dtype.kind != FLOAT and dtype.itemsize < 4:
        return wrapped(f"{x}.to(tl.int32)", dtype)  # it wraps in eager, and would saturate
    return f"{x}.to({type_name(dtype)})"


def apply(op: Primitive, dtype: DType, args: list[str], source: DType) -> str:
    """The text of a pointwise primitive.

    `source` is the dtype of the last operand, and `dtype` that of the result.
    """
    if op is P.Cast:
        return _cast(args[0], dtype, source)
    if op is P.Not and dtype is uint8:  # Triton 3.6's interpreter cannot `~` it
        return f"{args[0]} ^ 255"
    if source.kind == FLOAT:
        table = _ANY | _FLOATS | (_FLOAT32 if source is float32 else {})
    else:
        table = _ANY | (_BOOLS if source.kind == BOOL else _INTEGERS)
    return wrapped(table[op].format(*args), dtype)


def reduce(op: Primitive, dtype: DType, x: str, axis: int) -> str:
    if dtype is bool_:
        return f"tl.{'max' if op in (P.Sum, P.Max) else 'min'}(({x}).to(tl.int32), {axis}) != 0"
    name = "product" if op is P.Prod else f"tl.{op.name}"
    if dtype.kind == FLOAT:
        name = {P.Max: "largest", P.Min: "smallest"}.get(op, name)
    return wrapped(f"{name}({x}, {axis})", dtype)


class Head(NamedTuple):
    """What the alternatives of a kernel share: its name and its arguments."""

    name: str
    kernel: Kernel
    buffers: dict[Node, str]
    scalars: Scalars
    needs_int64: bool  # whether offsets need 64 bits

    def signature(self) -> list[tuple[str, str]]:
        """Each argument's name and type. Ask once the bodies have been printed, since they add the
        scalars.
        """
        signature = [(name, pointer_type(buffer.dtype)) for buffer, name in self.buffers.items()]
        if self.kernel.can_fail():
            signature.append(("errors", "*i64"))
        for number, value in enumerate(self.scalars.values):
            if isinstance(hint(value), float):
                kind = "fp64"
            else:
                kind = "i64" if self.needs_int64 or not -(2**31) < value < 2**31 else "i32"
            signature.append((f"n{number}", kind))
        return signature

    def definition(self, body: str, *leading: str) -> str:
        arguments = ", ".join([*leading, *(name for name, _ in self.signature())])
        legend = "".join(f"    # {name}: {buffer.type}\n" for buffer, name in self.buffers.items())
        return f"def {self.name}({arguments}):\n{legend}{body}"

    def function(self, body: str, warps: int, stages: int = 1) -> TritonFunction:
        """The kernel with this body.

        It is promised what holds in the call being compiled. A launch corrects the promises.
        """
        numbers = [f"n{n}" for n, value in enumerate(self.scalars.values) if is_aligned(value)]
        stores = self.kernel.stores
        return TritonFunction(
            self.name,
            module(self.definition(body)),
            tuple(self.signature()),
            (*self.buffers.values(), *numbers),
            warps,
            stages,
            has_atomics=any(s.write is Write.SCATTER and s.reduction is not None for s in stores),
        )


def is_aligned(value: Any) -> bool:
    return not isinstance(hint(value), float) and hint(value) % 16 == 0
