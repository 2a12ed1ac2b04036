"""`autocast` picks PyTorch's dtypes, and `GradScaler` makes its decisions; eager and compiled."""

import pytest
import torch
from support import assert_same, counted, dtype_name, normal

import tcompile as tc

# Of two matrices, and of an image and a filter made from them.
OPERATORS = {
    "matmul": lambda xp, F, a, b: a @ b,
    "mm": lambda xp, F, a, b: a.mm(b),
    "bmm": lambda xp, F, a, b: xp.bmm(a[None], b[None]),
    "addmm": lambda xp, F, a, b: xp.addmm(a, a, b),
    "baddbmm": lambda xp, F, a, b: xp.baddbmm(a[None], a[None], b[None]),
    "einsum": lambda xp, F, a, b: xp.einsum("ij,jk->ik", a, b),
    "linear": lambda xp, F, a, b: F.linear(a, b, b[0]),
    "conv2d": lambda xp, F, a, b: F.conv2d(a[None, None], b[None, None, :2, :2]),
    "attention": lambda xp, F, a, b: F.scaled_dot_product_attention(a[None], b[None], b[None]),
    "add": lambda xp, F, a, b: a + b,
    "cat": lambda xp, F, a, b: xp.cat([a, b]),
    "sum": lambda xp, F, a, b: a.sum(),
    "prod": lambda xp, F, a, b: a.prod(),
    "norm": lambda xp, F, a, b: a.norm(),
    "softmax": lambda xp, F, a, b: a.softmax(1),
    "gelu": lambda xp, F, a, b: F.gelu(a),
    "layer_norm": lambda xp, F, a, b: F.layer_norm(a, (4,), b[0], b[1]),
    "batch_norm": lambda xp, F, a, b: F.batch_norm(a, None, None, b[0], b[1], True),
    "bce_with_logits": lambda xp, F, a, b: F.binary_cross_entropy_with_logits(a, b.sigmoid()),
    "mse_loss": lambda xp, F, a, b: F.mse_loss(a, b),
    "cross_entropy": lambda xp, F, a, b: F.cross_entropy(a, xp.arange(4)),
}


@pytest.mark.parametrize("first", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_policy(name, first):
    def run(xp):
        a, b = normal(xp, 4, 4, dtype=first, grad=True), normal(xp, 4, 4, seed=1)
        with xp.autocast("cpu"):
            result = OPERATORS[name](xp, xp.nn.functional, a, b)
        return result, xp.autograd.grad(result.float().square().sum(), a)

    assert_same(run(tc), run(torch), 5e-2)


@pytest.mark.filterwarnings("ignore")
def test_nesting_and_other_devices():
    def run(xp):
        x, seen = xp.ones(2, 2), []

        def note():
            seen.append(
                (dtype_name(x @ x), xp.is_autocast_enabled("cpu"), xp.is_autocast_enabled())
            )

        with xp.autocast("cpu", xp.float16):
            for inner in ("cpu",), ("cpu", None, False), ("cuda", None, False), ("cpu", xp.float32):
                with xp.amp.autocast(*inner):
                    note()
                note()
        xp.autocast("cuda")(note)()
        with pytest.raises(ZeroDivisionError), xp.autocast("cpu"):
            seen.append(dtype_name(x.double() @ x.double()))
            raise ZeroDivisionError
        note()
        return seen

    assert run(tc) == run(torch)


@pytest.mark.parametrize("where", ["inside", "around", "decorator"])
def test_with_compile(where):
    calls = []

    def run(xp, wrap):
        def loss(x, w):
            with xp.autocast("cpu", enabled=False):
                exact = x @ w
            return x @ w, exact

        def inside(x, w):
            with xp.autocast("cpu"):
                return loss(x, w)

        function = {
            "inside": wrap(inside),
            "around": xp.autocast("cpu")(wrap(loss)),
            "decorator": wrap(xp.autocast("cpu")(loss)),
        }[where]
        w = normal(xp, 3, 3, grad=True)
        for seed in range(3):
            calls.append(results := function(normal(xp, 2, 3, seed=seed), w))
            sum(results).sum().backward()
        return results, w.grad

    with counted() as rise:
        got = run(tc, tc.compile(fullgraph=True))
    assert_same(got, run(torch, lambda function: function), 2e-2)
    assert rise["graphs_compiled"] == 2 and rise["fallbacks"] == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("cast_inputs", [None, "float32"])
def test_custom_functions(cast_inputs, compiled):
    def run(xp, wrap):
        class Product(xp.autograd.Function):
            @staticmethod
            @xp.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs and xp.float32)
            def forward(ctx, a, b):
                ctx.save_for_backward(a, b)
                return a @ b

            @staticmethod
            @xp.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                a, b = ctx.saved_tensors
                return grad @ b.t(), a.t() @ grad

        a, b = normal(xp, 2, 3, dtype="bfloat16", grad=True), normal(xp, 3, 2, grad=True)
        function = wrap(lambda a, b: Product.apply(a, b) * 2)
        for _ in range(2):
            with xp.autocast("cpu"):
                result = function(a, b)
            result.sum().backward()
        return result, a.grad, b.grad

    got = run(tc, tc.compile(fullgraph=True, disable=not compiled))
    assert_same(got, run(torch, lambda function: function), 2e-2)


@pytest.mark.parametrize("compiled", [False, True])
def test_scaler(compiled):
    def run(xp, wrap):
        w, seen = normal(xp, 3, 2, grad=True), []
        optimizer = xp.optim.AdamW([w], lr=0.1)
        scaler = xp.amp.GradScaler("cpu", init_scale=2.0**15, growth_interval=2)

        def step(x):
            with xp.autocast("cpu", xp.float16):
                loss = (x @ w).float().sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            xp.nn.utils.clip_grad_norm_([w], 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        step = wrap(step)
        for seed in range(12):
            step(normal(xp, 4, 3, seed=seed) * 2)
            seen.append((scaler.state_dict(), w.detach().clone()))
        return seen, optimizer.state[w]

    with counted() as rise:
        got = run(tc, tc.compile(fullgraph=True, disable=not compiled))
    assert_same(got, run(torch, lambda step: step), 2e-3)
    assert 2 < got[1]["step"] < 11  # some steps overflowed, and some did not
    # In eager, the norm, the clipping and the update are a graph each, unless earlier tests had them.
    assert rise["graphs_compiled"] <= (2 if compiled else 3) and rise["graph_breaks"] == 0


def test_scaler_misuse_and_state():
    w = tc.ones(2, requires_grad=True)
    optimizer, scaler = tc.optim.SGD([w], lr=1), tc.amp.GradScaler("cpu", 8)
    with pytest.raises(AssertionError, match="must follow"):
        scaler.update()
    scaler.scale(w.sum()).backward()
    scaler.step(optimizer)
    assert w.tolist() == [0, 0]
    for again in scaler.step, scaler.unscale_:
        with pytest.raises(RuntimeError, match="already"):
            again(optimizer)
    scaler.load_state_dict(torch.amp.GradScaler("cpu", 4.0).state_dict())
    assert scaler.get_scale() == 4
    with pytest.warns(UserWarning, match="cuda"):
        off = tc.amp.GradScaler()
    assert off.scale(w) is w and off.state_dict() == {}
