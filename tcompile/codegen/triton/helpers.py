"""Functions that generated Triton calls. A kernel's source gets those that it mentions."""

from __future__ import annotations

import re

from ...runtime.triton.toolchain import without_comments

_SOURCE = '''
def tf32(x):
    """The nearest TF32. Tensor cores drop the last 13 bits, which would shrink every product."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)

def larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)

def smaller(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)

def multiply(a, b):
    return a * b

def largest(x, axis: tl.constexpr):
    """tl.max would drop NaNs."""
    return tl.reduce(x, axis, larger)

def smallest(x, axis: tl.constexpr):
    """tl.min would drop NaNs."""
    return tl.reduce(x, axis, smaller)

def product(x, axis: tl.constexpr):
    return tl.reduce(x, axis, multiply)

def add_exp(peak, total, x):
    """A step of an online softmax: `total` is the sum of exp(x - peak) so far."""
    # The quick exp errs only in terms that are small beside the peak's own 1.
    ratio = tl.where(x == peak, 1.0, tl.exp2(tl.abs(x - peak) * -1.4426950408889634))
    return larger(peak, x), tl.where(x > peak, tl.fma(total, ratio, 1.0), total + ratio)

def multiply_on(a, a_wild, b, b_wild):
    """Joins products of stretches, which are wild if they hold an infinity or a NaN. A zero stays
    zero before a stretch whose own product has only overflowed."""
    stays = (a == 0) & (b_wild == 0)
    return a * tl.where(stays, tl.where(b < 0, -1.0, 1.0).to(b.dtype), b), a_wild | b_wild

def times_or_zero(a, b):
    return tl.where((a == 0) | (b == 0), 0.0, a * b)

def recur(a, a_inner, a_last, b, b_inner, b_last):
    """Joins stretches, each with its last result, the product of its factors up to that, and the
    factor after it."""
    between = times_or_zero(a_last, b_inner)
    return times_or_zero(a, between) + b, times_or_zero(a_inner, between), b_last

def decay(a, a_level, b, b_level):
    return a * tl.where(a_level == b_level, 1.0, libdevice.exp(a_level - b_level)) + b, b_level

def pick(x, chosen, axis: tl.constexpr, bits: tl.constexpr):
    """The one chosen element along the axis."""
    found = tl.sum(tl.where(chosen, x.to(bits, bitcast=True), 0), axis, keep_dims=True)
    return found.to(x.dtype, bitcast=True)

def reciprocal(x):
    """All but correctly rounded, with no branch. Newton's step is NaN only where it is not needed."""
    rough = 1.0 / x
    better = tl.fma(rough, tl.fma(x * -1.0, rough, 1.0), rough)
    return tl.where(better == better, better, rough)

def quick_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def nonzero(divisor):
    return tl.where(divisor == 0, divisor + 1, divisor)

def mix_bits(bits):
    bits = (bits ^ (bits >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return bits ^ (bits >> 16)

def uniform(key, counter):
    bits = mix_bits(counter.to(tl.uint32) + key.to(tl.uint32))
    bits = mix_bits((bits ^ (key >> 32).to(tl.uint32)) + (counter >> 32).to(tl.uint32))
    return (bits >> 8).to(tl.float32) * 5.9604644775390625e-08

def whole_power(base, exponent):
    base, exponent = base + exponent * 0, exponent + base * 0  # to one shape
    vanishes = (exponent < 0) & (tl.abs(base) != 1)
    exponent = tl.where(exponent < 0, exponent & 1, exponent)
    result = base * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return tl.where(vanishes, result * 0, result)

def atomic_combine(buffer, at, value, pending, combine: tl.constexpr, bits: tl.constexpr):
    """Compare and swap until each lane has had its turn. Idle lanes swap a value for itself."""
    pointer = (buffer + tl.where(pending, at, 0)).to(tl.pointer_type(bits))
    seen = tl.load(pointer)
    while tl.max(pending.to(tl.int32)) > 0:
        new = combine(seen.to(value.dtype, bitcast=True), value).to(bits, bitcast=True)
        pending = pending & (new != seen)
        found = tl.atomic_cas(pointer, seen, tl.where(pending, new, seen), sem="relaxed")
        pending = pending & (found != seen)
        seen = found

def find_group(ends, groups, tile, tall: tl.constexpr):
    """The last group whose first tile of rows is not after this one."""
    low, count = tile * 0, tile * 0 + groups + 1
    while count > 1:
        half = count // 2
        low = tl.where(tl.load(ends + low + half - 1) // tall + low + half <= tile, low + half, low)
        count -= half
    return low

def find_record(table, width: tl.constexpr, program):
    """The last of a table's records whose first program is not after this one."""
    low, count = program * 0, tl.load(table).to(tl.int32)
    while count > 1:
        half = count // 2
        low = tl.where(tl.load(table + 1 + (low + half) * width) <= program, low + half, low)
        count -= half
    return table + 1 + low * width
'''
_HELPERS = {text[4 : text.index("(")]: text for text in _SOURCE.strip().split("\n\n")}
_MENTION = re.compile(rf"(?<![\w.])({'|'.join(_HELPERS)})[(),]")


def module(*functions: str) -> str:
    """The source of a module that has these functions, their helpers and their imports."""
    texts, wanted = [*functions], set(_MENTION.findall(without_comments("\n".join(functions))))
    for name in reversed(_HELPERS):  # each mentions only earlier ones
        if name in wanted:
            texts.insert(0, _HELPERS[name])
            wanted.update(_MENTION.findall(_HELPERS[name]))
    imports = "import triton\nimport triton.language as tl\n"
    if any("libdevice." in without_comments(text) for text in texts):
        imports += "from triton.language.extra import libdevice\n"
    return imports + "".join(f"\n\n@triton.jit\n{text}\n" for text in texts)
