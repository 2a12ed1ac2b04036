"""A derivative's formulas ask for operands and parameters by name."""

import importlib
import pkgutil

import pytest

import tcompile as tc
from tcompile import ops
from tcompile.autograd._derivative import _DERIVATIVES, with_derivative


def test_parameters_come_by_name_in_any_order():
    @with_derivative(lambda g, power, a, scale: g * scale * power * a ** (power - 1))
    def monomial(x, scale, unused, power):
        return scale * x**power

    x = tc.tensor(2.0, requires_grad=True)
    monomial(x, 5, None, 3).backward()
    _, tangent = tc.func.jvp(lambda x: monomial(x, 5, None, 3), (x,), (tc.tensor(1.0),))
    assert x.grad.item() == tangent.item() == 60


def test_an_unknown_name_is_refused():
    @with_derivative(lambda g, dims: g.flip(dims))
    def flipped(x, dim):
        return x.flip(dim)

    with pytest.raises(TypeError, match=r"takes 'dims'.*\['dim'\]"):
        flipped(tc.ones(2, requires_grad=True), 0)


def test_every_formula_of_ours_names_what_exists():
    for module in pkgutil.iter_modules(ops.__path__, "tcompile.ops."):
        importlib.import_module(module.name)
    ours = [rule for key, rule in _DERIVATIVES.items() if key.__module__.startswith("tcompile.")]
    plans = [rule.plan((1 << len(rule.formulas)) - 1) for rule in ours]
    assert len(plans) > 50
