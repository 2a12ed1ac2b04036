"""One expression of a kernel as Triton. Half types live in float32, and are rounded after each op."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT, DType, bool_, float32
from ..ir.primitives import Primitive
from ..ir.sym import Symbolic, hint
from ..runtime.triton_toolchain import TritonFunction
from .target import Scalars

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
    P.Floor: "tl.floor({0})",
    P.Round: "libdevice.rint({0})",
    P.Maximum: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    P.Minimum: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    **{
        op: f"libdevice.{op.name}({{0}})"
        for op in (P.Sqrt, P.Exp, P.Expm1, P.Log, P.Log1p, P.Tanh, P.Erf, P.Sin, P.Cos)
    },
    **{op: f"libdevice.{op.name}({{0}}, {{1}})" for op in (P.Pow, P.Atan2, P.Fmod)},
}
_FLOAT32 = {P.Div: "tl.div_rn({0}, {1})", P.Sqrt: "tl.sqrt_rn({0})"}  # `/` is approximate
_INTEGERS = {
    P.Neg: "0 - {0}",
    P.Not: "~{0}",
    P.Maximum: "tl.maximum({0}, {1})",
    P.Minimum: "tl.minimum({0}, {1})",
    P.Quotient: "{0} // tl.where({1} == 0, {1} + 1, {1})",
    P.Fmod: "{0} % tl.where({1} == 0, {1} + 1, {1})",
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
_HELPERS = {
    "uniform": """
@triton.jit
def mix_bits(bits):
    bits = (bits ^ (bits >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def uniform(key, counter):
    bits = mix_bits(counter.to(tl.uint32) + key.to(tl.uint32))
    bits = mix_bits((bits ^ (key >> 32).to(tl.uint32)) + (counter >> 32).to(tl.uint32))
    return (bits >> 8).to(tl.float32) * 5.9604644775390625e-08
""",
    "whole_power": """
@triton.jit
def whole_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    vanishes = (exponent < 0) & (tl.abs(base) != 1)
    exponent = tl.where(exponent < 0, exponent & 1, exponent)
    result = base * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return tl.where(vanishes, result * 0, result)
""",
    "product": """
@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def product(x, axis: tl.constexpr):
    return tl.reduce(x, axis, multiply)
""",
}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is bool_ else f"tl.{dtype.name}"


def pointer_type(dtype: DType) -> str:
    """Bools are bytes in memory."""
    return "*" + {"b8": "i8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}.get(
        dtype.short, dtype.short
    )


def _fit(text: str, dtype: DType) -> str:
    return f"({text}).to({type_name(dtype)}).to(tl.float32)" if dtype.is_half else text


def loaded(text: str, dtype: DType) -> str:
    return f"{text} != 0" if dtype is bool_ else f"{text}.to(tl.float32)" if dtype.is_half else text


def to_store(text: str, dtype: DType) -> str:
    return (
        f"{text}.to(tl.int8)"
        if dtype is bool_
        else f"{text}.to({type_name(dtype)})"
        if dtype.is_half
        else text
    )


def constant(value: Any, dtype: DType, scalars: Scalars, shape: str = "(1, 1)") -> str:
    if isinstance(value, Symbolic):
        source = "tl.float64" if isinstance(hint(value), float) else "tl.int64"
        return _cast(f"tl.full({shape}, {scalars(value)}, {source})", dtype)
    with np.errstate(all="ignore"):
        value = np.asarray(value).astype(dtype.numpy).item()
    if dtype.kind != FLOAT:
        return f"tl.full({shape}, {int(value)}, {type_name(dtype)})"
    if value == 0 and math.copysign(1, value) < 0:  # tl.full makes any zero +0.0
        return f"tl.full({shape}, 0.0, {type_name(dtype.wide)}) * -1.0"
    digits = repr(float(value)) if dtype.itemsize == 8 else str(np.float32(value))
    return f"tl.full({shape}, {digits if math.isfinite(value) else f'float({digits!r})'}, {type_name(dtype.wide)})"


def _cast(x: str, dtype: DType) -> str:
    return f"{x} != 0" if dtype is bool_ else _fit(f"{x}.to({type_name(dtype.wide)})", dtype)


def apply(op: Primitive, dtype: DType, args: list[str], source: DType) -> str:
    """`source` is the dtype of the last operand, and `dtype` that of the result."""
    if op is P.Cast:
        return _cast(args[0], dtype)
    if source.kind == FLOAT:
        table = _ANY | _FLOATS | (_FLOAT32 if source.wide is float32 else {})
    else:
        table = _ANY | (_BOOLS if source.kind == BOOL else _INTEGERS)
    text = table[op].format(*args)
    if dtype.itemsize < 4 and dtype.kind not in (BOOL, FLOAT):  # Triton may have widened it
        return f"({text}).to({type_name(dtype)})"
    return _fit(text, dtype)


def reduce(op: Primitive, dtype: DType, x: str, axis: int) -> str:
    if dtype is bool_:
        return f"tl.{'max' if op in (P.Sum, P.Max) else 'min'}({x}.to(tl.int32), {axis}) != 0"
    text = f"{'product' if op is P.Prod else f'tl.{op.name}'}({x}, {axis})"
    if dtype.kind == FLOAT and op in (P.Max, P.Min):  # these drop NaNs
        return f'tl.where(tl.max(({x} != {x}).to(tl.int32), {axis}) > 0, float("nan"), {text})'
    return f"{text}.to({type_name(dtype)})" if dtype.itemsize < 4 and dtype.kind != FLOAT else text


def function(
    name: str, pointers: dict[str, DType], scalars: Scalars, wide: bool, body: str, **options: int
) -> TritonFunction:
    signature = [(n, pointer_type(dtype)) for n, dtype in pointers.items()] + [("errors", "*i32")]
    for number, value in enumerate(scalars.values):
        real = isinstance(hint(value), float)
        signature.append(
            (f"n{number}", "fp64" if real else "i64" if wide or not abs(value) < 2**31 else "i32")
        )
    parts = ["import triton\nimport triton.language as tl\n"]
    if "libdevice." in body:
        parts[0] += "from triton.language.extra import libdevice\n"
    parts += [text for helper, text in _HELPERS.items() if f"{helper}(" in body]
    parts.append(f"\n@triton.jit\ndef {name}({', '.join(n for n, _ in signature)}):\n{body}\n")
    return TritonFunction(name, "\n".join(parts), tuple(signature), tuple(pointers), **options)
