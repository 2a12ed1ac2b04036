"""Distributions against their textbook moments, and one seed against every back end."""

import math

import numpy as np
import pytest
from support import assert_same, counted, sampled

import tcompile as tc

COUNT = 40_000
EULER = 0.5772156649
# A draw into or like `x`, its mean and its variance.
DRAWS = {
    "rand": (lambda x: tc.rand_like(x), 1 / 2, 1 / 12),
    "randn": (lambda x: tc.randn_like(x), 0, 1),
    "randint": (lambda x: tc.randint_like(x, -2, 4), 0.5, 35 / 12),
    "wide randint": (lambda x: tc.randint(2**62, x.shape) / 2**62, 1 / 2, 1 / 12),
    "random_": (lambda x: x.byte().random_(), 127.5, (256**2 - 1) / 12),
    "uniform_": (lambda x: x.uniform_(-1, 3), 1, 16 / 12),
    "normal": (lambda x: tc.normal(x + 2, x + 3), 2, 9),
    "normal_": (lambda x: x.normal_(1, 0.5), 1, 0.25),
    "log_normal_": (lambda x: x.log_normal_(1, 0.5).log(), 1, 0.25),
    "bernoulli": (lambda x: tc.bernoulli(x + 0.2), 0.2, 0.16),
    "bernoulli_": (lambda x: x.bernoulli_(0.9), 0.9, 0.09),
    "exponential_": (lambda x: x.exponential_(2), 1 / 2, 1 / 4),
    "gumbel": (lambda x: -x.exponential_().log(), EULER, math.pi**2 / 6),
    "geometric_": (lambda x: x.geometric_(0.25), 4, 12),
    "cauchy_": (lambda x: x.cauchy_().atan(), 0, math.pi**2 / 12),
    "small poisson": (lambda x: tc.poisson(x + 9.5), 9.5, 9.5),
    "large poisson": (lambda x: tc.poisson(x + 40), 40, 40),
    "multinomial": (lambda x: tc.multinomial(tc.arange(3.0), len(x), True), 5 / 3, 2 / 9),
    "multinomial of rows": (
        lambda x: tc.multinomial(x[:, None] + tc.arange(4.0), 2)[:, 0],
        7 / 3,
        5 / 9,
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_moments(name):
    draw, mean, variance = DRAWS[name]
    tc.manual_seed(0)
    values = draw(tc.zeros(COUNT)).double().numpy()
    assert abs(values.mean() - mean) < 4 * math.sqrt(variance / COUNT)
    assert values.var() == pytest.approx(variance, rel=0.06)
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize(
    "case", sampled([(name, backend) for name in DRAWS for backend in ("c", "triton")], 3)
)
def test_one_seed_gives_the_same_values_compiled(case):
    draw = DRAWS[case[0]][0]

    def three_calls(function):
        tc.manual_seed(7)
        return [function(tc.zeros(33)) for _ in range(3)] + [tc.rand(2)]

    expected = three_calls(draw)
    with counted() as rise:
        assert_same(three_calls(tc.compile(draw, backend=case[1])), expected)
    assert rise["fallbacks"] == rise["graph_breaks"] == 0
    assert not tc.equal(expected[0], expected[1])


def test_randperm_is_a_permutation_that_changes():
    first, second = tc.randperm(50), tc.randperm(50)
    assert sorted(first.tolist()) == list(range(50)) and not tc.equal(first, second)


def test_state_can_be_restored_and_forked():
    state, expected = tc.get_rng_state(), tc.rand(3)
    tc.set_rng_state(state)
    with tc.random.fork_rng():
        tc.seed()
        assert not tc.equal(tc.rand(3), expected)
    assert tc.equal(tc.rand(3), expected)


def test_a_generator_leaves_the_default_one_alone():
    before = tc.get_rng_state()
    first, second = (
        tc.empty(4).exponential_(generator=tc.Generator().manual_seed(3)) for _ in "ab"
    )
    assert tc.equal(first, second) and tc.equal(tc.get_rng_state(), before)


@pytest.mark.parametrize("backend", [None, "c"])
@pytest.mark.parametrize(
    "draw",
    [lambda x: tc.bernoulli(x + 2), lambda x: tc.normal(x, x - 1), lambda x: tc.multinomial(x, 1)],
)
def test_bad_parameters_in_a_tensor_are_refused(draw, backend):
    with pytest.raises(RuntimeError):
        (tc.compile(draw, backend=backend) if backend else draw)(tc.zeros(3))
