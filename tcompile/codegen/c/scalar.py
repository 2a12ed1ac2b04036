"""One expression of a kernel as C, on the vectors of `runtime/cpu/c/vector.h`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...ir import primitives as P
from ...ir.dtypes import BOOL, FLOAT, INTEGER, DType, bool_, converted
from ...ir.primitives import Primitive
from ...ir.sym import Symbolic
from ..arguments import Scalars

_INFIX = {P.Add: "+", P.Sub: "-", P.Mul: "*", P.Div: "/", P.And: "&", P.Or: "|", P.Xor: "^"}
_ON_MASKS = {
    **dict.fromkeys((P.Add, P.Maximum), "{0} | {1}"),
    **dict.fromkeys((P.Mul, P.Minimum), "{0} & {1}"),
    P.Less: "~{0} & {1}",
    P.LessEqual: "~{0} | {1}",
}
_STAY_IN_RANGE = (P.Where, P.Maximum, P.Minimum, P.And, P.Or, P.Xor)


def register(dtype: DType) -> str:
    """The type of a lane that holds this dtype."""
    if dtype.itemsize >= 4:
        return dtype.short
    return "f32" if dtype.kind == FLOAT else "i32"


def wrapped(text: str, dtype: DType) -> str:
    """The value wrapped to its dtype's range, as in eager: a short integer is computed in 32 bits."""
    is_short = dtype.kind == INTEGER and dtype.itemsize < 4
    return f"fit_{dtype.short}({text})" if is_short else text


def constant(value: Any, dtype: DType, scalars: Scalars) -> str:
    if isinstance(value, Symbolic):
        name = scalars(value)
        if dtype is bool_:
            return f"splat_i32(-({name} != 0))"
        return wrapped(f"splat_{register(dtype)}({name})", dtype)
    with np.errstate(all="ignore"):
        value = converted(value, dtype).item()
    if dtype is bool_:
        text = str(-value)  # a mask has all its bits set
    elif dtype.kind != FLOAT:
        text = f"{value + 1}LL - 1" if value == -(2**63) else str(value)
    elif math.isfinite(value):
        text = repr(float(value)) if dtype.itemsize == 8 else f"{np.float32(value)!s}f"
    elif math.isnan(value):
        text = '__builtin_nanf("")'
    else:
        text = "INF" if value > 0 else "-INF"
    return f"splat_{register(dtype)}({text})"


def _cast(x: str, source: DType, dtype: DType) -> str:
    have, want = register(source), register(dtype)
    if dtype is bool_:
        return f"not_equal_{have}({x}, splat_{have}(0))"
    if dtype.is_half:
        return f"fit_{dtype.short}({x})"
    if source is bool_:
        x = f"({x} & 1)"
    return wrapped(x if have == want else f"CONVERT({x}, v{want})", dtype)


def apply(op: Primitive, dtype: DType, args: list[str], source: DType) -> str:
    """The text of a pointwise primitive.

    `source` is the dtype of the last operand, and `dtype` that of the result.
    """
    if op is P.Cast:
        return _cast(args[0], source, dtype)
    if source.kind == BOOL and op in _ON_MASKS:
        return _ON_MASKS[op].format(*args)
    if op in _INFIX:
        text = f"{args[0]} {_INFIX[op]} {args[1]}"
    elif op in (P.Neg, P.Not):
        text = f"{'-' if op is P.Neg else '~'}{args[0]}"
    else:
        text = f"{'select' if op is P.Where else op.name}_{register(source)}({', '.join(args)})"
    return text if op in _STAY_IN_RANGE else wrapped(text, dtype)


def combiner(reduction: Primitive, dtype: DType) -> str:
    """The name of a function or macro that combines two vectors."""
    if dtype is bool_:  # on masks, true is -1
        return "minimum_i32" if reduction in (P.Sum, P.Max) else "maximum_i32"
    return {P.Sum: "ADD", P.Prod: "MUL"}.get(
        reduction
    ) or f"{P.COMBINE[reduction]}_{register(dtype)}"
