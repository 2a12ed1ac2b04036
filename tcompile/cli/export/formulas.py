"""Python expressions in the free sizes: finding one for a number, and shortening conditions."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

_ERRORS = ArithmeticError, ValueError, TypeError
# Each with its inverse. The formula is one of these, of a line through some product of sizes.
_OUTER: dict[str, Any] = {
    "{}": lambda y: y,
    "1 / ({})": lambda y: 1 / y,
    "({}) ** 0.5": lambda y: y**2,
    "({}) ** -0.5": lambda y: y**-2,
    "math.log({})": math.exp,
    "-math.log({})": lambda y: math.exp(-y),
}


def formula(
    values: Sequence[Any], points: Sequence[dict[str, int]], known: Sequence[str] = ()
) -> str | None:
    """Python that gives each of the `values` at its point. It may build on `known` formulas."""
    is_whole = isinstance(values[0], int)
    for term in _terms(list(points[0]), is_whole, known):
        with suppress(*_ERRORS):
            at = [evaluate(term, point) for point in points]
            fits = _whole_fits if is_whole else _real_fits
            for text in fits(term, at, values):
                with suppress(*_ERRORS):
                    if all(_agree(evaluate(text, p), v) for p, v in zip(points, values)):
                        return text
    return None


def exactness(text: str, points: Sequence[dict[str, int]]) -> list[str]:
    """A division that never had a remainder is known to be right only where it has none."""
    condition = " % ".join(text.rsplit(" // ", 1)) + " == 0"
    is_division = re.fullmatch(r"\(.*\) // \d+", text)
    return [condition] if is_division and all(evaluate(condition, p) for p in points) else []


def evaluate(text: str, sizes: dict[str, int]) -> Any:
    return eval(text, {"math": math}, sizes)


def _agree(got: Any, wanted: Any) -> bool:
    return got == wanted if isinstance(wanted, int) else math.isclose(got, wanted, rel_tol=1e-11)


def _terms(names: list[str], is_whole: bool, known: Sequence[str]) -> Iterator[str]:
    powers = (0, 1, 2) if is_whole else (0, 1, -1, 2, -2, 0.5, -0.5)
    combinations = itertools.islice(itertools.product(powers, repeat=len(names)), 1, 2500)
    for chosen in sorted(combinations, key=lambda chosen: sum(map(powers.index, chosen))):
        yield " * ".join(n if p == 1 else f"{n} ** {p}" for n, p in zip(names, chosen) if p)
    for text in known:
        yield from (f"({text}){times}" for times in ("", *(f" * {name}" for name in names)))


def _line(scale: float, term: str, shift: float) -> str:
    text = term if scale == 1 else f"{scale!r} * {term}"
    return f"{text} {'+' if shift > 0 else '-'} {abs(shift)!r}" if shift else text


def _whole_fits(term: str, at: list[Any], values: Sequence[int]) -> Iterator[str]:
    """(a * term + b) // k"""
    (x0, y0), *_, (x1, y1) = sorted(zip(at, values))
    for most in (1, 4, 16, 64, 1024):
        a, k = Fraction(y1 - y0, x1 - x0).limit_denominator(most).as_integer_ratio()
        b = max(y * k - a * x for x, y in zip(at, values))  # the least that can do
        if k == 1:
            yield _line(a, term, b)
        # A rounding is never guessed: the points leave no other choice, or none of them has one.
        elif b - min(y * k - a * x for x, y in zip(at, values)) in (0, k - 1):
            yield f"({_line(a, term, b)}) // {k}"


def _real_fits(term: str, at: list[Any], values: Sequence[float]) -> Iterator[str]:
    (x0, y0), *_, (x1, y1) = sorted(zip(at, values))
    for outer, inverse in _OUTER.items():
        with suppress(*_ERRORS):
            low, high = inverse(y0), inverse(y1)
            slope = (high - low) / (x1 - x0)
            for a, b in ((high / x1, 0), (slope, low - slope * x0)):
                yield outer.format(_line(float(f"{a:.15g}"), term, float(f"{b:.12g}")))


_LARGEST = 2**62
_COMPARISON = re.compile(r"(not )?([\w *+/()]+) (<|<=|==|!=|>=|>) (\d+)")
_ROUNDED_UP = re.compile(r"\(([\w *]+) \+ (\d+)\) // (\d+)")
_MULTIPLE = re.compile(r"(?:(\d+) \* )?([a-zA-Z]\w*(?: \* [a-zA-Z]\w*)+) (<=?) (\d+)")


def simplified(conditions: Sequence[str]) -> list[str]:
    """The same for all positive sizes. Tests of one size become its range."""
    ranges: dict[str, range] = {}
    bounds: dict[str, int] = {}
    others = []
    for condition in dict.fromkeys(conditions):
        if re.fullmatch(r"[\w *+]+ (> -|< )math\.inf", condition):
            continue
        if match := _MULTIPLE.fullmatch(condition):
            most = (int(match[4]) - (match[3] == "<")) // int(match[1] or 1)
            bounds[match[2]] = min(most, bounds.get(match[2], most))
        elif found := _as_range(condition):
            name, new = found
            old = ranges.get(name, new)
            ranges[name] = range(max(old.start, new.start), min(old.stop, new.stop))
        else:
            others.append(condition)
    products = {tuple(term.split(" * ")): most for term, most in bounds.items()}
    others = [each for each in others if not _is_implied(each, products)]
    for name, span in ranges.items():
        if len(span) > 1 and _is_implied(f"{name} < {span.stop}", products):
            ranges[name] = range(span.start, _LARGEST)
    for factors, most in list(products.items()):
        larger = {own: n for own, n in products.items() if own != factors}
        if _is_implied(f"{' * '.join(factors)} < {most + 1}", larger):
            del products[factors], bounds[" * ".join(factors)]
    tests = []
    for name, span in ranges.items():
        if len(span) == 1:
            tests.append(f"{name} == {span.start}")
        elif span.stop < _LARGEST:
            tests.append(f"{span.start} <= {name} <= {span.stop - 1}")
        else:
            tests.append(f"{span.start} <= {name}")
    return tests + others + [f"{term} <= {most}" for term, most in bounds.items()]


def _is_implied(condition: str, products: dict[tuple[str, ...], int]) -> bool:
    """Whether it holds for all positive sizes whose `products` are within their bounds.

    It knows only products of numbers, sizes, and such products divided and rounded up.
    """
    match = _COMPARISON.fullmatch(condition)
    if match is None:
        return False
    # A quotient that is rounded up lies between 1 and its dividend.
    text = _ROUNDED_UP.sub(lambda x: x[1] if int(x[2]) + 1 == int(x[3]) else x[0], match[2])
    factors = re.sub(r"[()]", "", text).split(" * ")
    if not all(re.fullmatch(r"[1-9]\d*|[a-zA-Z]\w*", factor) for factor in factors):
        return False
    test = f"{match[1] or ''}{match[3]}"
    if (test, int(match[4])) in ((">", 0), (">=", 1), ("not ==", 0)):
        return True
    scale = math.prod(int(factor) for factor in factors if factor.isdigit())
    names = Counter(factor for factor in factors if not factor.isdigit())
    return test == "<" and any(
        names <= Counter(own) and scale * most < int(match[4]) for own, most in products.items()
    )


def _as_range(condition: str) -> tuple[str, range] | None:
    """For a comparison of a number with something that can only grow with one size."""
    match = _COMPARISON.fullmatch(condition)
    if match is None or re.search(r"(?<!/)/(?!/)|// \D", match[2]):
        return None
    names = set(re.findall(r"[a-zA-Z]\w*", match[2]))
    if len(names) != 1:
        return None
    (name,), sizes = names, range(1, _LARGEST)
    edges = [
        sizes.start + find(sizes, int(match[4]), key=lambda n: evaluate(match[2], {name: n}))
        for find in (bisect.bisect_left, bisect.bisect_right)
    ]
    spans = [range(*ends) for ends in itertools.pairwise([sizes.start, *edges, sizes.stop])]
    holds = [span for span in spans if span and evaluate(condition, {name: span.start})]
    is_one_range = holds and all(a.stop == b.start for a, b in itertools.pairwise(holds))
    return (name, range(holds[0].start, holds[-1].stop)) if is_one_range else None
