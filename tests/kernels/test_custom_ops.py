"""`tcompile.library`, against `torch.library` in eager PyTorch."""

import pytest
import torch
from support import assert_same, counted, normal
from test_user_kernels import check, steps
from user_operators import OPERATOR_PROGRAMS, operators

import tcompile
from tcompile.library import custom_op
from tcompile.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("pytorch_launches")
long = pytest.mark.long


@pytest.mark.parametrize("name", OPERATOR_PROGRAMS)
@pytest.mark.parametrize("backend", ["c", "numpy"])
def test_operators_equal_pytorchs(name, backend):
    check(OPERATOR_PROGRAMS[name], backend=backend, calls=2)


@pytest.mark.parametrize("name", OPERATOR_PROGRAMS)
def test_operators_with_symbolic_sizes(name):
    rise = check(
        OPERATOR_PROGRAMS[name], [(6, 20), (9, 24), (14, 28), (11, 18)], 1, backend="numpy"
    )
    assert rise["graphs_compiled"] <= 6


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[long] * (x != "mutating")) for x in OPERATOR_PROGRAMS]
)
def test_operators_on_a_gpu(name, on_cuda):
    check(OPERATOR_PROGRAMS[name], mode="reduce-overhead")


@long
def test_an_operator_gets_cpu_tensors_in_a_gpus_plan(cuda):
    ours = operators(tcompile)

    def function(x, average):
        ours.decay_(average, ours.wave(average), 0.5)
        return x + average.cuda()

    x, averages = normal(tcompile, 4), [normal(tcompile, 4, seed=1) for _ in range(2)]
    got = tcompile.compile(function, fullgraph=True)(x.cuda(), averages[0])
    assert_same((got, averages[0]), (function(x.cuda(), averages[1]), averages[1]))


def test_explain_lists_an_operator_and_looks_into_a_triton_op():
    x = tcompile.ones(4, 4, device="meta", requires_grad=True)
    ours = operators(tcompile)
    forward, backward = steps(lambda x: ours.blend(ours.wave(x), x.detach()), x)
    assert [name for name in forward if name != "generated"] == [
        "kernel_tests::wave",
        "axpy_kernel",
    ]
    assert {"kernel_tests::wave", "axpy_kernel"} < set(backward)


def test_a_second_derivative_goes_through_the_operators_own():
    def scenario(lib, wrap):
        x = normal(lib, 5, grad=True)
        (grad,) = lib.autograd.grad(wrap(operators(lib).wave)(x).sum(), x, create_graph=True)
        return lib.autograd.grad(grad.sum(), x)

    assert_same(scenario(tcompile, tcompile.compile), scenario(torch, lambda f: f))


@pytest.mark.parametrize("budget", [None, 0.7])
def test_an_operator_that_draws_numbers_is_neither_merged_nor_repeated(budget):
    noise = operators(tcompile).noise

    def inner(x):
        return (x * noise(x.detach())).sin().exp(), x * noise(x.detach())

    def function(x):
        return inner(x) if budget else checkpoint(inner, x, use_reentrant=False)

    x = tcompile.ones(50, requires_grad=True)
    try:
        first, second = tcompile.compile(function, fullgraph=True, memory_budget=budget)(x)
    except ValueError as error:
        assert budget and "cannot be met" in str(error)
        return
    second.sum().backward()
    assert x.grad.equal(second) and not first.equal(second.sin().exp())


def test_kernels_go_by_device_and_a_late_derivative_is_seen():
    @custom_op("kernel_tests::where", mutates_args=(), device_types="cuda")
    def where(x):
        return x + 1

    where.register_fake(tcompile.empty_like)
    x, compiled = tcompile.zeros(2, requires_grad=True), tcompile.compile(lambda x: where(x).sum())
    with pytest.raises(NotImplementedError, match="no kernel for cpu"):
        compiled(x)
    where.register_kernel("cpu")(lambda x: x + 2)
    with pytest.raises(RuntimeError, match="has no derivative"):
        compiled(x).backward()
    for slope in (3, 4):
        where.register_autograd(lambda ctx, grad, slope=slope: grad * slope)
        for _ in range(3):
            assert tcompile.autograd.grad(compiled(x), x)[0].tolist() == [slope] * 2
    assert where(x.to("meta")).is_meta


def test_an_error_in_an_operator_leaves_inputs_changed_once():
    @custom_op("kernel_tests::refuse", mutates_args=())
    def refuse(x):
        raise RuntimeError("refused")

    refuse.register_fake(tcompile.empty_like)
    x = tcompile.zeros(2)
    with pytest.raises(RuntimeError, match="refused"):
        tcompile.compile(lambda x: refuse(x.add_(1) * 2))(x)
    assert x.tolist() == [1, 1]


kept = []


@pytest.mark.parametrize(
    "body, fake, message",
    [
        (lambda x: x.view(-1), tcompile.empty_like, "shares memory with an argument"),
        (lambda x: x[:1] + 1, tcompile.empty_like, "and its fake returned"),
        (lambda x: x.add_(1) + 1, tcompile.empty_like, "not in its mutates_args"),
        (lambda x: kept.append(x.numpy()) or x + 1, tcompile.empty_like, "keeps an argument"),
        (lambda x: x + 1, None, "has no fake"),
        (lambda x: 3, lambda x: 3, "no tensor"),
        (lambda x: print(x), lambda x: None, "called for its other effects"),
    ],
)
def test_an_operator_that_breaks_the_rules_is_named(body, fake, message):
    operator = custom_op("kernel_tests::bad", body, mutates_args=())
    if fake:
        operator.register_fake(fake)
    with pytest.raises(RuntimeError, match=f"(?s)kernel_tests::bad.*{message}"):
        tcompile.compile(lambda x: operator(x * 2), fullgraph=True)(tcompile.ones(3))
    kept.clear()


def test_what_an_operator_cannot_take_is_refused():
    wave, x = operators(tcompile).wave, tcompile.ones(2, 3)
    with pytest.raises(NotImplementedError, match="no rule for vmap"):
        tcompile.func.vmap(wave)(x)
    with pytest.raises(NotImplementedError, match="forward mode"):
        tcompile.func.jvp(wave, (x,), (x,))
    with pytest.raises(TypeError, match="is given a ndarray"):
        wave(x, x.numpy())
    assert_same(tcompile.func.grad(lambda x: wave(x).sum())(x), x.cos())


def test_an_operator_without_a_fake_is_a_break():
    operator = custom_op("kernel_tests::positive", lambda x: x[x > 0], mutates_args=())
    with counted() as rise:
        assert tcompile.compile(lambda x: operator(x - 1) * 2)(tcompile.arange(4)).tolist() == [
            2,
            4,
        ]
    assert rise["graph_breaks"] == 1


@pytest.mark.parametrize(
    "name, mutated, message",
    [("plain", (), "namespace::name"), ("a::b", ["y"], "no parameter"), ("a::b", "x", "list of")],
)
def test_bad_definitions_are_named(name, mutated, message):
    with pytest.raises(ValueError, match=message):
        custom_op(name, lambda x: x + 1, mutates_args=mutated)
