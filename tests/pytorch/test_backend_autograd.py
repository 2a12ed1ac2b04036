"""A compiled segment inside PyTorch's autograd graph."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, counted
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from twins import check, compiled, leaf, trained

import tcompile
from tcompile.torch_backend import backend
from tcompile.torch_backend.memory import HostMemory


def two_heads(x, a, b):
    return (x @ a).tanh(), (x @ b).sin()


def heads():
    return leaf(3, 4), leaf(4, 2, seed=1), leaf(4, 2, seed=2)


def test_an_unused_output_gives_no_gradient():
    def scenario(f):
        leaves = heads()
        f(*leaves)[0].sum().backward()
        return [x.grad for x in leaves]

    check(two_heads, scenario)


def test_independent_outputs_go_backward_one_after_the_other():
    def scenario(f):
        leaves = heads()
        for y in f(*leaves):
            y.sum().backward()
        with pytest.raises(RuntimeError, match="retain_graph"):
            y.sum().backward()
        return [x.grad for x in leaves]

    check(two_heads, scenario)


@pytest.mark.parametrize("way", ["inputs", "grad"])
def test_gradients_that_are_not_asked_for_are_not_computed(way):
    f = compiled(two_heads, "c")

    def step(function, places):
        leaves = heads()
        loss, targets = sum(y.sum() for y in function(*leaves)), [leaves[n] for n in places]
        with counted() as rise:
            got = (
                torch.autograd.grad(loss, targets)
                if way == "grad"
                else loss.backward(inputs=targets)
            )
        return (got, [x.grad for x in leaves]), rise["c"]

    (some, few), (_, many) = step(f, [1]), step(f, [0, 1, 2])
    assert_same(some, step(two_heads, [1])[0])
    assert 0 < few < many


@pytest.mark.parametrize("target", ["numpy", "c"])
def test_gradient_penalty(target):
    def scenario(f):
        x, a, b = heads()
        y, z = f(x * 2, a, b)
        (slope,) = torch.autograd.grad((y * z).sum(), x, create_graph=True)
        (slope.square().sum() + y.sum()).backward()
        return slope, x.grad, a.grad, b.grad

    check(two_heads, scenario, target)


def test_third_derivatives_through_saved_outputs():
    def scenario(f):
        x, w = leaf(5), leaf(5, seed=1)
        value, found = f(x, w).square(), []
        for _ in range(3):
            value, other = torch.autograd.grad(value.sum(), (x, w), create_graph=True)
            found += value, other
        return found

    check(lambda x, w: (x * w).exp().sigmoid() + x, scenario)


def test_gradcheck():
    f = compiled(lambda x, w: (F.softmax(x @ w, -1) + x[:, :2], x.sum(0)))
    leaves = [x.detach().double().requires_grad_() for x in heads()[:2]]
    assert torch.autograd.gradcheck(f, leaves)
    assert torch.autograd.gradgradcheck(f, leaves)


def test_gradients_share_no_memory():
    def scenario(f):
        x, y, z, seed = leaf(6), leaf(2, 3), leaf(6, seed=1), torch.ones(6)
        for _ in range(2):
            first, second = f(x, y, z)
            torch.autograd.backward([first, second], [seed, seed])
        return x.grad, y.grad, z.grad, seed

    check(lambda x, y, z: ((x + y.view(6)).sin(), z + 1), scenario)


def test_changing_what_eager_saves_is_an_error():
    x = leaf(4)
    hidden = x + 1
    y = compiled(lambda h: h.sin() * 2)(hidden)
    hidden.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda x: x.detach().numpy().fill(0)])
@pytest.mark.parametrize("target", ["numpy", "c"])
def test_changing_what_eager_does_not_save_is_not(write, target):
    def function(h, w, bias, shift):
        return ((h + 1).sin() @ w + bias).sin() + 2, (h + shift).sin().sum()

    def scenario(f):
        x, w, bias = leaf(8, 4), leaf(4, 4, seed=1), torch.nn.Parameter(leaf(4, seed=2))
        for step in range(5):
            hidden, shift = x * 2, torch.ones(4).expand(8, 4)
            y, total = f(hidden, w, bias, shift)
            loss = y.sum() + total
            with torch.no_grad():
                for changed in (hidden, y, bias, shift[0]) if step >= 3 else ():
                    write(changed)
            loss.backward()
        return x.grad, w.grad, bias.grad

    check(function, scenario, target)


def test_a_gradient_may_be_changed_before_it_is_differentiated():
    def scenario(f):
        x, seed = leaf(4), leaf(4, seed=1)
        (slope,) = torch.autograd.grad(f(x), x, seed * 1, create_graph=True)
        total = slope.sum()
        slope.untyped_storage().resize_(0)
        return torch.autograd.grad(total, (x, seed))

    check(lambda x: (x * 2).exp().sin(), scenario, "c")


@pytest.mark.parametrize("target", ["numpy", "c"])
def test_results_and_gradients_can_be_resized(target):
    def scenario(f):
        x = leaf(33, 5)
        y = f(x)
        total = y.sum()
        y.untyped_storage().resize_(0)
        total.backward()
        return x.grad.clone(), x.grad.resize_(1000).shape, y.untyped_storage().nbytes()

    check(lambda x: x.sin() + 1, scenario, target)


def test_a_large_results_memory_is_used_again_only_if_nothing_else_has_it():
    f, x = compiled(lambda x: x + 1, "c"), torch.zeros(1 << 17)
    tcompile.empty_cache()
    address = f(x).data_ptr()
    elsewhere = torch.empty_like(x)  # would take the memory, had it been freed
    assert f(x).data_ptr() == address != elsewhere.data_ptr()

    view, storage, array, shared = f(x)[1:], f(x).untyped_storage(), f(x).numpy(), f(x)
    shared.share_memory_()
    f(x).untyped_storage().resize_(0)
    del shared
    later = [f(x + 1) for _ in range(6)]
    assert all(y.eq(2).all() and not y.is_shared() for y in later)
    assert view.eq(1).all() and torch.empty(0).set_(storage).eq(1).all() and (array == 1).all()


def test_memory_for_sizes_that_never_come_again_is_let_go():
    tcompile.empty_cache()
    storages = [StorageWeakRef(HostMemory((1 << 20) + n).storage) for n in range(20)]
    assert sum(not each.expired() for each in storages) == 2
    tcompile.empty_cache()
    assert all(each.expired() for each in storages)


def feeds(x, w):
    h = (x @ w).tanh()
    return h, (h * x).sum()


def feeds_under_another_name(x, w):
    h = x @ w
    total = h.sin().sum()
    return h.contiguous(), total


def feeds_as_a_view(x, w):
    a, b = (x @ w).chunk(2)
    return a, (a * b).sum()


def feeds_after_a_write(x, w):
    h = x * 1
    row = h[0]
    early = (h + 1).sin().sum()
    h.mul_(2)
    return h, early + (row * w).sum()


def feeds_under_autocast(x, w):
    with torch.autocast("cpu"):
        h = (x * w).exp()
        return h, h.sin().sum()


@pytest.mark.parametrize(
    "function",
    [
        feeds,
        feeds_under_another_name,
        feeds_as_a_view,
        feeds_after_a_write,
        feeds_under_autocast,
        lambda x, w: checkpoint(feeds, x, w, use_reentrant=False),
    ],
)
def test_a_result_that_feeds_another_can_be_watched(function):
    def scenario(f):
        x, w, seen = leaf(4, 4), leaf(4, 4, seed=1), []
        h, total = f(x, w)
        seen += torch.autograd.grad(total, h, retain_graph=True)
        h.register_hook(lambda grad: grad * 3)
        h.retain_grad()
        (total + h.sum()).backward()
        return seen, h.grad, x.grad, w.grad

    check(function, scenario)


def test_an_input_that_is_changed_and_then_used_can_be_watched():
    def scenario(f):
        x, w = leaf(4), leaf(4, seed=1)
        hidden = x * 1
        return torch.autograd.grad(f(hidden, w), (hidden, w))

    check(lambda h, w: h.mul_(w).sin().sum(), scenario)


def test_a_result_leads_only_to_the_parameters_that_it_uses():
    def behind(node):
        if hasattr(node, "variable"):
            return {tuple(node.variable.shape)}
        return set().union(*[behind(each) for each, _ in node.next_functions if each])

    def function(x, trunk, a, b):
        h = (x @ trunk).tanh()
        first, second = h @ a, h @ b
        return first.sin(), second.cos()

    def scenario(f):
        weights = [torch.nn.Parameter(leaf(4, n)) for n in (4, 2, 3)]
        return [sorted(behind(y.grad_fn)) for y in f(torch.ones(5, 4), *weights)]

    check(function, scenario)


def test_layers_that_are_alike_share_a_program():
    def function(x, w):
        states = [x]
        for _ in range(6):
            states.append((states[-1] @ w).tanh())
        return tuple(states[1:])

    assert check(function, trained((3, 4), (4, 4)))["graphs_compiled"] == 2
    with torch.no_grad():
        assert check(function, lambda f: f(leaf(3, 4), leaf(4, 4)))["graphs_compiled"] == 1


def test_a_parameter_may_lose_its_memory_between_forward_and_backward():
    def scenario(f):
        x, w = leaf(3, 4), torch.nn.Parameter(leaf(4, 4))
        y, values = f(x, w), w.detach().clone()
        w.untyped_storage().resize_(0)
        others = [torch.full((4, 4), 7.0) for _ in range(8)]
        w.untyped_storage().resize_(values.nbytes)
        w.data.copy_(values)
        y.sum().backward()
        return x.grad, w.grad, len(others)

    check(lambda x, w: (x @ w).tanh(), scenario)


def test_saved_values_pass_through_hooks():
    packed = []

    def pack(x):
        packed.append(x.numel())
        return x.double().numpy(force=True).T.copy()

    def scenario(f):
        packed.clear()
        with saved_tensors_hooks(pack, lambda a: torch.tensor(a.T).float()):
            return trained((3, 4), (4, 2), (4, 2))(f)

    check(two_heads, scenario)
    assert {12, 8, 6} <= set(packed)


@pytest.mark.parametrize("start", [1, 9], ids=["some elements", "none"])
def test_a_hook_on_a_view_of_a_temporary_misses_a_later_write(start):
    def write(view):
        view[:, start::3] = 2

    def scenario(f, write):
        x = leaf(2, 4)
        view = f(x)
        view.register_hook(lambda grad: grad * 2)
        before = view * 3
        write(view)
        return torch.autograd.grad(view.sum() + before.sum(), x)

    def flipped(x):
        return x.flip(1)[::]

    expected = scenario(flipped, write)
    assert_same(scenario(compiled(flipped), write), expected)
    assert_same(scenario(compiled(flipped), compiled(write)), expected)


WRITES = {
    "twice": lambda x, y: x.add_(1).mul_(y),
    "through views": lambda x, y: (x[0].mul_(y[0]), x[1].zero_()),
    "to no elements": lambda x, y: x[:0].mul_(2),
    "through data": lambda x, y: x.data.add_(1),
    "through a detached tensor": lambda x, y: x.detach().add_(1),
    "by foreach": lambda x, y: torch._foreach_add_([x.detach()], 1),
    "as an out": lambda x, y: torch.add(y.detach(), 1, out=x.detach()),
    "as running statistics": lambda x, y: torch.batch_norm(
        y.expand(2, 3), None, None, x.detach(), torch.ones(3), True, 0.1, 1e-5, False
    ),
    "as an instance norm's statistics": lambda x, y: torch.nn.functional.instance_norm(
        y.outer(y)[None], x.detach(), torch.ones(3)
    ),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_raises_the_version_only_where_eagers_does(name, grad):
    def write(x, y):
        WRITES[name](x, y)
        return y * 2

    def scenario(f):
        y = torch.arange(3.0).requires_grad_(grad)
        x = y + 1
        f(x, y)
        return x._version > 0, x.detach()

    assert_same(scenario(compiled(write)), scenario(write))


def test_hooks_may_be_disabled():
    def scenario(f):
        with torch.autograd.graph.disable_saved_tensors_hooks("no hooks here"):
            return trained((3, 4), (4, 2), (4, 2))(f)

    check(two_heads, scenario)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint_with_dropout(reentrant):
    f, x = compiled(lambda x: F.dropout(x, 0.5).exp()), leaf(64)
    y = checkpoint(f, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(x.grad, (y * 2 * (y != 1)).detach())


def test_nothing_outlives_the_graph():
    f, x = compiled(lambda h: (h.sin().exp(), h.sum())), leaf(4)
    f(x * 1)
    gc.disable()
    try:
        hidden = x * 1
        y, total = f(hidden)
        hidden += y
        references = [weakref.ref(each) for each in (hidden, y, y.grad_fn)]
        del hidden, y, total
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()


def test_backward_inside_a_compiled_function():
    def step(x, w):
        loss = (x @ w).tanh().sum()
        loss.backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
        return loss.detach()

    def scenario(f):
        x, w = leaf(3, 4), leaf(4, 2)
        return f(x, w), f(x, w), w, x.grad

    check(step, scenario)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


class Several(torch.autograd.Function):
    """Its backward is on purpose not the forward's derivative."""

    @staticmethod
    def forward(ctx, x, w):
        y, best = x.exp(), x.argmax()
        ctx.save_for_backward(x, y)
        ctx.extra, ctx.rows = x * w, x.shape[0]
        ctx.mark_non_differentiable(best)
        return y, x.round() * w, best

    @staticmethod
    def backward(ctx, a, b, _):
        x, y = ctx.saved_tensors
        return a * y * 3 + b * ctx.extra / ctx.rows, (b * x).sum(0)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.tensor(3.0) * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (Reverse.apply(x, 0.5), x * w),
        lambda x, w: Reverse.apply(x * w, 2).sin(),
        lambda x, w: Several.apply(x, w),
        lambda x, w: Several.apply(x.t().contiguous().t(), w)[1],
        lambda x, w: checkpoint(lambda h: Cube.apply(h.sin()), x * w, use_reentrant=False),
    ],
)
def test_functions_keep_their_backward(function, dynamic):
    check(function, trained((3, 4), (4,)), fullgraph=True, dynamic=dynamic)


def test_a_function_has_second_derivatives():
    def scenario(f):
        x = leaf(4)
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    check(lambda x: Cube.apply(x.sin()), scenario)


class Lacking(Cube):
    @staticmethod
    def backward(ctx, grad):
        return grad * torch.special.i0(ctx.saved_tensors[0])


@pytest.mark.filterwarnings("ignore:tcompile")
def test_so_has_a_function_that_runs_in_pytorch():
    def scenario(f):
        x = leaf(4)
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    check(lambda x: Lacking.apply(x.sin()), scenario, fallbacks=1)


def with_a_block(ctx, grad):
    with torch.no_grad():
        slope = ctx.saved_tensors[0] * 3
    return grad * slope


def lacking_with_a_block(ctx, grad):
    return torch.special.i0(with_a_block(ctx, grad))


def with_backward(backward):
    kind = type("Marked", (Cube,), {"backward": staticmethod(backward)})
    return lambda x: kind.apply(x).sin()


@pytest.mark.filterwarnings("ignore:tcompile")
@pytest.mark.parametrize("kind", [Cube, Lacking])
def test_once_differentiable_holds(kind):
    def scenario(f):
        x = leaf(4)
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="once_differentiable"):
            slope.sum().backward()
        return slope.detach()

    function = with_backward(once_differentiable(kind.backward))
    check(function, scenario, fallbacks=int(kind is Lacking), fullgraph=True)


@pytest.mark.filterwarnings("ignore:tcompile")
@pytest.mark.parametrize("backward", [with_a_block, lacking_with_a_block])
def test_a_backward_that_sets_the_grad_mode_has_no_derivative(backward):
    function, x = with_backward(backward), leaf(4)
    f = compiled(function, fullgraph=True)
    assert_same(trained((4,))(f), trained((4,))(function))
    with pytest.raises(RuntimeError, match="sets or reads the grad mode"):
        torch.autograd.grad(f(x).sum(), x, create_graph=True)[0].sum().backward()


def test_a_checkpoint_saves_less():
    def block(x, w):
        for _ in range(4):
            x = (x @ w).tanh()
        return x.sum()

    def saved_by(function):
        sizes = []
        with saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
            check(function, lambda f: (sizes.clear(), trained((32, 4), (4, 4))(f))[1])
        return sum(sizes)

    assert saved_by(lambda x, w: checkpoint(block, x, w, use_reentrant=False)) < saved_by(block) / 2


def test_a_budget_saves_less():
    def block(x, w):
        for _ in range(4):
            x = (x @ w).tanh()
        return x.sum()

    def saved_with(**options):
        f, sizes = torch.compile(block, backend=backend, options=options), []
        with saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
            assert_same(trained((32, 4), (4, 4))(f), expected)
        return sum(sizes)

    expected = trained((32, 4), (4, 4))(block)
    assert saved_with(backend="numpy", memory_budget=0.3) < saved_with(backend="numpy") * 0.6


def test_pytorchs_budget_is_met_as_nearly_as_it_can_be():
    def block(x, w):
        for _ in range(4):
            x = (x @ w).tanh()
        return x  # which eager saves, so not all can go

    def in_a_region(x, w):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return block(x, w)

    def saved_by(function):
        torch.compiler.reset()
        sizes = []
        with saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
            check(block, lambda f: (sizes.clear(), trained((32, 4), (4, 4))(f))[1])
            sizes.clear()
            compiled(function)(leaf(32, 4), leaf(4, 4))
        return sum(sizes)

    with torch._functorch.config.patch(activation_memory_budget=0.0):
        least = saved_by(block)
    assert least == saved_by(in_a_region) < saved_by(block) * 0.6


@pytest.mark.filterwarnings("ignore:tcompile")
def test_a_hook_on_an_intermediate():
    def function(x):
        hidden = x.sin()
        early = hidden.exp()
        hidden.register_hook(lambda grad: grad * 3)
        return early + hidden.cos()

    assert_same(trained((4,))(compiled(function)), trained((4,))(function))


@pytest.mark.filterwarnings("ignore:tcompile")
def test_grad_of_an_intermediate_inside_the_graph():
    def function(x):
        hidden = x.sin()
        (slope,) = torch.autograd.grad(hidden.exp().sum() + x.sum(), hidden, create_graph=True)
        return slope * hidden

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        check(function, trained((4,)), fallbacks=1, fullgraph=True)
