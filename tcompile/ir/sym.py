"""Symbolic sizes and numbers.

A `SymInt` behaves as the int that it currently stands for (its hint). A comparison that cannot be
proved is answered from the hint and recorded as a guard, so code written for ints is sound on
symbols: at worst it is valid for fewer sizes. Optimisations ask with `same`, `at_most` and
`divide`, which prove or give up, and record nothing.

So a size is annotated as `int` everywhere, though inside the compiler it may be a `SymInt`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType
from typing import Any

Monomial = tuple[str, ...]  # sorted factors; each is a symbol's name or a bracketed floor division
Terms = dict[Monomial, int]

SMALLEST = 2  # 0 and 1 change what broadcasting and striding mean, so they are never symbolic
# The kinds of int symbols, as the first letter of their names: from SMALLEST on, from 0 on, and any.
SIZE, NATURAL, INTEGER = "s", "k", "z"
_GLOBALS = {"inf": math.inf, "nan": math.nan}


@lru_cache(maxsize=4096)
def _code(source: str) -> CodeType:
    return compile(source, "<size>", "eval")


def evaluate(source: str, symbols: dict[str, Any]) -> Any:
    return eval(_code(source), _GLOBALS, symbols)


class SizeEnv:
    """The symbols of one compilation, their current values, and what was assumed of them."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.guards: dict[str, None] = {}
        self.changing: set[str] = set()  # the symbols that have had more than one value
        # For `export`, whose code serves sizes of 1 too. `smallest` is then 1, and this says of
        # which sizes "is it 1?" only asks for a short cut, so that "no" is a safe answer.
        self.smallest = SMALLEST
        self.one_is_ordinary: Callable[[SymInt], bool] | None = None
        self.widths: dict[str, None] = {}  # there, what `fits_a_tile` would have guarded

    def symbol(self, value: int | float, kind: str = SIZE) -> Any:
        name = f"{'f' if isinstance(value, float) else kind}{len(self.values)}"
        self.values[name] = value
        return SymFloat(self, name) if isinstance(value, float) else SymInt(self, {(name,): 1})

    def decide(self, condition: str) -> bool:
        """Whether the condition holds for the current values. The answer becomes a guard."""
        holds = bool(evaluate(condition, self.values))
        self.guards[condition if holds else f"not {condition}"] = None
        return holds

    def checker(self) -> Callable[..., bool]:
        """A function that tells whether the symbols' values meet the guards so far."""
        body = " and ".join(self.guards) or "True"
        return eval(f"lambda {', '.join(self.values)}: {body}", _GLOBALS)

    @contextmanager
    def resumed(self, values: Sequence[Any]) -> Iterator[list[str]]:
        """Compile meanwhile for another call's values, and start with no guards. It yields the
        earlier ones.
        """
        before = self.values, self.guards
        self.values, self.guards = dict(zip(self.values, values)), {}
        try:
            yield list(before[1])
        finally:
            self.values, self.guards = before


def _float_op(symbol: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Symbolic, other: object) -> Any:
        if not isinstance(other, int | float | Symbolic):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        return SymFloat(self.env, f"(({source(a)}) {symbol} ({source(b)}))")

    return method


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def method(self: Symbolic, other: object) -> Any:
        if not isinstance(other, int | float | Symbolic):
            return NotImplemented
        if isinstance(self, SymInt) and isinstance(other, int | SymInt):
            proved = _PROOFS[symbol](self, other)
            if proved is not None:
                return proved
            if self.env.one_is_ordinary and _passes_for_more_than_one(self, symbol, other):
                return symbol == ">"
        return self.env.decide(f"{source(self)} {symbol} {source(other)}")

    return method


def _passes_for_more_than_one(size: SymInt, symbol: str, other: Any) -> bool:
    """Whether the comparison only asks if a size is 1, as `n * m == n` does, and need not know."""
    if symbol == "==" and isinstance(other, SymInt):
        size, other = divide(*sorted([size, other], key=hint, reverse=True)), 1
    if not (isinstance(size, SymInt) and same(other, 1) and symbol in ("==", "<=", ">")):
        return False
    is_ordinary: Any = size.env.one_is_ordinary
    return is_ordinary(size) and hint(size) > 1 and size >= 1


class Symbolic:
    """A number that is known only when the compiled code is called."""

    __slots__ = ("env",)
    __array_ufunc__ = None
    env: SizeEnv

    __eq__ = _comparison("==")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __truediv__ = _float_op("/")
    __rtruediv__ = _float_op("/", reflected=True)
    __pow__ = _float_op("**")
    __rpow__ = _float_op("**", reflected=True)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without its environment. That is enough for `concrete`, and so for a stored plan."""
        return SymFloat, (None, repr(self))

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def specialise(self) -> Any:
        """Its current value. That it has this value becomes a guard."""
        value = hint(self)
        self.env.decide(f"{self!r} == {value!r}")
        return value

    def __int__(self) -> int:
        return int(self.specialise())

    def __float__(self) -> float:
        return float(self.specialise())


class SymFloat(Symbolic):
    """A symbolic float, kept as the text of a Python expression in the symbols."""

    __slots__ = ("text",)

    def __init__(self, env: SizeEnv, text: str) -> None:
        self.env = env
        self.text = text

    def __repr__(self) -> str:
        return self.text

    __add__ = _float_op("+")
    __radd__ = _float_op("+", reflected=True)
    __sub__ = _float_op("-")
    __rsub__ = _float_op("-", reflected=True)
    __mul__ = _float_op("*")
    __rmul__ = _float_op("*", reflected=True)


class SymInt(Symbolic):
    """A symbolic int: a polynomial in normal form, so that equal sizes mostly look equal."""

    __slots__ = ("terms", "_text")

    def __init__(self, env: SizeEnv, terms: Terms) -> None:
        self.env = env
        self.terms = terms
        self._text = ""

    def __repr__(self) -> str:
        if not self._text:
            parts = [
                "*".join(factors if factors and scale == 1 else (str(scale), *factors))
                for factors, scale in sorted(self.terms.items(), key=_rank, reverse=True)
            ]
            self._text = " + ".join(parts).replace("+ -", "- ")
        return self._text

    def is_product(self) -> bool:
        """Whether it is 1 only if each of its symbols is."""
        (factors, scale), *others = self.terms.items()
        return scale == 1 and not others and not any(x.startswith("(") for x in factors)

    def __index__(self) -> int:
        return self.specialise()

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int | SymInt):
            return _float_op("+")(self, other)
        return _number(self.env, _add(self.terms, _terms(other)))

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int | SymInt):
            return _float_op("*")(self, other)
        return _number(self.env, _multiply(self.terms, _terms(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int | float | Symbolic) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self.env, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(self.env, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self


def _rank(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _terms(value: Any) -> Terms:
    if isinstance(value, SymInt):
        return value.terms
    return {(): int(value)} if value else {}


def _number(env: SizeEnv, terms: Terms) -> Any:
    return SymInt(env, terms) if any(terms) else terms.get((), 0)


def _add(a: Terms, b: Terms) -> Terms:
    total = dict(a)
    for factors, scale in b.items():
        total[factors] = total.get(factors, 0) + scale
    return {factors: scale for factors, scale in total.items() if scale}


def _multiply(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for left, scale in a.items():
        total = _add(total, {tuple(sorted(left + right)): scale * s for right, s in b.items()})
    return total


def _floor_divide(env: SizeEnv, a: Any, b: Any) -> Any:
    if not (isinstance(a, int | SymInt) and isinstance(b, int | SymInt)):
        return NotImplemented
    if not b > 0:
        return int(a) // int(b)
    exact = divide(a, b)
    if exact is not None:
        return exact
    if a < 0:  # a bracketed factor must never be negative: `at_most` relies on that
        return -((b - 1 - a) // b)
    return SymInt(env, {(f"(({source(a)}) // ({source(b)}))",): 1})


def divide(a: Any, b: Any) -> Any:
    """`a / b` where that is a whole number for all values of the symbols, else None."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if not _terms(b):
        return None
    lead, lead_scale = max(_terms(b).items(), key=_rank)
    rest = _terms(a)
    quotient: Terms = {}
    for _ in range(64):  # long division; sizes have few terms
        if not rest:
            return _number((a if isinstance(a, SymInt) else b).env, quotient)
        factors, scale = max(rest.items(), key=_rank)
        left = list(factors)
        for factor in lead:
            if factor not in left:
                return None
            left.remove(factor)
        if scale % lead_scale:
            return None
        quotient = _add(quotient, {tuple(left): scale // lead_scale})
        rest = _add(rest, _multiply({tuple(left): -scale // lead_scale}, _terms(b)))
    return None


def same(a: object, b: object) -> bool:
    """Whether two sizes are equal for all values of the symbols."""
    if isinstance(a, SymInt):
        return isinstance(b, SymInt) and a.terms == b.terms
    return not isinstance(b, SymInt) and a == b


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def at_most(a: Any, b: Any) -> bool:
    """Whether `a <= b` can be proved for all values of the symbols."""
    gap = b - a
    if not isinstance(gap, SymInt):
        return gap >= 0
    shifted: Terms = {}  # in terms of how far each factor is above its least value
    for factors, scale in gap.terms.items():
        product: Terms = {(): scale}
        for factor in factors:
            if factor[0] == INTEGER:
                return False
            least = gap.env.smallest if factor[0] == SIZE else 0
            product = _multiply(product, _add({(factor,): 1}, _terms(least)))
        shifted = _add(shifted, product)
    return all(scale > 0 for scale in shifted.values())


def symbols_in(value: object) -> list[str]:
    return re.findall(r"\b[a-z]\d+", repr(value)) if isinstance(value, Symbolic) else []


def has_changed(value: object) -> bool:
    """Whether it has had other values, so that a short cut for some would cost a graph for each."""
    return isinstance(value, Symbolic) and not value.env.changing.isdisjoint(symbols_in(value))


def may_vanish(size: object) -> bool:
    """Whether it is small, and may well be 0 or 1 in another call, as a padding or a remainder is.

    A tensor of such a size would need graphs of their own for those.
    """
    return isinstance(size, SymInt) and not at_most(1, size) and abs(hint(size)) < 64


def fits_a_tile(size: Any, wide: float) -> bool:
    """`size <= wide`, for a choice that stays right at any size if a tile is widened to hold it."""
    if not isinstance(size, SymInt) or size.env.one_is_ordinary is None:
        return size <= wide
    if fits := hint(size) <= wide:
        size.env.widths[f"{size!r} <= {wide}"] = None
    return fits


def _prove_at_most(a: Any, b: Any) -> bool | None:
    if at_most(a, b):
        return True
    return False if at_most(b + 1, a) else None


def _prove_equal(a: Any, b: Any) -> bool | None:
    if same(a, b):
        return True
    return False if at_most(a + 1, b) or at_most(b + 1, a) else None


_PROOFS: dict[str, Callable[[Any, Any], bool | None]] = {
    "==": _prove_equal,
    "<=": _prove_at_most,
    "<": lambda a, b: _prove_at_most(a + 1, b),
    ">=": lambda a, b: _prove_at_most(b, a),
    ">": lambda a, b: _prove_at_most(b + 1, a),
}


def source(value: object) -> str:
    """A Python expression for the value, in terms of the symbols."""
    return repr(float(value) if isinstance(value, float) else value)


def hint(value: Any) -> Any:
    """The value in the call being compiled. For choices of speed, never of meaning."""
    return evaluate(repr(value), value.env.values) if isinstance(value, Symbolic) else value


def concrete(value: Any, symbols: dict[str, Any]) -> Any:
    """The value, or the tuple of values, for one call's symbols."""
    if isinstance(value, tuple):
        return tuple([concrete(item, symbols) for item in value])
    return evaluate(repr(value), symbols) if isinstance(value, Symbolic) else value


def ceil_div(a: int, b: int) -> int:
    exact = divide(a, b)
    return (a + b - 1) // b if exact is None else exact
