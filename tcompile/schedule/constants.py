"""Makes arguments of the numbers in which many kernels differ, so that one of them is built.

An unrolled loop has such kernels if its steps have their own numbers: a time, a decay, a drop rate.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from ..ir import primitives as P
from ..ir.dtypes import converted
from ..ir.sym import SizeEnv, SymFloat, source
from .kernel import Expr, Kernel
from .step import Step
from .tiled import Tiled

MANY = 8  # kernels. Fewer are built soon enough, and read better with their numbers in them.


def pass_numbers(steps: Iterable[Step]) -> None:
    """Turn the constants in which many of the steps' kernels differ into arguments, in place."""
    jobs = {id(step.job): step.job for step in steps}.values()
    kernels = [x.kernel if isinstance(x, Tiled) and x.part is None else x for x in jobs]
    if len(kernels) < MANY:
        return
    families: dict[Hashable, list[list[Expr]]] = defaultdict(list)
    for kernel in kernels:
        if isinstance(kernel, Kernel) and (numbers := list(filter(_is_number, kernel.exprs))):
            families[_form(kernel)].append(numbers)
    no_symbols = SizeEnv()
    for family in families.values():
        if len({tuple(x.params for x in numbers) for numbers in family}) < MANY:
            continue
        for alike in zip(*family):
            if len({x.params for x in alike}) > 1:
                for expr in alike:
                    expr.params = (SymFloat(no_symbols, repr(_value(expr))),)


def _value(number: Expr) -> float:
    with np.errstate(all="ignore"):
        return float(converted(number.value, number.dtype))


def _is_number(expr: Expr) -> bool:
    is_fixed = expr.op is P.Full and isinstance(expr.value, int | float)
    return is_fixed and expr.dtype.is_floating_point and 0 < abs(_value(expr)) < math.inf


def _form(kernel: Kernel) -> Hashable:
    """A key that is equal for kernels that are likely to differ only in their numbers."""
    sizes = source((kernel.row_count, kernel.column_count))
    return sizes, *[(x.op, x.dtype, _is_number(x)) for x in kernel.exprs]
