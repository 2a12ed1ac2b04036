"""`func.functional_call`, `testing.assert_close`, and the switches that scripts set."""

import importlib

import pytest
import torch
from support import assert_same, normal

import tcompile


def tied_net(xp):
    net = xp.nn.Sequential(xp.nn.Linear(3, 3), xp.nn.BatchNorm1d(3), xp.nn.Linear(3, 3))
    net[2].weight = net[0].weight
    for seed, parameter in enumerate(net.parameters()):
        parameter.data = normal(xp, *parameter.shape, seed=seed)
    return net


@pytest.mark.parametrize("compiled", [False, True])
def test_meta_learning_through_functional_call(compiled):
    def story(xp, wrap):
        net, found = tied_net(xp).double(), []

        @wrap
        def adapted_loss(x):
            weights = dict(net.named_parameters())
            grads = xp.autograd.grad(net(x).sin().sum(), list(weights.values()), create_graph=True)
            fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads)}
            return xp.func.functional_call(net, fast, x).cos().sum()

        for n in (4, 4, 4, 5):
            found.append(adapted_loss(normal(xp, n, 3, seed=len(found), dtype="float64")))
            found[-1].backward()
        assert net[2].weight is net[0].weight and isinstance(net[0].weight, xp.nn.Parameter)
        return found, net[0].weight.grad, net.state_dict()

    wrap = tcompile.compile(backend="numpy", fullgraph=True, disable=not compiled)
    assert_same(story(tcompile, wrap), story(torch, lambda function: function), 1e-8)


@pytest.mark.parametrize("xp", [torch, tcompile], ids=["torch", "tcompile"])
def test_functional_call_refuses_and_restores(xp):
    net, x, call = tied_net(xp), xp.ones(2, 3), xp.func.functional_call
    before, other = net[0].weight, xp.ones(3, 3)
    with pytest.raises(ValueError):
        call(net, {"0.weight": other, "2.weight": other * 2}, x)
    with pytest.raises(RuntimeError):
        call(net, {"0.weight": other}, x, strict=True)
    with pytest.raises(RuntimeError):
        call(net, ({"0.weight": other}, {"0.bias": other[0]}), x.T)
    assert net[0].weight is before and net[2].weight is before


@pytest.mark.parametrize(
    "arguments",
    [
        "x, x + 1e-6",
        "x, x + 1e-3",
        "x, x + 1e-3, rtol=0, atol=2e-3",
        "x, x, rtol=0",
        "x.half(), x.half() + 1e-3",
        "x, x.double()",
        "x, x.double(), check_dtype=False",
        "x, x[None]",
        "x / 0 * 0, x / 0 * 0",
        "x / 0 * 0, x / 0 * 0, equal_nan=True",
        "x.long() + 2**60, x.long() + 2**60 + 1",
        "{'a': [x, 1.0, None]}, {'a': (x, 1.0 + 1e-9, None)}",
        "{'a': x}, {'b': x}",
        "[x, x], [x]",
        "x.numpy(), x.numpy() * 2",
    ],
)
def test_assert_close_has_pytorchs_verdict(arguments):
    def verdict(xp):
        try:
            eval(f"xp.testing.assert_close({arguments})", {"xp": xp, "x": xp.ones(3)})
        except (AssertionError, ValueError) as error:
            return type(error)

    assert verdict(tcompile) is verdict(torch)


def test_choosing_an_attention_kernel_keeps_one_graph():
    attention = importlib.import_module("tcompile.nn.attention")
    attend, x = tcompile.nn.functional.scaled_dot_product_attention, normal(tcompile, 2, 3, 4)

    @tcompile.compile(backend="numpy", fullgraph=True)
    def chosen(x):
        with attention.sdpa_kernel([attention.SDPBackend.FLASH_ATTENTION]):
            return attend(x, x, x)

    assert_same(chosen(x), attend(x, x, x))


def test_the_determinism_setting_is_kept():
    tcompile.use_deterministic_algorithms(True)
    assert tcompile.are_deterministic_algorithms_enabled()
    tcompile.use_deterministic_algorithms(False)
    assert not tcompile.are_deterministic_algorithms_enabled()
