"""One autograd node a call behaves as eager's many do."""

import gc
import random
import weakref

import numpy as np
import pytest
from support import assert_same, counted, normal, sampled
from tiers import gradients, quick

import tcompile as tc
from tcompile.aot.backwards import Request
from tcompile.aot.region import Region
from tcompile.autograd import grad
from tcompile.autograd.graph import get_gradient_edge, saved_tensors_hooks
from tcompile.ir.sym import SymInt


class Cube(tc.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x * 0.1

    @staticmethod
    def backward(ctx, g):
        return g * 0.3 * ctx.saved_tensors[0] ** 2


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: a.tanh(),
    lambda a, b: (a @ b).sin(),
    lambda a, b: a.t(),
    lambda a, b: a.detach() * b,
    lambda a, b: a.softmax(0),
    lambda a, b: (a + 1).mul_(b),
    lambda a, b: Cube.apply(a),
    lambda a, b: a.sum(0).expand(2, 2) * 0.5,
]


def random_function(rng):
    steps = [(rng.choice(STEPS), rng.randrange(3 + n), rng.randrange(3 + n)) for n in range(6)]
    picks = rng.sample(range(2, 9), 3)

    def function(*inputs):
        values = list(inputs)
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        return [values[n] for n in picks]

    return function


def story(function, seed):
    """Random uses of the engine around one call, and all that they give."""
    rng, seen = random.Random(seed), []
    leaves = [normal(tc, 2, 2, seed=n, dtype="float64", grad=True) for n in range(3)]
    inputs = [x * 1.5 if rng.random() < 0.3 else x for x in leaves]
    outputs = [y for y in function(*inputs) if y.requires_grad]
    places = [*inputs, *outputs]
    for y in outputs:
        if rng.random() < 0.25:
            y.register_hook(lambda g: None if g is None else g * 3)
        elif rng.random() < 0.2:
            y.retain_grad()
    for turn in range(3):
        roots = [y for y in outputs if rng.random() < 0.6] or outputs[:1]
        if not roots:
            break
        loss, targets = sum((y * y).sum() for y in roots), rng.sample(places, 2)
        if rng.random() < 0.3:
            loss.backward(retain_graph=turn < 2, inputs=rng.choice([None, leaves[:2]]))
            seen.append([None if x.grad is None else x.grad + 0 for x in places])
        else:
            again = rng.random() < 0.6
            grads = grad(loss, targets, retain_graph=True, create_graph=again, allow_unused=True)
            seen.append(grads)
            outputs = [*outputs, *[g for g in grads if g is not None and g.requires_grad]][-4:]
    return seen


@pytest.mark.parametrize("block", sampled(range(20), every=10))
def test_random_uses_of_the_engine(block):
    for seed in range(30 * block, 30 * block + 30):
        function = random_function(random.Random(seed))
        compiled, expected = quick(function, fullgraph=True), story(function, seed)
        for _ in range(2):
            with counted() as rise:
                assert_same(story(compiled, seed), expected, path=f"seed {seed}")
            assert rise["fallbacks"] == 0


def layer(x, w):
    return (x @ w).tanh() * 2


def pair():
    return normal(tc, 4, 3, grad=True), normal(tc, 3, 5, grad=True)


def test_fewer_inputs_launch_fewer_kernels():
    x, w = pair()
    y, launches = tc.compile(layer)(x, w), []
    for inputs in ([x, w], [x]):
        with counted() as rise:
            y.backward(tc.ones(4, 5), inputs=inputs, retain_graph=True)
        launches.append(rise["c"])
    assert launches[1] < launches[0]


def test_an_unused_output_costs_nothing():
    x, w = pair()
    launches = []
    for function in (lambda x, w: (x.sin(), (w.t() @ w).exp()), lambda x, w: (x.sin(),)):
        y = tc.compile(function)(x, w)[0]
        with counted() as rise:
            assert grad(y, [x, w], tc.ones(4, 3), allow_unused=True)[1] is None
        launches.append(rise["c"])
    assert launches == [1, 1]


def test_each_output_has_a_backward_of_its_own():
    x, w = pair()
    a, b = quick(lambda x, w: (x.exp().sum(), w.sin().sum()))(x, w)
    a.backward()
    b.backward()
    assert_same((x.grad, w.grad), (x.exp(), w.cos()))
    with pytest.raises(RuntimeError, match="freed"):
        a.backward()


def test_an_output_can_go_while_its_edge_lives():
    x, w = pair()
    y = quick(layer)(x, w)
    edge, gone = get_gradient_edge(y), weakref.ref(y)
    del y
    assert gone() is None
    assert_same(grad(edge, w, tc.ones(4, 5)), grad(layer(x, w).sum(), w))


def test_third_derivatives_are_generated_kernels():
    torch = pytest.importorskip("torch")

    def derivatives(xp, function):
        x, w = normal(xp, 4, 3, grad=True), normal(xp, 3, 5, grad=True)
        found = [function(x, w)]
        for _ in range(3):
            found += xp.autograd.grad(found[-1].pow(2).mean(), [w, x], create_graph=True)
        return found

    with counted() as rise:
        found = derivatives(tc, tc.compile(layer))
    assert_same(found, derivatives(torch, layer), 1e-4)
    assert rise["fallbacks"] == rise["numpy"] == 0 and rise["graphs_compiled"] >= 4


def test_saved_values_pass_through_hooks():
    x, w = pair()
    compiled, packed = quick(layer), []
    for _ in range(2):
        with saved_tensors_hooks(lambda t: packed.append(t) or t.double(), lambda t: t.float()):
            y = compiled(x, w)
        assert_same(grad(y.sum(), [x, w]), grad(layer(x, w).sum(), [x, w]))
    assert len(packed) == 6


@pytest.mark.parametrize("through_numpy", [False, True])
def test_an_input_that_eager_does_not_save_may_change(through_numpy):
    function = lambda x, w: (x + w).exp().sum()  # noqa: E731
    compiled, w = quick(function), normal(tc, 3, grad=True)
    for _ in range(3):
        array = np.ones(3, np.float32)
        x = tc.from_numpy(array) if through_numpy else tc.ones(3)
        y, expected = compiled(x, w), grad(function(x, w), w)
        array.fill(5) if through_numpy else x.add_(5)
        assert_same(grad(y, w), expected)


def test_changing_an_output_that_eager_saves_is_an_error():
    y = quick(lambda x: x.exp())(tc.ones(3, requires_grad=True))
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_forward_and_backward_share_their_fakes(monkeypatch):
    regions, build = [], Region.__init__
    monkeypatch.setattr(
        Region, "__init__", lambda self, *a, **k: regions.append(self) or build(self, *a, **k)
    )
    unpacked = []
    x, w = pair()
    y = quick(layer, dynamic=True)(x, w)
    (forward,) = regions
    made = [saved.tensor for node in forward.history.eager_saves for saved in node.saved]
    unpack = tc.autograd._node.SavedTensor.unpack
    monkeypatch.setattr(
        tc.autograd._node.SavedTensor,
        "unpack",
        lambda *a: unpacked.append(unpack(*a)) or unpacked[-1],
    )
    grad(y, x, tc.ones(4, 5))  # a variant that the partitioner has not traced
    backward = regions[1]
    assert backward.context is forward.context
    assert unpacked and all(any(fake is m for m in made) for fake in unpacked)
    sizes = [size for fake in unpacked for size in fake.shape]
    assert all(isinstance(s, SymInt) and s.env is forward.context.sizes for s in sizes)
    assert {saved.node for saved in forward.saved} >= set(list(backward.sources)[:-1])
    backwards = y.grad_fn.bound.backwards
    assert list(backwards._variants) == [Request(backwards.states.initial, (True,), (0,))]


def test_nothing_waits_for_the_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        model = tc.nn.Linear(3, 3)
        compiled, x = quick(model), normal(tc, 2, 3, grad=True)
        for _ in range(3):
            y = compiled(x)
            (g,) = grad(Cube.apply(y).sum(), x, create_graph=True)
            references = [weakref.ref(each) for each in (y, y.grad_fn, g, g.grad_fn)]
            del y, g
            assert [ref() for ref in references] == [None] * 4
        references = [weakref.ref(each) for each in (model, model.weight, x, compiled.forward)]
        del model, compiled, x
        assert [ref() for ref in references] == [None] * 4
    finally:
        gc.enable()


def test_a_view_follows_the_input_that_it_came_from():
    compiled = quick(lambda base, part: (base + 1, part[1:]), fullgraph=True)
    base = tc.arange(6.0)
    for part in (base[:3], base[:3], base[2:5], tc.ones(3)):
        assert_same(compiled(base, part)[1], part[1:])


def test_fresh_inputs_may_get_a_history():
    function = lambda w, x: x.mul_(w).sin()  # noqa: E731
    compiled, w = quick(function, fullgraph=True), normal(tc, 3, grad=True)
    for _ in range(4):
        assert_same(gradients(compiled, w, tc.ones(3)), gradients(function, w, tc.ones(3)))


def test_the_hook_of_an_unused_output_is_not_run():
    x, w = pair()
    used, unused = quick(lambda x, w: (x.sin(), w.cos()))(x, w)
    unused.register_hook(lambda g: pytest.fail("eager never gets here"))
    used.sum().backward()
    assert_same((x.grad, w.grad), (x.cos(), None))
