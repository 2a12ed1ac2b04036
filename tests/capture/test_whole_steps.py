"""`backward()`, `grad()`, clipping and the optimizer, inside a compiled function."""

import copy
from functools import partial

import pytest
from support import assert_same, counted, normal
from tiers import assert_guarded, gradients, python_runs, quick

import tcompile as tc
from tcompile import nn
from tcompile.autograd import grad
from tcompile.nn import functional as F

OPTIMIZERS = {
    "sgd": lambda params: tc.optim.SGD(params, lr=0.1, momentum=0.9),
    "adamw": lambda params: tc.optim.AdamW(params, lr=0.01),
}


def trainer(model, optimizer, order):
    def step(x, y):
        if order != "zero last":
            optimizer.zero_grad(set_to_none=order == "zero first")
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if order == "zero last":
            optimizer.zero_grad()
        return loss, norm

    return step


def network():
    tc.manual_seed(0)
    layers = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(4, 2))


@pytest.mark.parametrize("order", ["zero first", "zero last", "zero in place"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_guarded_graph(name, order):
    models, labels, found = [network(), network()], tc.tensor([0, 1, 1, 0, 1]), []
    steps = [trainer(model, OPTIMIZERS[name](model.parameters()), order) for model in models]
    addresses = [p.data_ptr() for p in models[1].parameters()]
    for model, step in zip(models, [steps[0], quick(steps[1], fullgraph=True)]):
        tc.manual_seed(1)
        results = [step(normal(tc, 5, 3, seed=n), labels) for n in range(2)]
        with python_runs() as runs, counted() as rise:
            results += [step(normal(tc, 5, 3, seed=n), labels) for n in range(2, 5)]
        found.append((results, model.state_dict(), [p.grad for p in model.parameters()]))
    assert_same(found[1], found[0], 1e-4)
    assert not runs and rise["graphs_compiled"] == rise["fallbacks"] == 0
    assert addresses == [p.data_ptr() for p in models[1].parameters()]


def test_gradients_accumulate_across_calls():
    w, backward = tc.ones(2, requires_grad=True), tc.autograd.backward
    compiled = quick(lambda x, run=backward: run((x * w).sum()), fullgraph=True)
    for expected in (1, 2, 3, 1, 2):
        w.grad = None if expected == 1 else w.grad
        compiled(tc.ones(2))
        assert w.grad.tolist() == [expected] * 2


def test_a_hook_added_later_is_run():
    w = tc.ones(2, requires_grad=True)
    compiled = assert_guarded(lambda x: grad((x * w).sum(), w), tc.ones(2))
    compiled = quick(compiled.__wrapped__)
    assert compiled(tc.ones(2))[0].tolist() == [1, 1]
    with w.register_hook(lambda g: g * 5):
        assert compiled(tc.ones(2))[0].tolist() == [5, 5]
    with python_runs() as runs:
        assert compiled(tc.ones(2))[0].tolist() == [1, 1]
    assert not runs


def penalty(a, b):
    (g,) = grad((a * b).sin().sum(), a, create_graph=True)
    return g * g


def test_grad_to_an_input_that_is_no_leaf():
    compiled, x, w = (
        quick(penalty, fullgraph=True),
        normal(tc, 3, grad=True),
        tc.ones(3, requires_grad=True),
    )
    with python_runs() as runs:
        for _ in range(3):
            found = [
                gradients(lambda x, w, f=f: f(x * 2, w.exp()), x, w) for f in (compiled, penalty)
            ]
            assert_same(*found)
    assert len(runs) == 1


def test_grad_follows_a_history_between_the_inputs():
    compiled, x = quick(penalty), normal(tc, 3, grad=True)
    for related in (False, False, True, False):
        a = x * 2
        b = a.exp() if related else x.exp()
        assert_same(compiled(a, b), penalty(a, b))


def test_backward_goes_on_outside():
    x = normal(tc, 3, grad=True)
    with counted() as rise:
        quick(lambda h: h.sin().sum().backward())(x * 2)
    assert_same(x.grad, 2 * (2 * x).cos())
    assert rise["graph_breaks"] == 1


def test_second_derivatives_inside():
    def residual(net, x):
        x = x.clone().requires_grad_()
        (slope,) = grad(net(x).sum(), x, create_graph=True)
        (curve,) = grad(slope.sum(), x, create_graph=True)
        return (slope + curve).pow(2).mean()

    net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
    other, x = copy.deepcopy(net), normal(tc, 5, 1)
    assert_guarded(residual, net, x)(net, x).backward()
    residual(other, x).backward()
    assert_same(*[[p.grad for p in each.parameters()] for each in (net, other)])


def test_a_failed_step_leaves_the_gradients_usable():
    table = tc.ones(3, 2, requires_grad=True)
    compiled = tc.compile(lambda ids: table[ids].sum().backward())
    with pytest.raises(IndexError) as caught:
        compiled(tc.tensor([0, 7]))
    assert table.grad is None and "table[ids]" in caught.value.__notes__[0]
    compiled(tc.tensor([0, 0]))
    assert table.grad.tolist() == [[2, 2], [0, 0], [0, 0]]


def test_an_input_may_start_to_require_grad():
    def slope(x):
        return grad(x.requires_grad_().sin().sum(), x)

    compiled = quick(slope)
    for _ in range(3):
        x = tc.ones(2)
        assert_same(compiled(x), slope(tc.ones(2)))
        assert x.requires_grad and x.is_leaf


def test_a_seed_that_was_just_written_through_an_alias():
    x, seed = tc.ones(2, requires_grad=True), tc.zeros(2)
    compiled = quick(lambda alias: (alias.add_(1), grad(x * 2, x, seed)[0])[1])
    assert [compiled(seed.detach())[0].item() for _ in range(3)] == [2, 4, 6]


def test_anomaly_mode_inside():
    def function(x):
        with tc.autograd.detect_anomaly():
            return grad((x.sqrt() * x).sum(), x)

    with pytest.raises(RuntimeError, match="NaN"):
        quick(function)(tc.zeros(2, requires_grad=True))


def test_a_step_with_a_function_copies_no_parameter():
    class Double(tc.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x)
        backward = staticmethod(lambda ctx, g: g * 2)

    w = tc.ones(64, requires_grad=True)

    def step():
        loss = Double.apply(w.sin()).sum()
        w.data.sub_(grad(loss, w)[0])
        return loss

    assert tc.explain(step, target="cpu").to_dict()["graphs"][0]["saved_bytes"] == 0
    with pytest.raises(RuntimeError, match="freed"):
        quick(step, fullgraph=True)().backward()


@pytest.mark.parametrize("in_a_tensor", [False, True])
def test_a_schedule_costs_no_graphs(in_a_tensor):
    found, labels = [], tc.tensor([0, 1, 1, 0, 1])
    for wrap in (lambda step: step, partial(quick, fullgraph=True)):
        model, rate = network(), tc.tensor(0.1, dtype=tc.float64)
        optimizer = tc.optim.AdamW(model.parameters(), lr=rate if in_a_tensor else 0.1)
        step = wrap(trainer(model, optimizer, "zero last"))
        for epoch in range(2):
            with python_runs() as runs, counted() as rise:
                for n in range(8):
                    rate.fill_(0.1 / (8 * epoch + n + 1))
                    optimizer.param_groups[0]["lr"] = rate if in_a_tensor else rate.item()
                    step(normal(tc, 5, 3, seed=n), labels)
        found.append(model.state_dict())
    assert_same(*found, 1e-3)
    assert rise["graphs_compiled"] == 0 and len(runs) == (0 if in_a_tensor else 8)
