"""`func`'s transforms and `forward_ad` against PyTorch's: nested, compiled, and misused."""

import math

import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile as tc
from tcompile import func
from tcompile.autograd import forward_ad
from tcompile.torch_backend import backend

SCENARIOS = {}


def scenario(function):
    """It takes the library, a matrix `w` that requires grad, and a batch `x`."""
    SCENARIOS[function.__name__] = function
    return function


def inputs(xp, n=5):
    w = normal(xp, 3, 4, dtype="float64", grad=True)
    return w, normal(xp, n, 4, seed=1, dtype="float64")


def network(w, x):
    return (w @ x).tanh().softmax(-1) * x[:3]


def loss(w, x):
    return network(w, x).square().sum()


@scenario
def per_sample_gradients(xp, w, x):
    return xp.vmap(xp.func.grad(loss), (None, 0))(w, x)


@scenario
def gradients_of_constants(xp, w, x):
    return xp.vmap(xp.func.grad_and_value(loss, (0, 1)), (None, 0))(w.detach(), x)


@scenario
def gradient_of_a_map(xp, w, x):
    return xp.func.grad(lambda w: xp.vmap(loss, (None, 1))(w, x.T).sum())(w)


@scenario
def laplacian(xp, w, x):
    return xp.vmap(lambda p: xp.func.hessian(loss, 1)(w, p).trace())(x)


@scenario
def third_derivatives(xp, w, x):
    f, F = (lambda p: loss(w, p)), xp.func
    return [a(b(c(f)))(x[0]) for a, b, c in [[F.jacfwd] * 3, (F.jacrev, F.jacfwd, F.jacrev)]]


@scenario
def jacobians_of_a_map(xp, w, x):
    f = xp.vmap(network, (None, 0), 1)
    return xp.func.jacrev(f, (0, 1))(w, x), xp.func.jacfwd(f, (1, 0))(w, x)


@scenario
def tangent_of_a_gradient_of_a_map(xp, w, x):
    total = xp.func.grad(lambda w: xp.vmap(loss, (None, 0))(w, x).sum())
    return xp.func.jvp(total, (w,), (w.cos(),))


@scenario
def levels_are_not_confused(xp, w, x):
    one = xp.ones((), dtype=x.dtype)
    forward = lambda f, p: xp.func.jvp(f, (p,), (one,))[1]  # noqa: E731
    reverse = lambda f, p: xp.func.grad(f)(p)  # noqa: E731
    return [
        outer(lambda a, inner=inner: a * inner(lambda b: (a + b) ** 3, a), x[0, 0])
        for outer in (forward, reverse)
        for inner in (forward, reverse)
    ]


@scenario
def trees_and_aux(xp, w, x):
    def f(p, scale):
        y = network(p["w"], p["x"][0]) * scale
        return {"y": y, "sum": (y.sum(),)}, {"aux": y * 2}

    point = {"w": w, "x": [x[0], x[1]]}
    y, pull, aux = xp.func.vjp(lambda p: f(p, 2), point, has_aux=True)
    jacobians = [t(f, has_aux=True)(point, 3) for t in (xp.func.jacrev, xp.func.jacfwd)]
    return y, pull(y), aux, jacobians


@scenario
def nested_maps_and_chunks(xp, w, x):
    pairs = xp.vmap(xp.vmap(xp.dot, (None, 0), chunk_size=2), (0, None), 1)(w, x)
    return pairs, xp.func.jacrev(network, chunk_size=2)(w, x[0]), xp.vmap(lambda _: w)(x)


@scenario
def writes(xp, w, x):
    def f(p):
        y = xp.zeros_like(p)
        y[1:] = w @ p
        y[::2].mul_(p[:2].sin())
        return y.add_(p).relu_()

    return xp.vmap(f)(x), xp.vmap(xp.func.jacfwd(f))(x), xp.func.jacrev(xp.vmap(f))(x)


@scenario
def a_mapped_argument_is_changed(xp, w, x):
    y = x * w[0]
    xp.vmap(lambda column: column.mul_(w[1, 0]), 1)(y)
    return y


@scenario
def no_grad_stops_gradients_alone(xp, w, x):
    def f(p):
        with xp.no_grad():
            scale = p.exp()
        return (p * scale * p.detach() * w[0]).sum()

    with xp.no_grad():
        outside = xp.func.grad(f)(x[0]), xp.func.jacfwd(f)(x[0])
    return xp.func.grad(f)(x[0]), xp.func.jacfwd(f)(x[0]), outside


@scenario
def indices_of_each_sample(xp, w, x):
    ids = (x[:, :2] > 0).long()
    look_up = xp.vmap(lambda i: xp.nn.functional.embedding(i, w).sin().sum() + w[i[0]].sum())
    return look_up(ids)


@scenario
def dual_tensors(xp, w, x):
    ad = xp.autograd.forward_ad
    with ad.dual_level():
        y = (w @ ad.make_dual(x[0], x[1])).tanh()
        found = ad.unpack_dual(y), ad.unpack_dual(w * 2).tangent, ad.unpack_dual(y.detach()).tangent
    return found, ad.unpack_dual(y).tangent


@scenario
def batched_gradients(xp, w, x):
    y = (x @ w.T).sin().sum(0)
    return xp.autograd.grad(y, w, x[:, :3], create_graph=True, is_grads_batched=True)


@scenario
def vectorized_jacobians(xp, w, x):
    F, point = xp.autograd.functional, (w.detach(), x[0])
    return [
        F.jacobian(network, point, vectorize=True),
        F.jacobian(network, point, vectorize=True, strategy="forward-mode"),
        F.hessian(loss, point, vectorize=True, outer_jacobian_strategy="forward-mode")[0][
            1
        ].detach(),
        F.hessian(loss, (w, x[0]), vectorize=True, create_graph=True),
    ]


def exponential(xp):
    class Exponential(xp.autograd.Function):
        """Its rules are off by a factor, so that it shows whether they were used."""

        generate_vmap_rule = True

        @staticmethod
        def forward(x, k):
            return (x * k).exp()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)
            ctx.save_for_forward(output)

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0], None

        @staticmethod
        def jvp(ctx, t, _):
            return 3 * t * ctx.saved_tensors[0]

    return Exponential


OURS, THEIRS = exponential(tc), exponential(torch)


@scenario
def a_function_of_the_user(xp, w, x):
    def f(p):
        if xp is tc:
            return OURS.apply(w @ p, 0.5).sum()
        return THEIRS.apply(w @ p, 0.5).sum()

    F = xp.func
    return [xp.vmap(t(f))(x) for t in (F.grad, F.jacfwd, F.hessian)]


@scenario
def forward_over_reverse(xp, w, x):
    """Dynamo cannot trace forward mode through a product with a constant."""
    point = x * w[0]
    second = xp.func.hessian(lambda p: p.sin().sum())(point[0].detach())
    return xp.vmap(xp.func.jacfwd(lambda p: p.cumsum(0).sin()))(point), second


@scenario
def reverse_over_reverse(xp, w, x):
    y, pull = xp.func.vjp(xp.vmap(network, (None, 0)), w, x)
    with xp.no_grad():
        constant = xp.func.grad(loss)(w, x[0])
    return y, pull(xp.ones_like(y)), constant, xp.func.jacrev(xp.func.grad(loss, 1), 1)(w, x[0])


FOR_DYNAMO = (
    *(
        "per_sample_gradients",
        "gradients_of_constants",
        "gradient_of_a_map",
        "forward_over_reverse",
    ),
    *("reverse_over_reverse", "nested_maps_and_chunks", "indices_of_each_sample"),
)


def outcome(xp, function, n=5):
    w, x = inputs(xp, n)
    result = function(w, x)
    tensors = [y for y in torch.utils._pytree.tree_leaves(result) if y is not None]
    total = sum(y.sin().sum() for y in tensors)
    gradient = xp.autograd.grad(total, w)[0] if total.requires_grad else None
    return result, [y.requires_grad for y in tensors], gradient


def bound(xp, name):
    function = SCENARIOS[name]
    return lambda w, x: function(xp, w, x)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", SCENARIOS)
def test_eager_and_compiled_equal_pytorch(name):
    expected = outcome(torch, bound(torch, name))
    assert_same(outcome(tc, bound(tc, name)), expected)
    compiled = tc.compile(bound(tc, name), fullgraph=True, backend="numpy")
    with counted() as rise:
        for _ in range(2):
            assert_same(outcome(tc, compiled), expected)
    assert rise["graph_breaks"] == 0 and rise["graphs_compiled"] > 0


@pytest.mark.one_in(2)
@pytest.mark.parametrize("target", ["c", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["per_sample_gradients", "laplacian"])
def test_one_graph_serves_every_batch_size(name, target):
    compiled = tc.compile(bound(tc, name), fullgraph=True, dynamic=True, backend=target)
    assert_same(outcome(tc, compiled, 7), outcome(torch, bound(torch, name), 7))
    with counted() as rise:
        assert_same(outcome(tc, compiled, 11), outcome(torch, bound(torch, name), 11))
    assert rise["graphs_compiled"] == rise["fallbacks"] == 0


def around(xp, f, w, x):
    F = xp.func
    return [
        xp.vmap(f, (None, 0))(w, x),
        F.grad(f)(w, x[0]),
        xp.vmap(F.grad(f), (None, 0))(w, x),
        F.jvp(f, (w, x[0]), (w, x[1])),
        F.hessian(f, 1)(w, x[0]),
        F.jacrev(lambda p: f(w, p) * p)(x[0]),
    ]


def test_transforms_around_a_compiled_function():
    expected = outcome(torch, lambda w, x: around(torch, loss, w, x))
    compiled = tc.compile(loss, backend="numpy")
    for repeated in (False, True):
        with counted() as rise:
            assert_same(outcome(tc, lambda w, x: around(tc, compiled, w, x)), expected)
        assert rise["fallbacks"] == rise["graph_breaks"] == 0
        assert (rise["graphs_compiled"] == 0) == repeated


def test_a_compiled_function_is_found_through_an_attribute():
    class Trainer:
        def __init__(self):
            self.model = tc.compile(network, backend="numpy")

        def loss(self, w, x):
            return self.model(w, x).square().sum()

    with counted() as rise:
        found = tc.vmap(func.grad(Trainer().loss), (None, 0))(*inputs(tc))
    assert_same(found, per_sample_gradients(torch, *inputs(torch)))
    assert rise["fallbacks"] == 0 and rise["graphs_compiled"] == 1


def test_a_dual_tensor_gives_back_its_tangent_until_either_changes():
    x, tangent = tc.ones(2), tc.ones(2)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        assert forward_ad.unpack_dual(dual).tangent is tangent
        assert forward_ad.unpack_dual(dual[1:]).tangent.tolist() == [1]
        assert forward_ad.unpack_dual(dual.mul_(3)).tangent.tolist() == x.tolist() == [3, 3]


def test_a_function_that_works_in_place_has_a_tangent():
    class Double(tc.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

        @staticmethod
        def backward(ctx, g):
            return 2 * g

        @staticmethod
        def jvp(ctx, tangent):
            return tangent.mul_(2)

    def f(x):
        y = x + 1
        Double.apply(y[1:])
        return y

    for wrap in (lambda f: f, tc.compile):
        assert wrap(func.jacfwd(f))(tc.zeros(2)).tolist() == [[1, 0], [0, 2]]


def escape(xp, x):
    kept = []
    xp.vmap(lambda p: kept.append(p.sin()) or p)(x)
    return kept[0] + 1


def test_a_compiled_function_in_a_dual_level_says_that_it_runs_eagerly():
    w, x = inputs(tc)
    with (
        pytest.warns(UserWarning, match="runs eagerly"),
        counted() as rise,
        forward_ad.dual_level(),
    ):
        y = tc.compile(loss)(w, forward_ad.make_dual(x[0], x[1]))
        assert_same(forward_ad.unpack_dual(y), func.jvp(lambda p: loss(w, p), (x[0],), (x[1],)))
    assert rise["fallbacks"] > 0


@pytest.mark.parametrize("name", sampled(FOR_DYNAMO, 3))
def test_under_torch_compile(name):
    torch.compiler.reset()
    options = {"backend": "numpy"}
    compiled = torch.compile(bound(torch, name), backend=backend, fullgraph=True, options=options)
    with counted() as rise:
        assert_same(outcome(torch, compiled), outcome(torch, bound(torch, name)))
    assert rise["fallbacks"] == 0 and rise["graphs_compiled"] > 0


@pytest.mark.filterwarnings("ignore:tcompile")
def test_pytorch_runs_a_transform_that_holds_what_we_lack():
    def f(w, x):
        odd = torch.vmap(torch.func.grad(lambda p: torch.special.i0(w @ p).sum()))(x.sin())
        return torch.vmap(loss, (None, 0))(w, odd.tanh())

    compiled = torch.compile(f, backend=backend, fullgraph=True, options={"backend": "numpy"})
    for _ in range(2):
        assert_same(outcome(torch, compiled), outcome(torch, f))
    assert torch._C._autograd._saved_tensors_hooks_is_enabled()


def test_a_graph_break_inside_a_transform():
    def run(xp, w, x):
        def f(w, p):
            y = network(w, p)
            return (y * x[0, 0].item() * y).sum()

        return around(xp, f, w.sin(), x)

    expected = outcome(torch, lambda w, x: run(torch, w, x))
    compiled = tc.compile(lambda w, x: run(tc, w, x), backend="numpy")
    for _ in range(2):
        assert_same(outcome(tc, compiled), expected)


def test_a_compiled_backward_takes_batched_and_dual_gradients():
    def run(xp, f, w, x):
        y = f(w, x[0])
        pull = lambda v: xp.autograd.grad(y, w, v, create_graph=True)[0]  # noqa: E731
        return xp.vmap(pull)(x[:, :3]), xp.func.jacfwd(pull)(x[0, :3])

    compiled = tc.compile(network, backend="numpy")
    w, x = inputs(torch)
    rows = torch.func.jacrev(network)(w, x[0])
    expected = torch.einsum("ni,ijk->njk", x[:, :3], rows), rows.movedim(0, -1)
    assert_same(run(tc, compiled, *inputs(tc)), expected)


def blank(*shape, dtype=tc.bfloat16, grad=True):
    return tc.zeros(shape, dtype=dtype, device="meta", requires_grad=grad)


def report_of(function, *args):
    (graph,) = tc.explain(function, *args).to_dict()["graphs"]
    return graph


def test_attention_is_found_under_transforms():
    def attend(q, k, v):
        return tc.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    operands = tuple(blank(4, 8, 512, 64, grad=False) for _ in range(3))
    gradients = tc.vmap(func.grad(lambda *qkv: attend(*qkv).square().sum(), (0, 1, 2)))
    for function in (tc.vmap(attend), gradients, lambda *qkv: func.jvp(attend, qkv, qkv)):
        graph = report_of(function, *operands)
        assert "attention" in [kernel["name"] for kernel in graph["forward"]]
        assert graph["peak_bytes"] < 4 * 8 * 512 * 512 * 2  # the scores


def test_a_loss_is_chunked_under_vmap():
    def one(x, w, target):
        return tc.nn.functional.cross_entropy(x @ w.T, target)

    operands = blank(8, 1024, 768), blank(50000, 768), blank(8, 1024, dtype=tc.int64, grad=False)
    by_sequence = tc.vmap(one, (0, None, 0))
    for losses in (by_sequence, tc.vmap(by_sequence, (0, None, 0))):
        graph = report_of(lambda *args, losses=losses: losses(*args).mean(), *operands)
        assert graph["peak_bytes"] < 8 * 1024 * 50000  # half of the logits


@pytest.mark.parametrize("name", ["per_sample_gradients", "tangent_of_a_gradient_of_a_map"])
def test_on_cuda(name, on_cuda):
    expected = outcome(torch, bound(torch, name))
    assert_same(outcome(tc, tc.compile(bound(tc, name), fullgraph=True)), expected)


@pytest.mark.long
def test_eager_on_cuda(on_cuda):
    def f(xp, x):
        return xp.vmap(xp.func.jacfwd(lambda p: (p.cpu().sin().to(x.device) * p).cumsum(0)))(x)

    assert_same(f(tc, inputs(tc)[1]), f(torch, inputs(torch)[1]))
    noise = tc.vmap(tc.rand_like, randomness="different")(tc.zeros(2, 8))
    assert noise.is_cuda and (noise[0] != noise[1]).all()


def test_gradcheck_checks_forward_mode():
    x = normal(tc, 3, dtype="float64", grad=True)
    options = {"check_forward_ad": True, "check_batched_grad": True}
    assert tc.autograd.gradcheck(lambda p: p.softmax(0), x, **options)
    with pytest.raises(RuntimeError, match="forward mode"):
        tc.autograd.gradcheck(lambda p: OURS.apply(p, 2), x, **options)


def test_a_function_with_its_own_vmap_may_use_numpy():
    class Sine(tc.autograd.Function):
        @staticmethod
        def forward(x, shift):
            return tc.tensor([math.sin(n + shift) for n in x.flatten().tolist()], x.dtype).view(
                x.shape
            )

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])
            ctx.shift = inputs[1]

        @staticmethod
        def backward(ctx, g):
            return g * Sine.apply(ctx.saved_tensors[0], ctx.shift + math.pi / 2), None

        @staticmethod
        def vmap(info, in_dims, x, shift):
            return Sine.apply(x, shift), in_dims[0]

    x = inputs(tc)[1]
    assert_same(tc.vmap(tc.vmap(func.grad(Sine.apply), (0, None)), (0, None))(x, 0), x.cos())
    assert_same(func.grad(lambda x: tc.vmap(Sine.apply, (1, None))(x, 0).sum())(x), x.cos())


def test_an_ensemble_of_modules():
    def run(xp):
        models = [xp.nn.Linear(4, 3).double() for _ in range(2)]
        for seed, model in enumerate(models):
            model.weight.data.copy_(normal(xp, 3, 4, seed=seed))
            model.bias.data.fill_(seed)
        state = xp.func.stack_module_state(models)
        y = xp.vmap(lambda s, x: xp.func.functional_call(models[0], s, x), (0, None))(
            state, inputs(xp)[1]
        )
        y.square().sum().backward()
        return y, state[0]["weight"].grad, models[0].weight.grad

    assert_same(run(tc), run(torch))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_randomness(chunk_size):
    def draw(randomness, wrap=lambda f: f):
        tc.manual_seed(0)
        noisy = lambda x: tc.nn.functional.dropout(x) + tc.rand(())  # noqa: E731
        inner = tc.vmap(noisy, randomness=randomness, chunk_size=chunk_size)
        return wrap(tc.vmap(inner, randomness=randomness))(tc.ones(3, 4, 500)).flatten(0, 1)

    same, different = draw("same"), draw("different")
    assert (same == same[0]).all() and 0.4 < (same[0] >= 2).float().mean() < 0.6
    assert (tc.corrcoef(different) - tc.eye(12)).abs().max() < 0.2
    assert_same(draw("different", tc.compile), different)
    with pytest.raises(RuntimeError, match="randomness"):
        draw("error")


EDGES = {
    "norm": lambda xp, x: xp.linalg.vector_norm(x * 0) + xp.linalg.vector_norm(x * 0, 3),
    "logsumexp": lambda xp, x: (x * 1e4).logsumexp(0) + (x * 1e4).log_softmax(0),
    "softplus": lambda xp, x: xp.nn.functional.softplus(x * 1e4) + (x * 1e4).sigmoid(),
    "power": lambda xp, x: (x * 0) ** (x.detach() * 0),
    "product": lambda xp, x: (x - x[0].detach()).prod() + (x - x[1].detach()).cumprod(0),
    "std": lambda xp, x: (x - x.detach()).std(),
    "masked": lambda xp, x: x.masked_fill(x < 0, -math.inf).softmax(0),
}


@pytest.mark.parametrize("name", EDGES)
def test_forward_mode_keeps_the_stable_formulas(name):
    def run(xp, jacobian):
        return jacobian(lambda x: EDGES[name](xp, x))(inputs(xp)[1][:, 0])

    assert_same(run(tc, func.jacfwd), run(torch, torch.func.jacrev), floor=1)


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "var", "cumsum"])
def test_half_types_in_forward_mode(name):
    def run(xp, dtype):
        x = inputs(xp)[1].bfloat16().to(dtype)
        return xp.func.jvp(lambda p: getattr(p, name)(0), (x,), (x,))[1]

    assert_same(run(tc, tc.bfloat16), run(torch, torch.float64).bfloat16())


MISUSES = {
    "whole batch": lambda xp, x: xp.vmap(lambda p: p if p.sum() > 0 else -p)(x),
    "decides a shape": lambda xp, x: xp.vmap(lambda p: p[p > 0])(x),
    "samples share": lambda xp, x: xp.vmap(lambda p: xp.zeros(4).add_(p))(x),
    "running statistics": lambda xp, x: xp.vmap(xp.nn.BatchNorm1d(1))(x[..., None].float()),
    "use func.grad": lambda xp, x: xp.vmap(lambda p: p.sum().backward())(x.requires_grad_()),
    "escaped": escape,
    "one size": lambda xp, x: xp.vmap(xp.add)(x, x.T),
    "no dimension 2": lambda xp, x: xp.vmap(xp.sin, 2)(x),
    "does not fit arguments": lambda xp, x: xp.vmap(xp.sin, (0, 0))(x),
    "cannot be mapped": lambda xp, x: xp.vmap(xp.add)(x, 1),
    "must return tensors": lambda xp, x: xp.vmap(lambda p: 1)(x),
    "differs between samples": lambda xp, x: xp.vmap(xp.sin, out_dims=None)(x),
    "no dimensions": lambda xp, x: xp.func.grad(xp.sin)(x),
    "floating-point": lambda xp, x: xp.func.grad(xp.sum)(x.long()),
    "argnums": lambda xp, x: xp.func.grad(xp.sum, 1)(x),
    "has_aux": lambda xp, x: xp.func.grad(xp.sum, has_aux=True)(x),
    "cannot be changed in place": lambda xp, x: xp.func.grad(lambda p: p.zero_().sum())(x),
    "do not fit a result": lambda xp, x: xp.func.vjp(xp.sin, x)[1]((x, x)),
    "must be a tuple": lambda xp, x: xp.func.jvp(xp.sin, x, x),
    "tangent of shape": lambda xp, x: xp.func.jvp(xp.sin, (x,), (x.T,)),
    "strict": lambda xp, x: xp.func.jvp(lambda p: p.detach(), (x,), (x,), strict=True),
    "needs a dual level": lambda xp, x: xp.autograd.forward_ad.make_dual(x, x),
}


@pytest.mark.parametrize("cause", MISUSES)
def test_misuse_names_its_cause(cause):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        MISUSES[cause](torch, inputs(torch)[1])
    for wrap in (lambda f: f, tc.compile):
        with pytest.raises(expected.type, match=cause):
            wrap(lambda x: MISUSES[cause](tc, x))(inputs(tc)[1])
        assert tc.core.state.state.transforms is None
