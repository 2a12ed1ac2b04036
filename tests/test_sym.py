"""Symbolic sizes against plain ints."""

import itertools
import operator
import random

import pytest

from tcompile.ir.sym import SizeEnv, at_most, concrete, divide

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
POINTS = list(itertools.product([2, 3, 4, 7, 12], repeat=2))


def expression(rng, depth):
    if depth == 0:
        leaf, constant = rng.choice([0, 1, 0, 1, None]), rng.randint(1, 6)
        return lambda *sizes: constant if leaf is None else sizes[leaf]
    combine, left, right = (
        rng.choice(OPERATORS),
        expression(rng, depth - 1),
        expression(rng, rng.randrange(depth)),
    )
    return lambda *sizes: combine(left(*sizes), right(*sizes))


@pytest.mark.parametrize("seed", range(5))
def test_results_and_proofs_hold_wherever_the_guards_do(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(200):
        env, first, second = SizeEnv(), expression(rng, 3), expression(rng, 1)
        symbols = [env.symbol(size) for size in rng.choice(POINTS)]
        try:
            a, b = first(*symbols), second(*symbols)
        except ZeroDivisionError:
            continue
        ordered, quotient, holds = at_most(a, b), divide(a, b), env.checker()
        for point in filter(lambda point: holds(*point), POINTS):
            values = dict(zip(env.values, point))
            assert concrete((a, b), values) == (first(*point), second(*point))
            assert not ordered or first(*point) <= second(*point)
            assert quotient is None or concrete(quotient, values) * second(*point) == first(*point)
            checked += 1
    assert checked > 1000


def test_what_can_be_proved_needs_no_guard():
    env = SizeEnv()
    batch, length = env.symbol(3), env.symbol(5)
    assert batch * (length - 1) * 8 // (length - 1) == 8 * batch
    assert batch * length > length and batch != 1
    assert not env.guards
    assert batch < length
    assert list(env.guards) == ["s0 < s1"]
